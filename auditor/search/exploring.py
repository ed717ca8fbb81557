"""Finds pairs of neighbours at which the program changes what it does, as a fuzzer would.

A leak away from the corners lies where a test of the data turns, or at a size of dataset for which
Python builds another program. The pairs are only candidates, so no guarantee rests on them.
"""

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from auditor.backends.branches import FORM, Outcomes, outcomes_of
from auditor.backends.compiled import CompiledRunner
from auditor.backends.remote import BlackBoxRunner, NoAnswer
from auditor.cutoff import require_time
from auditor.job import Job
from auditor.program.interpreter import NO_DERIVATIVE
from auditor.program.ir import Op, Program, all_steps
from auditor.program.tracing import NotTraceable
from auditor.search.margins import Probe, probe_of
from auditor.search.pairs import budget_multiple, notable_sizes, work_per_dataset
from auditor.spec.datasets import (
    Dataset,
    Pair,
    columns,
    concatenate,
    from_columns,
    length,
    split_public,
    take,
    with_public,
    with_row,
)
from auditor.spec.domain import interleave
from auditor.spec.records import Records

# At the default budget, so many datasets are tried at most, and they hold so many numbers in all.
_MOST_TURNS, _WORK = 1500, 50_000_000
_SHARE_OF_STARTS, _MOST_PAIRS = 0.15, 32
# A black box gets this share of its calls and so long, and fewer starts if its source has no test.
_SHARE_OF_CALLS, _LEAST_CALLS, _MOST_SECONDS, _STARTS_FOR_FORMS = 0.01, 100, 2.0, 24
# A step along a margin's slope is one of these multiples of the distance to its zero.
_OVERSHOOTS = (1.0, 1.001, 1.1, 2.0)
# A step goes this much further, so that rounding does not decide the test. Only the last share of
# the steps stop at the zero itself, as an equality needs.
_PAST_THE_EDGE, _SHARE_OF_EXACT = 1e-9, 0.2


def explored_pairs(job: Job) -> list[Pair]:
    """Return the pairs that are worth scoring, the most unusual first."""
    runner, records = job.runner, job.domain._private
    if type(records) is not Records:
        return []
    job.stage = "exploring"
    # A stream of its own leaves the rest of the search as it is, if nothing is found.
    rng, program, found = job.rng.spawn(1)[0], runner.typical_program, list[Iterator[Pair]]()
    if isinstance(runner, BlackBoxRunner):
        with suppress(NoAnswer):  # The runner's notes say why.
            found.append(_BoxExplorer(job, records, rng).run())
    elif isinstance(runner, CompiledRunner):
        found.append(_at_odd_sizes(job, runner, records, rng))
        if program and (probe := probe_of(program)):
            with suppress(*NO_DERIVATIVE):
                found.append(_ModelExplorer(job, records, rng, probe).run())
    pairs = {x.unordered_key: x for x in interleave(*found) if job.domain._are_neighbours(x)}
    return list(pairs.values())[: int(_MOST_PAIRS * budget_multiple(job) ** 0.5)]


