"""Estimates how far rounding can have moved what a program computes.

Every float that the program rounds is moved by a few of its own last bits, in a fixed random
direction, and forward differentiation carries those moves to the results. So a small number that
was computed from small numbers has a small error, and one that is left when large numbers cancel
has a large one.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.program.interpreter import NO_DERIVATIVE, finite_or_zero, run_without_draws
from auditor.program.ir import Draw, Op, Program, Step, Var, holds_floats, rewritten
from auditor.program.jaxprs import through_bodies
from auditor.program.primitives import PRIMITIVES, Trait, has

# Computing the errors holds about this many times the numbers of a plain run.
OVERHEAD = 5

# These are primes, so that entries a fixed distance apart seldom move alike.
_PERIOD, _STRIDE = 2039, 97
_DIRECTIONS = np.random.default_rng(0).normal(size=(4, 2 * _PERIOD))
_DIRECTIONS /= np.linalg.norm(_DIRECTIONS, axis=0)


def rounding_errors(program: Program, results: Callable[[Program], Sequence[Array]]) -> list[Array]:
    """Estimate the error of each entry that `results` computes by interpreting the program.

    Guarantee: to first order, this is several times the true error (about 70 times in float64),
    unless the moves cancel in all four directions at once.
    Assumes: the data and the constants are rounded real numbers, unless they are whole. Rounding
    that flips a comparison or a `floor` is no error, but part of the mechanism.
    Source: the small-sample statistical condition estimates of Kenney and Laub (1994).
    """

    def moved(direction: Array) -> list[Array]:
        return [
            jnp.asarray(x, float) for x in results(_Perturbation(direction).applied_to(program))
        ]

    def along(direction: Array) -> list[Array]:
        return jax.jvp(moved, (jnp.zeros(direction.shape),), (direction,))[1]

    moves = jax.vmap(along)(jnp.asarray(_DIRECTIONS))
    return [finite_or_zero(jnp.abs(each).sum(axis=0)) for each in moves]


def _relative_error(dtype: Any) -> float:
    """Give one operation's relative error, with a margin that half precision cannot spare."""
    spacing = float(jnp.finfo(dtype).eps)
    return spacing / 2 if dtype.itemsize < 4 else spacing**0.9


@jax.custom_jvp
def _perturbed(value: Array, directions: Array, start: Array, times: Array) -> Array:
    """Return the value unchanged, but add `times` rounding errors to its tangent."""
    return value


@_perturbed.defjvp
def _perturbed_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (value, _, start, times), (earlier, directions, _, _) = primals, tangents
    return value, _with_move(value, earlier, directions, start, times)


@jax.jit  # JAX then transforms it once for each shape, and not for each operation.
def _with_move(
    value: Array, earlier: Array, directions: Array, start: Array, times: Array
) -> Array:
    own = jax.lax.dynamic_slice(directions, [start], [min(value.size, _PERIOD)])
    shaped = own.reshape(value.shape) if own.size == value.size else jnp.resize(own, value.shape)
    size = jnp.abs(value).astype(float) * _relative_error(value.dtype) * times
    # A slope is NaN at the root of 0, and would wipe out the errors that it is later added to.
    return finite_or_zero(earlier) + (finite_or_zero(size) * shaped).astype(value.dtype)


class _Perturbation:
    """This rewrites programs so that their tangents carry rounding errors in one direction."""

    def __init__(self, direction: Array) -> None:
        self._direction, self._starts = direction, itertools.count(0, _STRIDE)

    def applied_to(self, program: Program, *, has_exact_inputs: bool = False) -> Program:
        def moving(var: Var) -> Op:
            return Op("moved", (var,), (var,), lambda x: [self._moved(x, x != jnp.round(x))])

        def rewrite(step: Op | Draw) -> list[Step]:
            if isinstance(step, Op):
                return [replace(step, apply=self._rounding(program, step))]
            return [step, moving(step.output)] if program.is_float(step.output) else [step]

        program = program.pruned()
        used = {var for step in program.steps for var in step.inputs}.union(program.release)
        given = [] if has_exact_inputs else [program.key, *program.data]
        inputs = [v for v in (*given, *program.constants) if v in used]
        first = [moving(var) for var in inputs if program.is_float(var)]
        return replace(program, steps=(*first, *rewritten(program.steps, rewrite)))

    def _moved(self, value: Any, times: Any = 1.0) -> Any:
        """Move the value's tangent by so many rounding errors."""
        value = jnp.asarray(value)
        if not (holds_floats(value) and value.size):
            return value
        return _perturbed(value, self._direction, next(self._starts) % _PERIOD, times)

    def _rounding(self, program: Program, op: Op) -> Callable[..., Sequence[Any]]:
        """Wrap the operation's `apply`, so that its rounding moves the tangents."""
        gives_floats = any(program.is_float(var) for var in op.outputs)
        if has(op.name, Trait.EXACT) or not gives_floats:
            return op.apply if op.name != "stop_gradient" else lambda value: [value]
        if through := through_bodies(op, self._run_body):
            return through
        if op.name == "convert_element_type":

            def converted(value: Any) -> list[Any]:
                (result,) = op.apply(value)
                return [self._moved(result, result.astype(float) != jnp.asarray(value, float))]

            return converted
        if has(op.name, Trait.ELEMENTWISE):
            return lambda *operands: [self._moved(x) for x in op.apply(*operands)]
        # A sum's error grows with its terms, and comes from partial sums that may have cancelled.
        inputs, outputs = (max(map(program.size_of, v), default=1) for v in (op.inputs, op.outputs))
        times = max(1.0, inputs / max(outputs, 1)) ** 0.25
        if not _has_derivative(program, op):
            return lambda *operands: [
                self._moved(x, _relative_error(x.dtype) ** -0.3 if holds_floats(x) else 0)
                for x in op.apply(*map(jax.lax.stop_gradient, operands))
            ]
        return lambda *operands: [
            self._moved(x, times) for x in op.apply(*(self._moved(x, times) for x in operands))
        ]

    def _run_body(self, body: Program, arguments: Sequence[Any]) -> list[Any]:
        perturbed = self.applied_to(body, has_exact_inputs=True)
        known = run_without_draws(perturbed, arguments).known
        return [jnp.asarray(known[var], body.types[var].dtype) for var in body.release]


def _has_derivative(program: Program, op: Op) -> bool:
    if op.name in PRIMITIVES:
        return True

    def differentiated(*operands: Any) -> Any:
        def of_floats(scale: Array) -> Sequence[Any]:
            return op.apply(
                *(x * scale.astype(x.dtype) if holds_floats(x) else x for x in operands)
            )

        return jax.jvp(of_floats, (1.0,), (1.0,))[0]

    try:
        jax.eval_shape(differentiated, *(program.types[var] for var in op.inputs))
    except NO_DERIVATIVE:
        return False
    return True
