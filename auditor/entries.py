"""Turns measurements into the entries of a comparison."""

import math
from collections.abc import Sequence

import numpy as np

from auditor.average.instances import Instances
from auditor.average.typical import Typical, quantile
from auditor.job import Finding
from auditor.report.model import Fields
from auditor.spec.cases import Case, Setting
from auditor.spec.datasets import as_data, pair_as_data, take
from auditor.spec.domain import Domain
from auditor.spec.public import WithPublic
from auditor.spec.relaxations import PersonalDP, RandomDP
from auditor.verdict import scope_of, witness_of

_SPREAD = {"percentile_25": 0.25, "median": 0.5, "percentile_75": 0.75, "percentile_95": 0.95}


def unavailable(reason: str) -> Fields:
    return Fields(unavailable=reason)


def inconclusive(reason: str) -> Fields:
    return Fields(unavailable=reason, inconclusive=True)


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
    if not finding.could_refute:
        return Fields(inconclusive(finding.notes[0]) | held)
    entry = of_limits(finding, scope_of(case, finding))
    return Fields(entry, **held, witness=witness_of(case, finding))


def of_random_replacement(entry: Fields, typical: Typical) -> Fields:
    """The spread of the pairs behind random DP's `entry`."""
    if "unavailable" in entry:
        return inconclusive(entry.unavailable)
    about = {name: entry[name] for name in ("method", "guarantee", "diagnostics")}
    spread = _spread(typical.losses, typical.chances)
    return Fields(
        **spread,
        people=None if typical.finding.is_complete else typical.losses.size,
        source="population",
        **about,
        notes=list(typical.notes),
    )


def of_people(found: Sequence[Fields]) -> Fields:
    """The worst record's entry, with all of them under `records`."""
    failed = [entry for entry in found if "unavailable" in entry]
    worst = failed[0] if failed else max(found, key=lambda entry: entry.lower)
    records = [Fields({k: v for k, v in entry.items() if k != "witness"}) for entry in found]
    return Fields(worst | {"records": records})


def of_instances(setting: Setting, instances: Instances) -> Fields:
    lower, estimate, upper = instances.bounds
    entry = Fields(
        **_spread(instances.losses, np.ones(estimate.size)),
        people=estimate.size,
        source="population" if setting.dataset is None else "dataset",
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
    return entry


def of_limits(finding: Finding, scope: str) -> Fields:
    return Fields(
        lower=finding.lower,
        estimate=finding.estimate,
        upper=finding.upper,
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
    notes = ("given the public sample",) * isinstance(setting.domain, WithPublic)
    limits = information, information, information
    return of_limits(Finding("exact", "exact", *limits, None, {}, tuple, notes=notes), "population")


def reconcile(variants: Fields) -> None:
    """A person's witness is one for pure DP too, and its search may have been luckier."""
    pure, personal = variants.pure_dp, variants.personal_dp
    if (
        "lower" in pure
        and "lower" in personal
        and pure.scope != "domain"
        and personal.lower > pure.lower
    ):
        variants["pure_dp"] = Fields({name: personal[name] for name in pure} | {"scope": "witness"})


def _spread(losses: np.ndarray, chances: np.ndarray) -> Fields:
    spread = {name: quantile(losses, chances, level) for name, level in _SPREAD.items()}
    return Fields(minimum=float(losses.min()), **spread, maximum=float(losses.max()))
