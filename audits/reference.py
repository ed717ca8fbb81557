"""Audits mechanisms whose loss has a closed form, each in a fresh `dpaudit check`.

Run `python -m auditor.audits.reference`. It prints the table in docs/measurements.md.
"""

import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpyro
import numpyro.distributions as dist
from jax import Array
from rich import box
from rich.console import Console
from rich.table import Table

from auditor import ApproxDP, KLPrivacy, PureDP, Real, Records, TVPrivacy, mechanism

UNIT = Records(Real(0, 1), n=10)
LAPLACE_KL = math.exp(-1)
LAPLACE_TV = 1 - math.exp(-0.5)
GAUSSIAN_EPSILON = 4.3771781  # Solves Φ(1/2 − ε) − exp(ε)·Φ(−1/2 − ε) = 1e-5.


def _laplace_sum(data: Array, true_epsilon: float = 1.0) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Laplace(0.0, 1 / true_epsilon))


laplace = mechanism(claim=PureDP(1), data=UNIT)(_laplace_sum)
laplace_kl = mechanism(claim=KLPrivacy(LAPLACE_KL), data=UNIT)(_laplace_sum)
laplace_tv = mechanism(claim=TVPrivacy(LAPLACE_TV), data=UNIT)(_laplace_sum)


@mechanism(claim=ApproxDP(GAUSSIAN_EPSILON, 1e-5), data=UNIT)
def gaussian(data: Array) -> Array:
    return data.sum() + numpyro.sample("noise", dist.Normal(0.0, 1.0))


_HERE = "auditor.audits.reference"
# What is audited, the arguments of `dpaudit check`, and the true loss of each result.
_AUDITS = [
    ("Randomized response", "auditor.models.randomized_response", [math.log(3), math.log(3) / 2]),
    ("Laplace", f"{_HERE}::laplace", [1.0]),
    ("Laplace, 2% over", f"{_HERE}::laplace --set true_epsilon=1.02", [1.02]),
    ("Laplace", f"{_HERE}::laplace_kl", [LAPLACE_KL]),
    ("Laplace", f"{_HERE}::laplace_tv", [LAPLACE_TV]),
    ("Gaussian, δ = 1e-5", f"{_HERE}::gaussian", [GAUSSIAN_EPSILON]),
    ("Laplace", f"{_HERE}::laplace --method counts", [1.0]),
    ("Laplace", f"{_HERE}::laplace --samples 2e7", [1.0]),
    ("Laplace", f"{_HERE}::laplace --samples 2e8", [1.0]),
]


def run_check(arguments: str) -> tuple[list[dict[str, Any]], float, float]:
    """The results, the wall seconds with start-up, and the peak memory in MB."""
    command = [sys.executable, "-m", "auditor", "check", *arguments.split(), "--json", "-"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        report = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return report["results"], time.perf_counter() - started, megabytes


def _rows() -> Iterator[list[str]]:
    for name, arguments, truths in _AUDITS:
        results, seconds, megabytes = run_check(arguments)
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


def main() -> None:
    headings = ("mechanism", "notion", "truth", "lower", "verdict", "method", "runs", "s", "MB")
    table = Table(*headings, box=box.MARKDOWN)
    for row in _rows():
        table.add_row(*row)
    Console(width=160).print(table)


if __name__ == "__main__":
    main()
