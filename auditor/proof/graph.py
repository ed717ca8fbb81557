"""Builds nodes, so that equal expressions are one node and each has its bound from the start."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from auditor.program.ir import Origin, Site
from auditor.proof import bounds, boxes
from auditor.proof.bounds import Bound, Shape
from auditor.proof.boxes import Box
from auditor.proof.clipping import Clipping
from auditor.proof.nodes import Kind, Node, NoProof, Part, rounded, unrounded

BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
MOST_ENTRIES = 4_000_000
# All the nodes of a graph are kept, and take some 30 bytes for each entry.
_MOST_IN_ALL = 60_000_000
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "lt_to", "le_to", "is_finite"}
_PICKS = {*bounds.COPIES, "max", "min", "reduce_max", "reduce_min", "sort", "any_along"}
_SUMS = {*_PICKS, "add", "mul", "reduce_sum", "cumsum", "convert_element_type"}
_KEEP_WHOLE = {*_SUMS, "sub", "neg", "abs", "square", "rem", "select_n", "lookup", "deposit"}


class TooLarge(NoProof):
    def __init__(self) -> None:
        super().__init__("the arrays are too large to bound. Audit a smaller instance")


class Graph:
    """A graph makes nodes. Each gets the `origin` of the operation that is being read."""

    def __init__(self) -> None:
        self.origin: Origin | Site | None = None
        self._known: dict[Hashable, Node] = {}
        self._numbers = itertools.count(1)
        self._clipping = Clipping()
        self._entries = 0
        self.has_clipped_rows = False

    def _new(
        self, name: str, args: Sequence[Node], params: Any, shape: Shape, dtype: Any, kind: Kind
    ) -> Node:
        node = Node(next(self._numbers), name, tuple(args), params, shape, dtype, kind, self.origin)
        held = 0 if name in ("reshape", "broadcast") else node.size
        self._entries += held
        if held > MOST_ENTRIES or self._entries > _MOST_IN_ALL:
            raise TooLarge
        node.is_whole = jnp.issubdtype(dtype, jnp.integer) or dtype == BOOL
        return node

    def input(
        self,
        name: str,
        bound: Bound | Box,
        dtype: Any,
        kind: Kind = Kind.PUBLIC,
        args: Sequence[Node] = (),
        **params: Any,
    ) -> Node:
        """Make a node whose bound is given. That has the axis of cases."""
        bound = bound if isinstance(bound, Bound) else Bound(bound)
        node = self._new(name, args, params, bound.box.shape[1:], dtype, kind)
        node.bound = bound
        node.is_unsigned = node.is_whole and bool((bound.box.low >= 0).all())
        return node

    def unknown(self, shape: Shape, dtype: Any, args: Sequence[Node] = ()) -> Node:
        """Make a public value of which nothing is known."""
        box = boxes.anything(dtype, (1,)).map(lambda x: np.broadcast_to(x[0], (1, *shape)))
        return self.input("unknown", box, dtype, args=args)

    def constant(self, value: Any, dtype: Any = None) -> Node:
        value = np.asarray(value, dtype)
        key = value.shape, value.dtype, value.tobytes()
        if key not in self._known:
            node = self._known[key] = self.input(
                "constant", boxes.exactly(value[None]), value.dtype
            )
            node.is_whole = bool((node.box.low % 1 == 0).all())
            node.is_unsigned = not np.signbit(node.box.low).any()
        return self._known[key]

    def drawn(self, part: Part, box: Box, dtype: Any, kind: Kind, args: Sequence[Node]) -> Node:
        """Make the node for these entries of a draw, or return the one that there is."""
        key = part.serial, part.entries.shape, part.entries.tobytes(), part.loops, kind, dtype
        if key not in self._known:
            node = self._known[key] = self.input("draw", box, dtype, kind, args)
            node.part, node.is_drawn = part, True
        return self._known[key]

    def apply(
        self, name: str, args: Sequence[Node], shape: Shape, dtype: Any, **params: Any
    ) -> Node:
        held = ((k, x.tobytes() if isinstance(x, np.ndarray) else x) for k, x in params.items())
        key = name, tuple(args), shape, dtype, *held
        if key not in self._known:
            node = self._new(name, args, params, shape, dtype, max(arg.kind for arg in args))
            self._known[key] = self._settled(node)
        return self._known[key]

    def _settled(self, node: Node) -> Node:
        real = unrounded(node, lambda arg: arg.bound)
        node.bound = rounded(node, real._replace(box=_in_softmax(node, real.box)))
        were_finite = all(arg.box.is_finite.all() for arg in node.args)
        node.is_spoiled = node.is_coarse or bool(
            boxes.overflows(real.box, node.dtype).any() or (were_finite and node.box.inf.any())
        )
        # A float that is always 0 may still have the data's sign.
        are_constant = all(arg.value is not None for arg in node.args)
        if (
            (are_constant or not node.is_float)
            and node.name != "broadcast"
            and node.box.is_point.all()
        ):
            return self.constant(node.box.low[0], node.dtype)
        if (clipped := self._clipping.bound(node)) is not None:
            node.clipped, node.bound = clipped, with_clipping(node.bound, clipped)
            self.has_clipped_rows |= node.kind == Kind.ROW
        values = node.args[1:] if node.name == "select_n" else node.args
        keeps_whole = node.name in _KEEP_WHOLE and all(arg.is_whole for arg in values)
        node.is_whole |= keeps_whole or node.name in ("floor", "ceil", "round", "sign")
        keeps_sign = node.name in (*_SUMS, "div", "sqrt", "select_n")
        node.is_unsigned = bool((node.box.low >= 0).all()) and (
            not (node.is_float and node.box.zero.any())
            or node.name in ("abs", "square", "exp", "logistic")
            or (keeps_sign and all(arg.is_unsigned for arg in values))
        )
        arrays = [arg for arg in node.args if arg.size > 1 or arg.is_drawn]
        is_entrywise = node.name in boxes.ELEMENTWISE or node.name == "reshape"
        node.is_drawn = is_entrywise and len(arrays) == 1 and arrays[0].is_drawn
        node.is_drawn = node.is_drawn and arrays[0].size == node.size
        return node

    def each(self, name: str, *args: Node | float, dtype: Any = None, **params: Any) -> Node:
        """Apply an elementwise operation. Numbers take the dtype of the last node."""
        like = [arg for arg in args if isinstance(arg, Node)][-1].dtype
        nodes = [arg if isinstance(arg, Node) else self.constant(arg, like) for arg in args]
        shape = np.broadcast_shapes(*(node.shape for node in nodes))
        dtype = BOOL if name in _COMPARISONS else like if dtype is None else dtype
        x, y = nodes[0], nodes[-1]
        if name == "convert_element_type" and dtype == BOOL != x.dtype:
            return self.each("ne", x, 0)
        if name == "mul" and x is y:
            return self.each("square", x)
        if (
            name == "select_n"
            and x.value is not None
            and x.size
            and (x.value == x.value.flat[0]).all()
        ):
            return self.broadcast(
                nodes[1 + int(np.clip(x.value.flat[0], 0, len(nodes) - 2))], shape
            )
        if (name == "abs" and x.is_unsigned) or (
            name == "convert_element_type" and x.dtype == dtype
        ):
            return x
        if name == "max" and x.value is not None and (x.value == -np.inf).all():
            return self.broadcast(y, shape)
        if name == "div":
            params["is_unsigned"] = y.is_unsigned
        # An operation broadcasts its operands itself, and its rules see more if it is left to.
        nodes = [node.without("broadcast") for node in nodes]
        inner = np.broadcast_shapes(*(node.shape for node in nodes))
        return self.broadcast(self.apply(name, nodes, inner, dtype, **params), shape)

    def cast(self, node: Node, dtype: Any) -> Node:
        return self.each("convert_element_type", node, dtype=np.dtype(dtype))

    def reshape(self, node: Node, shape: Sequence[int]) -> Node:
        node, shape = node.without("reshape"), tuple(shape)
        assert math.prod(shape) == node.size
        if node.shape == shape:
            return node
        if node.is_drawn and not node.part:
            return self.through(node, lambda draw: self.reshape(draw, shape))
        if node.name == "broadcast" and node.args[0].size == 1:
            return self.broadcast(self.reshape(node.args[0], ()), shape)
        return self.apply("reshape", [node], shape, node.dtype)

    def broadcast(self, node: Node, shape: Sequence[int]) -> Node:
        """Stretch the axes of size 1 of an array of this rank, or a scalar."""
        node, shape = node.without("broadcast"), tuple(shape)
        if node.size == math.prod(shape):
            return self.reshape(node, shape)
        if not math.prod(shape):
            return self.constant(np.zeros(shape), node.dtype)
        return self.apply("broadcast", [node], shape, node.dtype)

    def take(self, args: Sequence[Node], index: np.ndarray) -> Node:
        """Pick entries from arrays that are flattened and laid end to end."""
        ends = np.cumsum([arg.size for arg in args])
        owners = np.searchsorted(ends, index, "right")
        if not index.size:
            return self.constant(np.zeros(index.shape), args[0].dtype)
        if owners.min() == owners.max():
            only = args[owner := int(owners.flat[0])]
            args, index = [only.without("reshape")], index - (ends[owner] - only.size)
        node = args[0]
        if len(args) > 1:
            return self.apply("take", args, index.shape, node.dtype, index=index)
        if np.array_equal(index.ravel(), np.arange(node.size)):
            return self.reshape(node, index.shape)
        if node.name == "take":
            return self.take(node.args, node.params["index"].ravel()[index])
        if node.name == "broadcast":
            (inner,) = node.args
            return self.take([inner], np.broadcast_to(positions(inner), node.shape).ravel()[index])
        for axis in range(index.ndim):  # Repeats along an axis are a broadcast.
            if index.shape[axis] > 1 and (index == (first := index.take([0], axis))).all():
                return self.broadcast(self.take([node], first), index.shape)
        if node.is_drawn and np.unique(index).size == index.size:
            return self.through(node, lambda draw: self.regrouped(draw, index[None], draw.kind))
        return self.apply("take", [node], index.shape, node.dtype, index=index)

    def through(self, node: Node, move: Callable[[Node], Node]) -> Node:
        """Move the draw under a node that `is_drawn`, and apply the node's function again."""
        if node.without("reshape").part:
            return move(node.without("reshape"))
        args = (self.through(x, move) if x.is_drawn else self.reshape(x, ()) for x in node.args)
        return self.each(node.name, *args, dtype=node.dtype, **node.params)

    def regrouped(self, draw: Node, index: np.ndarray, kind: Kind, *loops: int) -> Node:
        """Make a node that stands for each of draw[index[0]], draw[index[1]] and so on."""
        assert draw.part is not None
        flat = index.reshape(len(index), -1)
        entries = draw.part.entries[:, flat].reshape(-1, flat.shape[1])
        part = draw.part._replace(entries=entries, loops=(*draw.part.loops, *loops))
        box = boxes.hull_over(draw.box.map(lambda x: x[:, flat]), 1)
        return self.reshape(self.drawn(part, box, draw.dtype, kind, draw.args), index.shape[1:])

    def transposed(self, node: Node, order: Sequence[int]) -> Node:
        if list(order) == sorted(order):
            return node
        return self.take([node], positions(node).transpose(order))

    def reduced(self, name: str, node: Node, axes: Sequence[int]) -> Node:
        """Apply `reduce_sum`, `reduce_max`, `reduce_min` or `any_along`."""
        shape = tuple(size for axis, size in enumerate(node.shape) if axis not in axes)
        if node.size == math.prod(shape):
            return self.reshape(node, shape)
        return self.apply(name, [node], shape, node.dtype, axes=tuple(axes))


