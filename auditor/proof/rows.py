"""Follows the axis of records through a program, so that one row can stand for them all.

An array with that axis is held as the node for the changed record's row. The row keeps the axis,
with a size of 1, or of k where a reshape has merged k entries for each record into it.

Under add/remove the axis has a symbolic length. Removing a record moves the later ones up, so no
rule there lets a row's position matter. An axis of a fixed length is then one that was padded.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from auditor.proof import boxes
from auditor.proof.branching import Branching
from auditor.proof.differences import A, Cases, cone_of
from auditor.proof.domains import Neighbours
from auditor.proof.graph import BOOL, Graph, positions
from auditor.proof.lowering import (
    ELEMENTWISE,
    IDENTITIES,
    REDUCTIONS,
    NoRule,
    Params,
    Type,
    lowered,
)
from auditor.proof.nodes import Kind, Node

# This is a whole number, or a symbolic one of JAX's.
Size = Any
_ALONG = {"sort": "dimension", "cumsum": "axis", "concatenate": "dimension", "split": "axis"}
_POOLING = ("reduce_window_", "select_and_")


class Rows(NamedTuple):
    node: Node
    axis: int
    # This is the number of rows.
    length: Size


Operand = Node | Rows


class _Plan(NamedTuple):
    """This says how a primitive treats each row by itself."""

    # These are the operands' axes of records. An operand with None is shared by all rows.
    axes: Sequence[int | None]
    # This is the results' axis. With None, the rows' results are combined into one.
    axis: int | None
    changed: Params = {}  # noqa: RUF012


def is_fixed(size: Size) -> bool:
    return isinstance(size, int | np.integer)


def _share(size: Size, length: Size) -> int | None:
    """Give the number of entries for each row along an axis, if that is a whole number."""
    if is_fixed(size) and not is_fixed(length):
        return None
    share = 1 if size == length else size // length
    return int(share) if is_fixed(share) and share * length == size and share else None


class RowRules:
    """These apply a primitive to arrays that have an axis of records."""

    def __init__(self, graph: Graph, neighbours: Neighbours, size: Size) -> None:
        self._graph, self._neighbours, self._size = graph, neighbours, size
        self._is_real = graph.input("is_real", boxes.anything(BOOL, (1,)), BOOL, Kind.ROW)
        self._public_row = cache(self._new_public_row)
        self._count: Node | None = None
        # These draws are matched to padded rows as if no position mattered, so they must be secret.
        self.exchanged: list[Node] = []

    def apply(
        self,
        name: str,
        params: Params,
        args: Sequence[Operand],
        given: Sequence[Type],
        results: Sequence[Type],
    ) -> list[Operand]:
        """Apply a primitive whose operands have the `given` types, or raise NoRule."""
        if special := self._of_size(name, params, args, results[0]):
            return [special]
        leader = next((k for k, arg in enumerate(args) if isinstance(arg, Rows)), None)
        if leader is None:
            return [self._repeated(name, params, args, results[0])]
        rows, shapes = args[leader], [each.shape for each in given]
        assert isinstance(rows, Rows)
        plan = _plan(name, params, leader, rows, shapes, results[0].shape)
        nodes = [self.row_of(x, axis, rows.length) for x, axis in zip(args, plan.axes, strict=True)]
        types = [x._replace(shape=row_shape(x.shape, plan.axis, rows.length)) for x in results]
        if plan.axis is None:
            return [self._combined(name, params, nodes, types, rows.length)]
        found = lowered(self._graph, name, {**params, **plan.changed}, nodes, types)
        if (
            name == "or"
            and _is_about_labels(found[0])
            and _always_holds(self._neighbours, found[0])
        ):
            found = [self._graph.constant(np.ones(found[0].shape, bool))]
        return [Rows(node, plan.axis, rows.length) for node in found]

    def symbolic_axis(self, shape: Sequence[Size]) -> tuple[int, Size]:
        """Give the one axis whose length is symbolic, and its number of rows."""
        axes = [axis for axis, size in enumerate(shape) if not is_fixed(size)]
        if len(axes) != 1:
            raise NoRule
        return axes[0], self._size if _share(shape[axes[0]], self._size) else shape[axes[0]]

    def _repeated(self, name: str, params: Params, args: Sequence[Any], result: Type) -> Rows:
        """Make an array that has the same row for each record."""
        axis, length = self.symbolic_axis(result.shape)
        is_uniform = name == "broadcast_in_dim" or (name == "iota" and params["dimension"] != axis)
        if not is_uniform or any(arg.kind != Kind.PUBLIC for arg in args):
            raise NoRule
        row = Type(row_shape(result.shape, axis, length), result.dtype)
        return Rows(lowered(self._graph, name, params, args, [row])[0], axis, length)

    def row_of(self, value: Operand, axis: int | None, length: Size) -> Node:
        """Give an operand's row. A public array may have rows too, or be shared by all of them."""
        if isinstance(value, Rows):
            if (value.axis, value.length) != (axis, length):
                raise NoRule
            return value.node
        if value.kind != Kind.PUBLIC:
            raise NoRule
        return value if axis is None else self._public_row(value, axis, length)

    def _new_public_row(self, node: Node, axis: int, length: int) -> Node:
        graph = self._graph
        if not node.shape or (node.shape[axis] == 1 and length != 1):
            return node
        shape = row_shape(node.shape, axis, length)
        if node.name == "broadcast":
            return graph.broadcast(self._public_row(node.args[0], axis, length), shape)
        if node.name in boxes.ELEMENTWISE:
            args = (self._public_row(arg, axis, length) for arg in node.args)
            return graph.each(node.name, *args, dtype=node.dtype, **node.params)
        cut = (*node.shape[:axis], length, *shape[axis:])
        by_row = np.moveaxis(positions(node).reshape(cut), axis, 0)
        if (draw := node.without("reshape")).part:
            return self._drawn_row(draw, by_row)
        if (
            node.name == "reshape"
            and (inner := _reshaped(node.shape, axis, node.args[0].shape, length)) is not None
        ):
            return graph.reshape(self._public_row(node.args[0], inner, length), shape)
        if node.value is not None and ((rows := node.value.ravel()[by_row]) == rows[0]).all():
            return graph.constant(rows[0])
        if not self._neighbours.replaces:
            raise NoRule
        box = boxes.hull_over(node.box.map(lambda x: x.reshape(1, -1)[:, by_row]), 1)
        shared = graph.input("shared", box, node.dtype, Kind.ROW, [node])
        shared.is_whole = node.is_whole
        return shared

    def _drawn_row(self, draw: Node, by_row: np.ndarray) -> Node:
        row = self._graph.regrouped(draw, by_row, Kind.ROW)
        if not self._neighbours.replaces:
            if any(arg.without("broadcast").size > 1 for arg in draw.args):
                raise NoRule
            self.exchanged.append(row.without("reshape"))
        return row

    def _combined(
        self, name: str, params: Params, nodes: list[Node], types: list[Type], length: Size
    ) -> Node:
        """Reduce, contract or scatter along the axis of records."""
        graph, start = self._graph, nodes[0]
        if name == "scatter-add":
            nodes[0] = graph.constant(np.zeros(start.shape), start.dtype)
        (row,) = lowered(graph, name, params, nodes, types)
        if name == "scatter-add":
            return graph.each("add", start, self.summed(row, length))
        if name in ("reduce_sum", "dot_general"):
            return self.summed(row, length)
        box = row.box
        if name == "reduce_and" and _always_holds(self._neighbours, row):
            box = boxes.exactly(np.ones(box.shape))
        if not (is_fixed(length) or (length == self._size and self._neighbours.least)):
            extremes = boxes.anything(row.dtype, (1,))  # The extreme of no rows is one of these.
            end = extremes.low if REDUCTIONS[name] == "reduce_max" else extremes.high
            box = boxes.hull(box, boxes.exactly(end[0]))
        if box.is_point.all() and not row.is_float:
            return graph.constant(box.low[0], row.dtype)
        return graph.input("unknown", box, row.dtype, Kind.TOTAL, [row])

    def summed(self, row: Node, length: Size) -> Node:
        """Add up a row over all the records, or raise NoRule."""
        neighbours = self._neighbours
        if row.is_coarse or not (is_fixed(length) or length == self._size):
            raise NoRule
        counts = (length, length) if is_fixed(length) else (neighbours.least, neighbours.most)
        real = boxes.mul(row.box, boxes.between(*counts))
        cancels = real.may_be_plus_inf & real.may_be_minus_inf
        real = boxes.filled(real)._replace(nan=real.nan | cancels)
        box = boxes.fitted(real, row.dtype)
        total = self._graph.input("sum", box, row.dtype, Kind.TOTAL, [row], length=length)
        total.is_whole, total.is_unsigned = row.is_whole, row.is_unsigned
        overflows = boxes.overflows(real, row.dtype) | (box.inf & ~row.box.inf)
        total.is_spoiled = bool(overflows.any())
        return total

    def whole(self, value: Operand) -> Node:
        """Give up the axis of records, for an array in which one row may differ."""
        if isinstance(value, Node):
            return value
        if not self._neighbours.replaces or self._neighbours.changing > 1:
            raise NoRule
        if value.node.kind == Kind.PUBLIC:
            return self._graph.take([value.node], tiled(value))
        index = tiled(value)
        along = np.arange(index.shape[value.axis]) // value.node.shape[value.axis]
        row = np.broadcast_to(along.reshape(-1, *[1] * (index.ndim - value.axis - 1)), index.shape)
        box = value.node.box.map(lambda x: x.reshape(1, -1)[:, index])
        node = self._graph.input(
            "rows", box, value.node.dtype, Kind.TOTAL, [value.node], index=index, row=row
        )
        node.is_whole = value.node.is_whole
        return node

    def _of_size(
        self, name: str, params: Params, args: Sequence[Any], result: Type
    ) -> Operand | None:
        """Read the number of records as a value, and the ways of padding to a fixed number."""
        graph = self._graph
        if name == "dim_as_value":
            if (share := _share(params["dim"], self._size)) is None:
                raise NoRule
            count = self._count = self._count or self.summed(
                graph.constant(1, result.dtype), self._size
            )
            return count if share == 1 else graph.each("mul", count, share)
        if self._neighbours.replaces or not args or not all(map(is_fixed, result.shape)):
            return None
        own = [x for x in args if isinstance(x, Rows) and not is_fixed(x.length)]
        if not own or own[0].length != self._size or own[0].node.shape[own[0].axis] != 1:
            return None
        rows, first = own[0], args[0]
        axis, shape = rows.axis, rows.node.shape
        if len(result.shape) != len(shape) or shape != (
            *result.shape[:axis],
            1,
            *result.shape[axis + 1 :],
        ):
            return None
        length = result.shape[axis]
        if name == "pad" and first is rows:
            config = params["padding_config"]
            is_plain = all(low == 0 == interior for low, _, interior in config)
            filler = self.row_of(args[1], None, length) if is_plain else None
        elif name == "concatenate" and first is rows and len(own) == len(args) == 2:
            filler = own[1].node if own[1].node.kind == Kind.PUBLIC else None
        elif first is not rows and _writes_from_start(name, params, args, rows):
            filler = self.row_of(first, axis, length)
            if name == "scatter-add":
                rows = rows._replace(node=graph.each("add", filler, rows.node))
        else:
            return None
        if filler is None or length < self._neighbours.most:
            raise NoRule
        return Rows(graph.each("select_n", self._is_real, filler, rows.node), axis, length)

    def real_rows(self, name: str, args: Sequence[Operand]) -> Rows | None:
        """Read `arange(length) < len(data)`, which marks the rows that are not padding."""
        if name not in ("lt", "gt") or not all(isinstance(arg, Node) for arg in args):
            return None
        index, count = args if name == "lt" else args[::-1]
        assert isinstance(index, Node)
        assert isinstance(count, Node)
        if count is not self._count or index.value is None or index.size < self._neighbours.most:
            return None
        if not np.array_equal(index.value, np.arange(index.size)):
            return None
        return Rows(self._graph.reshape(self._is_real, (1,)), 0, index.size)


