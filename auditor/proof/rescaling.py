"""Rewrites a value whose clip was chosen adaptively, so that the choice cancels.

Intervals forget that a clip and a noise's scale are the same public number, or that both ends of a
clip move together. Each rewrite here is an identity of real numbers.
"""

from collections.abc import Callable

from auditor.proof import bounds
from auditor.proof.graph import Graph
from auditor.proof.nodes import Kind, Node, ancestors

# Each of these commutes with multiplying all of its operands by one positive number.
_HOMOGENEOUS = {"add", "sub", "min", "max", "neg", "abs", "reduce_sum", *bounds.COPIES}
_MOST_DEPTH = 100


def in_units_of(
    graph: Graph, node: Node, scale: Node, summed: Callable[[Node, object], Node]
) -> Node:
    """Divide a node by a scale. `summed` adds up a row over so many records."""
    unit = _variable_factor(scale)
    is_positive = (unit.box.low >= 0) & ~unit.box.zero & unit.box.is_finite
    if unit.value is not None or unit.size > 1 or not is_positive.all():
        return graph.each("div", node, scale)
    readers = {unit}
    for each in ancestors([node, scale]):
        readers.update([each] if readers.intersection(each.args) else [])
    if node not in readers:
        return graph.each("div", node, scale)
    made: dict[tuple[Node, int], Node] = {}

    def times(x: Node, power: int, depth: int = 0) -> Node:
        """Multiply by a power of the unit, as near to where the unit is read as can be."""
        if (x, power) not in made:
            is_real = x.is_float and not (x.is_coarse or (x.is_spoiled and x.name != "div"))
            can_enter = x in readers and is_real and depth < _MOST_DEPTH
            found = (
                inside(x, power, lambda y, k=power: times(y, k, depth + 1)) if can_enter else None
            )
            factor = graph.each("integer_pow", graph.reshape(unit, ()), y=power)
            made[x, power] = found or graph.each("mul", graph.cast(x, factor.dtype), factor)
        return made[x, power]

    def inside(x: Node, power: int, scaled: Callable[..., Node]) -> Node | None:
        first, last = x.args[:1], x.args[-1:]
        if x is unit:
            return graph.each("integer_pow", x, y=power + 1)
        if x.name == "sum":
            return summed(scaled(*first), x.params["length"])
        if x.name in _HOMOGENEOUS:
            return _rebuilt(graph, x, [*map(scaled, x.args)])
        if x.name == "select_n":
            return graph.each(x.name, *first, *map(scaled, x.args[1:]))
        if x.name == "convert_element_type" and x.args[0].is_float:
            return scaled(*first)
        if x.name == "sqrt" or (x.name == "square" and power % 2 == 0):
            return graph.each(x.name, scaled(*first, 2 * power if x.name == "sqrt" else power // 2))
        if (
            x.name in ("mul", "div")
            and x.args[0] in readers
            and (x.name == "div" or x.args[1] not in readers)
        ):
            return graph.each(x.name, scaled(*first), *last)
        if x.name in ("mul", "div"):
            return graph.each(x.name, *first, scaled(*last, power if x.name == "mul" else -power))
        return None

    return graph.each("div", times(node, -1), times(scale, -1))


def _rebuilt(graph: Graph, node: Node, args: list[Node]) -> Node:
    if node.name == "reshape":
        return graph.reshape(args[0], node.shape)
    if node.name == "broadcast":
        return graph.broadcast(args[0], node.shape)
    if node.name in ("take", "reduce_sum"):
        return graph.apply(node.name, args, node.shape, args[0].dtype, **node.params)
    return graph.each(node.name, *args)


def _variable_factor(node: Node) -> Node:
    """Go back through whatever only multiplies a node by a constant."""
    variables = [arg for arg in node.args if arg.value is None]
    is_scaling = node.name in ("mul", "abs", "reshape", "broadcast") or (
        node.name in ("div", "convert_element_type") and variables[:1] == list(node.args[:1])
    )
    is_plain = is_scaling and len(variables) == 1 and variables[0].is_float
    return _variable_factor(variables[0]) if is_plain else node


def recentred(graph: Graph, node: Node) -> Node:
    """Rewrite a clip between m + l and m + h, for a public m, as m plus a clip between l and h."""
    if node.name != "min" or node.kind == Kind.PUBLIC or not node.is_float:
        return node
    high, inner = sorted(node.args, key=lambda arg: arg.kind)
    if inner.name != "max":
        return node
    low, value = sorted(inner.args, key=lambda arg: arg.kind)
    if low.kind or high.kind or low.name not in ("add", "sub") or high.name != "add":
        return node
    (centre, below), is_finite = low.args, all(x.box.is_finite.all() for x in (low, high))
    if centre not in high.args or centre.value is not None or not is_finite or node.is_coarse:
        return node
    below = graph.each("neg", below) if low.name == "sub" else below
    above = high.args[1 - high.args.index(centre)]
    clipped = graph.each("min", graph.each("max", graph.each("sub", value, centre), below), above)
    return graph.each("add", clipped, centre)
