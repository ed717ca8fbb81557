"""Adds to a sampled witness what a later run needs in order to be compared with it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import Runner
from auditor.core.counts import Counts
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Axis, Event, Statistic
from auditor.job import Job
from auditor.methods.confirming import NUMBERS_IN_CHUNK
from auditor.search.proposals import Proposal
from auditor.spec.claims import Claim, PureDP
from auditor.spec.datasets import Pair
from auditor.stats.betting import mean_lower_bound, mean_upper_bound

# On each dataset: the runs that are made for a rare event's sake, and those that a control counts.
_MOST_COMMON_RUNS, _MOST_COUNTED_RUNS = 100_000, 400_000
# A control's cells may add this many numbers to a report, or twice those of its event.
_MOST_STORED = 5000


class Control:
    """A control counts a witness's runs in ordered bins that span all of its outputs.

    Less noise makes an event in a tail rarer, so that its interval widens or even falls. It also
    moves the two laws apart where their runs are, and these counts show that. No bound of an audit
    rests on them, so they take none of its error rate.
    """

    def __init__(self, bins: Event) -> None:
        """Take bins as an event whose scores number them. All other outputs are in bin 0."""
        self._bins, self._numbers = bins, bins.all_scores.astype(int)
        self._table = np.zeros((2, self._numbers.max() + 1), int)

    @classmethod
    def along(cls, statistic: Statistic, edges: np.ndarray) -> "Control":
        return cls(Axis(statistic, edges).numbered_bins())

    @classmethod
    def of(cls, proposal: Proposal) -> "Control | None":
        """Use the search's bins: those of its one axis, or else its cells by likelihood ratio."""
        nested_events = proposal.nested_events
        if len(nested_events.axes) == 1:
            return cls.along(nested_events.axes[0].statistic, nested_events.axes[0].edges)
        most = max(_MOST_STORED, 2 * proposal.event.cells.size)
        if not 0 < nested_events.cells.size <= most:
            return None
        numbers = 1.0 + np.unique(nested_events.scores, return_inverse=True)[1]
        return cls(replace(nested_events, scores=numbers))

    @property
    def bin_count(self) -> int:
        return self._table.shape[1]

    def tally(self, releases: Sequence[np.ndarray]) -> np.ndarray:
        """Count the runs on a and on b, on each side where `add` may still have room."""
        table = np.zeros_like(self._table)
        for side in np.flatnonzero(self._has_room).tolist():
            numbers = self._numbers.take(self._bins.cell_of(releases[side]))
            table[side] = np.bincount(numbers, minlength=self.bin_count)
        return table

    def add(self, table: np.ndarray) -> None:
        self._table += table * self._has_room[:, None]

    @property
    def _has_room(self) -> np.ndarray:
        return self._table.sum(axis=1) < _MOST_COUNTED_RUNS

    def as_evidence(self) -> dict[str, Any]:
        """Return the bins and counts as plain data. Their statistics are the event's own."""
        bins = self._bins
        if not self._table.any(axis=1).all():
            return {}
        if len(bins.axes) == 1:
            data = {"edges": bins.axes[0].edges.tolist()}
        else:
            data = {"cells": bins.cells.tolist(), "bins": self._numbers[:-1].tolist()}
        return {"control": data | {"counts": self._table.tolist()}}


def for_replay(counts: Counts, lower: float, claim: Claim, runner: Runner) -> dict[str, Any]:
    """Return what a sampled witness holds besides its event, whose bound is `lower`.

    Guarantee: the top of `interval` fails only if one of the bounds of `counts` does.
    """
    most_on_a = mean_upper_bound(counts.f, counts.on_a, error_rate=counts.error_rate)
    top = counts.claim._loss_from_means(most_on_a, counts.lower_on_b(), counts.scores)
    held: dict[str, Any] = {"interval": [lower, max(lower, top)]}
    if len(claim._measures()) > 1:
        held["order"] = counts.claim._order
    if isinstance(runner, CompiledRunner) and runner.shares_hidden:
        held["shares_hidden"] = True
    return held


def half_space(statistic: Statistic, edge: float, *, is_above: bool) -> Event:
    return Event((Axis(statistic, np.array([edge])),), np.array([[1 + is_above]]), np.ones(1))


def beside_rare_event(
    job: Job, pair: Pair, event: Event, control: Control | None, runs: float, errors: ErrorBudget
) -> dict[str, Any]:
    """Count a control and a common half-space, whose interval tilted runs cannot give.

    Guarantee: both ends of the interval hold together, except with the probability of `errors`.
    Assumes: the event was frozen before these runs, of which it spends at most `runs`.
    """
    counts, each = Counts(PureDP(0), event, errors), int(min(runs / 2, _MOST_COMMON_RUNS))
    batch = job.runner.batch_size
    step = max(1, NUMBERS_IN_CHUNK // job.runner.widest_structure.rows // batch) * batch
    for start in range(0, each, step):
        if start and job.budget.is_late(0.7):
            break
        size = min(step, each - start)
        releases = [job.runner.run(dataset, job.fresh_seed(), size) for dataset in pair]
        counts.add(*(counts.tally(event.cell_of(side)) for side in releases))
        if control:
            control.add(control.tally(releases))
        job.spend(2 * size)
    p, q = (
        np.array([bound(counts.f, tally, error_rate=counts.error_rate) for bound in bounds])
        for tally, bounds in (
            (counts.on_a, (mean_lower_bound, mean_upper_bound)),
            (counts.on_b, (mean_upper_bound, mean_lower_bound)),
        )
    )
    interval = job.claim._loss_of_event(p, q).tolist()
    held = {"interval": interval, "control_edge": float(event.axes[0].edges[0])}
    return held | (control.as_evidence() if control else {})
