"""Whether a mechanism that has the loss which a pass names is caught in 9 audits of 10.

Run `python -m auditor.audits.power`. The calibration runs it too. Its figures are in
docs/benchmark.md.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import click
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from auditor import (
    ZCDP,
    ApproxDP,
    Integer,
    KLPrivacy,
    OnAverageKL,
    PureDP,
    Queries,
    Real,
    Records,
    TVPrivacy,
    black_box,
    check,
    mechanism,
)
from auditor.audits.effort import quick_option, sized
from auditor.audits.tables import print_table
from auditor.audits.unproved import without_proof
from auditor.report.model import Result
from auditor.spec.claims.base import describe_claim

UNIT, BITS = Records(Real(0, 1), n=3), Records(Integer(0, 1), n=2)


def laplace_site(data: Array, scale: float = 1.0) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Laplace(0.0, scale))


def laplace_box(data: np.ndarray, rng: np.random.Generator, scale: float = 1.0) -> float:
    return data.sum() + rng.laplace(0.0, scale)


def _unseen_key() -> Array:
    """Make a key from a random seed. The audit sees no site in what is drawn with it."""
    return jax.random.key(jax.random.bits(numpyro.prng_key()))


def rounded_laplace(data: Array, scale: float = 1.0) -> Array:
    """Rounding and clipping keep a tail, where the whole loss shows."""
    noise = scale * jax.random.laplace(_unseen_key())
    return jnp.round(data.sum() + noise).clip(-1, 4)


def four_laplaces(data: Array, scale: float = 1.0) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Laplace(0.0, 4 * scale), sample_shape=(4,))


def subsampled_laplace(data: Array, scale: float = 1.0) -> Array:
    """The first record is kept with probability 1/2."""
    kept = numpyro.sample("kept", dist.Bernoulli(0.5))
    return kept * data[0] + numpyro.sample("noise", dist.Laplace(0.0, scale))


def noisy_max(answers: Array, scale: float = 1.0) -> Array:
    noise = numpyro.sample("noise", dist.Exponential(0.5 / scale), sample_shape=answers.shape)
    return jnp.argmax(answers + noise)


def gaussian_site(data: Array, scale: float = 1.0) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Normal(0.0, scale))


def gaussian_by_key(data: Array, scale: float = 1.0) -> Array:
    return data.sum() + scale * jax.random.normal(_unseen_key())


def posterior(data: Array, scale: float = 1.0) -> Array:
    """Its mean moves by 1 / (2 + scale²), and its variance is scale² times that."""
    mean = numpyro.sample("mean", dist.Normal(0.0, 1.0))
    numpyro.sample("data", dist.Normal(mean, scale), obs=data)
    return mean


def gaussian_epsilon(scale: float, delta: float) -> float:
    """The ε of a Gaussian mechanism with a sensitivity of 1 (Balle and Wang 2018)."""

    def excess(epsilon: float) -> float:
        half, rest = 0.5 / scale, epsilon * scale
        return ndtr(half - rest) - math.exp(epsilon + log_ndtr(-half - rest)) - delta

    return brentq(excess, 0, 1e4) if excess(0) > 0 else 0.0


def _posterior_kl(scale: float) -> float:
    return 0.5 / (scale**2 * (2 + scale**2))


class Kind(NamedTuple):
    model: Callable[..., Any]
    claim: Any
    # The true loss in the claim's notion, by the noise's scale.
    loss: Callable[[float], float]
    samples: int | None
    data: Any = UNIT

    def audit(self, loss: float, seed: int) -> Result:
        """Audit it with the noise that gives this true loss."""
        scale = brentq(lambda scale: self.loss(scale) - loss, 0.05, 100, xtol=1e-14)
        decorator = black_box if self.model is laplace_box else mechanism
        people = dist.Bernoulli(0.5) if isinstance(self.claim, OnAverageKL) else None
        stated = decorator(claim=self.claim, data=self.data, population=people)
        options: dict[str, Any] = {"params": {"scale": scale}, "samples": self.samples, "jobs": 1}
        return check(stated(self.model), seed=seed, **options).results[0]


_KINDS = (
    Kind(laplace_site, PureDP(1), lambda b: 1 / b, 20_000),
    Kind(laplace_site, PureDP(1), lambda b: 1 / b, None),
    Kind(laplace_box, PureDP(1), lambda b: 1 / b, 50_000),
    Kind(laplace_box, PureDP(1), lambda b: 1 / b, None),
    Kind(rounded_laplace, ApproxDP(1, 1e-9), lambda b: 1 / b, 500_000),
    Kind(four_laplaces, PureDP(1), lambda b: 1 / b, 200_000),
    Kind(subsampled_laplace, PureDP(1), lambda b: math.log((1 + math.exp(1 / b)) / 2), 200_000),
    Kind(noisy_max, PureDP(1), lambda b: 1 / b, 500_000, Queries(3)),
    Kind(gaussian_site, ApproxDP(1, 1e-5), lambda s: gaussian_epsilon(s, 1e-5), None),
    Kind(gaussian_by_key, ApproxDP(1, 1e-5), lambda s: gaussian_epsilon(s, 1e-5), None),
    Kind(gaussian_by_key, ApproxDP(1, 0.02), lambda s: gaussian_epsilon(s, 0.02), 500_000),
    Kind(gaussian_by_key, TVPrivacy(0.3), lambda s: math.erf(8**-0.5 / s), 100_000),
    Kind(gaussian_by_key, KLPrivacy(0.5), lambda s: 0.5 / s**2, 500_000),
    Kind(gaussian_by_key, ZCDP(0.5), lambda s: 0.5 / s**2, 100_000),
    Kind(posterior, KLPrivacy(0.2), _posterior_kl, 100_000, BITS),
    Kind(posterior, OnAverageKL(0.1), lambda s: _posterior_kl(s) / 2, 500_000, BITS),
)


def _rows(passes: int, seeds: int) -> Iterator[list[str]]:
    for kind in sized(_KINDS, _KINDS[:1]):
        claimed = kind.claim._claimed
        correct = [kind.audit(claimed, seed) for seed in range(passes)]
        # The least figure is the hardest to live up to.
        named = min((each.detectable for each in correct if each.detectable), default=None)
        leaky = [kind.audit(named, passes + seed) for seed in range(seeds)] if named else []
        yield [
            kind.model.__name__,
            describe_claim(correct[0].claim),
            f"{kind.samples:,}" if kind.samples else "default",
            correct[0].method,
            f"{named:.4g}" if named else "none",
            f"{sum(each.verdict == 'violated' for each in leaky)} of {seeds}" if named else "",
        ]


def print_power(seeds: int | None = None) -> None:
    headings = "mechanism", "claim", "runs", "method", "loss named", "caught"
    with without_proof():
        print_table(headings, _rows(sized(3, 1), seeds or sized(10, 1)))


@click.command()
@click.option("--seeds", type=click.IntRange(1), help="Leaky audits for each row.  [default: 10]")
@quick_option
def main(seeds: int | None) -> None:
    """Audit correct mechanisms, and then the same with the loss that their pass names."""
    print_power(seeds)


if __name__ == "__main__":
    main()
