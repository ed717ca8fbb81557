"""Computes a region's unknown from its result, once the region is known to allow that.

An inverse takes the lowest and the highest value that the result may have, and then the region's
given variables. It returns the same two limits on the unknown.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.program.intervals import POSITIVE, Interval
from auditor.program.ir import Program, Var
from auditor.program.monotone import Monotone, Region
from auditor.program.primitives import Trait, has, linear_positions

Inverse = Callable[..., list[Array]]

_LARGEST_MATRIX, _WORST_CONDITION = 2**16, 1e6
# A result may be off by this many roundings.
_ROUNDINGS = 16
# Halvings of the range of all floats: to reach one, and to enclose it to about seven digits.
_TO_LAST_BIT, _TO_ENCLOSE = 64, 36


def is_affine_region(program: Program, region: Region) -> bool:
    """Tell whether the result is an affine function of the unknown."""
    moving: set[Var] = {region.unknown}
    for op in region.ops:
        places = {place for place, var in enumerate(op.inputs) if var in moving}
        is_scaling = op.name in ("div", "convert_element_type") and places == {0}
        is_product = has(op.name, Trait.BILINEAR) and len(places) == 1
        is_sum = places <= {*linear_positions(op.name, len(op.inputs))}
        kind = program.types[op.outputs[0]].dtype
        if not (is_scaling or is_product or is_sum) or kind not in (np.float32, np.float64):
            return False
        moving.update(op.outputs)
    return program.is_float(region.unknown)


def of_affine_entries(program: Program, region: Region) -> Inverse:
    """Invert a region that scales and shifts each entry."""

    def inverse(low: Array, high: Array, *given: Array) -> list[Array]:
        zero = jnp.zeros(jnp.shape(low))
        offset, slope = jax.jvp(function_of(program, region, given), (zero,), (zero + 1,))
        return _in_order((low - offset) / slope, (high - offset) / slope)

    return inverse


def of_monotone_entries(
    program: Program, region: Region, shape: Monotone, domain: Interval, *, is_exact: bool
) -> Inverse:
    """Invert a region that is monotone in each entry, by bisection."""

    def inverse(low: Array, high: Array, *given: Array) -> list[Array]:
        function = function_of(program, region, given)
        ends = _in_order(shape.direction * low.astype(float), shape.direction * high.astype(float))
        rising = lambda x: shape.direction * function(x)  # noqa: E731
        return _preimage(program, region, rising, ends, domain, is_exact)

    return inverse


def of_rays(program: Program, region: Region, shape: Monotone, *, is_exact: bool) -> Inverse:
    """Invert a region that changes only the unknown's length, by bisection on that length."""

    def inverse(result: Array, _: Array, *given: Array) -> list[Array]:
        function, length = function_of(program, region, given), _length(result.astype(float))
        unit = shape.direction * result / length
        grown = lambda t: _length(function(t * unit))  # noqa: E731
        ends = _preimage(program, region, grown, [length, length], POSITIVE, is_exact)
        return _in_order(*(jnp.where(unit == 0, 0.0, t * unit) for t in ends))

    return inverse


def of_matrix(program: Program, region: Region, given: Sequence[np.ndarray]) -> Inverse | None:
    """Invert an affine region with these given values, if it is small and well conditioned."""
    inputs, outputs = program.size_of(region.unknown), program.size_of(region.result)
    if not 0 < inputs <= outputs <= _LARGEST_MATRIX // inputs:
        return None
    function, zero = (
        function_of(program, region, given),
        np.zeros(program.types[region.unknown].shape),
    )
    offset, slopes = jax.device_get(jax.jit(lambda x: (function(x), jax.jacfwd(function)(x)))(zero))
    matrix = slopes.reshape(outputs, inputs)
    if not (np.isfinite(matrix).all() and np.linalg.cond(matrix) < _WORST_CONDITION):
        return None
    undone = np.linalg.pinv(matrix)
    return lambda result, *_: [(undone @ jnp.ravel(result - offset)).reshape(zero.shape)] * 2


def function_of(program: Program, region: Region, given: Sequence[Any]) -> Callable[[Any], Array]:
    """Make the function from a region's unknown to its result, as a float."""

    def function(unknown: Any) -> Array:
        values = dict(zip(region.given, given, strict=True))
        values[region.unknown] = jnp.asarray(unknown, program.types[region.unknown].dtype)
        for op in region.ops:
            values.update(zip(op.outputs, op.apply(*map(values.get, op.inputs)), strict=True))
        return jnp.asarray(values[region.result], float)

    return function


def _length(vector: Array) -> Array:
    return jnp.sqrt(jnp.sum(vector**2))


def _in_order(first: Array, second: Array) -> list[Array]:
    return [jnp.minimum(first, second), jnp.maximum(first, second)]


def _preimage(
    program: Program,
    region: Region,
    rising: Callable[[Array], Array],
    ends: Sequence[Array],
    domain: Interval,
    is_exact: bool,
) -> list[Array]:
    """Enclose the numbers that a rising function maps between two ends, or find the one."""
    # Squares and cubes of larger numbers could overflow, and the function would not rise there.
    largest = float(jnp.finfo(program.types[region.unknown].dtype).max) ** 0.2
    least, most = max(domain.low, -largest), min(domain.high, largest)

    def first(is_past: Callable[[Array], Array], halvings: int) -> tuple[Array, Array]:
        def halved(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            below, above = bracket
            middle = (below >> 1) + (above >> 1) + (below & above & 1)
            value = rising(_float_at(middle))
            is_above = jnp.where(jnp.isnan(value), middle > 0, is_past(value))
            return jnp.where(is_above, below, middle), jnp.where(is_above, middle, above)

        low, high = (jnp.full(ends[0].shape, _rank_of(end)) for end in (least, most))
        below, above = map(_float_at, jax.lax.fori_loop(0, halvings, halved, (low, high)))
        return below, above

    if is_exact:
        found = first(lambda value: value >= ends[0], _TO_LAST_BIT)[1]
        return [jnp.where(jnp.isfinite(ends[0]), found, jnp.nan)] * 2
    kind = program.types[region.result].dtype
    slack = _ROUNDINGS * float(jnp.finfo(kind).eps) if kind in (np.float32, np.float64) else 0.0
    lowest, highest = (
        end * (1 + k * slack * jnp.sign(end)) for end, k in zip(ends, (-1, 1), strict=True)
    )
    low = first(lambda value: ~(value < lowest), _TO_ENCLOSE)[0]
    high = first(lambda value: value > highest, _TO_ENCLOSE)[1]
    return [jnp.where(low > least, low, domain.low), jnp.where(high < most, high, domain.high)]


def _rank_of(value: float) -> np.int64:
    """Number the floats in order, with 0 at 0."""
    return np.int64(np.sign(value)) * np.float64(abs(value)).view(np.int64)


def _float_at(rank: Array) -> Array:
    return jnp.sign(rank) * jax.lax.bitcast_convert_type(jnp.abs(rank), jnp.float64)
