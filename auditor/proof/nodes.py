"""Defines the expressions that a proof reasons about, and bounds each from its operands' bounds."""

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from auditor.program.ir import Draw, Origin, Site
from auditor.proof import bounds, boxes
from auditor.proof.bounds import Bound, Shape
from auditor.proof.boxes import INF, Box

# A condition is followed through so many operations, both to its subjects and to what it guards.
_REACH = 5
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_OPPOSITE = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


class NoProof(Exception):
    """The proof cannot go on. The message says why, and what would help."""

    def __init__(self, reason: str, origin: Origin | Site | str | None = None) -> None:
        super().__init__(reason)
        self.origin = origin


class Kind(enum.IntEnum):
    # It is the same on both datasets, given the outputs of the steps before it.
    PUBLIC = 0
    # It is computed from one record, that record's own draws, and public values.
    ROW = 1
    # It is computed from the whole dataset.
    TOTAL = 2


class Part(NamedTuple):
    """This says which entries of a draw an array holds."""

    draw: Draw
    # A draw inside a loop that is unrolled is a new one in each pass.
    serial: int
    # The first axis runs over the rows and the passes for which the array stands.
    entries: np.ndarray
    # These identify the loops in each pass of which it holds other entries.
    loops: tuple[int, ...]


@dataclass(eq=False)
class Node:
    """A node is an array: an input, or an operation on earlier nodes."""

    number: int
    name: str
    args: tuple["Node", ...]
    params: Mapping[str, Any]
    shape: Shape
    dtype: Any
    kind: Kind
    origin: Origin | Site | None
    # This holds on every dataset, in every run and in every pass of the loops around the node.
    bound: Bound = field(init=False, repr=False)
    # This is what the analysis of norm clipping found.
    clipped: Bound | None = field(default=None, repr=False)
    part: Part | None = field(default=None, repr=False)
    # It holds whole numbers, whatever its dtype.
    is_whole: bool = False
    # It is never negative, and where it is 0 that is +0.
    is_unsigned: bool = False
    # It may wrap around or overflow, or has half precision, so the laws of arithmetic may fail.
    is_spoiled: bool = False
    # It is the entries of one draw, or an elementwise function of them and of single numbers.
    is_drawn: bool = False

    @property
    def box(self) -> Box:
        return self.bound.box

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def is_coarse(self) -> bool:
        """Tell whether it has half precision or less, which is far from real arithmetic."""
        return self.is_float and self.dtype.itemsize < 4

    @property
    def is_input(self) -> bool:
        """Tell whether its bound is given. Its `args` then only say what it depends on."""
        return self.name in INPUTS

    @cached_property
    def value(self) -> np.ndarray | None:
        """Return its value if it is a constant."""
        if self.kind != Kind.PUBLIC or not self.box.is_point.all():
            return None
        return self.box.low[0].astype(self.dtype)

    def without(self, *names: str) -> "Node":
        """Go back through any operations of these names, each of which has one operand."""
        return self.args[0].without(*names) if self.name in names else self


# A `record` is a column of the changed record, and `answers` are queries. `is_real` is false in a
# row of padding. A `draw` is one that hides nothing, and an `output` is a step's. `shared` is any
# row of a public array. The last two are made of all the rows: their sum, and the array of them.
INPUTS = frozenset(
    {
        "constant",
        "unknown",
        "record",
        "answers",
        "is_real",
        "draw",
        "output",
        "shared",
        "sum",
        "rows",
    }
)
Lookup = Callable[[Node], Bound]


