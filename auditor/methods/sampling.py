"""Searches for witnesses, freezes them, and confirms them on fresh runs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import ClassVar

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Event
from auditor.errors import NotApplicable
from auditor.job import Finding, Job
from auditor.methods.base import Method
from auditor.methods.confirming import Schedule, Standing, Trial, confirm
from auditor.methods.obstacles import trace_obstacle
from auditor.methods.paved import PavedTrial
from auditor.methods.rare_events import RareEvent, TiltedTrial, propose_rare_event
from auditor.methods.retrial import CANNOT_BE_MEASURED, Kind, Resampling, Retrial, Shown
from auditor.methods.trial import BOUNDS, SampledTrial, SharedRunsTrial
from auditor.program.families import Finite, Shiftable
from auditor.program.paving import can_pave_both
from auditor.report.power import RARE_LEAKS, Resolution
from auditor.search.black_box import find_black_box_witnesses, propose_by_shift
from auditor.search.proposals import Proposal
from auditor.search.rare_outputs import RareOutput, find_rare_output
from auditor.search.successive_halving import find_witnesses
from auditor.spec.claims import EventClaim
from auditor.spec.datasets import Pair
from auditor.stats.betting import margin_in_nats

_MOST_WITNESSES = 3
_QUICK_RUNS = 4900
_WORTH_A_RARE_EVENT = 1.02
# So that a long audit soon has a bound to show, and to keep after Ctrl-C.
_LATEST_FIRST_LOOK = 1_000_000
# As shares of the claim or the bound: a gain too small to go on for, and a gap too small to hide
# a violation that matters.
_STALLED, _SETTLED = 0.003, 0.0005
# Hits on a that the search needs before it can tell an event from luck.
_HITS_TO_NOTICE = 30
# Replays that must share the highest weight, to show that no rarer run would weigh more.
_RUNS_AT_CEILING = 20


# One event, a rare one, or for a black box several that share the runs of one pair.
_Witness = Proposal | RareEvent | RareOutput | list[Proposal]


def sampled_bounds(job: Job) -> tuple[str, ...]:
    """Name those of `trace` and `counts` that the job asks for, and that its mechanism allows."""
    program = job.runner.typical_program
    has_densities = bool(job.runner.noise_shifts or (program is not None and program.sites))
    if job.runner.is_posterior:
        raise NotApplicable("it is a posterior sampler")
    if job.method == "trace" and not has_densities:
        raise NotApplicable("it has no compiled site with a known density and a key of its own")
    if job.method != "auto":
        return (job.method,)
    return ("trace", "counts") if has_densities and not trace_obstacle(job) else ("counts",)


class Sampling(Method[_Witness]):
    """Sampling races pairs and events on some runs, and confirms the best few on fresh ones.

    Guarantee: finite-sample, as that of each trial. The witnesses get equal shares of the budget.
    """

    chosen_by: ClassVar[tuple[str, ...]] = ("auto", "trace", "counts")

    def applies(self) -> bool:
        self._bounds = sampled_bounds(self.job)
        self.job.budget.plan_for_speed(self.job.runner)
        return True

    def search(self, error_rate: float) -> Sequence[_Witness]:
        """Find a safe witness, and bolder ones if there are any."""
        job, self._margin = self.job, margin_in_nats(error_rate / (_MOST_WITNESSES * BOUNDS))
        if job.runner.setting.mechanism.is_black_box:
            return self._of_black_box()
        proposals, self._search_runs = find_witnesses(job, self._bounds, self._margin)
        witnesses: list[_Witness] = [*proposals]
        if proposals and "trace" in self._bounds:
            # The screen ranks an affine release's pairs exactly, and the rounds only by chance.
            pairs = {x.key: x for x in (proposals[0].pair, *job.screened[:1])}.values()
            events = filter(None, (propose_rare_event(job, x, self._margin) for x in pairs))
            rare = max(events, key=lambda each: each.forecast, default=None)
            # An event that can be seen to happen is the better witness, unless it shows much less.
            if rare and rare.forecast > _WORTH_A_RARE_EVENT * proposals[0].forecast:
                witnesses.insert(1, rare)
            output = find_rare_output(job, proposals[0], self._margin)
            if output and output.forecast > proposals[0].forecast:
                witnesses.insert(1, output)
        return witnesses[:_MOST_WITNESSES]

    def _of_black_box(self) -> Sequence[_Witness]:
        job, traced = self.job, None
        if "trace" in self._bounds and isinstance(job.claim, EventClaim) and not self.is_screen:
            traced, self._search_runs = propose_by_shift(job, self._margin)
        if traced and (
            job.method == "trace"
            or (_stops_once_refuted(job) and job.claim._is_refuted_by(traced.forecast))
        ):
            return [traced]
        by_pair, self._search_runs = find_black_box_witnesses(job, self._margin)
        if traced and all(traced.forecast > group[0].forecast for group in by_pair[:1]):
            return [traced, *by_pair[: _MOST_WITNESSES - 1]]
        return by_pair[:_MOST_WITNESSES]

    def confirm(self, witnesses: Sequence[_Witness], errors: ErrorBudget) -> Iterator[Finding]:
        shares = errors.split(_MOST_WITNESSES, "a witness")
        trials = list(map(self._trial, witnesses, shares))
        return confirm(self.job, trials, _Race(self.job, self._search_runs, self._margin))

    def _trial(self, witness: _Witness, errors: ErrorBudget) -> Trial:
        if isinstance(witness, RareEvent):
            return TiltedTrial(self.job, witness, errors)
        if isinstance(witness, RareOutput):
            return PavedTrial(self.job, witness.pair, witness.event, errors)
        if isinstance(witness, Proposal):
            return SampledTrial(self.job, witness, self._bounds, errors)
        return SharedRunsTrial(self.job, witness, errors)

    def reconfirm(self, retrial: Retrial) -> Iterable[Finding] | None:
        """Take any witness that is left, since runs can count a computed event too."""
        by_kind = {Kind.TILTED: self._tilted_again, Kind.PAVED: self._paved_again}
        return by_kind.get(retrial.witness.kind, self._counted_again)(retrial)

    def _paved_again(self, retrial: Retrial) -> Iterator[Finding]:
        job, pair, event = self.job, retrial.witness.pair, retrial.sampled_event()
        runner = job.runner
        if not (
            isinstance(runner, CompiledRunner) and can_pave_both(runner.matching_programs(pair))
        ):
            raise NotApplicable(CANNOT_BE_MEASURED)
        yield from self._shown_again(retrial, PavedTrial(job, pair, event, retrial.for_event))

    def _tilted_again(self, retrial: Retrial) -> Iterator[Finding]:
        """Choose the tilt and its threshold anew, since they fit only one law of the noise."""
        retrial.count_common_event()
        job, errors, schedule = self.job, retrial.for_event, Resampling(retrial)
        rare = propose_rare_event(job, retrial.witness.pair, margin_in_nats(errors.rate / BOUNDS))
        if rare and rare.forecast > 0:
            yield from confirm(job, [TiltedTrial(job, rare, errors)], schedule)
        retrial.require_rare_event()

    def _counted_again(self, retrial: Retrial) -> Iterator[Finding]:
        job, stored, event = self.job, retrial.witness, retrial.sampled_event()
        if isinstance(job.claim, EventClaim) and not event.is_set:
            raise NotApplicable(CANNOT_BE_MEASURED)
        if isinstance(job.runner, CompiledRunner):
            job.runner.shares_hidden = stored.shares_hidden
        measures, bounds = job.claim._measures(), sampled_bounds(job)
        measure = next((each for each in measures if each._order == stored.order), measures[0])
        likelier = event.cells[event.scores >= np.median(event.scores)]
        nested_events = Event(event.axes, likelier, np.ones(len(likelier)))
        method = "counts" if stored.method == "counts" else bounds[0]
        proposal = Proposal(0.0, stored.pair, event, method, measure, nested_events)
        control = retrial.control(event)
        trial = SampledTrial(job, proposal, bounds, retrial.for_event, lambda _: control)
        yield from self._shown_again(retrial, trial)

    def _shown_again(self, retrial: Retrial, trial: Trial) -> Iterator[Finding]:
        stored, found = retrial.witness, None
        for found in confirm(self.job, [trial], Resampling(retrial)):
            if "description" in stored.event_data:  # It names single values, which edges do not.
                found.evidence["event"]["description"] = stored.event_data["description"]
            retrial.shown = Shown(found.interval, None, found.evidence)
            yield found
        if found and found.lower == 0 and stored.lower != 0:
            raise NotApplicable("the stored event shows no loss now")


class QuickCounts(Sampling):
    """This short audit of a black box comes before the full one, to end early on a gross leak."""

    chosen_by = ("auto", "counts")
    share = 0.25
    is_screen = True

    def applies(self) -> bool:
        is_wanted = _stops_once_refuted(self.job) and super().applies()
        return is_wanted and self.job.budget.planned > 5 * _QUICK_RUNS

    def planned(self) -> AbstractContextManager[None]:
        budget = self.job.budget  # Accounting's calls are part of this first look.
        return budget.limited_to(max(_QUICK_RUNS - budget.used, _QUICK_RUNS // 2))


def _stops_once_refuted(job: Job) -> bool:
    """Say whether runs are too costly to tighten a violation. A claim of 0 is a measurement."""
    is_costly = job.runner.setting.mechanism.is_black_box
    return is_costly and job.claim._claimed > 0 and not job.budget.is_given


class _Race(Schedule):
    """This schedule gives all witnesses runs at first, and then only those that may end highest."""

    def __init__(self, job: Job, search_runs: int, margin: float) -> None:
        self._job, self._search_runs, self._margin = job, search_runs, margin
        is_long = _stops_once_refuted(job) and job.budget.planned > 5 * _QUICK_RUNS
        self._least_looks, self._previous = 20 if is_long else 5, 0.0

    def allowance(self, standing: Standing) -> float:
        planned = self._job.budget.planned
        doubling = max(standing.spent, min(planned // 20, _LATEST_FIRST_LOOK), 64)
        return min(doubling, max(planned // self._least_looks, 64))

    def finding(self, standing: Standing) -> Finding:
        job, leader = self._job, standing.leader
        best = standing.findings[leader]
        detectable_loss = max(each.detectable_loss() for each in standing.findings)
        resolution = Resolution(
            self._search_runs,
            standing.runs[leader] / leader.runs_per_unit,
            self._margin,
            job.runner.widest_structure.rows - 1,
            _ceiling(job, standing.findings, best.pair),
        )
        found = _qualified(job, best, detectable_loss, self._search_runs)
        return replace(found, resolution=resolution)

    def next_trials(self, standing: Standing, found: Finding) -> list[Trial]:
        job, budget, trials = self._job, self._job.budget, standing.running
        if not budget.is_given and _can_stop(job, found, self._previous, len(trials)):
            return []
        self._previous = found.lower
        if standing.looks > 1 and standing.spent > budget.planned / 12:
            growths = {t: max(1.0, budget.planned / runs) for t, runs in standing.runs.items()}
            trials = _contenders(trials, standing.findings, growths)
        if job.claim._claimed == 0 or job.is_refuted:
            return trials
        # A black box's runs go to the witnesses that are about to refute, if any are.
        suspects: list[Trial] = [
            t for t in standing.findings if isinstance(t, SharedRunsTrial) and t.is_suspect
        ]
        steady: list[Trial] = []
        if job.runner.noise_shifts:  # A count's lucky estimate must not crowd out a steady weight.
            traced = [(t, x) for t, x in standing.findings.items() if x.method == "trace"]
            steady = [t for t, _ in traced if t is standing.leader]
            suspects = [
                t for t, x in traced if job.claim._is_refuted_by(x.estimate or 0)
            ] or suspects
        if suspects and budget.left < budget.planned / 5:
            budget.allow_overtime()
        return list(dict.fromkeys([*(suspects or trials), *steady]))


def _ceiling(job: Job, trials: Iterable[Trial], pair: Pair | None) -> float | None:
    """Return the highest log weight of this pair's coupled runs, if many of them have it.

    Laplace weights level off at the whole cost of the shift, while Gaussian ones have no highest.
    """
    program = job.runner.typical_program
    if program is None or program.has_other_randomness:
        return None  # The weights say nothing of noise that is not shifted.
    if not all(isinstance(site.family, Shiftable | Finite) for site in program.sites):
        return None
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
    """Choose the trial with the best projected bound, and one whose event is still unseen on b."""

    def projected(trial: Trial) -> float:
        lower, estimate = findings[trial].lower, findings[trial].estimate or 0.0
        if math.isinf(estimate):
            return lower + math.log(growths[trial]) if lower > 0 else lower
        return estimate - (estimate - lower) / math.sqrt(growths[trial])

    # A lead may have been luck. A dropped trial returns if it should pass what the others can show.
    ceiling = max(findings[trial].estimate or 0.0 for trial in running)
    field = [trial for trial in findings if trial in running or projected(trial) > ceiling]
    leader = max(field, key=projected)
    # An output not yet seen on b shows nothing at first, and then more with every run.
    unseen = [trial for trial in field if findings[trial].estimate == math.inf]
    return [leader] if leader in unseen else [leader, *unseen[:1]]


def _qualified(job: Job, finding: Finding, detectable_loss: float, search_runs: int) -> Finding:
    """Add a note on the largest loss, or the rarest leak, that this many runs could detect."""
    if job.claim._is_refuted_by(finding.lower):
        return finding
    if not job.claim._is_refuted_by(detectable_loss):
        note = (
            f"these runs could show a loss of at most {detectable_loss:.3g}, even for a "
            "mechanism with no noise: raise --samples or --time, or audit at a smaller claim"
        )
        return replace(finding, could_refute=False, notes=(note,))
    rarest = min(1.0, _HITS_TO_NOTICE / search_runs)
    note = f"{RARE_LEAKS} {rarest:.1g} of runs could be missed"
    return replace(finding, notes=(note,))


def _can_stop(job: Job, finding: Finding, previous: float, trials: int) -> bool:
    """Say whether more runs would change neither the verdict nor, by much, the bound."""
    if job.is_refuted and _stops_once_refuted(job) and not job.budget.is_limited:
        return True
    scale = max(job.claim._claimed, finding.lower)
    is_close = (finding.estimate or 0.0) - finding.lower <= _SETTLED * scale
    if finding.lower - previous > _STALLED * scale or not (finding.lower or is_close):
        return False
    is_cleared = finding.upper is not None and not job.claim._is_refuted_by(finding.upper)
    # Against a claim of 0 the loss is being measured, and one look without a gain may be luck.
    is_settled = job.is_refuted and (job.claim._claimed > 0 or is_close)
    return is_settled or (finding.could_refute and trials == 1 and (is_close or is_cleared))
