"""Define the standard notions of privacy, each with its divergence and its theorems.

For pure and approximate DP, the subsampling theorem is that of Balle, Barthe and Gaboardi (2018),
which is tight, and those for groups and composition are from Vadhan (2017). The theorems for
Gaussian DP, Rényi DP and zCDP are from the papers that their classes cite.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import real_number
from auditor.spec.claims.base import (
    RELATIVE_SLACK,
    BaseClaim,
    Claim,
    EventClaim,
    GuessTests,
    Scale,
    VariationalClaim,
)
from auditor.spec.datasets import format_value
from auditor.stats.divergences import log_moment, rho_limits
from auditor.stats.one_run import Curve, Tally, binomial_p_value, largest_loss_where

_normal_quantile = NormalDist().inv_cdf


@dataclass(frozen=True)
class PureDP(EventClaim):
    """Pure DP requires P(S) ≤ exp(epsilon) · Q(S) for every event S.

    P and Q are the output distributions on any two neighbouring datasets.
    """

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

    def _subsampled(self, q: float) -> BaseClaim:
        return PureDP(_log_mixture(self.epsilon, q))

    def _grouped(self, k: int) -> BaseClaim:
        return PureDP(k * self.epsilon)

    def _composed(self, terms: Sequence[Self]) -> BaseClaim | None:
        return self._summed(terms)


@dataclass(frozen=True)
class ApproxDP(EventClaim):
    """Approximate DP requires P(S) ≤ exp(epsilon) · Q(S) + delta for every event S.

    P and Q are the output distributions on any two neighbouring datasets.
    """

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
    def _delta(self) -> float:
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
        """Return the epsilon of the Gaussian mechanism at this delta (Balle and Wang 2018).

        dp-accounting is not used, since it takes a second to import and warns at a small mu.
        """
        from scipy.special import log_ndtr, ndtr

        def exceeds(epsilon: float) -> bool:
            on_b = math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu))
            return bool(ndtr(mu / 2 - epsilon / mu) - on_b > self.delta)

        return largest_loss_where(exceeds, 1e-10) if mu else 0.0

    def _subsampled(self, q: float) -> BaseClaim:
        return ApproxDP(_log_mixture(self.epsilon, q), q * self.delta)

    def _grouped(self, k: int) -> BaseClaim | None:
        delta = self.delta * sum(math.exp(min(step * self.epsilon, 700)) for step in range(k))
        return ApproxDP(k * self.epsilon, delta) if delta < 1 else None

    def _implied_by(self, other: BaseClaim) -> BaseClaim | None:
        if isinstance(other, PureDP):
            return ApproxDP(other.epsilon, 0)
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> BaseClaim | None:
        return self._summed(terms, "delta")


@dataclass(frozen=True)
class GaussianDP(EventClaim):
    """Gaussian DP requires that neighbours be as hard to tell apart as N(0, 1) and N(mu, 1).

    The notion is that of Dong, Roth and Su (2022).
    """

    mu: float

    _notion = "gaussian_dp"
    _symbol = "μ"
    _measured = "mu"
    _scale = Scale.LINEAR

    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        from scipy.special import ndtri_exp  # SciPy is slow to import.

        # A sum that rounds to 1 would read as infinite, and the quantile of a log probability
        # loses digits far out. Lowering p guards against both.
        lowered = np.minimum(log_p, 0) * (1 + 1e-11) - 1e-11
        return ndtri_exp(lowered) - ndtri_exp(np.minimum(log_q, 0))

    def _trade_off(self, loss: float) -> Curve:
        return lambda p: math.erfc((loss - _normal_quantile(p)) / math.sqrt(2)) / 2

    def _of_gaussian(self, mu: float) -> float:
        return mu

    def _subsampled(self, q: float) -> BaseClaim:
        """Claim no amplification, since the worst outputs gain none."""
        return self

    def _grouped(self, k: int) -> BaseClaim:
        return GaussianDP(k * self.mu)

    def _implied_by(self, other: BaseClaim) -> BaseClaim | None:
        if isinstance(other, PureDP) and other.epsilon < 700:
            return GaussianDP(abs(2 * _normal_quantile(1 / (1 + math.exp(other.epsilon)))))
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> BaseClaim:
        return GaussianDP(math.hypot(*(term.mu for term in terms)))


@dataclass(frozen=True)
class KLPrivacy(VariationalClaim):
    """KL privacy requires KL(P‖Q) ≤ epsilon.

    P and Q are the output distributions on any two neighbouring datasets. KL has no triangle
    inequality, so this claim gives none for groups.
    """

    epsilon: float

    _notion = "kl"
    _symbol = "KL"
    _scale = Scale.SQUARE
    _adds_over_draws = _is_mean = _is_smooth = True

    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            terms = np.where(log_q == -np.inf, np.inf, np.exp(log_p) * (log_p - log_q))
        return np.maximum(np.where(log_p == -np.inf, 0.0, terms).sum(axis=-1), 0.0)

    def _payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Use the variational bound E_P s − log E_Q exp(s) (Donsker and Varadhan 1975)."""
        return scores - scores.min(), np.exp(scores)

    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        return max(0.0, mean_f + float(scores.min()) - math.log(mean_g)) if mean_g else math.inf

    def _gap_payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Use the bound E_P s − E_Q (exp(s) − 1) (Nguyen, Wainwright and Jordan 2010)."""
        return scores, np.expm1(scores)

    def _loss_from_gap(self, gap: float, scores: np.ndarray) -> float:
        return max(0.0, gap)

    def _of_gaussian(self, mu: float) -> float:
        return mu**2 / 2

    def _subsampled(self, q: float) -> BaseClaim:
        return KLPrivacy(q * self.epsilon)

    def _implied_by(self, other: BaseClaim) -> BaseClaim | None:
        if isinstance(other, PureDP):  # Randomized response is the worst case.
            return KLPrivacy(other.epsilon * math.tanh(other.epsilon / 2))
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> BaseClaim | None:
        """Add the claims, by the chain rule."""
        return self._summed(terms)


@dataclass(frozen=True)
class RenyiDP(VariationalClaim):
    """Rényi DP requires that the Rényi divergence of order `alpha` be at most `epsilon`.

    The divergence is between the output distributions on any two neighbouring datasets. The notion
    is that of Mironov (2017).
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
        """Use the variational bound that Hölder's inequality gives.

        For any scores s, the divergence is at least
        alpha / (alpha − 1) · log E_P exp((alpha − 1)·s) − log E_Q exp(alpha·s).
        """
        lowered = scores - scores.max()
        return np.exp((self.alpha - 1) * lowered), np.exp(np.maximum(self.alpha * lowered, -600))

    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        if mean_f <= 0 or mean_g <= 0:
            return 0.0 if mean_f <= 0 else math.inf
        return max(0.0, self.alpha / (self.alpha - 1) * math.log(mean_f) - math.log(mean_g))

    def _gap_payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Use the tangent of the convex function r^alpha at r = exp(s).

        E_Q (P/Q)^alpha is at least alpha·E_P exp((alpha − 1)·s) − (alpha − 1)·E_Q exp(alpha·s).
        Both payoffs are divided by exp((alpha − 1)·max s), so that no order overflows.
        """
        power = np.exp((self.alpha - 1) * (scores - scores.max()))
        return self.alpha * power, (self.alpha - 1) * power * np.exp(scores)

    def _loss_from_gap(self, gap: float, scores: np.ndarray) -> float:
        if gap <= 0:
            return 0.0
        return max(0.0, float(scores.max()) + math.log(gap) / (self.alpha - 1))

    def _of_gaussian(self, mu: float) -> float:
        return self.alpha * mu**2 / 2

    def _subsampled(self, q: float) -> BaseClaim:
        """Amplify by the joint convexity of the moment E_P (P/Q)^(alpha − 1)."""
        power = self.alpha - 1
        return RenyiDP(self.alpha, _log_mixture(power * self.epsilon, q) / power)

    def _grouped(self, k: int) -> BaseClaim | None:
        """Halve the order and triple epsilon for each doubling of the group."""
        doublings = (k - 1).bit_length()
        if self.alpha < 2 ** (1 + doublings):
            return None
        return RenyiDP(self.alpha / 2**doublings, 3**doublings * self.epsilon)

    def _implied_by(self, other: BaseClaim) -> BaseClaim | None:
        if isinstance(other, RenyiDP):
            return RenyiDP(self.alpha, other.epsilon) if other.alpha >= self.alpha else None
        concentrated = ZCDP(0)._implied_by(other)
        return concentrated and RenyiDP(self.alpha, concentrated._claimed * self.alpha)

    def _composed(self, terms: Sequence[Self]) -> BaseClaim | None:
        return self._summed(terms)


@dataclass(frozen=True)
class _RenyiPerOrder(RenyiDP):
    """This is the Rényi divergence divided by its order, which bounds zCDP's rho from below."""

    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return super()._loss(log_p, log_q) / self.alpha

    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        return super()._loss_from_means(mean_f, mean_g, scores) / self.alpha

    def _loss_from_gap(self, gap: float, scores: np.ndarray) -> float:
        return super()._loss_from_gap(gap, scores) / self.alpha


