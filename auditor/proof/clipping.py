"""Bounds a vector that is scaled by a function of its own norm, however that function is spelled.

Let t be the norm. The range of t is cut into pieces, and on each piece every scalar that depends on
t is held as t^p times an interval. So t·min(1, C/t) comes out as exactly C, where plain intervals
would give no bound. The pieces are cut finer wherever a comparison changes its answer.

Guarantee: the bound holds in real arithmetic, if the vector is finite before it is scaled.
"""

from typing import NamedTuple

import numpy as np

from auditor.proof import bounds, boxes
from auditor.proof.bounds import NO_ID, Bound, Norm
from auditor.proof.boxes import INF, Box
from auditor.proof.nodes import Node, unrounded

_SCALINGS = ("mul", "div", "select_n")
_FIRST_EDGES = np.r_[0.0, 2.0 ** np.arange(-64, 65, 2), INF]
_CUTS, _ROUNDS, _MOST_SWITCHES = 256, 5, 16
_MOST_DEPTH = 60


class _Sum(NamedTuple):
    """A node's entries are non-negative, and add up to at least Σ |x|^order over these arrays."""

    order: int
    leaves: tuple[Node, ...]


class _Form(NamedTuple):
    """On each piece, every entry lies in t^power times the box.

    With `ids`, it is that times the named entry of the vector's direction.
    """

    power: np.ndarray
    box: Box
    ids: np.ndarray | None = None


class Clipping:
    """This follows each norm that a graph computes, to the arrays that it scales."""

    def __init__(self) -> None:
        self._sums: dict[Node, _Sum] = {}
        # By node, this is the last norm that it was computed from.
        self._norms: dict[Node, _Norm] = {}

    def bound(self, node: Node) -> Bound | None:
        """Note a new node, and bound it if it is a vector times a function of its norm."""
        if found := self._sum_of(node):
            self._sums[node] = found
            is_new = all(self._sums.get(arg) != found or arg.size > 1 for arg in node.args)
            if node.size == 1 and is_new and node.box.is_finite.all():
                self._norms[node] = _Norm(node, found, self._norms)
                return None
        norms = [self._norms[arg] for arg in node.args if arg in self._norms]
        if not norms or not (node.name in boxes.ELEMENTWISE or node.name in bounds.COPIES):
            return None
        norm = self._norms[node] = max(norms, key=lambda x: (x.total.kind, x.total.number))
        return norm.bound(node) if node.name in _SCALINGS and not node.is_coarse else None

    def _sum_of(self, node: Node) -> _Sum | None:
        if node.is_coarse or not node.is_float:
            return None
        if node.name in ("square", "abs"):
            order = 2 if node.name == "square" else 1
            return _Sum(order, self._leaves(node.args[0], order))
        is_sum = node.name in ("add", "reduce_sum") or _keeps_all_entries(node)
        sums = [self._sums[arg] for arg in node.args if arg in self._sums]
        if not (is_sum and sums and all((arg.box.low >= 0).all() for arg in node.args)):
            return None
        leaves = (leaf for each in sums if each.order == sums[0].order for leaf in each.leaves)
        return _Sum(sums[0].order, tuple(dict.fromkeys(leaves)))

    def _leaves(self, node: Node, order: int) -> tuple[Node, ...]:
        """Go back through reshapes, and through norms of which this is a norm in turn."""
        if node.name == "abs" or _keeps_all_entries(node):
            parts = (leaf for arg in node.args for leaf in self._leaves(arg, order))
            return tuple(dict.fromkeys(parts))
        inner = self._sums.get(node.args[0]) if node.name == "sqrt" else None
        return inner.leaves if inner and inner.order == order == 2 else (node,)


def _keeps_all_entries(node: Node) -> bool:
    if node.name == "take":
        return np.unique(node.params["index"]).size == sum(arg.size for arg in node.args)
    return node.name == "reshape" or _is_fine_cast(node)


def _is_fine_cast(node: Node) -> bool:
    return node.name == "convert_element_type" and node.is_float and not node.is_coarse


