"""Chooses the meter for a mechanism, and falls back to the next if it turns out not to apply."""

from collections.abc import Callable
from typing import TypeVar

from auditor.average.exact_meters import IntegralMeter, ListingMeter, ShiftMeter
from auditor.average.meters import Meter
from auditor.average.posterior_meter import PosteriorMeter
from auditor.average.sampling_meter import SamplingMeter
from auditor.core.error_budget import ErrorBudget
from auditor.errors import NotApplicable
from auditor.job import Job
from auditor.methods.base import refusal
from auditor.methods.posterior import OBSERVES_NOTHING
from auditor.posterior.runner import PosteriorRunner

Value = TypeVar("Value")


def with_best_meter(
    job: Job, errors: ErrorBudget, work: Callable[[Meter, ErrorBudget], Value]
) -> Value:
    """Do the work with each meter in turn, until one gets to the end."""
    reason = NotApplicable()
    for build in _meters(job):
        try:
            job.pairs_tried = 0
            return work(build(job), errors.reclaim("resampled pairs"))
        except NotApplicable as obstacle:
            reason = obstacle
    raise refusal(job, reason)


def _meters(job: Job) -> list[Callable[[Job], Meter]]:
    runner, method = job.runner, job.method
    if isinstance(runner, PosteriorRunner):
        if method not in ("auto", "posterior", *["exact"] * runner.is_finite):
            raise refusal(job, NotApplicable("it is a posterior sampler"))
        return [ListingMeter if runner.is_finite else PosteriorMeter]
    if method == "posterior":
        raise refusal(job, NotApplicable(OBSERVES_NOTHING))
    exact: list[Callable[[Job], Meter]] = [ListingMeter, ShiftMeter, IntegralMeter]
    return {"exact": exact, "auto": [*exact, SamplingMeter]}.get(method, [SamplingMeter])
