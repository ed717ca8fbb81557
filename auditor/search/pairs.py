"""Searches a domain for its worst pair, by hill climbing on any score.

The candidates are the best pairs of other variants, the domain's seeds, the pairs that exploring
found, canaries found by gradient ascent on the separation of the two releases, and then mutations
of the best pairs so far.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.backends.compiled import CompiledRunner
from auditor.job import Job
from auditor.program.interpreter import NO_DERIVATIVE, compiled
from auditor.program.ir import Draw, Op, Program, Step, rewritten
from auditor.program.noise import draw_noise, entries_from, expanded
from auditor.program.primitives import is_linear
from auditor.program.survey import cost_of
from auditor.spec.datasets import (
    Dataset,
    Pair,
    changed_rows,
    columns,
    from_columns,
    length,
    map_columns,
    numbers_in,
    split_public,
)
from auditor.spec.domain import interleave
from auditor.spec.records import Records

_SHARE_FOR_SEEDS = 0.7
_NUMBERS_IN_KEPT_PAIRS = 20_000_000
_DATASET_WORK = 400_000_000
_MOST_REPEATS, _MOST_SIZES = 200, 16

_ASCENTS, _ASCENT_STEPS, _MOST_ASCENT_RUNS = 2, 30, 32
# The backward pass holds every number that the runs computed.
_MOST_DIFFERENTIATED = 2**24
# Seeds and mutations cover records of fewer numbers than this, and need no compilation.
_LEAST_NUMBERS = 4


class Scored(NamedTuple):
    score: float
    pair: Pair


class Found(NamedTuple):
    """A search keeps the best pairs by falling score, and the earliest in the order tried.

    Pairs whose scores agree to the search's relative resolution are likely to be equivalent, so the
    first of them stands for all.
    """

    best: list[Scored]
    earliest: list[Scored]

    @property
    def pairs(self) -> list[Pair]:
        """The distinct pairs are taken from the two lists in turn."""
        return list({id(scored.pair): scored.pair for scored in interleave(*self)}.values())


def budget_multiple(job: Job) -> float:
    """Return how many times the default runs the job has planned, and at least 1."""
    return max(1.0, job.budget.planned / job.runner.default_runs)


def work_per_dataset(job: Job) -> int:
    """Count the numbers that it takes to build one more dataset, and to start running on it."""
    return job.runner.dataset_work + 8 * numbers_in(job.domain._typical())


def affordable_pairs(job: Job, wanted: int) -> int:
    """Return how many pairs to try, which is under `wanted` if each is costly to build and run."""
    affordable = budget_multiple(job) * _DATASET_WORK / (work_per_dataset(job) + 1)
    return min(wanted, max(12, int(affordable)))


def notable_sizes(job: Job, records: Records) -> list[int]:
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


def varied_pairs(job: Job, rng: np.random.Generator) -> Iterator[Pair]:
    """Yield random pairs away from the corners, without end if the domain has any."""
    records, is_free = job.domain._private, job.runner.setting.mechanism.is_black_box
    # A model would be compiled again for each further size.
    sizes = notable_sizes(job, records) if is_free and isinstance(records, Records) else []
    failures = 0
    while failures < _MOST_REPEATS and (
        pair := job.domain._random_pair(rng, job.runner.hints, sizes)
    ):
        failures += 1
        if job.domain._are_neighbours(pair) and all(map(job.runner.can_run, pair)):
            failures = 0
            yield pair


def climb(
    job: Job,
    score: Callable[[Pair], float | None],
    most: float,
    *,
    time_share: float,
    resolution: float,
) -> Found:
    """Score up to `most` pairs, without regard to their order. A score of None ends the search."""
    keep = max(2, min(16, _NUMBERS_IN_KEPT_PAIRS // (2 * numbers_in(job.domain._typical()) + 1)))
    found = Found([], [])
    most += len(job.leads.within(job.domain)) + len(job.leads.explored)
    for tried, pair in enumerate(_candidates(job, found.best, most), 1):
        value = score(pair)
        if value is None:
            break
        job.note_pair(pair)
        for ranking in found:
            if not any(math.isclose(value, other.score, rel_tol=resolution) for other in ranking):
                ranking.append(Scored(value, pair))
        found.best.sort(key=lambda scored: -scored.score)
        del found.best[keep:], found.earliest[keep:]
        if tried >= most or value == math.inf or (tried > 1 and job.budget.is_late(time_share)):
            break
    return found


def _candidates(job: Job, best: list[Scored], most: float) -> Iterator[Pair]:
    """Yield new pairs of neighbours. The caller updates `best` between them."""
    leads, seen, repeats = job.leads.within(job.domain), set(), 0
    usual = itertools.chain(leads, job.domain._seeds(job.runner.hints))
    seeds = interleave(usual, job.leads.explored)
    canaries = (ascended_canary(job, best[k].pair) for k in range(_ASCENTS) if k < len(best))
    for step in itertools.count():
        pair = next(seeds, None) if step < _SHARE_FOR_SEEDS * most or not best else None
        if pair is None and best:
            pair = next(canaries, None)
        if pair is None and best:
            parent = best[min(len(best), job.rng.geometric(0.6)) - 1].pair
            pair = job.domain._mutated(job.rng, parent, job.runner.hints)
        pair = pair or next(seeds, None)
        if pair is None or repeats > _MOST_REPEATS:
            return
        key = hash(pair.unordered_key)
        repeats += 1
        if (
            key not in seen
            and job.domain._are_neighbours(pair)
            and all(map(job.runner.can_run, pair))
        ):
            seen.add(key)
            repeats = 0
            yield pair


def ascended_canary(job: Job, pair: Pair, *, only_rows: np.ndarray | None = None) -> Pair | None:
    """Move a pair's differing records by gradient ascent, so that its releases separate most.

    Given `only_rows`, it moves the mean of just those rows of the release, and leaves b as it is.
    It returns None if the ascent does not apply, or finds nothing better.
    """
    runner = job.runner
    if not (isinstance(runner, CompiledRunner) and isinstance(job.domain._private, Records)):
        return None
    programs = runner.matching_programs(pair)
    if programs is None:
        return None
    on_a, on_b = programs
    private = pair.private
    real = sum(np.prod(c.shape[1:]) for c in columns(private.a) if c.dtype.kind == "f")
    cost = cost_of(on_a)
    runs = min(_MOST_ASCENT_RUNS, (_MOST_DIFFERENTIATED - cost.per_dataset) // cost.per_run)
    if (
        real < _LEAST_NUMBERS
        or runs < 1
        or job.budget.left < 20 * _ASCENT_STEPS * _MOST_ASCENT_RUNS
    ):
        return None
    seed, rows, longest = job.fresh_seed(), changed_rows(private), max(map(length, pair))
    noise = [draw_noise(program, seed, 0, runs) for program in (on_a, on_b)]
    scaling_runs = max(4, min(8 * _MOST_ASCENT_RUNS, _MOST_DIFFERENTIATED // on_b.structure.rows))
    job.spend(scaling_runs)
    weights = np.tile(precisions(runner.run(pair.b, seed, scaling_runs))[1:], (2, 1))
    if only_rows is not None:
        weights *= np.outer([1, 0], np.isin(np.arange(1, on_b.structure.rows), only_rows))

    def measured(candidate: Pair) -> tuple[float, list[Dataset]]:
        job.spend(2 * runs)
        value, slopes = _separation_with_gradients(on_a, on_b)(
            *map(columns, candidate), *noise, weights
        )
        is_free = length(pair.a) == longest, length(pair.b) == longest and only_rows is None
        sides = zip(candidate, slopes, is_free, strict=True)
        return float(value), [
            uphill(side, own, rows if free else slice(0)) for side, own, free in sides
        ]

    try:
        (highest, upward), best, size = measured(pair), pair, 1.0
    except NO_DERIVATIVE:
        return None
    for _ in range(_ASCENT_STEPS):
        steps = Pair(*(map_columns(partial(np.multiply, size), side) for side in upward))
        moved = job.domain._stepped(best, steps)
        value, slopes = measured(moved)
        if value > highest * (1 + 1e-6):
            highest, upward, best, size = value, slopes, moved, min(3 * size, 1e4)
        else:
            size /= 5
        if size < 1e-3 or job.budget.is_late(0.5):
            break
    return None if best is pair or not job.domain._are_neighbours(best) else best


def precisions(releases: np.ndarray) -> np.ndarray:
    """Return one over each row's variance, or 0 for a row that has none."""
    with np.errstate(all="ignore"):
        inverse = 1 / releases.var(axis=1)
    return np.where(inverse < 1e200, inverse, 0.0)


