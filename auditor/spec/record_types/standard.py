"""Define the standard record types: reals, integers, listed values, vectors and named fields."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import ordered_bounds, positive_number, real_number, whole_number
from auditor.spec.datasets import Dataset, Pair, length, magnitude, take
from auditor.spec.record_types.base import (
    FAR,
    MOST_LISTED_VALUES,
    RecordType,
    first_two_and_distinct,
    is_stack,
    random_step,
)


@dataclass(frozen=True)
class Real(RecordType):
    """A record is a real number, or an array of them, between bounds that may be infinite.

    `shape` is the shape of one record. With `nan=True`, any of its numbers may also be NaN.
    """

    low: float
    high: float
    shape: tuple[int, ...] = ()
    nan: bool = False

    def __repr__(self) -> str:
        shape = f", shape={self.shape}" if self.shape else ""
        nan = ", nan=True" if self.nan else ""
        return f"Real({self.low!r}, {self.high!r}{shape}{nan})"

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

    def _finite_bounds(self, margin: float) -> tuple[float, float]:
        """Return the bounds, with an infinite one moved to `margin` past 0 and the other bound."""
        low = self.low if self.low > -math.inf else min(self.high, 0.0) - margin
        high = self.high if self.high < math.inf else max(self.low, 0.0) + margin
        return low, high

    def _landmarks(self, hints: Sequence[float]) -> np.ndarray:
        low, high = self._finite_bounds(max([FAR, *(10 * abs(hint) for hint in hints)]))
        near = [bound for margin in (1.0, 100.0, FAR) for bound in self._finite_bounds(margin)]
        inner = [0.0, low / 2 + high / 2, *hints, *near, 1.0, -1.0]
        levels = first_two_and_distinct([low, high, *(x for x in inner if low <= x <= high)])
        records = [np.full(self._numbers, level) for level in levels]
        if self._numbers > 1:
            index = np.arange(self._numbers)
            for chosen in (index % 2 == 0, index == 0, index == index[-1]):
                records += [np.where(chosen, high, low), np.where(chosen, low, high)]
        if self.nan:
            records.insert(2, np.full(self._numbers, np.nan))
            if self._numbers > 1:
                records.insert(3, np.append(np.nan, np.full(self._numbers - 1, high)))
        return np.reshape(records, (-1, *self.shape))

    def _rivals(self, rng: np.random.Generator, count: int, *, are_pooled: bool) -> Pair:
        """Choose opposite corners, on nearly orthogonal diagonals if the dimension allows."""
        if self._numbers == 1:
            return super()._rivals(rng, count, are_pooled=are_pooled)
        if count <= self._numbers:
            is_high = _orthogonal_signs(count, self._numbers)
        else:
            is_high = rng.random((count, self._numbers)) < 0.5
        low, high = self._finite_bounds(FAR)
        is_high = is_high.reshape(count, *self.shape)
        return Pair(np.where(is_high, high, low), np.where(is_high, low, high))

    def _random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        low, high = self._finite_bounds(10 ** rng.uniform(0, 3))
        share = rng.random((count, *self.shape))
        if self._numbers > 1 and rng.random() < 0.5:
            share = share.round()
        return np.clip(low * (1 - share) + high * share, low, high)

    def _nudged(self, rng: np.random.Generator, records: Any) -> np.ndarray:
        low, high = self._finite_bounds(max(1.0, magnitude(records)))
        return self._moved(records, random_step(rng, records.shape, high - low))

    def _moved(self, records: Any, step: Any) -> np.ndarray:
        return np.clip(records + step, *self._finite_bounds(max(FAR, magnitude(records))))

    def _contains(self, records: Any) -> bool:
        if not is_stack(records, self.shape):
            return False
        is_inside = np.isfinite(records) & (self.low <= records) & (records <= self.high)
        return bool(np.all(is_inside | (self.nan & np.isnan(records))))


@dataclass(frozen=True)
class Integer(RecordType):
    """A record is a whole number from `low` to `high`, both included."""

    low: int
    high: int

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            bound = whole_number(f"Integer's {name}", getattr(self, name))
            if abs(bound) > 2**53:
                raise AuditError(f"Integer's {name} is past ±2**53. Use Real for such values.")
            object.__setattr__(self, name, bound)
        ordered_bounds("Integer", self.low, self.high)

    @property
    def _numbers(self) -> int:
        return 1

    @property
    def _count(self) -> float:
        return self.high - self.low + 1

    def _all(self) -> np.ndarray:
        return np.arange(self.low, self.high + 1)

    def _landmarks(self, hints: Sequence[float]) -> np.ndarray:
        inner = [0, (self.low + self.high) // 2, *map(round, hints), self.low + 1, self.high - 1]
        if self._count <= MOST_LISTED_VALUES:
            inner += range(self.low, self.high)
        inside = [value for value in inner if self.low <= value <= self.high]
        return np.array(first_two_and_distinct([self.low, self.high, *inside]))

    def _random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.integers(self.low, self.high, count, endpoint=True)

    def _nudged(self, rng: np.random.Generator, records: Any) -> np.ndarray:
        step = random_step(rng, records.shape, self._count)
        whole_step = (np.sign(step) * np.ceil(np.abs(step))).astype(int)
        return np.clip(records + whole_step, self.low, self.high)

    def _contains(self, records: Any) -> bool:
        return is_stack(records, ()) and bool(
            np.all((records % 1 == 0) & (self.low <= records) & (records <= self.high))
        )


@dataclass(frozen=True, init=False, repr=False)
class OneOf(RecordType):
    """A record is one of the listed values, as in `OneOf(-1, 1)`.

    The values are numbers or vectors of one length. For a black box, they may be strings.
    """

    values: tuple[Any, ...]

    def __init__(self, *values: Any) -> None:
        object.__setattr__(self, "values", values)
        kinds = {(np.shape(value), isinstance(value, str)) for value in values}
        if len(kinds) != 1 or np.asarray(values).dtype.kind not in "biufU":
            raise AuditError(
                "OneOf needs one or more values of one kind (numbers, strings, or vectors of one "
                f"length), as in OneOf(-1, 1), but got {values!r}."
            )
        if len(values) == 1 and np.ndim(values[0]) > 0:
            raise AuditError("OneOf takes its values one by one. Write OneOf(*values).")

    def __repr__(self) -> str:
        return f"OneOf({', '.join(map(repr, self.values))})"

    @property
    def _numbers(self) -> int:
        return int(np.size(self.values[0]))

    @property
    def _count(self) -> float:
        return len(self._all())

    def _all(self) -> np.ndarray:
        return np.unique(np.asarray(self.values), axis=0)

    def _landmarks(self, hints: Sequence[float]) -> np.ndarray:
        values = self._all()
        return values[[0, -1, *range(1, min(len(values) - 1, MOST_LISTED_VALUES))]]

    def _random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.choice(self._all(), count)

    def _contains(self, records: Any) -> bool:
        values = self._all()
        return is_stack(records, values.shape[1:]) and len(values) == len(
            np.unique(np.concatenate([values, records]), axis=0)
        )


@dataclass(frozen=True)
class Ball(RecordType):
    """A record is a vector of `dim` numbers whose Euclidean norm is at most `radius`."""

    radius: float
    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "radius", positive_number("Ball's radius", self.radius))
        object.__setattr__(self, "dim", whole_number("Ball's dim", self.dim, 1))

    @property
    def _numbers(self) -> int:
        return self.dim

    def _project(self, records: np.ndarray) -> np.ndarray:
        norms = np.linalg.norm(records, axis=1, keepdims=True)
        shrunk = records * (self.radius * (1 - 1e-13) / np.maximum(norms, self.radius))
        return np.where(norms > self.radius, shrunk, records)

    def _landmarks(self, hints: Sequence[float]) -> np.ndarray:
        index = np.arange(self.dim)
        directions = [index == 0, np.full(self.dim, self.dim**-0.5), index == index[-1]]
        surface = [sign * self.radius * direction for direction in directions for sign in (-1, 1)]
        return self._project(np.array([*surface, np.zeros(self.dim)]) + 0.0)

    def _rivals(self, rng: np.random.Generator, count: int, *, are_pooled: bool) -> Pair:
        """Choose antipodal points of the sphere, on the axes if there are enough axes."""
        lines = np.eye(count, self.dim) if count <= self.dim else rng.normal(size=(count, self.dim))
        surface = self._project(2 * self.radius * lines / np.linalg.norm(lines, axis=1)[:, None])
        return Pair(surface, -surface)

    def _random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        directions = rng.normal(size=(count, self.dim))
        norms = self.radius * np.minimum(2 * rng.random((count, 1)), 1.0)
        return self._project(directions * norms / np.linalg.norm(directions, axis=1)[:, None])

    def _nudged(self, rng: np.random.Generator, records: Any) -> np.ndarray:
        return self._moved(records, random_step(rng, records.shape, 2 * self.radius))

    def _moved(self, records: Any, step: Any) -> np.ndarray:
        return self._project(records + step)

    def _contains(self, records: Any) -> bool:
        return is_stack(records, (self.dim,)) and bool(
            np.all(np.linalg.norm(records, axis=1) <= self.radius)
        )


class Columns(RecordType):
    """A record has named fields. Users write this type as a dict."""

    def __init__(self, fields: Mapping[str, RecordType]) -> None:
        self.fields = dict(fields)

    def __repr__(self) -> str:
        return repr(self.fields)

    @property
    def _numbers(self) -> int:
        return sum(field._numbers for field in self.fields.values())

    @property
    def _count(self) -> float:
        return math.prod(field._count for field in self.fields.values())

    def _combined(self, choices: Sequence[Dataset], rows: np.ndarray) -> Dataset:
        picked: Any = map(take, choices, rows.T)
        return dict(zip(self.fields, picked, strict=True))

    def _all(self) -> Dataset:
        choices = [field._all() for field in self.fields.values()]
        return self._combined(choices, np.array(list(np.ndindex(*map(length, choices)))))

    def _landmarks(self, hints: Sequence[float]) -> Dataset:
        choices = [field._landmarks(hints) for field in self.fields.values()]
        sizes, width = np.array([length(choice) for choice in choices]), len(choices)
        one_high = np.eye(width, dtype=int)
        corners = np.ndindex(*[2] * width) if width <= 4 else [*one_high, *(1 - one_high)]
        rows = [[0] * width, [1] * width, *corners, *(k % sizes for k in range(2, sizes.max()))]
        return self._combined(choices, np.array(list(dict.fromkeys(map(tuple, rows)))))

    def _blank(self) -> Dataset:
        blanks: Any = {name: field._blank() for name, field in self.fields.items()}
        return blanks

    def _rivals(self, rng: np.random.Generator, count: int, *, are_pooled: bool) -> Pair:
        """Choose each field's candidates, but vary only the labels if there are vectors too."""
        is_labelled = any(field._numbers == 1 < field._count for field in self.fields.values())
        a: Any = {}
        b: Any = {}
        for name, field in self.fields.items():
            a[name], other = field._rivals(rng, count, are_pooled=are_pooled)
            b[name] = a[name] if is_labelled and field._numbers > 1 else other
        return Pair(a, b)

    def _places(self, records: Any) -> np.ndarray | None:
        """Return the indices of the last field that has categories."""
        found = (field._places(records[name]) for name, field in reversed(self.fields.items()))
        return next((places for places in found if places is not None), None)

    def _random(self, rng: np.random.Generator, count: int) -> Dataset:
        drawn: Any = {name: field._random(rng, count) for name, field in self.fields.items()}
        return drawn

    def _nudged(self, rng: np.random.Generator, records: Any) -> Dataset:
        name = list(self.fields)[rng.integers(len(self.fields))]
        return records | {name: self.fields[name]._nudged(rng, records[name])}

    def _moved(self, records: Any, step: Any) -> Dataset:
        moved: Any = {
            name: field._moved(records[name], step[name]) for name, field in self.fields.items()
        }
        return moved

    def _contains(self, records: Any) -> bool:
        return (
            isinstance(records, dict)
            and records.keys() == self.fields.keys()
            and all(field._contains(records[name]) for name, field in self.fields.items())
        )


def record_type(record: Any) -> RecordType:
    """Return the record type that the user wrote, with a dict turned into `Columns`."""
    if isinstance(record, RecordType):
        return record
    if (
        isinstance(record, Mapping)
        and record
        and all(isinstance(k, str) and isinstance(v, RecordType) for k, v in record.items())
    ):
        return Columns(record)
    raise AuditError(
        "a record must be Real(low, high), Integer(low, high), Ball(radius, dim), OneOf(*values) "
        f"or a dict of these by column name, but is {record!r}."
    )


def _orthogonal_signs(rows: int, width: int) -> np.ndarray:
    """Return nearly orthogonal rows of signs, as booleans.

    They are shifts of the squares modulo a prime of the form 4k + 3, cut to `width` (Paley 1933).
    """
    candidates = itertools.count(width + (3 - width) % 4, 4)
    prime = next(p for p in candidates if all(p % k for k in range(3, math.isqrt(p) + 1, 2)))
    is_square = np.zeros(prime, bool)
    is_square[np.arange(prime) ** 2 % prime] = True
    return is_square[(np.arange(rows)[:, None] + np.arange(width)) % prime]