def ancestors(roots: Iterable[Node], stops: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """List these nodes and all that they depend on, earliest first. Do not go past `stops`."""
    found, waiting = set[Node](), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if stops(node) else node.args
    return sorted(found, key=lambda node: node.number)


def thresholds_of(node: Node, cone: Sequence[Node]) -> np.ndarray:
    """List the constants with which a node is compared."""
    found = [np.zeros(0)]
    for test in (each for each in cone if each.name in ("lt", "le", "gt", "ge", "eq", "ne")):
        for own, other in (test.args, test.args[::-1]):
            if (
                own.without("reshape", "convert_element_type", "take") is node
                and other.value is not None
            ):
                found.append(other.value.ravel().astype(float))
    return np.unique(np.concatenate(found))


def starts_of(node: Node, cone: Sequence[Node]) -> np.ndarray:
    """List the doubles at which a comparison of a node with a constant may change its answer."""
    constants = thresholds_of(node, cone)
    return np.union1d(constants, np.nextafter(constants, np.inf))


def computed(node: Node, lookup: Lookup) -> Bound:
    """Bound an operation's result, from bounds on its operands and on what they depend on."""
    return rounded(node, unrounded(node, lookup))


def rounded(node: Node, bound: Bound) -> Bound:
    box = boxes.fitted(bound.box, node.dtype)
    is_spoiled = node.is_coarse or boxes.overflows(bound.box, node.dtype).any()
    return Bound(box) if is_spoiled else bound._replace(box=box)


def unrounded(node: Node, lookup: Lookup) -> Bound:
    """Bound the result as real numbers, which may lie outside the node's dtype."""
    operands = [lookup(arg) for arg in node.args]
    if node.name not in boxes.ELEMENTWISE:
        return bounds.structured(node.name, node.params, operands, node.shape, node.number)
    operands = [bounds.aligned(each, node.shape) for each in operands]
    if node.name == "select_n" and node.args[0].dtype == np.bool_:
        for taken, case in enumerate(node.args[1:], 1):
            facts = _facts(node.args[0], taken == 2, lookup, _REACH)
            narrowed = bounds.aligned(Bound(_given(case, facts, lookup, _REACH)), node.shape)
            operands[taken] = operands[taken]._replace(box=narrowed.box)
    box = _box_of(node, [each.box for each in operands])
    bound = bounds.elementwise(node.name, node.params, operands, box, node.number)
    return bounds.spread(bound, node.shape)


def _box_of(node: Node, operands: list[Box]) -> Box:
    if node.name in ("eq", "ne") and node.args[0] is node.args[1]:
        is_number = boxes.between(~operands[0].nan, 1)
        return is_number if node.name == "eq" else boxes.negation(is_number)
    return boxes.elementwise(node.name, node.params, operands, node.dtype)


def _facts(condition: Node, holds: bool, lookup: Lookup, reach: int) -> dict[Node, Box]:
    """Narrow the subjects of a condition, for the entries at which it is true, or false."""
    name, args = condition.name, condition.args
    if not reach or condition.is_input:
        return {}
    if name == "broadcast":
        return _facts(args[0], holds, lookup, reach - 1)
    if name == "not":
        return _facts(args[0], not holds, lookup, reach - 1)
    if name == ("and" if holds else "or"):
        first, second = (_facts(arg, holds, lookup, reach - 1) for arg in args)
        return first | {k: boxes.meet(x, first.get(k, x)) for k, x in second.items()}
    if name == "is_finite" and holds:
        return _limited(args[0], boxes.between(-INF, INF), lookup)
    if name not in _MIRRORED:
        return {}
    facts: dict[Node, Box] = {}
    for test, subject, other in ((name, args[0], args[1]), (_MIRRORED[name], args[1], args[0])):
        limit = bounds.aligned(lookup(other), condition.shape).box
        if subject is other and name in ("eq", "ne") and holds == (name == "eq"):
            facts |= _limited(subject, boxes.between(-INF, INF, False, True), lookup)
        elif subject.shape == condition.shape and subject is not other:
            allowed = _solutions(test, holds, limit, lookup(subject).box, subject.is_whole)
            facts |= _limited(subject, allowed, lookup)
    return facts


def _solutions(test: str, holds: bool, limit: Box, subject: Box, is_whole: bool) -> Box:
    """Bound the entries of the subject at which its comparison with the limit is true, or false."""
    allows_nan = holds == (test == "ne")
    if allows_nan and limit.nan.any():
        return subject
    test = test if holds else _OPPOSITE[test]
    if test == "eq":
        found = limit
    elif test == "ne":
        is_up, is_down = (limit.is_point & (limit.low == end) for end in (INF, -INF))
        inf = (subject.may_be_plus_inf & ~is_up) | (subject.may_be_minus_inf & ~is_down)
        found = boxes.between(-INF, INF, False, inf, ~limit.is_zero)
    elif test in ("gt", "ge"):
        found = _above(limit, test == "gt", is_whole)
    else:
        found = boxes.neg(_above(boxes.neg(limit), test == "lt", is_whole))
    return found._replace(nan=np.full(found.shape, allows_nan))


def _above(limit: Box, is_strict: bool, is_whole: bool) -> Box:
    takes_next = (is_strict and is_whole) & (np.abs(limit.low) < 2**53)
    low = np.where(takes_next, np.floor(limit.low) + 1, limit.low)
    return boxes.between(low, INF, False, True, ~((limit.low == 0) & (is_strict | ~limit.zero)))


def _limited(subject: Node, limit: Box, lookup: Lookup) -> dict[Node, Box]:
    box = boxes.meet(lookup(subject).box, limit)
    if subject.name != "abs":
        return {subject: box}
    inner = boxes.meet(lookup(subject.args[0]).box, boxes.hull(box, boxes.neg(box)))
    return {subject: box, subject.args[0]: inner}


def _given(node: Node, facts: dict[Node, Box], lookup: Lookup, reach: int) -> Box:
    """Bound a node again under these facts. They hold entry by entry, so they cross no reshape."""
    known = lookup(node).box
    if node in facts:
        return facts[node]
    is_later = facts and node.number > min(subject.number for subject in facts)
    if not (reach and is_later and (node.name in boxes.ELEMENTWISE or node.name == "broadcast")):
        return known
    operands = [
        bounds.aligned(Bound(_given(arg, facts, lookup, reach - 1)), node.shape).box
        for arg in node.args
    ]
    box = operands[0] if node.name == "broadcast" else _box_of(node, operands)
    return boxes.meet(known, boxes.fitted(box, node.dtype))
