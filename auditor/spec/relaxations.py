"""Claims about some pairs of datasets only: typical ones, or those of one person."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from auditor.spec.claims import ApproxDP, Claim, KLPrivacy, Promise
from auditor.spec.datasets import map_columns


@dataclass(frozen=True)
class PopulationClaim(Promise):
    """Datasets, and the record that replaces one of theirs, are drawn from the population."""


@dataclass(frozen=True)
class OnAverageKL(PopulationClaim):
    """The mean of KL(P‖Q) over such pairs is at most epsilon (Wang, Lei and Fienberg 2016)."""

    epsilon: float

    _notion = "on_average_kl"
    _symbol = "on-average KL"

    @property
    def _distance(self) -> Claim:
        return KLPrivacy(self.epsilon)


@dataclass(frozen=True)
class RandomDP(PopulationClaim):
    """Such a pair is (epsilon, delta)-private both ways, except with `failure_probability`."""

    epsilon: float
    failure_probability: float
    delta: float = 0

    _notion = "random_dp"
    _symbol = "ε"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_probability("failure_probability")
        self._require_probability("delta")

    @property
    def _distance(self) -> Claim:
        return ApproxDP(self.epsilon, self.delta)._distance


@dataclass(frozen=True)
class PersonalDP(Promise):
    """(epsilon, delta)-privacy for whoever holds `record`, whatever the other records are."""

    epsilon: float
    record: Any
    delta: float = 0

    _notion = "personal_dp"
    _symbol = "ε"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_probability("delta")

    @property
    def _distance(self) -> Claim:
        return ApproxDP(self.epsilon, self.delta)._distance

    def _as_data(self) -> dict[str, Any]:
        record = map_columns(lambda value: np.asarray(value).tolist(), self.record)
        return super()._as_data() | {"record": record}