def _is_about_labels(condition: Node) -> bool:
    """Tell whether a condition reads only the record's labels, as a test of a support does."""
    inputs = [node for node in cone_of([condition]) if node.is_input and node.value is None]
    are_labels = all(node.name == "record" and node.is_whole for node in inputs)
    return condition.dtype == BOOL and condition.kind == Kind.ROW and are_labels


def _always_holds(neighbours: Neighbours, condition: Node) -> bool:
    """Tell whether a condition holds for every record, if need be by splitting their range."""

    def failure(cases: Cases) -> np.ndarray:
        low = cases.value(condition, A).box.low
        return 1 - low.reshape(len(low), -1).min(axis=1, keepdims=True)

    one_record = neighbours._replace(replaces=False, changing=1)
    is_padded = any(node.name == "is_real" for node in cone_of([condition]))
    return not is_padded and Branching(one_record).worst([condition], failure, {}).figures[0] <= 0


def tiled(rows: Rows) -> np.ndarray:
    """Give, for each entry of the whole array, its position in the row."""
    repeats = [rows.length if axis == rows.axis else 1 for axis in range(len(rows.node.shape))]
    return np.tile(positions(rows.node), repeats)


def row_shape(shape: Sequence[Size], axis: int | None, length: Size) -> tuple[int, ...]:
    sizes: list[Any] = [_share(x, length) if k == axis else x for k, x in enumerate(shape)]
    if not all(map(is_fixed, sizes)):
        raise NoRule
    return tuple(sizes)