def positions(node: Node) -> np.ndarray:
    return np.arange(node.size).reshape(node.shape)


def with_clipping(bound: Bound, clipped: Bound) -> Bound:
    """Put a clip's envelope in place of a bound's own. It covers the entries that have an id."""
    ids, gain = clipped.envelope
    box = boxes.where(ids >= 0, boxes.meet(bound.box, clipped.box), bound.box)
    return bounds.enveloped(box, ids, gain)


def _reduces(node: Node, name: str, whole: Node) -> tuple[int, ...] | None:
    """Give the axes along which a node is this reduction of `whole`, if it has kept them."""
    inner = node.without("reshape")
    if inner.name != name or inner.args[0] is not whole:
        return None
    axes = inner.params["axes"]
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(whole.shape))
    return axes if node.shape in ((), kept) else None


def _in_softmax(node: Node, box: Box) -> Box:
    """Narrow the parts of a softmax, in which intervals forget that one array comes twice."""
    x, y = node.args[0], node.args[-1]
    if not (node.is_float and x.box.is_finite.all() and y.box.is_finite.all()):
        return box
    if node.name == "sub" and _reduces(y, "reduce_max", x):
        return boxes.meet(box, boxes.between(-np.inf, 0))
    if node.name == "div" and _reduces(y, "reduce_sum", x) and (x.box.low >= 0).all():
        return boxes.meet(box, boxes.between(0, 1, y.box.zero))
    if node.name == "reduce_sum" and _is_normalised(node):
        return boxes.meet(box, boxes.between(1 - 1e-12, 1 + 1e-12))
    if node.name == "reduce_sum" and x.name == "exp" and (gaps := x.args[0]).name == "sub":
        has_a_one = _reduces(gaps.args[1], "reduce_max", gaps.args[0]) == node.params["axes"]
        return boxes.meet(box, boxes.between(1, np.inf)) if has_a_one else box
    return box


def _is_normalised(total: Node) -> bool:
    """Tell whether a sum is of x / x.sum() along the same axes, and so is 1."""
    (shares,) = total.args
    if shares.name != "div" or shares.is_coarse or not shares.is_float:
        return False
    weights, divisor = shares.args
    is_defined = shares.box.is_finite.all() and divisor.box.is_finite.all()
    is_own_sum = _reduces(divisor, "reduce_sum", weights) == total.params["axes"]
    return bool(is_own_sum and is_defined and (weights.box.low >= 0).all())
