"""Plans what `compare` measures on a setting, and turns each measurement into its entry."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from auditor.average import generalization, information
from auditor.average.exposure import Exposure, measure_exposure
from auditor.average.generalization import measure_excess
from auditor.average.instances import Instances, measure_instances
from auditor.average.stability import measure_stability
from auditor.average.typical import Typical, measure_typical, quantile
from auditor.crosscheck.witnesses import crosscheck, keeping_calls_back
from auditor.engine.pipeline import bound_loss
from auditor.engine.verdict import scope_of, witness_of
from auditor.errors import AuditError, Inconclusive, NotApplicable, Unmeasurable, Unreliable
from auditor.job import Finding, Job
from auditor.methods.integration import with_growth_noted
from auditor.methods.reading import as_read
from auditor.posterior.given import Fit
from auditor.proof.prover import Proof
from auditor.report.model import Fields
from auditor.spec.cases import (
    NEEDS_ONE_PERSON,
    NEEDS_POPULATION,
    NEEDS_RECORDS,
    Case,
    Setting,
    case_of,
)
from auditor.spec.claims import ApproxDP, BaseClaim, KLPrivacy, PureDP, TVPrivacy
from auditor.spec.datasets import (
    Dataset,
    as_data,
    pair_as_data,
    stacked,
    take,
    unstacked,
    with_public,
)
from auditor.spec.domain import Domain
from auditor.spec.public import WithPublic
from auditor.spec.relaxations import OnAverageKL, PersonalDP, PopulationClaim, RandomDP

# The entries of a result, by its fields.
GROUPS = {
    "variants": ("pure_dp", "approx_dp", "personal_dp", "kl", "tv", "random_dp", "on_average_kl"),
    "per_instance": ("leave_one_out", "random_replacement", "worst_replacement"),
    "generalization": generalization.NAMES,
    "learning": ("stability", "excess_empirical_risk"),
    "information": information.NAMES,
}
_MOST_KINDS, _MOST_CORNERS = 12, 4
_LEAST_PEOPLE, _MOST_PEOPLE = 100, 1000
_NEEDS_LOSS = "needs a loss. Add loss=lambda release, record: ... to the decorator"
_SPREAD = {"percentile_25": 0.25, "median": 0.5, "percentile_75": 0.75, "percentile_95": 0.95}


def unavailable(reason: str) -> Fields:
    return Fields(unavailable=reason)


def inconclusive(reason: str) -> Fields:
    return Fields(unavailable=reason, inconclusive=True)


def unreliable(reason: str, estimate: float) -> Fields:
    return Fields(inconclusive(reason), unreliable=True, estimate=float(estimate))


def of_failure(reason: Inconclusive, count: int) -> list[Fields]:
    """Make the entries of a task that could not be measured, with any unreliable estimates."""
    if isinstance(reason, Unreliable):
        return [unreliable(str(reason), estimate) for estimate in reason.estimates]
    return [inconclusive(str(reason)) for _ in range(count)]


def of_finding(case: Case, finding: Finding | None) -> Fields:
    held = {
        name: value
        for name, value in case.claim._as_data().items()
        if name not in ("notion", "epsilon")
    }
    if isinstance(case.claim, PersonalDP | RandomDP):
        del held["delta"]
    if finding is None:
        return Fields(inconclusive("the budget ran out before any bound was confirmed") | held)
    if finding.is_unreliable and finding.estimate is not None:
        return Fields(unreliable(finding.notes[0].partition(": ")[2], finding.estimate) | held)
    if not finding.could_refute:
        return Fields(inconclusive(finding.notes[0]) | held)
    entry = of_limits(finding, scope_of(case, finding))
    return Fields(entry, **held, witness=witness_of(case, finding))


def with_proof(entry: Fields, proof: Proof) -> Fields:
    """Add the bound on all pairs, which also holds for one person's and for typical ones."""
    about = {"scope": "domain", "guarantee": "proved", "assumptions": list(proof.assumptions)}
    return Fields(entry, accounted=Fields(loss=proof.loss, **about))


def of_random_replacement(entry: Fields, typical: Typical) -> Fields:
    """Make the entry for the spread of the losses behind random DP's `entry`."""
    if "unavailable" in entry:
        return inconclusive(entry.unavailable)
    about = {name: entry[name] for name in ("biased_low", "method", "guarantee", "diagnostics")}
    spread = _spread(typical.losses, typical.chances)
    return Fields(
        **spread,
        maximum_lower=typical.highest_lower,
        people=None if typical.finding.is_complete else typical.losses.size,
        source="population",
        **about,
        notes=list(typical.notes),
    )


