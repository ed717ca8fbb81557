"""Runs `dpaudit replay`, which rebuilds a stored report's witnesses and measures them again."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from auditor.accounting.accountant import Accountant
from auditor.backends.budget import Budget
from auditor.core.error_budget import ErrorBudget
from auditor.engine.measures import GROUPS
from auditor.engine.pipeline import bound_loss, reconfirm
from auditor.engine.series import Audit
from auditor.errors import AuditError, NotApplicable, display_path
from auditor.job import Job
from auditor.methods.retrial import Retrial, Shown, StoredWitness
from auditor.options import ONE_RUN, Options
from auditor.regression.damage import require_known_entries
from auditor.regression.stored import (
    ReplayTask,
    StoredReport,
    kind_of,
    tasks_of_column,
    tasks_of_result,
)
from auditor.report.columns import NOT_ASKED_FOR
from auditor.report.losses import at_least
from auditor.report.model import Column, Fields, Report, Result, to_jsonable
from auditor.spec.cases import Case, Setting
from auditor.spec.datasets import Dataset, Pair, as_data, split_public, with_public
from auditor.spec.domain import Domain
from auditor.spec.loading import target_of
from auditor.spec.mechanism import require_known
from auditor.spec.pairs import ChosenPairs
from auditor.spec.relaxations import PopulationClaim

# A new search on one pair of a slow mechanism gets this part of an audit's usual time.
_PART_OF_TIME = 0.2

_OF_AN_ENTRY = (
    *("lower", "estimate", "upper", "method", "guarantee", "scope"),
    *("witness", "diagnostics", "notes"),
)
_NOT_REPLAYED = "it was not replayed, because {}. `dpaudit compare` measures it again"


def pair_of(witness: Mapping[str, Any], domain: Domain) -> Pair | None:
    """Rebuild a witness's pair, or return None if its datasets are no neighbours in this domain."""
    private, public = split_public(domain._typical())
    try:
        sample = None if public is None else _dataset(witness.get("public"), public)
        sides = _stated(witness, domain) or [_dataset(witness[side], private) for side in "ab"]
        pair = Pair(*(with_public(side, sample) for side in sides))
        return pair if domain._are_neighbours(pair) else None
    except (IndexError, OverflowError, TypeError, ValueError):
        return None


def _stated(witness: Mapping[str, Any], domain: Domain) -> Pair | None:
    if not (stated := domain._private._stated_pairs):
        return None
    wanted = json.dumps([witness["a"], witness["b"]], sort_keys=True)
    for pair in stated:
        for ordered in (pair, pair.reversed()):
            if json.dumps(to_jsonable([*map(as_data, ordered)]), sort_keys=True) == wanted:
                return ordered
    return None


def _dataset(values: Any, like: Dataset) -> Any:
    """Convert values to the type of `like`, and raise ValueError if that changes them."""
    if isinstance(like, dict):
        if not (isinstance(values, dict) and values.keys() == like.keys()):
            raise ValueError("other columns")
        return {name: _dataset(values[name], column) for name, column in like.items()}
    if values == []:
        return like[:0]
    given = np.array(values)
    if like.dtype.kind != "U" and given.dtype.kind == "U":  # It holds "nan" or "inf".
        given = np.array(values, float)
    with np.errstate(all="ignore"):
        cast = given.astype(like.dtype)
    if not np.array_equal(cast, given, equal_nan=like.dtype.kind == "f"):
        raise ValueError("another type")
    return cast


def why_no_replay(task: ReplayTask) -> str | None:
    witness = task.stored.witness
    if task.stored.method == ONE_RUN:
        return "a one-run audit holds no pair"
    if isinstance(task.case.claim, PopulationClaim):
        return "a claim about the population holds no pair"
    if witness is None or witness["a"] is None:
        return "the report holds no witness for this result"
    if pair_of(witness, task.case.domain) is None:
        return "the stored datasets are no longer neighbours in the domain"
    return None


def _on_stored_pair(task: ReplayTask) -> Case:
    pair = None if why_no_replay(task) else pair_of(task.stored.witness or {}, task.case.domain)
    return replace(task.case, domain=ChosenPairs(task.case.domain, [pair])) if pair else task.case


