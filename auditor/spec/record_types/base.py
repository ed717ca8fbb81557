"""Define the interface of a record type. Its methods stack records along the first axis."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from auditor.spec.datasets import Dataset, Pair, length, map_columns, take

# An unbounded range is tried this far past its other values. Much larger values would round the
# noise away, and the audit is of the real-number mechanism.
FAR = 1e6
MOST_LISTED_VALUES = 12
_MOST_CATEGORIES = 1_000_000


class RecordType(ABC):
    """A record type is a set of records.

    A subclass needs `_numbers`, `_landmarks`, `_random` and `_contains`. With `_count` and `_all`
    it is finite, so that a claim can be verified.
    """

    @property
    @abstractmethod
    def _numbers(self) -> int:
        """Return how many numbers one record holds."""

    @property
    def _count(self) -> float:
        """Return how many different records there are."""
        return math.inf

    def _all(self) -> Dataset:
        raise NotImplementedError("only a finite set of records can be listed")

    @abstractmethod
    def _landmarks(self, hints: Sequence[float]) -> Dataset:
        """Return records to try, the two extremes first. `hints` are the model's constants."""

    def _blank(self) -> Dataset:
        """Return a stack of the one landmark nearest to zero, which affects most releases least."""
        marks = np.asarray(self._landmarks(()))
        if marks.dtype.kind == "U":
            return marks[:1]
        return marks[
            [np.nanargmin(np.abs(marks.astype(float)).reshape(len(marks), -1).sum(axis=1))]
        ]

    def _rivals(self, rng: np.random.Generator, count: int, *, are_pooled: bool) -> Pair:
        """Return two candidates for each of `count` canaries, as easy to tell apart as can be.

        If the records `are_pooled` into one release, each canary should also affect that release in
        a way of its own.
        """
        if not (are_pooled and 2 < self._count <= _MOST_CATEGORIES):
            return Pair(*(take(self._landmarks(()), np.full(count, end)) for end in (1, 0)))
        kinds = int(self._count)
        rounds = np.tile(np.arange(kinds), (-(-count // (kinds // 2)), 1))
        drawn = rng.permuted(rounds, axis=1)[:, : kinds // 2 * 2].reshape(-1, 2)[:count]
        return Pair(take(self._all(), drawn.max(axis=1)), take(self._all(), drawn.min(axis=1)))

    def _places(self, records: Any) -> np.ndarray | None:
        """Return each record's index among all records if they are categories, or else None."""
        if self._numbers > 1 or self._count > _MOST_CATEGORIES:
            return None
        return np.searchsorted(np.ravel(np.asarray(self._all())), np.ravel(records))

    @abstractmethod
    def _random(self, rng: np.random.Generator, count: int) -> Dataset:
        """Draw `count` random records."""

    def _nudged(self, rng: np.random.Generator, records: Any) -> Dataset:
        """Return random records near the given ones."""
        return self._random(rng, length(records))

    def _moved(self, records: Any, step: Any) -> Dataset:
        """Add a step, and project back onto the set. Discrete records do not move."""
        return records

    @abstractmethod
    def _contains(self, records: Any) -> bool:
        """Tell whether this is a stack of records that all belong to the set."""

    def _cast(self, records: Any) -> Dataset | None:
        """Convert records to this type's dtypes, or return None if one is not of this type."""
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
    """Drop repeated landmarks, but keep the two extremes even if they are equal."""
    return [*values[:2], *(value for value in dict.fromkeys(values) if value not in values[:2])]


def is_stack(records: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(records, np.ndarray) and records.ndim > 0 and records.shape[1:] == shape


def random_step(rng: np.random.Generator, shape: tuple[int, ...], width: float) -> np.ndarray:
    """Draw a Gaussian step whose scale lies between a thousandth of `width` and a third of it."""
    return rng.normal(size=shape) * width * 10 ** rng.uniform(-3, -0.5)
