"""Datasets of records, several of which change at once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from auditor.spec.datasets import Pair
from auditor.spec.domain import Listing
from auditor.spec.records import Records
from auditor.spec.rows import changed_rows


class Group(Records):
    """Up to `size` records are replaced; or up to `size` are added, or removed."""

    _wordings: ClassVar = {
        "replace:": "up to {} records are replaced",
        "add_remove:": "up to {} records are added or removed",
    }

    def __init__(self, records: Records, size: int) -> None:
        super().__init__(records._record, records.n, records.neighbours)
        self._changing = min(size * records._changing, self.n)
        self._single = Records(self._record, self.n, self.neighbours)

    def __repr__(self) -> str:
        return f"{super().__repr__()} in groups of {self._changing}"

    @property
    def _relation(self) -> str:
        return f"{self.neighbours}:{self._changing}" if self._changing > 1 else self.neighbours

    def _replacing(self) -> Records:
        return Group(super()._replacing(), self._changing)

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        """A whole group usually shows most. But its changes can cancel, and its rows can matter."""
        lone = self._single._seeds(hints)
        for number, pair in enumerate(super()._seeds(hints)):
            yield pair
            if number % 3 == 0:
                yield from itertools.islice(lone, 1)
                if self._replaces:
                    yield self._scattered(pair)

    def _scattered(self, pair: Pair) -> Pair:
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
        step = reach = sparse.csr_array((np.ones(len(steps), bool), steps.T), (count, count))
        for _ in range(self._changing - 1):
            reach = reach + reach @ step
        pairs = np.column_stack((reach + reach.T).nonzero())
        different = pairs[pairs[:, 0] != pairs[:, 1]]
        return listing._replace(pairs=different if different.size else pairs)
