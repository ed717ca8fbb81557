"""Searches for witnesses, freezes them, and confirms them on fresh runs."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from auditor.execution.dispatch import NoAnswer
from auditor.job import Finding, Job
from auditor.methods import counts, curve, trace
from auditor.methods.baseline import audit_against_baseline, may_have_baseline
from auditor.methods.bundle import Bundle
from auditor.methods.rare_events import TiltedTrial, propose_rare_event
from auditor.methods.trial import SampledTrial, Trial
from auditor.report.power import Sight
from auditor.runtime.compiled import CompiledRunner
from auditor.runtime.program import Program
from auditor.runtime.workers import side_by_side, single_threaded_blas
from auditor.search.race import find_witnesses
from auditor.search.thrift import find_with_few_runs
from auditor.spec.datasets import Pair
from auditor.stats.betting import margin_in_nats

_MOST_WITNESSES = 3
_BOUNDS = _MOST_WITNESSES * (counts.BOUNDS + trace.BOUNDS + curve.BOUNDS)
_BASELINE_SHARE = 0.2
# A short audit comes first, on this share of the error rate, and ends the search for gross leaks.
_QUICK_RUNS, _QUICK_SHARE = 4900, 0.25
_WORTH_A_RARE_EVENT = 1.02
_LEAST_UNITS, _LEAST_CHUNKS = 4, 12
# So that a long audit soon has a bound to show, and to keep after Ctrl-C.
_LATEST_FIRST_LOOK = 1_000_000
# As shares of the claim or the bound: a gain too small to go on for, and a gap too small to hide
# a violation that matters.
_STALLED, _SETTLED = 0.003, 0.0005
# Hits on a that the search needs before it can tell an event from luck.
_HITS_TO_NOTICE = 30
# Replays that must share the highest weight, to show that no rarer run would weigh more.
_RUNS_AT_CEILING = 20


def audit_by_sampling(job: Job, methods: tuple[str, ...]) -> None:
    """Leaves its best bound in `job.best` after every look, unless a higher one is there.

    Guarantee: all bounds of all looks hold together, except with probability `job.error_rate`.
    Each is valid at every sample size, so dropping a witness or stopping early costs nothing.
    """
    # A mechanism that cannot use our threads may be using BLAS's.
    with single_threaded_blas() if job.runner.is_thread_safe else nullcontext():
        error_rate = job.error_rate
        if "trace" in methods and may_have_baseline(job):
            audit_against_baseline(job, _BASELINE_SHARE * error_rate)
            error_rate *= 1 - _BASELINE_SHARE
            if job.is_refuted and not job.budget.is_given:
                return
            job.budget.plan(job.runner)
        try:
            job.budget.plan_for_speed(job.runner)
            if _stops_once_refuted(job) and job.budget.planned > 5 * _QUICK_RUNS:
                with job.budget.limited_to(_QUICK_RUNS):
                    _search_and_confirm(job, methods, _QUICK_SHARE * error_rate)
                if job.is_refuted:
                    return
                job.best, error_rate = None, (1 - _QUICK_SHARE) * error_rate
            _search_and_confirm(job, methods, error_rate)
        except NoAnswer:  # The runner's notes say why. A violation that was shown stands.
            job.best = replace(
                job.best or Finding.of_nothing("counts"), could_refute=False, notes=()
            )


def _stops_once_refuted(job: Job) -> bool:
    """A black box's runs are costly. But against a claim of 0, the loss is being measured."""
    is_costly = job.runner.setting.mechanism.is_black_box
    return is_costly and job.claim._claimed > 0 and not job.budget.is_given


