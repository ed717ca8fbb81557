"""Finds the uniform draws that decide whether each training step samples the canary.

Any indicator that comes from one uniform is found in the same way: a Bernoulli mask, a uniform that
is compared with a rate, or the index of a record.
"""

from typing import NamedTuple

import numpy as np

_LEAST_HITS, _MOST_HITS = 5, 200


class Indicators(NamedTuple):
    """Step `steps[i]` moves when the uniform in `rows[i]` lies from `lows[i]` to `highs[i]`."""

    steps: np.ndarray
    rows: np.ndarray
    lows: np.ndarray
    highs: np.ndarray

    def rates(self, otherwise: np.ndarray) -> np.ndarray:
        """Give each step's sampling rate, which is taken from `otherwise` if it has no coin."""
        rates = otherwise.copy()
        rates[self.steps] = self.highs - self.lows
        return rates

    def set(self, uniforms: np.ndarray, coins: np.ndarray) -> None:
        """Make each row uniform inside its interval where its coin shows 1, and else outside it."""
        lows = self.lows[:, None]
        widths = (self.highs - self.lows)[:, None]
        old = uniforms[self.rows]
        outside = old * (1 - widths)
        outside = np.where(outside >= lows, outside + widths, outside)
        new = np.where(coins[self.steps], lows + old * widths, outside)
        uniforms[self.rows] = new.clip(max=np.nextafter(1.0, 0.0))


def find_indicators(moved: np.ndarray, uniforms: np.ndarray) -> Indicators:
    """Find the uniform and the interval behind each step's moves, using no uniform twice.

    Both arguments have a column for each run. `moved` has a row for each step.
    """
    by_run = np.ascontiguousarray(uniforms.T)
    found: dict[int, tuple[float, ...]] = {}
    for step, has_moved in enumerate(moved):
        hits = np.flatnonzero(has_moved)
        if hits.size < _LEAST_HITS or has_moved.mean() > 0.9:
            continue
        row = int(np.ptp(by_run[hits[:_MOST_HITS]], axis=0).argmin())
        low, high = uniforms[row, hits].min(), uniforms[row, hits].max()
        if high - low < min(0.95, 1.5 * has_moved.mean() + 3 / has_moved.size):
            found.setdefault(row, (step, row, low, high, hits.size))
    steps, rows, lows, highs, counts = np.reshape([*found.values()], (-1, 5)).T
    widths = highs - lows
    if widths.size > 1 and highs.max() - lows.min() < 1.02 * np.max(widths * (1 + 3 / counts)):
        # One interval serves all steps, and together they show its ends far better.
        lows, highs = np.full_like(lows, lows.min()), np.full_like(highs, highs.max())
    else:
        lows, highs = (lows - widths / counts).clip(0), (highs + widths / counts).clip(max=1)
    return Indicators(steps.astype(int), rows.astype(int), lows, highs)
