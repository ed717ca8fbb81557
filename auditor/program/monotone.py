"""Proves that some operations compute a monotone function of one unknown array.

The proof is differentiation in intervals. Beside each value and its slope it keeps the elasticity,
d log value / d log unknown, which shows that x / (1 + |x|) rises although both of its parts do.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from auditor.program.intervals import (
    NOT_NEGATIVE,
    ONE,
    POSITIVE,
    REALS,
    RISING,
    ZERO,
    Interval,
    exponent_of,
    is_rounding,
    range_of,
)
from auditor.program.ir import Op, Program, Var
from auditor.program.primitives import Trait, has

_FRACTIONS = Interval(0.0, 1.0, True, True)
# These pass through 0 and are concave above it, and all but the last are odd.
_CONCAVE = ("tanh", "atan", "erf", "asinh", "log1p")
_KEEPING = ("copy", "stop_gradient", "convert_element_type", "broadcast_in_dim", "reshape")


class Region(NamedTuple):
    """These operations, in order, compute `result` from `unknown` and from known variables."""

    ops: tuple[Op, ...]
    unknown: Var
    result: Var

    @property
    def given(self) -> list[Var]:
        own = {self.unknown, *(var for op in self.ops for var in op.outputs)}
        return sorted({var for op in self.ops for var in op.inputs} - own)


class Monotone(NamedTuple):
    """This says how a region's result follows its unknown."""

    # This is 1 if the result rises with the unknown, or points the same way, and else −1.
    direction: int
    is_strict: bool


class _Motion(NamedTuple):
    """This says how a variable changes with a parameter t, of which the unknown is ±t."""

    value: Interval
    # A jump counts as an unbounded slope.
    slope: Interval = ZERO
    # t·slope is one of these numbers times the value.
    elasticity: Interval | None = ZERO
    jumps: bool = False


def entry_by_entry(
    program: Program, region: Region, ranges: Mapping[Var, Interval]
) -> Monotone | None:
    """Prove that each entry of the result is monotone in the same entry of the unknown.

    Guarantee: it is, for all values within `ranges`, in real arithmetic.
    """
    if not all(has(op.name, Trait.ELEMENTWISE) for op in region.ops):
        return None
    domain = ranges[region.unknown]

    def over(part: Interval, slope: Interval, elasticity: Interval | None) -> _Motion | None:
        return _followed(program, region, ranges, _Motion(part & domain, slope, elasticity))

    if domain.sign:
        found = over(domain, Interval.of(domain.sign), ONE)
        return found and _monotone(found.slope * Interval.of(domain.sign))
    whole = over(REALS, ONE, None)
    on_whole = whole and _monotone(whole.slope)
    if (on_whole and on_whole.is_strict) or not domain.low < 0 < domain.high:
        return on_whole
    below, at, above = over(-POSITIVE, -ONE, ONE), over(ZERO, ZERO, ZERO), over(POSITIVE, ONE, ONE)
    if not (below and at and above and (found_in_parts := _monotone(-below.slope | above.slope))):
        return on_whole
    steps = (at.value - below.value) | (above.value - at.value)
    is_ordered = (steps * Interval.of(found_in_parts.direction)).is_within(NOT_NEGATIVE)
    return found_in_parts if is_ordered or (whole and not whole.jumps) else on_whole


def along_rays(program: Program, region: Region, ranges: Mapping[Var, Interval]) -> Monotone | None:
    """Prove that the result is a multiple of the unknown, and grows with the unknown's length.

    Guarantee: it does, for any unknown without an entry of exactly 0, in real arithmetic.
    """
    parallel = {region.unknown}
    uniform = {var for var in program.types if program.size_of(var) == 1}
    for op in region.ops:
        scaled = [var for var in op.inputs if var in parallel]
        exponent = exponent_of(op, [ranges[var] for var in op.inputs])
        if op.name == "broadcast_in_dim" and op.inputs[0] in uniform and not scaled:
            uniform.update(op.outputs)
        elif not scaled or op.name == "abs" or (exponent is not None and exponent % 2 == 0):
            continue  # Such a result does not see the signs, so positive entries stand for all.
        elif _is_rescaling(op, scaled, uniform):
            parallel.update(op.outputs)
        else:
            return None
    found = _followed(program, region, ranges, _Motion(POSITIVE, POSITIVE, ONE))
    if not (region.result in parallel and found and found.value.sign and found.elasticity):
        return None
    if not found.elasticity.is_within(NOT_NEGATIVE) or found.elasticity == ZERO:
        return None
    return Monotone(found.value.sign, found.elasticity.sign > 0)


def _is_rescaling(op: Op, scaled: Sequence[Var], uniform: set[Var]) -> bool:
    if op.name in ("neg", "copy"):
        return True
    is_product = op.name == "mul" or (op.name == "div" and op.inputs[0] in scaled)
    return is_product and len(scaled) == 1 and uniform.issuperset(set(op.inputs) - {*scaled})


def _monotone(slope: Interval) -> Monotone | None:
    for direction in (1, -1):
        if slope != ZERO and (slope * Interval.of(direction)).is_within(NOT_NEGATIVE):
            return Monotone(direction, bool(slope.sign))
    return None


