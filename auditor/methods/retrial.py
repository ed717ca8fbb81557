"""Reads a stored witness, and holds what the methods share when they confirm it with no search."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from auditor.core.events import Event
from auditor.core.releases import STRUCTURE_ROW
from auditor.errors import NotApplicable
from auditor.job import Finding, Job
from auditor.methods.confirming import Schedule, Standing, Trial
from auditor.methods.replay_intervals import Control, beside_rare_event
from auditor.search.event_data import event_of, read_bins, refusing_damage
from auditor.spec.datasets import Pair

_LEAST_RUNS, _FIRST_LOOK = 256, 1 / 64
# As shares of the stored audit's runs, which include its search: what a stored leak gets before it
# is called gone, at least and at most; and what any other witness gets.
_BEFORE_CLEARING, _FOR_A_LEAK, _FOR_OTHERS = 0.25, 2.0, 0.5
_RUNS_FOR_STRUCTURE = 16
_SHARE_FOR_CONTROL = 0.1

CANNOT_BE_MEASURED = "the stored event cannot be measured on this code"


class Kind(Enum):
    """A witness's kind says how the probabilities of its event were found."""

    COMPUTED = auto()
    # By importance sampling, since the event is too rare to count.
    TILTED = auto()
    # In runs that are drawn inside a paving of the noise.
    PAVED = auto()
    COUNTED = auto()


@dataclass(frozen=True)
class StoredWitness:
    """A witness from a report holds all that a new confirmation needs."""

    kind: Kind
    pair: Pair
    # The event as the report holds it, and as a function of the release if runs can count it.
    event_data: Mapping[str, Any]
    event: Event | None
    # The order of the Rényi divergence that was bounded, if the claim has several.
    order: float | None
    shares_hidden: bool
    # The control's bins, and the threshold of the common event beside a rare one.
    control: Mapping[str, Any] | None
    control_edge: float | None
    # What the stored audit did and found.
    method: str
    samples: int | None
    lower: float | None
    was_violated: bool

    @classmethod
    def read(
        cls,
        data: Mapping[str, Any],
        pair: Pair,
        method: str,
        samples: int | None,
        lower: float | None,
        was_violated: bool,
    ) -> "StoredWitness":
        """Read a report's witness. The format names no kind, so this is where it is decided."""
        event_data = data.get("event", {})
        event, kind = event_of(event_data), Kind.COUNTED
        if method in ("exact", "posterior"):
            kind = Kind.COMPUTED
        elif "tilt" in data and event and [axis.edges.size for axis in event.axes] == [1]:
            kind = Kind.TILTED
        elif "paved" in data:
            kind = Kind.PAVED
        edge = float(data["control_edge"]) if "control_edge" in data else None
        sampled = data.get("order"), bool(data.get("shares_hidden")), data.get("control"), edge
        return cls(kind, pair, event_data, event, *sampled, method, samples, lower, was_violated)


class Shown(NamedTuple):
    """This is what the stored pair and event show today."""

    interval: list[float] | None = None
    # Why a new event had to be searched for.
    obstacle: str | None = None
    # Today's witness, if the stored event was sampled.
    evidence: Mapping[str, Any] = {}


