"""Bounds a privacy loss from below, by how often frozen events occur on two datasets.

Each event's probabilities on a and on b get confidence sequences, and the claim turns their limits
into a loss. `Counts` does that for a witness, and `NestedEvents` for the curve of ε against δ.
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

# These are the corners (P_a(S), P_b(S)) of a confidence region for one event S. The event's true
# loss is at least the loss at one of them.
Limits = list[tuple[float, float]]

_CORNERS = 16
_MOST_NESTED_RUNS = 400_000
_INDICATOR = np.array([1.0, 0.0])


class Counts:
    """These confidence sequences bound a witness's loss by the count of runs in each cell.

    The claim gives each cell two payoffs, f and g, and bounds the loss by the mean of f on a and
    the mean of g on b. For an event, both payoffs are its indicator.

    Guarantee: its bounds hold together at all sample sizes, except with the probability of
    `errors`.
    Assumes: the datasets are neighbours, and the event was frozen before these runs were drawn.
    With `is_joint`, the runs on a must also be independent of those on b.
    Source: post-processing cannot raise a divergence, so a partition bounds it from below.
    """

    # It may compute a lower and an upper limit on each of the two datasets.
    BOUNDS = 4

    def __init__(
        self, claim: Claim, event: Event, errors: ErrorBudget, *, is_joint: bool = False
    ) -> None:
        self._is_joint = is_joint
        self.claim, self.scores = claim, event.all_scores
        self.error_rate = errors.spend(self.BOUNDS)
        self.f, self.g = claim._payoffs(self.scores)
        self.on_a, self.on_b = np.zeros((2, self.scores.size))

    def emptied(self) -> "Counts":
        """Return a copy with no runs, to recompute the same sequence at earlier sample sizes."""
        empty = copy.copy(self)
        empty.on_a, empty.on_b = np.zeros((2, self.scores.size))
        return empty

    @property
    def is_of_event(self) -> bool:
        return isinstance(self.claim, EventClaim)

    def tally(self, cells: np.ndarray) -> np.ndarray:
        """Count the runs in each cell, without changing any state."""
        if self.scores.size > 2:
            return np.bincount(cells, minlength=self.scores.size)
        ones = int(cells.sum())  # This is quicker than bincount, which also holds the GIL.
        return np.array([cells.size - ones, ones][: self.scores.size])

    def add(self, tally_on_a: np.ndarray, tally_on_b: np.ndarray) -> None:
        self.on_a += tally_on_a
        self.on_b += tally_on_b

    @property
    def means(self) -> tuple[float, float]:
        """These are the sample means of f on a and of g on b."""
        mean_on_a = self.f @ self.on_a / max(self.on_a.sum(), 1)
        return float(mean_on_a), float(self.g @ self.on_b / self.on_b.sum())

    def lower_on_b(self) -> float:
        return mean_lower_bound(self.g, self.on_b, error_rate=self.error_rate)

    def upper_on_b(self) -> float:
        return mean_upper_bound(self.g, self.on_b, error_rate=self.error_rate)

    def limits(self) -> Limits:
        """Return the corners of a confidence region for the mean of f on a and of g on b."""
        if self._is_joint:
            return self._joint_limits()
        return [
            (mean_lower_bound(self.f, self.on_a, error_rate=self.error_rate), self.upper_on_b())
        ]

    def _joint_limits(self) -> Limits:
        """Return the corners of a joint region, which saves about a quarter of the runs.

        The saving comes from the fact that both sample means are seldom far off at once.

        Guarantee: except with probability 2·`error_rate` over all sample sizes, the true means are
        at least as far apart as one of the corners.
        Source: the two bettors' wealths V and W are independent martingales at the true means, so
        (1 + V)(1 + W)/4 is one, and by Ville's inequality log⁺V + log⁺W < log(2 / `error_rate`). A
        corner covers the values of log⁺V between two steps.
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
        """Return the lower confidence bound on the loss."""
        return min(self.claim._loss_from_means(*corner, self.scores) for corner in self.limits())

    def rough_lower(self, growth: float = 1.0) -> float:
        """Forecast `lower` after `growth` times as many runs. No guarantee rests on this."""
        z = math.sqrt(margin_in_nats(self.error_rate) / growth)

        def rough_limit(payoffs: np.ndarray, tally: np.ndarray, *, is_upper: bool) -> float:
            runs = max(tally.sum(), 1)
            mean = payoffs @ tally / runs
            width = z * math.sqrt((payoffs - mean) ** 2 @ tally) / runs
            return max(
                0.0, mean + width + z**2 * payoffs.max() / runs if is_upper else mean - width
            )

        low = rough_limit(self.f, self.on_a, is_upper=False)
        high = rough_limit(self.g, self.on_b, is_upper=True)
        # The estimate breaks ties among witnesses whose bounds are all still 0.
        return self.claim._loss_from_means(low, high, self.scores) + 1e-9 * min(
            self.estimate(), 100
        )

    def estimate(self) -> float:
        return self.claim._loss_from_means(*self.means, self.scores)

    def upper(self) -> float | None:
        """Return an upper bound on this event's loss on this pair, or None for a score function."""
        if not self.is_of_event:
            return None
        most_on_a = mean_upper_bound(self.f, self.on_a, error_rate=self.error_rate)
        return self.claim._loss_from_means(most_on_a, self.lower_on_b(), self.scores)

    def detectable_loss(self) -> float:
        """Return the bound that this many runs would give if a and b shared no output."""
        rate = self.error_rate / 2 if self._is_joint else self.error_rate
        p = mean_lower_bound(_INDICATOR, np.array([self.on_a.sum(), 0]), error_rate=rate)
        q = mean_upper_bound(_INDICATOR, np.array([0, self.on_b.sum()]), error_rate=rate)
        if p <= q:
            return 0.0
        return float(self.claim._loss(np.log([p, 1 - p]), np.log([q, 1 - q])))


