"""Measures the seven variants of privacy, generalization and stability, for each setting."""

import difflib
import itertools
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from auditor.backends.budget import Budget
from auditor.core.error_budget import ErrorBudget
from auditor.engine import measures
from auditor.engine.measures import GROUPS, Planner, Task, obstacle
from auditor.engine.series import Series
from auditor.errors import AuditError, Inconclusive, display_path
from auditor.job import Job
from auditor.options import ONE_RUN, Options
from auditor.report.columns import NOT_ASKED_FOR
from auditor.report.model import Column, Fields
from auditor.spec.cases import Setting


class Comparison(Series[Column]):
    """A comparison runs the tasks of `compare`, each with randomness of its own."""

    def __init__(
        self,
        settings: Sequence[Setting],
        options: Options,
        delta: float,
        failure_probability: float,
        only: Sequence[str] = (),
    ) -> None:
        if options.method == ONE_RUN:
            raise AuditError(
                "the one-run method tests a claim, and compare measures many variants on many "
                "runs. Use it with check, or leave the method out."
            )
        super().__init__(settings, options)
        self._held, self._wanted = (delta, failure_probability), _entries_named(only)
        self._found: list[dict[str, list[Fields]]] = [{} for _ in settings]
        self._notes: list[dict[str, None]] = [{} for _ in settings]
        self._spent = np.zeros((len(settings), 2))

    def _measure(self, number: int, seconds: float | None, errors: ErrorBudget) -> None:
        planner = Planner(self.settings[number])
        every, started = enumerate(planner.tasks(*self._held)), time.monotonic()
        tasks = {place: task for place, task in every if self._wanted.intersection(task.names)}
        self._try_population(self.settings[number])
        for place, task in tasks.items():
            share = task.weight / sum(tasks[later].weight for later in tasks if later >= place)
            runs, elapsed = self._spent[number]
            samples = self._options.samples
            budget = Budget(
                None if samples is None else int(share * (samples - runs)),
                None if seconds is None else share * (seconds - elapsed),
                part=task.weight / sum(each.weight for each in tasks.values()),
            )
            found = self._runners.run(
                task.case,
                partial(self._work, number, task),
                budget,
                stream=(number, place),
                errors=errors.take(1 / len(tasks), task.names[0]),
                on_progress=partial(self._progress, number),
            )
            for name, entry in zip(task.names, found, strict=True):
                self._found[number].setdefault(name, []).append(entry)
            self._spent[number] = runs + budget.used, time.monotonic() - started

    def _try_population(self, setting: Setting) -> None:
        """Refuse a population that leaves the domain before the long searches, and not after."""
        bare = replace(setting, population=None)
        if any(obstacle(bare, name) != obstacle(setting, name) for name in self._wanted):
            with jax.enable_x64(True):
                self._runners.population(setting).try_records()

    def _work(self, number: int, task: Task, job: Job) -> list[Fields]:
        try:
            found = task.measure(job)
        except Inconclusive as reason:
            found = [measures.inconclusive(str(reason)) for _ in task.names]
        self._notes[number] |= job.runner.notes
        self._keep_for_saving(number, job)
        return found

    def _result(self, number: int) -> Column:
        setting, found = self.settings[number], self._found[number]

        def entry(name: str) -> Fields:
            if name not in self._wanted:
                return measures.unavailable(NOT_ASKED_FOR)
            if name not in found:
                return measures.unavailable(obstacle(setting, name) or "the run was interrupted")
            return measures.of_people(found[name]) if name == "personal_dp" else found[name][0]

        groups: dict[str, Any] = {
            key: Fields({name: entry(name) for name in GROUPS[key]}) for key in GROUPS
        }
        measures.reconcile(groups["variants"])
        return Column(
            mechanism=setting.mechanism.name,
            file=display_path(setting.mechanism.file),
            params=Fields(setting.params),
            neighbours=setting.domain._relation,
            samples=int(self._spent[number, 0]),
            seconds=round(float(self._spent[number, 1]), 3),
            notes=list(self._notes[number]),
            **groups,
        )


def _entries_named(names: Sequence[str]) -> set[str]:
    """Return the entries that these names ask for. A group names its entries, and no name all."""
    known = {name: (name,) for name in itertools.chain(*GROUPS.values())} | GROUPS
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            advice = f"Did you mean {close[0]}? " if close else ""
            raise AuditError(
                f"compare has no entry {name}. {advice}Choose from: {', '.join(known)}."
            )
    return {entry for name in names or known for entry in known[name]}
