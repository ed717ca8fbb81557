"""`dpaudit replay`: a stored report of `check` or of `compare`, measured again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from auditor.errors import AuditError, display_path
from auditor.measures import GROUPS
from auditor.options import Options
from auditor.regression.replay import Replay, why_no_replay
from auditor.regression.stored import (
    StoredReport,
    Task,
    kind_of,
    tasks_of_column,
    tasks_of_result,
)
from auditor.report.columns import NOT_ASKED_FOR
from auditor.report.model import Column, Fields, Report, Result
from auditor.spec.cases import Setting
from auditor.spec.parameters import require_known
from auditor.spec.targets import target_of

_OF_AN_ENTRY = (
    *("lower", "estimate", "upper", "method", "guarantee", "scope"),
    *("witness", "diagnostics", "notes"),
)
_NOT_REPLAYED = "it was not replayed, because {}. `dpaudit compare` measures it again"


class ReportReplay(Replay):
    """What cannot be found in today's code is an error of the report, and the rest still runs."""

    def __init__(
        self, stored: StoredReport, overrides: Mapping[str, Any], options: Options
    ) -> None:
        self._stored, tasks = stored, list[Task]()
        self._failures = [
            Fields(
                error, message=f"the report holds no witness for {error.mechanism}: {error.message}"
            )
            for error in stored.data.errors
        ]
        # Each stored result that was found, with its setting and the numbers of its tasks.
        self._found: list[tuple[Fields, Setting, range]] = []
        for result in stored.data.results:
            try:
                setting = stored.setting(result, overrides)
                own = self._tasks_of(result, setting)
            except AuditError as error:
                failure = Fields(mechanism=result.mechanism, message=str(error))
                if failure not in self._failures:
                    self._failures.append(failure)
                continue
            self._found.append((result, setting, range(len(tasks), len(tasks) + len(own))))
            tasks += own
        if not (self._found or self._failures):
            raise AuditError("this report holds no result to replay.", stored.name)
        if not self._failures:
            known = {name for _, setting, _ in self._found for name in setting.params}
            require_known(overrides, known, "cannot set", None)
        super().__init__(tasks, options, is_compared=stored.is_comparison)

    def _tasks_of(self, result: Fields, setting: Setting) -> list[Task]:
        if not self._stored.is_comparison:
            return tasks_of_result(result, setting)
        return [task for task in tasks_of_column(result, setting) if not why_no_replay(task)]

    def report(self) -> Report[Any]:
        results: list[Any] = []
        for old, setting, numbers in self._found:
            chosen = [x for x in setting.params if x in (*old.chosen, *self._options.overridden)]
            replayed = [self._traceable(number) for number in numbers if number not in self._errors]
            own = [_column(old, setting, replayed)] if self._stored.is_comparison else replayed
            results += [replace(each, chosen=chosen) for each in own]
        report = super().report()
        return replace(report, results=results, errors=[*self._failures, *report.errors])


def _column(old: Fields, setting: Setting, replayed: list[Result]) -> Column:
    groups: dict[str, Any] = {
        group: Fields({name: _left_out(old[group].get(name)) for name in names})
        for group, names in GROUPS.items()
    }
    for result in replayed:
        groups["variants"][result.claim.notion] = _entry(result, old.variants[result.claim.notion])
    return Column(
        mechanism=setting.mechanism.name,
        file=display_path(setting.mechanism.file),
        target=target_of(setting.mechanism),
        params=Fields(setting.params),
        neighbours=setting.domain._relation,
        **groups,
        samples=sum(result.samples for result in replayed),
        seconds=round(sum(result.seconds for result in replayed), 3),
        notes=["only the stored pairs were tried"],
    )


def _left_out(entry: Fields | None) -> Fields:
    if entry is None or entry.get("unavailable") == NOT_ASKED_FOR:
        return Fields(unavailable=NOT_ASKED_FOR)
    if "event" not in (entry.get("witness") or {}):
        return Fields(unavailable=_NOT_REPLAYED.format("it holds no pair and event"))
    why = "its datasets are not neighbours in the domain, or could not be run"
    return Fields(unavailable=_NOT_REPLAYED.format(why), inconclusive=True)


def _entry(result: Result, old: Fields) -> Fields:
    held = {name: value for name, value in kind_of(result.claim).items() if name in old}
    if result.verdict == "inconclusive":
        return Fields(held, unavailable="; ".join(result.notes), inconclusive=True)
    return Fields({name: getattr(result, name) for name in _OF_AN_ENTRY}, **held)
