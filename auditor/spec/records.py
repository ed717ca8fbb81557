"""Define the domain of datasets in which one record is replaced, added or removed."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import one_of, whole_number
from auditor.spec.datasets import (
    Dataset,
    Pair,
    as_data,
    ascent_step,
    changed_rows,
    columns,
    concatenate,
    cut,
    differing,
    format_value,
    inserted,
    length,
    map_columns,
    missing_rows,
    require_size,
    shared_first,
    take,
)
from auditor.spec.domain import Canaries, Domain, Listing, ReleaseSize, interleave
from auditor.spec.record_types import FAR, RecordType, record_type

_MOST_POSITIONS = 32
# These are a mutation's moves, with their chances. One gathers the shared records towards a point,
# or else the two differing ones towards each other.
_MOVES = {"a": 0.2, "b": 0.15, "shared": 0.3, "gather": 0.2, "position": 0.05, "restart": 0.1}


def least_size(owner: str, min_n: int, limit: int) -> int:
    """Check a domain's `min_n`, which must be under `limit`."""
    if whole_number(f"{owner}' min_n", min_n, 0) >= limit:
        raise AuditError(
            f"{owner}' min_n is {min_n}, which leaves no pair of neighbours. Give at most "
            f"{limit - 1}, or raise n."
        )
    return int(min_n)


