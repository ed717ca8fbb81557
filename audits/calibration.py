"""How often each method's bound exceeds a known loss, beside the rate that is allowed.

Run `python -m auditor.audits.calibration`. It prints the table in docs/measurements.md.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import click
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.special import ndtri

from auditor import (
    ZCDP,
    ApproxDP,
    GaussianDP,
    Integer,
    KLPrivacy,
    PureDP,
    Records,
    RenyiDP,
    TVPrivacy,
    check,
    mechanism,
)
from auditor.audits.tables import print_table

CONFIDENCE, RUNS = 0.9, 20_000
BITS = Records(Integer(0, 1), n=2)


def laplace(data: Array) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Laplace(0.0, 1.0))


def gaussian(data: Array) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Normal(0.0, 1.0))


def randomized_response(data: Array) -> Array:
    return numpyro.sample("told", dist.Bernoulli(jnp.where(data[0] == 1, 0.75, 0.25)))


def eight_laplaces(data: Array) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Laplace(0.0, 8.0), sample_shape=(8,))


# Each claim is exactly the mechanism's loss.
_TIGHT_CLAIMS: dict[Callable[[Array], Array], list[Any]] = {
    laplace: [
        PureDP(1),
        ApproxDP(1 + 2 * math.log(0.9), 0.1),
        KLPrivacy(math.exp(-1)),
        TVPrivacy(1 - math.exp(-0.5)),
        RenyiDP(2, math.log(2 / 3 * math.e + math.exp(-2) / 3)),
    ],
    gaussian: [ApproxDP(6.54792407, 1e-10), RenyiDP(2, 1), ZCDP(0.5), GaussianDP(1)],
    randomized_response: [PureDP(math.log(3)), GaussianDP(2 * float(ndtri(0.75)))],
    eight_laplaces: [PureDP(1)],
}


def _rows(seeds: int) -> Iterator[list[str]]:
    for model, claims in _TIGHT_CLAIMS.items():
        for claim in claims:
            tight = mechanism(claim=claim, data=BITS)(model)
            for method in ("exact", "trace", "counts")[model is eight_laplaces :]:
                results = [
                    check(
                        tight, seed=seed, confidence=CONFIDENCE, samples=RUNS, method=method
                    ).results[0]
                    for seed in range(seeds)
                ]
                shares = [result.lower / result.claimed for result in results]
                yield [
                    model.__name__,
                    results[0].claim.notion,
                    method,
                    f"{sum(share > 1 for share in shares)} of {seeds}",
                    f"{0 if method == 'exact' else (1 - CONFIDENCE) * seeds:.0f}",
                    f"{statistics.median(shares):.3f}",
                ]


@click.command()
@click.option("--seeds", type=click.IntRange(1), default=50, help="Seeds for each row.")
def main(seeds: int) -> None:
    """Audit mechanisms with a known loss, by every method and notion."""
    headings = (
        "mechanism",
        "notion",
        "method",
        "above the truth",
        "allowed",
        "median lower / truth",
    )
    print_table(headings, _rows(seeds))


if __name__ == "__main__":
    main()