def _retried(retrial: Retrial) -> Shown:
    """Confirm the stored event, or else search for a new one on the stored pair."""
    job, event, obstacle = retrial.job, retrial.witness.event_data, None
    job.stage = "replaying"
    require_known_entries(event, job.runner)
    try:
        if not event:
            raise NotApplicable("the witness holds no event")
        reconfirm(retrial)
    except NotApplicable as reason:
        obstacle = str(reason)
    require_known_entries(event, job.runner)  # A black box has now shown more of its outputs.
    if obstacle:
        job.best = None
        job.budget.plan(job.runner)
        bound_loss(job, retrial.for_search)
        note = f"{obstacle}, so a new event was searched for on the stored pair"
        job.best = job.best and replace(job.best, notes=(*job.best.notes, note))
    job.pairs_tried = 0
    job.note_pair(retrial.witness.pair)
    if job.best and job.best.lower == np.inf:
        return Shown([np.inf, np.inf])
    return retrial.shown._replace(obstacle=obstacle)


class Replay(Audit):
    """A replay audits stored witnesses. What holds no pair is audited again in full."""

    _searches = False

    def __init__(self, tasks: Sequence[ReplayTask], options: Options, *, is_compared: bool) -> None:
        """If they are to be compared, measure the witnesses even after their verdicts are known."""
        # Only a new audit repeats the search of the low bits.
        cases = [t.case if t.stored.leaks_in_floats else _on_stored_pair(t) for t in tasks]
        super().__init__(cases, replace(options, method="auto", floats=False))
        self._tasks, self._is_compared = tasks, is_compared
        self.shown: dict[int, Shown] = {}

    def _measure(self, number: int, seconds: float | None, errors: ErrorBudget) -> None:
        if isinstance(self.cases[number].domain, ChosenPairs):
            return super()._measure(number, seconds, errors)
        case, stored = task = self._tasks[number]
        options = replace(
            self._options,
            seed=self._options.seed + self._stream(number)[-1],
            time=seconds,
            method=ONE_RUN if stored.method == ONE_RUN else "auto",
            floats=stored.leaks_in_floats,
        )
        audit = Audit([case], options)
        audit._progress = lambda _, job: self._progress(number, job)
        audit._measure(0, seconds, errors)
        (result,) = audit.report().results
        why = why_no_replay(task) or "a leak in the low bits is not replayed"
        notes = [f"{why}, so the mechanism was audited again", *result.notes]
        self._results[number] = replace(result, notes=notes)
        return None

    def _accountant(self, number: int, job: Job) -> Accountant | None:
        return None if self._is_compared else super()._accountant(number, job)

    def _budget(self, share: float, seconds: float | None) -> Budget:
        return Budget(self._options.samples, seconds, part=_PART_OF_TIME)

    def _stream(self, number: int) -> tuple[int, ...]:
        """Derive seeds from the witness, so that they are never the ones that it was found on."""
        text = json.dumps(self._tasks[number].stored, default=repr)
        return number, int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])

    def _audit(self, number: int, job: Job) -> None:
        domain, stored = self.cases[number].domain, self._tasks[number].stored
        assert isinstance(domain, ChosenPairs)
        if all(map(job.runner.can_run, domain.pairs[0])):
            found = stored.method, stored.samples, stored.lower, stored.was_violated
            witness = StoredWitness.read(stored.witness or {}, domain.pairs[0], *found)
            self.shown[number] = _retried(Retrial(job, witness, is_compared=self._is_compared))

    def _result(self, number: int) -> Result:
        result, stored = super()._result(number), self._tasks[number].stored
        if stored.was_violated and stored.lower and result.verdict != "violated":
            note = f"the report had a violation here, in which the loss {at_least(stored.lower)}"
            return replace(result, notes=[*result.notes, note])
        return result


class ReportReplay(Replay):
    """This replays a whole report. A result that today's code lacks does not stop the rest."""

    def __init__(
        self, stored: StoredReport, overrides: Mapping[str, Any], options: Options
    ) -> None:
        self._stored, tasks = stored, list[ReplayTask]()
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

    def _tasks_of(self, result: Fields, setting: Setting) -> list[ReplayTask]:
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
        description=setting.mechanism.description,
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
