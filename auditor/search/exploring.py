"""Finds pairs of neighbours at which the program changes what it does, as a fuzzer would.

A leak away from the corners lies where a test of the data turns, or at a size of dataset for which
Python builds another program. The pairs are only candidates, so no guarantee rests on them.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.cutoff import require_time
from auditor.job import Job
from auditor.program.interpreter import NO_DERIVATIVE
from auditor.program.ir import Op, Program, all_steps
from auditor.program.tracing import NotTraceable
from auditor.search.margins import Probe, probe_of
from auditor.search.pairs import budget_multiple, work_per_dataset
from auditor.spec.datasets import (
    Dataset,
    Pair,
    columns,
    concatenate,
    from_columns,
    length,
    map_columns,
    split_public,
    take,
    with_public,
    with_row,
)
from auditor.spec.domain import interleave
from auditor.spec.records import Records

# At the default budget, so many datasets are probed at most, and they hold so many numbers in all.
_MOST_PROBES, _WORK = 1500, 50_000_000
_SHARE_OF_STARTS, _MOST_PAIRS, _MOST_SIZES = 0.15, 32, 16
# A step along a margin's slope is one of these multiples of the distance to its zero.
_OVERSHOOTS = (1.0, 1.001, 1.1, 2.0)
# A step goes this much further, so that rounding does not decide the test. Only the last share of
# the steps stop at the zero itself, as an equality needs.
_PAST_THE_EDGE, _SHARE_OF_EXACT = 1e-9, 0.2


def explored_pairs(job: Job) -> list[Pair]:
    """Return the pairs that are worth scoring, the most unusual first."""
    runner, records = job.runner, job.domain._private
    if not (isinstance(runner, CompiledRunner) and type(records) is Records):
        return []
    job.stage = "exploring"
    # A stream of its own leaves the rest of the search as it is, if nothing is found.
    rng, program = job.rng.spawn(1)[0], runner.typical_program
    found = [_at_odd_sizes(job, runner, records, rng)]
    if program and (probe := probe_of(program)):
        with suppress(*NO_DERIVATIVE):
            found.append(_Explorer(job, records, probe, rng).run())
    pairs = {x.unordered_key: x for x in interleave(*found) if job.domain._are_neighbours(x)}
    return list(pairs.values())[: int(_MOST_PAIRS * budget_multiple(job) ** 0.5)]


class _Probed(NamedTuple):
    outcomes: np.ndarray
    margins: np.ndarray
    slopes: list[np.ndarray]


class _Explorer:
    """An explorer keeps a dataset for each outcome of each test, and seeks those that it lacks."""

    def __init__(self, job: Job, records: Records, probe: Probe, rng: np.random.Generator) -> None:
        self._job, self._probe, self._rng = job, probe, rng
        self._domains: list[Any] = [records, getattr(job.domain, "public", None)]
        # These are by test, and then by outcome: the first dataset that gave it, and how many did.
        self._examples: dict[tuple[int, bool], Dataset] = {}
        self._counts: dict[tuple[int, bool], int] = {}
        # For a test that has gone one way only, this is the dataset with the least margin.
        self._nearest: dict[int, tuple[float, Dataset]] = {}

    def run(self) -> Iterator[Pair]:
        job, typical = self._job, self._job.domain._typical()
        probes = int(budget_multiple(job) * min(_MOST_PROBES, _WORK // work_per_dataset(job)))
        for turn in range(probes):
            if turn < _SHARE_OF_STARTS * probes:
                self._keep(self._start(typical))
            elif self._nearest:
                past = _PAST_THE_EDGE * (turn < (1 - _SHARE_OF_EXACT) * probes)
                self._steer(list(self._nearest)[turn % len(self._nearest)], past)
            if job.budget.is_late(0.15):
                break
        turned = [each for each in self._counts if (each[0], not each[1]) in self._counts]
        rarest = dict(sorted(turned, key=lambda each: -self._counts[each]))
        ranked = sorted(rarest.items(), key=lambda each: (self._counts[each], -each[0]))
        return iter([pair for each in ranked[:_MOST_PAIRS] for pair in self._pairs_at(*each)])

    def _probed(self, dataset: Dataset, test: int = 0) -> _Probed:
        require_time()
        outcomes, margins, slopes = self._probe(columns(dataset), test)
        return _Probed(np.asarray(outcomes), np.asarray(margins), [*map(np.asarray, slopes)])

    def _keep(self, dataset: Dataset) -> None:
        found = self._probed(dataset)
        distances = np.nan_to_num(np.abs(found.margins), nan=np.inf).tolist()
        for test, outcome in enumerate(found.outcomes.tolist()):
            self._examples.setdefault((test, outcome), dataset)
            self._counts[test, outcome] = self._counts.get((test, outcome), 0) + 1
            if (test, not outcome) in self._examples:
                self._nearest.pop(test, None)
            elif test not in self._nearest or distances[test] <= self._nearest[test][0]:
                self._nearest[test] = distances[test], dataset

    def _start(self, like: Dataset) -> Dataset:
        parts = zip(self._domains, split_public(like), strict=True)
        return with_public(*(x and _varied(x, length(part), self._rng) for x, part in parts))

    def _steer(self, test: int, past: float) -> None:
        """Step along the test's slope to where it would turn, or else change records at random."""
        rng, dataset = self._rng, self._nearest[test][1]
        parts = list(split_public(dataset))
        if rng.random() < 0.5 and (step := self._newton_step(dataset, test, past)) is not None:
            moves = zip(self._domains, parts, split_public(step), strict=True)
            parts = [x and x._record._moved(part, move) for x, part, move in moves]
        else:
            at = 0 if parts[1] is None else int(rng.integers(2))
            parts[at] = self._domains[at]._varied(rng, parts[at], self._job.runner.hints)
        self._keep(with_public(*parts))

    def _newton_step(self, dataset: Dataset, test: int, past: float) -> Dataset | None:
        found = self._probed(dataset, test)
        with np.errstate(all="ignore"):
            slopes = [np.nan_to_num(x, posinf=0.0, neginf=0.0) for x in found.slopes]
            size = self._rng.choice(_OVERSHOOTS) * abs(found.margins[test]) + past
            size /= (-1 if found.outcomes[test] else 1) * sum((x**2).sum() for x in slopes)
            steps = [size * x for x in slopes]
        is_finite = all(np.isfinite(step).all() for step in steps)
        return from_columns(dataset, steps) if is_finite else None

    def _pairs_at(self, test: int, outcome: bool) -> Iterator[Pair]:
        """Yield neighbours between which a test turns, and some on which it has this outcome."""
        inside, public = split_public(self._examples[test, outcome])
        outside = split_public(self._examples[test, not outcome])[0]

        def mixed(rows: int) -> Dataset:
            return concatenate(take(outside, slice(rows)), take(inside, slice(rows, None)))

        low, high = 0, length(inside)
        while high - low > 1:
            middle = (low + high) // 2
            holds = self._probed(with_public(mixed(middle), public)).outcomes[test] == outcome
            low, high = (middle, high) if holds else (low, middle)
        records, last = self._domains[0], length(inside) - 1
        ends = (take(records._record._landmarks(()), [end]) for end in (0, 1))
        across, within = (
            Pair(mixed(low), mixed(high)),
            Pair(*(with_row(inside, last, x) for x in ends)),
        )
        for pair, row in (across, low), (within, last):
            rest = take(pair.a, np.delete(np.arange(last + 1), row))
            for own in [pair] if records._replaces else [Pair(side, rest) for side in pair]:
                yield Pair(*(with_public(side, public) for side in own))


