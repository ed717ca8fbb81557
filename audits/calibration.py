"""How often each method's bound exceeds a known loss, beside the rate that is allowed.

Run `python -m auditor.audits.calibration`. Its figures are in docs/benchmark.md.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import click
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.special import ndtr, ndtri

from auditor import (
    ZCDP,
    ApproxDP,
    GaussianDP,
    Integer,
    KLPrivacy,
    OnAverageKL,
    PureDP,
    RandomDP,
    Records,
    RenyiDP,
    TVPrivacy,
    check,
    mechanism,
)
from auditor.audits.effort import quick_option, sized
from auditor.audits.power import print_power
from auditor.audits.tables import print_table
from auditor.audits.unproved import without_proof
from auditor.spec.claims import RELATIVE_SLACK

CONFIDENCE, RUNS, LONG_RUNS = 0.9, 20_000, 200_000
SUBSAMPLED_EPSILON = 6.67696  # By dp-accounting's PLD accountant.
BITS = Records(Integer(0, 1), n=2)


def laplace(data: Array) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Laplace(0.0, 1.0))


def clipped_laplace(data: Array) -> Array:
    """Its likelihood ratio is constant beyond the ends, so clipping there hides nothing."""
    return jnp.clip(laplace(data), 0, 2)


def gaussian(data: Array) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Normal(0.0, 1.0))


def exponentiated_gaussian(data: Array) -> Array:
    return jnp.exp(gaussian(data))


def rectified_gaussian(data: Array) -> Array:
    """The upper tail holds the whole loss at a small δ, and is left as it is."""
    return jnp.maximum(gaussian(data), 0)


def rounded_gaussian(data: Array) -> Array:
    return jnp.round(gaussian(data))


def randomly_scaled(data: Array) -> Array:
    """This is Laplace noise, spelled as a Gaussian with a hidden variance."""
    variance = numpyro.sample("variance", dist.Exponential(0.5))
    return data.sum() + numpyro.sample("noise", dist.Normal(0.0, jnp.sqrt(variance)))


def randomized_response(data: Array) -> Array:
    return numpyro.sample("told", dist.Bernoulli(jnp.where(data[0] == 1, 0.75, 0.25)))


def eight_laplaces(data: Array) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Laplace(0.0, 8.0), sample_shape=(8,))


def subsampled_steps(data: Array) -> Array:
    """Four steps of a Poisson-sampled Gaussian sum."""
    batches = numpyro.sample("batches", dist.Bernoulli(0.5), sample_shape=(4, len(data)))
    return numpyro.sample("sums", dist.Normal(batches @ data, 1.0))


def rectified_steps(data: Array) -> Array:
    """Every output that shows the loss at a small δ has sums far above this floor."""
    return jnp.maximum(subsampled_steps(data), -6)


def posterior(data: Array) -> Array:
    """Its mean moves by 1/3, and its variance is 1/3."""
    mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
    numpyro.sample("data", dist.Normal(mean, 1.0), obs=data)
    return mean


def flat_or_falling(data: Array) -> Array:
    """On 0 and 0 its density is 2·exp(−2h) / (1 − exp(−2)), and on 0 and 1 it is flat."""
    centre = numpyro.sample("centre", dist.Uniform(0.0, 1.0))
    numpyro.sample("data", dist.Laplace(centre, 1.0), obs=data)
    return centre


def hidden_latent(data: Array) -> Array:
    """The released mean moves by 1/5, and its variance is 3/5."""
    top = numpyro.sample("top", dist.Normal(0.0, 1.0))
    numpyro.sample(
        "data", dist.Normal(numpyro.sample("group", dist.Normal(top, 1.0)), 1.0), obs=data
    )
    return top


def four_means_by_nuts(data: Array) -> Array:
    means = numpyro.sample("means", dist.Normal(0.0, 1.0).expand([4]))
    numpyro.sample("data", dist.Normal(means, 1.0), obs=data[:, None])
    return means


def _gaussian_tv(mu: float) -> TVPrivacy:
    return TVPrivacy(math.erf(mu / math.sqrt(8)))


def _rounded_epsilon(delta: float) -> float:
    """The ε of `rounded_gaussian`. Its likelihood ratio rises, so the best event is a tail."""
    edges = np.arange(-5, 12) + 0.5
    return float(np.log(((ndtr(1 - edges) - delta) / ndtr(-edges)).max()))


_LAPLACE_KL = KLPrivacy(math.exp(-1))
_LAPLACE_RENYI = RenyiDP(2, math.log(2 / 3 * math.e + math.exp(-2) / 3))
# Each claim is exactly the mechanism's loss.
_TIGHT_CLAIMS: dict[Callable[[Array], Array], list[Any]] = {
    laplace: [
        PureDP(1),
        ApproxDP(1 + 2 * math.log(0.9), 0.1),
        _LAPLACE_KL,
        TVPrivacy(1 - math.exp(-0.5)),
        _LAPLACE_RENYI,
        OnAverageKL(math.exp(-1) / 2),
        RandomDP(1, 0.1),
    ],
    gaussian: [ApproxDP(6.54792407, 1e-10), RenyiDP(2, 1), ZCDP(0.5), GaussianDP(1)],
    randomized_response: [PureDP(math.log(3)), GaussianDP(2 * float(ndtri(0.75)))],
    eight_laplaces: [PureDP(1)],
    subsampled_steps: [ApproxDP(SUBSAMPLED_EPSILON, 1e-5)],
    posterior: [KLPrivacy(1 / 6), _gaussian_tv(3**-0.5), GaussianDP(3**-0.5), OnAverageKL(1 / 12)],
    flat_or_falling: [PureDP(math.log(math.expm1(2) / 2))],
    hidden_latent: [KLPrivacy(1 / 30), _gaussian_tv(15**-0.5)],
    four_means_by_nuts: [KLPrivacy(2 / 3), _gaussian_tv(2 * 3**-0.5), OnAverageKL(1 / 3)],
}
_POSTERIORS = (posterior, flat_or_falling, hidden_latent, four_means_by_nuts)


# These rest on paired runs, and are also audited with more of them, by `counts`.
_LONG_CLAIMS: dict[Callable[[Array], Array], list[Any]] = {
    laplace: [_LAPLACE_KL, _LAPLACE_RENYI, ZCDP(math.exp(-1)), RandomDP(1, 0.1)],
    gaussian: [KLPrivacy(0.5), RenyiDP(2, 1), ZCDP(0.5), OnAverageKL(0.25)],
    clipped_laplace: [OnAverageKL(math.exp(-1) / 2)],
}

# These are read from the program, by the method that dpaudit picks for them.
_READ_CLAIMS: dict[Callable[[Array], Array], list[Any]] = {
    exponentiated_gaussian: [ApproxDP(6.54792407, 1e-10), OnAverageKL(0.25)],
    rectified_gaussian: [ApproxDP(6.54792407, 1e-10)],
    rounded_gaussian: [ApproxDP(_rounded_epsilon(1e-10), 1e-10)],
    rectified_steps: [ApproxDP(SUBSAMPLED_EPSILON, 1e-5)],
    clipped_laplace: [OnAverageKL(math.exp(-1) / 2)],
    randomly_scaled: [OnAverageKL(math.exp(-1) / 2), RandomDP(1, 0.1)],
}


def _methods(model: Callable[[Array], Array], claim: Any) -> tuple[str, ...]:
    if model in _POSTERIORS:
        return ("posterior",)
    if isinstance(claim, OnAverageKL | RandomDP):
        return ("counts",)
    is_sampled = model in (eight_laplaces, subsampled_steps)
    return ("exact", "trace", "counts")[is_sampled:]


def _row(
    model: Callable[[Array], Array], claim: Any, method: str, runs: int, seeds: int
) -> list[str]:
    tight = mechanism(claim=claim, data=BITS, population=dist.Bernoulli(0.5))(model)
    results = [
        check(tight, seed=seed, confidence=CONFIDENCE, samples=runs, method=method).results[0]
        for seed in range(seeds)
    ]
    shares = [result.lower / result.claimed for result in results]
    # A worst case has no upper limit unless every pair was computed.
    whole = (result for result in results if result.scope != "witness")
    uppers = [result.upper / result.claimed for result in whole if result.upper is not None]
    return [
        model.__name__,
        results[0].claim.notion,
        results[0].method if method == "auto" else method,
        f"{runs:,}",
        f"{sum(share > 1 for share in shares)} of {seeds}",
        f"{0 if method == 'exact' else (1 - CONFIDENCE) * seeds:.0f}",
        f"{statistics.median(shares):.3f}",
        f"{sum(share < 1 - RELATIVE_SLACK for share in uppers)} of {len(uppers)}" * bool(uppers),
        f"{statistics.median(uppers):.3f}" if uppers else "",
    ]


def _rows(seeds: int) -> Iterator[list[str]]:
    for model, claims in sized(_TIGHT_CLAIMS, {laplace: [PureDP(1)]}).items():
        for claim in claims:
            for method in _methods(model, claim):
                yield _row(model, claim, method, RUNS, seeds)
    for model, claims in sized(_LONG_CLAIMS, {}).items():
        for claim in claims:
            yield _row(model, claim, "counts", LONG_RUNS, seeds)
    for model, claims in sized(_READ_CLAIMS, {}).items():
        for claim in claims:
            yield _row(model, claim, "auto", LONG_RUNS, seeds)


@click.command()
@click.option("--seeds", type=click.IntRange(1), help="Seeds for each row.  [default: 50]")
@quick_option
def main(seeds: int | None) -> None:
    """Audit mechanisms with a known loss, by every method and notion. Then test `power`."""
    headings = (
        "mechanism",
        "notion",
        "method",
        "runs",
        "above the truth",
        "allowed",
        "median lower / truth",
        "upper under the truth",
        "median upper / truth",
    )
    # A bound above a proved one would be measured again, and so escape the count.
    with without_proof():
        print_table(headings, _rows(seeds or sized(50, 2)))
    print_power()


if __name__ == "__main__":
    main()
