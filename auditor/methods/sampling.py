"""Searches for witnesses, freezes them, and confirms them on fresh runs by `counts` and `trace`."""

from dataclasses import replace
from typing import Any

import numpy as np

from auditor.job import Finding, Job
from auditor.methods import counts, trace
from auditor.search.proposals import Proposal
from auditor.search.race import find_witnesses
from auditor.search.wording import event_as_data
from auditor.stats.betting import margin_in_nats

_MOST_WITNESSES = 2
_NUMBERS_IN_MEMORY = 2**20
# As shares of the claim or the bound: a gain too small to go on for, and a gap too small to hide
# a violation that matters.
_STALLED, _SETTLED = 0.003, 0.0005
# Hits on a that the search needs before it can tell an event from luck.
_HITS_TO_NOTICE = 30


class _Trial:
    """One frozen witness, and the runs spent on it."""

    def __init__(
        self, job: Job, proposal: Proposal, methods: tuple[str, ...], error_rate: float
    ) -> None:
        self._job, self._methods = job, methods
        self._pair, self._event = proposal.pair, proposal.event.simplified()
        self.counts = counts.Counts(job.claim, self._event, error_rate)
        is_traced = proposal.method == "trace" and job.runner.can_couple(self._pair)
        self._trace = trace.Trace(self.counts) if is_traced else None
        self._shift: dict[str, np.ndarray] = {}
        self.finding: Finding | None = None

    def advance(self, allowance: int) -> None:
        job, runner = self._job, self._job.runner
        step = min(_NUMBERS_IN_MEMORY // runner.widest_form.rows, job.budget.planned // 100, 2**16)
        step = max(1, step // runner.batch_size) * runner.batch_size
        # A traced run is two runs. Counts beside it get half as many on a as on b.
        while (
            runs := min(
                step * (1 + bool(self._trace)), int(allowance / (2.5 if self._trace else 2))
            )
        ) > 1:
            if self._trace:
                coupled = runner.couple(self._pair, job.fresh_seed(), runs)
                cells, self._shift = self._event.cell_of(coupled.on_b), coupled.shift
                self._trace.add(cells, self._event.cell_of(coupled.replayed), coupled.weights)
                runs_on_a, spent = runs // 2, 2 * runs + runs // 2
            else:
                cells = self._event.cell_of(runner.run(self._pair.b, job.fresh_seed(), runs))
                runs_on_a, spent = runs, 2 * runs
            self.counts.add(self.counts.on_b, cells)
            on_a = runner.run(self._pair.a, job.fresh_seed(), runs_on_a)
            self.counts.add(self.counts.on_a, self._event.cell_of(on_a))
            allowance -= spent
            job.spend(spent)
            if job.budget.is_late():
                break
        if self.counts.on_a.any():
            self.finding = self._look()

    def _look(self) -> Finding:
        bounds: dict[str, Any] = {"trace": self._trace, "counts": self.counts}
        lowers = {name: bounds[name].lower() for name in self._methods if bounds[name]}
        method = max(lowers, key=lowers.__getitem__, default=self._methods[0])
        lower, upper = lowers.get(method, 0.0), self.counts.upper()
        upper = None if upper is None else max(upper, lower)
        estimate = max((bounds[method] or self.counts).estimate(), lower)
        evidence: dict[str, Any] = {"event": event_as_data(self._event, self._job.runner)}
        if self._event.is_set:
            evidence["probability_a"], evidence["probability_b"] = self.counts.means
        if method == "trace":
            evidence["shift"] = {label: shift.tolist() for label, shift in self._shift.items()}
        return Finding(
            method,
            "finite_sample",
            lower,
            estimate if upper is None else min(estimate, upper),
            upper,
            self._pair,
            evidence,
        )


def audit_by_sampling(job: Job, methods: tuple[str, ...]) -> None:
    """Leaves its best bound in `job.best` after every look, unless a higher one is there.

    Guarantee: all bounds of all looks hold together, except with probability `job.error_rate`.
    Each is valid at every sample size, so dropping a witness or stopping early costs nothing.
    """
    error_rate = job.error_rate / (_MOST_WITNESSES * (counts.BOUNDS + trace.BOUNDS))
    job.budget.plan_for_speed(job.runner)
    proposals, search_runs = find_witnesses(job, methods, margin_in_nats(error_rate))
    trials = [_Trial(job, proposal, methods, error_rate) for proposal in proposals]
    budget, earlier, previous = job.budget, job.best, 0.0
    job.stage, spent_before = "confirming", budget.used
    while trials:
        doubling = max(budget.used - spent_before, budget.planned // 20, 64)
        allowance = int(min(doubling, max(budget.planned // 5, 64), budget.left))
        for trial in trials:
            trial.advance(allowance // len(trials))
        findings = [trial.finding for trial in trials if trial.finding]
        if not findings:
            return
        best = max(findings, key=lambda finding: finding.lower)
        reach = max(trial.counts.reach() for trial in trials)
        best = _qualified(job, best, reach, search_runs)
        job.best = best if earlier is None or best.lower > earlier.lower else earlier
        is_spent = budget.left < 16 or budget.is_late()
        if is_spent or (not budget.is_given and _can_stop(job, best, previous, len(trials))):
            return
        previous = best.lower
        trials = [t for t in trials if t.finding and (t.finding.estimate or 0.0) >= best.lower]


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
    return replace(
        finding, notes=(f"a leak that shows in under {rarest:.1g} of runs could be missed",)
    )


def _can_stop(job: Job, finding: Finding, previous: float, trials: int) -> bool:
    scale = max(job.claim.epsilon, finding.lower)
    is_close = (finding.estimate or 0.0) - finding.lower <= _SETTLED * scale
    if finding.lower - previous > _STALLED * scale or not (finding.lower or is_close):
        return False
    is_cleared = finding.upper is not None and not job.claim._is_refuted_by(finding.upper)
    return job.is_refuted or (finding.could_refute and trials == 1 and (is_close or is_cleared))
