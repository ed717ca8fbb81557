"""Says where a proof lost its bound, and what would help."""

from collections.abc import Mapping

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
    "sum": "sum",
    "select_n": "choice",
    "convert_element_type": "cast",
}
_NAN_STAYS = "which clipping does not bound"


def invalid_parameters(check: Node) -> NoProof:
    return NoProof(
        "this distribution's parameters may be invalid on some datasets, where NumPyro raises an "
        "error. Clip them into their range",
        check.origin,
    )


def unhidden(node: Node, destination: str = "the release") -> NoProof:
    """Explain a value that reads the data, and is not the output of a step."""
    sources = ancestors([node])
    origin = next((each.origin for each in sources[::-1] if each.origin), None)
    if not (sites := [each.part.draw.site for each in sources if each.part]):
        return NoProof(
            f"the data reach {destination} with no noise from a fresh key. Add some", origin
        )
    site = min(sites[::-1], key=lambda each: each.family.is_discrete)
    return NoProof(
        f"the data reach {destination}, and `{site.label}` does not hide them by any rule of the "
        "proof. Add Laplace, Gaussian or geometric noise of a public scale, drawn anew for each "
        "entry and each pass",
        origin,
    )


def unbounded(neighbours: Neighbours, shift: Node, names: Mapping[str, str]) -> NoProof:
    """Explain a move that has no bound, by following it back to where that begins."""
    cases = Cases(neighbours, cone_of([shift]), {})

    def is_undefined(node: Node) -> bool:
        return not node.box.is_finite.all()

    def moves_freely(node: Node) -> bool:
        box = cases.difference(node).box if node.kind == Kind.TOTAL else node.box
        return bool(node.kind and (box.nan.any() or (box.size == INF).any()))

    path = [shift]
    while True:
        is_cause = is_undefined if path[-1].box.nan.any() else moves_freely
        if not (suspects := [*filter(is_cause, path[-1].args)]):
            break
        path.append(suspects[0])
    origin = next((each.origin for each in path[::-1] if each.origin), None)
    return NoProof(_advice(path[-1], names), origin)


def _advice(node: Node, names: Mapping[str, str]) -> str:
    what = _WORDS.get(node.name, f"`{node.name}`")
    if node.name in ("record", "answers"):
        name = names.get(node.params["column"].name, node.params["column"].name)
        if node.box.nan.any():
            return f"`{name}` may be NaN here, {_NAN_STAYS}: pass it through jnp.nan_to_num"
        return f"`{name}` is unbounded here: clip it"
    if node.name == "div" and node.args[1].box.zero.any():
        return "this divisor, or the noise's scale, may be 0: keep it away from 0 with jnp.maximum"
    if node.box.is_finite.all():
        return f"this {what} has no bound on how far it moves: clip it, or add the noise before it"
    if node.is_input:
        return f"a value here may be NaN or infinite, {_NAN_STAYS}: pass it through jnp.nan_to_num"
    return f"this {what} may give NaN or an infinity, {_NAN_STAYS}: clip its argument"