def _writes_from_start(name: str, params: Params, args: Sequence[Operand], rows: Rows) -> bool:
    """Tell whether the rows are one window, written over the start of the first operand."""
    if name == "dynamic_update_slice":
        starts, update = args[2:], args[1]
    elif name in ("scatter", "scatter-add"):
        starts, update = args[1:2], args[2]
        if len(params["dimension_numbers"].update_window_dims) != len(rows.node.shape):
            return False
    else:
        return False
    are_zero = all(
        isinstance(x, Node) and x.value is not None and not x.value.any() for x in starts
    )
    return update is rows and are_zero


def _reshaped(shape: Sequence[Size], axis: int, new: Sequence[Size], length: Size) -> int | None:
    """Find the axis of records after a reshape. The records must stay its slowest index."""
    before = math.prod(shape[:axis])
    found = (k for k in range(len(new)) if math.prod(new[:k]) == before and _share(new[k], length))
    return next(found, None)


def _without(axis: int, dropped: Sequence[int]) -> int:
    return axis - sum(other < axis for other in dropped)


def _plan(
    name: str,
    params: Params,
    leader: int,
    rows: Rows,
    shapes: Sequence[Sequence[Size]],
    result: Sequence[Size],
) -> _Plan:
    """Plan a primitive whose operand number `leader` has these rows, or raise NoRule."""
    axis, size, own = rows.axis, shapes[leader][rows.axis], rows.node.shape[rows.axis]
    alike = [axis] * len(shapes)
    if name in ELEMENTWISE and result[axis] == size:
        return _Plan([axis if shape and shape[axis] == size else None for shape in shapes], axis)
    if name in IDENTITIES and len(shapes) == 1:
        return _Plan(alike, axis)
    if name in _ALONG and params[_ALONG[name]] != axis:
        return _Plan(alike, axis)
    if name in REDUCTIONS or (name in ("argmax", "argmin") and axis not in params["axes"]):
        return _Plan(alike, None if axis in params["axes"] else _without(axis, params["axes"]))
    if name.startswith(_POOLING):
        steps = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
        if all(params[k][axis] == 1 for k in steps if k in params) and not any(
            params["padding"][axis]
        ):
            return _Plan(alike, axis)

    def with_own(field: str) -> Params:
        return {field: tuple(own if k == axis else x for k, x in enumerate(params[field]))}

    match name:
        case "broadcast_in_dim" if result[params["broadcast_dimensions"][axis]] == size:
            return _Plan(alike, params["broadcast_dimensions"][axis])
        case "reshape" | "squeeze":
            order = list((name == "reshape" and params["dimensions"]) or range(len(shapes[0])))
            ordered = [shapes[0][k] for k in order]
            if (found := _reshaped(ordered, order.index(axis), result, rows.length)) is not None:
                return _Plan(alike, found)
        case "transpose":
            return _Plan(alike, list(params["permutation"]).index(axis))
        case "rev" if axis not in params["dimensions"]:
            return _Plan(alike, axis)
        case "tile" if params["reps"][axis] == 1:
            return _Plan(alike, axis)
        case "stack":
            return _Plan(alike, axis + (params["axis"] <= axis))
        case "unstack" if params["axis"] != axis:
            return _Plan(alike, _without(axis, [params["axis"]]))
        case "slice" if result[axis] == size:
            return _Plan(alike, axis, with_own("limit_indices"))
        case "pad" if not any(params["padding_config"][axis]):
            return _Plan([axis, None], axis)
        case "dynamic_slice" if result[axis] == size:
            return _Plan([axis, *[None] * len(result)], axis, with_own("slice_sizes"))
        case "dynamic_update_slice" if shapes[0][axis] == shapes[1][axis]:
            return _Plan([axis, axis, *[None] * len(result)], axis)
        case "dot_general":
            return _dot_plan(params, leader, axis, shapes)
        case "gather":
            return _gather_plan(params, leader, rows, shapes, result, with_own)
        case "scatter" | "scatter-add":
            return _scatter_plan(name, params, leader, rows, shapes)
        case "conv_general_dilated":
            return _convolution_plan(params, leader, rows)
    raise NoRule


