"""Encloses the values that the variables of a program can take, in real arithmetic."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from auditor.program.flow import flows_of
from auditor.program.interpreter import compiled, interpret
from auditor.program.ir import Draw, Loop, Op, Program, Step, Var, all_steps, rewritten
from auditor.program.primitives import Trait, has, linear_positions
from auditor.program.walk import Analysis

# An end is a value, and whether the interval stops short of it.
_End = tuple[float, bool]


@dataclass(frozen=True)
class Interval:
    """An interval holds real numbers. An open end, as an infinite one is, is not among them."""

    low: float
    high: float
    is_low_open: bool = False
    is_high_open: bool = False

    @classmethod
    def spanning(cls, ends: Iterable[_End]) -> "Interval":
        listed = [(value, is_open or math.isinf(value)) for value, is_open in ends]
        low, high = min(listed), max(listed, key=lambda end: (end[0], not end[1]))
        return cls(low[0], high[0], low[1], high[1])

    @classmethod
    def of(cls, values: Any) -> "Interval":
        """Give the least interval that holds these numbers."""
        values = np.asarray(values, float)
        if not values.size or np.isnan(values).any():
            return REALS
        return cls(float(values.min()), float(values.max()))

    @property
    def ends(self) -> tuple[_End, _End]:
        return (self.low, self.is_low_open), (self.high, self.is_high_open)

    def is_within(self, other: "Interval") -> bool:
        return self | other == other

    @property
    def sign(self) -> int:
        """This is 1 if all of its numbers are positive, −1 if all are negative, and else 0."""
        return self.is_within(POSITIVE) - self.is_within(-POSITIVE)

    def __or__(self, other: "Interval") -> "Interval":
        return Interval.spanning([*self.ends, *other.ends])

    def __and__(self, other: "Interval") -> "Interval":
        """Intersect two intervals that are known to share a number."""
        low = max(self.ends[0], other.ends[0])
        high = min(self.ends[1], other.ends[1], key=lambda end: (end[0], not end[1]))
        return Interval(low[0], high[0], low[1], high[1])

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low, self.is_high_open, self.is_low_open)

    def __add__(self, other: "Interval") -> "Interval":
        ends = zip(self.ends, other.ends, strict=True)
        sums = [(x + y, p or q) for (x, p), (y, q) in ends]
        return REALS if any(math.isnan(x) for x, _ in sums) else Interval.spanning(sums)

    def __sub__(self, other: "Interval") -> "Interval":
        return self + -other

    def __mul__(self, other: "Interval") -> "Interval":
        return Interval.spanning(
            (x * y if x and y else 0.0, (p or q) and (0, False) not in ((x, p), (y, q)))
            for x, p in self.ends
            for y, q in other.ends
        )

    def __abs__(self) -> "Interval":
        return (self | -self) & NOT_NEGATIVE if not self.sign else self * Interval.of(self.sign)

    def mapped(self, function: Callable[[Any], Any]) -> "Interval":
        """Apply a function that is strictly monotone on this interval."""
        with np.errstate(all="ignore"):
            return Interval.spanning((float(function(np.float64(x))), p) for x, p in self.ends)

    def power(self, exponent: float) -> "Interval | None":
        """Raise it to a power, or return None if that is not defined on all of it."""
        if exponent == 0:
            return ONE
        is_defined = exponent % 1 == 0 or self.is_within(NOT_NEGATIVE)
        if not is_defined or (exponent < 0 and not self.sign):
            return None
        if exponent % 2 == 0 or self.is_within(NOT_NEGATIVE):
            return abs(self).mapped(lambda x: abs(x) ** exponent)
        if self.sign:
            return -(-self).mapped(lambda x: abs(x) ** exponent)
        return self.mapped(lambda x: x**exponent)


REALS = Interval(-math.inf, math.inf, True, True)
POSITIVE = Interval(0.0, math.inf, True, True)
NOT_NEGATIVE = Interval(0.0, math.inf, False, True)
ZERO, ONE, EITHER = Interval(0.0, 0.0), Interval(1.0, 1.0), Interval(0.0, 1.0)

# Each of these rises strictly over its whole domain.
RISING: dict[str, tuple[Callable[[Any], Any], Interval]] = {
    "exp": (np.exp, REALS),
    "expm1": (np.expm1, REALS),
    "log": (np.log, POSITIVE),
    "log1p": (np.log1p, POSITIVE - ONE),
    "logistic": (special.expit, REALS),
    "tanh": (np.tanh, REALS),
    "atan": (np.arctan, REALS),
    "erf": (special.erf, REALS),
    "sinh": (np.sinh, REALS),
    "asinh": (np.arcsinh, REALS),
}
_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5}
_SIGNS = (ZERO, POSITIVE, -POSITIVE, NOT_NEGATIVE, -NOT_NEGATIVE, REALS)


def exponent_of(op: Op, operands: Sequence[Interval]) -> float | None:
    """Give the one power to which an operation raises its first operand, if that is all it does."""
    if op.name == "mul" and op.inputs[0] == op.inputs[1]:
        return 2.0
    if op.name == "pow" and operands[1].low == operands[1].high:
        return operands[1].low
    return float(op.params["y"]) if op.name == "integer_pow" else _POWERS.get(op.name)


def is_rounding(program: Program, op: Op) -> bool:
    """Tell whether an operation maps whole stretches of numbers to one, by more than float32."""
    if op.name != "convert_element_type":
        return has(op.name, Trait.ROUNDS)
    before, after = program.types[op.inputs[0]], program.types[op.outputs[0]]
    drops_fraction = program.is_float(op.inputs[0]) and not program.is_float(op.outputs[0])
    return drops_fraction or after.dtype.itemsize < min(4, before.dtype.itemsize)


def range_of(program: Program, op: Op, operands: Sequence[Interval]) -> Interval | None:
    """Enclose every entry of an operation's results, or return None if no rule covers it.

    Guarantee: with an interval, the operation is defined on all operands in these intervals.
    Assumes: whole numbers of 32 bits or more do not overflow.
    """
    name, kind = op.name, program.types[op.outputs[0]].dtype
    if kind.kind == "b":
        return _truth(op, operands)
    if not (program.is_float(op.outputs[0]) or (kind.kind == "i" and kind.itemsize >= 4)):
        return None
    if (exponent := exponent_of(op, operands)) is not None:
        return operands[0].power(exponent)
    if name in RISING:
        function, domain = RISING[name]
        return operands[0].mapped(function) if operands[0].is_within(domain) else None
    if is_rounding(program, op):
        return Interval.spanning(
            [(np.floor(operands[0].low), False), (np.ceil(operands[0].high), False)]
        ) | (REALS if kind.itemsize < 4 else ZERO if kind.kind == "i" else operands[0])
    if has(name, Trait.COPIES) and name != "gather":  # A gather may fill in a value of its own.
        return reduce(Interval.__or__, (operands[k] for k in linear_positions(name, len(operands))))
    match name, operands:
        case ("convert_element_type" | "stop_gradient" | "reduce_max" | "reduce_min", [x]):
            return x
        case "neg", [x]:
            return -x
        case "abs", [x]:
            return abs(x)
        case "sign", [x]:
            return Interval.of(x.sign if x.sign else [np.sign(x.low), np.sign(x.high)])
        case ("add" | "add_any", [x, y]):
            return x + y
        case "sub", [x, y]:
            return x - y
        case "mul", [x, y]:
            return x * y
        case "div", [x, y] if program.is_float(op.outputs[0]):
            inverse = y.power(-1)
            return inverse and x * inverse
        case "max", [x, y]:
            return _larger(x, y)
        case "min", [x, y]:
            return -_larger(-x, -y)
        case "clamp", [low, x, high]:
            return -_larger(-_larger(low, x), -high)
        case "select_n", [which, *cases]:
            chosen = (x for k, x in enumerate(cases) if which.low <= k <= which.high)
            return reduce(Interval.__or__, chosen) if which.is_within(EITHER) else None
        case "reduce_sum", [x]:
            terms = math.prod(program.types[op.inputs[0]].shape[k] for k in op.params["axes"])
            return x * Interval.of(terms)
    return None


def _larger(x: Interval, y: Interval) -> Interval:
    return (x | y) & (x + NOT_NEGATIVE) & (y + NOT_NEGATIVE)


def _truth(op: Op, operands: Sequence[Interval]) -> Interval:
    """Enclose a boolean, as 0 or 1."""
    is_same = len(op.inputs) == 2 and op.inputs[0] == op.inputs[1]
    holds_on = {"eq": ZERO, "gt": POSITIVE, "ge": NOT_NEGATIVE}
    opposites = {"ne": "eq", "le": "gt", "lt": "ge"}
    if (test := opposites.get(op.name, op.name)) in holds_on:
        gap = ZERO if is_same else operands[0] - operands[1]
        is_true = gap.is_within(holds_on[test])
        is_false = gap.sign < 0 or (gap.sign and test == "eq")
        is_false = is_false or (test == "gt" and gap.is_within(-NOT_NEGATIVE))
        return Interval.of(is_true == (test == op.name)) if is_true or is_false else EITHER
    if has(op.name, Trait.COPIES) and len(operands) == 1:
        return operands[0]
    return ONE - operands[0] if op.name == "not" else EITHER


def fixed_values(program: Program) -> dict[Var, np.ndarray]:
    """Compute the variables that read neither data nor noise, stacked over their loops."""
    flows = flows_of(program)

    def kept(step: Op | Draw) -> list[Step]:
        return [] if any(flows[var] for var in step.outputs) else [step]

    def kept_of(loop: Loop) -> Loop:
        return replace(
            loop,
            carries=tuple(carry for carry in loop.carries if not flows[carry.before]),
            reads=tuple(read for read in loop.reads if not flows[read.whole]),
            writes=tuple(write for write in loop.writes if not flows[write.part]),
        )

    fixed = replace(program, steps=rewritten(program.steps, kept, kept_of), data=(), release=())
    numbers = {
        var
        for step, _ in all_steps(fixed.steps)
        for var in step.outputs
        if _holds_numbers(program.types[var])
    }

    def watched() -> Any:
        return interpret(fixed, (), None, {}, lambda *_: (jnp.zeros(()), None), numbers).watched

    computed = jax.device_get(compiled(watched, quick_compile=True)()) if numbers else {}
    given = {var: x for var, x in program.constants.items() if _holds_numbers(x)}
    return {var: np.asarray(value) for var, value in (given | computed).items()}


def _holds_numbers(array: Any) -> bool:
    # Unlike `isdtype`, this takes the dtype of a key.
    return any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.bool, jnp.integer, jnp.floating))


def ranges_of(
    program: Program, fixed: Mapping[Var, np.ndarray], given: Mapping[Var, Interval]
) -> dict[Var, Interval]:
    """Enclose every entry of every variable, from the fixed values and some given ranges.

    Guarantee: each interval holds in every run in which no operation gives NaN or an infinity.
    """
    return _Ranges(program, fixed, given).walk(program.steps)


class _Ranges(Analysis[Interval]):
    unknown = REALS

    def __init__(
        self, program: Program, fixed: Mapping[Var, np.ndarray], given: Mapping[Var, Interval]
    ) -> None:
        self._program = program
        self._given = {var: Interval.of(value) for var, value in fixed.items()} | dict(given)
        super().__init__(self._given, REALS)

    def join(self, first: Interval, second: Interval) -> Interval:
        """Keep only the sign of a range that grows, so that a loop's fixed point is reached."""
        if second.is_within(first):
            return first
        return next((sign for sign in _SIGNS if (first | second).is_within(sign)), REALS)

    def of_op(self, op: Op) -> list[Interval]:
        if all(var in self._given for var in op.outputs):
            return [self._given[var] for var in op.outputs]
        is_numeric = all(_holds_numbers(self._program.types[v]) for v in (*op.inputs, *op.outputs))
        operands = [self.values[var] for var in op.inputs]
        found = range_of(self._program, op, operands) if is_numeric else None
        return [found or REALS] * len(op.outputs)

    def into_pass(self, var: Var) -> Interval:
        return self.values[var]

    stacked = into_pass
