"""Confirms one frozen witness on fresh runs, by `counts` and `trace`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from auditor.core.error_budget import ErrorBudget
from auditor.job import Finding, Job, Stated
from auditor.methods.comparable import Control, for_replay
from auditor.methods.confirming import Trial, chunk_size
from auditor.methods.counts import Counts
from auditor.methods.curve import Ladder, curve_of
from auditor.methods.opening import Opening
from auditor.methods.portraits import Specimens
from auditor.methods.tallies import SHARE_ON_A, Tallier, Tallies
from auditor.methods.trace import Trace
from auditor.search.proposals import Proposal
from auditor.search.wording import event_as_data

# A trial divides its error budget into this many equal parts.
BOUNDS = Counts.BOUNDS + Trace.BOUNDS + Ladder.BOUNDS
_NUMBERS_IN_MEMORY = 2**20
# Runs that repay compiling for longer batches.
_LONG_AUDIT = 20_000_000
# The units for which a bound is shown, from before the first look.
_FIRST_SHOWN, _LAST_SHOWN = 8, 2**15


class SampledTrial(Trial):
    """Bounds one event's loss by `counts` and `trace`, and keeps what the report draws of it."""

    def __init__(
        self,
        job: Job,
        proposal: Proposal,
        methods: tuple[str, ...],
        errors: ErrorBudget,
        control_for: Callable[[Proposal], Control | None] = Control.of,
    ) -> None:
        self._job, self._methods = job, methods
        self._pair, self._event = proposal.pair, proposal.event.simplified()
        is_costly = job.runner.setting.mechanism.is_black_box
        for_counts = errors.take(Counts.BOUNDS / BOUNDS, "counts")
        for_trace = errors.take(Trace.BOUNDS / BOUNDS, "trace")
        self._counts = Counts(proposal.measure, self._event, for_counts, is_joint=is_costly)
        is_traced = proposal.method == "trace" and job.runner.can_couple(self._pair)
        self._trace = Trace(self._counts, for_trace) if is_traced else None
        self._ladder = Ladder(proposal.ladder, errors.take(Ladder.BOUNDS / BOUNDS, "the curve"))
        self._control = control_for(proposal)
        self._specimens = Specimens(self._event)
        # The cells on a and on b and, under a trace, the replays' cells and weights.
        self._opening = Opening([_LAST_SHOWN] * (4 if is_traced else 2))
        self._looks: dict[int, float] = {}
        parts = self._counts, self._ladder, self._control, self._specimens, self._opening
        self.tallier = Tallier(self._pair, self._event, *parts, self._trace)
        self._shift: dict[str, np.ndarray] = {}
        self.runs_per_unit = 2 + SHARE_ON_A if is_traced else 2.0
        self._runner, rows = job.runner, job.runner.widest_form.rows
        self.units_per_chunk = chunk_size(job, rows)
        if job.budget.planned >= _LONG_AUDIT:
            # Each return to Python may wait for the GIL, which cheap runs do not repay.
            self._runner = job.runner.in_long_batches(_NUMBERS_IN_MEMORY * 3 // 4 // rows)
            if self._runner.batch_size > job.runner.batch_size:
                # So that the runs on a fill a batch too.
                self.units_per_chunk = int(self._runner.batch_size / SHARE_ON_A)

    def advance(self, chunks: Iterable[tuple[int, int]]) -> None:
        for tallies in self._runner.summaries(self.tallier, chunks, self._job.jobs):
            self.add(tallies)

    def add(self, tallies: Tallies) -> None:
        self._counts.add(*tallies.cells)
        self._ladder.add(tallies.rungs)
        if self._control:
            self._control.add(tallies.control)
        self._specimens.add(tallies.specimens)
        self._opening.add(tallies.opening)
        if self._trace:
            self._trace.add(tallies.payoffs)
            self._shift = tallies.shift

    def reach(self) -> float:
        return self._counts.reach()

    def look(self) -> Finding:
        counts = self._counts
        method, lower = self._best_of(counts, self._trace)
        upper, winner = counts.upper(), self._trace if self._trace and method == "trace" else counts
        self._looks[int(counts.on_b.sum() * self.runs_per_unit)] = lower
        upper = None if upper is None else max(upper, lower)
        estimate = max(winner.estimate(), lower)
        evidence: dict[str, Any] = {"event": event_as_data(self._event, self._job.runner)}
        evidence |= for_replay(counts, lower, self._job.claim, self._job.runner)
        evidence |= self._control.as_evidence() if self._control else {}
        limits = []
        if counts.is_of_event:
            evidence["probability_a"], evidence["probability_b"] = counts.means
            limits.append(winner.limits())
        if method == "trace":
            evidence["shift"] = {label: shift.tolist() for label, shift in self._shift.items()}
        tallies = counts.on_a.copy(), counts.on_b.copy()
        return Finding(
            method,
            "finite_sample",
            lower,
            estimate if upper is None else min(estimate, upper),
            upper,
            self._pair,
            evidence,
            lambda: curve_of(limits + self._ladder.limits()),
            distributions=partial(self._specimens.distributions, self._job.runner, tallies),
            progress=partial(self._progress, dict(self._looks)),
            stated=lambda _: [] if counts.is_of_event else self._stated(tallies),
        )

    def _stated(self, tallies: tuple[np.ndarray, np.ndarray]) -> list[Stated]:
        """The frequencies of a score's cells, which its witness does not report."""
        return [
            Stated(dataset, self._event.cell_of, self._event.all_scores, tally / runs, runs)
            for dataset, tally in zip(self._pair, tallies, strict=True)
            if (runs := tally.sum())
        ]

    def _best_of(self, counts: Counts, trace: Trace | None) -> tuple[str, float]:
        bounds: dict[str, Any] = {"trace": trace, "counts": counts}
        lowers = {name: bounds[name].lower() for name in self._methods if bounds[name]}
        method = max(lowers, key=lowers.__getitem__, default=self._methods[0])
        return method, lowers.get(method, 0.0)

    def _progress(self, looks: dict[int, float]) -> dict[int, float]:
        """A bound holds at every number of runs, so earlier looks cost none of the error rate."""
        on_a, on_b, *replays = self._opening.series
        early, units, share = {}, _FIRST_SHOWN, SHARE_ON_A if replays else 1
        while units <= on_b.size and (runs := int(units * self.runs_per_unit)) < min(looks):
            counts = self._counts.emptied()
            counts.add(counts.tally(on_a[: int(share * units)]), counts.tally(on_b[:units]))
            trace = self._trace and self._trace.emptied(counts)
            if trace:
                trace.add(trace.tally(*(series[:units] for series in (on_b, *replays))))
            early[runs], units = self._best_of(counts, trace)[1], 4 * units
        return early | looks
