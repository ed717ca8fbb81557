"""Describes how an array depends on noise, for as long as that dependence is linear.

Worker processes import this module, so it must not import JAX.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

Shape = tuple[int, ...]

# A column names one number of one draw. The draw's own number is in the bits above these.
ENTRY_BITS = 32
# This column pads a sum, and always has weight 0.
NO_COLUMN = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Shadow:
    """An array's shadow writes the noise in each entry as a weighted sum of standard draws.

    The first axis of `columns` and `weights` runs over the terms of that sum. The others are the
    array's own.
    """

    columns: np.ndarray
    weights: np.ndarray
    # This is the number of the latest draw in it.
    source: int
    laws: frozenset[str]
    # The noise has been added to something that is not noise.
    has_met: bool = False

    @classmethod
    def of_draw(cls, number: int, law: str, scale: Any, shape: Shape) -> "Shadow":
        first = number << ENTRY_BITS
        columns = np.arange(first, first + int(np.prod(shape))).reshape(1, *shape)
        weights = np.broadcast_to(np.asarray(scale, float), columns.shape)
        return cls(columns, weights, number, frozenset([law]))

    @property
    def shape(self) -> Shape:
        return self.columns.shape[1:]

    @property
    def terms(self) -> int:
        return len(self.columns)

    def _mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> "Shadow":
        return replace(self, columns=change(self.columns), weights=change(self.weights))

    def reshaped(self, shape: Shape) -> "Shadow":
        return self._mapped(lambda part: part.reshape(self.terms, *shape))

    def at(self, index: int) -> "Shadow":
        return self._mapped(lambda part: part[:, index])

    def broadcast(self, shape: Shape) -> "Shadow":
        padded = self.reshaped((1,) * (len(shape) - len(self.shape)) + self.shape)
        return padded._mapped(lambda part: np.broadcast_to(part, (self.terms, *shape)))

    def scaled(self, factor: Any) -> "Shadow":
        wide = self.broadcast(np.broadcast_shapes(self.shape, np.shape(factor)))
        weights = compact(wide.weights) * np.asarray(factor, float)
        return replace(wide, weights=np.broadcast_to(weights, wide.columns.shape))

    def summed(self, axes: Sequence[int]) -> "Shadow":
        """Add up along these axes, which the result does not have."""
        moved = [axis % len(self.shape) + 1 for axis in axes]
        kept = [size for axis, size in enumerate(self.shape, 1) if axis not in moved]
        terms = self.terms * int(np.prod([self.columns.shape[axis] for axis in moved]))

        def as_terms(part: np.ndarray) -> np.ndarray:
            return np.moveaxis(part, moved, range(len(moved))).reshape(terms, *kept)

        return self._mapped(as_terms)._merged()

    def _merged(self) -> "Shadow":
        """Collect each entry's terms by column, in rising order, and drop those of weight 0."""
        if self.terms == 1 or not self.columns.size:
            return self
        columns = np.where(self.weights == 0, NO_COLUMN, self.columns).reshape(self.terms, -1)
        order = np.argsort(columns, axis=0, kind="stable")
        columns = np.take_along_axis(columns, order, 0)
        weights = np.take_along_axis(self.weights.reshape(columns.shape), order, 0)
        slots = np.cumsum(np.diff(columns, axis=0, prepend=-1) != 0, axis=0) - 1
        places = (slots * columns.shape[1] + np.arange(columns.shape[1])).ravel()
        merged = np.full(columns.shape, NO_COLUMN)
        merged.flat[places] = columns
        totals = np.bincount(places, weights.ravel(), columns.size).reshape(columns.shape)
        terms = max(1, int((merged != NO_COLUMN).any(axis=1).sum()))
        flat = replace(self, columns=merged[:terms], weights=totals[:terms])
        return flat.reshaped(self.shape)


def compact(array: np.ndarray) -> np.ndarray:
    """Undo any broadcasting, and keep the number of axes."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def _joint(parts: Sequence[Shadow], columns: np.ndarray, weights: np.ndarray) -> Shadow:
    laws = frozenset[str]().union(*(part.laws for part in parts))
    source, has_met = max(part.source for part in parts), any(part.has_met for part in parts)
    return Shadow(columns, weights, source, laws, has_met)


def total(parts: Sequence[Shadow], shape: Shape) -> Shadow:
    """Give the shadow of a sum of arrays, which broadcast to `shape`."""
    wide = [part.broadcast(shape) for part in parts]
    if len(wide) == 1:
        return wide[0]
    columns = np.concatenate([part.columns for part in wide])
    return _joint(parts, columns, np.concatenate([part.weights for part in wide]))._merged()


def gathered(parts: Sequence[Shadow], numbers: np.ndarray) -> Shadow:
    """Give the shadow of an array whose entries are copied from others.

    The entries of `parts` are numbered from 1, one array after another. 0 stands for no noise.
    """
    terms = max(part.terms for part in parts)
    columns = np.full((terms, 1 + sum(part.columns[0].size for part in parts)), NO_COLUMN)
    weights, start = np.zeros(columns.shape), 1
    for part in parts:
        size = part.columns[0].size
        span, start = np.s_[: part.terms, start : start + size], start + size
        columns[span] = part.columns.reshape(part.terms, size)
        weights[span] = part.weights.reshape(part.terms, size)
    return _joint(parts, columns[:, numbers], weights[:, numbers])
