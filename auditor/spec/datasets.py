"""Build, compare and print datasets, and ordered pairs of them.

A dataset is an array or a dict of columns. A stack holds several datasets of one shape along a new
first axis, so the same functions apply to it.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from auditor.errors import AuditError

Dataset = np.ndarray | dict[str, np.ndarray]

MAX_DATASET_NUMBERS = 10_000_000
# One step of a search may hold this many numbers at once, which is 32 MiB of floats.
NUMBERS_IN_MEMORY = 2**22
# A public sample is stored as extra columns, whose names start with this and so sort last.
_PUBLIC = "\U0010ffff"
# A plain array takes this column name when it is joined with a public sample.
_BARE = "\0"


class Pair(NamedTuple):
    """A pair is ordered: the loss is that of `a` against `b`, so a witness is likelier on `a`."""

    a: Dataset
    b: Dataset

    def reversed(self) -> "Pair":
        return Pair(self.b, self.a)

    def take(self, rows: Any) -> "Pair":
        return Pair(take(self.a, rows), take(self.b, rows))

    @property
    def private(self) -> "Pair":
        """Return the pair without any public sample."""
        return Pair(split_public(self.a)[0], split_public(self.b)[0])

    @property
    def key(self) -> Hashable:
        """Return a key that is equal for pairs of the same datasets in the same order."""
        return fingerprint(self.a), fingerprint(self.b)

    @property
    def unordered_key(self) -> Hashable:
        return frozenset(map(fingerprint, self))


class SplitDataset(NamedTuple):
    """One side of a pair is split into the records that both sides share, and its own."""

    shared: Dataset
    own: Dataset


def columns(dataset: Dataset) -> list[np.ndarray]:
    return [dataset[name] for name in sorted(dataset)] if isinstance(dataset, dict) else [dataset]


def from_columns(example: Dataset, arrays: Sequence[np.ndarray]) -> Dataset:
    """Undo `columns`, for arrays that stand in the place of the example's."""
    is_named = isinstance(example, dict)
    return dict(zip(sorted(example), arrays, strict=True)) if is_named else arrays[0]


def map_columns(function: Callable[..., Any], *datasets: Any) -> Any:
    if isinstance(datasets[0], dict):
        return {name: function(*(each[name] for each in datasets)) for name in datasets[0]}
    return function(*datasets)


def in_order(dataset: Any, example: Dataset) -> Any:
    """Put the columns in the example's order, since JAX sorts the keys of a dict argument."""
    return {name: dataset[name] for name in example} if isinstance(example, dict) else dataset


def with_public(private: Any, public: Any) -> Any:
    """Join private data and a public sample in one dataset, whose `length` is the private one."""
    if public is None:
        return private
    own, shared = (part if isinstance(part, dict) else {_BARE: part} for part in (private, public))
    return own | {_PUBLIC + name: column for name, column in shared.items()}


def split_public(dataset: Any) -> tuple[Any, Any]:
    """Split a dataset into its private part and its public sample, which may be None."""
    if not (isinstance(dataset, dict) and any(name.startswith(_PUBLIC) for name in dataset)):
        return dataset, None
    own = {name: column for name, column in dataset.items() if not name.startswith(_PUBLIC)}
    shared = {name[1:]: column for name, column in dataset.items() if name not in own}
    return own.get(_BARE, own), shared.get(_BARE, shared)


def take(dataset: Dataset, rows: Any) -> Dataset:
    return map_columns(lambda column: column[rows], dataset)


def concatenate(*datasets: Dataset) -> Dataset:
    return map_columns(lambda *parts: np.concatenate(parts), *datasets)


def stacked(datasets: Sequence[Dataset]) -> Dataset:
    """Stack datasets of one shape along a new first axis."""
    return map_columns(lambda *parts: np.stack(parts), *datasets)


def unstacked(stack: Dataset) -> list[Dataset]:
    return [take(stack, (number, ...)) for number in range(length(stack))]


def length(dataset: Dataset) -> int:
    first = columns(dataset)[0]
    return len(first) if first.ndim else 1


def numbers_in(dataset: Dataset) -> int:
    return sum(column.size for column in columns(dataset))


def magnitude(dataset: Dataset) -> float:
    """Return the largest finite absolute value in a dataset."""
    numeric = [column for column in columns(dataset) if column.dtype.kind in "iuf"]
    return max((float(np.abs(c[np.isfinite(c)]).max(initial=0)) for c in numeric), default=0.0)


def ascent_step(direction: Dataset, gradient: Dataset) -> Dataset:
    """Return the step along `direction` that could about halve or double an event's probability.

    `gradient` is that of the event's log probability.
    """
    change = sum(
        np.abs(d * g).sum() for d, g in zip(columns(direction), columns(gradient), strict=True)
    )
    return map_columns(
        lambda column: column * (0.7 / change if change > 1e-100 else 0.0), direction
    )


def signature(dataset: Dataset) -> tuple[Any, ...]:
    """Return a key that is equal for datasets with the same columns, shapes and dtypes."""
    names = tuple(sorted(dataset)) if isinstance(dataset, dict) else None
    return names, *((column.shape, column.dtype.str) for column in columns(dataset))