class Records(Domain):
    """A dataset holds `n` records, as an array of shape `(n, ...)` or a dict of such columns.

    Args:
        record: the type of one record, such as `Real(0, 1)`, or a dict of types by column name.
        n: the number of records, or the largest number under "add_remove".
        neighbours: with "replace", neighbours differ in one record. With "add_remove", datasets
            hold from `min_n` to `n` records, and neighbours differ by one record's presence.
        min_n: the least number of records under "add_remove", for code that cannot run on fewer.
            Nothing is then checked about smaller datasets.
    """

    # Neighbours differ in at most this many records.
    _changing = 1
    _wordings: ClassVar = {
        "replace": "one record is replaced",
        "add_remove": "one record is added or removed",
    }

    def __init__(
        self,
        record: RecordType | Mapping[str, RecordType],
        n: int,
        neighbours: str = "replace",
        *,
        min_n: int = 0,
    ) -> None:
        self._record = record_type(record)
        self.n = whole_number("Records' n", n, 1)
        self.neighbours = one_of("Records' neighbours", neighbours, ("replace", "add_remove"))
        self.min_n = least_size("Records", min_n, self.n + self._replaces)
        require_size("Records", self.n * self._record._numbers)

    def __repr__(self) -> str:
        relation = "" if self._replaces else f", neighbours={self.neighbours!r}"
        least = f", min_n={self.min_n}" if self.min_n else ""
        return f"Records({self._record!r}, n={self.n}{relation}{least})"

    @property
    def _relation(self) -> str:
        return self.neighbours

    @property
    def _replaces(self) -> bool:
        return self.neighbours == "replace"

    def _replacing(self) -> "Records":
        """Return the same domain under the replace relation."""
        return Records(self._record, self.n)

    def _are_neighbours(self, pair: Pair) -> bool:
        if not all(map(self._record._contains, pair)):
            return False
        longer, shorter = sorted(pair, key=length, reverse=True)
        surplus = length(longer) - length(shorter)
        if self._replaces:
            is_full = length(longer) == length(shorter) == self.n
            return is_full and differing(*pair).size <= self._changing
        is_within = self.min_n <= length(shorter) and length(longer) <= self.n
        is_near = is_within and 0 < surplus <= self._changing
        return is_near and missing_rows(longer, shorter) is not None

    def _pair(self, shared: Dataset, position: int, in_a: Dataset, in_b: Dataset) -> Pair:
        """Insert records among the shared ones. Under add/remove, b gets none."""
        return inserted(shared, position, in_a, in_b if self._replaces else take(in_b, slice(0)))

    def _shared_sizes(self) -> list[int]:
        # Each size is compiled separately, so add/remove visits only the smallest and the largest.
        most, least = self.n - self._changing, self.min_n
        return (
            [most] if self._replaces else list(dict.fromkeys([most, least, min(least + 1, most)]))
        )

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        marks = self._record._landmarks(hints)
        seen = set()
        plans = (self._seed_plans(size, length(marks), hints) for size in self._shared_sizes())
        for plan in interleave(*plans):
            size, fill, highs, position, in_a, in_b = plan
            distinct = (*plan[:-1], self._replaces and in_b)
            if distinct not in seen and not (self._replaces and in_a == in_b):
                seen.add(distinct)
                shared = take(marks, np.where(np.arange(size) < highs, 1, fill))
                owns = (take(marks, [mark] * self._changing) for mark in (in_a, in_b))
                yield self._pair(shared, position, *owns)

    def _random_pair(
        self, rng: np.random.Generator, hints: Sequence[float], sizes: Sequence[int] = ()
    ) -> Pair:
        record, marks = self._record, self._record._landmarks(hints)
        allowed = [size - self._changing for size in sizes if size - self._changing >= self.min_n]
        allowed = [] if self._replaces else allowed
        most, *others = self._shared_sizes()
        size = int(rng.choice([most, *others, *allowed])) if rng.random() < 0.6 else most
        if rng.random() < 0.6:
            ends = rng.permutation(2 if rng.random() < 0.6 else length(marks))[[0, -1]]
            owns = take(marks, np.repeat(ends, self._changing))
        else:
            owns = record._random(rng, 2 * self._changing)
        in_a, in_b = (take(owns, rows) for rows in np.split(np.arange(length(owns)), 2))
        position = int(rng.choice([size, size, 0, int(rng.integers(size + 1))]))
        return self._pair(self._random_dataset(rng, size, hints), position, in_a, in_b)

    def _random_dataset(
        self, rng: np.random.Generator, size: int, hints: Sequence[float]
    ) -> Dataset:
        """Draw records that are spread out, clustered, on a line or of two kinds, then outliers."""
        record, marks = self._record, self._record._landmarks(hints)
        spread, mark = record._random(rng, size), take(marks, [rng.integers(length(marks))])
        first, second = (take(record._random(rng, 1), np.zeros(size, int)) for _ in range(2))
        kind = rng.choice(["spread", "cluster", "line", "count"], p=[0.15, 0.4, 0.25, 0.2])
        if kind == "spread" or size == 0:
            return spread
        if kind == "cluster":
            if rng.random() < 0.6:
                near = take(marks, [rng.integers(2)] * size)
                first = self._towards(near, first, np.full(size, 10 ** rng.uniform(-2.5, 0)))
            usual = self._towards(first, spread, rng.random(size) * 10 ** rng.uniform(-5, -0.5))
        elif kind == "line":
            usual = self._towards(first, second, rng.random(size))
        else:
            counts = [int(rng.integers(size + 1)), *(round(x) - k for x in hints for k in (0, 1))]
            count = rng.choice([each for each in counts if 0 <= each <= size])
            usual = concatenate(take(mark, np.zeros(count, int)), take(first, slice(count, None)))
        outliers = int(rng.choice([0, 0, 0, 1, 1, 2, int(rng.integers(size + 1))]))
        return concatenate(take(usual, slice(outliers, None)), take(spread, slice(outliers)))

    def _towards(self, start: Dataset, end: Dataset, shares: np.ndarray) -> Dataset:
        """Move each record's real numbers so far along the way to another record's."""

        def step(start: np.ndarray, end: np.ndarray) -> np.ndarray:
            is_real = start.dtype.kind == "f"
            return np.nan_to_num((shares * (end - start).T).T) if is_real else np.zeros(start.shape)

        return self._record._moved(start, map_columns(step, start, end))

    def _isolated_seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        marks, blank = self._record._landmarks(hints), self._record._blank()
        for mark, size in itertools.product(range(length(marks)), self._shared_sizes()):
            shared = take(blank, np.zeros(size, int))
            rows = np.zeros(self._changing, int)
            yield self._pair(shared, size, take(marks, rows + mark), take(blank, rows))

    @staticmethod
    def _seed_plans(size: int, marks: int, hints: Sequence[float]) -> Iterator[tuple[int, ...]]:
        """Yield seeds as (size, fill, highs, position, in_a, in_b), with landmarks by index.

        Of the `size` shared records, the first `highs` are landmark 1 and the rest are `fill`.
        """
        for position, fill, (in_a, in_b) in itertools.product((size, 0), (0, 1), ((1, 0), (0, 1))):
            if in_a or fill:
                yield size, fill, 0, position, in_a, in_b
        yield size, 0, 0, size, 0, 1
        for highs in (size // 2, (size + 1) // 2):
            yield size, 0, highs, size, 1, 0
        for mark, end in itertools.product(range(2, marks), (0, 1)):
            yield size, end, 0, size, mark, end
            yield size, mark, 0, size, end, mark
            yield size, mark, 0, size, mark, end
        steps = np.linspace(0, size, min(size + 1, _MOST_POSITIONS)).round().astype(int).tolist()
        near_hints = [round(hint) - below for hint in hints for below in (0, 1)]
        for highs in (1, size - 1, *near_hints, *steps):
            if 0 <= highs <= size:
                yield size, 0, highs, size, 1, 0
        for position in steps:
            yield size, 0, 0, position, 1, 0
        for in_a, in_b in itertools.combinations(range(min(marks, 12)), 2):
            yield size, in_b, 0, size, in_a, in_b

    def _mutated(self, rng: np.random.Generator, pair: Pair, hints: Sequence[float]) -> Pair:
        rows = changed_rows(pair)
        (shared, in_a), (_, in_b) = cut(Pair(*sorted(pair, key=length, reverse=True)), rows)
        position, size = rows.start, length(shared)
        in_b = in_b if self._replaces else in_a

        def varied(records: Dataset) -> Dataset:
            return self._varied(rng, records, hints)

        move = rng.choice(list(_MOVES), p=list(_MOVES.values()))
        if move == "restart":
            sizes = [size] if self._replaces else self._shared_sizes()
            shared = self._random_dataset(rng, int(rng.choice(sizes)), hints)
            position, in_a, in_b = length(shared), varied(in_a), varied(in_b)
        elif move == "position":
            position = int(rng.integers(size + 1))
        elif move == "gather" and size and rng.random() < 0.85:
            ends = take(self._record._landmarks(()), [0, 1])
            anchor = take(concatenate(ends, take(shared, [0])), np.full(size, rng.integers(3)))
            shared = self._towards(shared, anchor, np.full(size, 1 - 10 ** rng.uniform(-1.3, 0)))
        elif move == "gather" and self._replaces:
            in_a = self._towards(in_a, in_b, np.full(length(in_a), 1 - 10 ** rng.uniform(-2, 0)))
        elif move == "shared" and size:
            shared = varied(shared)
        elif move == "b" and self._replaces:
            in_b = varied(in_b)
        else:
            in_a = varied(in_a)
        return self._pair(shared, position, in_a, in_b)

    def _varied(self, rng: np.random.Generator, records: Any, hints: Sequence[float]) -> Dataset:
        """Change a random run of records to one landmark, to random values, or by a small step."""
        size = length(records)
        count = min(size, int((2 * size) ** rng.random()))
        start, kind = rng.integers(size - count + 1), rng.integers(4)
        before, run, after = (
            take(records, rows) for rows in np.split(np.arange(size), [start, start + count])
        )
        if kind == 0:
            marks = self._record._landmarks(hints)
            run = take(marks, np.full(count, rng.integers(length(marks))))
        else:
            run = self._record._random(rng, count) if kind == 1 else self._record._nudged(rng, run)
        return concatenate(before, run, after)

    def _ascended(self, pair: Pair, gradients: Pair) -> Pair:
        rows = changed_rows(pair)
        (shared, in_a), (_, in_b) = cut(pair, rows)
        (rest_a, up_a), (rest_b, up_b) = cut(gradients, rows)
        shared = self._record._moved(
            shared, ascent_step(map_columns(np.subtract, rest_a, rest_b), rest_b)
        )
        in_a = self._record._moved(in_a, ascent_step(up_a, up_a))
        in_b = self._record._moved(in_b, ascent_step(map_columns(np.negative, up_b), up_b))
        return inserted(shared, rows.start, in_a, in_b)

    def _tied(self, pair: Pair, gradients: Pair) -> Pair:
        rows = changed_rows(pair)
        on_a, on_b = cut(gradients, rows)
        shared = map_columns(np.add, on_a.shared, on_b.shared)
        return inserted(shared, rows.start, on_a.own, on_b.own)

    def _stepped(self, pair: Pair, steps: Pair) -> Pair:
        ends = take(self._record._landmarks(()), slice(2))

        def scaled(step: np.ndarray, column: np.ndarray, ends: np.ndarray) -> np.ndarray:
            if column.dtype.kind != "f":
                return step
            # An unbounded range has no width, so there a value moves by its own size.
            width = float(np.ptp(ends))
            return step * (width if width < FAR else np.fmin(1 + 3 * np.abs(column), width))

        return Pair(
            *(
                self._record._moved(dataset, map_columns(scaled, step, dataset, ends))
                for dataset, step in zip(pair, steps, strict=True)
            )
        )

    def _regrouped(self, rng: np.random.Generator, pair: Pair) -> list[Pair]:
        changed = changed_rows(pair)
        (shared, in_a), (_, in_b) = cut(pair, changed)
        size = length(shared)
        if size < 2:
            return []
        points = np.hstack([column.reshape(size, -1) for column in columns(shared)]).astype(float)

        def by_distance(start: int) -> np.ndarray:
            return np.argsort(np.abs(points - points[start]).sum(axis=1), kind="stable")

        first = int(rng.integers(size))
        furthest, pairs = int(by_distance(first)[-1]), []
        for count, (source, target) in itertools.product(
            (1, 3), ((first, furthest), (furthest, first))
        ):
            rows = np.arange(size)
            rows[by_distance(target)[: min(count, size - 1)]] = source
            pairs.append(inserted(take(shared, rows), changed.start, in_a, in_b))
        return pairs

    def _canaries(
        self, rng: np.random.Generator, room: ReleaseSize, others: Dataset | None = None
    ) -> Canaries:
        record = self._record
        # A histogram has a number for each category, and a canary takes two of those.
        is_histogram = record._count == room.numbers
        are_pooled = is_histogram or not (self._replaces and room.has_rows)
        fitting = room.numbers // 2 if is_histogram else room.numbers
        count = max(1, min(fitting, self.n if others is None else self.n // 2))
        count = count if self._replaces else min(count, self.n - self.min_n)
        heads, tails = record._rivals(rng, count, are_pooled=are_pooled)
        rest = take(record._blank(), np.zeros(self.n, int)) if others is None else others
        on_heads, on_tails = record._places(heads), record._places(tails)
        return Canaries(
            heads,
            tails,
            take(rest, slice(count, None)),
            drops_tails=not self._replaces,
            places=None if on_heads is None else np.array([on_heads, on_tails]),
            wording="records is one of two candidates"
            if self._replaces
            else "records is present or absent",
        )

    def _count_pairs(self, *, unordered: bool = False) -> float:
        kinds = self._record._count
        if kinds > 1e6 or self.n > 1000:
            return math.inf
        kinds = int(kinds)
        shared = math.comb(self.n + kinds - 2, kinds - 1) if unordered else kinds ** (self.n - 1)
        changes = kinds**2 if self._replaces else 4 * kinds
        positions = 1 if unordered and self._replaces else self.n
        count = shared * changes * positions
        return count if count * self.n < 30_000_000 else math.inf

    def _listing(self, *, unordered: bool = False) -> Listing:
        kinds = range(int(self._record._count))

        def datasets_of(size: int) -> list[tuple[int, ...]]:
            if unordered:
                return list(itertools.combinations_with_replacement(kinds, size))
            return list(itertools.product(kinds, repeat=size))

        sizes = [self.n] if self._replaces else range(self.min_n, self.n + 1)
        by_size = [datasets_of(size) for size in sizes]
        number = {rows: index for index, rows in enumerate(itertools.chain(*by_size))}
        pairs: list[tuple[int, ...]] = []
        for size in (size - 1 for size in (sizes if self._replaces else sizes[1:])):
            for shared in datasets_of(size):
                for at in [size] if unordered else range(size + 1):
                    grown = [(*shared[:at], kind, *shared[at:]) for kind in kinds]
                    found = [number[tuple(sorted(rows)) if unordered else rows] for rows in grown]
                    if self._replaces:
                        pairs += itertools.permutations(found, 2)
                    else:
                        pairs += [(index, number[shared]) for index in found]
                        pairs += [(number[shared], index) for index in found]
        records = self._record._all()
        stacks = [take(records, np.array(group, dtype=int)) for group in by_size]
        return Listing(stacks, np.unique(np.array(pairs or [(0, 0)]), axis=0))

    def _in_order(self, pair: Pair) -> Pair:
        return pair if self._are_neighbours(pair) else shared_first(pair)

    def _difference(self, pair: Pair) -> str:
        longer, shorter = sorted(pair, key=length, reverse=True)
        rows = differing(*pair).tolist() if self._replaces else missing_rows(longer, shorter)
        rows = rows or [length(longer) - 1]
        others = take(longer, np.delete(np.arange(length(longer)), rows))

        def shown(dataset: Dataset, chosen: list[int] = rows) -> str:
            return format_value(as_data(take(dataset, chosen if chosen[1:] else (chosen[0], ...))))

        which = f"records {format_value(rows)} are" if rows[1:] else f"record {rows[0]} is"
        if self._replaces:
            change = f"{which} {shown(pair.a)} in a and {shown(pair.b)} in b"
        else:
            has, lacks = "ab" if longer is pair.a else "ba"
            change = f"{which} {shown(longer)} in {has} and absent from {lacks}"
        count = length(others)
        if count == 0:
            return change if self._replaces else f"{change}, which is empty"
        if count == 1:
            return f"{change}; the other record is {shown(others, [0])}"
        if differing(others, take(others, [0] * count)).size == 0:
            return f"{change}; the other {count:,} are all {shown(others, [0])}"
        return f"{change}; the other {count:,} are {format_value(as_data(others))}"
