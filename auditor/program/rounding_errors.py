"""How far rounding can have moved what a program computes, from the arithmetic that it does.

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

from auditor.program.interpreter import NO_DERIVATIVE, run_without_draws
from auditor.program.ir import Draw, Op, Program, Step, Var, rewritten
from auditor.program.jaxprs import through_bodies
from auditor.program.primitives import PRIMITIVES, Trait, has

# Computing the errors holds about this many times the numbers of a plain run.
OVERHEAD = 5

# Primes, so that entries a fixed distance apart seldom move alike.
_PERIOD, _STRIDE = 2039, 97
_DIRECTIONS = np.random.default_rng(0).normal(size=(4, 2 * _PERIOD))
_DIRECTIONS /= np.linalg.norm(_DIRECTIONS, axis=0)


def rounding_errors(program: Program, results: Callable[[Program], Sequence[Array]]) -> list[Array]:
    """For each entry of the arrays that `results` computes by interpreting the program, its error.

    Guarantee: to first order, it is several times the true error (about 70 times in float64),
    unless the moves cancel in all four directions at once.
    Assumes: the data and the constants are rounded real numbers, unless they are whole. Rounding
    that flips a comparison or a `floor` is no error, but part of the mechanism.
    Source: the small-sample statistical condition estimates of Kenney and Laub (1994).
    """

    def moved(direction: Array) -> list[Array]:
        return [jnp.asarray(x, float) for x in results(_Moves(direction).applied_to(program))]

    def along(direction: Array) -> list[Array]:
        return jax.jvp(moved, (jnp.zeros(direction.shape),), (direction,))[1]

    moves = jax.vmap(along)(jnp.asarray(_DIRECTIONS))
    return [_finite(jnp.abs(each).sum(axis=0)) for each in moves]


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def _is_float(kind: Any) -> bool:
    return bool(jnp.issubdtype(kind.dtype, jnp.floating))


def _relative_error(dtype: Any) -> float:
    """Of one operation. Half precision has no digits to spare for a margin."""
    spacing = float(jnp.finfo(dtype).eps)
    return spacing / 2 if dtype.itemsize < 4 else spacing**0.9


@jax.custom_jvp
def _moved(value: Array, directions: Array, start: Array, times: Array) -> Array:
    return value


@_moved.defjvp
def _move(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (value, _, start, times), (earlier, directions, _, _) = primals, tangents
    return value, _with_move(value, earlier, directions, start, times)


@jax.jit  # So that JAX transforms it once for each shape, and not for each operation.
def _with_move(
    value: Array, earlier: Array, directions: Array, start: Array, times: Array
) -> Array:
    own = jax.lax.dynamic_slice(directions, [start], [min(value.size, _PERIOD)])
    shaped = own.reshape(value.shape) if own.size == value.size else jnp.resize(own, value.shape)
    size = jnp.abs(value).astype(float) * _relative_error(value.dtype) * times
    # A slope is NaN at the root of 0, and would wipe out the errors that it is later added to.
    return _finite(earlier) + (_finite(size) * shaped).astype(value.dtype)


class _Moves:
    def __init__(self, direction: Array) -> None:
        self._direction, self._starts = direction, itertools.count(0, _STRIDE)

    def applied_to(self, program: Program, *, has_exact_inputs: bool = False) -> Program:
        def stated(var: Var) -> Op:
            return Op("moved", (var,), (var,), lambda x: [self._off(x, x != jnp.round(x))])

        def rewrite(step: Op | Draw) -> list[Step]:
            if isinstance(step, Op):
                return [replace(step, apply=self._rounding(program, step))]
            return [step, stated(step.output)] if _is_float(program.types[step.output]) else [step]

        program = program.pruned()
        used = {var for step in program.steps for var in step.inputs}.union(program.release)
        given = [] if has_exact_inputs else [program.key, *program.data]
        inputs = [v for v in (*given, *program.constants) if v in used]
        first = [stated(var) for var in inputs if _is_float(program.types[var])]
        return replace(program, steps=(*first, *rewritten(program.steps, rewrite)))

    def _off(self, value: Any, times: Any = 1.0) -> Any:
        """The value, moved by so many rounding errors."""
        value = jnp.asarray(value)
        if not (_is_float(value) and value.size):
            return value
        return _moved(value, self._direction, next(self._starts) % _PERIOD, times)

    def _rounding(self, program: Program, op: Op) -> Callable[..., Sequence[Any]]:
        """The operation's `apply`, with its rounding as a move."""
        gives_floats = any(_is_float(program.types[var]) for var in op.outputs)
        if has(op.name, Trait.EXACT) or not gives_floats:
            return op.apply if op.name != "stop_gradient" else lambda value: [value]
        if through := through_bodies(op, self._run_body):
            return through
        if op.name == "convert_element_type":

            def converted(value: Any) -> list[Any]:
                (result,) = op.apply(value)
                return [self._off(result, result.astype(float) != jnp.asarray(value, float))]

            return converted
        if has(op.name, Trait.ELEMENTWISE):
            return lambda *operands: [self._off(x) for x in op.apply(*operands)]
        # A sum's error grows with its terms, and comes from partial sums that may have cancelled.
        inputs, outputs = (max(map(program.size_of, v), default=1) for v in (op.inputs, op.outputs))
        times = max(1.0, inputs / max(outputs, 1)) ** 0.25
        if not _has_derivative(program, op):
            return lambda *operands: [
                self._off(x, _relative_error(x.dtype) ** -0.3 if _is_float(x) else 0)
                for x in op.apply(*map(jax.lax.stop_gradient, operands))
            ]
        return lambda *operands: [
            self._off(x, times) for x in op.apply(*(self._off(x, times) for x in operands))
        ]

    def _run_body(self, body: Program, arguments: Sequence[Any]) -> list[Any]:
        moving = self.applied_to(body, has_exact_inputs=True)
        known = run_without_draws(moving, arguments).known
        return [jnp.asarray(known[var], body.types[var].dtype) for var in body.release]


def _has_derivative(program: Program, op: Op) -> bool:
    if op.name in PRIMITIVES:
        return True

    def differentiated(*operands: Any) -> Any:
        def of_floats(scale: Array) -> Sequence[Any]:
            return op.apply(*(x * scale.astype(x.dtype) if _is_float(x) else x for x in operands))

        return jax.jvp(of_floats, (1.0,), (1.0,))[0]

    try:
        jax.eval_shape(differentiated, *(program.types[var] for var in op.inputs))
    except NO_DERIVATIVE:
        return False
    return True
