"""Privacy in total variation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from auditor.errors import AuditError
from auditor.spec.claims.base import EventClaim, Promise, Scale
from auditor.spec.claims.differential import PureDP
from auditor.stats.one_run import Curve


@dataclass(frozen=True)
class TVPrivacy(EventClaim):
    """P(S) − Q(S) ≤ epsilon for every event S."""

    epsilon: float

    _notion = "tv"
    _symbol = "TV"
    _scale = Scale.LINEAR
    _is_mean = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon >= 1:
            raise AuditError(
                f"TVPrivacy's epsilon is {self.epsilon:g}, which every mechanism meets. "
                "Claim a value below 1."
            )

    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return np.exp(log_p) - np.exp(log_q)

    def _trade_off(self, loss: float) -> Curve:
        return lambda p: max(0.0, p - loss)

    def _of_gaussian(self, mu: float) -> float:
        return math.erf(mu / math.sqrt(8))

    def _subsampled(self, q: float) -> Promise:
        return TVPrivacy(q * self.epsilon)

    def _grouped(self, k: int) -> Promise | None:
        return _unless_vacuous(k * self.epsilon)

    def _implied_by(self, other: Promise) -> Promise | None:
        if isinstance(other, PureDP):  # Randomized response is the worst.
            return _unless_vacuous(math.tanh(other.epsilon / 2))
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> Promise | None:
        """Each part can be coupled so that it agrees, except with probability epsilon."""
        return _unless_vacuous(1 - math.prod(1 - term.epsilon for term in terms))


def _unless_vacuous(epsilon: float) -> TVPrivacy | None:
    return TVPrivacy(epsilon) if epsilon < 1 else None
