"""Tells outputs that differ from outputs that were only rounded differently.

The audit is of the real-number mechanism, in which 0.1 + 0.2 and 0.3 are one output. An event
that told them apart would accuse a correct mechanism.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from auditor.core.releases import LARGE_INTEGER, is_finely_varied

# An edge must lie at least this far from a value, to be sure of being a different float.
LEAST_RELATIVE, LEAST_ABSOLUTE = 4 * float(np.finfo(float).eps), 1e-300
# Measured errors are multiplied by this, to cover the runs that were not measured.
_MARGIN = 2.0
# One or two values that are this many times larger than all others are taken for sentinels, such as
# the code for a missing answer.
_SENTINEL_GAP = 100
# An entry may be in small units if it is under this share of the numbers that may cancel in it.
_TINY = 0.01
_ALL_MERGED = (
    "an entry of the release takes values so near 0 that they were taken for rounding errors, and "
    "a leak in them was not checked. If they are meant, release it in larger units"
)


class Tolerance(NamedTuple):
    """A tolerance says how far rounding may have moved a value of any size."""

    relative: float
    absolute: float
    # This cap keeps whole numbers apart, wherever a float's rounding error is under 1.
    most: float = np.inf

    def at(self, values: Any) -> Any:
        sizes = np.abs(values)
        return capped(self.relative * sizes + self.absolute, sizes, self.most)


def capped(errors: Any, sizes: Any, most: float) -> Any:
    """Cap the errors at `most`, except for values so large that rounding can exceed 1."""
    return np.where(sizes < LARGE_INTEGER, np.minimum(errors, most), errors)


def cap_for(values: np.ndarray) -> float:
    """Return the cap on an entry's tolerance: 0.25 if its values are whole, or else infinity."""
    finite = values[np.isfinite(values)]
    return 0.25 if np.all(finite == finite.round()) else np.inf


def relative_tolerance(float_spacing: float) -> float:
    """Return a relative error that covers long sums: about 1e-11 in float64, 1e-5 in float32."""
    return float_spacing**0.7


class Rounding(ABC):
    """This models the rounding errors of a mechanism's release on some datasets."""

    @abstractmethod
    def errors(self, sizes: np.ndarray) -> np.ndarray:
        """Return the errors of entries with these absolute values. The first axis is the row."""

    @abstractmethod
    def of(self, values: np.ndarray, row: int | None = None) -> Tolerance:
        """Return the tolerance of a row with these values, or of any statistic if `row` is None."""


class MeasuredRounding(Rounding):
    """These errors are fitted to runs whose own rounding errors are known.

    `runs` holds pairs of matrices: some releases, and the error of each of their entries.
    """

    def __init__(self, runs: Sequence[tuple[np.ndarray, np.ndarray]], float_spacing: float) -> None:
        fits = [_fitted(*each, float_spacing) for each in runs]
        # The last column stands for the rows that no dataset has, which hold whole numbers.
        self._both = np.tile(
            [[LEAST_RELATIVE], [LEAST_ABSOLUTE]], max(fit.shape[1] for fit in fits) + 1
        )
        for fit in fits:
            own = self._both[:, : fit.shape[1]]
            np.maximum(own, fit, out=own)

    def errors(self, sizes: np.ndarray) -> np.ndarray:
        relative, absolute = self._both.take(range(len(sizes)), axis=1, mode="clip")
        return (relative * sizes.T + absolute).T

    def of(self, values: np.ndarray, row: int | None = None) -> Tolerance:
        both = self._both.max(axis=1) if row is None else self._both.take(row, 1, mode="clip")
        return Tolerance(float(both[0]), float(both[1]), cap_for(values))