def _dot_plan(params: Params, side: int, axis: int, shapes: Sequence[Sequence[Size]]) -> _Plan:
    contracted, batches = params["dimension_numbers"]
    for paired in (contracted, batches):
        if axis in paired[side]:
            at = list(paired[side]).index(axis)
            return _Plan([paired[0][at], paired[1][at]], None if paired is contracted else at)
    before = len(shapes[0]) - len(contracted[0]) if side else len(batches[0])
    own = before + _without(axis, (*contracted[side], *batches[side]))
    return _Plan([None, axis] if side else [axis, None], own)


def _gather_plan(
    params: Params,
    leader: int,
    rows: Rows,
    shapes: Sequence[Sequence[Size]],
    result: Sequence[Size],
    with_own: Any,
) -> _Plan:
    numbers, axis = params["dimension_numbers"], rows.axis
    in_table, in_indices = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    if leader == 0 and axis not in in_table:
        if axis in numbers.collapsed_slice_dims:
            raise NoRule
        if params["slice_sizes"][axis] != shapes[0][axis]:
            raise NoRule
        at = _without(axis, (*numbers.collapsed_slice_dims, *in_table))
        return _Plan([axis, None], numbers.offset_dims[at], with_own("slice_sizes"))
    along = in_indices[in_table.index(axis)] if leader == 0 else axis
    if along == len(shapes[1]) - 1:
        raise NoRule
    table = in_table[in_indices.index(along)] if along in in_indices else None
    return _Plan(
        [table, along], [k for k in range(len(result)) if k not in numbers.offset_dims][along]
    )


