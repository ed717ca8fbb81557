"""Bounds a loss from how often a frozen event occurs on each dataset."""

import numpy as np

from auditor.methods.curve import Limits
from auditor.search.events import Event
from auditor.spec.claims import Claim, EventClaim
from auditor.stats.betting import mean_lower_bound, mean_upper_bound

# The one-sided bounds that `Counts` may compute: both ends, on both datasets.
BOUNDS = 4


class Counts:
    """Tallies of an event's cells.

    Guarantee: each bound of a mean fails with probability at most `error_rate`, over all looks.
    Assumes: the pair are neighbours, and the event was frozen before these runs were drawn.
    Source: post-processing cannot raise a divergence, so a partition bounds it from below.
    """

    def __init__(self, claim: Claim, event: Event, error_rate: float) -> None:
        self.claim, self.scores, self.error_rate = claim, event.all_scores, error_rate
        self.f, self.g = claim._payoffs(self.scores)
        self.on_a, self.on_b = np.zeros((2, self.scores.size))

    @property
    def is_of_event(self) -> bool:
        return isinstance(self.claim, EventClaim)

    def tally(self, cells: np.ndarray) -> np.ndarray:
        if self.scores.size > 2:
            return np.bincount(cells, minlength=self.scores.size)
        ones = int(cells.sum())  # Quicker than bincount, which also holds the GIL for a pass.
        return np.array([cells.size - ones, ones][: self.scores.size])

    def add(self, tally_on_a: np.ndarray, tally_on_b: np.ndarray) -> None:
        self.on_a += tally_on_a
        self.on_b += tally_on_b

    @property
    def means(self) -> tuple[float, float]:
        return float(self.f @ self.on_a / max(self.on_a.sum(), 1)), float(
            self.g @ self.on_b / self.on_b.sum()
        )

    def least_on_b(self) -> float:
        return mean_lower_bound(self.g, self.on_b, error_rate=self.error_rate)

    def most_on_b(self) -> float:
        return mean_upper_bound(self.g, self.on_b, error_rate=self.error_rate)

    def limits(self) -> Limits:
        return [(mean_lower_bound(self.f, self.on_a, error_rate=self.error_rate), self.most_on_b())]

    def lower(self) -> float:
        return self.claim._loss_from_means(*self.limits()[0], self.scores)

    def estimate(self) -> float:
        return self.claim._loss_from_means(*self.means, self.scores)

    def upper(self) -> float | None:
        """Of this event's loss on this pair. A score function's bound has no such reading."""
        if not self.is_of_event:
            return None
        most_on_a = mean_upper_bound(self.f, self.on_a, error_rate=self.error_rate)
        return self.claim._loss_from_means(most_on_a, self.least_on_b(), self.scores)

    def reach(self) -> float:
        """The bound that these runs would give if the two datasets never gave the same output."""
        event = np.array([1.0, 0.0])
        p = mean_lower_bound(event, event * self.on_a.sum(), error_rate=self.error_rate)
        q = mean_upper_bound(event, event[::-1] * self.on_b.sum(), error_rate=self.error_rate)
        if p <= q:
            return 0.0
        return float(self.claim._loss(np.log([p, 1 - p]), np.log([q, 1 - q])))
