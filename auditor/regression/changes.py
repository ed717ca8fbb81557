"""`--baseline`: stored witnesses first, then the usual run, and how each loss has changed."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from auditor.engine import Audit, Progress, Series
from auditor.errors import AuditError, display_path
from auditor.options import Options
from auditor.regression.matching import matches
from auditor.regression.replay import Replay, why_no_replay
from auditor.regression.stored import Stored, StoredReport, Task, witnessed_variants
from auditor.report.model import Fields, Report, Result, plain
from auditor.report.text import format_parameter
from auditor.spec.cases import Setting, case_of
from auditor.stats.changes import FALL, change_between

# Of the error rate. The remaining third is for the stored upper limits, which may fail too.
_FOR_SEARCH, _FOR_WITNESSES = 1 / 2, 1 / 6
# Of a given number of runs, or of seconds.
_SHARE_OF_BUDGET = 0.3

_NO_LIMIT = "its event is fitted anew in each run, or has no upper limit"
_CONTROL = "the event is too rare to count, so these figures are of a common one beside it"
_MOVED = "the stored event shows much less, but another one does not, so the release has moved"


class AgainstBaseline(Series[Any]):
    def __init__(
        self,
        plan: Callable[[Options], Series[Any]],
        stored: StoredReport,
        options: Options,
        only: Sequence[str] = (),
    ) -> None:
        """`plan` makes the usual run. `only` names the variants that a comparison measures."""
        runs = options.samples and int(_SHARE_OF_BUDGET * options.samples)
        self._main = plan(
            replace(
                options,
                samples=options.samples and options.samples - (runs or 0),
                error_share=options.error_share * _FOR_SEARCH,
            )
        )
        super().__init__(self._main.settings, options)
        self._stored, self.sampled = stored, self._main.sampled
        self._cases = self._main.cases if isinstance(self._main, Audit) else ()
        if stored.data.results and stored.is_comparison == bool(self._cases):
            was, wanted = ("compare", "check")[:: 1 if self._cases else -1]
            raise AuditError(
                f"this is a report of `dpaudit {was}`. Give one that `dpaudit {wanted}` wrote.",
                stored.name,
            )
        claims = [case.claim._as_data() for case in self._cases] or [{}] * len(self.settings)
        self._matches = matches([*zip(self.settings, claims, strict=True)], stored)
        self._tasks = [(n, task) for n in sorted(self._matches) for task in self._tasks_of(n, only)]
        # For each task that can be replayed, its place among them all.
        self._places = [k for k, (_, task) in enumerate(self._tasks) if not why_no_replay(task)]
        first = replace(
            options,
            samples=runs
            and runs * len(self._matches) // max(len(self._places), len(self._matches), 1),
            time=options.time and _SHARE_OF_BUDGET * options.time,
            keeps_draws=False,
            error_share=options.error_share * _FOR_WITNESSES,
        )
        self._replay = Replay([self._tasks[k][1] for k in self._places], first, is_compared=True)

    def _tasks_of(self, number: int, only: Sequence[str]) -> Iterator[Task]:
        old = self._stored.data.results[self._matches[number]]
        if self._cases:
            stored = Stored.of(old, old.samples)._replace(leaks_in_floats=False)
            yield Task(self._cases[number], stored)
            return
        for claim, stored in witnessed_variants(old):
            if not only or claim._notion in only:
                yield Task(case_of(self.settings[number], claim), stored)

    def run(self, progress: Progress | None = None, *, keep_going: bool) -> None:
        shown, started = progress or self._progress, time.monotonic()
        owners = [self._tasks[place][0] for place in self._places]
        self._replay.run(lambda k, job: shown(owners[k], job), keep_going=keep_going)
        if self._options.time:
            left = self._options.time - (time.monotonic() - started)
            self._main.limit_time(max(left, _SHARE_OF_BUDGET * self._options.time))
        self._main.run(progress, keep_going=keep_going)

    def _measure(self, number: int, seconds: float | None) -> None:
        raise NotImplementedError("its two runs measure")

    def _result(self, number: int) -> Any:
        """The higher of the search's bound and the stored witness's."""
        found = self._main._result(number)
        replayed = [r for k, (n, _) in enumerate(self._tasks) if n == number and (r := self._of(k))]
        if not (replayed and isinstance(found, Result)):
            return found
        (old,) = replayed
        samples, seconds = found.samples + old.samples, round(found.seconds + old.seconds, 3)
        if old.verdict == "violated" and old.lower > found.lower and found.scope != "domain":
            notes = [*old.notes, "the baseline's witness shows this"]
            found = replace(
                old, pairs=found.pairs + 1, sizes=found.sizes, notes=notes, floats=found.floats
            )
        return replace(found, samples=samples, seconds=seconds)

    def _of(self, place: int) -> Result | None:
        return self._replay.result(self._places.index(place)) if place in self._places else None

    def report(self) -> Report[Any]:
        self._errors = self._main._errors
        report, olds = super().report(), self._stored.data.results
        changes = [self._change(place) for place in range(len(self._tasks))]
        for number, setting in enumerate(self.settings):
            if number not in self._matches:
                claim = self._cases[number].claim._as_data() if self._cases else None
                changes.append(_entry(_about(setting), claim, "new"))
        for place, old in enumerate(olds):
            if place not in self._matches.values():
                about = {name: old[name] for name in ("mechanism", "file", "params")}
                changes.append(_entry(about, old.get("claim"), "gone"))
        unseen = [e for e in self._replay.report().errors if e not in report.errors]
        return replace(report, baseline=changes, errors=[*report.errors, *unseen])

    def _change(self, place: int) -> Fields:
        number, task = self._tasks[place]
        shown = self._replay.shown.get(self._places.index(place)) if place in self._places else None
        before, now, result = task.stored.interval, shown and shown.interval, self._of(place)
        notes, change = self._differences(number), "not_compared"
        if before and now and result:
            change = change_between(before, now)
            notes += [_CONTROL] * ("control_edge" in (task.stored.witness or ()))
            if change == "fell" and result.lower >= FALL * before[0] and shown and shown.obstacle:
                change, notes = "not_compared", [_MOVED, *notes]
        elif shown is None:
            notes.insert(0, why_no_replay(task) or "its witness could not be run")
        else:
            is_short = result and result.verdict == "inconclusive" and result.notes
            notes.insert(
                0, shown.obstacle or (result.notes[0] if result and is_short else _NO_LIMIT)
            )
        about = _about(task.case.setting)
        return _entry(about, task.case.claim._as_data(), change, before, now or None, notes)

    def _differences(self, number: int) -> list[str]:
        old, setting = self._stored.data.results[self._matches[number]], self.settings[number]
        notes = [
            f"{name} was {format_parameter(value)}"
            for name, value in old.params.items()
            if plain(setting.params.get(name)) != value
        ]
        if self._stored.data.confidence < self._options.confidence:
            notes.append(
                f"the baseline holds with a confidence of only {self._stored.data.confidence}"
            )
        return notes


def _about(setting: Setting) -> dict[str, Any]:
    name, file = setting.mechanism.name, display_path(setting.mechanism.file)
    return {"mechanism": name, "file": file, "params": Fields(setting.params)}


def _entry(
    about: dict[str, Any],
    claim: dict[str, Any] | None,
    change: str,
    before: list[float] | None = None,
    now: list[float] | None = None,
    notes: Sequence[str] = (),
) -> Fields:
    return Fields(
        about, claim=claim and Fields(claim), change=change, before=before, now=now, notes=[*notes]
    )
