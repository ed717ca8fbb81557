"""Bounds a loss by coupling: each run on b is replayed on a, and weighted by its density ratio."""

import copy

import numpy as np

from auditor.core.counts import Counts, Limits
from auditor.core.error_budget import ErrorBudget
from auditor.stats.betting import Histogram, mean_lower_bound


class Trace:
    """This is a confidence sequence for the mean importance weight of b's runs in an event S.

    That mean, counting a run as 0 if its replay leaves S, is at most P_a(S) / P_b(S). The weight is
    often nearly constant, so its bound is far tighter than a ratio of two counts.

    Guarantee: `lower` exceeds the true loss only if a bound of `counts` fails, or if the bound on
    this mean does, which has at most the probability of `errors` over all sample sizes.
    Assumes: the weights come from `program.coupling`, and `counts` tallies the same runs on b.
    Source: a change of variables, as in randomness alignment (Zhang and Kifer 2017).
    """

    # It computes one lower limit, besides the limits of its `Counts`.
    BOUNDS = 1

    def __init__(self, counts: Counts, errors: ErrorBudget) -> None:
        self._counts, self._error_rate = counts, errors.spend(self.BOUNDS)
        self._payoffs = Histogram()

    def emptied(self, counts: Counts) -> "Trace":
        """Return a copy with no runs, which rests on these emptied counts."""
        empty = copy.copy(self)
        empty._counts, empty._payoffs = counts, Histogram()
        return empty

    def tally(
        self, cells_on_b: np.ndarray, cells_replayed: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Return the histogram of these runs' weighted payoffs, without changing any state."""
        inside = np.flatnonzero((self._counts.g > 0).take(cells_on_b))
        payoffs = weights.take(inside) * self._counts.f.take(cells_replayed.take(inside))
        return self._payoffs.tally(payoffs)

    def add(self, tally: np.ndarray) -> None:
        self._payoffs.counts += tally

    def limits(self) -> Limits:
        """Return a corner at each limit on P_b(S), in which a loss is monotone at a fixed ratio."""
        counts, payoffs = self._counts, self._payoffs
        mean = mean_lower_bound(payoffs.values, payoffs.counts, error_rate=self._error_rate)
        return [self._means(mean, end) for end in (counts.lower_on_b(), counts.upper_on_b())]

    def lower(self) -> float:
        return min(self._loss(*corner) for corner in self.limits())

    def estimate(self) -> float:
        return self._loss(*self._means(self._payoffs.mean, self._counts.means[1]))

    def _means(self, mean: float, mean_on_b: float) -> tuple[float, float]:
        """Convert a mean weighted payoff to the means of f on a and of g on b."""
        # A score function's g is positive everywhere, so every run was inside.
        return mean * mean_on_b if self._counts.is_of_event else mean, mean_on_b

    def _loss(self, mean_on_a: float, mean_on_b: float) -> float:
        return self._counts.claim._loss_from_means(mean_on_a, mean_on_b, self._counts.scores)
