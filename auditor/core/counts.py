"""Bounds a loss from how often a frozen event occurs on each dataset.

Lower bounds on ε at many values of δ, for the witness's pair.
"""

import copy
import math
from collections.abc import Sequence

import numpy as np

from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Event
from auditor.spec.claims import ApproxDP, Claim, EventClaim
from auditor.stats.betting import margin_in_nats, mean_lower_bound, mean_upper_bound

DELTAS = (0.0, 1e-12, 1e-10, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3)

# Corners (P_a(S), P_b(S)) for one event: its true loss is at least that of one of them.
Limits = list[tuple[float, float]]

_MOST_RUNS = 400_000
_HIT = np.array([1.0, 0.0])


def curve_of(events: Sequence[Limits]) -> tuple[float, ...]:
    """By DELTAS. It fails only if the limits do, so all of its points hold together."""
    with np.errstate(all="ignore"):
        corners = [np.log(limits).T for limits in events]
        return tuple(
            max(
                (float(np.fmax(claim._event_loss(*logs), 0.0).min()) for logs in corners),
                default=0.0,
            )
            for claim in (ApproxDP(0, delta) for delta in DELTAS)
        )


class NestedEvents:
    """Counts nested events on the first runs, since each δ has a best event of its own.

    Guarantee: all limits hold together, over all looks, except with the probability of `errors`.
    Assumes: the events were frozen before these runs. Event k is the cells that score k or more.
    """

    # Its many one-sided bounds share the error rate of this many.
    BOUNDS = 1

    def __init__(self, rungs: Event, errors: ErrorBudget) -> None:
        self._rungs = rungs.simplified()
        self._heights = np.unique(self._rungs.scores)
        self._error_rate = errors.spend(max(1, 2 * self._heights.size))
        self._tallies = np.zeros((2, self._rungs.all_scores.size))
        self._room = [_MOST_RUNS, _MOST_RUNS]

    def cells(self, on_a: np.ndarray, on_b: np.ndarray) -> list[np.ndarray]:
        """Of all runs that `add` may still have room for. The room only shrinks meanwhile."""
        return [
            self._rungs.cell_of(releases[:, :room]) if room else np.zeros(0, int)
            for releases, room in zip((on_a, on_b), self._room, strict=True)
        ]

    def add(self, cells: Sequence[np.ndarray]) -> None:
        kept = [side[:room] for side, room in zip(cells, self._room, strict=True)]
        for tally, side in zip(self._tallies, kept, strict=True):
            tally += np.bincount(side, minlength=tally.size)
        self._room = [room - side.size for room, side in zip(self._room, kept, strict=True)]

    def limits(self) -> list[Limits]:
        found = []
        for height in self._heights:
            inside = self._rungs.all_scores >= height
            on_a, on_b = self._tallies @ np.array([inside, ~inside]).T
            p = mean_lower_bound(_HIT, on_a, error_rate=self._error_rate)
            found.append([(p, mean_upper_bound(_HIT, on_b, error_rate=self._error_rate))])
        return found


_CORNERS = 16


class Counts:
    """Tallies of an event's cells.

    Guarantee: its bounds hold together at all looks, except with the probability of `errors`.
    Assumes: the pair are neighbours, and the event was frozen before these runs were drawn.
    Source: post-processing cannot raise a divergence, so a partition bounds it from below.
    """

    # The one-sided bounds that it may compute: both ends, on both datasets.
    BOUNDS = 4

    def __init__(
        self, claim: Claim, event: Event, errors: ErrorBudget, *, is_joint: bool = False
    ) -> None:
        """If it `is_joint`, the runs on a must be independent of those on b."""
        self._is_joint = is_joint
        self.claim, self.scores, self.error_rate = (
            claim,
            event.all_scores,
            errors.spend(self.BOUNDS),
        )
        self.f, self.g = claim._payoffs(self.scores)
        self.on_a, self.on_b = np.zeros((2, self.scores.size))

    def emptied(self) -> "Counts":
        """Give the same confidence sequence before its first run, to look at its earlier runs."""
        empty = copy.copy(self)
        empty.on_a, empty.on_b = np.zeros((2, self.scores.size))
        return empty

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
        if self._is_joint:
            return self._joint_limits()
        return [(mean_lower_bound(self.f, self.on_a, error_rate=self.error_rate), self.most_on_b())]

    def _joint_limits(self) -> Limits:
        """Both means are seldom far off at once, which saves about a quarter of the runs.

        Guarantee: except with probability 2·`error_rate` over all looks, the true means are at
        least as far apart as one of the corners.
        Source: the two bettors' wealths V and W are independent martingales at the true means, so
        (1 + V)(1 + W)/4 is one, and by Ville's inequality log⁺V + log⁺W < log(2 / `error_rate`).
        A corner covers the values of log⁺V between two steps.
        """
        rates = np.exp(-np.linspace(0, math.log(2 / self.error_rate), _CORNERS + 1)[1:])
        return [
            (
                mean_lower_bound(self.f, self.on_a, error_rate=rate_on_a),
                mean_upper_bound(self.g, self.on_b, error_rate=rate_on_b),
            )
            for rate_on_a, rate_on_b in zip(rates, rates[::-1], strict=True)
        ]

    def lower(self) -> float:
        return min(self.claim._loss_from_means(*corner, self.scores) for corner in self.limits())

    def rough_lower(self, growth: float = 1.0) -> float:
        """About `lower`, once the runs have grown so. No guarantee rests on it."""
        errors, ends = math.sqrt(margin_in_nats(self.error_rate) / growth), []
        for sign, payoffs, tally in ((-1, self.f, self.on_a), (1, self.g, self.on_b)):
            runs = max(tally.sum(), 1)
            mean = payoffs @ tally / runs
            width = errors * math.sqrt((payoffs - mean) ** 2 @ tally) / runs
            ends.append(
                max(0.0, mean + sign * width + (sign > 0) * errors**2 * payoffs.max() / runs)
            )
        # Where nothing can be shown yet, the highest estimate leads.
        return self.claim._loss_from_means(ends[0], ends[1], self.scores) + 1e-9 * min(
            self.estimate(), 100
        )

    def estimate(self) -> float:
        return self.claim._loss_from_means(*self.means, self.scores)

    def upper(self) -> float | None:
        """Of this event's loss on this pair. A score function's bound has no such reading."""
        if not self.is_of_event:
            return None
        most_on_a = mean_upper_bound(self.f, self.on_a, error_rate=self.error_rate)
        return self.claim._loss_from_means(most_on_a, self.least_on_b(), self.scores)

    def detectable_loss(self) -> float:
        """The bound that these runs would give if the two datasets never gave the same output."""
        event = np.array([1.0, 0.0])
        rate = self.error_rate / (1 + self._is_joint)
        p = mean_lower_bound(event, event * self.on_a.sum(), error_rate=rate)
        q = mean_upper_bound(event, event[::-1] * self.on_b.sum(), error_rate=rate)
        if p <= q:
            return 0.0
        return float(self.claim._loss(np.log([p, 1 - p]), np.log([q, 1 - q])))
