"""Measures the seven variants of privacy, and generalization, for each setting."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from auditor import entries
from auditor.average.generalization import NAMES, measure_generalization
from auditor.average.instances import measure_instances
from auditor.average.typical import measure_typical
from auditor.budget import Budget
from auditor.engine import Series
from auditor.errors import display_path
from auditor.job import Inconclusive, Job
from auditor.methods.choice import apply_methods
from auditor.options import Options
from auditor.report.model import Column, Fields
from auditor.spec.cases import NEEDS_POPULATION, NEEDS_RECORDS, Case, Setting, case_of
from auditor.spec.claims import ApproxDP, KLPrivacy, Promise, PureDP, TVPrivacy
from auditor.spec.datasets import as_data, stacked, take, unstacked
from auditor.spec.records import Records
from auditor.spec.relaxations import OnAverageKL, PersonalDP, PopulationClaim, RandomDP

VARIANTS = ("pure_dp", "approx_dp", "personal_dp", "kl", "tv", "random_dp", "on_average_kl")
_MOST_KINDS, _MOST_CORNERS = 12, 4
_LEAST_PEOPLE, _MOST_PEOPLE = 100, 1000


class _Task(NamedTuple):
    name: str
    case: Case
    # Its share of a given budget, against the others'.
    weight: float
    measure: Callable[[Job], Any]


class Comparison(Series[Column]):
    """Each variant is measured against a claim of 0, on randomness of its own."""

    def __init__(
        self,
        settings: Sequence[Setting],
        options: Options,
        delta: float,
        failure_probability: float,
    ) -> None:
        super().__init__(settings, options)
        self._worst_cases = PureDP(0), ApproxDP(0, delta), KLPrivacy(0), TVPrivacy(0)
        self._typical = RandomDP(0, failure_probability), OnAverageKL(0)
        self._found: list[dict[str, list[Any]]] = [{} for _ in settings]
        self._notes: list[dict[str, None]] = [{} for _ in settings]
        self._spent = np.zeros((len(settings), 2))

    def _measure(self, number: int, seconds: float | None) -> None:
        tasks, samples, started = (
            self._tasks(self.settings[number]),
            self._options.samples,
            time.monotonic(),
        )
        for place, task in enumerate(tasks):
            share = task.weight / sum(later.weight for later in tasks[place:])
            runs_left = samples and max(1, int(share * (samples - self._spent[number, 0])))
            budget = Budget(runs_left, seconds and share * (seconds - self._spent[number, 1]))
            if samples and self._spent[number, 0] >= samples:
                budget.used = 1

            def work(job: Job, task: _Task = task) -> Any:
                try:
                    return task.measure(job)
                except Inconclusive as reason:
                    return entries.inconclusive(str(reason))
                finally:
                    self._notes[number] |= job.runner.notes
                    self._keep_for_saving(number, job)

            used = budget.used
            found = self._workbench.run(
                task.case,
                work,
                budget,
                stream=(number, place),
                error_rate=self._error_rate / len(tasks),
                on_progress=lambda job: self._progress(number, job),
            )
            self._found[number].setdefault(task.name, []).append(found)
            self._spent[number] = (
                self._spent[number, 0] + budget.used - used,
                time.monotonic() - started,
            )

    def _tasks(self, setting: Setting) -> list[_Task]:
        tasks = [self._worst_case(setting, claim, 1.0) for claim in self._worst_cases]
        if not isinstance(setting.domain, Records):
            return tasks
        record = setting.domain._record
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
            tasks.append(_Task("per_instance", case_of(setting, PureDP(0)), 1.0, self._instances))
        if setting.population is not None and setting.loss is not None:
            tasks.append(self._generalization(setting))
        return tasks

    def _worst_case(self, setting: Setting, claim: Promise, weight: float) -> _Task:
        case = case_of(setting, claim)

        def measure(job: Job) -> Fields:
            job.effort = min(weight, 1.0)
            apply_methods(job, self._options.method)
            return entries.of_finding(case, job.best)

        return _Task(claim._notion, case, weight, measure)

    def _on_typical_pairs(self, setting: Setting, claim: PopulationClaim) -> _Task:
        case = case_of(setting, claim)

        def measure(job: Job) -> Fields:
            population = self._workbench.population(setting)
            return entries.of_typical(
                case, measure_typical(job, claim, population, self._options.method)
            )

        return _Task(claim._notion, case, 3.0, measure)

    def _instances(self, job: Job) -> Fields:
        setting = job.runner.setting
        if setting.dataset is not None:
            datasets = stacked([setting.dataset.records])
        else:
            population = self._workbench.population(setting)
            if population.n > _MOST_PEOPLE:
                return entries.unavailable(
                    f"is measured on up to {_MOST_PEOPLE:,} resampled people. Give dataset= for more"
                )
            datasets = population.datasets(job.rng, min(-(-_LEAST_PEOPLE // population.n), 25))
        return entries.of_instances(setting, measure_instances(job, datasets, self._options.method))

    def _generalization(self, setting: Setting) -> _Task:
        def measure(job: Job) -> Fields:
            return entries.of_generalization(
                measure_generalization(job, self._workbench.population(setting))
            )

        one_draw = setting if setting.draws == 1 else replace(setting, draws=1)
        return _Task("generalization", case_of(one_draw, OnAverageKL(0)), 3.0, measure)

    def _result(self, number: int) -> Column:
        setting, found = self.settings[number], self._found[number]

        def entry(name: str) -> Fields:
            if name not in found:
                return entries.unavailable(_why_not(setting, name))
            return entries.of_people(found[name]) if name == "personal_dp" else found[name][0]

        variants, risks = Fields({name: entry(name) for name in VARIANTS}), entry("generalization")
        entries.reconcile(variants)
        return Column(
            mechanism=setting.mechanism.name,
            file=display_path(setting.mechanism.file),
            params=Fields(setting.params),
            neighbours=setting.domain._relation,
            variants=variants,
            per_instance=entry("per_instance"),
            generalization=Fields({name: risks.get(name, risks) for name in NAMES}),
            samples=int(self._spent[number, 0]),
            seconds=round(float(self._spent[number, 1]), 3),
            notes=list(self._notes[number]),
        )


def _why_not(setting: Setting, name: str) -> str:
    if name in ("pure_dp", "approx_dp", "kl", "tv"):
        return "the run was interrupted"
    if not isinstance(setting.domain, Records):
        return f"it {NEEDS_RECORDS}"
    if name == "per_instance" and setting.population is None and setting.dataset is None:
        return 'it needs people. Add dataset=Table("file.csv") or population= to the decorator'
    if name not in ("personal_dp", "per_instance") and setting.population is None:
        return f"it {NEEDS_POPULATION}"
    if name == "generalization" and setting.loss is None:
        return "it needs a loss. Add loss=lambda release, record: ... to the decorator"
    return "the run was interrupted"