def _scatter_plan(
    name: str, params: Params, leader: int, rows: Rows, shapes: Sequence[Sequence[Size]]
) -> _Plan:
    numbers = params["dimension_numbers"]
    in_table, in_indices = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    single = (*numbers.inserted_window_dims, *in_table)
    spanned = [k for k in range(len(shapes[0])) if k not in single]
    listed = [k for k in range(len(shapes[2])) if k not in numbers.update_window_dims]
    # An axis runs along the windows, or else from one window to the next.
    plans = [
        _Plan([table, None, update], table)
        for table, update in zip(spanned, numbers.update_window_dims, strict=True)
        if shapes[0][table] == shapes[2][update]
    ]
    for along, update in enumerate(listed):
        table = in_table[in_indices.index(along)] if along in in_indices else None
        if table is not None or name == "scatter-add":
            plans.append(_Plan([table, along, update], table))
    if (plan := next((x for x in plans if x.axes[leader] == rows.axis), None)) is None:
        raise NoRule
    return plan


def _convolution_plan(params: Params, leader: int, rows: Rows) -> _Plan:
    """The records are the batch, or the filters, or else the groups into which vmap puts both."""
    inputs, filters, outputs = params["dimension_numbers"]
    features, batches = params["feature_group_count"], params["batch_group_count"]
    plans = []
    if batches == 1:
        plans.append(_Plan([inputs[0], None], outputs[0]))
    if batches == 1 == features:
        plans.append(_Plan([None, filters[0]], outputs[1]))
    if batches == 1 and _share(features, rows.length):
        plans.append(_Plan([inputs[1], filters[0]], outputs[1]))
    if features == 1 and _share(batches, rows.length):
        plans.append(_Plan([inputs[0], filters[0]], outputs[1]))
    if (plan := next((x for x in plans if x.axes[leader] == rows.axis), None)) is None:
        raise NoRule
    return plan
