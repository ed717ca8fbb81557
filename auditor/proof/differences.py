"""Bounds how far each node moves between two neighbours, in many cases side by side.

A case limits some nodes to parts of their ranges. A difference's box means this: where an entry is
finite on both datasets, a − b lies in the box, and otherwise it is the same on both. A box that may
be NaN says nothing.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np

from auditor.proof import bounds, boxes
from auditor.proof.bounds import NO_ID, Bound, Norm, Role
from auditor.proof.boxes import INF, ONE, Box
from auditor.proof.domains import Column, Neighbours
from auditor.proof.graph import with_clipping
from auditor.proof.nodes import Kind, Node, ancestors, computed

A, B = 0, 1
# By node and side, these are the least and the greatest values in each case.
Limits = Mapping[tuple[Node, int], tuple[np.ndarray, np.ndarray]]

_UNKNOWN = boxes.between(-INF, INF, True, True)
_ZERO = boxes.exactly(0.0)
_LINEAR = {*bounds.COPIES, "cumsum", "any_along"}
# Arithmetic is taken to be real, unless rounding may add this share to a move.
_MOST_ROUNDING = 0.05
# Whole numbers that have no bound are given the range of their dtype, which is past this.
_UNBOUNDED = 2.0**62
_MOST_LISTED = 1024

# Each takes the range of the operand, and bounds the derivative over it.
_SLOPES: dict[str, Callable[[Box], Box]] = {
    "exp": boxes.exp,
    "expm1": boxes.exp,
    "log": lambda x: boxes.where(x.low < 0, _UNKNOWN, boxes.div(ONE, x)),
    "log1p": lambda x: _SLOPES["log"](boxes.add(ONE, x)),
    "sqrt": lambda x: boxes.div(boxes.exactly(0.5), boxes.sqrt(x)),
    "square": lambda x: boxes.add(x, x),
    "logistic": lambda x: boxes.between(0, 0.25),
    "tanh": lambda x: boxes.between(0, 1),
    "atan": lambda x: boxes.between(0, 1),
    "asinh": lambda x: boxes.between(0, 1),
    "abs": lambda x: boxes.between(np.where(x.low >= 0, 1, -1), np.where(x.high < 0, -1, 1)),
}


def is_shared(node: Node) -> bool:
    """Tell whether a node has one value on both datasets, once their randomness is matched."""
    is_plain_draw = node.name == "draw" and all(arg.kind == Kind.PUBLIC for arg in node.args)
    return node.kind == Kind.PUBLIC or node.name == "shared" or is_plain_draw


def cone_of(roots: Sequence[Node]) -> list[Node]:
    """List the nodes whose bounds those of the roots are computed from, earliest first."""
    return ancestors(roots, lambda node: node.is_input and node.name not in ("sum", "rows"))


class Cases:
    """This bounds the values and the differences of a cone of nodes.

    A shared node is limited on side A, for both sides. Limits on its side B unshare it.
    """

    def __init__(self, neighbours: Neighbours, cone: Sequence[Node], limits: Limits) -> None:
        self._neighbours, self._limits = neighbours, limits
        self._values: dict[tuple[Node, int], Bound] = {}
        self._by_order: dict[int, dict[Node, Bound]] = {1: {}, 2: {}}
        self._cone = cone
        # No pair of neighbours falls under such a case.
        self.is_empty: Any = np.zeros(1, bool)
        has_b = neighbours.replaces or any(map(_is_over_padding, cone))
        for node in cone:
            for side in (A, B) if has_b and node.kind == Kind.ROW else (A,):
                if node.kind != Kind.TOTAL and (found := self._new_value(node, side)):
                    self._values[node, side] = found

    def value(self, node: Node, side: int) -> Bound:
        return self._values.get((node, A if node.kind == Kind.PUBLIC else side), node.bound)

    def _new_value(self, node: Node, side: int) -> Bound | None:
        """Bound a node in each case, or return None if the cases do not narrow it."""
        if node.name == "is_real":
            return Bound(boxes.exactly([side == A]))
        limit = self._limits.get((node, side))
        limit = limit or (self._limits.get((node, A)) if is_shared(node) else None)
        bound = None
        if not node.is_input and any(self.value(arg, side) is not arg.bound for arg in node.args):
            bound = computed(node, lambda arg: self.value(arg, side))
            bound = bound._replace(box=boxes.meet(bound.box, node.box))
            bound = with_clipping(bound, node.clipped) if node.clipped else bound
        return self._limited(node, bound or node.bound, *limit) if limit else bound

    def _limited(self, node: Node, bound: Bound, low: np.ndarray, high: np.ndarray) -> Bound:
        is_outside = ((bound.box.low > high) | (bound.box.high < low)) & ~bound.box.nan
        self.is_empty = self.is_empty | is_outside.reshape(len(is_outside), -1).any(axis=1)
        box = boxes.meet(bound.box, boxes.between(low, high, True, True))
        if node.name == "record":
            box = self._within(node.params["column"], box)
        return Bound(box) if bound.ids is None else bounds.enveloped(box, *bound.envelope)

    def _within(self, column: Column, box: Box) -> Box:
        """Narrow a box to the records in it, where they are listed or lie in a ball."""
        if column.radius is not None:
            least = boxes.absolute(box).low ** 2 * (1 - 1e-12)
            room = column.radius**2 - least.sum(axis=-1, keepdims=True)
            self.is_empty = self.is_empty | (room.ravel() < 0)
            reach = np.sqrt(np.maximum(room, 0) + least) * (1 + 1e-11)
            return boxes.meet(box, boxes.between(-reach, reach))
        if column.values is None or len(column.values) > _MOST_LISTED or box.nan.any():
            return box
        values = column.values.astype(float)
        is_in = (box.low[:, None] <= values) & (values <= box.high[:, None])
        is_in = np.asarray(is_in.all(axis=tuple(range(2, is_in.ndim)), keepdims=True))
        self.is_empty = self.is_empty | ~is_in.any(axis=1).ravel()
        ends = np.where(is_in, values, INF).min(axis=1), np.where(is_in, values, -INF).max(axis=1)
        return boxes.meet(box, boxes.between(*ends, inf=True))

    def difference(self, root: Node, order: int = 1) -> Bound:
        """Bound a node's value on a, less its value on b, with envelopes that suit this norm."""
        self._order, self._differences = order, self._by_order[order]
        if root not in self._differences:
            # Rows are compared rule by rule only if the same ones are on both sides.
            needed = ancestors([root], lambda x: x in self._differences or not self._descends(x))
            for node in needed:
                if node not in self._differences:
                    self._differences[node] = bounds.spread(self._new_difference(node), node.shape)
        return self._differences[root]

    def _descends(self, node: Node) -> bool:
        if node.name in ("sum", "rows"):
            return self._neighbours.replaces
        is_compared = node.kind == Kind.TOTAL or (
            node.kind == Kind.ROW and self._neighbours.replaces
        )
        return is_compared and not (node.is_input or node.is_spoiled or node.clipped)

    def _new_difference(self, node: Node) -> Bound:
        if is_shared(node) and (node, B) not in self._limits:
            return Bound(boxes.exactly([0.0]))
        if node.name == "answers":
            return node.params["column"].moves
        direct = _apart(self.value(node, A), self.value(node, B))
        if node.is_spoiled:
            return direct
        if node.name == "sum":
            found = self._of_sum(node)
        elif node.name == "rows":
            return _in_one_row(node, self._differences[node.args[0]])
        elif self._descends(node):
            found = self._of_operation(node)
        else:
            return direct
        found = _checked(bounds.spread(found, node.shape))
        return _better(
            _with_rounding(node, found) if node.kind == Kind.TOTAL else found, direct, self._order
        )

    def _of_sum(self, node: Node) -> Bound:
        (row,), changing = node.args, self._neighbours.changing
        if self._neighbours.replaces:
            found = self._differences[row]
        elif _is_over_padding(node):
            found = self.difference(row, self._order)
        else:
            found = _apart(self.value(row, A), Bound(boxes.exactly(np.zeros((1, *row.shape)))))
        if changing == 1:
            return found
        box = boxes.mul(boxes.hull(found.box, _ZERO), boxes.exactly(changing))
        ids, gain = found.envelope
        # The mean of several hidden vectors is one too, but it does not fall into halves.
        is_halved = (ids >= 0) & (bounds.norm_of(ids) == Norm.HALVES)
        ids = np.where(is_halved, bounds.in_role(ids, Role.VALUE, Norm.L1), ids)
        return bounds.enveloped(box, ids, gain * changing)

    def _of_operation(self, node: Node) -> Bound:
        moves = [self._differences[arg] for arg in node.args]
        if node.name not in boxes.ELEMENTWISE:
            found = self._of_structure(node, moves)
            is_still = reduce(np.logical_and, (_for_each_case(x.box.is_zero) for x in moves))
            is_still = is_still.reshape(-1, *[1] * len(node.shape))
        else:
            moves = [bounds.aligned(move, node.shape) for move in moves]
            found = self._of_entries(node, moves)
            is_still = reduce(np.logical_and, (move.box.is_zero for move in moves))
            if node.name == "div":  # Two zeros may differ in sign.
                is_still = is_still & ~self._either(node, 1).zero
        found = _checked(bounds.spread(found, node.shape))
        box = boxes.where(is_still, _ZERO, found.box)
        ids, gain = found.envelope
        return bounds.enveloped(box, ids, np.where(is_still, 0.0, gain))

    def _of_structure(self, node: Node, moves: list[Bound]) -> Bound:
        name, axes = node.name, node.params.get("axes", ())
        if name in _LINEAR:
            return bounds.structured(name, node.params, moves, node.shape, node.number)
        if name == "reduce_sum":
            return bounds.summed(moves[0], axes, node.number, Role.DIFFERENCE)
        if name in ("reduce_max", "reduce_min", "sort"):
            counted = tuple(axis + 1 for axis in axes)
            return Bound(boxes.hull_over(moves[0].box, counted, keepdims=name == "sort"))
        if name in ("lookup", "deposit") and moves[1].box.is_zero.all():
            index = self.value(node.args[1], A)
            if name == "deposit":
                return bounds.deposited(
                    moves[0], index.box, node.shape[0], node.number, Role.DIFFERENCE
                )
            return Bound(
                bounds.structured(name, {}, [moves[0], index], node.shape, node.number).box
            )
        return Bound(_UNKNOWN.map(np.atleast_1d))

    def _side(self, node: Node, position: int, side: int) -> Box:
        return bounds.aligned(self.value(node.args[position], side), node.shape).box

    def _either(self, node: Node, position: int) -> Box:
        """Bound an operand on both datasets, and everywhere between its two values."""
        return boxes.filled(boxes.hull(*(self._side(node, position, side) for side in (A, B))))

    def _of_entries(self, node: Node, moves: list[Bound]) -> Bound:
        name, x, y = node.name, moves[0], moves[-1]
        match name:
            case "neg":
                return x._replace(box=boxes.neg(x.box))
            case "add" | "sub":
                return bounds.merged(
                    boxes.elementwise(name, {}, [x.box, y.box], float), moves, np.add
                )
            case "mul" | "div":
                return self._of_product(node, x, y)
            case "max" | "min":
                return bounds.merged(boxes.hull(x.box, y.box), moves, np.maximum)
            case "select_n":
                box = boxes.select(self._side(node, 0, A), *(move.box for move in moves[1:]))
                return bounds.merged(
                    boxes.where(x.box.is_zero, box, _UNKNOWN), moves[1:], np.maximum
                )
            case "convert_element_type":
                (arg,) = node.args
                is_exact = node.is_float or (arg.is_whole and node.dtype != np.bool_)
                return x if is_exact else Bound(_UNKNOWN.map(np.atleast_1d))
            case "floor" | "ceil":
                return Bound(boxes.between(np.floor(x.box.low), np.ceil(x.box.high), x.box.nan))
        operand = self._either(node, 0)
        if name == "integer_pow" and node.params["y"] > 0:
            power = node.params["y"]
            slope = boxes.mul(boxes.exactly(power), boxes.integer_power(operand, power - 1))
        else:
            slope = _SLOPES[name](operand) if name in _SLOPES else _UNKNOWN
        # An infinity that both datasets share may become a number, which then does not move.
        return times(
            x._replace(box=boxes.where(operand.inf, boxes.hull(x.box, _ZERO), x.box)), slope
        )

    def _of_product(self, node: Node, x: Bound, y: Bound) -> Bound:
        if not node.is_float and node.name == "div":
            return Bound(_UNKNOWN.map(np.atleast_1d))
        first, second = self._side(node, 0, B), self._side(node, 1, A)
        if node.name == "div":
            second = boxes.where(second.is_finite, boxes.div(ONE, second), _UNKNOWN)
            first = boxes.neg(boxes.div(boxes.mul(first, second), self._side(node, 1, B)))
        kinds = [arg.kind for arg in node.args]
        terms = [
            times(*pair)
            for pair, kind in zip(((x, second), (y, first)), kinds, strict=True)
            if kind
        ]
        box = reduce(boxes.add, (term.box for term in terms))
        found = bounds.spread(bounds.merged(box, terms, np.add), node.shape)
        return self._of_outer_square(node, found)

    def _of_outer_square(self, node: Node, found: Bound) -> Bound:
        """Use that x·xᵀ and y·yᵀ are never at an obtuse angle to each other."""
        vector, other = (arg.without("reshape") for arg in node.args)
        if node.name != "mul" or vector is not other or node.size != vector.size**2:
            return found
        squares = [bounds.powers(self.value(vector, side), 2) for side in (A, B)]
        reach = np.hypot(*squares).reshape(-1, *[1] * len(node.shape)) * (1 + 1e-12)
        ids = bounds.fresh_ids(node.number, Norm.L2, node.shape, Role.DIFFERENCE)
        # The difference is 2(u·vᵀ + v·uᵀ), where |u| + |v| is the larger of |x| and |y|.
        larger = np.maximum(*(self.value(vector, side).box.size for side in (A, B)))
        total = larger.reshape(len(larger), -1).sum(axis=1) ** 2 * (1 + 1e-10)
        others = bounds.fresh_ids(node.number, Norm.L1, node.shape, Role.DIFFERENCE)
        by_sum = bounds.enveloped(found.box, others, total.reshape(-1, *[1] * len(node.shape)))
        return _better(bounds.enveloped(found.box, ids, reach), by_sum, self._order)


