"""Says where a proof lost its bound, and what would help."""

import numpy as np

from auditor.proof.boxes import INF
from auditor.proof.differences import Cases, cone_of
from auditor.proof.domains import Neighbours
from auditor.proof.nodes import Kind, Node, NoProof, ancestors

_WORDS = {
    "div": "division",
    "mul": "product",
    "add": "sum",
    "sub": "difference",
    "reduce_sum": "sum",
}


def unhidden(node: Node, *, is_check: bool) -> NoProof:
    """Explain a result that reads the data and is not the output of a step."""
    if is_check:
        return NoProof(
            "this distribution's parameters may be invalid on some datasets, where NumPyro raises an "
            "error. Clip them into their range",
            node.origin,
        )
    sources = ancestors([node])
    if draws := [each.part.draw.site for each in sources if each.part]:
        return NoProof(
            f"`{draws[-1].label}` does not hide the data in a way that the proof knows. Add Laplace, "
            "Gaussian or geometric noise of a public scale, with a draw of its own for each entry",
            node.origin or draws[-1],
        )
    first = next((each.origin for each in sources[::-1] if each.origin), None)
    return NoProof("the data reach the release with no noise from a fresh key. Add some", first)


def unbounded(neighbours: Neighbours, shift: Node, names: dict[str, str]) -> NoProof:
    """Explain a move that has no bound, by following it back to where that begins."""
    cases = Cases(neighbours, cone_of([shift]), {})

    def may_be_undefined(node: Node) -> bool:
        return not node.box.is_finite.all()

    def moves_freely(node: Node) -> bool:
        if node.kind == Kind.TOTAL:
            box = cases.difference(node).box
            return bool(box.nan.any() or (box.size == INF).any())
        return may_be_undefined(node) or bool((node.box.size == INF).any())

    path = [shift]
    while True:
        node = path[-1]
        # An infinite range counts only where the data meet it.
        tests = (may_be_undefined,) if node.box.nan.any() else ()
        suspects = [
            x
            for test in (*tests, moves_freely)
            for x in node.args
            if test(x) and (x.kind or test is may_be_undefined)
        ]
        if not suspects or (node.box.nan.any() and not may_be_undefined(suspects[0])):
            break
        path.append(suspects[0])
    origin = next((each.origin for each in path[::-1] if each.origin), None)
    return NoProof(_advice(node, names), origin)


def _advice(node: Node, names: dict[str, str]) -> str:
    what = _WORDS.get(node.name, f"`{node.name}`")
    if node.name in ("record", "answers"):
        name = names.get(node.params["column"].name, node.params["column"].name)
        if node.box.nan.any():
            return f"`{name}` may be NaN here, which clipping does not bound: pass it through jnp.nan_to_num"
        return f"`{name}` is unbounded here: clip it"
    if node.is_input and not node.box.is_finite.all():
        return "a value here may be NaN or infinite, which clipping does not bound: pass it through jnp.nan_to_num"
    if node.name == "div" and node.args[1].box.zero.any():
        return "this divisor, or the noise's scale, may be 0: keep it away from 0 with jnp.maximum"
    if not node.box.is_finite.all():
        return f"this {what} may give NaN or an infinity, which clipping does not bound: clip its argument"
    if node.kind == Kind.TOTAL and not np.any(
        [(arg.box.size == INF).any() for arg in node.args if not arg.kind]
    ):
        return f"the proof cannot bound how far this {what} moves: clip its argument, or add the noise before it"
    return f"this {what} is unbounded: clip it"
