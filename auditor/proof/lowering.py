"""Rewrites JAX's primitives as the few operations that nodes have."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from auditor.proof import boxes
from auditor.proof.bounds import Shape
from auditor.proof.graph import INT, MOST_ENTRIES, Graph, positions
from auditor.proof.nodes import Node
from auditor.proof.rescaling import recentred

Params = Mapping[str, Any]
IDENTITIES = frozenset({"copy", "stop_gradient", "fork", "optimization_barrier"})
MOVES = frozenset(
    {"reshape", "squeeze", "broadcast_in_dim", "transpose", "rev", "slice", "tile"}
    | {"concatenate", "stack", "unstack", "split", "pad"}
)
ELEMENTWISE = boxes.ELEMENTWISE | {"add_any", "clamp", "rsqrt", "exp2"}
REDUCTIONS = {
    **{name: name for name in ("reduce_sum", "reduce_max", "reduce_min")},
    "reduce_and": "reduce_min",
    "reduce_or": "reduce_max",
}
# Of these, a proof knows only that they are finite, and 0 if one of the listed operands is.
_MIXTURES = {
    "conv_general_dilated": (0, 1),
    "reduce_window_sum": (0,),
    "reduce_window_max": (),
    "reduce_window_min": (),
    "select_and_scatter_add": (0,),
    "select_and_gather_add": (0,),
}
_MOST_PRODUCTS = MOST_ENTRIES // 4


class NoRule(Exception):
    """No rule covers this primitive with these parameters and operands."""


class Type(NamedTuple):
    shape: Shape
    dtype: Any


def holds_numbers(dtype: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.bool, jnp.integer, jnp.floating))


def lowered(
    graph: Graph, name: str, params: Params, args: Sequence[Node], results: Sequence[Type]
) -> list[Node]:
    """Give the nodes for a primitive's results, or raise NoRule."""
    if not all(map(holds_numbers, [*(x.dtype for x in args), *(x.dtype for x in results)])):
        raise NoRule
    if name in IDENTITIES:
        return [args[0]] * len(results) if len(args) == 1 else list(args)
    if not any(math.prod(result.shape) for result in results):
        return [graph.constant(np.zeros(result.shape), result.dtype) for result in results]
    if name in MOVES:
        return _moved(graph, name, params, args, results[0].shape)
    if len(results) > 1:
        raise NoRule
    (result,) = results
    if name in ELEMENTWISE:
        return [_elementwise(graph, name, params, args, result.dtype)]
    if not all(arg.size for arg in args):
        raise NoRule
    return [graph.reshape(_structured(graph, name, params, args, result), result.shape)]


def _elementwise(graph: Graph, name: str, params: Params, args: Sequence[Node], dtype: Any) -> Node:
    x, power = args[0], params.get("y") if name == "integer_pow" else args[-1].value
    if name in ("pow", "integer_pow") and power is not None and np.size(power) == 1:
        shape = np.broadcast_shapes(*(arg.shape for arg in args))
        if special := {2: "square", 0.5: "sqrt"}.get(np.asarray(power).item()):
            return graph.broadcast(graph.each(special, x), shape)
    match name:
        case "integer_pow":
            return graph.each(name, x, y=params["y"])
        case "clamp":
            return recentred(graph, graph.each("min", graph.each("max", args[1], x), args[2]))
        case "min":
            return recentred(graph, graph.each(name, *args))
        case "rsqrt":
            return graph.each("div", 1, graph.each("sqrt", x))
        case "exp2":
            return graph.each("exp", graph.each("mul", math.log(2), x))
    return graph.each("add" if name == "add_any" else name, *args, dtype=dtype)


