"""Pure and approximate differential privacy.

The theorems are those of Balle, Barthe and Gaboardi (2018) for subsampling, which is tight, and of
Vadhan (2017) for groups and composition.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from auditor.spec.claims.base import RELATIVE_SLACK, Claim, EventClaim, GuessTests, Promise, Scale
from auditor.spec.datasets import format_value
from auditor.stats.one_run import Curve, Tally, binomial_p_value, highest


def log_mixture(loss: float, q: float) -> float:
    """log(1 − q + q·e^loss)."""
    return math.log1p(q * math.expm1(loss)) if loss < 700 else loss + math.log(q)


@dataclass(frozen=True)
class PureDP(EventClaim):
    """P(S) ≤ exp(epsilon) · Q(S) for every event S."""

    epsilon: float

    _notion = "pure_dp"
    _symbol = "ε"
    _scale = Scale.LOG_ODDS
    _adds_over_draws = True

    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return log_p - log_q

    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # No union of cells beats its best cell.
            return np.fmax.reduce(log_p - log_q, axis=-1, initial=0.0)

    def _guess_tests(self, loss: float) -> GuessTests:
        # Randomized response attains this tail, so no test of the curve could do better.
        return {"binomial": lambda tally: binomial_p_value(tally, loss, 0) <= tally.error_rate}

    def _of_gaussian(self, mu: float) -> float:
        return math.inf if mu else 0.0

    def _subsampled(self, q: float) -> Promise:
        return PureDP(log_mixture(self.epsilon, q))

    def _grouped(self, k: int) -> Promise:
        return PureDP(k * self.epsilon)

    def _composed(self, terms: Sequence[Self]) -> Promise | None:
        return self._summed(terms)


@dataclass(frozen=True)
class ApproxDP(EventClaim):
    """P(S) ≤ exp(epsilon) · Q(S) + delta for every event S."""

    epsilon: float
    delta: float

    _notion = "approx_dp"
    _symbol = "ε"
    _scale = Scale.LOG_ODDS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_probability("delta")

    @classmethod
    def _conditions(cls, data: Mapping[str, Any]) -> str:
        return f" at δ = {format_value(data['delta'])}" if data.get("delta") else ""

    @property
    def _distance(self) -> Claim:
        return self if self.delta else PureDP(self.epsilon)

    @property
    def _forgiven(self) -> float:
        return self.delta

    @property
    def _slack_delta(self) -> float:
        # Epsilon can jump to infinity at delta, so delta gets slack too. The absolute part covers
        # only the rounding of 1 - delta: 1e-9 would swamp a claim of 1e-10.
        return self.delta * (1 + RELATIVE_SLACK) + min(self.delta, 2.0**-52)

    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        if self.delta == 0:
            return log_p - log_q
        return log_p + np.log1p(-np.exp(math.log(self._slack_delta) - log_p)) - log_q

    def _trade_off(self, loss: float) -> Curve:
        delta, shrink = self._slack_delta, math.exp(-loss)
        if shrink == 0:
            return lambda _: 0.0
        return lambda p: max(0.0, (p - delta) * shrink, 1 - delta - (1 - p) / shrink)

    def _guess_tests(self, loss: float) -> GuessTests:
        def binomial(tally: Tally) -> bool:
            return binomial_p_value(tally, loss, self._slack_delta) <= tally.error_rate

        return {"binomial": binomial, **super()._guess_tests(loss)}

    def _of_gaussian(self, mu: float) -> float:
        """dp-accounting's takes a second to import, and warns at the small mu of a search."""
        from scipy.special import log_ndtr, ndtr

        def exceeds(epsilon: float) -> bool:  # Balle and Wang (2018).
            on_b = math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu))
            return bool(ndtr(mu / 2 - epsilon / mu) - on_b > self.delta)

        return highest(exceeds) if mu else 0.0

    def _subsampled(self, q: float) -> Promise:
        return ApproxDP(log_mixture(self.epsilon, q), q * self.delta)

    def _grouped(self, k: int) -> Promise | None:
        delta = self.delta * sum(math.exp(min(step * self.epsilon, 700)) for step in range(k))
        return ApproxDP(k * self.epsilon, delta) if delta < 1 else None

    def _implied_by(self, other: Promise) -> Promise | None:
        if isinstance(other, PureDP):
            return ApproxDP(other.epsilon, 0)
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> Promise | None:
        return self._summed(terms, "delta")
