"""Finds whether each variable of a program depends on the data, and how it depends on the noise."""

import enum
from collections.abc import Callable
from functools import lru_cache

import jax.numpy as jnp

from auditor.program.ir import Draw, Op, Program, Var
from auditor.program.primitives import Trait, has, linear_positions
from auditor.program.walk import Analysis


class Flow(enum.Flag):
    """A variable's flow says what may reach it, on any dataset and in any of its entries."""

    NONE = 0
    DATA = enum.auto()
    # Noise reaches it through linear operations.
    LINEAR = enum.auto()
    # Randomness reaches it in any other way.
    NONLINEAR = enum.auto()
    RANDOM = LINEAR | NONLINEAR


Flows = dict[Var, Flow]
DrawRule = Callable[[Draw, Flows], Flow]


def analyse(program: Program, of_draw: DrawRule, *, through_rounding: bool = False) -> Flows:
    """Find every variable's flow, given a rule for the flow of a draw.

    Guarantee: a variable that is not NONLINEAR is affine in the LINEAR draws, unless
    `through_rounding` lets rounding count as linear.
    Assumes: the table of primitives is right.
    """
    return _FlowAnalysis(program, of_draw, through_rounding).walk(program.steps)


@lru_cache(maxsize=64)
def flows_of(program: Program) -> Flows:
    """Find the flows with every draw NONLINEAR. The result is cached, so do not change it."""
    return analyse(program, lambda draw, flows: Flow.NONLINEAR)


def linear_operands(program: Program, op: Op, flows: Flows, *, through_rounding: bool) -> range:
    """Give the positions of the operands through which noise passes linearly."""
    if has(op.name, Trait.BILINEAR):
        noisy = [position for position, var in enumerate(op.inputs) if Flow.LINEAR in flows[var]]
        return range(noisy[0], noisy[0] + 1) if len(noisy) == 1 else range(0)
    if op.name == "select_n" and Flow.DATA | Flow.NONLINEAR in flows[op.inputs[0]]:
        return range(0)  # Any of the cases may be the one that is selected.
    if op.name == "div" or has(op.name, Trait.ROUNDS):
        is_float = program.is_float(op.outputs[0])
        is_exact = is_float and op.name in ("div", "convert_element_type")
        is_number = is_float or jnp.issubdtype(program.types[op.outputs[0]].dtype, jnp.integer)
        return range(1) if is_exact or (through_rounding and is_number) else range(0)
    return linear_positions(op.name, len(op.inputs))


class _FlowAnalysis(Analysis[Flow]):
    unknown = Flow.DATA | Flow.RANDOM

    def __init__(self, program: Program, of_draw: DrawRule, through_rounding: bool) -> None:
        given = dict.fromkeys(program.data, Flow.DATA) | {program.key: Flow.NONLINEAR}
        super().__init__(given, Flow.NONE)
        self._program, self._of_draw, self._through_rounding = program, of_draw, through_rounding

    def join(self, first: Flow, second: Flow) -> Flow:
        return first | second

    def of_draw(self, draw: Draw) -> Flow:
        return self._of_draw(draw, self.values)

    def of_op(self, op: Op) -> list[Flow]:
        flows, result = self.values, Flow.NONE
        linear = linear_operands(self._program, op, flows, through_rounding=self._through_rounding)
        for position, var in enumerate(op.inputs):
            flow = flows[var]
            if position not in linear and flow & Flow.RANDOM:
                flow = flow & Flow.DATA | Flow.NONLINEAR
            result |= flow
        return [result] * len(op.outputs)

    def into_pass(self, var: Var) -> Flow:
        return self.values[var]

    stacked = into_pass
