"""Proves, for simple programs, that the order of the records cannot matter."""

from collections import defaultdict

from auditor.runtime.program import Op, Program, Var
from auditor.spec.datasets import Dataset, columns, parted

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "convert_element_type"),
    *("exp", "log", "log1p", "sqrt", "square", "pow", "integer_pow", "round", "floor", "ceil"),
    *("expm1", "logistic", "tanh", "lgamma", "erf", "is_finite", "copy", "stop_gradient"),
}
_REDUCTIONS = {f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or")}


def ignores_record_order(program: Program, dataset: Dataset) -> bool:
    """True if private records are only ever mapped one by one, then summed, counted or sorted."""
    # Variables that are permuted with the records, by axis; and axes along which one is constant.
    permuted: dict[Var, int] = dict.fromkeys(program.data[: len(columns(parted(dataset)[0]))], 0)
    flat: dict[Var, set[int]] = defaultdict(set)

    def is_flat(var: Var, axis: int) -> bool:
        shape = program.types[var].shape
        return not shape or shape[axis] == 1 or axis in flat[var]

    def follow(op: Op) -> bool:
        axes = {permuted[var] for var in op.inputs if var in permuted}
        first, output = op.inputs[0] if op.inputs else None, op.outputs[0]
        if op.name == "broadcast_in_dim":
            kept = op.params["broadcast_dimensions"]
            flat[output] = set(range(len(op.params["shape"]))) - set(kept)
        if len(axes) != 1:
            return not axes
        (axis,) = axes
        if op.name in _ELEMENTWISE:
            permuted[output] = axis
            return all(var in permuted or is_flat(var, axis) for var in op.inputs)
        if op.name == "broadcast_in_dim":
            permuted[output] = kept[axis]
            return True
        if op.name in _REDUCTIONS:
            if axis not in op.params["axes"]:
                permuted[output] = axis - sum(other < axis for other in op.params["axes"])
            return True
        if op.name == "gather":  # As in table[records]: one number for each record.
            is_simple = len(program.types[output].shape) == 1 and axis == 0
            permuted[output] = 0
            return (
                is_simple
                and first not in permuted
                and not op.params["dimension_numbers"].offset_dims
            )
        if op.name == "sort":
            return len(op.inputs) == 1 and op.params["dimension"] == axis
        if op.name == "scatter-add":  # As in bincount: one scalar update for each record.
            _, indices, updates = op.inputs
            is_simple = (
                len(program.types[updates].shape) == 1 and len(program.types[indices].shape) == 2
            )
            is_simple &= not op.params["dimension_numbers"].update_window_dims and axis == 0
            return (
                is_simple
                and first not in permuted
                and indices in permuted
                and (updates in permuted or is_flat(updates, 0))
            )
        return False

    for step in program.steps:
        if isinstance(step, Op):
            if not follow(step):
                return False
        elif permuted.keys() & step.inputs:
            return False
    return not permuted.keys() & set(program.release)
