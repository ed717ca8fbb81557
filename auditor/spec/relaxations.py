"""Claims about some pairs of datasets only: typical ones, or those of one person."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from auditor.spec.claims import ApproxDP, Claim, KLPrivacy, Promise, Scale
from auditor.spec.datasets import format_value, map_columns
from auditor.spec.personal import Personal
from auditor.spec.records import Records


@dataclass(frozen=True)
class Relaxation(Promise):
    """About the records of a population or else of one person, so its domain is `Records`."""

    @abstractmethod
    def _pairs_among(self, records: Records) -> Records:
        """The pairs that it speaks of."""


@dataclass(frozen=True)
class PopulationClaim(Relaxation):
    """Datasets, and the record that replaces one of theirs, are drawn from the population."""

    def _pairs_among(self, records: Records) -> Records:
        """These notions are defined by replacing a record, whatever the domain's neighbours are."""
        return records._replacing()

    @property
    def _exempt(self) -> float | None:
        """The share of pairs that may exceed it either way. None if it bounds their mean."""
        return None


@dataclass(frozen=True)
class OnAverageKL(PopulationClaim):
    """The mean of KL(P‖Q) over such pairs is at most epsilon (Wang, Lei and Fienberg 2016)."""

    epsilon: float

    _notion = "on_average_kl"
    _symbol = "on-average KL"
    _scale = Scale.SQUARE

    @property
    def _distance(self) -> Claim:
        return KLPrivacy(self.epsilon)

    def _subsampled(self, q: float) -> Promise:
        return OnAverageKL(q * self.epsilon)

    def _implied_by(self, other: Promise) -> Promise | None:
        if on_every_pair := self._distance._implied_by(other):
            return OnAverageKL(on_every_pair._claimed)
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> Promise | None:
        return self._summed(terms)


@dataclass(frozen=True)
class RandomDP(PopulationClaim):
    """Such a pair is (epsilon, delta)-private both ways, except with `failure_probability`."""

    epsilon: float
    failure_probability: float
    delta: float = 0

    _notion = "random_dp"
    _symbol = "ε"
    _scale = Scale.LOG_ODDS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_probability("failure_probability")
        self._require_probability("delta")

    @classmethod
    def _conditions(cls, data: Mapping[str, Any]) -> str:
        chance = format_value(data.get("failure_probability"))
        return f"{ApproxDP._conditions(data)}, except with probability {chance}"

    @property
    def _distance(self) -> Claim:
        return ApproxDP(self.epsilon, self.delta)._distance

    @property
    def _exempt(self) -> float:
        return self.failure_probability

    def _implied_by(self, other: Promise) -> Promise | None:
        if isinstance(on_every_pair := ApproxDP(0, 0)._implied_by(other), ApproxDP):
            return RandomDP(on_every_pair.epsilon, 0, on_every_pair.delta)
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> Promise | None:
        return self._summed(terms, "delta", "failure_probability")


@dataclass(frozen=True)
class PersonalDP(Relaxation):
    """(epsilon, delta)-privacy for whoever holds `record`, whatever the other records are."""

    epsilon: float
    record: Any
    delta: float = 0

    _notion = "personal_dp"
    _symbol = "ε"
    _scale = Scale.LOG_ODDS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_probability("delta")

    @classmethod
    def _conditions(cls, data: Mapping[str, Any]) -> str:
        return f"{ApproxDP._conditions(data)}, for the record {format_value(data.get('record'))}"

    @property
    def _distance(self) -> Claim:
        return ApproxDP(self.epsilon, self.delta)._distance

    def _pairs_among(self, records: Records) -> Records:
        return Personal(records, self.record)

    def _as_data(self) -> dict[str, Any]:
        record = map_columns(lambda value: np.asarray(value).tolist(), self.record)
        return super()._as_data() | {"record": record}

    def _subsampled(self, q: float) -> Promise:
        """No amplification is claimed."""
        return self

    def _implied_by(self, other: Promise) -> Promise | None:
        if isinstance(other, PersonalDP):
            return other if other._as_data()["record"] == self._as_data()["record"] else None
        if isinstance(for_everyone := ApproxDP(0, 0)._implied_by(other), ApproxDP):
            return PersonalDP(for_everyone.epsilon, self.record, for_everyone.delta)
        return None

    def _composed(self, terms: Sequence[Self]) -> Promise | None:
        return self._summed(terms, "delta")