def _is_over_padding(node: Node) -> bool:
    """Tell whether a node sums a fixed number of rows, so that b has one where a has its record."""
    return node.name == "sum" and isinstance(node.params["length"], int | np.integer)


def _for_each_case(flags: np.ndarray) -> Any:
    return flags.reshape(len(flags), -1).all(axis=1)


def times(move: Bound, factor: Box) -> Bound:
    """Multiply a difference by a factor that both datasets share."""
    factor = boxes.where(factor.is_finite, factor, _UNKNOWN)
    return bounds.scaled(boxes.mul(move.box, factor), move, factor.size)


def _checked(move: Bound) -> Bound:
    """Let a difference say nothing wherever its arithmetic was not finite."""
    is_known = move.box.is_finite
    if is_known.all():
        return move
    ids, gain = move.envelope
    return bounds.enveloped(
        boxes.where(is_known, move.box, _UNKNOWN), ids, np.where(is_known, gain, INF)
    )


def _with_rounding(node: Node, move: Bound) -> Bound:
    """Widen a move that is so small beside its value that real arithmetic is no guide to it."""
    if not node.is_float or node.name in bounds.COPIES:
        return move
    spacing = np.where(
        node.box.size < _UNBOUNDED, node.box.size * float(jnp.finfo(node.dtype).eps), 0.0
    )
    largest = move.box.size.reshape(len(move.box.low), -1).max(axis=1, initial=0.0)
    if not 0 < largest.max() * _MOST_ROUNDING < spacing.max(initial=0.0):
        return move
    spacing = np.where(move.box.is_zero, 0.0, spacing)
    return Bound(boxes.add(move.box, boxes.between(-spacing, spacing)))