def _moved_positions(
    name: str, params: Params, arrays: list[np.ndarray], shape: Shape
) -> list[Any]:
    """Apply one of the `MOVES` to arrays of positions."""
    x = arrays[0]
    match name:
        case "reshape" | "squeeze":
            order = params["dimensions"] if name == "reshape" else None
            return [(x if order is None else x.transpose(order)).reshape(shape)]
        case "broadcast_in_dim":
            return [np.broadcast_to(x.reshape(_with_new_axes(params, x.shape, shape)), shape)]
        case "transpose":
            return [x.transpose(params["permutation"])]
        case "rev":
            return [np.flip(x, params["dimensions"])]
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            return [x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]]
        case "tile":
            return [np.tile(x, params["reps"])]
        case "concatenate":
            return [np.concatenate(arrays, params["dimension"])]
        case "stack":
            return [np.stack(arrays, params["axis"])]
        case "unstack":
            return list(np.moveaxis(x, params["axis"], 0))
        case "split":
            return np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])
    padded = np.full(shape, arrays[1])
    config = zip(params["padding_config"], x.shape, strict=True)
    places = [low + np.arange(size) * (interior + 1) for (low, _, interior), size in config]
    are_kept = [(at >= 0) & (at < size) for at, size in zip(places, shape, strict=True)]
    padded[np.ix_(*(at[kept] for at, kept in zip(places, are_kept, strict=True)))] = x[
        np.ix_(*are_kept)
    ]
    return [padded]


def _with_new_axes(params: Params, own: Shape, shape: Shape) -> Shape:
    sizes = dict(zip(params["broadcast_dimensions"], own, strict=True))
    return tuple(sizes.get(axis, 1) for axis in range(len(shape)))