class Retrial:
    """A retrial confirms one stored witness again. The job's domain is the stored pair.

    Guarantee: that of the methods, which assume nothing of where a pair or an event came from.
    Assumes: the pair are neighbours, and the job's seeds had no part in choosing the event.
    """

    def __init__(self, job: Job, witness: StoredWitness, *, is_compared: bool) -> None:
        """If it `is_compared`, the interval is made tight even after the verdict is known."""
        self.job, self.witness, self.is_compared = job, witness, is_compared
        self.for_event = job.errors.take(1 / 3, "the stored event")
        self._for_common = job.errors.take(1 / 3, "a common event beside it")
        self.for_search = job.errors.take(1 / 3, "a new search on the pair")
        # The method that takes the witness fills this in.
        self.shown = Shown()

    @cached_property
    def usual_runs(self) -> int:
        """Return the runs of the stored audit, or of a usual one if it sampled nothing."""
        if self.witness.samples is None:
            self.job.budget.plan_for_speed(self.job.runner)
        return max(self.witness.samples or self.job.budget.planned, _LEAST_RUNS)

    def sampled_event(self) -> Event:
        """Return the event, or raise NotApplicable if today's runs cannot be tested with it."""
        job, codes = self.job, self.witness.event_data.get("forms")
        if self.witness.event is None or job.runner.is_posterior:
            raise NotApplicable(CANNOT_BE_MEASURED)
        if codes is not None and job.budget.left >= 8 * _RUNS_FOR_STRUCTURE:
            job.spend(_RUNS_FOR_STRUCTURE)
            releases = job.runner.run(self.witness.pair.a, job.fresh_seed(), _RUNS_FOR_STRUCTURE)
            if not np.isin(releases[STRUCTURE_ROW], codes).any():
                raise NotApplicable("the release has another form now")
        return self.witness.event

    def control(self, event: Event) -> Control | None:
        """Return the stored control. The event's own bins are too few to stand in for one."""
        if self.witness.control is None:
            return None
        with refusing_damage():
            return Control(read_bins(self.witness.control, event))

    def count_common_event(self) -> None:
        """Count the common event beside a rare one, since a baseline compares its interval."""
        job, event, edge = self.job, self.sampled_event(), self.witness.control_edge
        if self.is_compared and edge is not None:
            common = replace(event, axes=(replace(event.axes[0], edges=np.array([edge])),))
            runs = min(_SHARE_FOR_CONTROL * self.usual_runs, job.budget.left / 4)
            pair, control = self.witness.pair, self.control(event)
            today = beside_rare_event(job, pair, common, control, runs, self._for_common)
            self.shown = Shown(today["interval"], None, today)

    def require_rare_event(self) -> None:
        """Raise NotApplicable unless a new tilt has given a bound."""
        if self.job.best is None:
            raise NotApplicable("no rare event can be reached as it was")


class Resampling(Schedule):
    """The schedule of a replay gives a stored leak the runs that first found it."""

    def __init__(self, retrial: Retrial) -> None:
        """Plan the runs, unless the user gave a budget."""
        self._retrial, self._job, self._stored = retrial, retrial.job, retrial.witness
        budget = self._job.budget
        if not budget.is_given:
            share = _FOR_A_LEAK if self._stored.was_violated else _FOR_OTHERS
            budget.planned = int(min(share * retrial.usual_runs, budget.left))

    def allowance(self, standing: Standing) -> float:
        budget = self._job.budget
        doubling = max(standing.spent, min(_FIRST_LOOK * budget.planned, 100_000), _LEAST_RUNS)
        return doubling if budget.is_given else min(doubling, budget.planned - standing.spent)

    def finding(self, standing: Standing) -> Finding:
        return self._qualified(
            super().finding(standing), standing.leader.detectable_loss(), standing.spent
        )

    def next_trials(self, standing: Standing, found: Finding) -> list[Trial]:
        return [] if self._can_stop(found, standing.spent) else standing.running

    def _can_stop(self, found: Finding, runs: int) -> bool:
        if self._retrial.is_compared or self._job.budget.is_given:
            return False
        if self._is_cleared(found):
            return runs >= _BEFORE_CLEARING * self._retrial.usual_runs
        # A leak that has shrunk may still be one, so it gets all the runs that first found it.
        return self._job.is_refuted or (
            self._has_shrunk(found) and runs >= self._retrial.usual_runs
        )

    def _is_cleared(self, found: Finding) -> bool:
        """Say whether the event shows nothing, or provably no more than the claim allows."""
        return not (found.estimate and self._job.claim._is_refuted_by(_top(found)))

    def _has_shrunk(self, found: Finding) -> bool:
        return self._stored.was_violated and _top(found) < (self._stored.lower or 0.0)

    def _qualified(self, found: Finding, detectable_loss: float, runs: int) -> Finding:
        """Allow no pass where too few runs would make a stored leak look mended."""
        refutes, stored = self._job.claim._is_refuted_by, self._stored
        is_short = stored.was_violated and runs < _FOR_OTHERS * (stored.samples or 0)
        is_gone = self._is_cleared(found) or self._has_shrunk(found)
        if refutes(found.lower) or (refutes(detectable_loss) and (is_gone or not is_short)):
            return found
        note = f"{runs:,} runs neither show a leak nor rule it out: raise --samples or --time"
        return replace(found, could_refute=False, notes=(note,))


def _top(found: Finding) -> float:
    """Return the upper limit on the event's loss. A tilted event has none of its own."""
    interval = None if "tilt" in found.evidence else found.interval
    return interval[1] if interval else np.inf
