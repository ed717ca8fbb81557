"""Privacy claims. Each class holds all that the engine knows about its notion.

P and Q are the laws of the release on two neighbouring datasets.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import real_number

RELATIVE_SLACK = 1e-6
ABSOLUTE_SLACK = 1e-9


@dataclass(frozen=True)
class Claim(ABC):
    """A promise that some distance from P to Q is at most `epsilon`, for all neighbours."""

    epsilon: float

    _notion: ClassVar[str]
    _symbol: ClassVar[str]

    def __post_init__(self) -> None:
        name = f"{type(self).__name__}'s epsilon"
        epsilon = real_number(name, self.epsilon)
        if not 0 <= epsilon < math.inf:
            raise AuditError(f"{name} is {epsilon:g}. Claim a finite value of 0 or more.")
        object.__setattr__(self, "epsilon", epsilon)

    def _as_data(self) -> dict[str, Any]:
        return {"notion": self._notion, **asdict(self)}

    def _is_refuted_by(self, loss: float) -> bool:
        return loss > self.epsilon * (1 + RELATIVE_SLACK) + ABSOLUTE_SLACK

    @abstractmethod
    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        """The distance between two laws on one partition, whose cells lie along the last axis."""

    @abstractmethod
    def _payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Non-negative f and g, by cell, whose means under P and Q bound the distance."""

    @abstractmethod
    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        """That lower bound. It rises with the mean of f and falls with the mean of g."""


@dataclass(frozen=True)
class EventClaim(Claim):
    """A claim that one event can refute. Cells score 1 inside the event and 0 outside."""

    @abstractmethod
    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        """The loss shown by events of these log probabilities; NaN or negative if none."""

    def _nested_losses(self, log_p: np.ndarray, log_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cells by falling likelihood ratio, and the loss of each leading set of them.

        The best event is one of these sets (Neyman and Pearson 1933).
        """
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            order = np.argsort(log_q - log_p, axis=-1, kind="stable")
            p, q = (
                np.logaddexp.accumulate(np.take_along_axis(side, order, -1), axis=-1)
                for side in (log_p, log_q)
            )
            return order, np.fmax(self._event_loss(p, q), 0.0)

    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return self._nested_losses(log_p, log_q)[1].max(axis=-1)

    def _payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scores, scores

    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            return float(np.fmax(self._event_loss(np.log(mean_f), np.log(mean_g)), 0.0))


@dataclass(frozen=True)
class PureDP(EventClaim):
    """P(S) ≤ exp(epsilon) · Q(S) for every event S."""

    _notion = "pure_dp"
    _symbol = "ε"

    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return log_p - log_q

    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):  # No union of cells beats its best cell.
            return np.fmax.reduce(log_p - log_q, axis=-1, initial=0.0)


@dataclass(frozen=True)
class ApproxDP(EventClaim):
    """P(S) ≤ exp(epsilon) · Q(S) + delta for every event S."""

    delta: float

    _notion = "approx_dp"
    _symbol = "ε"

    def __post_init__(self) -> None:
        super().__post_init__()
        delta = real_number("ApproxDP's delta", self.delta)
        if not 0 <= delta < 1:
            raise AuditError(f"ApproxDP's delta is {delta:g}. Claim a probability in [0, 1).")
        object.__setattr__(self, "delta", delta)

    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        if self.delta == 0:
            return log_p - log_q
        # Epsilon can jump to infinity at delta, so delta gets slack too. The absolute part covers
        # only the rounding of 1 - delta: 1e-9 would swamp a claim of 1e-10.
        delta = self.delta * (1 + RELATIVE_SLACK) + min(self.delta, 2.0**-52)
        return log_p + np.log1p(-np.exp(math.log(delta) - log_p)) - log_q


@dataclass(frozen=True)
class TVPrivacy(EventClaim):
    """P(S) − Q(S) ≤ epsilon for every event S."""

    _notion = "tv"
    _symbol = "TV"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon >= 1:
            raise AuditError(
                f"TVPrivacy's epsilon is {self.epsilon:g}, which every mechanism meets. "
                "Claim a value below 1."
            )

    def _event_loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return np.exp(log_p) - np.exp(log_q)


@dataclass(frozen=True)
class KLPrivacy(Claim):
    """KL(P‖Q) ≤ epsilon. Cells score their log likelihood ratio (Donsker and Varadhan 1975)."""

    _notion = "kl"
    _symbol = "KL"

    def _loss(self, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            terms = np.where(log_q == -np.inf, np.inf, np.exp(log_p) * (log_p - log_q))
        return np.maximum(np.where(log_p == -np.inf, 0.0, terms).sum(axis=-1), 0.0)

    def _payoffs(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return scores - scores.min(), np.exp(scores)

    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        return max(0.0, mean_f + float(scores.min()) - math.log(mean_g)) if mean_g else math.inf


_BY_NOTION = {claim._notion: claim for claim in (PureDP, ApproxDP, TVPrivacy, KLPrivacy)}


def symbol_of(notion: str) -> str:
    return _BY_NOTION[notion]._symbol


def describe_claim(data: Mapping[str, Any]) -> str:
    """A claim, from its fields in a report."""
    text = f"{symbol_of(data['notion'])} ≤ {data['epsilon']:.7g}"
    return f"{text} at δ = {data['delta']:g}" if "delta" in data else text