def _laid_end_to_end(shapes: Sequence[Shape]) -> list[np.ndarray]:
    """Number the entries of arrays of these shapes, through all of them."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [
        np.arange(end - math.prod(x), end).reshape(x) for x, end in zip(shapes, ends, strict=True)
    ]


def _moved(
    graph: Graph, name: str, params: Params, args: Sequence[Node], shape: Shape
) -> list[Node]:
    x = args[0]
    if name == "broadcast_in_dim":
        if x.name == "broadcast" and x.args[0].shape:
            x = x.args[0]
        return [graph.broadcast(graph.reshape(x, _with_new_axes(params, x.shape, shape)), shape)]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return [graph.reshape(x, shape)]
    arrays = _laid_end_to_end([arg.shape for arg in args])
    return [graph.take(args, np.asarray(x)) for x in _moved_positions(name, params, arrays, shape)]


def _structured(
    graph: Graph, name: str, params: Params, args: Sequence[Node], result: Type
) -> Node:
    if name == "iota":
        axis, rank = params["dimension"], len(result.shape)
        values = np.arange(result.shape[axis]).reshape(
            [-1 if k == axis else 1 for k in range(rank)]
        )
        return graph.broadcast(graph.constant(values.astype(result.dtype)), result.shape)
    if not args:
        raise NoRule
    x = args[0]
    if name in REDUCTIONS and (x.dtype == np.bool_) == (name in ("reduce_and", "reduce_or")):
        return graph.reduced(REDUCTIONS[name], x, params["axes"])
    if name in _MIXTURES and not (name.endswith(("max", "min")) and _may_see_only_padding(params)):
        return graph.apply(
            "mixture", args, *result, linear_in=_MIXTURES[name], of=_identity(name, params)
        )
    match name:
        case "argmax" | "argmin":
            return graph.apply(name, args, *result, axes=tuple(params["axes"]))
        case "sort":
            return graph.apply(name, args, *result, axes=(params["dimension"],))
        case "cumsum":
            axes = (params["axis"],)
            if not params["reverse"]:
                return graph.apply(name, args, *result, axes=axes)
            flipped = np.flip(positions(x), axes)
            return graph.take(
                [graph.apply(name, [graph.take([x], flipped)], *result, axes=axes)], flipped
            )
        case "dot_general":
            return _dot(graph, params, [graph.cast(arg, result.dtype) for arg in args], result)
        case "dynamic_slice":
            return _Windows(graph, x, dict(enumerate(args[1:])), params["slice_sizes"]).gathered()
        case "dynamic_update_slice":
            windows = _Windows(graph, x, dict(enumerate(args[2:])), args[1].shape)
            return windows.scattered(args[1], adds=False, drops=False)
        case "gather":
            return _gather(graph, params, x, args[1], result)
        case "scatter" | "scatter-add":
            return _scatter(graph, params, *args, adds=name == "scatter-add")
    raise NoRule


def _identity(name: str, params: Params) -> str:
    """Tell operations apart whose nodes do not say what they compute."""
    return f"{name} {sorted(params.items())}"


def _may_see_only_padding(params: Params) -> bool:
    windows = zip(params["padding"], params["window_dimensions"], strict=True)
    is_dilated = any(k != 1 for k in (*params["base_dilation"], *params["window_dilation"]))
    return is_dilated or any(max(padding) >= size for padding, size in windows)


def _dot(graph: Graph, params: Params, args: Sequence[Node], result: Type) -> Node:
    """Multiply every entry that meets, and sum."""
    contracted, batches = params["dimension_numbers"]
    terms = math.prod(args[0].shape[axis] for axis in contracted[0])
    if terms * math.prod(result.shape) > _MOST_PRODUCTS:
        return graph.apply("mixture", args, *result, linear_in=(0, 1), of=_identity("dot", params))
    if result.dtype == np.bool_:
        raise NoRule
    sides = []
    for side, arg in enumerate(args):
        free = [k for k in range(len(arg.shape)) if k not in (*contracted[side], *batches[side])]
        count, own = (math.prod(arg.shape[k] for k in axes) for axes in (batches[side], free))
        ordered = graph.transposed(arg, [*batches[side], *free, *contracted[side]])
        sides.append(graph.reshape(ordered, (count, *((1, own) if side else (own, 1)), terms)))
    return graph.reduced("reduce_sum", graph.each("mul", *sides), [3])


class _Windows:
    """These are windows of one size into an array, whose starts may be known only by their range.

    The array is seen as a table, with a column for each entry of the axes that the windows span.
    """

    def __init__(
        self, graph: Graph, x: Node, starts: Mapping[int, Node], sizes: Sequence[int]
    ) -> None:
        self._graph, self._x, self._sizes = graph, x, tuple(sizes)
        self._count = max((start.size for start in starts.values()), default=1)
        self._moving = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
        self._order = [*self._moving, *(k for k in range(len(sizes)) if k not in self._moving)]
        self._rows = math.prod(x.shape[axis] for axis in self._moving)
        row = graph.constant(np.zeros((self._count, 1)), INT)
        self.is_inside = graph.constant(np.ones((self._count, 1), bool))
        table = np.arange(self._rows).reshape([x.shape[axis] for axis in self._moving])
        for axis, given in starts.items():
            start = graph.reshape(graph.cast(given, INT), (self._count, 1))
            last = x.shape[axis] - sizes[axis]
            for limit in (graph.each("ge", start, 0), graph.each("le", start, last)):
                self.is_inside = graph.each("and", self.is_inside, limit)
            if axis in self._moving:
                stride = math.prod(x.shape[k] for k in self._moving if k > axis)
                clipped = graph.each("min", graph.each("max", start, 0), last)
                row = graph.each("add", row, graph.each("mul", clipped, stride))
        offsets = table[tuple(slice(sizes[axis]) for axis in self._moving)].reshape(1, -1)
        self._row = graph.each("add", row, graph.constant(offsets, INT))

    def _table_positions(self) -> np.ndarray:
        return positions(self._x).transpose(self._order).reshape(self._rows, -1)

    def _window_positions(self) -> np.ndarray:
        """Give the position in (window, *sizes) of each entry of (row, column)."""
        numbered = np.arange(self._count * math.prod(self._sizes)).reshape(
            self._count, *self._sizes
        )
        return numbered.transpose(0, *(axis + 1 for axis in self._order)).reshape(
            self._row.size, -1
        )

    def gathered(self) -> Node:
        """Read the windows into an array of shape (window, *sizes). Each is moved to lie inside."""
        graph, table = self._graph, self._table_positions()
        rows = graph.reshape(self._row, (self._row.size,))
        if rows.value is not None:
            found = graph.take([self._x], table[rows.value])
        else:
            shape = (rows.size, table.shape[1])
            found = graph.apply(
                "lookup", [graph.take([self._x], table), rows], shape, self._x.dtype
            )
        order = np.argsort(self._window_positions().ravel())
        return graph.take([found], order.reshape(self._count, *self._sizes))

    def scattered(self, updates: Node, *, adds: bool, drops: bool) -> Node:
        """Write or add updates of shape (window, *sizes). A window outside is dropped or moved."""
        graph, x, table = self._graph, self._x, self._table_positions()
        row = graph.each("select_n", self.is_inside, -1, self._row) if drops else self._row
        rows, flat = (
            graph.reshape(row, (row.size,)),
            graph.take([updates], self._window_positions()),
        )
        if not adds and rows.value is not None:
            targets = rows.value[rows.value >= 0]
            if np.unique(targets).size < targets.size:
                raise NoRule
            index = positions(x).ravel()
            index[table[targets]] = x.size + positions(flat)[rows.value >= 0]
            return graph.take([x, flat], index.reshape(x.shape))
        if x.dtype == np.bool_ or not (adds or (self._count == 1 and x.box.is_zero.all())):
            raise NoRule
        if rows.size * table.size > _MOST_PRODUCTS:
            sums = graph.apply("mixture", [flat, rows], table.shape, x.dtype, linear_in=(0,))
        else:
            sums = graph.apply("deposit", [flat, rows], table.shape, x.dtype)
        return graph.each("add", x, graph.take([sums], np.argsort(table.ravel()).reshape(x.shape)))


def _starts(
    graph: Graph, indices: Node, axes: Sequence[int], own: Sequence[int], batching: Sequence[int]
) -> dict[int, Node]:
    """Give the windows' starts by axis. On a batching axis, each window starts at its own place."""
    starts = {
        axis: graph.take([indices], positions(indices)[..., k]) for k, axis in enumerate(axes)
    }
    places = np.indices(indices.shape[:-1])
    return starts | {axis: graph.constant(places[k]) for axis, k in zip(own, batching, strict=True)}


