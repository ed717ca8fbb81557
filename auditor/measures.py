"""What `compare` measures on a setting: a task for each entry or two, and why not the others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from auditor import entries
from auditor.average import generalization, information
from auditor.average.excess import measure_excess
from auditor.average.instances import measure_instances
from auditor.average.stability import measure_stability
from auditor.average.typical import measure_typical
from auditor.crosscheck.witnesses import crosscheck, keeping_calls_back
from auditor.errors import NotApplicable
from auditor.job import Job
from auditor.methods.integration import with_growth_noted
from auditor.pipeline import bound_loss
from auditor.report.model import Fields
from auditor.spec.cases import (
    NEEDS_ONE_PERSON,
    NEEDS_POPULATION,
    NEEDS_RECORDS,
    Case,
    Setting,
    case_of,
)
from auditor.spec.claims import ApproxDP, KLPrivacy, Promise, PureDP, TVPrivacy
from auditor.spec.datasets import as_data, joined, stacked, take, unstacked
from auditor.spec.public import WithPublic
from auditor.spec.relaxations import OnAverageKL, PersonalDP, PopulationClaim, RandomDP

# The entries of a result, by its fields.
GROUPS = {
    "variants": ("pure_dp", "approx_dp", "personal_dp", "kl", "tv", "random_dp", "on_average_kl"),
    "per_instance": ("random_replacement", "worst_replacement"),
    "generalization": generalization.NAMES,
    "learning": ("stability", "excess_empirical_risk"),
    "information": information.NAMES,
}
_MOST_KINDS, _MOST_CORNERS = 12, 4
_LEAST_PEOPLE, _MOST_PEOPLE = 100, 1000


class Task(NamedTuple):
    names: tuple[str, ...]
    case: Case
    # Its share of a given budget, against the others'.
    weight: float
    # Gives an entry for each name, or raises Inconclusive.
    measure: Callable[[Job], list[Fields]]


_NEEDS_LOSS = "needs a loss. Add loss=lambda release, record: ... to the decorator"


def obstacle(setting: Setting, name: str) -> str | None:
    """Why this entry cannot be measured, if it cannot."""
    records, has_people = setting.records, setting.population is not None
    if name in ("pure_dp", "approx_dp", "kl", "tv"):
        return None
    if records is None:
        return f"it {NEEDS_RECORDS}"
    if records._changing > 1 and name in ("personal_dp", *GROUPS["per_instance"]):
        return f"it {NEEDS_ONE_PERSON}"
    lacks_loss = name in (*generalization.NAMES, *GROUPS["learning"]) and setting.loss is None
    if name == "worst_replacement" and not isinstance(setting.domain, WithPublic):
        if not (has_people or setting.dataset):
            return 'it needs people. Add dataset=Table("file.csv") or population= to the decorator'
    elif name not in ("personal_dp", "stability") and not has_people:
        return f"it {NEEDS_POPULATION}" + f". It also {_NEEDS_LOSS}" * lacks_loss
    return f"it {_NEEDS_LOSS}" if lacks_loss else None


@dataclass(frozen=True)
class Planner:
    """Each variant is measured against a claim of 0."""

    setting: Setting

    def tasks(self, delta: float, failure_probability: float) -> Iterator[Task]:
        def can_measure(name: str) -> bool:
            return obstacle(self.setting, name) is None

        for claim in PureDP(0), ApproxDP(0, delta), KLPrivacy(0), TVPrivacy(0):
            yield self._worst_case(claim, 1.0)
        if can_measure("personal_dp"):
            yield from self._personal()
        if can_measure("random_dp"):
            yield from map(
                self._on_typical_pairs, (RandomDP(0, failure_probability), OnAverageKL(0))
            )
        if can_measure("worst_replacement"):
            yield Task(
                ("worst_replacement",), case_of(self.setting, PureDP(0)), 1.0, self._instances
            )
        if can_measure("mutual_information"):
            yield Task(
                information.NAMES, case_of(self.setting, OnAverageKL(0)), 0.5, self._information
            )
        one_draw = self.setting if self.setting.draws == 1 else replace(self.setting, draws=1)
        if can_measure("stability"):
            yield Task(("stability",), case_of(one_draw, PureDP(0)), 0.5, self._stability)
        if can_measure("gap"):
            case = case_of(one_draw, OnAverageKL(0))
            yield Task(("excess_empirical_risk",), case, 0.5, self._excess)
            yield Task(generalization.NAMES, case, 3.0, self._generalization)

    def _worst_case(self, claim: Promise, weight: float) -> Task:
        case = case_of(self.setting, claim)

        def measure(job: Job) -> list[Fields]:
            job.effort = min(weight, 1.0)
            with keeping_calls_back(job):
                bound_loss(job, job.errors)
            crosscheck(job)
            return [entries.of_finding(case, job.best and with_growth_noted(job, job.best))]

        return Task((claim._notion,), case, weight, measure)

    def _personal(self) -> Iterator[Task]:
        assert self.setting.records is not None
        record = self.setting.records._record
        is_listed = record._count <= _MOST_KINDS
        people = unstacked(
            record._all() if is_listed else take(record._landmarks(()), slice(_MOST_CORNERS))
        )
        for person in people:
            yield self._worst_case(PersonalDP(0, as_data(person)), 1.2 / len(people))

    def _on_typical_pairs(self, claim: PopulationClaim) -> Task:
        case = case_of(self.setting, claim)
        has_spread = isinstance(claim, RandomDP) and not obstacle(
            self.setting, "random_replacement"
        )

        def measure(job: Job) -> list[Fields]:
            typical = measure_typical(job, job.errors)
            entry = entries.of_finding(case, typical.finding)
            return [entry, entries.of_random_replacement(entry, typical)] if has_spread else [entry]

        return Task((claim._notion, *["random_replacement"] * has_spread), case, 3.0, measure)

    def _instances(self, job: Job) -> list[Fields]:
        setting = self.setting
        if setting.dataset is not None:
            datasets = stacked([setting.dataset.records])
            if isinstance(setting.domain, WithPublic):
                public = job.population().public_samples(job.rng, 1)
                datasets = joined(datasets, public)
        else:
            population = job.population()
            if population.n > _MOST_PEOPLE:
                reason = (
                    f"it takes at most {_MOST_PEOPLE:,} resampled people. Give dataset= for more"
                )
                return [entries.unavailable(reason)]
            datasets = population.datasets(job.rng, min(-(-_LEAST_PEOPLE // population.n), 25))
        return [entries.of_instances(setting, measure_instances(job, datasets))]

    def _information(self, job: Job) -> list[Fields]:
        try:
            found = information.measure_information(job, job.population())
        except NotApplicable as reason:
            why = f"it is computed only where all datasets and outputs can be listed, and {reason}"
            return [entries.unavailable(why)] * len(information.NAMES)
        return [entries.of_exact(value, self.setting) for value in found]

    def _stability(self, job: Job) -> list[Fields]:
        return [entries.of_stability(job.domain, measure_stability(job))]

    def _excess(self, job: Job) -> list[Fields]:
        found = measure_excess(job, job.population())
        return [entries.of_limits(found, "population")]

    def _generalization(self, job: Job) -> list[Fields]:
        found = generalization.measure_generalization(job, job.population())
        return [entries.of_limits(each, "population") for each in found]
