"""Records that are real numbers, or arrays of them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import ordered_bounds, real_number, whole_number
from auditor.spec.datasets import Pair, magnitude
from auditor.spec.record_types.base import (
    FAR,
    RecordType,
    first_two_and_distinct,
    is_stack,
    random_step,
)


@dataclass(frozen=True)
class Real(RecordType):
    """A real number, or an array of them, between bounds that may be infinite.

    With `nan`, any of the numbers may also be NaN.
    """

    low: float
    high: float
    shape: tuple[int, ...] = ()
    nan: bool = False

    def __repr__(self) -> str:
        shape = f", shape={self.shape}" * bool(self.shape)
        return f"Real({self.low!r}, {self.high!r}{shape}{', nan=True' * self.nan})"

    def __post_init__(self) -> None:
        if not isinstance(self.nan, bool):
            raise AuditError(f"Real's nan must be True or False, but is {self.nan!r}.")
        low, high = real_number("Real's low", self.low), real_number("Real's high", self.high)
        ordered_bounds("Real", low, high)
        sizes = self.shape if isinstance(self.shape, Sequence) else (self.shape,)
        shape = tuple(whole_number("each size in Real's shape", size, 1) for size in sizes)
        for name, value in (("low", low), ("high", high), ("shape", shape)):
            object.__setattr__(self, name, value)

    @property
    def _numbers(self) -> int:
        return math.prod(self.shape)

    def _window(self, reach: float) -> tuple[float, float]:
        """The bounds, with an infinite one drawn in to `reach` past zero and the other bound."""
        low = self.low if self.low > -math.inf else min(self.high, 0.0) - reach
        high = self.high if self.high < math.inf else max(self.low, 0.0) + reach
        return low, high

    def _landmarks(self, hints: Sequence[float]) -> np.ndarray:
        low, high = self._window(max([FAR, *(10 * abs(hint) for hint in hints)]))
        near = [*self._window(1.0), *self._window(100.0), *self._window(FAR)]
        inner = [0.0, low / 2 + high / 2, *hints, *near, 1.0, -1.0]
        levels = first_two_and_distinct([low, high, *(x for x in inner if low <= x <= high)])
        records = [np.full(self._numbers, level) for level in levels]
        if self._numbers > 1:
            index = np.arange(self._numbers)
            for chosen in (index % 2 == 0, index == 0, index == index[-1]):
                records += [np.where(chosen, high, low), np.where(chosen, low, high)]
        if self.nan:
            lone = np.append(np.nan, np.full(self._numbers - 1, high))
            records[2:2] = [np.full(self._numbers, np.nan), lone][: 1 + (self._numbers > 1)]
        return np.reshape(records, (-1, *self.shape))

    def _rivals(self, rng: np.random.Generator, count: int, *, are_pooled: bool) -> Pair:
        """Opposite corners. Their diagonals are about orthogonal, if there is room for that."""
        if self._numbers == 1:
            return super()._rivals(rng, count, are_pooled=are_pooled)
        if count <= self._numbers:
            is_high = _orthogonal_signs(count, self._numbers)
        else:
            is_high = rng.random((count, self._numbers)) < 0.5
        low, high = self._window(FAR)
        is_high = is_high.reshape(count, *self.shape)
        return Pair(np.where(is_high, high, low), np.where(is_high, low, high))

    def _random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        low, high = self._window(10 ** rng.uniform(0, 3))
        share = rng.random((count, *self.shape))
        if self._numbers > 1 and rng.random() < 0.5:
            share = share.round()
        return np.clip(low * (1 - share) + high * share, low, high)

    def _nudged(self, rng: np.random.Generator, records: Any) -> np.ndarray:
        low, high = self._window(max(1.0, magnitude(records)))
        return self._moved(records, random_step(rng, records.shape, high - low))

    def _moved(self, records: Any, step: Any) -> np.ndarray:
        return np.clip(records + step, *self._window(max(FAR, magnitude(records))))

    def _contains(self, records: Any) -> bool:
        if not is_stack(records, self.shape):
            return False
        is_inside = np.isfinite(records) & (self.low <= records) & (records <= self.high)
        return bool(np.all(is_inside | (self.nan & np.isnan(records))))


def _orthogonal_signs(rows: int, width: int) -> np.ndarray:
    """Shifts of the squares modulo a prime of the form 4k + 3, cut to `width` (Paley 1933)."""
    candidates = itertools.count(width + (3 - width) % 4, 4)
    prime = next(p for p in candidates if all(p % k for k in range(3, math.isqrt(p) + 1, 2)))
    is_square = np.zeros(prime, bool)
    is_square[np.arange(prime) ** 2 % prime] = True
    return is_square[(np.arange(rows)[:, None] + np.arange(width)) % prime]
