"""The pairs of a `Records` domain in which one given record is the one that changes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from auditor.errors import AuditError
from auditor.spec.datasets import Dataset, Pair, length, map_columns, take
from auditor.spec.domain import Listing
from auditor.spec.records import Records
from auditor.spec.rows import changed_rows, differing, with_row


class Personal(Records):
    def __init__(self, everyone: Records, record: Any) -> None:
        super().__init__(everyone._record, everyone.n, everyone.neighbours)
        try:
            person = self._record._cast(map_columns(lambda x: np.asarray(x)[None], record))
        except (TypeError, ValueError):
            person = None
        if person is None:
            raise AuditError(
                f"PersonalDP's record {record!r} is not in the domain. "
                f"Give one record of {self._record!r}."
            )
        self._person = person

    def _is_person(self, records: Dataset) -> np.ndarray:
        rows = np.arange(length(records))
        return ~np.isin(rows, differing(records, take(self._person, np.zeros_like(rows))))

    def _holds_person(self, pair: Pair) -> bool:
        """Whether a is the side with the person's record, where the pair differs."""
        row = changed_rows(pair).start
        return length(pair.a) >= length(pair.b) and bool(self._is_person(take(pair.a, [row]))[0])

    def _are_neighbours(self, pair: Pair) -> bool:
        return super()._are_neighbours(pair) and (
            self._holds_person(pair) or self._holds_person(pair.reversed())
        )

    def _pair(self, shared: Dataset, position: int, in_a: Dataset, in_b: Dataset) -> Pair:
        other = in_a if self._replaces and self._is_person(in_b)[0] else in_b
        return super()._pair(shared, position, self._person, other)

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        return (pair for pair in super()._seeds(hints) if self._are_neighbours(pair))

    def _typical(self) -> Dataset:
        return next(super()._seeds(())).a

    def _mutated(self, rng: np.random.Generator, pair: Pair, hints: Sequence[float]) -> Pair:
        return super()._mutated(rng, pair if self._holds_person(pair) else pair.reversed(), hints)

    def _ascended(self, pair: Pair, gradients: Pair) -> Pair:
        return self._restored(pair, super()._ascended(pair, gradients))

    def _stepped(self, pair: Pair, steps: Pair) -> Pair:
        return self._restored(pair, super()._stepped(pair, steps))

    def _restored(self, pair: Pair, moved: Pair) -> Pair:
        """The moved pair, with the person's record put back."""
        row = changed_rows(pair).start
        if self._holds_person(pair):
            return Pair(with_row(moved.a, row, self._person), moved.b)
        return Pair(moved.a, with_row(moved.b, row, self._person))

    def _listing(self, *, unordered: bool = False) -> Listing:
        """The person's record changes where two datasets hold it unequally often."""
        everyone = super()._listing(unordered=unordered)
        counts = []
        for stack in everyone.stacks:
            rows = map_columns(lambda column: column.reshape(-1, *column.shape[2:]), stack)
            counts.append(self._is_person(rows).reshape(length(stack), -1).sum(axis=1))
        held = np.concatenate(counts)[everyone.pairs]
        theirs = everyone.pairs[held[:, 0] != held[:, 1]]
        return everyone._replace(pairs=theirs) if theirs.size else everyone
