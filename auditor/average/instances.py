"""Measures per-instance epsilon: the loss of changing one person's record in a given dataset."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from auditor.average.estimators import Estimator, LossQuery, PairBatch
from auditor.average.typical import replaced, with_best_estimator
from auditor.core.error_budget import ErrorBudget
from auditor.errors import Inconclusive, NotApplicable
from auditor.job import Job
from auditor.methods.integration import growth_notes
from auditor.spec.datasets import Dataset, length, take, without_each
from auditor.spec.records import Records
from auditor.stats.intervals import Bounds

_MOST_LISTED_RECORDS, _MOST_LANDMARKS = 16, 8
_PAIRS_IN_A_CALL = 1024
_LEAST_RESAMPLED = 20


class Instances(NamedTuple):
    """These are the per-instance losses, with an entry for each person of each dataset in turn."""

    bounds: Bounds
    # The distribution of these losses is reported.
    losses: np.ndarray
    method: str
    guarantee: str
    notes: list[str]
    diagnostics: dict[str, Any] | None
    # The losses are only lower bounds, or some replacements were not tried.
    is_biased_low: bool
    # This says why the losses cannot be trusted, if they cannot.
    fault: str | None = None


def measure_instances(
    job: Job, datasets: Dataset, *, removes: bool = False, both_ways: bool = True
) -> Instances:
    """Bound the loss of removing each record, or of its worst replacement among some candidates.

    Guarantee: it is the estimator's, for all people at once. Under replacement, `upper` is infinite
    unless every record of the domain was tried.
    """
    domain = job.domain._private
    assert isinstance(domain, Records)
    replaces = domain._replaces and not removes
    record, size = domain._record, length(take(datasets, (0, ...)))
    is_listed = record._count <= _MOST_LISTED_RECORDS
    candidates = record._all() if is_listed else take(record._landmarks(()), slice(_MOST_LANDMARKS))
    each = length(candidates) if replaces else 1
    people = length(datasets) * size
    job.stage = "measuring each person"

    def batches(step: int) -> Iterator[PairBatch]:
        for number in range(length(datasets)):
            base = take(datasets, [number])
            for start in range(0, size * each, step):
                positions, new = np.divmod(np.arange(start, min(start + step, size * each)), each)
                owners = np.zeros(positions.size, int)
                if replaces:
                    yield replaced(base, owners, positions[:, None], take(candidates, new))
                else:
                    yield PairBatch(base, without_each(base, positions), owners)

    def work(estimator: Estimator, errors: ErrorBudget) -> Instances:
        estimator.expect(people, each)
        can_sample = job.method == "auto" and not job.runner.is_posterior
        runs = estimator.runs(length(datasets), people * each)
        if can_sample and runs > job.budget.left and estimator.method == "exact":
            raise NotApplicable("the exact losses of so many people would exceed the budget")
        if job.budget.is_given and job.runner.is_posterior:
            job.budget.require(runs, f"measuring {people:,} people")
        step = (
            each
            if estimator.batch == 1
            else min(_PAIRS_IN_A_CALL, max(1, 2**20 // (size * record._numbers)))
        )
        query = LossQuery(job.claim, both_ways, errors, people * each)
        bounds = estimator.measure_all(batches(step), query)
        done = bounds.lower.size // each
        # Resampled people stand for the population, so fewer of them will do.
        if done < (people if job.runner.setting.dataset else min(people, _LEAST_RESAMPLED)):
            advice = job.budget.advice(people / max(done, 1))
            raise Inconclusive(f"the budget ran out after {done:,} of {people:,} people: {advice}")
        notes = estimator.all_notes
        if replaces and estimator.method == "exact":
            person, new = divmod(int(bounds.lower.argmax()), each)
            base, place = take(datasets, [person // size]), np.array([[person % size]])
            worst = replaced(base, np.zeros(1, int), place, take(candidates, [new])).pair(0)
            notes += growth_notes(job, worst, float(bounds.lower.max()))
        lower, estimate, upper = (x[: done * each].reshape(done, each).max(axis=1) for x in bounds)
        are_all_tried = is_listed or not replaces
        upper = upper if are_all_tried else np.full(done, math.inf)
        bounds = Bounds(lower, estimate, upper)
        return Instances(
            bounds,
            estimator.typical(bounds),
            estimator.method,
            estimator.guarantee,
            notes,
            estimator.diagnostics,
            estimator.is_biased_low or not are_all_tried,
            estimator.fault,
        )

    fewer = take(without_each(take(datasets, [0]), np.zeros(1, int)), (0, ...))
    if not replaces and size <= domain.min_n:
        raise Inconclusive("without one record, the dataset is smaller than the domain's min_n")
    if not (replaces or job.runner.can_run(fewer)):
        raise Inconclusive("without its one record, the dataset makes a plate empty")
    return with_best_estimator(job, job.errors, work)
