"""Define the domains whose neighbours differ in several records: a user's, or any group's."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import whole_number
from auditor.spec.datasets import (
    Pair,
    as_data,
    changed_rows,
    concatenate,
    differing,
    format_value,
    length,
    map_columns,
    require_size,
    take,
)
from auditor.spec.domain import Domain, Listing, interleave
from auditor.spec.record_types import Columns, RecordType, record_type
from auditor.spec.records import Records, least_size

USER = "user"


class Users(Domain):
    """A dataset holds up to `n` users, and neighbours differ by all the records of one user.

    Each user has up to `max_records` records. A dataset is a dict of the record's columns, or of
    "value" if it has none, and of "user", which holds numbers from 0 to n − 1. A user's rows need
    not be next to each other. `min_n` is the least number of users, for code that cannot run on
    fewer.
    """

    _wordings: ClassVar = {USER: "all of one user's records are added or removed"}

    def __init__(
        self,
        record: RecordType | Mapping[str, RecordType],
        n: int,
        max_records: int,
        *,
        min_n: int = 0,
    ) -> None:
        self._given = given = record_type(record)
        self._record = given if isinstance(given, Columns) else Columns({"value": given})
        if USER in self._record.fields:
            raise AuditError('Users adds the column "user" itself. Leave it out of the record.')
        self.n = whole_number("Users' n", n, 1)
        self.max_records = whole_number("Users' max_records", max_records, 1)
        self.min_n = least_size("Users", min_n, self.n)
        require_size("Users", self.n * self.max_records * (self._record._numbers + 1))
        self._rows = Records(self._record, self.n * self.max_records)

    def __repr__(self) -> str:
        least = f", min_n={self.min_n}" if self.min_n else ""
        return f"Users({self._given!r}, n={self.n}, max_records={self.max_records}{least})"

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
            and np.unique(users).size >= self.min_n
        )

    def _are_neighbours(self, pair: Pair) -> bool:
        if not all(map(self._contains, pair)):
            return False
        longer, is_own = _added_rows(pair)
        rest, shorter = take(longer, ~is_own), min(pair, key=length)
        is_one_user = np.unique(longer[USER][is_own]).size == 1
        return is_one_user and length(rest) == length(shorter) and not differing(rest, shorter).size

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        # Each number of rows is compiled separately, so only these are visited.
        most, others = self.max_records, self.n - 1
        layouts = [
            (others, most, most),
            (self.min_n, 1, most),
            (others, 1, most),
            (self.min_n, 1, 1),
            (others, most, 1),
        ]
        marks = self._record._landmarks(hints)
        return interleave(
            *(self._seeds_of_size(marks, *layout) for layout in dict.fromkeys(layouts))
        )

    def _further_seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        """Start with users who are all spread over the same groups, and so fill them evenly."""
        most, marks = self.max_records, self._record._landmarks(hints)
        rows = np.arange(self.n * most)
        everyone = _with_users(take(self._varied_records(marks, most), rows % most), rows // most)
        yield Pair(everyone, take(everyone, rows[:-most]))

    def _varied_records(self, marks: Any, count: int) -> Any:
        varied = self._record._all() if self._record._count <= 4096 else marks
        return take(varied, np.arange(count) % length(varied))

    def _seeds_of_size(self, marks: Any, others: int, each: int, own: int) -> Iterator[Pair]:
        """Yield pairs that add a user with `own` records to `others` users with `each`."""
        kinds, users = length(marks), np.repeat(np.arange(others), each)
        owns = [take(marks, np.full(own, mark)) for mark in (1, 0, *range(2, kinds))]
        if own > 1:
            # A user whose records are all different touches the most groups.
            owns.insert(1, self._varied_records(marks, own))
            owns += [take(marks, (np.arange(own) + first) % 2) for first in (0, 1)]
        fills = [np.zeros_like(users), np.ones_like(users), users % 2] if others else [users]
        for is_first, fill, records in itertools.product((False, True), fills, owns):
            shared = _with_users(take(marks, fill), users + 1 if is_first else users)
            added = _with_users(records, np.full(own, 0 if is_first else others))
            if not is_first:
                yield Pair(concatenate(shared, added), shared)
            elif others:
                yield Pair(concatenate(added, shared), shared)

    def _mutated(self, rng: np.random.Generator, pair: Pair, hints: Sequence[float]) -> Pair:
        longer, is_own = _added_rows(pair)
        move = rng.choice(["own", "shared", "order", "names"], p=[0.45, 0.35, 0.1, 0.1])
        if move == "order":
            order = rng.permutation(is_own.size)
            longer, is_own = take(longer, order), is_own[order]
        elif move == "names":
            longer = _with_users(longer, rng.permutation(self.n)[longer[USER]])
        else:
            rows = is_own if move == "own" or is_own.all() else ~is_own
            longer = map_columns(np.copy, longer)
            changed: Any = self._rows._varied(rng, take(_values(longer), rows), hints)
            for name, column in changed.items():
                longer[name][rows] = column
        return Pair(longer, take(longer, ~is_own))

    def _difference(self, pair: Pair) -> str:
        longer, is_own = _added_rows(pair)
        has, lacks = "ab" if longer is pair.a else "ba"
        others = format_value(as_data(take(longer, ~is_own)))
        own = format_value(as_data(_values(take(longer, is_own))))
        change = f"user {longer[USER][is_own][0]} has {own} in {has} and is absent from {lacks}"
        return f"{change}, which is empty" if is_own.all() else f"{change}; the others are {others}"


class Group(Records):
    """Neighbours differ in up to `size` records, which are all replaced, added or removed."""

    _wordings: ClassVar = {
        "replace:": "up to {} records are replaced",
        "add_remove:": "up to {} records are added or removed",
    }

    def __init__(self, records: Records, size: int) -> None:
        super().__init__(records._record, records.n, records.neighbours, min_n=records.min_n)
        self._changing = min(
            size * records._changing, self.n - (0 if self._replaces else self.min_n)
        )
        self._single = Records(self._record, self.n, self.neighbours, min_n=self.min_n)

    def __repr__(self) -> str:
        return f"{super().__repr__()} in groups of {self._changing}"

    @property
    def _relation(self) -> str:
        return f"{self.neighbours}:{self._changing}" if self._changing > 1 else self.neighbours

    def _replacing(self) -> Records:
        return Group(super()._replacing(), self._changing)

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        """Yield mostly pairs in which a whole group changes, since those usually leak most.

        A group's changes can cancel and its positions can matter, so single changes and scattered
        groups are mixed in.
        """
        singles = self._single._seeds(hints)
        for number, pair in enumerate(super()._seeds(hints)):
            yield pair
            if number % 3 == 0:
                yield from itertools.islice(singles, 1)
                if self._replaces:
                    yield self._scattered(pair)

    def _scattered(self, pair: Pair) -> Pair:
        """Reorder a pair so that the rows that change are evenly spaced."""
        rows = np.arange(self.n)
        changed, order = rows[changed_rows(pair)], np.full(self.n, -1)
        order[np.linspace(0, self.n - 1, changed.size).round().astype(int)] = changed
        order[order < 0] = np.setdiff1d(rows, changed)
        return pair.take(order)

    def _count_pairs(self, *, unordered: bool = False) -> float:
        single = super()._count_pairs(unordered=unordered)
        if math.isinf(single):
            return single
        kinds = int(self._record._count)
        ways = kinds**2 if unordered else kinds * self.n
        datasets = math.comb(self.n + kinds - 1, self.n) if unordered else kinds**self.n
        count = min(single * ways ** (self._changing - 1), (datasets * self.n) ** 2)
        return min(count, datasets**2) if self._replaces else count

    def _listing(self, *, unordered: bool = False) -> Listing:
        from scipy import sparse  # It is slow to import.

        listing = super()._listing(unordered=unordered)
        # Datasets are numbered by size, so under add/remove these are the steps that remove.
        steps = listing.pairs[self._replaces | (listing.pairs[:, 0] > listing.pairs[:, 1])]
        count = listing.pairs.max() + 1
        step = sparse.csr_array((np.ones(len(steps), bool), steps.T), (count, count))
        reachable = step
        for _ in range(self._changing - 1):
            reachable = reachable + reachable @ step
        pairs = np.column_stack((reachable + reachable.T).nonzero())
        different = pairs[pairs[:, 0] != pairs[:, 1]]
        return listing._replace(pairs=different if different.size else pairs)


def _with_users(values: Any, users: np.ndarray) -> Any:
    return values | {USER: users}


def _values(dataset: Any) -> Any:
    return {name: column for name, column in dataset.items() if name != USER}


def _added_rows(pair: Pair) -> tuple[Any, np.ndarray]:
    """Return the longer dataset, and a mask of its rows whose user the other dataset lacks."""
    shorter: Any
    longer: Any
    shorter, longer = sorted(pair, key=length)
    return longer, ~np.isin(longer[USER], shorter[USER])
