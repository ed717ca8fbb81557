"""Add a public sample to a private domain. It is the same on both sides of a pair."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from auditor.errors import AuditError
from auditor.spec.datasets import (
    NUMBERS_IN_MEMORY,
    Dataset,
    Pair,
    as_data,
    changed_rows,
    columns,
    differing,
    fingerprint,
    format_value,
    length,
    map_columns,
    numbers_in,
    split_public,
    take,
    with_public,
)
from auditor.spec.domain import Canaries, Domain, Listing, ReleaseSize
from auditor.spec.record_types import Columns
from auditor.spec.records import Records

_MOST_SAMPLES = 48
_DRAWS_PER_QUANTILE = 32


class WithPublic(Domain):
    """Privacy must hold for every public sample, so this domain searches over the sample too."""

    def __init__(self, private: Domain, public: Records) -> None:
        self._inner, self.public = private, public

    def __repr__(self) -> str:
        return f"{self._inner!r}, public={self.public!r}"

    @property
    def _relation(self) -> str:
        return self._inner._relation

    @property
    def _private(self) -> Domain:
        return self._inner

    def _around(self, private: Domain) -> Domain:
        return WithPublic(private, self.public)

    def part_of(self, records: Dataset) -> Dataset:
        """Return the columns of a population's records that a public sample holds."""
        assert isinstance(self._inner, Records)
        whole, wanted = self._inner._record, self.public._record
        if isinstance(whole, Columns) and isinstance(wanted, Columns):
            records = {name: records[name] for name in wanted.fields if name in records}
        elif isinstance(whole, Columns):
            same = [name for name, field in whole.fields.items() if field == wanted]
            records = records[same[0]] if len(same) == 1 else records
        cast = wanted._cast(records)
        if cast is None:
            raise AuditError(
                f"the public sample cannot be drawn from the population, whose records are "
                f"{whole!r}, and do not fit {wanted!r}. Give public= those of their columns that "
                'it holds, by name and with the same bounds, as in Records({"x": Real(0, 1)}, n=5).'
            )
        return cast

    def _are_neighbours(self, pair: Pair) -> bool:
        (private, (sample, other)), public = _split(pair), self.public
        if not all(map(public._record._contains, (sample, other))):
            return False
        size = length(sample)
        fits = size == length(other) and (
            size == public.n if public._replaces else size <= public.n
        )
        return fits and differing(sample, other).size == 0 and self._inner._are_neighbours(private)

    @cached_property
    def _spread(self) -> Dataset:
        """Return records at even quantiles of their range, which give a learner most choice."""
        n = self.public.n
        each = max(
            1, min(_DRAWS_PER_QUANTILE, NUMBERS_IN_MEMORY // (n * self.public._record._numbers))
        )
        drawn = self.public._record._random(np.random.default_rng(0), n * each)
        order = np.argsort(columns(drawn)[0].reshape(n * each, -1)[:, 0], kind="stable")
        return take(drawn, order[each // 2 :: each])

    def _samples(self, hints: Sequence[float]) -> list[Dataset]:
        """Return samples to try: `_spread`, then constant, extreme, random and clustered ones."""
        record, n, rng = self.public._record, self.public.n, np.random.default_rng(1)
        marks = record._landmarks(hints)
        constant = (take(marks, np.full(n, mark)) for mark in range(length(marks)))
        edges = itertools.chain.from_iterable(self.public._seeds(hints))
        scattered = (record._random(rng, n) for _ in itertools.count())
        clustered = (
            record._nudged(rng, take(record._random(rng, 1), np.zeros(n, int)))
            for _ in itertools.count()
        )
        turns = itertools.chain.from_iterable(
            itertools.zip_longest(constant, edges, scattered, clustered)
        )
        most = int(np.clip(NUMBERS_IN_MEMORY // numbers_in(self._spread), 4, _MOST_SAMPLES))
        found = [self._spread, *(x for x in itertools.islice(turns, 2 * most) if x is not None)]
        return list({fingerprint(sample): sample for sample in found}.values())[:most]

    def _crossed(self, pairs: Iterator[Pair], hints: Sequence[float]) -> Iterator[Pair]:
        """Combine pair i with sample j in round i·j, so that the best of each are tried most."""
        samples, kept = self._samples(hints), list[Pair]()
        for turn, pair in enumerate(itertools.chain(pairs, [None] * len(samples)), 1):
            if pair is not None:
                yield _with_sample(pair, samples[0])
                if len(kept) < len(samples) // 2:
                    kept.append(pair)
            for place, earlier in enumerate(kept, 1):
                if turn % place == 0 and 1 < turn // place <= len(samples) // place:
                    yield _with_sample(earlier, samples[turn // place - 1])

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        return self._crossed(self._inner._seeds(hints), hints)

    def _isolated_seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        return self._crossed(self._inner._isolated_seeds(hints), hints)

    def _typical(self) -> Dataset:
        return with_public(self._inner._typical(), self._spread)

    def _random_pair(
        self, rng: np.random.Generator, hints: Sequence[float], sizes: Sequence[int] = ()
    ) -> Pair | None:
        private = self._inner._random_pair(rng, hints, sizes)
        sample = self.public._random_dataset(rng, self.public.n, hints)
        return private and _with_sample(private, sample)

    def _mutated(self, rng: np.random.Generator, pair: Pair, hints: Sequence[float]) -> Pair:
        (private, (sample, _)), move = _split(pair), rng.random()
        if move < 0.5 and (moved := self._inner._mutated(rng, private, hints)):
            return _with_sample(moved, sample)
        if length(sample) == 0:
            return _with_sample(private, self._spread)
        if move > 0.85 and isinstance(self._inner, Records):
            return _with_sample(private, _with_private_record(rng, sample, private))
        return _with_sample(private, self.public._varied(rng, sample, hints))

    def _ascended(self, pair: Pair, gradients: Pair) -> Pair | None:
        private, samples = _split(pair)
        moved = self._inner._ascended(private, gradients.private)
        return moved and _with_sample(moved, samples.a)

    def _tied(self, pair: Pair, gradients: Pair) -> Pair | None:
        own, public = _split(gradients)
        tied = self._inner._tied(pair.private, own)
        return tied and _with_sample(tied, map_columns(np.add, *public))

    def _stepped(self, pair: Pair, steps: Pair) -> Pair:
        (private, samples), (own, public) = _split(pair), _split(steps)
        return _with_sample(
            self._inner._stepped(private, own), self.public._stepped(samples, public).a
        )

    def _regrouped(self, rng: np.random.Generator, pair: Pair) -> list[Pair]:
        private, samples = _split(pair)
        return [_with_sample(each, samples.a) for each in self._inner._regrouped(rng, private)]

    def _count_pairs(self, *, unordered: bool = False) -> float:
        kinds, n = self.public._record._count, self.public.n
        if n * math.log2(kinds) > 24:
            return math.inf
        samples = kinds**n if self.public._replaces else sum(kinds**k for k in range(n + 1))
        return samples * self._inner._count_pairs(unordered=unordered)

    def _listing(self, *, unordered: bool = False) -> Listing:
        """List every private pair with every public sample, in every order of its records."""
        private, stacks, pairs, start = self._inner._listing(unordered=unordered), [], [], 0
        sizes = np.array([length(stack) for stack in private.stacks])
        owners = np.repeat(np.arange(sizes.size), sizes)
        for samples in self.public._listing().stacks:
            count = length(samples)
            for stack in private.stacks:
                which, own = np.divmod(np.arange(count * length(stack)), length(stack))
                stacks.append(with_public(take(stack, own), take(samples, which)))
            # This is the index of each joined dataset, by public sample and private dataset.
            numbers = start + np.arange(owners.size) + np.arange(count)[:, None] * sizes[owners]
            numbers += (count - 1) * (sizes.cumsum() - sizes)[owners]
            pairs.append(numbers[:, private.pairs].reshape(-1, 2))
            start += numbers.size
        return Listing(stacks, np.concatenate(pairs))

    def _in_order(self, pair: Pair) -> Pair:
        private, samples = _split(pair)
        return _with_sample(self._inner._in_order(private), samples.a)

    def _canaries(
        self, rng: np.random.Generator, room: ReleaseSize, others: Dataset | None = None
    ) -> Canaries | None:
        canaries = self._inner._canaries(rng, room, others)
        if canaries is None:
            return None
        caveats = filter(None, (canaries.caveat, "one public sample was tried"))
        return replace(canaries, public=self._spread, caveat="; ".join(caveats))

    def _difference(self, pair: Pair) -> str:
        private, samples = _split(pair)
        shown = format_value(as_data(samples.a))
        return f"{self._inner._difference(private)}; the public sample is {shown}"


def _split(pair: Pair) -> tuple[Pair, Pair]:
    """Split a pair into its private datasets and its public samples."""
    private, public = zip(*map(split_public, pair), strict=True)
    return Pair(*private), Pair(*public)


def _with_sample(pair: Pair, sample: Dataset) -> Pair:
    return Pair(with_public(pair.a, sample), with_public(pair.b, sample))


def _with_private_record(rng: np.random.Generator, sample: Dataset, private: Pair) -> Dataset:
    """Copy a private record that changes into the sample, in the columns of like shape and kind."""
    sides = [side for side in private if length(side) == max(map(length, private))]
    record = take(sides[rng.integers(len(sides))], changed_rows(private).start)
    row = rng.integers(length(sample))

    def copied(column: np.ndarray) -> np.ndarray:
        kind = column.shape[1:], column.dtype.kind
        alike = [value for value in columns(record) if (value.shape, value.dtype.kind) == kind]
        column = column.copy()
        if alike:
            column[row] = alike[rng.integers(len(alike))]
        return column

    return map_columns(copied, sample)
