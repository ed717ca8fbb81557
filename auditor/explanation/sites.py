"""Names the sample sites that carry a violation's loss."""

import math
from contextlib import AbstractContextManager, nullcontext

from auditor.backends.compiled import CompiledRunner
from auditor.explanation.coins import explain_by_coins
from auditor.explanation.moves import displacements
from auditor.explanation.shifts import explain_by_shift
from auditor.job import Job
from auditor.methods.obstacles import trace_obstacle
from auditor.program.survey import cost_of
from auditor.report.model import Fields
from auditor.spec.claims import Promise

_LEAST_REPLAYS, _MOST_REPLAYS = 8, 256
_MOST_NUMBERS = 2**22
_SHARE_OF_RUNS = 0.01
_LEAST_SHARE = 0.001


def keeping_runs_back(job: Job) -> AbstractContextManager[None]:
    """The user's cap on runs holds for the replays that `sites_of` makes too."""
    budget = job.budget
    if not (isinstance(job.runner, CompiledRunner) and budget.is_given and budget.left < math.inf):
        return nullcontext()
    return budget.limited_to(
        int(budget.left - min(2 * _MOST_REPLAYS, _SHARE_OF_RUNS * budget.left))
    )


def sites_of(job: Job, claim: Promise) -> list[Fields]:
    """By falling share. Empty unless the claim is refuted, on a pair whose trace shows why."""
    runner, finding = job.runner, job.best
    if not (finding and finding.pair and job.is_refuted and isinstance(runner, CompiledRunner)):
        return []
    pair, sites = finding.pair, []
    programs = runner.programs_alike(pair)
    if programs is None or trace_obstacle(job):
        return []
    replays = int(min(_MOST_REPLAYS, job.budget.left // 2 if job.budget.is_given else math.inf))
    if replays >= _LEAST_REPLAYS and runner.can_couple(pair):
        job.stage = "explaining"
        replays = min(replays, max(_LEAST_REPLAYS, _MOST_NUMBERS // cost_of(programs[1]).held))
        job.spend(2 * replays)
        replayed = displacements(programs, pair, job.fresh_seed(), replays)
        rounding = max(1e-6, runner.float_spacing**0.5)
        sites = explain_by_shift(claim, finding, programs[1], replayed, rounding)
    if not sites and programs[0] == programs[1]:
        sites = explain_by_coins(claim, finding, runner, programs[0], pair)
    least = _LEAST_SHARE * max((site.share for site in sites), default=0.0)
    return sorted((site for site in sites if site.share > least), key=lambda site: -site.share)
