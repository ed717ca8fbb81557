"""How an audit is to be run."""

import os
from dataclasses import dataclass

from auditor.errors import AuditError
from auditor.spec.arguments import one_of, positive_number, real_number, whole_number

DEFAULT_CONFIDENCE = 0.999999
DEFAULT_DELTA, DEFAULT_FAILURE_PROBABILITY = 1e-5, 0.05
ONE_RUN = "one-run"
METHODS = ("auto", "exact", "trace", "posterior", "counts", ONE_RUN)
# Each thread holds its own batches, and they all share the GIL between them.
_MOST_DEFAULT_JOBS, _MOST_JOBS = 8, 64


@dataclass(frozen=True)
class Options:
    seed: int
    confidence: float
    samples: int | None
    time: float | None
    method: str
    jobs: int
    # Whether posteriors are kept after their results, to be saved.
    keeps_draws: bool = False
    # The address of a Dask scheduler, whose workers then run the mechanism.
    scheduler: str | None = None
    # Whether to look for leaks in the low bits too.
    floats: bool = False
    # The parameters that the user set.
    overridden: tuple[str, ...] = ()
    # The share of 1 − confidence that this run may use, where it is one of several.
    error_share: float = 1.0

    @classmethod
    def checked(
        cls,
        seed: int,
        confidence: float,
        samples: float | None,
        time: float | None,
        method: str,
        jobs: int | None,
        scheduler: str | None = None,
        floats: bool = False,
    ) -> "Options":
        if not isinstance(floats, bool):
            raise AuditError(f"floats must be true or false, but is {floats!r}.")
        if not 0 < real_number("confidence", confidence) < 1:
            raise AuditError(
                f"confidence must lie strictly between 0 and 1, as in 0.99, but is {confidence}."
            )
        return cls(
            whole_number("seed", seed, 0),
            float(confidence),
            None if samples is None else whole_number("samples", samples, 1),
            None if time is None else positive_number("time", time),
            one_of("method", method, METHODS),
            _cores() if jobs is None else min(whole_number("jobs", jobs, 1), _MOST_JOBS),
            scheduler=scheduler,
            floats=floats,
        )


def probability(name: str, value: float) -> float:
    if not 0 <= real_number(name, value) < 1:
        raise AuditError(f"{name} must be a probability in [0, 1), as in 0.01, but is {value}.")
    return float(value)


def _cores() -> int:
    usable = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    return min(len(usable), _MOST_DEFAULT_JOBS)
