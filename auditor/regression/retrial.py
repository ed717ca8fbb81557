"""Measures a stored witness again, by the method that first confirmed it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Event
from auditor.core.releases import STRUCTURE_ROW
from auditor.engine.pipeline import apply, bound_loss, keep
from auditor.engine.verdict import interval_of
from auditor.errors import NotApplicable
from auditor.job import Finding, Job
from auditor.methods.confirming import Schedule, Standing, Trial, confirm
from auditor.methods.enumeration import Enumeration
from auditor.methods.gaussian_null import GaussianNull
from auditor.methods.integration import Integration, known_law
from auditor.methods.posterior import Confirmation
from auditor.methods.rare_events import TiltedTrial, propose_rare_event
from auditor.methods.replay_intervals import Control, beside_rare_event
from auditor.methods.sampling import sampled_bounds
from auditor.methods.trial import BOUNDS, SampledTrial
from auditor.posterior.extremes import Peak
from auditor.posterior.gaussians import Gaussians
from auditor.posterior.runner import PosteriorRunner
from auditor.posterior.search import Guess
from auditor.posterior.witnesses import values_at
from auditor.regression.damage import require_known_entries
from auditor.regression.stored import Stored
from auditor.report.model import Fields
from auditor.search.event_data import event_of, read_bins, refusing_damage
from auditor.search.proposals import Proposal
from auditor.spec.claims import EventClaim, PureDP
from auditor.spec.datasets import Pair
from auditor.stats.betting import margin_in_nats

_LEAST_RUNS, _FIRST_LOOK = 256, 1 / 64
# As shares of the stored audit's runs, which include its search: what a stored leak gets before it
# is called gone, at least and at most; and what any other witness gets.
_BEFORE_CLEARING, _FOR_A_LEAK, _FOR_OTHERS = 0.25, 2.0, 0.5

_RUNS_FOR_STRUCTURE = 16
_SHARE_FOR_CONTROL = 0.1
# A training run's bound that is this share of its estimate says enough in a replay.
_CLOSE = 0.9

_OTHER_STRUCTURE = "the release has another form now"
_OTHER_METHOD = "the stored event cannot be measured on this code"
_NO_EVENT = "the witness holds no event"
_SHOWS_NOTHING = "the stored event shows no loss now"


class Recheck(Confirmation):
    """Guarantee: that of `Confirmation`, whose bounds hold at any point and in either direction."""

    def __init__(self, job: Job, pair: Pair, errors: ErrorBudget) -> None:
        nowhere = Gaussians.standard(1, 0)
        super().__init__(job, Guess(0.0, pair, (nowhere, nowhere)), errors, None, is_needed=True)

    def measure(self, event: Mapping[str, Any]) -> Finding | None:
        """Give None if the event is a fitted one, or means nothing for this model."""
        runner, (a, b) = self._runner, self._pair
        if runner.model(a).structure != runner.model(b).structure:
            return None
        if not (runner.shares_values(self._pair) and self._density.is_whole):
            return None
        if "near" in event and isinstance(self._job.claim, PureDP):
            self._at_points(event)
        elif [axis["kind"] for axis in event.get("axes", ())] == ["log_ratio"] and (
            both := self._integrated()
        ):
            self._by_nodes(both)
        return self.best

    def _at_points(self, event: Mapping[str, Any]) -> None:
        highest = self._peak(event["near"], self._pair, self._stacks)
        if highest and "or_near" in event:
            if lowest := self._peak(
                event["or_near"], self._pair.reversed(), self._stacks.reversed()
            ):
                self._by_ends([highest, lowest])
        elif highest and (both := self._integrated()):
            self._by_peak(both, highest)

    def _peak(self, point: dict[str, Any], pair: Pair, stacks: Pair) -> Peak | None:
        """The certified log ratio there, if the point is inside both supports."""
        values = values_at(self._density, point)
        if values is None:
            return None
        a, b = zip(map(self._runner.density, pair), stacks, strict=True)
        on_a, on_b = (
            density.at_values(values[None, None], stack).item() for density, stack in (a, b)
        )
        peak = Peak(np.array([on_a - on_b]), values[None], values[None], np.zeros(1, bool))
        peak.ratio[0] -= self._rounding(peak) / 2
        return peak if np.isfinite(peak.ratio[0]) else None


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
        nested_events = Event(event.axes, likelier, np.ones(len(likelier)))
        proposal = Proposal(0.0, self._pair, event, method, measure, nested_events)
        self._plan()
        return confirm(job, [SampledTrial(job, proposal, methods, errors, lambda _: control)], self)

    def tilt(self, errors: ErrorBudget) -> Iterator[Finding]:
        self._plan()
        rare = propose_rare_event(self._job, self._pair, margin_in_nats(errors.rate / BOUNDS))
        if rare and rare.forecast > 0:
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
        return self._qualified(
            super().finding(standing), standing.leader.detectable_loss(), standing.spent
        )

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

    def _qualified(self, found: Finding, detectable_loss: float, runs: int) -> Finding:
        """Too few runs must not make a stored leak look mended."""
        refutes, stored = self._job.claim._is_refuted_by, self._stored
        is_short = stored.was_violated and runs < _FOR_OTHERS * (stored.samples or 0)
        is_gone = self._is_cleared(found) or self._has_shrunk(found)
        if refutes(found.lower) or (refutes(detectable_loss) and (is_gone or not is_short)):
            return found
        note = f"{runs:,} runs neither show a leak nor rule it out: raise --samples or --time"
        return replace(found, could_refute=False, notes=(note,))


def _top(found: Finding) -> float:
    """Of the event's loss. A tilted one has none: its interval is that of a common event."""
    interval = None if "tilt" in found.evidence else interval_of(found)
    return interval[1] if interval else np.inf