def _layout(shape: Shape, window_axes: Sequence[int]) -> np.ndarray:
    """Number an array's entries, and put the axes that run along a window last."""
    others = [axis for axis in range(len(shape)) if axis not in window_axes]
    return np.arange(math.prod(shape)).reshape(shape).transpose(*others, *window_axes)


def _gather(graph: Graph, params: Params, x: Node, indices: Node, result: Type) -> Node:
    numbers = params["dimension_numbers"]
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    starts = _starts(graph, indices, numbers.start_index_map, *batching)
    windows = _Windows(graph, x, starts, params["slice_sizes"])
    found = windows.gathered()
    found = graph.reshape(found, (found.shape[0], found.size // found.shape[0]))
    if params["mode"] == GatherScatterMode.FILL_OR_DROP:
        if (fill := params["fill_value"]) is None:
            raise NoRule
        found = graph.each("select_n", windows.is_inside, graph.constant(fill, x.dtype), found)
    order = np.argsort(_layout(result.shape, numbers.offset_dims).ravel())
    return graph.take([found], order.reshape(result.shape))


def _scatter(
    graph: Graph, params: Params, x: Node, indices: Node, updates: Node, *, adds: bool
) -> Node:
    numbers = params["dimension_numbers"]
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    starts = _starts(graph, indices, numbers.scatter_dims_to_operand_dims, *batching)
    spanned = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else next(spanned) for axis in range(len(x.shape))]
    ordered = graph.take([updates], _layout(updates.shape, numbers.update_window_dims))
    drops = params["mode"] != GatherScatterMode.CLIP
    return _Windows(graph, x, starts, sizes).scattered(ordered, adds=adds, drops=drops)
