"""Decides when a job is audited through the values that its release determines or encloses."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from scipy.special import ndtri

from auditor.backends.decoded import ENCLOSED, PeeledRunner, reading_runner
from auditor.job import Job
from auditor.program.affine import is_affine, laws_by_draw
from auditor.program.families import is_gaussian
from auditor.program.gaussian_part import may_have_gaussian_part
from auditor.program.peeling import peeled
from auditor.spec.claims import EventClaim, PureDP
from auditor.spec.datasets import Pair

# In standard deviations: how far out the noise must be decoded, at least and beyond a δ's own tail.
_LEAST_REACH, _BEYOND_DELTA = 4.5, 1.0
_PROBED_PAIRS = 8
# Past this, the events that show a pure epsilon are too rare on b to sample well.
LARGEST_SAMPLED_EPSILON = 4.0


def reader_for(job: Job, reads: str) -> PeeledRunner | None:
    """Give the runner of the values that `reads` names, if they may show more than the release."""
    runner, program = reading_runner(job.runner, reads), job.runner.typical_program
    if runner is None or program is None or not _is_worthwhile(job, reads):
        return None
    pairs = itertools.islice(job.domain._seeds(runner.hints), _PROBED_PAIRS)
    usable = (pair for pair in pairs if all(map(runner.can_run, pair)))
    return runner if any(survives_floats(job, runner, pair) for pair in usable) else None


def _is_worthwhile(job: Job, reads: str) -> bool:
    program, claim = job.runner.typical_program, job.claim
    assert program is not None
    found = peeled(program, encloses=reads == ENCLOSED)
    assert found is not None
    twin = found.program
    if reads == ENCLOSED:  # Plain runs see all but the rare events.
        is_common = isinstance(claim, PureDP) and claim.epsilon <= LARGEST_SAMPLED_EPSILON
        is_light = any(is_gaussian(site.family) for site in twin.sites)
        is_rare = isinstance(claim, EventClaim) and (is_light or not is_common)
        return is_rare and (is_affine(twin) or may_have_gaussian_part(twin))
    if peeled(program, encloses=True):
        return False
    if not found.recovery.undoes_curve:  # Gaussian noise is whitened wherever it is mixed.
        return is_affine(twin) and set(laws_by_draw(twin)) != {"normal"}
    return is_affine(twin) or twin.structure.rows > 2


def survives_floats(job: Job, runner: PeeledRunner, pair: Pair) -> bool:
    """Tell whether floats keep what the decoder reads, in events as rare as the claim's."""
    delta = job.claim._delta
    reach = max(_LEAST_REACH, _BEYOND_DELTA - float(ndtri(delta)) if delta else 0.0)
    return all(runner.survives_floats(dataset, reach) for dataset in pair)


def reader_of(job: Job, event_data: Mapping[str, Any]) -> PeeledRunner | None:
    """Give the runner whose releases a witness's event reads, unless that is the job's own."""
    return reading_runner(job.runner, event_data["reads"]) if "reads" in event_data else None


def as_read(job: Job) -> Job:
    """Give the job with the runner whose releases its best witness reads."""
    event_data = job.best.evidence.get("event", {}) if job.best else {}
    return replace(job, runner=reader_of(job, event_data) or job.runner)
