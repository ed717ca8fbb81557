"""Audits mechanisms whose loss has a closed form, each in a fresh `dpaudit check`.

Run `python -m auditor.audits.reference`. Its figures are in docs/benchmark.md.
"""

import math
from collections.abc import Iterator

import click
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import (
    ZCDP,
    ApproxDP,
    GaussianDP,
    KLPrivacy,
    PureDP,
    Queries,
    Real,
    Records,
    RenyiDP,
    TVPrivacy,
    mechanism,
)
from auditor.audits.effort import quick_option, sized
from auditor.audits.processes import run_check
from auditor.audits.tables import print_table

UNIT = Records(Real(0, 1), n=10)
LAPLACE_KL = math.exp(-1)
LAPLACE_TV = 1 - math.exp(-0.5)
GAUSSIAN_EPSILON = 4.3771781  # Solves Φ(1/2 − ε) − exp(ε)·Φ(−1/2 − ε) = 1e-5.
TINY_DELTA_SIGMA = 5.86777775  # The same equation at ε = 1 and δ = 1e-10, solved for σ.
EPSILON_AT_95_PERCENT = 1.05490295


def _laplace_sum(data: Array, true_epsilon: float = 1.0) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Laplace(0.0, 1 / true_epsilon))


laplace = mechanism(claim=PureDP(1), data=UNIT)(_laplace_sum)
laplace_kl = mechanism(claim=KLPrivacy(LAPLACE_KL), data=UNIT)(_laplace_sum)
laplace_tv = mechanism(claim=TVPrivacy(LAPLACE_TV), data=UNIT)(_laplace_sum)


@mechanism(
    claim=[ApproxDP(GAUSSIAN_EPSILON, 1e-5), RenyiDP(2, 1), ZCDP(0.5), GaussianDP(1)], data=UNIT
)
def gaussian(data: Array) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Normal(0.0, 1.0))


@mechanism(claim=ApproxDP(1, 1e-10), data=lambda dim=1: Queries(dim, norm="l2"))
def tiny_delta(answers: Array, share: float = 1.0, parts: int = 1) -> Array:
    """With `share` of the noise that the claim needs, as a sum of `parts` noises."""
    noise = dist.Normal(0.0, share * TINY_DELTA_SIGMA / math.sqrt(parts)).expand(answers.shape)
    return answers + sum(numpyro.sample(f"noise_{part}", noise) for part in range(parts))


_HERE = "auditor.audits.reference"
_SHORT = f"{_HERE}::tiny_delta --set share=0.95"
# What is audited, the arguments of `dpaudit check`, and the true loss of each result.
_AUDITS = [
    ("Randomized response", "auditor.models.randomized_response", [math.log(3), math.log(3) / 2]),
    ("Laplace", f"{_HERE}::laplace", [1.0]),
    ("Laplace, 2% over", f"{_HERE}::laplace --set true_epsilon=1.02", [1.02]),
    ("Laplace", f"{_HERE}::laplace_kl", [LAPLACE_KL]),
    ("Laplace", f"{_HERE}::laplace_tv", [LAPLACE_TV]),
    ("Gaussian", f"{_HERE}::gaussian", [GAUSSIAN_EPSILON, 1.0, 0.5, 1.0]),
    ("δ = 1e-10", f"{_HERE}::tiny_delta", [1.0]),
    ("δ = 1e-10, σ 5% short", _SHORT, [EPSILON_AT_95_PERCENT]),
    ("the same, 50 numbers", f"{_SHORT} --set dim=50", [EPSILON_AT_95_PERCENT]),
    ("the same, two noises", f"{_SHORT} --set parts=2", [EPSILON_AT_95_PERCENT]),
    ("the same, sampled", f"{_SHORT} --set parts=2 --method trace", [EPSILON_AT_95_PERCENT]),
]


def _rows() -> Iterator[list[str]]:
    for name, arguments, truths in sized(_AUDITS, _AUDITS[1:2]):
        results, seconds, megabytes, _ = run_check(arguments)
        for result, truth in zip(results, truths, strict=True):
            yield [
                name,
                result["claim"]["notion"],
                f"{truth:.6f}",
                f"{result['lower']:.6f}",
                result["verdict"],
                result["method"],
                f"{result['samples']:,}",
                f"{seconds:.1f}",
                f"{megabytes:.0f}",
            ]


@click.command()
@quick_option
def main() -> None:
    """Audit mechanisms whose loss has a closed form."""
    headings = ("mechanism", "notion", "truth", "lower", "verdict", "method", "runs", "s", "MB")
    print_table(headings, _rows())


if __name__ == "__main__":
    main()
