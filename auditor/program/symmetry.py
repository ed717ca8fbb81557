"""Proves, for simple programs, that the order of the records cannot matter.

An operation pairs up axes of its operands, and either keeps each such group as an axis of its
result or reduces it in a way that ignores order. The records' axis is followed through the groups.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from auditor.program.ir import Draw, Op, Program, Step, Var
from auditor.program.primitives import Trait, has
from auditor.spec.datasets import Dataset, columns, parted

_COMMUTING_SCATTERS = {"scatter-add", "scatter-min", "scatter-max"}
# Over floats, these round differently in each order. The operands are those that they add up.
_ROUNDING = {"reduce_sum": (0,), "scatter-add": (0, 2), "reduce_prod": None, "dot_general": None}


class Exactness(NamedTuple):
    """Float sums over the records whose rounding would matter, unless they are exact."""

    sums: list[Op]
    # It releases whether each is, in a run.
    tests: Program


class Symmetry(NamedTuple):
    # The first step that may tell one order from another, or "release" if the release may.
    obstacle: Step | str | None = None
    # A float sum over the records moves some probabilities by its rounding error.
    rounds: bool = False
    # Order is ignored only on datasets on which these are exact in every run.
    exactness: Exactness | None = None


class _Axes(NamedTuple):
    """Axes that an operation reads in step: by operand, and that of its result if it keeps one."""

    operands: dict[int, int]
    result: int | None


def symmetry_of(program: Program, dataset: Dataset) -> Symmetry:
    """Whether each order of the private records gives the same run, draw for draw."""
    # Variables that are permuted with the records, by axis; and axes along which one is constant.
    permuted: dict[Var, int] = dict.fromkeys(program.data[: len(columns(parted(dataset)[0]))], 0)
    flat: dict[Var, set[int]] = defaultdict(set)
    sums: list[Op] = []

    def is_flat(var: Var, axis: int) -> bool:
        return program.types[var].shape[axis] == 1 or axis in flat[var]

    def follow(op: Op) -> bool:
        moving = {k: permuted[var] for k, var in enumerate(op.inputs) if var in permuted}
        is_followed, output = not moving, op.outputs[0] if op.outputs else -1
        for operands, result in _groups(program, op):
            still = (is_flat(op.inputs[k], axis) for k, axis in operands.items() if k not in moving)
            if not all(still):
                continue
            if moving and moving.items() <= operands.items():
                is_followed = True
                if result is not None:
                    permuted[output] = result
                elif op.name in _ROUNDING and _is_float(program, output):
                    sums.append(op)
            elif result is not None and not moving.keys() & operands.keys():
                flat[output].add(result)
        return is_followed

    for step in program.steps:
        if not (follow(step) if isinstance(step, Op) else permuted.keys().isdisjoint(step.inputs)):
            return Symmetry(step)
    if not permuted.keys().isdisjoint(program.release):
        return Symmetry("release")
    fragile = _fragile(program, sums)
    if unchecked := [op for op in fragile if _ROUNDING[op.name] is None]:
        return Symmetry(unchecked[0])
    return Symmetry(None, len(fragile) < len(sums), _exactness(program, fragile))


def _is_float(program: Program, var: Var) -> bool:
    return bool(jnp.issubdtype(program.types[var].dtype, jnp.inexact))


def _groups(program: Program, op: Op) -> Iterator[_Axes]:
    """Those along which the operation treats every position alike. An unknown one has none."""
    name, params = op.name, op.params
    shapes = [program.types[var].shape for var in op.inputs]
    axes = range(len(shapes[0]) if shapes else 0)
    if has(name, Trait.ELEMENTWISE):
        for axis in range(max(map(len, shapes))):
            yield _Axes({k: axis for k, shape in enumerate(shapes) if shape}, axis)
    elif name == "broadcast_in_dim":
        kept = params["broadcast_dimensions"]
        for axis in range(len(params["shape"])):
            yield _Axes({0: kept.index(axis)} if axis in kept else {}, axis)
    elif name == "transpose":
        yield from (_Axes({0: old}, new) for new, old in enumerate(params["permutation"]))
    elif has(name, Trait.ORDERLESS) or name in ("argmax", "argmin", "squeeze"):
        gone = params["dimensions" if name == "squeeze" else "axes"]
        yield from (_Axes({0: old}, new) for new, old in enumerate(_others(axes, gone)))
        yield from (_Axes({0: axis}, None) for axis in gone if has(name, Trait.ORDERLESS))
    elif name == "sort" and len(shapes) == 1:
        yield from (_Axes({0: a}, None if a == params["dimension"] else a) for a in axes)
    elif name == "dot_general":
        yield from _of_product(shapes, *params["dimension_numbers"])
    elif name == "gather":
        yield from _of_gather(shapes, params["dimension_numbers"], params["slice_sizes"])
    elif name in (*_COMMUTING_SCATTERS, "scatter"):
        groups = _of_scatter(shapes, params["dimension_numbers"])
        yield from (each for each in groups if each.result is not None or name != "scatter")


def _others(axes: range, taken: Any) -> list[int]:
    return [axis for axis in axes if axis not in taken]


def _of_product(shapes: list[Any], summed: Any, batched: Any) -> Iterator[_Axes]:
    yield from (_Axes(dict(enumerate(pair)), None) for pair in zip(*summed, strict=True))
    kept = [dict(enumerate(pair)) for pair in zip(*batched, strict=True)]
    for k, shape in enumerate(shapes):
        kept += [{k: axis} for axis in _others(range(len(shape)), (*summed[k], *batched[k]))]
    yield from (_Axes(operands, axis) for axis, operands in enumerate(kept))


def _of_gather(shapes: list[Any], numbers: Any, sizes: Any) -> Iterator[_Axes]:
    """Under `vmap`, row i of the indices reads row i of the operand, so the two move together."""
    operand, indices = shapes
    batched = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    rank = len(numbers.offset_dims) + len(indices) - 1
    for axis, result in enumerate(_others(range(rank), numbers.offset_dims)):
        yield _Axes({1: axis} | ({0: batched[axis]} if axis in batched else {}), result)
    dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    for axis, result in zip(
        _others(range(len(operand)), dropped), numbers.offset_dims, strict=True
    ):
        if sizes[axis] == operand[axis] and axis not in numbers.start_index_map:
            yield _Axes({0: axis}, result)


def _of_scatter(shapes: list[Any], numbers: Any) -> Iterator[_Axes]:
    """Under `vmap`, row i of the updates goes to row i of the result, and nothing is summed."""
    batched = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for axis, own in enumerate(_others(range(len(shapes[2])), numbers.update_window_dims)):
        result = batched.get(axis)
        yield _Axes({1: axis, 2: own} | ({} if result is None else {0: result}), result)


def _fragile(program: Program, sums: list[Op]) -> list[Op]:
    """The sums whose last bit may reach the release, or decide a comparison or a rounding."""
    reached: dict[Var, set[Op]] = defaultdict(set, {op.outputs[0]: {op} for op in sums})
    fragile: set[Op] = set()
    for step in program.steps:
        behind = set[Op]().union(*(reached[var] for var in step.inputs))
        if isinstance(step, Draw) or (isinstance(step, Op) and _tests_finiteness(step)):
            continue
        is_smooth = isinstance(step, Op) and has(step.name, Trait.CONTINUOUS)
        if isinstance(step, Op) and is_smooth and all(_is_float(program, v) for v in step.outputs):
            for var in step.outputs:
                reached[var] |= behind
        else:
            fragile |= behind
    fragile.update(*(reached[var] for var in program.release))
    return [op for op in sums if op in fragile]


def _tests_finiteness(op: Op) -> bool:
    return op.name == "is_finite" or (op.name in ("eq", "ne") and op.inputs[0] == op.inputs[1])


def _exactness(program: Program, sums: list[Op]) -> Exactness | None:
    if not sums:
        return None
    first = max(program.types) + 1
    tests = [
        Op("is_exact", tuple(op.inputs[k] for k in _ROUNDING[op.name] or ()), (var,), _is_exact)
        for var, op in enumerate(sums, first)
    ]
    results = [op.outputs[0] for op in tests]
    types = {**program.types, **dict.fromkeys(results, jax.ShapeDtypeStruct((), bool))}
    tested = replace(program, steps=(*program.steps, *tests), types=types)
    return Exactness(sums, tested.releasing(results))


def _is_exact(*parts: Any) -> list[Any]:
    """Whether the terms lie on a grid on which every partial sum, in any order, is a float."""
    terms = jnp.concatenate([jnp.ravel(part).astype(float) for part in parts])
    exponent = jnp.frexp(jnp.abs(terms).sum())[1]
    steps = jnp.ldexp(terms, jnp.finfo(parts[0].dtype).nmant - exponent)
    return [jnp.all(jnp.isfinite(steps) & (steps == steps.round()) & ((steps != 0) | (terms == 0)))]
