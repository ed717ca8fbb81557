"""Datasets (an array, or a dict of columns) and ordered pairs of them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from auditor.errors import AuditError

Dataset = np.ndarray | dict[str, np.ndarray]

MAX_DATASET_NUMBERS = 10_000_000
# What one piece of a search may hold at once: 32 MiB of floats.
NUMBERS_IN_MEMORY = 2**22
# A public sample travels in further columns, whose names start with this and so sort last.
_PUBLIC = "\U0010ffff"
# The name of an array that has to become a column.
_BARE = "\0"


class Pair(NamedTuple):
    """The loss is that of `a` against `b`: a witness's event is likelier on `a`."""

    a: Dataset
    b: Dataset

    def reversed(self) -> "Pair":
        return Pair(self.b, self.a)

    def take(self, rows: Any) -> "Pair":
        return Pair(take(self.a, rows), take(self.b, rows))

    @property
    def private(self) -> "Pair":
        """Without any public sample."""
        return Pair(parted(self.a)[0], parted(self.b)[0])

    @property
    def key(self) -> Hashable:
        """Equal for pairs of the same datasets, in the same order."""
        return fingerprint(self.a), fingerprint(self.b)

    @property
    def unordered_key(self) -> Hashable:
        return frozenset(map(fingerprint, self))


def columns(dataset: Dataset) -> list[np.ndarray]:
    return [dataset[name] for name in sorted(dataset)] if isinstance(dataset, dict) else [dataset]


def map_columns(function: Callable[..., Any], *datasets: Any) -> Any:
    if isinstance(datasets[0], dict):
        return {name: function(*(each[name] for each in datasets)) for name in datasets[0]}
    return function(*datasets)


def in_order(dataset: Any, example: Dataset) -> Any:
    """With its columns in the example's order, since JAX sorts those of an argument."""
    return {name: dataset[name] for name in example} if isinstance(example, dict) else dataset


def joined(private: Any, public: Any) -> Any:
    """One dataset, as the engine passes it round. Its `length` is that of the private part."""
    if public is None:
        return private
    own, shared = (part if isinstance(part, dict) else {_BARE: part} for part in (private, public))
    return own | {_PUBLIC + name: column for name, column in shared.items()}


def parted(dataset: Any) -> tuple[Any, Any]:
    """The private part, and the public sample or None."""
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
    """Datasets of one shape, along a new first axis."""
    return map_columns(lambda *parts: np.stack(parts), *datasets)


def unstacked(stack: Dataset) -> list[Dataset]:
    return [take(stack, (number, ...)) for number in range(length(stack))]


def length(dataset: Dataset) -> int:
    first = columns(dataset)[0]
    return len(first) if first.ndim else 1


def numbers_in(dataset: Dataset) -> int:
    return sum(column.size for column in columns(dataset))


def magnitude(dataset: Dataset) -> float:
    """The largest finite absolute value."""
    numeric = [column for column in columns(dataset) if column.dtype.kind in "iuf"]
    return max((float(np.abs(c[np.isfinite(c)]).max(initial=0)) for c in numeric), default=0.0)


def stride(direction: Dataset, gradient: Dataset) -> Dataset:
    """The step along `direction` that could about halve or double an event's probability."""
    change = sum(
        np.abs(d * g).sum() for d, g in zip(columns(direction), columns(gradient), strict=True)
    )
    return map_columns(
        lambda column: column * (0.7 / change if change > 1e-100 else 0.0), direction
    )


def signature(dataset: Dataset) -> tuple[Any, ...]:
    """Equal for datasets that one compiled program can take."""
    names = tuple(sorted(dataset)) if isinstance(dataset, dict) else None
    return names, *((column.shape, column.dtype.str) for column in columns(dataset))


def fingerprint(dataset: Dataset) -> tuple[Any, ...]:
    return signature(dataset), *(hash(column.tobytes()) for column in columns(dataset))


def as_data(dataset: Dataset) -> Any:
    return map_columns(lambda column: column.tolist(), dataset)


def pair_as_data(pair: Pair) -> dict[str, Any]:
    """A witness's `a` and `b`, and its `public` if there is one."""
    (a, public), (b, _) = map(parted, pair)
    return {"a": as_data(a), "b": as_data(b)} | (
        {} if public is None else {"public": as_data(public)}
    )


def require_size(owner: str, numbers: int) -> None:
    if numbers > MAX_DATASET_NUMBERS:
        raise AuditError(
            f"{owner} describes datasets of {numbers:,} numbers, and the limit is "
            f"{MAX_DATASET_NUMBERS:,}. Audit a smaller dataset: most leaks show on a few records."
        )


def format_value(value: Any, digits: int = 6, most: int = 10) -> str:
    """Plain data on one line, with long lists cut short."""
    if isinstance(value, dict):
        fields = (f"{name}: {format_value(item, digits, most)}" for name, item in value.items())
        return "{" + ", ".join(fields) + "}"
    if isinstance(value, list):
        items = [format_value(item, digits, most) for item in value[:most]]
        return (
            "[" + ", ".join(items) + (f", … {len(value) - most:,} more]" if value[most:] else "]")
        )
    return f"{value + 0.0:.{digits}g}" if isinstance(value, float) else repr(value)
