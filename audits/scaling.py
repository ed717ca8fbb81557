"""How time and memory grow with the records, the release, the runs and the cores.

Run `python -m auditor.audits.scaling`, on Linux. It prints the table in docs/measurements.md.
"""

from collections.abc import Iterator

import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Queries, Real, Records, mechanism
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
_LONG = ("laplace --samples 4e8", "noisy_max --samples 2e8", "sparse_vector --samples 1e8")
# The arguments of `dpaudit check`, and whether it is held to one core.
_AUDITS = [
    *((f"{_HERE}::subsampled_sum --samples 2e5 --set n={n}", False) for n in (100, 1000, 10_000)),
    *((f"{_HERE}::noisy_answers --samples 1e6 --set width={k}", False) for k in (10, 100, 1000)),
    ("auditor.models.sparse_vector --samples 1e7", False),
    *((f"auditor.models.{arguments}", alone) for arguments in _LONG for alone in (True, False)),
]


def _rows() -> Iterator[list[str]]:
    for arguments, one_core in _AUDITS:
        (result,), _, megabytes = run_check(arguments, one_core=one_core)
        name = arguments.removeprefix(f"{_HERE}::").removeprefix("auditor.models.")
        lower, seconds = f"{result['lower']:.6f}", f"{result['seconds']:.1f}"
        yield [f"`{name}`", "one" if one_core else "all", lower, seconds, f"{megabytes:.0f}"]


if __name__ == "__main__":
    print_table(("audit", "cores", "lower", "s", "MB"), _rows())
