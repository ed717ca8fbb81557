"""What an exact bound leaves out: the rest of a pair's loss, or a loss that has no bound."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from auditor.errors import NotApplicable
from auditor.job import Finding, Job
from auditor.methods.integration import known_law, loss_of_pair
from auditor.report.losses import is_growing
from auditor.runtime.compiled import CompiledRunner
from auditor.spec.datasets import Pair, magnitude, map_columns
from auditor.spec.record_types import FAR

_WITH_DATA = "the loss keeps growing with the size of the records, which have no bound"
# A smaller loss may be rounding error between two equal laws.
_LEAST_LOSS = 1e-6


def is_whole(job: Job, finding: Finding) -> bool:
    """Whether an exact finding is all of its pair's loss, and not just a bound on it."""
    if finding.guarantee != "exact" or finding.sight:  # Sampling follows a mere bound.
        return False
    if finding.upper is not None:
        return True
    with suppress(NotApplicable):
        if finding.pair and _law(job):
            return loss_of_pair(job.apart(), job.claim, finding.pair, both_ways=False)[1]
    return False


def with_growth_noted(job: Job, finding: Finding) -> Finding:
    """With a note if its bound says only how far out the search tried unbounded records."""
    if is_growing(finding.notes) or finding.pair is None or finding.method != "exact":
        return finding
    return replace(finding, notes=(*growth_notes(job, finding.pair, finding.lower), *finding.notes))


def growth_notes(job: Job, pair: Pair, loss: float) -> tuple[str, ...]:
    """A note if the domain holds this pair with its far values ten times as far, and worse."""
    if not _law(job) or max(map(magnitude, pair)) < FAR:
        return ()

    def farther(column: np.ndarray) -> np.ndarray:
        if column.dtype.kind != "f":
            return column
        return np.where(np.abs(column) >= FAR / 2, 10 * column, column)

    pair = Pair(*(map_columns(farther, dataset) for dataset in pair))
    with suppress(NotApplicable):
        if job.domain._are_neighbours(pair):
            later = loss_of_pair(job.apart(), job.claim, pair, both_ways=True)[0]
            if later > 2 * loss > _LEAST_LOSS:
                return (_WITH_DATA,)
    return ()


def _law(job: Job) -> str | None:
    return known_law(job.runner) if isinstance(job.runner, CompiledRunner) else None