class _Norm:
    """This holds the pieces of one norm's range, and the forms of the nodes that depend on it."""

    def __init__(self, total: Node, summed: _Sum, norms: dict[Node, "_Norm"]) -> None:
        self.total, self._order, self._norms = total, summed.order, norms
        ends = np.cumsum([leaf.size for leaf in summed.leaves])
        self._starts = {x: end - x.size for x, end in zip(summed.leaves, ends, strict=True)}
        longest = float(total.box.high.max()) ** (1 / summed.order) * (1 + 1e-12)
        self._cut(np.unique(np.minimum(_FIRST_EDGES, max(longest, 1e-300))))
        self._scales: dict[Node, bool] = {}

    def _cut(self, edges: np.ndarray) -> None:
        """Use these pieces, after a first one on which the norm is 0.

        Each piece comes twice, once for either answer to the first test that the norm is put to.
        """
        self._edges, self._forms, self._count = edges, dict[Node, _Form](), 2 * edges.size
        self._is_zero = np.tile(np.arange(edges.size) == 0, 2)
        self._ends = np.tile(np.r_[1.0, edges[:-1]], 2), np.tile(np.r_[1.0, edges[1:]], 2)
        self._switches = np.zeros(self._count, bool)
        self._has_test = False

    def bound(self, node: Node) -> Bound | None:
        if not self._is_scaled(node):
            return None
        form = self._form(node)
        for _ in range(_ROUNDS):
            low, high = (end[self._switches] for end in self._ends)
            is_wide = (low > 0) & (high < INF) & (high > low * (1 + 1e-11))
            if not is_wide.any():
                break
            cuts = np.geomspace(low[is_wide], high[is_wide], _CUTS)[1:-1]
            self._cut(np.union1d(self._edges, cuts))
            form = self._form(node)
        length = self._plain(form)
        if form.ids is None or not length.is_finite.all():
            return None
        reach = np.full((1, *node.shape), length.size.max())
        return bounds.enveloped(boxes.between(-reach, reach), form.ids, reach)

    def _is_scaled(self, node: Node) -> bool:
        """Tell whether a node may be the vector's entries, moved about and scaled."""
        if node not in self._scales:
            is_linear = node.name in (*_SCALINGS, "neg", *bounds.COPIES) or _is_fine_cast(node)
            is_near = node.number > min(leaf.number for leaf in self._starts)
            self._scales[node] = node in self._starts or (
                is_linear and is_near and any(map(self._is_scaled, node.args))
            )
        return self._scales[node]

    def _form(self, node: Node, depth: int = 0) -> _Form:
        if node not in self._forms:
            self._forms[node] = self._new_form(node, depth)
        return self._forms[node]

    def _new_form(self, node: Node, depth: int) -> _Form:
        ones = boxes.exactly(np.where(self._is_zero, 0.0, 1.0))
        if node is self.total:
            return _Form(np.where(self._is_zero, 0.0, self._order), ones)
        if node in self._starts:
            indices = self._starts[node] + np.arange(node.size).reshape(1, *node.shape)
            norm = Norm.L2 if self._order == 2 else Norm.L1
            ids = bounds.hidden_ids(self.total.number, norm, indices)
            return _Form(np.where(self._is_zero, 0.0, 1.0), ones, ids)
        is_followed = self._norms.get(node) is self or self._is_scaled(node)
        if not is_followed or node.is_coarse or depth > _MOST_DEPTH:
            return self._anywhere(node)
        forms = [self._form(arg, depth + 1) for arg in node.args]
        if any(form.ids is not None for form in forms):
            return self._of_vector(node, forms) or self._anywhere(node)
        if node.name in bounds.COPIES:
            return self._either(forms)
        return self._of_scalar(node, forms)

    def _anywhere(self, node: Node) -> _Form:
        box = boxes.hull_over(node.box, None).map(lambda x: np.full(self._count, x))
        return _Form(np.zeros(self._count), box)

    def _of_vector(self, node: Node, forms: list[_Form]) -> _Form | None:
        """Follow the direction through an operation that is linear in it."""
        marked = [
            Bound(arg.box, form.ids, np.zeros((1, *arg.shape)))
            for arg, form in zip(node.args, forms, strict=True)
        ]
        vectors = [form for form in forms if form.ids is not None]
        if node.name in bounds.COPIES:
            ids = bounds.copied(node.name, node.params, marked, node.shape).ids
            return self._either(vectors)._replace(ids=ids)
        named = [bounds.spread(each, node.shape).ids for each in marked]
        if node.name == "select_n":
            own = [ids for ids in named if ids is not None]
            cases = zip(node.args[1:], named[1:], strict=True)
            if named[0] is not None or any(x is None and not y.box.is_zero.all() for y, x in cases):
                return None
            ids = np.where(np.all([each == own[0] for each in own], axis=0), own[0], NO_ID)
        elif len(vectors) == 1 and (node.name in ("mul", "neg") or _is_fine_cast(node)):
            ids = next(each for each in named if each is not None)
        elif node.name == "div" and named[1] is None:
            ids = named[0]
        else:
            return None
        return self._of_scalar(node, forms)._replace(ids=ids)

    def _of_scalar(self, node: Node, forms: list[_Form]) -> _Form:
        x, y, name = forms[0], forms[-1], node.name
        if not node.is_float:
            found = self._of_plain(node, forms)
            self._note(~found.box.is_point)
            if self._has_test or node.size > 1 or node.dtype != np.bool_:
                return found
            self._has_test, answers = True, boxes.exactly(np.arange(self._count) < self._edges.size)
            return found._replace(box=boxes.where(found.box.is_point, found.box, answers))
        if name in ("mul", "div"):
            power = x.power + y.power if name == "mul" else x.power - y.power
            return _Form(power, boxes.elementwise(name, node.params, [x.box, y.box], node.dtype))
        power_of = {
            "neg": 1,
            "abs": 1,
            "square": 2,
            "sqrt": 0.5,
            "integer_pow": node.params.get("y"),
        }
        if factor := 1 if _is_fine_cast(node) else power_of.get(name):
            return _Form(
                x.power * factor, boxes.elementwise(name, node.params, [x.box], node.dtype)
            )
        if name == "select_n":
            power = np.choose(x.box.high.astype(int), [f.power for f in forms[1:]], mode="clip")
            return _Form(power, boxes.select(x.box, *(self._at(f, power) for f in forms[1:])))
        if name not in ("add", "sub", "max", "min"):
            return self._of_plain(node, forms)
        # The result grows as the operand does that decides it.
        first, second = self._plain(x), self._plain(y)
        power = np.where((first.size > second.size) == (name != "min"), x.power, y.power)
        if name in ("max", "min"):
            self._note(is_open := (first.low < second.high) & (second.low < first.high))
            power = np.where(
                is_open, np.where(abs(x.power) > abs(y.power), x.power, y.power), power
            )
        operands = [self._at(form, power) for form in forms]
        return _Form(power, boxes.elementwise(name, node.params, operands, node.dtype))

    def _of_plain(self, node: Node, forms: list[_Form]) -> _Form:
        given = {arg: Bound(self._plain(form)) for arg, form in zip(node.args, forms, strict=True)}
        if node.name == "select_n":
            box = boxes.select(*(given[arg].box for arg in node.args))
        else:
            scalar = Node(
                node.number, node.name, node.args, node.params, (), node.dtype, node.kind, None
            )
            box = unrounded(scalar, given.__getitem__).box
        return _Form(np.zeros(self._count), boxes.fitted(box, node.dtype))

    def _note(self, is_undecided: np.ndarray) -> None:
        """Ask for finer pieces where a choice changes, unless something else leaves it open."""
        if is_undecided.sum() <= _MOST_SWITCHES:
            self._switches |= is_undecided

    def _either(self, forms: list[_Form]) -> _Form:
        box = forms[0].box
        for form in forms[1:]:
            box = boxes.hull(box, self._at(form, forms[0].power))
        return _Form(forms[0].power, box)

    def _plain(self, form: _Form) -> Box:
        return self._at(form, np.zeros_like(form.power))

    def _at(self, form: _Form, power: np.ndarray) -> Box:
        """Give the box of the same values with another power of the norm taken out."""
        change = form.power - power
        low, high = np.sort([end**change for end in self._ends], axis=0)
        factor = boxes.between(low * (1 - 1e-15), high * (1 + 1e-15), zero=False)
        return boxes.where(change == 0, form.box, boxes.mul(form.box, factor))
