"""Records with named fields."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from auditor.errors import AuditError
from auditor.spec.datasets import Dataset, Pair, length, take
from auditor.spec.record_types.base import RecordType


class Columns(RecordType):
    """A record with named fields, which users write as a dict."""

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
        """Where there are vectors and labels, the same vectors under two labels."""
        is_labelled = any(field._numbers == 1 < field._count for field in self.fields.values())
        a: Any = {}
        b: Any = {}
        for name, field in self.fields.items():
            a[name], other = field._rivals(rng, count, are_pooled=are_pooled)
            b[name] = a[name] if is_labelled and field._numbers > 1 else other
        return Pair(a, b)

    def _places(self, records: Any) -> np.ndarray | None:
        """Those of the last field that has categories."""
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
