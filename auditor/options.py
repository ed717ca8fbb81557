"""How an audit is to be run."""

import os
from dataclasses import dataclass

from auditor.errors import AuditError
from auditor.spec.arguments import one_of, positive_number, real_number, whole_number

DEFAULT_CONFIDENCE = 0.999999
METHODS = ("auto", "exact", "trace", "counts")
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

    @classmethod
    def checked(
        cls,
        seed: int,
        confidence: float,
        samples: float | None,
        time: float | None,
        method: str,
        jobs: int | None,
    ) -> "Options":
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
        )


def _cores() -> int:
    usable = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    return min(len(usable), _MOST_DEFAULT_JOBS)
