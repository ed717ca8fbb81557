"""How time and memory grow with the records, the release, the runs and the cores.

Run `python -m auditor.audits.scaling`, on Linux. Its figures are in docs/benchmark.md.
"""

from collections.abc import Iterator
from statistics import median

import click
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Queries, Real, Records, mechanism
from auditor.audits.effort import quick_option, sized
from auditor.audits.processes import run_check
from auditor.audits.tables import print_table


@mechanism(claim=PureDP(1), data=lambda n=100: Records(Real(0, 1), n))
def subsampled_sum(data: Array) -> Array:
    """Its own cost is a coin for each record."""
    chosen = numpyro.sample("chosen", dist.Bernoulli(0.5), sample_shape=data.shape)
    return (data * chosen).sum() + numpyro.sample("noise", dist.Laplace(0.0, 1.0))


@mechanism(claim=PureDP(1), data=lambda width=10: Queries(width, norm="l1"))
def noisy_answers(answers: Array) -> Array:
    return numpyro.sample("release", dist.Laplace(answers, 1.0))


_HERE = "auditor.audits.scaling"
_GROWING = [
    *(f"{_HERE}::subsampled_sum --samples 2e5 --set n={n}" for n in (100, 1000, 10_000)),
    *(f"{_HERE}::noisy_answers --samples 1e6 --set width={k}" for k in (10, 100, 1000)),
    *(f"auditor.models.sparse_vector --samples {runs} --jobs 2" for runs in ("1e7", "1e8")),
]
# The arguments of `dpaudit check`, and how often each is timed. Short timings are the noisier.
_LONG = {
    "laplace --samples 4e8": 3,
    "noisy_max --samples 2e8": 3,
    "sparse_vector --samples 1e8": 3,
    "laplace --samples 2e9": 1,
    "noisy_max --samples 1e9": 1,
    "sparse_vector --samples 5e8": 1,
}


def _growth_rows() -> Iterator[list[str]]:
    for arguments in sized(_GROWING, [f"{_HERE}::noisy_answers --samples 1e4 --set width=2"]):
        (result,), _, megabytes, _ = run_check(arguments, one_core=True)
        name = arguments.removeprefix(f"{_HERE}::").removeprefix("auditor.models.")
        yield [
            f"`{name}`",
            f"{result['lower']:.6f}",
            f"{result['seconds']:.1f}",
            f"{megabytes:.0f}",
        ]


def _core_rows() -> Iterator[list[str]]:
    """One core and all of them take turns, so that a drift in the machine's speed meets both."""
    for arguments, turns in sized(_LONG, {"laplace --samples 1e4": 1}).items():
        runs = [
            run_check(f"auditor.models.{arguments}", one_core=one_core)
            for one_core in (True, False) * turns
        ]
        (lower,) = {run.results[0]["lower"] for run in runs}  # The cores change no number.
        sides = runs[::2], runs[1::2]
        alone, together = (median(run.results[0]["seconds"] for run in side) for side in sides)
        yield [
            f"`{arguments}`",
            f"{lower:.6f}",
            f"{alone:.1f}",
            f"{together:.1f}",
            f"{alone / together:.2f}",
            *(f"{max(run.peak_megabytes for run in side):.0f}" for side in sides),
        ]


@click.command()
@quick_option
def main() -> None:
    """Time audits of growing size, and on one core against all."""
    print_table(("audit", "lower", "s", "MB"), _growth_rows())
    print()
    headings = ("audit", "lower", "s, one core", "s, all", "speed-up", "MB, one core", "MB, all")
    print_table(headings, _core_rows())


if __name__ == "__main__":
    main()
