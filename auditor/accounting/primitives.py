"""Applies the rules for linear operations to JAX's primitives."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from auditor.accounting.draws import Place
from auditor.accounting.rules import COMPARISONS, Rules, shadow_of, value_of
from auditor.accounting.tape import Noisy
from auditor.program.ir import Op

_KEEPING = {"convert_element_type", "reshape", "squeeze", "copy", "copy_p", "stop_gradient"}
# Each of these only moves the entries of some of its operands.
_MOVING = {
    **dict.fromkeys(("broadcast_in_dim", "transpose", "slice", "rev", "tile"), slice(1)),
    **dict.fromkeys(("dynamic_slice", "gather", "split", "unstack", "fork"), slice(1)),
    **dict.fromkeys(("concatenate", "stack", "pad"), slice(None)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
    "scatter": slice(0, 3, 2),
}


def followed(
    rules: Rules,
    op: Op,
    given: Sequence[Any],
    types: Sequence[Any],
    place: Callable[[], Place],
    *,
    has_data: bool,
) -> list[Noisy] | None:
    """Compute an operation on values with open noise, or return None if it has no rule."""
    name, params, kind = op.name, op.params, types[0]
    if not all(np.issubdtype(each.dtype, np.number) or each.dtype == bool for each in types):
        return None
    operands = [each if isinstance(each, Noisy) else np.asarray(each) for each in given]
    first = operands[0]

    def by(function: Callable[..., Any]) -> Callable[[], np.ndarray]:
        def compute() -> np.ndarray:
            with np.errstate(all="ignore"):
                return np.array(function(*map(value_of, operands)), kind.dtype).reshape(kind.shape)

        return compute

    if name in ("sort", "top_k") and len(types) > 1:
        rules.note_ranking(*operands)
    if name in _MOVING:
        return _moved(rules, op, operands, types)
    if name in ("add", "add_any", "sub"):
        sign = -1 if name == "sub" else 1
        return [
            rules.add(
                operands, (1, sign), by(np.subtract if sign < 0 else np.add), has_data=has_data
            )
        ]
    if name == "neg":
        return [rules.multiply(first, -1, by(np.negative), place)]
    if name == "mul" or (name == "div" and np.issubdtype(kind.dtype, np.floating)):
        function, power = (np.multiply, 1) if name == "mul" else (np.divide, -1)
        return [rules.multiply(first, operands[1], by(function), place, power)]
    if name in _KEEPING and params.get("dimensions" if name == "reshape" else "") is None:
        return [rules.keep(first, by(np.asarray))]
    if name == "reduce_sum":
        return [rules.sum(first, params["axes"], by(lambda x: x.sum(tuple(params["axes"]))))]
    if name == "cumsum":
        axis, order = params["axis"], np.flip if params["reverse"] else lambda x, _: x
        compute = by(lambda x: order(np.cumsum(order(x, axis), axis), axis))
        return [rules.cumsum(first, axis, compute, reverse=params["reverse"])]
    if name == "dot_general":
        product = _product(rules, operands, params["dimension_numbers"])
        return [
            rules.keep(product, lambda: np.array(product.value, kind.dtype).reshape(kind.shape))
        ]
    if name in COMPARISONS:
        return [rules.compare(name, first, operands[1])]
    if name in ("argmax", "argmin"):
        best = rules.argmax(first, params["axes"][0], 1 if name == "argmax" else -1)
        return [Noisy(np.array(best, kind.dtype), None)]
    return None


def _moved(rules: Rules, op: Op, operands: list[Any], types: Sequence[Any]) -> list[Noisy] | None:
    places = range(len(operands))[_MOVING[op.name]]
    if any(shadow_of(each) for at, each in enumerate(operands) if at not in places):
        return None

    def output(number: int) -> Noisy:
        def move(*arrays: Any) -> np.ndarray:
            given = list(map(value_of, operands))
            given[_MOVING[op.name]] = arrays
            if op.name == "select_n":
                return np.choose(given[0].astype(int), arrays)
            if op.name == "broadcast_in_dim":
                shape = np.ones(len(types[0].shape), int)
                shape[list(op.params["broadcast_dimensions"])] = np.shape(arrays[0])
                return np.broadcast_to(np.reshape(arrays[0], shape), types[0].shape)
            is_numbers = op.name == "gather" and arrays[0].dtype != types[0].dtype
            changed = {"fill_value": -1} if is_numbers else {}
            return np.asarray(op.apply(*given, **changed)[number])

        moved = operands[_MOVING[op.name]]
        return rules.copy(moved, move, lambda: np.array(move(*map(value_of, moved))))

    return [output(number) for number in range(len(types))]


def _product(rules: Rules, operands: Sequence[Any], dimensions: Any) -> Noisy:
    """Compute a `dot_general` as a product of two stacks of matrices."""

    def as_matrices(operand: Any, summed: Any, stacked: Any, *, is_left: bool) -> Noisy:
        shape = np.shape(value_of(operand))
        free = [axis for axis in range(len(shape)) if axis not in (*summed, *stacked)]
        groups = (stacked, free, summed) if is_left else (stacked, summed, free)
        sizes = [int(np.prod([shape[axis] for axis in group])) for group in groups]

        def move(array: np.ndarray) -> np.ndarray:
            return np.transpose(array, [axis for group in groups for axis in group]).reshape(sizes)

        return rules.copy([operand], move, lambda: np.array(move(value_of(operand))))

    (summed, stacked), (first, second) = dimensions, operands
    if not rules.follows_product(first, second):
        rules.close(first, second)
    left = as_matrices(first, summed[0], stacked[0], is_left=True)
    right = as_matrices(second, summed[1], stacked[1], is_left=False)
    return rules.matmul(left, right, lambda: left.value @ right.value)