def _search_and_confirm(job: Job, methods: tuple[str, ...], error_rate: float) -> None:
    budget, earlier, previous = job.budget, job.best, 0.0
    job.stage = "searching"
    trials, search_runs = _trials(job, methods, error_rate)
    job.stage, spent_before = "confirming", budget.used
    most_looks = 20 if _stops_once_refuted(job) and budget.planned > 5 * _QUICK_RUNS else 5
    findings: dict[Trial, Finding] = {}
    spent = dict.fromkeys(trials, 0.0)
    for look in itertools.count(1):
        first = min(budget.planned // 20, _LATEST_FIRST_LOOK)
        doubling = max(budget.used - spent_before, first, 64)
        allowance = min(doubling, max(budget.planned // most_looks, 64), budget.left)
        if not (trials and all(advance(job, trial, allowance / len(trials)) for trial in trials)):
            return
        findings |= {trial: trial.look() for trial in trials}
        spent |= {trial: spent[trial] + allowance / len(trials) for trial in trials}
        leader = max(findings, key=lambda trial: findings[trial].lower)
        best, reach = findings[leader], max(trial.reach() for trial in findings)
        sight = Sight(
            search_runs,
            spent[leader] / leader.runs_per_unit,
            margin_in_nats(error_rate / _BOUNDS),
            job.runner.widest_form.rows - 1,
            _ceiling(job, findings, best.pair),
        )
        best = replace(_qualified(job, best, reach, search_runs), sight=sight)
        job.best = best if earlier is None or best.lower > earlier.lower else earlier
        if earlier and job.best is earlier and best.could_refute and not job.is_refuted:
            # These runs do not show another sampler's reach, but mark an exact result as a bound.
            seen = sight if earlier.guarantee == "exact" else None
            job.best = replace(earlier, notes=(*earlier.notes, *best.notes), sight=seen)
        if budget.is_late() or (
            not budget.is_given and _can_stop(job, best, previous, len(trials))
        ):
            return
        previous = best.lower
        if look > 1 and budget.used - spent_before > budget.planned / 12:
            growths = {trial: max(1.0, budget.planned / runs) for trial, runs in spent.items()}
            trials = _contenders(trials, findings, growths)
        if job.claim._claimed > 0 and not job.is_refuted:
            # A black box's runs go to the witnesses that are about to refute, if any are.
            suspects: list[Trial] = [t for t in findings if isinstance(t, Bundle) and t.is_suspect]
            trials = suspects or trials
            if suspects and budget.left < budget.planned / 5:
                budget.allow_overtime()


def _ceiling(job: Job, trials: Iterable[Trial], pair: Pair | None) -> float | None:
    """The highest log weight of this pair's replays, if many of them have it.

    Laplace weights level off at the whole cost of the shift, while Gaussian ones have no highest.
    """
    program = job.runner.typical if isinstance(job.runner, CompiledRunner) else None
    if not isinstance(program, Program) or program.has_other_randomness:
        return None  # The weights say nothing of noise that is not shifted.
    for trial in trials:
        if isinstance(trial, SampledTrial) and trial.tallier.trace and trial.tallier.pair is pair:
            weights = trial.tallier.opening.series[-1]
            highest = float(weights.max(initial=0.0))
            if highest > 1 and np.sum(weights > highest * (1 - 1e-5)) >= _RUNS_AT_CEILING:
                return math.log(highest)
    return None


def _contenders(
    running: list[Trial], findings: dict[Trial, Finding], growths: dict[Trial, float]
) -> list[Trial]:
    """The trial that should end highest once its runs have grown so, and a possible leak."""

    def projected(trial: Trial) -> float:
        lower, estimate = findings[trial].lower, findings[trial].estimate or 0.0
        if math.isinf(estimate):
            return lower + math.log(growths[trial]) * (lower > 0)
        return estimate - (estimate - lower) / math.sqrt(growths[trial])

    # A lead may have been luck. A dropped trial returns if it should pass what the others can show.
    ceiling = max(findings[trial].estimate or 0.0 for trial in running)
    field = [trial for trial in findings if trial in running or projected(trial) > ceiling]
    leader = max(field, key=projected)
    # An output not yet seen on b shows nothing at first, and then more with every run.
    unseen = [trial for trial in field if findings[trial].estimate == math.inf]
    return [leader] if leader in unseen else [leader, *unseen[:1]]


def _trials(job: Job, methods: tuple[str, ...], error_rate: float) -> tuple[list[Trial], int]:
    """The safe witness, and bolder ones if there are any; and the size of their search."""
    error_rate /= _BOUNDS
    if job.runner.setting.mechanism.is_black_box:
        by_pair, search_runs = find_with_few_runs(job, margin_in_nats(error_rate))
        return [Bundle(job, each, error_rate) for each in by_pair[:_MOST_WITNESSES]], search_runs
    proposals, search_runs = find_witnesses(job, methods, margin_in_nats(error_rate))
    trials: list[Trial] = [SampledTrial(job, each, methods, error_rate) for each in proposals]
    if proposals and "trace" in methods:
        rare = propose_rare_event(job, proposals[0].pair, error_rate)
        # An event that can be seen to happen is the better witness, unless it shows much less.
        if rare and rare.promise > _WORTH_A_RARE_EVENT * proposals[0].promise:
            trials.insert(1, TiltedTrial(job, rare, error_rate))
    return trials[:_MOST_WITNESSES], search_runs


def advance(job: Job, trial: Trial, allowance: float) -> bool:
    """Spend up to this many runs. The chunks and their seeds do not depend on the threads."""
    step, units = trial.units_per_chunk, int(allowance / trial.runs_per_unit)
    if isinstance(trial, Bundle):  # Equal chunks keep a slow box's processes equally busy.
        step = max(1, -(-units // max(_LEAST_CHUNKS, -(-units // step))))

    def chunks() -> Iterator[tuple[int, int]]:
        for start in range(0, units, step):
            if start and job.budget.is_late():
                return
            size = min(step, units - start)
            job.spend(int(size * trial.runs_per_unit))
            yield job.fresh_seed(), size

    if units < _LEAST_UNITS:
        return False
    if isinstance(trial, SampledTrial | Bundle):
        trial.advance(chunks())
    else:
        for record in side_by_side(trial.draw, chunks(), job.jobs):
            record()
    return True


def _qualified(job: Job, finding: Finding, reach: float, search_runs: int) -> Finding:
    """With what its runs could not have shown."""
    if job.claim._is_refuted_by(finding.lower):
        return finding
    if not job.claim._is_refuted_by(reach):
        note = (
            f"these runs could show a loss of at most {reach:.3g}, even for a mechanism with no "
            "noise: raise --samples or --time, or audit at a smaller claim"
        )
        return replace(finding, could_refute=False, notes=(note,))
    rarest = min(1.0, _HITS_TO_NOTICE / search_runs)
    note = (
        f"even on the worst pairs, a leak that shows in under {rarest:.1g} of runs could be missed"
    )
    return replace(finding, notes=(note,))


def _can_stop(job: Job, finding: Finding, previous: float, trials: int) -> bool:
    if job.is_refuted and _stops_once_refuted(job) and not job.budget.is_limited:
        return True
    scale = max(job.claim._claimed, finding.lower)
    is_close = (finding.estimate or 0.0) - finding.lower <= _SETTLED * scale
    if finding.lower - previous > _STALLED * scale or not (finding.lower or is_close):
        return False
    is_cleared = finding.upper is not None and not job.claim._is_refuted_by(finding.upper)
    return job.is_refuted or (finding.could_refute and trials == 1 and (is_close or is_cleared))
