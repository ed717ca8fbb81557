"""Spends fresh runs on a stored witness, until they have said what they can."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from auditor.core.error_budget import ErrorBudget
from auditor.job import Finding, Job
from auditor.methods.comparable import Control
from auditor.methods.confirming import Schedule, Standing, Trial, confirm
from auditor.methods.rare_events import TiltedTrial, propose_rare_event
from auditor.methods.sampling import sampled_bounds
from auditor.methods.trial import BOUNDS, SampledTrial
from auditor.regression.stored import Stored
from auditor.report.model import Fields
from auditor.runtime.compiled import CompiledRunner
from auditor.search.events import Event
from auditor.search.proposals import Proposal
from auditor.spec.datasets import Pair
from auditor.stats.betting import margin_in_nats
from auditor.verdict import interval_of

_LEAST_RUNS, _FIRST_LOOK = 256, 1 / 64
# As shares of the stored audit's runs, which include its search: what a stored leak gets before it
# is called gone, at least and at most; and what any other witness gets.
_BEFORE_CLEARING, _FOR_A_LEAK, _FOR_OTHERS = 0.25, 2.0, 0.5


class Resampling(Schedule):
    """The schedule of a replay, which gives a stored leak the runs that first found it."""

    def __init__(self, job: Job, stored: Stored, pair: Pair, *, is_compared: bool) -> None:
        self._job, self._stored, self._pair, self._is_compared = job, stored, pair, is_compared

    @cached_property
    def usual_runs(self) -> int:
        if self._stored.samples is None:
            self._job.budget.plan_for_speed(self._job.runner)
        return max(self._stored.samples or self._job.budget.planned, _LEAST_RUNS)

    def count(
        self, event: Event, control: Control | None, errors: ErrorBudget
    ) -> Iterator[Finding]:
        """With no stored control there is none, since the event's own bins are too few for one."""
        job, witness = self._job, self._stored.witness or Fields()
        if isinstance(job.runner, CompiledRunner):
            job.runner.shares_hidden = bool(witness.get("shares_hidden"))
        measures = job.claim._measures()
        measure = next((m for m in measures if m._order == witness.get("order")), measures[0])
        methods = sampled_bounds(job)
        method = "counts" if self._stored.method == "counts" else methods[0]
        likelier = event.cells[event.scores >= np.median(event.scores)]
        ladder = Event(event.axes, likelier, np.ones(len(likelier)))
        proposal = Proposal(0.0, self._pair, event, method, measure, ladder)
        self._plan()
        return confirm(job, [SampledTrial(job, proposal, methods, errors, lambda _: control)], self)

    def tilt(self, errors: ErrorBudget) -> Iterator[Finding]:
        self._plan()
        rare = propose_rare_event(self._job, self._pair, margin_in_nats(errors.rate / BOUNDS))
        if rare and rare.promise > 0:
            yield from confirm(self._job, [TiltedTrial(self._job, rare, errors)], self)

    def _plan(self) -> None:
        budget = self._job.budget
        if not budget.is_given:
            share = _FOR_A_LEAK if self._stored.was_violated else _FOR_OTHERS
            budget.planned = int(min(share * self.usual_runs, budget.left))

    def allowance(self, standing: Standing) -> float:
        budget = self._job.budget
        doubling = max(standing.spent, min(_FIRST_LOOK * budget.planned, 100_000), _LEAST_RUNS)
        return doubling if budget.is_given else min(doubling, budget.planned - standing.spent)

    def finding(self, standing: Standing) -> Finding:
        return self._qualified(super().finding(standing), standing.leader.reach(), standing.spent)

    def next_trials(self, standing: Standing, found: Finding) -> list[Trial]:
        return [] if self._can_stop(found, standing.spent) else standing.running

    def _can_stop(self, found: Finding, runs: int) -> bool:
        if self._is_compared or self._job.budget.is_given:
            return False
        if self._is_cleared(found):
            return runs >= _BEFORE_CLEARING * self.usual_runs
        # A leak that has shrunk may still be one, so it gets all the runs that first found it.
        return self._job.is_refuted or (self._has_shrunk(found) and runs >= self.usual_runs)

    def _is_cleared(self, found: Finding) -> bool:
        """Whether the event shows nothing, or is known to show no more than the claim allows."""
        return not (found.estimate and self._job.claim._is_refuted_by(_top(found)))

    def _has_shrunk(self, found: Finding) -> bool:
        return self._stored.was_violated and _top(found) < (self._stored.lower or 0.0)

    def _qualified(self, found: Finding, reach: float, runs: int) -> Finding:
        """Too few runs must not make a stored leak look mended."""
        refutes, stored = self._job.claim._is_refuted_by, self._stored
        is_short = stored.was_violated and runs < _FOR_OTHERS * (stored.samples or 0)
        is_gone = self._is_cleared(found) or self._has_shrunk(found)
        if refutes(found.lower) or (refutes(reach) and (is_gone or not is_short)):
            return found
        note = f"{runs:,} runs neither show a leak nor rule it out: raise --samples or --time"
        return replace(found, could_refute=False, notes=(note,))


def _top(found: Finding) -> float:
    """Of the event's loss. A tilted one has none: its interval is that of a common event."""
    interval = None if "tilt" in found.evidence else interval_of(found)
    return interval[1] if interval else np.inf
