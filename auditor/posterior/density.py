"""Evaluates a posterior's unnormalised log density in batches, and bounds its rounding error.

A *free* point lies in the unconstrained space in which integrators and optimisers move. Its
*values* are the continuous latents, followed by the discrete ones if the release depends on them;
otherwise those are summed out. Posteriors are compared at equal values.

The rounding error matters because an optimiser that is sent into the tails finds cancellation
noise there, and would report it as a privacy loss.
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
from auditor.posterior.marginal import MarginalModel
from auditor.posterior.model import Model
from auditor.posterior.pointwise import pointwise_likelihood
from auditor.posterior.recoverable import revealed_by_release
from auditor.program.interpreter import NO_DERIVATIVE, compiled, results_of
from auditor.program.ir import Draw, Op, Program, Step, all_steps, holds_floats, rewritten
from auditor.spec.datasets import Dataset, length, map_columns, stacked, take

# One compiled call computes about this many numbers, in a small job and in a large one.
_SMALL_WORK, _LARGE_WORK = 2**17, 2**21

# Library functions and long sums are off by several roundings, not by one.
_ROUNDINGS_PER_STEP = 32

MAX_DIMENSION = 1000
# An unconstrained coordinate is tried at these distances, to find where its transform saturates.
_PROBE_DISTANCES = np.array([4, 8, 16, 24, 30, 100, 300, 700, 1e4, 1e6])


class OverPoints:
    """This evaluates `function(point, context)` at any number of points for each context.

    The points are cut into rows of `width`, and a call takes one of two fixed numbers of rows, so
    the function is compiled at most twice.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        width: int,
        cost: int,
        *,
        quick_compile: bool = False,
    ) -> None:
        over_rows = jax.vmap(jax.vmap(function, (0, None)))
        self._compiled = compiled(over_rows, quick_compile=quick_compile)
        self._width = max(1, min(width, 2**22 // cost))
        self._few, self._many = (
            int(np.clip(work // (self._width * cost), 1, most))
            for work, most in ((_SMALL_WORK, 16), (_LARGE_WORK, 128))
        )

    def __call__(self, points: np.ndarray, contexts: Any) -> Any:
        """Map points of shape (context, point, coordinate) to results (context, point, ...)."""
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


class Targets(NamedTuple):
    """Targets are distributions to integrate, stacked along the first axis."""

    data: Dataset
    # This holds the unconstrained coordinates to condition on, and NaN elsewhere. A held
    # coordinate is replaced by a standard normal one, so that the same compiled code serves.
    held: np.ndarray
    # Where this is false, the likelihood is left out and the target is the prior.
    observes: np.ndarray

    def take(self, rows: Any) -> "Targets":
        return Targets(take(self.data, rows), self.held[rows], self.observes[rows])


class Density:
    """A density holds one model's compiled log density, gradients, release and rounding error."""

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
        self.width = model.width + (model.first_outcomes.size if self.keeps_discrete else 0)
        self.revealed = revealed_by_release(model)[: self.width] & (not model.is_indirect)
        # A sufficient release shows as much as all the latents would, so it counts as all of them.
        self.hidden_prior = None if self.revealed.all() else self._sufficiency()
        self.revealed |= self.hidden_prior is not None
        self.cost = model.terms.cost * self.discrete.choices * model.effort
        self.at_free = self.over_points(self.free_log_density, 128)
        self.slopes = self.over_points(
            derivative(self.free_log_density), 2 * min(self.dimension, 16)
        )
        self.many_slopes = self.over_points(derivative(self.free_log_density), 128)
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
    def is_one_to_one(self) -> bool:
        """Return whether the release determines the values or is sufficient, and reads no data."""
        return bool(self.revealed.all()) and not self.model.release.reads_data

    @cached_property
    def by_record(self) -> Callable[[Array, Any], Array] | None:
        """Return a function for each record's log likelihood, if each has terms of its own."""
        return pointwise_likelihood(self.model)

    @cached_property
    def at_records(self) -> OverPoints:
        assert self.by_record is not None
        return self.over_points(self.by_record, 128)

    @cached_property
    def unconstrained(self) -> OverPoints:
        """Map continuous values back to unconstrained points."""
        inverse, discrete = self.model.traced_inverse(), self.model.first_outcomes
        return OverPoints(lambda values, data: inverse(values, discrete, data), 128, inverse.cost)

    def over_points(self, function: Callable[[Any, Any], Any], width: int) -> OverPoints:
        """Wrap a function of the density. One that takes few points is compiled quickly."""
        return OverPoints(function, width, self.cost, quick_compile=width < 128)

    def targets(self, stack: Dataset, *, observes: bool = True) -> Targets:
        """Return the posterior on each dataset of a stack, or without `observes` the prior."""
        count = length(stack)
        return Targets(stack, np.full((count, self.dimension), np.nan), np.full(count, observes))

    def constrain(self, free: Array, data: Any) -> tuple[Array, Array]:
        """Return the continuous values at an unconstrained point, and the log Jacobian."""
        return self.model.constrain(free, self.model.first_outcomes, data)

    def free_log_density(self, free: Array, target: Targets) -> Array:
        """Return the log density in unconstrained space, with −inf in place of NaN and +inf."""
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
        """Return, for each coordinate, whether its latent's support is all the real numbers."""
        latents = self.model.continuous
        sizes = [math.prod(each.free_shape) for each in latents]
        return np.repeat([each.is_unconstrained for each in latents], sizes)

    @cached_property
    def sites(self) -> list[str]:
        """Name the latent of each coordinate."""
        shapes = self.model.free_shapes
        return [name for name, shape in shapes.items() for _ in range(math.prod(shape))]

    @cached_property
    def limits(self) -> tuple[np.ndarray, np.ndarray]:
        """Return how far each coordinate can go down and up before its value rounds to a bound."""
        limits = np.full((2, self.dimension), _PROBE_DISTANCES[-1])
        for axis in np.flatnonzero(~self.is_unconstrained):
            free = np.zeros((2, 2, _PROBE_DISTANCES.size, self.dimension))
            free[..., axis] = np.multiply.outer(np.outer([-1, 1], [1, 0.98]), _PROBE_DISTANCES)
            values = self.constrained(
                free.reshape(1, -1, self.dimension), stacked([self.model.example])
            )[0]
            far, near = values.reshape(2, 2, _PROBE_DISTANCES.size, -1).swapaxes(0, 1)
            moves = (far != near).any(axis=-1) & np.isfinite(far).all(axis=-1)
            last = np.maximum(np.cumprod(moves, axis=1).sum(axis=1) - 1, 0)
            limits[:, axis] = _PROBE_DISTANCES[last]
        return -limits[0], limits[1]

    @cached_property
    def revealed_free(self) -> np.ndarray:
        """Mark the coordinates behind the released values, or none unless these determine them."""
        free = np.random.default_rng(0).normal(size=self.dimension) / 2
        jacobian = jax.jit(jax.jacfwd(lambda u: self.constrain(u, self.model.example)[0]))(free)
        rows = np.asarray(jacobian)[self.revealed[: self.model.width]]
        behind = (rows != 0).any(axis=0)
        is_determined = behind.any() and np.linalg.matrix_rank(rows) == behind.sum()
        return behind & bool(is_determined and not self.model.constrain.reads_data)

    def _sufficiency(self) -> str | None:
        model = self.model
        if model.is_indirect or self.keeps_discrete:
            return None
        local = [model.local] if isinstance(model, MarginalModel) else []
        integrated = [each.name for each in (*model.discrete, *local)]
        return model.graph.hidden_prior(model.left_out, integrated)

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
        if isinstance(self.model, MarginalModel):
            return self.model.error(values, data)
        return self._for_each_choice(rounding_error, values, data).sum()

    def _is_excluded(self, values: Array, data: Any) -> Array:
        if isinstance(self.model, MarginalModel):
            return jnp.asarray(False)
        is_listed = self.keeps_discrete or not self.discrete.has_plate
        return self._for_each_choice(is_excluded, values, data).all() & is_listed

    def _completed(self, point: Array, data: Any) -> tuple[Array, Array]:
        """Add discrete latents to a point that holds continuous values and then a seed."""
        key = jax.random.key(point[-1].astype(int))
        discrete, log_chances = self.discrete.completed(point[:-1], data, key)
        continuous = jnp.broadcast_to(point[:-1], (len(discrete), self.model.width))
        return jnp.concatenate([continuous, discrete], axis=1), log_chances

    def _data_gradient(self, values: Array, weights: Array, data: Any) -> Any:
        """Return the gradient in the data of a weighted sum of log densities, or else zeros."""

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
    """Return a function for the value and gradient, by forward mode if reverse mode fails."""

    def both(point: Array, context: Any) -> Any:
        try:
            return jax.value_and_grad(function)(point, context)
        except NO_DERIVATIVE:
            return function(point, context), jax.jacfwd(function)(point, context)

    return both


def rounding_error(program: Program, vector: Array, inputs: Sequence[Array]) -> Array:
    """Bound the rounding error in the sum of a program's results.

    Guarantee: the bound holds to first order. The gradient says how much each rounding matters.
    Assumes: each operation's results, and a long sum's operands, are off by only a few roundings.
    Source: Linnainmaa (1976).
    """
    sizes = {
        (op, place): program.types[var]
        for op, _ in all_steps(program.steps)
        if isinstance(op, Op)
        for place, var in enumerate(_rounded_variables(op))
        if program.is_float(var)
    }
    passes = dict(all_steps(program.steps))

    def total(errors: list[Array]) -> tuple[Array, Array]:
        by_place = dict(zip(sizes, errors, strict=True))

        def perturb(op: Op, place: int, value: Any) -> Any:
            if (op, place) not in by_place:
                return value
            size = jax.lax.stop_gradient(jnp.where(jnp.isfinite(value), jnp.abs(value), 0))
            return value + size * by_place[op, place]

        def perturbed(op: Op, *operands: Any) -> list[Any]:
            count = len(op.outputs)
            results = op.apply(*(perturb(op, count + k, x) for k, x in enumerate(operands)))
            return [perturb(op, k, x) for k, x in enumerate(results)]

        terms = jnp.concatenate([jnp.zeros(0), *_run_with_ops(program, perturbed, vector, inputs)])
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
    """Return whether a term is −inf by a support or a constant, not by overflow or underflow."""

    def overflow_to_nan(op: Op, *operands: Any) -> list[Any]:
        results = list(op.apply(*operands))
        floats = [x for x, var in zip(operands, op.inputs, strict=True) if program.is_float(var)]
        was_infinite = jnp.array([jnp.isinf(x).any() for x in floats], bool).any()
        return [
            jnp.where(jnp.isinf(x) & ~was_infinite, jnp.nan, x) if program.is_float(var) else x
            for x, var in zip(results, op.outputs, strict=True)
        ]

    terms = _run_with_ops(program, overflow_to_nan, vector, inputs)
    return jnp.array([(term == -jnp.inf).any() for term in terms], bool).any()


def coarsest_spacing(program: Program) -> float:
    """Return the machine epsilon of the least precise float type that the results depend on."""
    kinds = (
        program.types[var] for op, _ in all_steps(program.pruned().steps) for var in op.outputs
    )
    dtypes = {kind.dtype for kind in kinds if holds_floats(kind)} | {jnp.dtype(float)}
    return max(float(jnp.finfo(dtype).eps) for dtype in dtypes)


def _rounded_variables(op: Op) -> tuple[int, ...]:
    """Return an operation's results, and also its operands if it sums many of them."""
    return op.outputs + (op.inputs if op.name in ("dot_general", "reduce_sum", "cumsum") else ())


def _run_with_ops(
    program: Program, apply: Callable[..., list[Any]], vector: Array, inputs: Sequence[Array]
) -> list[Array]:
    """Run the program with `apply(op, *operands)` in place of each operation."""

    def through(op: Op | Draw) -> list[Step]:
        assert isinstance(op, Op)
        return [replace(op, apply=lambda *operands: apply(op, *operands))]

    changed = replace(program, steps=rewritten(program.steps, through))
    return results_of(changed, inputs, vector)
