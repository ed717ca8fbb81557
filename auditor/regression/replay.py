"""Replays stored witnesses one by one. A result that has no pair to replay is audited again."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

from auditor.budget import Budget
from auditor.core.error_budget import ErrorBudget
from auditor.engine import Audit
from auditor.job import Job
from auditor.options import ONE_RUN, Options
from auditor.regression.rebuilding import OnePair, pair_of
from auditor.regression.retrial import Retrial, Shown
from auditor.regression.stored import Task
from auditor.report.losses import at_least
from auditor.report.model import Result
from auditor.spec.cases import Case
from auditor.spec.relaxations import PopulationClaim

# Of an audit's usual time, for a new search on one pair of a slow mechanism.
_PART_OF_TIME = 0.2


def why_no_replay(task: Task) -> str | None:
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


def _on_stored_pair(task: Task) -> Case:
    pair = None if why_no_replay(task) else pair_of(task.stored.witness or {}, task.case.domain)
    return replace(task.case, domain=OnePair(task.case.domain, pair)) if pair else task.case


class Replay(Audit):
    def __init__(self, tasks: Sequence[Task], options: Options, *, is_compared: bool) -> None:
        """If they are to be compared, measurements go on after their verdicts are known."""
        # Only a new audit repeats the search of the low bits.
        cases = [t.case if t.stored.leaks_in_floats else _on_stored_pair(t) for t in tasks]
        super().__init__(cases, replace(options, method="auto", floats=False))
        self._tasks, self._is_compared = tasks, is_compared
        self.shown: dict[int, Shown] = {}

    def _measure(self, number: int, seconds: float | None, errors: ErrorBudget) -> None:
        if isinstance(self.cases[number].domain, OnePair):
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

    def _budget(self, share: float, seconds: float | None) -> Budget:
        return Budget(self._options.samples, seconds, part=_PART_OF_TIME)

    def _stream(self, number: int) -> tuple[int, ...]:
        """It depends on the witness, so these are never the seeds that the witness was found on."""
        text = json.dumps(self._tasks[number].stored, default=repr)
        return number, int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])

    def _audit(self, number: int, job: Job) -> None:
        domain, stored = self.cases[number].domain, self._tasks[number].stored
        assert isinstance(domain, OnePair)
        if all(map(job.runner.can_run, domain.pair)):
            self.shown[number] = Retrial(
                job, stored, domain.pair, is_compared=self._is_compared
            ).run()

    def _result(self, number: int) -> Result:
        result, stored = super()._result(number), self._tasks[number].stored
        if stored.was_violated and stored.lower and result.verdict != "violated":
            note = f"the report had a violation here, in which the loss {at_least(stored.lower)}"
            return replace(result, notes=[*result.notes, note])
        return result