def _fitted(values: np.ndarray, errors: np.ndarray, float_spacing: float) -> np.ndarray:
    """Fit to each row a relative and an absolute error, which together cover all these runs.

    The largest values set the relative one, so that they add nothing to the error of small ones.
    """
    sizes = np.where(np.isfinite(values), np.abs(values), 0.0)
    is_large = (sizes > 0) & (sizes >= sizes.max(axis=1, keepdims=True) / 2)
    with np.errstate(over="ignore"):
        shares = np.divide(errors, sizes, out=np.zeros(sizes.shape), where=is_large)
    relative = np.minimum(shares.max(axis=1), relative_tolerance(float_spacing)) * _MARGIN
    return np.array([relative, _MARGIN * (errors - relative[:, None] * sizes).max(axis=1)])


class GuessedRounding(Rounding):
    """These errors are guessed from the sizes of the values, where they cannot be measured.

    The guess allows that numbers as large as `cancelled`, or as an entry's usual values, have
    cancelled in the entry.
    """

    def __init__(
        self,
        float_spacing: float,
        cancelled: float,
        notes: dict[str, None] | None = None,
        *,
        knows_only_outputs: bool = False,
    ) -> None:
        self._spacing, self._cancelled = float_spacing, cancelled
        self._notes = {} if notes is None else notes
        self._knows_only_outputs = knows_only_outputs

    def errors(self, sizes: np.ndarray) -> np.ndarray:
        return relative_tolerance(self._spacing) * (sizes + self._cancelled) + LEAST_ABSOLUTE

    def of(self, values: np.ndarray, row: int | None = None) -> Tolerance:
        finite = values[np.isfinite(values)]
        few = finite[:: max(1, finite.size // 1000)]
        # A coarse type elsewhere in the output says nothing of an entry that has finer values.
        spacing = min(self._spacing, _spacing_of(few) if self._knows_only_outputs else 1.0)
        sizes = _without_sentinels(np.sort(np.abs(few)), spacing)
        typical = float(sizes[int(0.9 * sizes.size)]) if sizes.size else 0.0
        cancelled = self._cancelled
        if typical < _TINY * cancelled and is_finely_varied(few):  # The entry is in small units.
            cancelled = 0.0
        absolute = relative_tolerance(spacing) * (typical + cancelled) + LEAST_ABSOLUTE
        if (
            sizes.size
            and 3 * relative_tolerance(spacing) * typical < np.ptp(few / 2) * 2 < 3 * absolute
        ):
            self._notes[_ALL_MERGED] = None
        return Tolerance(relative_tolerance(spacing), absolute, cap_for(finite))


def _spacing_of(values: np.ndarray) -> float:
    """Return the relative spacing of the coarsest float type that holds all of these values."""
    with np.errstate(over="ignore", under="ignore"):
        kinds = (kind for kind in (np.float16, np.float32) if np.all(values.astype(kind) == values))
        return float(np.finfo(next(kinds, np.float64)).eps)


def _without_sentinels(sizes: np.ndarray, spacing: float) -> np.ndarray:
    """Drop the sentinels from sorted sizes, unless the others could be their rounding residue."""
    distinct = np.unique(sizes)
    for top, below in zip(distinct[:-3:-1], distinct[-2::-1], strict=False):
        others = sizes[sizes < top]
        may_be_residue = spacing * top / 64 <= below <= 16 * spacing * top
        if below < top / _SENTINEL_GAP and (not may_be_residue or is_finely_varied(others)):
            return others
    return sizes


class Clusters(NamedTuple):
    """Each cluster is a chain of values within rounding of the next. They are in rising order."""

    lowest: np.ndarray
    highest: np.ndarray
    counts: np.ndarray


def clusters(values: np.ndarray, tolerance: Tolerance) -> Clusters:
    """Group the finite values that rounding alone could have set apart."""
    ordered = np.sort(values[np.isfinite(values)])
    with np.errstate(over="ignore"):
        is_first = np.diff(ordered, prepend=-np.inf) > 3 * tolerance.at(ordered)
    starts = np.flatnonzero(is_first)
    ends = np.append(starts[1:], ordered.size)[: starts.size]
    return Clusters(ordered[starts], ordered[ends - 1], ends - starts)
