"""Bounds a divergence by the gap between a score's payoffs in two runs on the same noise."""

import numpy as np

from auditor.core.error_budget import ErrorBudget
from auditor.spec.claims import VariationalClaim
from auditor.stats.betting import Histogram, mean_lower_bound


class Gaps:
    """This is a confidence sequence for the mean of f on a less g on b, over paired runs.

    The claim gives each cell the payoffs f and g. On common noise they rise and fall together, so
    their gap varies far less than either, and one limit on it is tighter than a limit on each.

    Guarantee: `lower` exceeds the true loss with at most the probability of `errors`, over all
    sample sizes.
    Assumes: the scores were frozen before these runs, and the pairs of runs are independent. The
    two runs of a pair may depend on each other in any way, since a mean of gaps is a gap of means.
    Source: the claim's variational bound, with common random numbers.
    """

    # It computes one lower limit.
    BOUNDS = 1

    def __init__(self, claim: VariationalClaim, scores: np.ndarray, errors: ErrorBudget) -> None:
        self._claim, self._scores, self._error_rate = claim, scores, errors.spend(self.BOUNDS)
        f, g = claim._gap_payoffs(scores)
        # Gaps are kept as shares of their range, above the least that is possible.
        self._least, self._range = float(f.min() - g.max()), float(np.ptp(f) + np.ptp(g)) or 1.0
        self._on_a, self._on_b = (f - f.min()) / self._range, (g.max() - g) / self._range
        self._shares = Histogram()

    def tally(self, cells_on_a: np.ndarray, cells_on_b: np.ndarray) -> np.ndarray:
        """Return the histogram of these paired runs' gaps, without changing any state."""
        return self._shares.tally(self._on_a.take(cells_on_a) + self._on_b.take(cells_on_b))

    def add(self, tally: np.ndarray) -> None:
        self._shares.counts += tally

    def lower(self) -> float:
        shares = self._shares
        share = mean_lower_bound(shares.values, shares.counts, error_rate=self._error_rate)
        return self._claim._loss_from_gap(self._least + share * self._range, self._scores)