def uphill(dataset: Dataset, slopes: list[np.ndarray], rows: slice) -> Dataset:
    """Return a step of length 1 in each real, private column of these rows, and 0 elsewhere."""
    steps = [np.zeros(column.shape) for column in columns(dataset)]
    for step, slope, _ in zip(steps, slopes, columns(split_public(dataset)[0]), strict=False):
        if slope.dtype.kind == "f":
            own = np.nan_to_num(np.asarray(slope)[rows], posinf=0.0, neginf=0.0)
            step[rows] = own / (np.linalg.norm(own) or 1.0)
    return from_columns(dataset, steps)


@lru_cache(maxsize=16)
def _separation_with_gradients(on_a: Program, on_b: Program) -> Callable[..., Any]:
    """Compile the separation of two releases, with its gradients in the datasets a and b.

    The result takes (a, b, noise of a, noise of b, weights). Each entry has two weights: one for
    the square of its mean gap, and one for the variance of its gap.
    """

    def releases(program: Program, data: list[Array], noise: Array) -> Array:
        guarded = replace(program, steps=rewritten(program.steps, _guarded))
        return jax.vmap(partial(entries_from, guarded, data), 1)(expanded(program, noise))

    def separation(a: Any, b: Any, noise_a: Array, noise_b: Array, weights: Array) -> Array:
        gaps = releases(on_a, a, noise_a) - releases(on_b, b, noise_b)
        gaps = jnp.where(jnp.isfinite(gaps), gaps, 0.0)
        return gaps.mean(axis=0) ** 2 @ weights[0] + gaps.var(axis=0) @ weights[1]

    return compiled(jax.value_and_grad(separation, (0, 1), allow_int=True), quick_compile=True)


def _guarded(step: Op | Draw) -> list[Step]:
    """Stop a nonlinear step from spreading a NaN gradient, such as that of a norm at zero."""
    if isinstance(step, Draw) or is_linear(step.name):
        return [step]

    def apply(*values: Any) -> Any:
        return step.apply(*(_finite_backwards(x) if _is_traced_float(x) else x for x in values))

    return [replace(step, apply=apply)]


@jax.custom_vjp
def _finite_backwards(value: Array) -> Array:
    """Return the value, and replace gradients that are not finite by 0 in the backward pass."""
    return value


_finite_backwards.defvjp(
    lambda value: (value, None), lambda _, slope: (jnp.where(jnp.isfinite(slope), slope, 0),)
)


def _is_traced_float(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.floating)