class _Explorer(ABC):
    """An explorer keeps a dataset for each outcome of each test, and seeks those that it lacks."""

    def __init__(self, job: Job, records: Records, rng: np.random.Generator) -> None:
        self._job, self._rng, self._typical = job, rng, job.domain._typical()
        self._domains: list[Any] = [records, getattr(job.domain, "public", None)]
        self._turns = budget_multiple(job) * min(_MOST_TURNS, _WORK // work_per_dataset(job))
        # These are by test, and then by outcome: the first dataset that gave it, and how many did.
        self._examples: dict[tuple[Hashable, bool], Dataset] = {}
        self._counts: Counter[tuple[Hashable, bool]] = Counter()
        # For a test that has gone one way only, this is the margin nearest to 0, and its dataset.
        self._nearest: dict[Hashable, tuple[float, Dataset]] = {}

    @abstractmethod
    def _outcomes(self, dataset: Dataset) -> Outcomes:
        """Run the tests that read the data and no noise."""

    @abstractmethod
    def _slopes(self, dataset: Dataset, test: Any, margin: float) -> list[np.ndarray]:
        """Give the gradient of a test's margin in each column, or its part along some direction."""

    def _goes_on(self, turn: int) -> bool:
        return not self._job.budget.is_late(0.15)

    def run(self) -> Iterator[Pair]:
        for turn in itertools.takewhile(self._goes_on, range(int(self._turns))):
            if turn < _SHARE_OF_STARTS * self._turns:
                self._keep(self._start())
            elif self._nearest:
                past = _PAST_THE_EDGE * (turn < (1 - _SHARE_OF_EXACT) * self._turns)
                self._steer(list(self._nearest)[turn % len(self._nearest)], past)
        counts = self._counts
        turned = [each for each in counts if (each[0], not each[1]) in counts]
        rarest = dict(sorted(turned, key=lambda each: -counts[each]))
        # Of two that are equally rare, the later test is nearer to the release.
        ranked = sorted(rarest.items(), key=lambda each: -counts[each])[::-1][:_MOST_PAIRS]
        affordable = itertools.takewhile(lambda _: self._can_bisect(), ranked)
        return iter([pair for each in affordable for pair in self._pairs_at(*each)])

    def _can_bisect(self) -> bool:
        return True

    def _keep(self, dataset: Dataset) -> None:
        for test, (outcome, margin) in self._outcomes(dataset).items():
            self._examples.setdefault((test, outcome), dataset)
            self._counts[test, outcome] += 1
            if (test, not outcome) in self._examples:
                self._nearest.pop(test, None)
            elif test not in self._nearest or _size(margin) <= _size(self._nearest[test][0]):
                self._nearest[test] = margin, dataset

    def _start(self) -> Dataset:
        hints, parts = self._job.runner.hints, split_public(self._typical)
        sized = zip(self._domains, parts, strict=True)
        return with_public(
            *(x and x._random_dataset(self._rng, length(y), hints) for x, y in sized)
        )

    def _steer(self, test: Hashable, past: float) -> None:
        """Step along the test's slope to where it would turn, or else change records at random."""
        rng, (margin, dataset) = self._rng, self._nearest[test]
        if rng.random() < 0.5:
            with np.errstate(all="ignore"):
                slopes = self._slopes(dataset, test, margin)
                slopes = [np.nan_to_num(x, posinf=0.0, neginf=0.0) for x in slopes]
                size = rng.choice(_OVERSHOOTS) * abs(margin) + past
                size /= (-1 if (test, True) in self._examples else 1) * sum(
                    (x**2).sum() for x in slopes
                )
                steps = [size * x for x in slopes]
            if all(np.isfinite(step).all() for step in steps):
                return self._keep(self._moved(dataset, steps))
        return self._keep(self._mutated(dataset, margin))

    def _moved(self, dataset: Dataset, steps: list[np.ndarray]) -> Dataset:
        parts = split_public(dataset), split_public(from_columns(dataset, steps))
        moves = zip(self._domains, *parts, strict=True)
        return with_public(*(x and x._record._moved(part, step) for x, part, step in moves))

    def _mutated(self, dataset: Dataset, margin: float) -> Dataset:
        parts = list(split_public(dataset))
        at = 0 if parts[1] is None else int(self._rng.integers(2))
        if length(parts[at]):
            parts[at] = self._domains[at]._varied(self._rng, parts[at], self._job.runner.hints)
        return with_public(*parts)

    def _pairs_at(self, test: Hashable, outcome: bool) -> Iterator[Pair]:
        """Yield neighbours between which a test turns, and some on which it has this outcome."""
        inside, public = split_public(self._examples[test, outcome])
        outside = split_public(self._examples[test, not outcome])[0]

        def mixed(rows: int) -> Dataset:
            return concatenate(take(outside, slice(rows)), take(inside, slice(rows, None)))

        low, high = 0, max(length(inside), length(outside))
        while high - low > 1:
            middle = (low + high) // 2
            seen = self._outcomes(with_public(mixed(middle), public)).get(test)
            low, high = (middle, high) if seen and seen[0] == outcome else (low, middle)
        records, last = self._domains[0], length(inside) - 1
        found = [(Pair(mixed(low), mixed(high)), low)]
        if last >= 0:
            ends = (take(records._record._landmarks(()), [end]) for end in (0, 1))
            found.append((Pair(*(with_row(inside, last, x) for x in ends)), last))
        for pair, row in found:
            pairs = [pair]
            if not records._replaces and length(pair.a) == length(pair.b) > row:
                rest = take(pair.a, np.delete(np.arange(length(pair.a)), row))
                pairs = [Pair(side, rest) for side in pair]
            yield from (Pair(*(with_public(side, public) for side in own)) for own in pairs)


class _ModelExplorer(_Explorer):
    def __init__(self, job: Job, records: Records, rng: np.random.Generator, probe: Probe) -> None:
        super().__init__(job, records, rng)
        self._probe = probe

    def _outcomes(self, dataset: Dataset) -> Outcomes:
        require_time()
        outcomes, margins = (np.asarray(x).tolist() for x in self._probe.run(columns(dataset)))
        return dict(enumerate(zip(outcomes, margins, strict=True)))

    def _slopes(self, dataset: Dataset, test: int, margin: float) -> list[np.ndarray]:
        return [np.asarray(x) for x in self._probe.slopes(columns(dataset), test)]


class _BoxExplorer(_Explorer):
    """This explorer of a black box also changes the size, and takes each form for a test."""

    def __init__(self, job: Job, records: Records, rng: np.random.Generator) -> None:
        super().__init__(job, records, rng)
        self._calls = _SHARE_OF_CALLS * job.budget.planned
        self._turns = min(self._turns, self._calls / 2) * (self._calls >= _LEAST_CALLS)
        self._sizes = [records.n, *([] if records._replaces else notable_sizes(job, records))]
        self._seconds, self._is_timed = _MOST_SECONDS * budget_multiple(job), False
        self._noisy: set[Hashable] = set()
        self._forms: list[Hashable] = []

    def _goes_on(self, turn: int) -> bool:
        has_tests = any(test not in self._forms for test, _ in self._examples)
        is_worthwhile = has_tests or turn < _STARTS_FOR_FORMS
        return is_worthwhile and min(self._calls, self._seconds) > 0 and super()._goes_on(turn)

    def _can_bisect(self) -> bool:
        return self._calls > -_LEAST_CALLS and self._seconds > -_MOST_SECONDS

    def _called(self, dataset: Dataset, seed: int) -> Outcomes:
        job, started = self._job, time.monotonic()
        assert isinstance(job.runner, BlackBoxRunner)
        require_time()
        found: Outcomes = job.runner.call_once(outcomes_of, dataset, seed)
        # The first call starts a process, and makes a plain call too.
        job.spend(1 if self._is_timed else 2)
        self._seconds -= (time.monotonic() - started) * self._is_timed
        self._calls, self._is_timed = self._calls - 1, True
        return found

    def _outcomes(self, dataset: Dataset) -> Outcomes:
        found = self._called(dataset, 0)
        new = (x for x, (outcome, _) in found.items() if (x, outcome) not in self._examples)
        if not self._noisy.issuperset(new):
            again = self._called(dataset, int(self._rng.integers(1, 2**31)))
            self._noisy |= {x for x in found | again if repr(found.get(x)) != repr(again.get(x))}
        for test in found.keys() - self._noisy - set(self._forms):
            if isinstance(test, tuple) and test[0] == FORM and len(self._forms) < _MOST_PAIRS:
                self._forms.append(test)
        found = dict.fromkeys(self._forms, (False, -1.0)) | found
        for test in self._noisy & self._nearest.keys():
            del self._nearest[test]
        return {test: seen for test, seen in found.items() if test not in self._noisy}

    def _slopes(self, dataset: Dataset, test: Hashable, margin: float) -> list[np.ndarray]:
        rng, share = self._rng, self._rng.random() ** 2
        reals = [x if x.dtype.kind == "f" else np.zeros(x.shape) for x in columns(dataset)]
        nudges = [
            1e-6 * (1 + np.abs(x)) * rng.choice([-1, 1], x.shape) * (rng.random(x.shape) < share)
            for x in reals
        ]
        near = self._moved(dataset, nudges)
        moves = [
            y - x if y.dtype.kind == "f" else x for x, y in zip(reals, columns(near), strict=True)
        ]
        rise = self._called(near, 0).get(test, (False, margin))[1] - margin
        return [rise * x / sum((x**2).sum() for x in moves) for x in moves]

    def _start(self) -> Dataset:
        private, public = split_public(super()._start())
        return with_public(self._resized(private, int(self._rng.choice(self._sizes))), public)

    def _mutated(self, dataset: Dataset, margin: float) -> Dataset:
        (private, public), records, rng = split_public(dataset), self._domains[0], self._rng
        if records._replaces or rng.random() < 0.6:
            return super()._mutated(dataset, margin)
        # The margin of a test of the size says how far to go.
        change = rng.choice([-1, 1]) * rng.choice([1, math.ceil(min(_size(margin), records.n))])
        size = int(np.clip(length(private) + change, records.min_n, records.n))
        return with_public(self._resized(private, size), public)

    def _resized(self, private: Dataset, size: int) -> Dataset:
        if not length(private):
            return self._domains[0]._random_dataset(self._rng, size, ())
        return take(private, np.arange(-size, 0) % length(private))


def _size(margin: float) -> float:
    return math.inf if math.isnan(margin) else abs(margin)


def _at_odd_sizes(
    job: Job, runner: CompiledRunner, records: Records, rng: np.random.Generator
) -> Iterator[Pair]:
    """Yield pairs whose two sizes give programs that differ in a part that is usually alike."""
    if records._replaces or runner.is_slow_to_compile:
        return
    forms: dict[int, Any] = {}
    for size in notable_sizes(job, records):
        if job.budget.is_late(0.1):
            break
        with suppress(NotTraceable):
            forms[size] = _form(runner.traced(_pair_of_size(job, records, size, rng).a))
    # A size of 0 or 1 often has a program of its own, and the domain's seeds try those.
    steps = {n: (forms[n - 1], forms[n]) for n in forms if n - 1 in forms and n > 2}
    parts = {part for form in forms.values() for part in form}
    changes = {x: [n for n, (a, b) in steps.items() if a.get(x) != b.get(x)] for x in parts}
    odd = [sizes for sizes in changes.values() if len(sizes) < len(steps)]
    for size in dict.fromkeys(itertools.chain(*sorted(odd, key=lambda x: (len(x), x)))):
        yield _pair_of_size(job, records, size, rng)


def _pair_of_size(job: Job, records: Records, size: int, rng: np.random.Generator) -> Pair:
    """Make a dataset of this size that ends with a high record, and the same without that."""
    shared, high = (
        records._random_dataset(rng, size - 1, ()),
        take(records._record._landmarks(()), [1]),
    )
    joined = partial(with_public, public=split_public(job.domain._typical())[1])
    return Pair(*map(joined, records._pair(shared, size - 1, high, high)))


def _form(traced: Any) -> dict[Any, Any]:
    """Describe a program by its operations and by each of its scalar constants."""
    if not isinstance(traced, Program):
        return {"steps": traced}
    steps = [step for step, _ in all_steps(traced.steps)]
    read = (traced.constants.get(var) for step in steps for var in step.inputs)
    scalars = [x.tobytes() for x in read if isinstance(x, np.ndarray | np.generic) and x.ndim == 0]
    names = [step.name if isinstance(step, Op) else step.site.label for step in steps]
    return {"steps": names, **dict(enumerate(scalars))}
