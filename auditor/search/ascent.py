"""Finds a worst-case record by gradient ascent on how far apart two releases lie."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.backends.compiled import CompiledRunner
from auditor.job import Job
from auditor.program.compiling import compiled
from auditor.program.interpreter import NO_DERIVATIVE, interpret
from auditor.program.ir import Draw, Op, Program, Site, Step, rewritten
from auditor.program.noise import draw_noise, expanded, unpack
from auditor.program.primitives import is_linear
from auditor.program.survey import cost_of
from auditor.spec.datasets import Dataset, Pair, columns, length, map_columns, parted
from auditor.spec.records import Records
from auditor.spec.rows import changed_rows

_STEPS = 30
_MOST_RUNS = 32
# The backward pass holds every number that the runs computed.
_MOST_DIFFERENTIATED = 2**24
# Landmarks and mutations cover records of fewer numbers, without a compilation.
_LEAST_NUMBERS = 4


def ascended_canary(job: Job, pair: Pair, *, only_rows: np.ndarray | None = None) -> Pair | None:
    """The pair, with the records in which it differs moved so that its releases move most.

    Given `only_rows`, it moves the mean of just those rows of the release, and leaves b as it is.
    """
    runner = job.runner
    if not (isinstance(runner, CompiledRunner) and isinstance(job.domain._private, Records)):
        return None
    programs = runner.programs_alike(pair)
    if programs is None:
        return None
    on_a, on_b = programs
    private = pair.private
    real = sum(np.prod(c.shape[1:]) for c in columns(private.a) if c.dtype.kind == "f")
    cost = cost_of(on_a)
    runs = min(_MOST_RUNS, (_MOST_DIFFERENTIATED - cost.per_dataset) // cost.per_run)
    if real < _LEAST_NUMBERS or runs < 1 or job.budget.left < 20 * _STEPS * _MOST_RUNS:
        return None
    seed, rows, longest = job.fresh_seed(), changed_rows(private), max(map(length, pair))
    noise = [draw_noise(program, seed, 0, runs) for program in (on_a, on_b)]
    scaling_runs = max(4, min(8 * _MOST_RUNS, _MOST_DIFFERENTIATED // on_b.form.rows))
    job.spend(scaling_runs)
    weights = np.tile(precisions(runner.run(pair.b, seed, scaling_runs))[1:], (2, 1))
    if only_rows is not None:
        weights *= np.outer([1, 0], np.isin(np.arange(1, on_b.form.rows), only_rows))

    def measured(candidate: Pair) -> tuple[float, list[Dataset]]:
        job.spend(2 * runs)
        value, slopes = separator(on_a, on_b)(*map(columns, candidate), *noise, weights)
        is_free = length(pair.a) == longest, length(pair.b) == longest and only_rows is None
        sides = zip(candidate, slopes, is_free, strict=True)
        return float(value), [
            _uphill(side, own, rows if free else slice(0)) for side, own, free in sides
        ]

    try:
        (highest, uphill), best, size = measured(pair), pair, 1.0
    except NO_DERIVATIVE:
        return None
    for _ in range(_STEPS):
        steps = Pair(*(map_columns(partial(np.multiply, size), side) for side in uphill))
        moved = job.domain._stepped(best, steps)
        value, slopes = measured(moved)
        if value > highest * (1 + 1e-6):
            highest, uphill, best, size = value, slopes, moved, min(3 * size, 1e4)
        else:
            size /= 5
        if size < 1e-3 or job.budget.is_late(0.5):
            break
    return None if best is pair or not job.domain._are_neighbours(best) else best


def precisions(releases: np.ndarray) -> np.ndarray:
    """One over each row's variance, or 0 for a row that has none."""
    with np.errstate(all="ignore"):
        inverse = 1 / releases.var(axis=1)
    return np.where(inverse < 1e200, inverse, 0.0)


def _uphill(dataset: Dataset, slopes: list[np.ndarray], rows: slice) -> Dataset:
    """A step of length 1 in each real, private column of these rows, and none elsewhere."""
    steps = [np.zeros(column.shape) for column in columns(dataset)]
    for step, slope, _ in zip(steps, slopes, columns(parted(dataset)[0]), strict=False):
        if slope.dtype.kind == "f":
            own = np.nan_to_num(np.asarray(slope)[rows], posinf=0.0, neginf=0.0)
            step[rows] = own / (np.linalg.norm(own) or 1.0)
    return dict(zip(sorted(dataset), steps, strict=True)) if isinstance(dataset, dict) else steps[0]


@lru_cache(maxsize=16)
def separator(on_a: Program, on_b: Program) -> Callable[..., Any]:
    """(a, b, noise of a, noise of b, weights) → the separation, and its gradients in a and b.

    Each entry has two weights: for the square of its mean gap, and for the variance of its gap.
    """

    def releases(program: Program, data: list[Array], noise: Array) -> Array:
        guarded = replace(program, steps=rewritten(program.steps, _guarded))

        def one(column: Array) -> Array:
            by_site, key = unpack(program, column)
            return interpret(guarded, data, key, by_site, _sample).entries

        return jax.vmap(one, 1)(expanded(program, noise))

    def separation(a: Any, b: Any, noise_a: Array, noise_b: Array, weights: Array) -> Array:
        gaps = releases(on_a, a, noise_a) - releases(on_b, b, noise_b)
        gaps = jnp.where(jnp.isfinite(gaps), gaps, 0.0)
        return gaps.mean(axis=0) ** 2 @ weights[0] + gaps.var(axis=0) @ weights[1]

    return compiled(jax.value_and_grad(separation, (0, 1), allow_int=True), in_haste=True)


def _sample(site: Site, params: list[Array], _: Array, noise: Array) -> Any:
    return site.family.sample(params, noise, site.shape), ()


@jax.custom_vjp
def _finite_backwards(value: Array) -> Array:
    return value


_finite_backwards.defvjp(
    lambda value: (value, None), lambda _, slope: (jnp.where(jnp.isfinite(slope), slope, 0),)
)


def _guarded(step: Op | Draw) -> list[Step]:
    """The norm of one record's zero gradient has no derivative, and its NaN would spread."""
    if isinstance(step, Draw) or is_linear(step.name):
        return [step]

    def apply(*values: Any) -> Any:
        return step.apply(*(_finite_backwards(x) if _is_traced_float(x) else x for x in values))

    return [replace(step, apply=apply)]


def _is_traced_float(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.floating)