def of_people(found: Sequence[Fields]) -> Fields:
    """Make the entry of the record with the worst loss, and list all of them under `records`."""
    failed = [entry for entry in found if "unavailable" in entry]
    worst = failed[0] if failed else max(found, key=lambda entry: entry.lower)
    records = [Fields({k: v for k, v in entry.items() if k != "witness"}) for entry in found]
    return Fields(worst | {"records": records})


def of_instances(setting: Setting, instances: Instances) -> Fields:
    lower, estimate, upper = instances.bounds
    entry = Fields(
        **_spread(instances.losses, np.ones(estimate.size)),
        maximum_lower=float(lower.max()),
        people=estimate.size,
        source="population" if setting.dataset is None else "dataset",
        biased_low=instances.is_biased_low,
        method=instances.method,
        guarantee=instances.guarantee,
        diagnostics=instances.diagnostics and Fields(instances.diagnostics),
        notes=instances.notes,
    )
    if setting.dataset is not None and setting.mechanism.dataset is not None:
        entry["rows"] = [
            Fields(row=row, lower=low, estimate=middle, upper=high if math.isfinite(high) else None)
            for row, low, middle, high in zip(
                *(x.tolist() for x in (setting.dataset.numbers, lower, estimate, upper)),
                strict=True,
            )
        ]
        for place, row in enumerate(entry.rows if setting.mechanism.dataset.show_values else ()):
            row["record"] = as_data(take(setting.dataset.records, (place, ...)))
    return _withdrawn(entry, instances.fault) if instances.fault else entry


def of_exposure(setting: Setting, exposure: Exposure, delta: float) -> Fields:
    entry = Fields(of_instances(setting, exposure.kl), delta=delta)
    for place, row in enumerate(entry.get("rows", ())):
        row["epsilon"] = float(exposure.epsilon[place])
        if exposure.pareto_k is not None:
            row["pareto_k"] = float(exposure.pareto_k[place])
    return entry


def _withdrawn(entry: Fields, reason: str) -> Fields:
    """Mark a per-person entry as unreliable, and keep its estimates but none of its bounds."""
    kept = Fields({k: v for k, v in entry.items() if k != "maximum_lower"})
    for row in kept.get("rows", ()):
        del row["lower"], row["upper"]
    return Fields(kept | inconclusive(reason), unreliable=True)


def of_limits(finding: Finding, scope: str) -> Fields:
    return Fields(
        lower=finding.lower,
        estimate=finding.estimate,
        upper=finding.upper,
        biased_low=finding.is_biased_low or scope == "witness",
        method=finding.method,
        guarantee=finding.guarantee,
        scope=scope,
        diagnostics=finding.diagnostics and Fields(finding.diagnostics),
        notes=list(finding.notes),
    )


def of_stability(domain: Domain, finding: Finding) -> Fields:
    assert finding.pair is not None
    witness = Fields(pair_as_data(finding.pair), difference=domain._difference(finding.pair))
    entry = of_limits(finding, "domain" if finding.is_complete else "witness")
    return Fields(entry, witness=Fields(witness | finding.evidence))


def of_exact(information: float, setting: Setting) -> Fields:
    notes = ("given the public sample",) if isinstance(setting.domain, WithPublic) else ()
    limits = information, information, information
    return of_limits(Finding("exact", "exact", *limits, None, {}, tuple, notes=notes), "population")


def _spread(losses: np.ndarray, chances: np.ndarray) -> Fields:
    spread = {name: quantile(losses, chances, level) for name, level in _SPREAD.items()}
    return Fields(minimum=float(losses.min()), **spread, maximum=float(losses.max()))


class Task(NamedTuple):
    """A task is one job of a comparison, which gives one entry or several."""

    names: tuple[str, ...]
    case: Case
    # Its share of a given budget, against the others'.
    weight: float
    # Gives an entry for each name, or raises Inconclusive.
    measure: Callable[[Job], list[Fields]]
    # It searches for the pair on which a variant of privacy is worst.
    is_worst_case: bool = False


