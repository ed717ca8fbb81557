"""Measures a stored witness again, by the method that first confirmed it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from auditor.errors import NotApplicable
from auditor.job import Finding, Job
from auditor.methods.comparable import Control, beside_rare_event
from auditor.methods.enumeration import Enumeration
from auditor.methods.gaussian_null import GaussianNull
from auditor.methods.integration import Integration, known_law
from auditor.pipeline import apply, bound_loss, keep
from auditor.posterior.runner import PosteriorRunner
from auditor.regression.damage import require_known_entries
from auditor.regression.posteriors import Recheck
from auditor.regression.resampling import Resampling
from auditor.regression.stored import Stored
from auditor.report.model import Fields
from auditor.runtime.compiled import CompiledRunner
from auditor.runtime.releases import FORM_ROW
from auditor.search.events import Event
from auditor.search.stored_events import event_of, read_bins, refusing_damage
from auditor.spec.claims import EventClaim
from auditor.spec.datasets import Pair
from auditor.verdict import interval_of

_RUNS_FOR_FORM = 16
_SHARE_FOR_CONTROL = 0.1
# A training run's bound that is this share of its estimate says enough in a replay.
_CLOSE = 0.9

_OTHER_FORM = "the release has another form now"
_OTHER_METHOD = "the stored event cannot be measured on this code"
_NO_EVENT = "the witness holds no event"
_SHOWS_NOTHING = "the stored event shows no loss now"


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
        if self._has_other_form(data.get("forms")):
            return Shown(obstacle=_OTHER_FORM)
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

    def _has_other_form(self, forms: list[int] | None) -> bool:
        job = self._job
        if forms is None or job.budget.left < 8 * _RUNS_FOR_FORM:
            return False
        job.spend(_RUNS_FOR_FORM)
        codes = job.runner.run(self._pair.a, job.fresh_seed(), _RUNS_FOR_FORM)[FORM_ROW]
        return not np.isin(codes, forms).any()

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
