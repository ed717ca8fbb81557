"""Tells outputs that differ from outputs that were only rounded differently.

The audit is of the real-number mechanism, in which 0.1 + 0.2 and 0.3 are one output. An event
that told them apart would accuse a correct mechanism.
"""

from typing import Any, NamedTuple

import numpy as np

from auditor.spec.datasets import Dataset, magnitude


class Tolerance(NamedTuple):
    relative: float
    absolute: float
    # Whole numbers are never merged, however large.
    most: float = np.inf

    def at(self, values: Any) -> Any:
        return np.minimum(self.relative * np.abs(values) + self.absolute, self.most)


class Rounding(NamedTuple):
    relative: float
    # The size of the numbers that may have cancelled on the way to an output.
    cancelled: float

    @classmethod
    def generous(cls, float_spacing: float, *datasets: Dataset) -> "Rounding":
        """Covers errors that have built up: about 1e-11 in float64, and 1e-5 in float32."""
        return cls(float_spacing**0.7, min(max(map(magnitude, datasets)), 1000.0) / 10)

    @classmethod
    def strict(cls, float_spacing: float) -> "Rounding":
        """Covers the last few bits only."""
        return cls(8 * float_spacing, 0.0)

    def of(self, values: np.ndarray) -> Tolerance:
        """The tolerance for an entry of the release that takes these values."""
        finite = values[np.isfinite(values)]
        sizes = np.sort(np.abs(finite[:: max(1, finite.size // 1000)]))
        typical = float(sizes[int(0.9 * sizes.size)]) if sizes.size else 0.0
        absolute = self.relative * (typical + self.cancelled) + 1e-300
        return Tolerance(
            self.relative, absolute, 0.25 if np.all(finite == finite.round()) else np.inf
        )


class Clusters(NamedTuple):
    """Runs of finite values that lie within rounding of each other, in rising order."""

    lowest: np.ndarray
    highest: np.ndarray
    counts: np.ndarray


def clusters(values: np.ndarray, tolerance: Tolerance) -> Clusters:
    ordered = np.sort(values[np.isfinite(values)])
    with np.errstate(over="ignore"):
        is_first = np.diff(ordered, prepend=-np.inf) > 3 * tolerance.at(ordered)
    starts = np.flatnonzero(is_first)
    ends = np.append(starts[1:], ordered.size)[: starts.size]
    return Clusters(ordered[starts], ordered[ends - 1], ends - starts)
