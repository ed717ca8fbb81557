"""What a domain asks of a record type. Methods take and give stacks, along the first axis."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from auditor.spec.datasets import Dataset, Pair, length, map_columns, take

# How far past its other values an unbounded range is tried. Much larger values would round the
# noise away, and the audit is of the real-number mechanism.
FAR = 1e6
MOST_LISTED_VALUES = 12
_MOST_SPREAD_VALUES = 1_000_000


class RecordType(ABC):
    """A set of records. `_count` with `_all` makes it finite, so that a claim can be verified."""

    @property
    @abstractmethod
    def _numbers(self) -> int:
        """How many numbers one record holds."""

    @property
    def _count(self) -> float:
        """How many different records there are."""
        return math.inf

    def _all(self) -> Dataset:
        raise NotImplementedError("only a finite set of records can be listed")

    @abstractmethod
    def _landmarks(self, hints: Sequence[float]) -> Dataset:
        """Records worth trying, the two most extreme first. `hints` are the model's constants."""

    def _blank(self) -> Dataset:
        """A stack of one record, the nearest to zero. It tends to leave a release as it was."""
        marks = np.asarray(self._landmarks(()))
        if marks.dtype.kind == "U":
            return marks[:1]
        return marks[
            [np.nanargmin(np.abs(marks.astype(float)).reshape(len(marks), -1).sum(axis=1))]
        ]

    def _rivals(self, rng: np.random.Generator, count: int, *, are_pooled: bool) -> Pair:
        """Two stacks, whose records are row by row as easy to tell apart as can be.

        If they `are_pooled` into one release, each row should also mark it in a way of its own.
        """
        if not (are_pooled and 2 < self._count <= _MOST_SPREAD_VALUES):
            return Pair(*(take(self._landmarks(()), np.full(count, end)) for end in (1, 0)))
        kinds = int(self._count)
        rounds = np.tile(np.arange(kinds), (-(-count // (kinds // 2)), 1))
        drawn = rng.permuted(rounds, axis=1)[:, : kinds // 2 * 2].reshape(-1, 2)[:count]
        return Pair(take(self._all(), drawn.max(axis=1)), take(self._all(), drawn.min(axis=1)))

    def _places(self, records: Any) -> np.ndarray | None:
        """Each record's place among all of them, if they are categories."""
        if self._numbers > 1 or self._count > _MOST_SPREAD_VALUES:
            return None
        return np.searchsorted(np.ravel(np.asarray(self._all())), np.ravel(records))

    @abstractmethod
    def _random(self, rng: np.random.Generator, count: int) -> Dataset: ...

    def _nudged(self, rng: np.random.Generator, records: Any) -> Dataset:
        """Records near the given ones."""
        return self._random(rng, length(records))

    def _moved(self, records: Any, step: Any) -> Dataset:
        """The records nearest to these plus a step. Discrete ones stay."""
        return records

    @abstractmethod
    def _contains(self, records: Any) -> bool: ...

    def _cast(self, records: Any) -> Dataset | None:
        """Records from elsewhere in this type's own dtypes, or None if one is not of this type."""
        own = take(self._landmarks(()), slice(0))
        if isinstance(own, dict) != isinstance(records, dict):
            return None
        if isinstance(own, dict) and own.keys() != records.keys():
            return None
        widened = map_columns(
            lambda like, x: x if "U" in (like.dtype.kind, x.dtype.kind) else x.astype(float),
            own,
            records,
        )
        if not self._contains(widened):
            return None
        return map_columns(lambda like, x: x.astype(like.dtype), own, widened)


def first_two_and_distinct(values: Sequence[float]) -> list[float]:
    """For `_landmarks`, whose first two stay even if they are equal."""
    return [*values[:2], *(value for value in dict.fromkeys(values) if value not in values[:2])]


def is_stack(records: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(records, np.ndarray) and records.ndim > 0 and records.shape[1:] == shape


def random_step(rng: np.random.Generator, shape: tuple[int, ...], width: float) -> np.ndarray:
    """For `_nudged`: from a thousandth of `width` to a third of it."""
    return rng.normal(size=shape) * width * 10 ** rng.uniform(-3, -0.5)
