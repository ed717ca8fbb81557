"""Runs `--baseline`: the stored witnesses first, and then the usual audit.

Each loss's change is judged from the intervals of its witness's event and from its control.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from auditor.core.error_budget import ErrorBudget
from auditor.engine.comparison import Comparison
from auditor.engine.series import Audit, Series
from auditor.errors import AuditError, display_path
from auditor.methods.retrial import Shown
from auditor.options import Options
from auditor.regression.replay import Replay, pair_of, why_no_replay
from auditor.regression.stored import (
    ReplayTask,
    Stored,
    StoredReport,
    kind_of,
    matches,
    tasks_of_column,
)
from auditor.report.model import PROVED, Fields, Report, Result, to_jsonable
from auditor.report.text import format_parameter
from auditor.stats.changes import (
    FALL,
    RISE,
    Separation,
    change_between,
    laws_differ,
    moved_apart,
    separation,
)

# The stored control is one of those that its audit counted, and luck had a part in the choice. An
# audit counts under a hundred, and `compare` keeps the best of one audit for each kind of record.
_MOST_CONTROLS = 10_000
# The chance that a release which changed, and kept its separation, is taken for one that rose.
_DOUBT = 1e-3
# A separation may move by this share when the release is only put in other bins.
_LEAST_MARGIN = 0.025
# A cut of 20% in the noise raises an event's μ by more than this share, even under Laplace noise.
_DRIFT = 0.1
# This is well above what rounding does to an accounted loss, and under what 1% less noise does.
_ACCOUNTED_RISE = 1.005
# These divide the error budget. The stored upper limits had their share in their own audit.
_FOR_SEARCH, _FOR_WITNESSES, _FOR_CONTROLS, _FOR_STORED = 1 / 2, 1 / 8, 1 / 24, 1 / 3
# The stored witnesses get this share of the runs or seconds that the user gave.
_SHARE_OF_BUDGET = 0.3

_AGAIN = "write the baseline again with --json, on code that you trust"
_NO_LIMIT = "its event is fitted anew in each run, or has no upper limit"
_COMMON = "the event is too rare to count, so these figures are of a common one beside it"
_MOVED = "the stored event shows much less, but another one does not, so the release has moved"
_REPAIR = "the baseline violated its claim, so this may be the repair"
_BULK = "the event's own interval cannot settle it, so a rise in rare outputs alone could be missed"
_TOO_WIDE = (
    f"the intervals are too wide to show a rise of {RISE:.0%}: raise --samples, and {_AGAIN}"
)
_OTHER_LAW = "the law of the release has changed since the baseline, so check its noise"
_NO_CONTROL = (
    "the baseline holds only one event, which cannot show a cut in the noise here, since less "
    f"noise makes it rarer or it is nearly certain already: {_AGAIN}"
)
_OLD_AND_WIDE = (
    "the baseline holds only one event, whose intervals are too wide to show a rise of "
    f"{RISE:.0%}: {_AGAIN}. It then holds counts of all outputs, which show a cut in the noise"
)


class Change(NamedTuple):
    """A change says whether a loss rose, fell, is unchanged or could not be compared."""

    change: str
    notes: tuple[str, ...] = ()
    before: list[float] | None = None
    now: list[float] | None = None
    # What the two intervals are of.
    quantity: str = "loss"

    def as_data(self) -> dict[str, Any]:
        return self._asdict() | {"notes": list(self.notes)}

    def as_(self, change: str, *notes: str) -> "Change":
        return self._replace(change=change, notes=(*self.notes, *notes))


def not_measured(result: Result, obstacle: str | None = None) -> Change:
    """Give the change of a witness that has no interval to compare."""
    unfinished = result.notes[:1] if result.verdict == "inconclusive" else []
    return Change("not_compared", (obstacle or [*unfinished, _NO_LIMIT][0],))


def judged(stored: Stored, shown: Shown | None, result: Result, errors: ErrorBudget) -> Change:
    """Compare what a witness showed with what it shows today.

    Guarantee: on unchanged code it says "rose" only if one of the event's two intervals misses
    its loss or, with the probability of `errors`, the control's counts mislead.
    """
    witness, before = stored.witness or Fields(), stored.interval
    now, obstacle, today = shown or Shown()
    if not (before and now):
        return not_measured(result, obstacle)
    found = Change(
        change_between(before, now), (_COMMON,) if "tilt" in witness else (), before, now
    )
    if found.change == "rose":
        return found
    if "control" in witness and "control" in today:
        tables = (np.array(each["control"]["counts"], float) for each in (witness, today))
        found = _with_control(found, *tables, error_rate=errors.spend(_MOST_CONTROLS))
    elif today:
        found = _without_control(found, witness, today)
    elif found.change == "not_compared":
        found = found.as_("not_compared", _TOO_WIDE)
    if found.change == "fell" and obstacle and result.lower >= FALL * before[0]:
        return found.as_("not_compared", _MOVED)
    return found.as_("fell", _REPAIR) if found.change == "fell" and stored.was_violated else found


def _with_control(event: Change, old: np.ndarray, new: np.ndarray, *, error_rate: float) -> Change:
    """Call it a rise only if the law is shown to differ, and its separation is higher too.

    The first keeps unchanged code from being accused, at any number of runs. So the second, which
    tells less noise from a release that was only moved or scaled, can do with fewer runs.
    """
    if separation(old).mu < 0:
        old, new = old[:, ::-1], new[:, ::-1]
    differs = laws_differ(old, new, error_rate=error_rate)
    likely = _of_separation(old, new, _DOUBT)
    if differs and likely.change == "rose":
        return likely
    if event.change == "fell" and separation(new).mu < separation(old).mu:
        return event
    if differs and likely.change == "fell":
        return likely
    sure = _of_separation(old, new, error_rate)
    if event.change == "unchanged" and (sure.change == "unchanged" or not differs):
        return event
    if sure.change == "unchanged" and _would_show_rise(old, new, error_rate):
        return sure.as_("unchanged", _BULK)
    if differs:
        return sure.as_("not_compared", _OTHER_LAW, _TOO_WIDE)
    return event.as_("not_compared", _TOO_WIDE)


def _would_show_rise(old: np.ndarray, new: np.ndarray, error_rate: float) -> bool:
    """Say whether these runs would notice a rise, in the way that changes the laws least."""
    expected = old * (new.sum(axis=1) / old.sum(axis=1))[:, None]
    return laws_differ(old, moved_apart(expected, RISE * separation(old).mu), error_rate=error_rate)


def _of_separation(old: np.ndarray, new: np.ndarray, error_rate: float) -> Change:
    """Compare separations by two intervals, which lie apart by chance at about this rate.

    Source: the margin of the difference, shared between them (Goldstein and Healy 1995).
    """
    both = [separation(table, np.sum([old, new], axis=2).min()) for table in (old, new)]
    errors = [each.standard_error for each in both]
    width = -float(ndtri(error_rate)) * math.hypot(*errors) / sum(errors)

    def interval(found: Separation) -> list[float]:
        margin = max(width * found.standard_error, _LEAST_MARGIN * found.mu)
        top = math.inf if found.is_saturated else found.mu + margin
        return [max(found.mu - margin, 0.0), max(top, 0.0)]

    before, now = map(interval, both)
    return Change(change_between(before, now), (), before, now, "separation")


def _without_control(event: Change, then: Mapping[str, Any], today: Mapping[str, Any]) -> Change:
    """Withhold a verdict on a lone event, whose loss may stay or fall as the noise is cut.

    The μ of its frequencies rises even so. That only ever withholds a verdict, so it needs no
    guarantee.
    """
    if event.change == "not_compared":
        return event.as_("not_compared", _OLD_AND_WIDE)
    if "tilt" in then or not all("probability_a" in each for each in (then, today)):
        return event  # A common event and a score function both show more with less noise.
    was, mu = (
        float(ndtri(float(each["probability_a"]))) - float(ndtri(float(each["probability_b"])))
        for each in (then, today)
    )
    if event.change == "fell":
        is_borne_out = mu < was or today["probability_a"] == today["probability_b"] == 1
    else:
        is_borne_out = mu < (1 + _DRIFT) * was < math.inf
    return event if is_borne_out else event.as_("not_compared", _NO_CONTROL)


class AgainstBaseline(Series[Any]):
    """This series replays a baseline's witnesses beside a usual run of `check` or `compare`."""

    def __init__(
        self,
        plan: Callable[[Options], Series[Any]],
        stored: StoredReport,
        options: Options,
        only: Sequence[str] = (),
    ) -> None:
        """`plan` makes the usual run. `only` names the entries that a comparison measures."""
        runs = int(_SHARE_OF_BUDGET * (options.samples or 0))
        rest = options.samples and options.samples - runs
        self._main = plan(replace(options, samples=rest))
        super().__init__(self._main.settings, options)
        self._stored, self.sampled = stored, self._main.sampled
        if isinstance(self._main, Comparison):  # A given posterior narrows what is measured.
            only = sorted(self._main._wanted)
        self._cases = self._main.cases if isinstance(self._main, Audit) else ()
        if stored.data.results and stored.is_comparison == bool(self._cases):
            was, wanted = ("compare", "check") if self._cases else ("check", "compare")
            raise AuditError(
                f"this is a report of `dpaudit {was}`. Give one that `dpaudit {wanted}` wrote.",
                stored.name,
            )
        self._claims = [case.claim._as_data() for case in self._cases] or [{}] * len(self.settings)
        self._matches = matches([*zip(self.settings, self._claims, strict=True)], stored)
        # The witnesses that can be replayed, and by result their places in this list.
        self._tasks: list[ReplayTask] = []
        self._places: dict[int, range] = {}
        self._judged: dict[int, Change] = {}
        for number in self._matches:
            own = [task for task in self._tasks_of(number, only) if not why_no_replay(task)]
            self._places[number] = range(len(self._tasks), len(self._tasks) + len(own))
            self._tasks += own
            self._note_accounted_pair(number)
        each = options.samples and runs // max([1, *map(len, self._places.values())])
        first = replace(options, samples=each, keeps_draws=False)
        self._replay = Replay(self._tasks, first, is_compared=True)
        self._replay._runners = self._main._runners  # So that each setting is prepared once.

    def _note_accounted_pair(self, number: int) -> None:
        old = self._old(number).get("accounting") or {}
        if not (old and isinstance(self._main, Audit)):
            return
        if kind_of(self._old(number).claim) != kind_of(to_jsonable(self._claims[number])):
            return
        if "assumptions" in old and old["status"] == PROVED:
            self._main.stored_bounds[number] = float(old["loss"]) * _ACCOUNTED_RISE
        elif old.get("pair") and "seed" in old:
            pair = pair_of(old["pair"], self._cases[number].domain)
            if pair:
                self._main.stored_pairs[number] = pair, old["seed"], old.get("opens_gates", False)

    def _accounted(self, number: int, change: Change) -> Change:
        """Call it a rise if replay now accounts for more than it did, or than was proved.

        Guarantee: there is no sampling error in this, so unchanged code never rises.
        """
        now = self._main.stored_losses.get(number) if isinstance(self._main, Audit) else None
        if now is None or change.change == "rose":
            return change
        before = float(self._old(number).accounting.loss)
        if now > before * _ACCOUNTED_RISE + 1e-9:
            return Change("rose", (), [before] * 2, [now] * 2, "accounted_loss")
        if change.change == "not_compared" and math.isfinite(now):
            return change.as_("not_compared", f"the accounted loss did not rise: it is {now:.4g}")
        return change

    def _old(self, number: int) -> Fields:
        return self._stored.data.results[self._matches[number]]

    def _tasks_of(self, number: int, only: Sequence[str] = ()) -> list[ReplayTask]:
        old = self._old(number)
        if self._cases:
            stored = Stored.of(old, old.samples)._replace(leaks_in_floats=False)
            return [ReplayTask(self._cases[number], stored)]
        tasks = tasks_of_column(old, self.settings[number])
        return [t for t in tasks if not only or {t.case.claim._notion, "variants"} & {*only}]

    def _measure(self, number: int, seconds: float | None, errors: ErrorBudget) -> None:
        self._main._progress, self._main.on_entry = self._progress, self.on_entry
        self._replay._progress = lambda _, job: self._progress(number, job)
        places, started = self._places.get(number, ()), time.monotonic()
        errors.take(_FOR_STORED, "the stored limits").spend()
        for place in places:
            for_witness = errors.take(_FOR_WITNESSES / len(places), "a stored witness")
            for_control = errors.take(_FOR_CONTROLS / len(places), "its control")
            own_seconds = seconds and _SHARE_OF_BUDGET * seconds / len(places)
            self._replay._measure(place, own_seconds, for_witness)
            shown, result = self._replay.shown.get(place), self._replay._result(place)
            self._judged[place] = judged(self._tasks[place].stored, shown, result, for_control)
        left = seconds and max(seconds - (time.monotonic() - started), _SHARE_OF_BUDGET * seconds)
        self._main._measure(number, left, errors.take(_FOR_SEARCH, "the search"))

    def _result(self, number: int) -> Any:
        """Return the search's result, unless the stored witness shows a larger violation."""
        found = self._main._result(number)
        replayed = [self._replay._result(place) for place in self._places.get(number, ())]
        samples = sum(each.samples for each in (found, *replayed))
        seconds = round(sum(each.seconds for each in (found, *replayed)), 3)
        for old in replayed if isinstance(found, Result) else ():
            if old.verdict == "violated" and old.lower > found.lower and found.scope != "domain":
                notes = [*old.notes, "the baseline's witness shows this"]
                found = replace(old, notes=notes, floats=found.floats)
        return replace(found, samples=samples, seconds=seconds)

    def report(self) -> Report[Any]:
        numbers = (number for number in range(len(self.settings)) if number not in self._errors)
        changes = [change for number in numbers for change in self._changes(number)]
        for place, old in enumerate(self._stored.data.results):
            if place not in self._matches.values():
                about = {name: old[name] for name in ("mechanism", "file", "params")}
                changes.append(Fields(about, claim=old.get("claim"), **_change("gone")))
        return replace(super().report(), baseline=changes)

    def _changes(self, number: int) -> Iterator[Fields]:
        setting, places = self.settings[number], self._places.get(number, ())
        name, file = setting.mechanism.name, display_path(setting.mechanism.file)
        claim = Fields(self._claims[number]) or None
        about = Fields(mechanism=name, file=file, params=Fields(setting.params), claim=claim)
        if number not in self._matches:
            yield Fields(about | _change("new"))
            return
        for place in places:
            case = self._tasks[place].case
            judged = self._judged.get(place) or not_measured(self._replay._result(place))
            found = self._accounted(number, judged).as_data()
            found["notes"] += self._differences(number)
            yield Fields(about | found, claim=Fields(case.claim._as_data()))
        if self._cases and not places:
            change = Change("not_compared", (str(why_no_replay(*self._tasks_of(number))),))
            yield Fields(about | self._accounted(number, change).as_data())
        elif not self._cases:
            compared = {self._tasks[place].case.claim._notion for place in places}
            entries = self._main._result(number)._entries
            rest = [k for k, v in entries.items() if k not in compared and "unavailable" not in v]
            if rest:
                note = f"the baseline holds no pair and event for {', '.join(rest)}"
                yield Fields(about | _change("not_compared", note))

    def _differences(self, number: int) -> list[str]:
        params, confidence = self.settings[number].params, self._stored.data.confidence
        notes = [
            f"{name} was {format_parameter(value)}"
            for name, value in self._old(number).params.items()
            if to_jsonable(params.get(name)) != value
        ]
        if confidence < self._options.confidence:
            notes.append(f"the baseline's confidence is only {confidence}")
        return notes


def _change(change: str, note: str | None = None) -> dict[str, Any]:
    return Change(change, (note,) if note else ()).as_data()