def obstacle(setting: Setting, name: str) -> str | None:
    """Say why this entry cannot be measured, or return None if it can."""
    records, has_people = setting.records, setting.population is not None
    if name in ("pure_dp", "approx_dp", "kl", "tv"):
        return None
    if records is None:
        return f"it {NEEDS_RECORDS}"
    if records._changing > 1 and name in ("personal_dp", *GROUPS["per_instance"]):
        return f"it {NEEDS_ONE_PERSON}"
    lacks_loss = name in (*generalization.NAMES, *GROUPS["learning"]) and setting.loss is None
    if name in ("leave_one_out", "worst_replacement") and not isinstance(
        setting.domain, WithPublic
    ):
        if not (has_people or setting.dataset):
            return 'it needs people. Add dataset=Table("file.csv") or population= to the decorator'
    elif name not in ("personal_dp", "stability") and not has_people:
        return f"it {NEEDS_POPULATION}" + f". It also {_NEEDS_LOSS}" * lacks_loss
    return f"it {_NEEDS_LOSS}" if lacks_loss else None


@dataclass(frozen=True)
class Planner:
    """The planner makes a setting's tasks. Each variant is measured against a claim of 0."""

    setting: Setting
    # This is the user's own fit to the setting's dataset.
    posterior: Fit | None = None

    def tasks(self, delta: float, failure_probability: float) -> Iterator[Task]:
        def can_measure(name: str) -> bool:
            return obstacle(self.setting, name) is None

        if self.posterior and not (self.setting.dataset and can_measure("leave_one_out")):
            raise AuditError(
                "a fit is read as the posterior of the mechanism's own dataset. Add "
                'dataset=Table("file.csv") to the decorator, with the records that were fitted.',
                self.setting.mechanism.location,
            )
        # A person's worst pair is a pair for the other variants too, so these come first.
        if can_measure("personal_dp"):
            yield from self._personal()
        for claim in PureDP(0), ApproxDP(0, delta), KLPrivacy(0), TVPrivacy(0):
            yield self._worst_case(claim, 1.0)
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
        if can_measure("leave_one_out"):
            case = case_of(self.setting, KLPrivacy(0))
            yield Task(("leave_one_out",), case, 1.0, partial(self._exposure, delta))

    def _worst_case(self, claim: BaseClaim, weight: float) -> Task:
        case = case_of(self.setting, claim)

        def measure(job: Job) -> list[Fields]:
            job.effort = min(weight, 1.0)
            with keeping_calls_back(job):
                bound_loss(job, job.errors)
            crosscheck(job)
            # A second try has only a few pairs.
            everywhere = replace(as_read(job), domain=case.domain)
            return [of_finding(case, job.best and with_growth_noted(everywhere, job.best))]

        return Task((claim._notion,), case, weight, measure, is_worst_case=True)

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
            entry = of_finding(case, typical.finding)
            return [entry, of_random_replacement(entry, typical)] if has_spread else [entry]

        return Task((claim._notion, *["random_replacement"] * has_spread), case, 3.0, measure)

    def _people(self, job: Job) -> Dataset:
        """Return the user's dataset as a stack of one, or else a few from the population."""
        setting = self.setting
        if setting.dataset is not None:
            has_public = isinstance(setting.domain, WithPublic)
            public = job.population().public_samples(job.rng, 1) if has_public else None
            return with_public(stacked([setting.dataset.records]), public)
        population = job.population()
        if population.n > _MOST_PEOPLE:
            raise Unmeasurable(
                f"it takes at most {_MOST_PEOPLE:,} resampled people. Give dataset= for more"
            )
        return population.datasets(job.rng, min(-(-_LEAST_PEOPLE // population.n), 25))

    def _instances(self, job: Job) -> list[Fields]:
        try:
            return [of_instances(self.setting, measure_instances(job, self._people(job)))]
        except Unmeasurable as reason:
            return [unavailable(str(reason))]

    def _exposure(self, delta: float, job: Job) -> list[Fields]:
        try:
            found = measure_exposure(job, self._people(job), delta, self.posterior)
        except Unmeasurable as reason:
            return [unavailable(str(reason))]
        return [of_exposure(self.setting, found, delta)]

    def _information(self, job: Job) -> list[Fields]:
        try:
            found = information.measure_information(job, job.population())
        except NotApplicable as reason:
            why = f"it is computed only where all datasets and outputs can be listed, and {reason}"
            return [unavailable(why)] * len(information.NAMES)
        return [of_exact(value, self.setting) for value in found]

    def _stability(self, job: Job) -> list[Fields]:
        return [of_stability(job.domain, measure_stability(job))]

    def _excess(self, job: Job) -> list[Fields]:
        found = measure_excess(job, job.population())
        return [of_limits(found, "population")]

    def _generalization(self, job: Job) -> list[Fields]:
        found = generalization.measure_generalization(job, job.population())
        return [of_limits(each, "population") for each in found]