def _apart(a: Bound, b: Bound) -> Bound:
    """Bound a difference from the two values alone."""
    box = boxes.sub(a.box, b.box)
    (on_a, gain_a), (on_b, gain_b) = a.envelope, b.envelope
    if b.box.is_zero.all():
        return _checked(bounds.enveloped(box, on_a, gain_a))
    if a.box.is_zero.all():
        return _checked(bounds.enveloped(box, bounds.in_role(on_b, Role.ON_B), gain_b))
    ids, gain = np.where(on_a == on_b, on_a, NO_ID), np.maximum(gain_a, gain_b)
    have_one_sign = ((a.box.low >= 0) & (b.box.low >= 0)) | ((a.box.high <= 0) & (b.box.high <= 0))
    if not (have_one_sign | (ids < 0)).all():
        return _checked(bounds.enveloped(box, bounds.in_role(ids, Role.MEAN_OF_SIDES), 2 * gain))
    # Each entry then moves by no more than the larger of its two values.
    is_euclidean = bounds.norm_of(ids) == Norm.L2
    ids = bounds.in_role(ids, Role.LARGER_OF_SIDES, np.where(is_euclidean, Norm.L2, Norm.HALVES))
    return _checked(bounds.enveloped(box, ids, gain * np.where(is_euclidean, math.sqrt(2), 2)))


