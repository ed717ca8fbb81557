"""Proves, for simple programs, that the order of the records cannot matter.

An operation pairs up axes of its operands, and either keeps each such group as an axis of its
result or reduces it in a way that ignores order. The records' axis is followed through the groups.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from auditor.program.ir import Draw, Op, Program, Step, Var
from auditor.program.primitives import Trait, has
from auditor.program.walk import Analysis
from auditor.spec.datasets import Dataset, columns, split_public

_COMMUTING_SCATTERS = {"scatter-add", "scatter-min", "scatter-max"}
# Over floats, these round differently in each order. Each lists the operands that it adds up, or
# None if its exactness cannot be tested.
_ROUNDING = {"reduce_sum": (0,), "scatter-add": (0, 2), "reduce_prod": None, "dot_general": None}


class Exactness(NamedTuple):
    """The rounding of these float sums over the records would matter, unless they are exact."""

    sums: list[Op]
    # This releases whether each sum is exact in a run.
    tests: Program


class Symmetry(NamedTuple):
    """This says whether, and on what conditions, a program ignores the order of the records."""

    # This is the first step that may tell one order from another, or "release" if that may.
    obstacle: Step | str | None = None
    # A float sum over the records moves some probabilities by its rounding error.
    rounds: bool = False
    # Order is ignored only on datasets on which these are exact in every run.
    exactness: Exactness | None = None


class _Axes(NamedTuple):
    """An operation reads these axes of its operands in step, and may keep them as one result."""

    operands: dict[int, int]
    result: int | None


class _Layout(NamedTuple):
    """A variable's layout says how it changes when the records are permuted."""

    # It is permuted along this axis. With None, it stays as it is.
    permuted: int | None = None
    # It is constant along these axes.
    constant: frozenset[int] = frozenset()


class _OrderMayMatter(Exception):
    """Its argument is the first step that may tell one order of the records from another."""


def symmetry_of(program: Program, dataset: Dataset) -> Symmetry:
    """Try to prove that each order of the private records gives the same run, draw for draw.

    Guarantee: with no obstacle it does, but for the rounding that `rounds` and `exactness` report.
    Assumes: the table of primitives is right.
    """
    axis = _RecordAxis(program, program.data[: len(columns(split_public(dataset)[0]))])
    try:
        layouts = axis.walk(program.steps)
    except _OrderMayMatter as error:
        return Symmetry(error.args[0])
    if any(layouts[var].permuted is not None for var in program.release):
        return Symmetry("release")
    fragile = _fragile(program, axis.sums)
    if unchecked := [op for op in fragile if _ROUNDING[op.name] is None]:
        return Symmetry(unchecked[0])
    return Symmetry(None, len(fragile) < len(axis.sums), _exactness(program, fragile))


class _RecordAxis(Analysis[_Layout]):
    """This follows the records' axis, and stops at the first step that has no rule for it."""

    enters_loops = False

    def __init__(self, program: Program, records: tuple[Var, ...]) -> None:
        super().__init__(dict.fromkeys(records, _Layout(permuted=0)), _Layout())
        self._program = program
        # These reduce floats over the records, so their rounding depends on the order.
        self.sums: list[Op] = []

    def of_step(self, step: Step) -> _Layout:
        if self._permuted_inputs(step):
            raise _OrderMayMatter(step)
        return _Layout()

    def of_op(self, op: Op) -> list[_Layout]:
        moving = self._permuted_inputs(op)
        is_followed, permuted, constant = not moving, None, set()
        for operands, result in _groups(self._program, op):
            others = ((op.inputs[k], axis) for k, axis in operands.items() if k not in moving)
            if not all(self._is_constant(var, axis) for var, axis in others):
                continue
            if moving and moving.items() <= operands.items():
                is_followed = True
                if result is not None:
                    permuted = result
                elif op.name in _ROUNDING and _is_inexact(self._program, op.outputs[0]):
                    self.sums.append(op)
            elif result is not None and not moving.keys() & operands.keys():
                constant.add(result)
        if not is_followed:
            raise _OrderMayMatter(op)
        # An operation with several outputs has no groups, so one layout serves them all.
        return [_Layout(permuted, frozenset(constant))] * len(op.outputs)

    def _permuted_inputs(self, step: Step) -> dict[int, int]:
        """Map the position of each permuted input to the axis along which it is permuted."""
        axes = (self.values[var].permuted for var in step.inputs)
        return {position: axis for position, axis in enumerate(axes) if axis is not None}

    def _is_constant(self, var: Var, axis: int) -> bool:
        return self._program.types[var].shape[axis] == 1 or axis in self.values[var].constant


def _is_inexact(program: Program, var: Var) -> bool:
    return bool(jnp.issubdtype(program.types[var].dtype, jnp.inexact))


def _groups(program: Program, op: Op) -> Iterator[_Axes]:
    """Yield the groups of axes along which an operation is known to treat every position alike."""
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
    """Group a gather's axes. Under `vmap`, row i of the indices reads row i of the operand."""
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
    """Group a scatter's axes. Under `vmap`, row i of the updates goes to row i of the result."""
    batched = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for axis, own in enumerate(_others(range(len(shapes[2])), numbers.update_window_dims)):
        result = batched.get(axis)
        yield _Axes({1: axis, 2: own} | ({} if result is None else {0: result}), result)


def _fragile(program: Program, sums: list[Op]) -> list[Op]:
    """List the sums whose last bit may reach the release, or decide a comparison or a rounding."""
    if not sums:
        return []
    errors = _SumErrors(program, sums)
    reached = errors.walk(program.steps)
    fragile = errors.amplified.union(*(reached[var] for var in program.release))
    return [op for op in sums if op in fragile]


class _SumErrors(Analysis[frozenset[Op]]):
    """A variable's value is the set of sums whose rounding errors reach it continuously."""

    enters_loops = False

    def __init__(self, program: Program, sums: list[Op]) -> None:
        super().__init__({op.outputs[0]: frozenset([op]) for op in sums}, frozenset())
        self._program = program
        # The errors of these sums reach a step that may be discontinuous.
        self.amplified: set[Op] = set()

    def join(self, first: frozenset[Op], second: frozenset[Op]) -> frozenset[Op]:
        return first | second

    def of_step(self, step: Step) -> frozenset[Op]:
        if isinstance(step, Draw) or (isinstance(step, Op) and _tests_finiteness(step)):
            return frozenset()
        sums = frozenset[Op]().union(*(self.values[var] for var in step.inputs))
        is_continuous = isinstance(step, Op) and has(step.name, Trait.CONTINUOUS)
        if is_continuous and all(_is_inexact(self._program, var) for var in step.outputs):
            return sums
        self.amplified |= sums
        return frozenset()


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
    """Test whether the terms lie on a grid where every partial sum, in any order, is a float."""
    terms = jnp.concatenate([jnp.ravel(part).astype(float) for part in parts])
    exponent = jnp.frexp(jnp.abs(terms).sum())[1]
    steps = jnp.ldexp(terms, jnp.finfo(parts[0].dtype).nmant - exponent)
    return [jnp.all(jnp.isfinite(steps) & (steps == steps.round()) & ((steps != 0) | (terms == 0)))]
