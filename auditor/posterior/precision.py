"""How far rounding can have moved a log density, and whether a zero density is a true one.

An optimiser that is sent into the tails finds cancellation noise there, and would report it as
a privacy loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from auditor.program.interpreter import NO_DERIVATIVE, results_of
from auditor.program.ir import Draw, Op, Program, Step, rewritten, walk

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