def _better(first: Bound, second: Bound, order: int) -> Bound:
    """Intersect two bounds on a difference, and keep the envelope that gives the lesser norm."""
    box = boxes.meet(first.box, second.box)
    found = [
        bounds.enveloped(box, *each.envelope) for each in (first, second) if each.ids is not None
    ]

    def norms(move: Bound) -> Any:
        return bounds.powers(move, order).max(), bounds.powers(move, 3 - order).max()

    return min(found, key=norms) if len(found) > 1 else found[0] if found else Bound(box)


def _in_one_row(node: Node, move: Bound) -> Bound:
    """Bound the difference of an array in which one row moves, and it is not known which."""
    index, row = node.params["index"], node.params["row"][None]
    each = move.map(lambda x: x.reshape(len(x), -1)[:, index])
    box, (ids, gain) = boxes.hull(each.box, _ZERO), each.envelope
    if (vector := bounds.only_vector(move)) is None:
        ids = bounds.hidden_ids(node.number, Norm.L1, row, Role.DIFFERENCE)
        return _checked(bounds.enveloped(box, ids, each.box.size))
    own = np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
    named = bounds.hidden_ids(node.number, vector, row * (own.max() + 1) + own, Role.DIFFERENCE)
    return _checked(bounds.enveloped(box, np.where(ids >= 0, named, NO_ID), gain))