def fingerprint(dataset: Dataset) -> tuple[Any, ...]:
    return signature(dataset), *(hash(column.tobytes()) for column in columns(dataset))


def require_size(owner: str, numbers: int) -> None:
    if numbers > MAX_DATASET_NUMBERS:
        raise AuditError(
            f"{owner} describes datasets of {numbers:,} numbers, and the limit is "
            f"{MAX_DATASET_NUMBERS:,}. Audit a smaller dataset: most leaks show on a few records."
        )


def differing(first: Dataset, second: Dataset) -> np.ndarray:
    """Return the rows in which two datasets of one length differ. NaN equals NaN."""
    unequal: list[Any] = [
        ((x != y) & ((x == x) | (y == y))).any(axis=tuple(range(1, x.ndim)))
        for x, y in zip(columns(first), columns(second), strict=True)
    ]
    return np.flatnonzero(np.any(unequal, axis=0))


def changed_rows(pair: Pair) -> slice:
    """Return the slice of rows that spans a pair's difference, or its last row if there is none."""
    shorter, longer = sorted(map(length, pair))
    rows = differing(*(take(dataset, slice(shorter)) for dataset in pair))
    if shorter == longer:
        return slice(int(rows[0]), int(rows[-1]) + 1) if rows.size else slice(longer - 1, longer)
    start = int(rows[0]) if rows.size else shorter
    return slice(start, start + longer - shorter)


def cut(pair: Pair, rows: slice) -> tuple[SplitDataset, SplitDataset]:
    """Split each side at `rows`, the `changed_rows` of this pair or of one with its shapes."""
    longest = max(map(length, pair))

    def parts(dataset: Dataset) -> SplitDataset:
        if length(dataset) < longest:
            return SplitDataset(dataset, take(dataset, slice(0)))
        return SplitDataset(take(dataset, np.delete(np.arange(longest), rows)), take(dataset, rows))

    return parts(pair.a), parts(pair.b)


def inserted(shared: Dataset, position: int, *owns: Dataset) -> Pair:
    """Build a pair by inserting each side's own records into the shared ones at one position."""
    before, after = take(shared, slice(position)), take(shared, slice(position, None))
    return Pair(*(concatenate(before, own, after) for own in owns))


def without_each(base: Dataset, positions: np.ndarray) -> Dataset:
    """Return a copy of a stack's one dataset for each position, without the record there."""
    private, public = split_public(base)
    rows = np.arange(length(take(private, (0, ...))) - 1)
    kept = rows + (rows >= positions[:, None])
    repeated = None if public is None else take(public, np.zeros(positions.size, int))
    return with_public(map_columns(lambda column: column[0][kept], private), repeated)


def with_row(dataset: Dataset, position: int, record: Dataset) -> Dataset:
    """Return a copy in which one row is replaced by `record`, a dataset of length 1."""
    return concatenate(
        take(dataset, slice(position)), record, take(dataset, slice(position + 1, None))
    )


def missing_rows(longer: Dataset, shorter: Dataset) -> list[int] | None:
    """Return the rows to drop from `longer` to get `shorter`, or None if there are no such rows."""
    dropped: list[int] = []
    start, spare = 0, length(longer) - length(shorter)
    while True:
        rest = take(shorter, slice(start - len(dropped), None))
        rows = differing(take(longer, slice(start, start + length(rest))), rest)
        if rows.size == 0:
            return [*dropped, *range(start + length(rest), length(longer))]
        if len(dropped) == spare:
            return None
        dropped.append(start + int(rows[0]))
        start = dropped[-1] + 1


def shared_first(pair: Pair) -> Pair:
    """Reorder both datasets so that they begin with all the records that they share."""
    keys = [
        [tuple(column[row].tobytes() for column in columns(each)) for row in range(length(each))]
        for each in pair
    ]
    common = Counter(keys[0]) & Counter(keys[1])

    def reordered(dataset: Dataset, own: list[Any]) -> Dataset:
        ranks = [(own[:row].count(key) >= common[key], key) for row, key in enumerate(own)]
        return take(dataset, np.array(sorted(range(len(own)), key=ranks.__getitem__), int))

    return Pair(*map(reordered, pair, keys))


def as_data(dataset: Dataset) -> Any:
    return map_columns(lambda column: column.tolist(), dataset)


def pair_as_data(pair: Pair) -> dict[str, Any]:
    """Return a witness's `a` and `b` as plain data, with its `public` sample if it has one."""
    (a, public), (b, _) = map(split_public, pair)
    return {"a": as_data(a), "b": as_data(b)} | (
        {} if public is None else {"public": as_data(public)}
    )


def format_value(value: Any, digits: int = 6, most: int = 10) -> str:
    """Format plain data on one line, with long lists cut short."""
    if isinstance(value, dict):
        fields = (f"{name}: {format_value(item, digits, most)}" for name, item in value.items())
        return "{" + ", ".join(fields) + "}"
    if isinstance(value, list):
        items = [format_value(item, digits, most) for item in value[:most]]
        return (
            "[" + ", ".join(items) + (f", … {len(value) - most:,} more]" if value[most:] else "]")
        )
    return f"{value + 0.0:.{digits}g}" if isinstance(value, float) else repr(value)
