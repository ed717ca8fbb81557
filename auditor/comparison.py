"""Measures the seven variants of privacy, and generalization, for each setting."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from auditor import entries
from auditor.average.generalization import NAMES, measure_generalization
from auditor.average.instances import measure_instances
from auditor.average.typical import measure_typical
from auditor.budget import Budget
from auditor.engine import Series
from auditor.errors import AuditError, display_path
from auditor.job import Inconclusive, Job
from auditor.methods.choice import apply_methods
from auditor.options import ONE_RUN, Options
from auditor.report.model import Column, Fields
from auditor.spec.cases import NEEDS_POPULATION, NEEDS_RECORDS, Case, Setting, case_of
from auditor.spec.claims import ApproxDP, KLPrivacy, Promise, PureDP, TVPrivacy
from auditor.spec.datasets import as_data, stacked, take, unstacked
from auditor.spec.relaxations import OnAverageKL, PersonalDP, PopulationClaim, RandomDP

VARIANTS = ("pure_dp", "approx_dp", "personal_dp", "kl", "tv", "random_dp", "on_average_kl")
_PER_INSTANCE = ("random_replacement", "worst_replacement")
_MOST_KINDS, _MOST_CORNERS = 12, 4
_LEAST_PEOPLE, _MOST_PEOPLE = 100, 1000


Entries = dict[str, Fields]


class _Task(NamedTuple):
    case: Case
    # Its share of a given budget, against the others'.
    weight: float
    measure: Callable[[Job], Entries]


class Comparison(Series[Column]):
    """Each variant is measured against a claim of 0, on randomness of its own."""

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
        self._worst_cases = PureDP(0), ApproxDP(0, delta), KLPrivacy(0), TVPrivacy(0)
        self._typical = RandomDP(0, failure_probability), OnAverageKL(0)
        self._found: list[dict[str, list[Fields]]] = [{} for _ in settings]
        self._notes: list[dict[str, None]] = [{} for _ in settings]
        self._spent = np.zeros((len(settings), 2))

    def _measure(self, number: int, seconds: float | None) -> None:
        tasks, started = self._tasks(self.settings[number]), time.monotonic()
        for place, task in enumerate(tasks):
            share = task.weight / sum(later.weight for later in tasks[place:])
            runs, elapsed = self._spent[number]
            samples = self._options.samples
            budget = Budget(
                None if samples is None else int(share * (samples - runs)),
                None if seconds is None else share * (seconds - elapsed),
                part=task.weight / sum(each.weight for each in tasks),
            )
            found = self._workbench.run(
                task.case,
                partial(self._work, number, task),
                budget,
                stream=(number, place),
                error_rate=self._error_rate / len(tasks),
                on_progress=partial(self._progress, number),
            )
            for name, entry in found.items():
                self._found[number].setdefault(name, []).append(entry)
            self._spent[number] = runs + budget.used, time.monotonic() - started

    def _work(self, number: int, task: _Task, job: Job) -> Entries:
        found = task.measure(job)
        self._notes[number] |= job.runner.notes
        self._keep_for_saving(number, job)
        return found

    def _tasks(self, setting: Setting) -> list[_Task]:
        tasks = [self._worst_case(setting, claim, 1.0) for claim in self._worst_cases]
        if setting.records is None:
            return tasks
        record = setting.records._record
        is_listed = record._count <= _MOST_KINDS
        people = unstacked(
            record._all() if is_listed else take(record._landmarks(()), slice(_MOST_CORNERS))
        )
        tasks += [
            self._worst_case(setting, PersonalDP(0, as_data(person)), 1.2 / len(people))
            for person in people
        ]
        if setting.population is not None:
            tasks += [self._on_typical_pairs(setting, claim) for claim in self._typical]
        if setting.population is not None or setting.dataset is not None:
            tasks.append(_Task(case_of(setting, PureDP(0)), 1.0, self._instances))
        if setting.population is not None and setting.loss is not None:
            tasks.append(self._generalization(setting))
        return tasks

    def _worst_case(self, setting: Setting, claim: Promise, weight: float) -> _Task:
        case = case_of(setting, claim)

        def measure(job: Job) -> Entries:
            job.effort = min(weight, 1.0)
            apply_methods(job, self._options.method)
            return {claim._notion: entries.of_finding(case, job.best)}

        return _Task(case, weight, measure)

    def _on_typical_pairs(self, setting: Setting, claim: PopulationClaim) -> _Task:
        case = case_of(setting, claim)

        def measure(job: Job) -> Entries:
            population = self._workbench.population(setting)
            typical = measure_typical(job, claim, population, self._options.method)
            entry = entries.of_finding(case, typical.finding)
            if isinstance(claim, RandomDP):
                return {
                    "random_dp": entry,
                    "random_replacement": entries.of_random_replacement(entry, typical),
                }
            return {claim._notion: entry}

        return _Task(case, 3.0, measure)

    def _instances(self, job: Job) -> Entries:
        setting = job.runner.setting
        if setting.dataset is not None:
            datasets = stacked([setting.dataset.records])
        else:
            population = self._workbench.population(setting)
            if population.n > _MOST_PEOPLE:
                reason = (
                    f"it takes at most {_MOST_PEOPLE:,} resampled people. Give dataset= for more"
                )
                return {"worst_replacement": entries.unavailable(reason)}
            datasets = population.datasets(job.rng, min(-(-_LEAST_PEOPLE // population.n), 25))
        try:
            found = measure_instances(job, datasets, self._options.method)
        except Inconclusive as reason:
            return {"worst_replacement": entries.inconclusive(str(reason))}
        return {"worst_replacement": entries.of_instances(setting, found)}

    def _generalization(self, setting: Setting) -> _Task:
        def measure(job: Job) -> Entries:
            population = self._workbench.population(setting)
            try:
                return entries.of_generalization(measure_generalization(job, population))
            except Inconclusive as reason:
                return {name: entries.inconclusive(str(reason)) for name in NAMES}

        one_draw = setting if setting.draws == 1 else replace(setting, draws=1)
        return _Task(case_of(one_draw, OnAverageKL(0)), 3.0, measure)

    def _result(self, number: int) -> Column:
        setting, found = self.settings[number], self._found[number]

        def entry(name: str) -> Fields:
            if name not in found:
                return entries.unavailable(_why_not(setting, name))
            return entries.of_people(found[name]) if name == "personal_dp" else found[name][0]

        variants, per_instance, generalization = (
            Fields({name: entry(name) for name in names})
            for names in (VARIANTS, _PER_INSTANCE, NAMES)
        )
        entries.reconcile(variants)
        return Column(
            mechanism=setting.mechanism.name,
            file=display_path(setting.mechanism.file),
            params=Fields(setting.params),
            neighbours=setting.domain._relation,
            variants=variants,
            per_instance=per_instance,
            generalization=generalization,
            learning=Fields(),
            information=Fields(),
            samples=int(self._spent[number, 0]),
            seconds=round(float(self._spent[number, 1]), 3),
            notes=list(self._notes[number]),
        )


def _why_not(setting: Setting, name: str) -> str:
    if name in ("pure_dp", "approx_dp", "kl", "tv"):
        return "the run was interrupted"
    if setting.records is None:
        return f"it {NEEDS_RECORDS}"
    if name == "worst_replacement" and setting.population is None and setting.dataset is None:
        return 'it needs people. Add dataset=Table("file.csv") or population= to the decorator'
    if name not in ("personal_dp", "worst_replacement") and setting.population is None:
        return f"it {NEEDS_POPULATION}"
    if name in NAMES and setting.loss is None:
        return "it needs a loss. Add loss=lambda release, record: ... to the decorator"
    return "the run was interrupted"