class Shown(NamedTuple):
    """What the stored pair and event show today."""

    interval: list[float] | None = None
    # Why a new event had to be searched for.
    obstacle: str | None = None
    # Today's witness, if the stored event was sampled.
    evidence: Mapping[str, Any] = {}


class Retrial:
    """Confirms a stored witness with no search. The job's domain is the stored pair.

    Guarantee: that of the methods, which assume nothing of where a pair or an event came from.
    Assumes: the pair are neighbours, and the job's seeds had no part in choosing the event.
    """

    def __init__(self, job: Job, stored: Stored, pair: Pair, *, is_compared: bool) -> None:
        """If it `is_compared`, the interval is made tight even after the verdict is known."""
        self._job, self._stored, self._pair, self._is_compared = job, stored, pair, is_compared
        self._witness = stored.witness or Fields()
        self._resampling = Resampling(job, stored, pair, is_compared=is_compared)
        self._for_event = job.errors.take(1 / 3, "the stored event")
        self._for_common = job.errors.take(1 / 3, "a common event beside it")
        self._for_search = job.errors.take(1 / 3, "a new search on the pair")

    def run(self) -> Shown:
        job, event = self._job, self._witness.get("event", {})
        job.stage = "replaying"
        self._require_sound(event)
        shown = self._on_stored_event()
        require_known_entries(event, job.runner)  # By now a black box has shown more of its forms.
        if shown.obstacle:
            job.best = None
            job.budget.plan(job.runner)
            bound_loss(job, self._for_search)
            note = f"{shown.obstacle}, so a new event was searched for on the stored pair"
            job.best = _noted(job.best, note)
        job.pairs_tried = 0
        job.note_pair(self._pair)
        if job.best and job.best.lower == np.inf:
            return Shown([np.inf, np.inf])
        return shown

    def _require_sound(self, data: Mapping[str, Any]) -> None:
        """Also for an event that will not be counted, as an exact one is not."""
        event_of(data)
        require_known_entries(data, self._job.runner)

    def _control(self, event: Event) -> Control | None:
        if "control" not in self._witness:
            return None
        with refusing_damage():
            return Control(read_bins(self._witness["control"], event))

    def _on_stored_event(self) -> Shown:
        job, data = self._job, self._witness.get("event")
        if data is None:
            return Shown(obstacle=_NO_EVENT)
        if isinstance(job.runner, PosteriorRunner) and not job.runner.is_finite:
            return self._on_posterior(data)
        if self._stored.method in ("exact", "posterior") and self._is_computed():
            assert job.best is not None
            return Shown(interval_of(job.best) if data.get("axes") else None)
        event = event_of(data)
        if event is None or isinstance(job.runner, PosteriorRunner):
            return Shown(obstacle=_OTHER_METHOD)
        if self._has_other_structure(data.get("forms")):
            return Shown(obstacle=_OTHER_STRUCTURE)
        if "tilt" in self._witness and [axis.edges.size for axis in event.axes] == [1]:
            return self._on_rare_event(event)
        if isinstance(job.claim, EventClaim) and not event.is_set:
            return Shown(obstacle=_OTHER_METHOD)
        keep(job, self._resampling.count(event, self._control(event), self._for_event))
        if job.best is None:
            return Shown()
        if "description" in data:  # It names single values, which the edges alone do not.
            job.best.evidence["event"]["description"] = data["description"]
        is_stale = job.best.lower == 0 and self._stored.lower != 0
        return Shown(interval_of(job.best), _SHOWS_NOTHING if is_stale else None, job.best.evidence)

    def _on_posterior(self, event: Fields) -> Shown:
        job = self._job
        found = Recheck(job, self._pair, self._for_event).measure(event)
        if found is None:
            return Shown(obstacle=_OTHER_METHOD)
        keep(job, [found])
        is_half = "or_near" in event and not job.is_refuted
        obstacle = "half the range of the log ratio cannot clear a claim" if is_half else None
        return Shown(interval_of(found), obstacle)

    def _is_computed(self) -> bool:
        """An exact witness's event attains its pair's loss, so that loss is what is compared."""
        job = self._job
        has_density = isinstance(job.runner, CompiledRunner) and known_law(job.runner)
        with suppress(NotApplicable):
            apply((Integration if has_density else Enumeration)(job), self._for_event)
        return job.best is not None

    def _has_other_structure(self, structures: list[int] | None) -> bool:
        job = self._job
        if structures is None or job.budget.left < 8 * _RUNS_FOR_STRUCTURE:
            return False
        job.spend(_RUNS_FOR_STRUCTURE)
        codes = job.runner.run(self._pair.a, job.fresh_seed(), _RUNS_FOR_STRUCTURE)[STRUCTURE_ROW]
        return not np.isin(codes, structures).any()

    def _on_rare_event(self, event: Event) -> Shown:
        """A tilt fits one law of the noise only, so it is made again, with its threshold."""
        job, today = self._job, {}
        if self._is_compared and "control_edge" in self._witness:
            axis = replace(event.axes[0], edges=np.array([float(self._witness.control_edge)]))
            runs = min(_SHARE_FOR_CONTROL * self._resampling.usual_runs, job.budget.left / 4)
            common, control = replace(event, axes=(axis,)), self._control(event)
            today = beside_rare_event(job, self._pair, common, control, runs, self._for_common)
        if (training := GaussianNull(job, self._says_enough)).applies():
            apply(training, self._for_event)
        else:
            keep(job, self._resampling.tilt(self._for_event))
        obstacle = None if job.best else "no rare event can be reached as it was"
        return Shown(today.get("interval"), obstacle, today)

    def _says_enough(self, found: Finding) -> bool:
        refutes, estimate = self._job.claim._is_refuted_by, found.estimate or 0.0
        return refutes(found.lower) or (found.lower > _CLOSE * estimate and not refutes(estimate))


def _noted(finding: Finding | None, note: str) -> Finding | None:
    return finding and replace(finding, notes=(*finding.notes, note))
