"""Works out how each variable of a Program depends on the data and on the noise."""

import enum
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache

import jax.numpy as jnp

from auditor.program.ir import Draw, Loop, Op, Program, Step, Var
from auditor.program.primitives import Trait, has, linear_positions


class Flow(enum.Flag):
    NONE = 0
    DATA = enum.auto()
    # Noise reaches it through linear operations.
    LINEAR = enum.auto()
    # Randomness reaches it in any other way.
    NONLINEAR = enum.auto()
    RANDOM = LINEAR | NONLINEAR


Flows = dict[Var, Flow]


def linear_operands(program: Program, op: Op, flows: Flows, *, through_rounding: bool) -> range:
    positions = range(len(op.inputs))
    if has(op.name, Trait.BILINEAR):
        noisy = [position for position in positions if Flow.LINEAR in flows[op.inputs[position]]]
        return range(noisy[0], noisy[0] + 1) if len(noisy) == 1 else range(0)
    if op.name == "select_n" and Flow.DATA | Flow.NONLINEAR in flows[op.inputs[0]]:
        return range(0)  # Any of the cases may be the one that shows.
    if op.name == "div" or has(op.name, Trait.ROUNDS):
        dtype = program.types[op.outputs[0]].dtype
        is_exact = op.name in ("div", "convert_element_type") and jnp.issubdtype(
            dtype, jnp.floating
        )
        is_number = jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
        return range(int(is_exact or (through_rounding and is_number)))
    return linear_positions(op.name, len(positions))


@lru_cache(maxsize=64)
def flows_of(program: Program) -> Flows:
    """Every variable's flow, with all randomness NONLINEAR. Callers share it, and only read it."""
    return analyse(program, lambda draw, flows: Flow.NONLINEAR)


def analyse(
    program: Program,
    of_draw: Callable[[Draw, Flows], Flow],
    *,
    through_rounding: bool = False,
) -> Flows:
    """Every variable's flow. One that is not NONLINEAR is affine in the LINEAR draws."""
    flows: Flows = defaultdict(lambda: Flow.NONE, dict.fromkeys(program.data, Flow.DATA))
    flows[program.key] = Flow.NONLINEAR

    def of_op(op: Op) -> Flow:
        linear = linear_operands(program, op, flows, through_rounding=through_rounding)
        result = Flow.NONE
        for position, var in enumerate(op.inputs):
            flow = flows[var]
            if position not in linear and flow & Flow.RANDOM:
                flow = flow & Flow.DATA | Flow.NONLINEAR
            result |= flow
        return result

    def spread(steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                spread_through(step)
            else:
                flow = of_draw(step, flows) if isinstance(step, Draw) else of_op(step)
                for var in step.outputs:
                    flows[var] |= flow

    def spread_through(loop: Loop) -> None:
        for read in loop.reads:
            flows[read.part] |= flows[read.whole]
        for carry in loop.carries:
            flows[carry.before] |= flows[carry.initial]
        spread(loop.body)
        while any(flows[carry.after] & ~flows[carry.before] for carry in loop.carries):
            for carry in loop.carries:
                flows[carry.before] |= flows[carry.after]
            spread(loop.body)
        for carry in loop.carries:
            flows[carry.final] |= flows[carry.before]
        for write in loop.writes:
            flows[write.whole] |= flows[write.part]

    spread(program.steps)
    return flows
