"""A posterior's unnormalised density for one shape of dataset, as compiled batch functions.

A *free* point has the unconstrained numbers that integrators and optimisers move in. Its *values*
are the continuous latents, followed by the discrete ones if the release depends on them;
otherwise those are summed out. Posteriors are compared at equal values.

Evaluates a function at any number of points, for any number of datasets, compiled once.

How far rounding can have moved a log density, and whether a zero density is a true one.

An optimiser that is sent into the tails finds cancellation noise there, and would report it as
a privacy loss.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.cutoff import require_time
from auditor.errors import AuditError
from auditor.posterior.discrete import DiscreteLatents
from auditor.posterior.model import Model
from auditor.posterior.recoverable import revealed_by_release
from auditor.program.interpreter import NO_DERIVATIVE, compiled, results_of
from auditor.program.ir import Draw, Op, Program, Step, rewritten, walk
from auditor.spec.datasets import Dataset, length, map_columns, stacked, take

# A call is sized to do about this many numbers' work, in a small job and in a large one.
_SMALL_WORK, _LARGE_WORK = 2**17, 2**21


class OverPoints:
    """`function(point, context)`, where each context has its own points.

    The work is cut into rows of `width` points, and calls take a fixed number of rows.
    """

    def __init__(self, function: Callable[[Any, Any], Any], width: int, cost: int) -> None:
        self._compiled = compiled(jax.vmap(jax.vmap(function, (0, None))))
        self._width = max(1, min(width, 2**22 // cost))
        self._few, self._many = (
            int(np.clip(work // (self._width * cost), 1, most))
            for work, most in ((_SMALL_WORK, 16), (_LARGE_WORK, 128))
        )

    def __call__(self, points: np.ndarray, contexts: Any) -> Any:
        """Points have the axes (context, point, number), and results (context, point, ...)."""
        count, size, numbers = points.shape
        parts = -(-size // self._width)
        if size % self._width:
            points = points[:, np.minimum(np.arange(parts * self._width), size - 1)]
        total = count * parts
        rows = points.reshape(total, self._width, numbers)
        step = self._many if total >= 3 * self._many else self._few
        leaves, structure = jax.tree.flatten(contexts)
        results = []
        for start in range(0, total, step):
            require_time()
            chosen = np.minimum(np.arange(start, start + step), total - 1)
            own = jax.tree.unflatten(structure, [leaf[chosen // parts] for leaf in leaves])
            results.append(jax.tree.map(np.asarray, self._compiled(rows[chosen], own)))

        def joined(*pieces: np.ndarray) -> np.ndarray:
            whole = np.concatenate(pieces)[:total]
            return whole.reshape(count, parts * self._width, *whole.shape[2:])[:, :size]

        return jax.tree.map(joined, *results)


# Library functions and long sums are off by several roundings, not by one.
_ROUNDINGS_PER_STEP = 32


def rounding_error(program: Program, vector: Array, inputs: Sequence[Array]) -> Array:
    """A bound on the error in the sum of a program's results.

    Guarantee: to first order. Each operation is taken to be exact on operands, and for results,
    that are off by a few roundings; the gradient says how much each of those matters.
    Source: Linnainmaa (1976).
    """
    sizes = {
        (op, place): program.types[var]
        for op, _ in walk(program.steps)
        if isinstance(op, Op)
        for place, var in enumerate(_rounded(op))
        if _is_float(program.types[var])
    }
    passes = dict(walk(program.steps))

    def total(errors: list[Array]) -> tuple[Array, Array]:
        by_place = dict(zip(sizes, errors, strict=True))

        def off(op: Op, place: int, value: Any) -> Any:
            if (op, place) not in by_place:
                return value
            size = jax.lax.stop_gradient(jnp.where(jnp.isfinite(value), jnp.abs(value), 0))
            return value + size * by_place[op, place]

        def perturbed(op: Op, *operands: Any) -> list[Any]:
            count = len(op.outputs)
            results = op.apply(*(off(op, count + k, x) for k, x in enumerate(operands)))
            return [off(op, k, x) for k, x in enumerate(results)]

        terms = jnp.concatenate([jnp.zeros(0), *_run(program, perturbed, vector, inputs)])
        return terms.sum(), jnp.abs(terms).sum()

    zeros = [jnp.zeros(kind.shape, kind.dtype) for kind in sizes.values()]
    spacings = [passes[op] * float(jnp.finfo(kind.dtype).eps) for (op, _), kind in sizes.items()]
    try:
        slopes, magnitude = jax.grad(total, has_aux=True)(zeros)
    except NO_DERIVATIVE:
        return total(zeros)[1] * max(spacings) ** 0.6
    # A slope is NaN in a branch that was not taken.
    spread = sum(eps * jnp.nansum(jnp.abs(s)) for eps, s in zip(spacings, slopes, strict=True))
    return _ROUNDINGS_PER_STEP * (spread + magnitude * jnp.finfo(float).eps)


def is_excluded(program: Program, vector: Array, inputs: Sequence[Array]) -> Array:
    """Whether a term is −inf by a support or a constant, and not by overflow or underflow."""

    def suspicious(op: Op, *operands: Any) -> list[Any]:
        results = list(op.apply(*operands))
        floats = [
            x for x, var in zip(operands, op.inputs, strict=True) if _is_float(program.types[var])
        ]
        was_infinite = jnp.array([jnp.isinf(x).any() for x in floats], bool).any()
        return [
            jnp.where(jnp.isinf(x) & ~was_infinite, jnp.nan, x)
            if _is_float(program.types[var])
            else x
            for x, var in zip(results, op.outputs, strict=True)
        ]

    terms = _run(program, suspicious, vector, inputs)
    return jnp.array([(term == -jnp.inf).any() for term in terms], bool).any()


def coarsest_spacing(program: Program) -> float:
    """Of the floats that a program computes on the way to its results."""
    kinds = (program.types[var] for op, _ in walk(program.pruned().steps) for var in op.outputs)
    dtypes = {kind.dtype for kind in kinds if _is_float(kind)} | {jnp.dtype(float)}
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes)


def _rounded(op: Op) -> tuple[int, ...]:
    """Its results, and the operands of an operation that sums many of them inside."""
    return op.outputs + (op.inputs if op.name in ("dot_general", "reduce_sum", "cumsum") else ())


def _is_float(kind: Any) -> bool:
    return bool(jnp.issubdtype(kind.dtype, jnp.floating))


def _run(
    program: Program, apply: Callable[..., list[Any]], vector: Array, inputs: Sequence[Array]
) -> list[Array]:
    def through(op: Op | Draw) -> list[Step]:
        assert isinstance(op, Op)
        return [replace(op, apply=lambda *operands: apply(op, *operands))]

    changed = replace(program, steps=rewritten(program.steps, through))
    return results_of(changed, inputs, vector)


MAX_DIMENSION = 1000
# How far out a free number is tried.
_REACHES = np.array([4, 8, 16, 24, 30, 100, 300, 700, 1e4, 1e6])


class Targets(NamedTuple):
    """Laws to integrate, along the first axis."""

    data: Dataset
    # Free numbers to condition on, and NaN elsewhere. A held number's place is taken by a
    # standard normal one, so that the same compiled code serves.
    held: np.ndarray
    # False for the prior.
    observes: np.ndarray

    def take(self, rows: Any) -> "Targets":
        return Targets(take(self.data, rows), self.held[rows], self.observes[rows])


class Density:
    def __init__(self, model: Model) -> None:
        if model.dimension > MAX_DIMENSION:
            raise AuditError(
                f"the model has {model.dimension:,} continuous latent numbers, and the limit is "
                f"{MAX_DIMENSION:,}. Audit a smaller instance."
            )
        if model.discrete and model.constrain.reads_discrete:
            raise AuditError(
                "the support of a continuous latent depends on a discrete one. Draw it on a fixed "
                "range, and rescale it in the model."
            )
        self.model, self.dimension, example = model, model.dimension, model.example
        self.discrete = DiscreteLatents(model)
        self.keeps_discrete = bool(model.discrete) and model.release.reads_discrete
        self.width = model.width + model.first_outcomes.size * self.keeps_discrete
        self.revealed = revealed_by_release(model)[: self.width]
        self.cost = model.terms.cost * self.discrete.choices
        self.at_free = self.over_points(self.free_log_density, 128)
        self.slopes = self.over_points(
            derivative(self.free_log_density), 2 * min(self.dimension, 16)
        )
        self.at_values = self.over_points(self.log_density, 128)
        self.constrained = OverPoints(self.constrain, 128, model.constrain.cost)
        self.releases = OverPoints(self._release, 128, model.release.cost)
        self.errors = self.over_points(self._error, 4)
        self.excludes = self.over_points(self._is_excluded, 4)
        self.completed = self.over_points(self._completed, 128)
        self.data_gradient = compiled(self._data_gradient)
        free = np.random.default_rng(0).normal(size=(1, 1, self.dimension)) / 2
        if model.discrete:
            values = self.constrained(free, stacked([example]))[0][0, 0]
            self.discrete.require_independence(values, example)

    @property
    def is_whole(self) -> bool:
        """Whether the release says just what the values do."""
        return bool(self.revealed.all()) and not self.model.release.reads_data

    def over_points(self, function: Callable[[Any, Any], Any], width: int) -> OverPoints:
        return OverPoints(function, width, self.cost)

    def targets(self, stack: Dataset, *, observes: bool = True) -> Targets:
        count = length(stack)
        return Targets(stack, np.full((count, self.dimension), np.nan), np.full(count, observes))

    def constrain(self, free: Array, data: Any) -> tuple[Array, Array]:
        """The continuous values, and the log Jacobian."""
        return self.model.constrain(free, self.model.first_outcomes, data)

    def free_log_density(self, free: Array, target: Targets) -> Array:
        is_free = jnp.isnan(target.held)
        values, log_jacobian = self.constrain(jnp.where(is_free, free, target.held), target.data)
        total = self.discrete.summed_out(values, target.data, target.observes) + log_jacobian
        total -= jnp.where(is_free, 0.0, free**2).sum() / 2
        return jnp.where(total < jnp.inf, total, -jnp.inf)

    def log_density(self, values: Array, data: Any) -> Array:
        if self.keeps_discrete:
            return self.discrete.joint(*self._parts(values), data)
        return self.discrete.summed_out(values, data)

    @cached_property
    def is_unconstrained(self) -> np.ndarray:
        latents = self.model.continuous
        sizes = [math.prod(each.free_shape) for each in latents]
        return np.repeat([each.is_unconstrained for each in latents], sizes)

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """How far each free number can go down and up before its value rounds to a bound."""
        limits = np.full((2, self.dimension), _REACHES[-1])
        for axis in np.flatnonzero(~self.is_unconstrained):
            free = np.zeros((2, 2, _REACHES.size, self.dimension))
            free[..., axis] = np.multiply.outer(np.outer([-1, 1], [1, 0.98]), _REACHES)
            values = self.constrained(
                free.reshape(1, -1, self.dimension), stacked([self.model.example])
            )[0]
            far, near = values.reshape(2, 2, _REACHES.size, -1).swapaxes(0, 1)
            moves = (far != near).any(axis=-1) & np.isfinite(far).all(axis=-1)
            limits[:, axis] = _REACHES[np.maximum(np.cumprod(moves, axis=1).sum(axis=1) - 1, 0)]
        return -limits[0], limits[1]

    @cached_property
    def revealed_free(self) -> np.ndarray:
        """The free numbers behind the revealed values, if these determine them; otherwise none."""
        free = np.random.default_rng(0).normal(size=self.dimension) / 2
        jacobian = jax.jit(jax.jacfwd(lambda u: self.constrain(u, self.model.example)[0]))(free)
        rows = np.asarray(jacobian)[self.revealed[: self.model.width]]
        behind = (rows != 0).any(axis=0)
        is_determined = behind.any() and np.linalg.matrix_rank(rows) == behind.sum()
        return behind & bool(is_determined and not self.model.constrain.reads_data)

    def _parts(self, values: Array) -> tuple[Array, Any]:
        discrete = values[self.model.width :] if self.keeps_discrete else self.model.first_outcomes
        return values[: self.model.width], discrete

    def _release(self, values: Array, data: Any) -> Array:
        leaves = self.model.release(*self._parts(values), data)
        return jnp.concatenate([jnp.zeros(0), *(leaf.astype(float) for leaf in leaves)])

    def _for_each_choice(self, function: Any, values: Array, data: Any) -> Array:
        continuous, discrete = self._parts(values)
        choices = discrete[None] if self.keeps_discrete else self.discrete.every_choice
        program, columns = self.model.terms.program, jax.tree.leaves(data)
        return jax.vmap(lambda choice: function(program, continuous, [choice, *columns]))(choices)

    def _error(self, values: Array, data: Any) -> Array:
        return self._for_each_choice(rounding_error, values, data).sum()

    def _is_excluded(self, values: Array, data: Any) -> Array:
        is_listed = self.keeps_discrete or not self.discrete.has_plate
        return self._for_each_choice(is_excluded, values, data).all() & is_listed

    def _completed(self, point: Array, data: Any) -> tuple[Array, Array]:
        """Takes continuous values, and then a seed."""
        key = jax.random.key(point[-1].astype(int))
        discrete, log_chances = self.discrete.completed(point[:-1], data, key)
        continuous = jnp.broadcast_to(point[:-1], (len(discrete), self.model.width))
        return jnp.concatenate([continuous, discrete], axis=1), log_chances

    def _data_gradient(self, values: Array, weights: Array, data: Any) -> Any:
        """Of a weighted sum of log densities."""

        def total(data: Any) -> Array:
            each = jax.vmap(self.log_density, (0, None))(values, data)
            return jnp.where(jnp.isfinite(each), each, 0.0) @ weights

        try:
            slopes = jax.grad(total, allow_int=True)(data)
        except NO_DERIVATIVE:
            slopes = data
        return map_columns(
            lambda slope, column: (
                jnp.nan_to_num(slope, posinf=0.0, neginf=0.0)
                if column.dtype.kind == "f" and slope is not column
                else jnp.zeros(column.shape)
            ),
            slopes,
            data,
        )


def derivative(function: Callable[[Any, Any], Array]) -> Callable[[Any, Any], Any]:
    """The value and the gradient, by forward mode where a while loop rules out reverse mode."""

    def both(point: Array, context: Any) -> Any:
        try:
            return jax.value_and_grad(function)(point, context)
        except NO_DERIVATIVE:
            return function(point, context), jax.jacfwd(function)(point, context)

    return both
