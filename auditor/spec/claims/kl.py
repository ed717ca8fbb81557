"""Privacy in KL divergence. It has no triangle inequality, and so no claim for groups."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from auditor.spec.claims.base import Claim, Promise, Scale
from auditor.spec.claims.differential import PureDP


@dataclass(frozen=True)
class KLPrivacy(Claim):
    """KL(P‖Q) ≤ epsilon. Cells score their log likelihood ratio (Donsker and Varadhan 1975)."""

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
        return scores - scores.min(), np.exp(scores)

    def _loss_from_means(self, mean_f: float, mean_g: float, scores: np.ndarray) -> float:
        return max(0.0, mean_f + float(scores.min()) - math.log(mean_g)) if mean_g else math.inf

    def _of_gaussian(self, mu: float) -> float:
        return mu**2 / 2

    def _subsampled(self, q: float) -> Promise:
        return KLPrivacy(q * self.epsilon)

    def _implied_by(self, other: Promise) -> Promise | None:
        if isinstance(other, PureDP):  # Randomized response is the worst.
            return KLPrivacy(other.epsilon * math.tanh(other.epsilon / 2))
        return super()._implied_by(other)

    def _composed(self, terms: Sequence[Self]) -> Promise | None:
        """By the chain rule."""
        return self._summed(terms)
