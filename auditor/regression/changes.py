"""`--baseline`: stored witnesses first, then the usual run, and how each loss has changed."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from auditor.core.error_budget import ErrorBudget
from auditor.engine import Audit, Series
from auditor.errors import AuditError, display_path
from auditor.options import Options
from auditor.regression.judging import Change, judged, not_measured
from auditor.regression.replay import Replay, why_no_replay
from auditor.regression.stored import Stored, StoredReport, Task, matches, tasks_of_column
from auditor.report.model import Fields, Report, Result, plain
from auditor.report.text import format_parameter

# Of the error budget. The stored upper limits may fail too, and had this share in their own audit.
_FOR_SEARCH, _FOR_WITNESSES, _FOR_CONTROLS, _FOR_STORED = 1 / 2, 1 / 8, 1 / 24, 1 / 3
# Of a given number of runs, or of seconds.
_SHARE_OF_BUDGET = 0.3


class AgainstBaseline(Series[Any]):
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
        self._tasks: list[Task] = []
        self._places: dict[int, range] = {}
        self._judged: dict[int, Change] = {}
        for number in self._matches:
            own = [task for task in self._tasks_of(number, only) if not why_no_replay(task)]
            self._places[number] = range(len(self._tasks), len(self._tasks) + len(own))
            self._tasks += own
        each = options.samples and runs // max([1, *map(len, self._places.values())])
        first = replace(options, samples=each, keeps_draws=False)
        self._replay = Replay(self._tasks, first, is_compared=True)
        self._replay._runners = self._main._runners  # So that each setting is prepared once.

    def _old(self, number: int) -> Fields:
        return self._stored.data.results[self._matches[number]]

    def _tasks_of(self, number: int, only: Sequence[str] = ()) -> list[Task]:
        old = self._old(number)
        if self._cases:
            stored = Stored.of(old, old.samples)._replace(leaks_in_floats=False)
            return [Task(self._cases[number], stored)]
        tasks = tasks_of_column(old, self.settings[number])
        return [t for t in tasks if not only or {t.case.claim._notion, "variants"} & {*only}]

    def _measure(self, number: int, seconds: float | None, errors: ErrorBudget) -> None:
        self._main._progress = self._progress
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
        """The search's, unless the stored witness shows a larger violation."""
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
            found = (self._judged.get(place) or not_measured(self._replay._result(place))).as_data()
            found["notes"] += self._differences(number)
            yield Fields(about | found, claim=Fields(case.claim._as_data()))
        if self._cases and not places:
            yield Fields(about | _change("not_compared", why_no_replay(*self._tasks_of(number))))
        elif not self._cases:
            compared = {self._tasks[place].case.claim._notion for place in places}
            entries = self._main._result(number)._entries
            rest = [key for key in entries if key not in compared and "method" in entries[key]]
            if rest:
                note = f"the baseline holds no pair and event for {', '.join(rest)}"
                yield Fields(about | _change("not_compared", note))

    def _differences(self, number: int) -> list[str]:
        params, confidence = self.settings[number].params, self._stored.data.confidence
        notes = [
            f"{name} was {format_parameter(value)}"
            for name, value in self._old(number).params.items()
            if plain(params.get(name)) != value
        ]
        is_weaker = confidence < self._options.confidence
        return notes + [f"the baseline's confidence is only {confidence}"] * is_weaker


def _change(change: str, note: str | None = None) -> dict[str, Any]:
    return Change(change, (note,) if note else ()).as_data()
