"""Lower bounds on ε at many values of δ, for the witness's pair."""

from collections.abc import Sequence

import numpy as np

from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Event
from auditor.spec.claims import ApproxDP
from auditor.stats.betting import mean_lower_bound, mean_upper_bound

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