def _varied(records: Records, size: int, rng: np.random.Generator) -> Dataset:
    """Draw a dataset that is spread out, clustered or on a line, perhaps with outliers."""
    record, kind = records._record, rng.integers(3)
    spread = record._random(rng, size)
    if kind == 0 or size == 0:
        return spread
    first, second = (take(record._random(rng, 1), np.zeros(size, int)) for _ in range(2))
    shares = rng.random(size) * (1.0 if kind == 1 else 10 ** rng.uniform(-3, -0.5))

    def towards(start: np.ndarray, end: np.ndarray) -> np.ndarray:
        is_real = start.dtype.kind == "f"
        return np.nan_to_num((shares * (end - start).T).T) if is_real else np.zeros(start.shape)

    near = record._moved(first, map_columns(towards, first, second if kind == 1 else spread))
    outliers = int(rng.choice([0, 0, 1, int(rng.integers(size + 1))]))
    return concatenate(take(near, slice(outliers, None)), take(spread, slice(outliers)))


def _at_odd_sizes(
    job: Job, runner: CompiledRunner, records: Records, rng: np.random.Generator
) -> Iterator[Pair]:
    """Yield pairs whose two sizes give programs that differ in a part that is usually alike."""
    if records._replaces or runner.is_slow_to_compile:
        return
    forms: dict[int, Any] = {}
    for size in _sizes(job, records):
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


def _sizes(job: Job, records: Records) -> list[int]:
    """List the sizes around each number in the mechanism's code and parameters, then the least."""
    setting = job.runner.setting
    code = getattr(setting.mechanism.function, "__code__", None)
    scope = getattr(setting.mechanism.function, "__globals__", {})
    named = [*setting.params.values(), *_constants(code, scope)]
    whole = [x for x in named if type(x) is int and 2 < x <= records.n]
    wanted = itertools.chain(*((x - 1, x, x + 1) for x in whole), itertools.count(records.min_n))
    inside = (
        x for x in itertools.islice(wanted, 8 * _MOST_SIZES) if records.min_n <= x <= records.n
    )
    return list(dict.fromkeys(x for x in inside if x > 1))[
        : int(_MOST_SIZES * budget_multiple(job))
    ]


def _constants(code: CodeType | None, scope: dict[str, Any]) -> Iterator[Any]:
    for value in (*code.co_consts, *map(scope.get, code.co_names)) if code else ():
        yield from _constants(value, scope) if isinstance(value, CodeType) else [value]


def _pair_of_size(job: Job, records: Records, size: int, rng: np.random.Generator) -> Pair:
    """Make a dataset of this size that ends with a high record, and the same without that."""
    shared, high = _varied(records, size - 1, rng), take(records._record._landmarks(()), [1])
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
