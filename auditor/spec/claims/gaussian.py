"""Gaussian differential privacy, and its theorems (Dong, Roth and Su 2022)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from auditor.spec.claims.base import EventClaim, Promise, Scale
from auditor.spec.claims.differential import PureDP
from auditor.stats.one_run import Curve

_quantile = NormalDist().inv_cdf


@dataclass(frozen=True)
class GaussianDP(EventClaim):
    """No easier to tell apart than N(0, 1) and N(mu, 1) (Dong, Roth and Su 2022)."""

    mu: float

    _notion = "gaussian_dp"
    _symbol = "μ"
    _measured = "mu"
    _scale = Scale.LINEAR

    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        from scipy.special import ndtri_exp  # Here, so that --help is quick.

        # A sum that rounds to 1 would read as infinite, and the quantile of a log probability
        # loses digits far out. Both are rounded against the accusation.
        lowered = np.minimum(log_p, 0) * (1 + 1e-11) - 1e-11
        return ndtri_exp(lowered) - ndtri_exp(np.minimum(log_q, 0))

    def _trade_off(self, loss: float) -> Curve:
        return lambda p: math.erfc((loss - _quantile(p)) / math.sqrt(2)) / 2

    def _of_gaussian(self, mu: float) -> float:
        return mu

    def _subsampled(self, q: float) -> Promise:
        """Its worst outputs are not amplified."""
        return self

    def _grouped(self, k: int) -> Promise:
        return GaussianDP(k * self.mu)

    def _implied_by(self, other: Promise) -> Promise | None:
        if isinstance(other, PureDP) and other.epsilon < 700:
            return GaussianDP(abs(2 * _quantile(1 / (1 + math.exp(other.epsilon)))))
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> Promise:
        return GaussianDP(math.hypot(*(term.mu for term in terms)))
