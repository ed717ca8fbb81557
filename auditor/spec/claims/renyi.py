"""Rényi DP (Mironov 2017) and zero-concentrated DP (Bun and Steinke 2016), with their theorems."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import real_number
from auditor.spec.claims.base import Claim, Promise, Scale
from auditor.spec.claims.differential import PureDP, log_mixture
from auditor.spec.claims.gaussian import GaussianDP
from auditor.spec.claims.kl import KLPrivacy
from auditor.spec.datasets import format_value
from auditor.stats.renyi import log_moment, rho_limits


@dataclass(frozen=True)
class RenyiDP(Claim):
    """The Rényi divergence of order alpha is at most epsilon (Mironov 2017).

    Cells score their log likelihood ratio s. By Hölder's inequality the divergence is at least
    alpha / (alpha − 1) · log E_P exp((alpha − 1)·s) − log E_Q exp(alpha·s), for any s.
    """

    alpha: float
    epsilon: float

    _notion = "renyi_dp"
    _symbol = "ε"
    _scale = Scale.SQUARE
    _adds_over_draws = True

    def __post_init__(self) -> None:
        super().__post_init__()
        alpha = real_number("RenyiDP's alpha", self.alpha)
        if not 1 < alpha < math.inf:
            raise AuditError(
                f"RenyiDP's alpha is {alpha:g}. Give a finite order above 1, or claim KLPrivacy "
                "for order 1 and PureDP for an infinite order."
            )
        object.__setattr__(self, "alpha", alpha)

    @classmethod
    def _conditions(cls, data: Mapping[str, Any]) -> str:
        return f" at Rényi order α = {format_value(data.get('alpha'))}"

    @property
    def _order(self) -> float:
        return self.alpha

    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return np.maximum(log_moment(log_p, log_q, self.alpha - 1) / (self.alpha - 1), 0.0)

    def _payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lowered = scores - scores.max()
        return np.exp((self.alpha - 1) * lowered), np.exp(np.maximum(self.alpha * lowered, -600))

    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        if mean_f <= 0 or mean_g <= 0:
            return 0.0 if mean_f <= 0 else math.inf
        return max(0.0, self.alpha / (self.alpha - 1) * math.log(mean_f) - math.log(mean_g))

    def _of_gaussian(self, mu: float) -> float:
        return self.alpha * mu**2 / 2

    def _subsampled(self, q: float) -> Promise:
        """The moment E_P (P/Q)^(alpha − 1) is jointly convex."""
        power = self.alpha - 1
        return RenyiDP(self.alpha, log_mixture(power * self.epsilon, q) / power)

    def _grouped(self, k: int) -> Promise | None:
        """Each doubling of the group halves the order."""
        doublings = (k - 1).bit_length()
        if self.alpha < 2 ** (1 + doublings):
            return None
        return RenyiDP(self.alpha / 2**doublings, 3**doublings * self.epsilon)

    def _implied_by(self, other: Promise) -> Promise | None:
        if isinstance(other, RenyiDP):
            return RenyiDP(self.alpha, other.epsilon) if other.alpha >= self.alpha else None
        concentrated = ZCDP(0)._implied_by(other)
        return concentrated and RenyiDP(self.alpha, concentrated._claimed * self.alpha)

    def _composed(self, terms: Sequence[Self]) -> Promise | None:
        return self._summed(terms)


@dataclass(frozen=True)
class _RenyiPerOrder(RenyiDP):
    """The divergence divided by its order."""

    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return super()._loss(log_p, log_q) / self.alpha

    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        return super()._loss_from_means(mean_f, mean_g, scores) / self.alpha


@dataclass(frozen=True)
class ZCDP(Claim):
    """Every Rényi divergence is at most rho times its order (Bun and Steinke 2016)."""

    rho: float

    _notion = "zcdp"
    _symbol = "ρ"
    _measured = "rho"
    _scale = Scale.SQUARE
    _adds_over_draws = True

    def _measures(self) -> tuple[Claim, ...]:
        return KLPrivacy(self.rho), *(_RenyiPerOrder(alpha, self.rho) for alpha in (1.5, 2, 4, 8))

    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return np.maximum(rho_limits(log_p, log_q)[0], KLPrivacy(0)._loss(log_p, log_q))

    def _loss_ceiling(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return rho_limits(log_p, log_q)[1]

    def _loss_floor(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        excesses = np.geomspace(0.03, 300, 14)
        moments = log_moment(log_p[..., None, :], log_q[..., None, :], excesses)
        return (moments / (excesses * (1 + excesses))).max(axis=-1)

    def _of_gaussian(self, mu: float) -> float:
        return mu**2 / 2

    def _subsampled(self, q: float) -> Promise:
        """Its worst outputs are not amplified."""
        return self

    def _grouped(self, k: int) -> Promise:
        return ZCDP(k**2 * self.rho)

    def _implied_by(self, other: Promise) -> Promise | None:
        if isinstance(other, PureDP | GaussianDP):
            return ZCDP(other._claimed**2 / 2)
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> Promise | None:
        return self._summed(terms)
