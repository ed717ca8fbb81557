"""Datasets in which each user holds several records, all of which come or go together."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import whole_number
from auditor.spec.datasets import (
    Pair,
    as_data,
    concatenate,
    format_value,
    length,
    map_columns,
    require_size,
    take,
)
from auditor.spec.domain import Domain
from auditor.spec.record_types import Columns, RecordType, record_type
from auditor.spec.records import Records
from auditor.spec.rows import differing
from auditor.spec.turns import in_turns

USER = "user"


class Users(Domain):
    """Up to `n` users, each with up to `max_records` records. One user is added or removed.

    A dataset is a dict of the record's columns, or of "value" if it has none, and of "user", which
    holds numbers from 0 to n − 1. A user's rows need not be next to each other.
    """

    _wordings: ClassVar = {USER: "all of one user's records are added or removed"}

    def __init__(
        self, record: RecordType | Mapping[str, RecordType], n: int, max_records: int
    ) -> None:
        self._given = given = record_type(record)
        self._record = given if isinstance(given, Columns) else Columns({"value": given})
        if USER in self._record.fields:
            raise AuditError('Users adds the column "user" itself. Leave it out of the record.')
        self.n = whole_number("Users' n", n, 1)
        self.max_records = whole_number("Users' max_records", max_records, 1)
        require_size("Users", self.n * self.max_records * (self._record._numbers + 1))
        self._rows = Records(self._record, self.n * self.max_records)

    def __repr__(self) -> str:
        return f"Users({self._given!r}, n={self.n}, max_records={self.max_records})"

    @property
    def _relation(self) -> str:
        return USER

    def _contains(self, dataset: Any) -> bool:
        if not (isinstance(dataset, dict) and USER in dataset):
            return False
        users = dataset[USER]
        return (
            self._record._contains(_values(dataset))
            and {column.shape[:1] for column in dataset.values()} == {users.shape}
            and bool(np.all((users % 1 == 0) & (users >= 0) & (users < self.n)))
            and np.bincount(users.astype(int)).max(initial=0) <= self.max_records
        )

    def _are_neighbours(self, pair: Pair) -> bool:
        if not all(map(self._contains, pair)):
            return False
        longer, is_own = _changed(pair)
        rest, shorter = take(longer, ~is_own), min(pair, key=length)
        is_one_user = np.unique(longer[USER][is_own]).size == 1
        return is_one_user and length(rest) == length(shorter) and not differing(rest, shorter).size

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        # Each number of rows is compiled apart, so only these are visited.
        most, others = self.max_records, self.n - 1
        layouts = [
            (others, most, most),
            (0, 0, most),
            (others, 1, most),
            (0, 0, 1),
            (others, most, 1),
        ]
        marks = self._record._landmarks(hints)
        return in_turns(*(self._filled(marks, *layout) for layout in dict.fromkeys(layouts)))

    def _filled(self, marks: Any, others: int, each: int, own: int) -> Iterator[Pair]:
        """A user with `own` records, among `others` who have `each`."""
        kinds, users = length(marks), np.repeat(np.arange(others), each)
        owns = [take(marks, np.full(own, mark)) for mark in (1, 0, *range(2, kinds))]
        if own > 1:
            # A user whose records are all different touches the most groups.
            varied = self._record._all() if self._record._count <= 4096 else marks
            owns.insert(1, take(varied, np.arange(own) % length(varied)))
            owns += [take(marks, (np.arange(own) + first) % 2) for first in (0, 1)]
        fills = [np.zeros_like(users), np.ones_like(users), users % 2] if others else [users]
        for is_first, fill, records in itertools.product((False, True), fills, owns):
            shared = _owned(take(marks, fill), users + is_first)
            added = _owned(records, np.full(own, 0 if is_first else others))
            if not is_first:
                yield Pair(concatenate(shared, added), shared)
            elif others:
                yield Pair(concatenate(added, shared), shared)

    def _mutated(self, rng: np.random.Generator, pair: Pair, hints: Sequence[float]) -> Pair:
        longer, is_own = _changed(pair)
        move = rng.choice(["own", "shared", "order", "names"], p=[0.45, 0.35, 0.1, 0.1])
        if move == "order":
            order = rng.permutation(is_own.size)
            longer, is_own = take(longer, order), is_own[order]
        elif move == "names":
            longer = _owned(longer, rng.permutation(self.n)[longer[USER]])
        else:
            rows = is_own if move == "own" or is_own.all() else ~is_own
            longer = map_columns(np.copy, longer)
            changed: Any = self._rows._varied(rng, take(_values(longer), rows), hints)
            for name, column in changed.items():
                longer[name][rows] = column
        return Pair(longer, take(longer, ~is_own))

    def _difference(self, pair: Pair) -> str:
        longer, is_own = _changed(pair)
        has, lacks = "ab" if longer is pair.a else "ba"
        others = format_value(as_data(take(longer, ~is_own)))
        own = format_value(as_data(_values(take(longer, is_own))))
        change = f"user {longer[USER][is_own][0]} has {own} in {has} and is absent from {lacks}"
        return f"{change}, which is empty" if is_own.all() else f"{change}; the others are {others}"


def _owned(values: Any, users: np.ndarray) -> Any:
    return values | {USER: users}


def _values(dataset: Any) -> Any:
    return {name: column for name, column in dataset.items() if name != USER}


def _changed(pair: Pair) -> tuple[Any, np.ndarray]:
    """The longer dataset, and which of its rows have a user whom the other lacks."""
    shorter: Any
    longer: Any
    shorter, longer = sorted(pair, key=length)
    return longer, ~np.isin(longer[USER], shorter[USER])
