"""Bounds a loss by replaying b's traces on a, and weighing each by its density ratio."""

import numpy as np

from auditor.methods.counts import Counts
from auditor.spec.claims import EventClaim
from auditor.stats.betting import Histogram, mean_lower_bound

# The one-sided bounds that `Trace` computes, besides those of its `Counts`.
BOUNDS = 1


class Trace:
    """The weights of the runs that fall in an event S on b.

    Their mean, counting a run as 0 if its replay leaves S, is at most P_a(S) / P_b(S). It is a
    mean of one variable, often nearly constant, so it is far tighter than a ratio of two counts.

    Guarantee: `lower` exceeds the true loss only if a bound of `counts` fails or, with
    probability at most their error rate over all looks, the bound on this mean does.
    Assumes: the weights come from `runtime.coupling`, and `counts` tallies the same runs on b.
    Source: a change of variables, as in randomness alignment (Zhang and Kifer 2017).
    """

    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._payoffs = Histogram()

    def add(self, cells_on_b: np.ndarray, cells_replayed: np.ndarray, weights: np.ndarray) -> None:
        inside = self._counts.g[cells_on_b] > 0
        self._payoffs.add(weights[inside] * self._counts.f[cells_replayed[inside]])

    def lower(self) -> float:
        values, times = self._payoffs.values, self._payoffs.counts
        mean = mean_lower_bound(values, times, error_rate=self._counts.error_rate)
        return min(
            self._loss(mean, q) for q in (self._counts.least_on_b(), self._counts.most_on_b())
        )

    def estimate(self) -> float:
        values, times = self._payoffs.values, self._payoffs.counts
        return self._loss(float(values @ times / max(times.sum(), 1)), self._counts.means[1])

    def _loss(self, mean: float, mean_on_b: float) -> float:
        """Monotone in `mean_on_b`, so that its least value lies at one end of an interval."""
        claim = self._counts.claim
        # A score function's g is positive everywhere, so every run was inside.
        mean_on_a = mean * mean_on_b if isinstance(claim, EventClaim) else mean
        return claim._loss_from_means(mean_on_a, mean_on_b, self._counts.scores)