def _followed(
    program: Program, region: Region, ranges: Mapping[Var, Interval], start: _Motion
) -> _Motion | None:
    """Follow the unknown's motion to the result, or return None at an operation with no rule."""
    motions = {var: _Motion(ranges[var]) for var in region.given} | {region.unknown: start}
    for op in region.ops:
        operands = [motions[var] for var in op.inputs]
        value = range_of(program, op, [each.value for each in operands])
        if value is None or (moved := _moved(program, op, operands, value)) is None:
            return None
        if start.elasticity and value.sign:  # Then t is positive, and each bounds the other's sign.
            by_slope = moved.slope * value * POSITIVE
            elasticity = (moved.elasticity or REALS) & by_slope
            moved = moved._replace(
                elasticity=elasticity, slope=moved.slope & elasticity * value * POSITIVE
            )
        jumps = value.low < value.high and (moved.jumps or any(each.jumps for each in operands))
        motions[op.outputs[0]] = moved._replace(jumps=jumps)
    return motions[region.result]


def _moved(
    program: Program, op: Op, operands: Sequence[_Motion], value: Interval
) -> _Motion | None:
    """Apply the chain rule to one operation, whose result lies in `value`."""
    name, x = op.name, operands[0]
    if value.low == value.high or all(each.slope == ZERO for each in operands):
        return _Motion(value)
    if (exponent := exponent_of(op, [each.value for each in operands])) is not None:
        return _raised(x, exponent, value)
    if name in RISING:
        is_concave = name in _CONCAVE and (name != "log1p" or x.value.is_within(NOT_NEGATIVE))
        elasticity = x.elasticity and x.elasticity * _FRACTIONS if is_concave else None
        return _Motion(value, x.slope * _derivative(name, x.value, value), elasticity)
    if program.types[op.outputs[0]].dtype == bool:
        return _Motion(value, REALS, None, jumps=True)
    if is_rounding(program, op) or name == "sign":
        return _Motion(value, x.slope * NOT_NEGATIVE, None, jumps=True)
    if name in _KEEPING:
        return x._replace(value=value)
    match name, operands:
        case "neg", _:
            return _negated(x)
        case "abs", _:
            signs = Interval.of(x.value.sign or [-1, 1])
            return _Motion(value, x.slope * signs, x.elasticity)
        case ("add" | "add_any", [_, y]):
            return _sum(x, y, value)
        case "sub", [_, y]:
            return _sum(x, _negated(y), value)
        case "mul", [_, y]:
            return _product(x, y, value)
        case "div", [_, y] if inverse := y.value.power(-1):
            return _product(x, _raised(y, -1, inverse), value)
        case ("max" | "min", [_, y]):
            gap = (x.value - y.value).sign * (1 if name == "max" else -1)
            return _one_of([x] if gap > 0 else [y] if gap < 0 else [x, y], value)
        case "clamp", _:
            return _one_of(operands, value)
        case "select_n", [_, *cases] if x.slope == ZERO:
            return _one_of(
                [c for k, c in enumerate(cases) if x.value.low <= k <= x.value.high], value
            )
        case "reduce_sum", _ if x.value.sign:
            return _Motion(value, x.slope * POSITIVE, x.elasticity)
        case "reduce_max", _:
            return x._replace(value=value)
    return None


def _derivative(name: str, operand: Interval, value: Interval) -> Interval:
    """Enclose the derivative of a rising function."""
    if name in ("exp", "expm1"):
        return (value if name == "exp" else value + ONE) & POSITIVE
    if name in ("log", "log1p"):
        return (operand if name == "log" else operand + ONE).power(-1) or POSITIVE
    return _FRACTIONS | ONE if name in ("logistic", "tanh", "atan", "asinh") else POSITIVE


def _negated(x: _Motion) -> _Motion:
    return _Motion(-x.value, -x.slope, x.elasticity)


def _raised(x: _Motion, exponent: float, value: Interval) -> _Motion:
    factor = Interval.of(exponent)
    derivative = factor * (x.value.power(exponent - 1) or POSITIVE)  # A root is steep at 0.
    return _Motion(value, derivative * x.slope, x.elasticity and x.elasticity * factor)


def _product(x: _Motion, y: _Motion, value: Interval) -> _Motion:
    slope = x.slope * y.value + y.slope * x.value
    return _Motion(value, slope, x.elasticity and y.elasticity and x.elasticity + y.elasticity)


def _sum(x: _Motion, y: _Motion, value: Interval) -> _Motion:
    """Add two terms. If they have one sign, the elasticity is a weighted mean of theirs."""
    slope = x.slope + y.slope
    if ZERO in (x.value, y.value):
        return _Motion(value, slope, (y if x.value == ZERO else x).elasticity)
    if not (x.elasticity and y.elasticity and (x.value * y.value).is_within(NOT_NEGATIVE)):
        return _Motion(value, slope, None)
    # The mean reaches one term's end only where the other term is 0 or shares that end.
    ends = [
        (end, is_open or (bool(other.value.sign) and (end, False) not in others.ends))
        for own, other, others in ((x.elasticity, y, y.elasticity), (y.elasticity, x, x.elasticity))
        for end, is_open in own.ends
    ]
    return _Motion(value, slope, Interval.spanning(ends))


def _one_of(cases: Sequence[_Motion], value: Interval) -> _Motion:
    elasticities = [case.elasticity for case in cases if case.elasticity]
    elasticity = reduce(Interval.__or__, elasticities) if len(elasticities) == len(cases) else None
    return _Motion(value, reduce(Interval.__or__, (case.slope for case in cases)), elasticity)