class NestedEvents:
    """These confidence sequences cover nested events, since each δ has its own best event.

    Guarantee: by a union bound, all limits hold together at all sample sizes, except with the
    probability of `errors`.
    Assumes: the events were frozen before these runs. Event k is the cells that score k or more.
    """

    # All of its one-sided bounds together get the error rate of this many of a witness's.
    BOUNDS = 1

    def __init__(self, events: Event, errors: ErrorBudget) -> None:
        self._events = events.simplified()
        self._levels = np.unique(self._events.scores)
        self._error_rate = errors.spend(max(1, 2 * self._levels.size))
        self._tallies = np.zeros((2, self._events.all_scores.size))
        self._room = [_MOST_NESTED_RUNS] * 2

    def cells(self, on_a: np.ndarray, on_b: np.ndarray) -> list[np.ndarray]:
        """Return each run's cell on a and on b, for as many runs as `add` may still count."""
        return [
            self._events.cell_of(releases[:, :room]) if room else np.zeros(0, int)
            for releases, room in zip((on_a, on_b), self._room, strict=True)
        ]

    def add(self, cells: Sequence[np.ndarray]) -> None:
        """Count the runs in these cells, until `_MOST_NESTED_RUNS` are counted on each dataset."""
        kept = [side[:room] for side, room in zip(cells, self._room, strict=True)]
        for tally, side in zip(self._tallies, kept, strict=True):
            tally += np.bincount(side, minlength=tally.size)
        self._room = [room - side.size for room, side in zip(self._room, kept, strict=True)]

    def limits(self) -> list[Limits]:
        """Return each event's lower limit on a and upper limit on b, the largest event first."""
        found = []
        for level in self._levels:
            inside = self._events.all_scores >= level
            on_a, on_b = self._tallies @ np.array([inside, ~inside]).T
            p = mean_lower_bound(_INDICATOR, on_a, error_rate=self._error_rate)
            found.append([(p, mean_upper_bound(_INDICATOR, on_b, error_rate=self._error_rate))])
        return found


def curve_of(events: Sequence[Limits]) -> tuple[float, ...]:
    """Return a lower bound on ε at each of `DELTAS`: the best that any of the events gives.

    Guarantee: a point exceeds the true ε only if some limit fails, so all points hold together.
    """
    with np.errstate(all="ignore"):
        corners = [np.log(limits).T for limits in events]
        return tuple(
            max(
                (float(np.fmax(claim._event_loss(*logs), 0.0).min()) for logs in corners),
                default=0.0,
            )
            for claim in (ApproxDP(0, delta) for delta in DELTAS)
        )