@dataclass(frozen=True)
class ZCDP(Claim):
    """Zero-concentrated DP requires every Rényi divergence to be at most `rho` times its order.

    The divergences are between the output distributions on any two neighbouring datasets. The
    notion is that of Bun and Steinke (2016).
    """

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

    def _subsampled(self, q: float) -> BaseClaim:
        """Claim no amplification, since the worst outputs gain none."""
        return self

    def _grouped(self, k: int) -> BaseClaim:
        return ZCDP(k**2 * self.rho)

    def _implied_by(self, other: BaseClaim) -> BaseClaim | None:
        if isinstance(other, PureDP | GaussianDP):
            return ZCDP(other._claimed**2 / 2)
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> BaseClaim | None:
        return self._summed(terms)


@dataclass(frozen=True)
class TVPrivacy(EventClaim):
    """Total variation privacy requires P(S) − Q(S) ≤ epsilon for every event S.

    P and Q are the output distributions on any two neighbouring datasets.
    """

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

    def _subsampled(self, q: float) -> BaseClaim:
        return TVPrivacy(q * self.epsilon)

    def _grouped(self, k: int) -> BaseClaim | None:
        return _unless_vacuous(k * self.epsilon)

    def _implied_by(self, other: BaseClaim) -> BaseClaim | None:
        if isinstance(other, PureDP):  # Randomized response is the worst case.
            return _unless_vacuous(math.tanh(other.epsilon / 2))
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> BaseClaim | None:
        """Compose by coupling: each part's two runs agree, except with probability epsilon."""
        return _unless_vacuous(1 - math.prod(1 - term.epsilon for term in terms))


def _log_mixture(loss: float, q: float) -> float:
    """Return log(1 − q + q·exp(loss)) without overflow."""
    return math.log1p(q * math.expm1(loss)) if loss < 700 else loss + math.log(q)


def _unless_vacuous(epsilon: float) -> TVPrivacy | None:
    return TVPrivacy(epsilon) if epsilon < 1 else None
