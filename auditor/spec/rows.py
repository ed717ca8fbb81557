"""Where two datasets of records differ, and how to take them apart there."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from auditor.spec.datasets import Dataset, Pair, columns, concatenate, length, take


class Parts(NamedTuple):
    """A dataset, cut where its pair differs. The shorter side of a pair has no records there."""

    shared: Dataset
    own: Dataset


def differing(first: Dataset, second: Dataset) -> np.ndarray:
    """The rows in which two datasets of one length differ. NaN equals NaN."""
    unequal: list[Any] = [
        ((x != y) & ((x == x) | (y == y))).any(axis=tuple(range(1, x.ndim)))
        for x, y in zip(columns(first), columns(second), strict=True)
    ]
    return np.flatnonzero(np.any(unequal, axis=0))


def changed_rows(pair: Pair) -> slice:
    """From the first row in which a pair differs, or else its end, through those that change."""
    shorter, longer = sorted(map(length, pair))
    rows = differing(*(take(dataset, slice(shorter)) for dataset in pair))
    if shorter == longer:
        return slice(int(rows[0]), int(rows[-1]) + 1) if rows.size else slice(longer - 1, longer)
    start = int(rows[0]) if rows.size else shorter
    return slice(start, start + longer - shorter)


def cut(pair: Pair, rows: slice) -> tuple[Parts, Parts]:
    """Each side's parts, given the `changed_rows` of this pair or of one with its shapes."""
    longest = max(map(length, pair))

    def parts(dataset: Dataset) -> Parts:
        if length(dataset) < longest:
            return Parts(dataset, take(dataset, slice(0)))
        return Parts(take(dataset, np.delete(np.arange(longest), rows)), take(dataset, rows))

    return parts(pair.a), parts(pair.b)


def inserted(shared: Dataset, position: int, *owns: Dataset) -> Pair:
    """The shared records, with those of a and those of b put in at one position."""
    before, after = take(shared, slice(position)), take(shared, slice(position, None))
    return Pair(*(concatenate(before, own, after) for own in owns))


def with_row(dataset: Dataset, position: int, record: Dataset) -> Dataset:
    """A copy, in which a stack of one record takes this row's place."""
    return concatenate(
        take(dataset, slice(position)), record, take(dataset, slice(position + 1, None))
    )


def missing_rows(longer: Dataset, shorter: Dataset) -> list[int] | None:
    """The rows to drop from one dataset to get the other, or None if no rows will do."""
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
    """Both datasets in an order in which they begin with all the records that they share."""
    keys = [
        [tuple(column[row].tobytes() for column in columns(each)) for row in range(length(each))]
        for each in pair
    ]
    common = Counter(keys[0]) & Counter(keys[1])

    def reordered(dataset: Dataset, own: list[Any]) -> Dataset:
        ranks = [(own[:row].count(key) >= common[key], key) for row, key in enumerate(own)]
        return take(dataset, np.array(sorted(range(len(own)), key=ranks.__getitem__), int))

    return Pair(*map(reordered, pair, keys))
