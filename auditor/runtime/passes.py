"""Finds training loops, and makes one pass of such a loop a Program of its own.

In training, what a record adds depends on the weights, and so on all earlier noise. No shift that
is fixed beforehand can keep two runs together, but one that is chosen pass by pass can.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

import jax.numpy as jnp

from auditor.runtime.families import Shiftable
from auditor.runtime.flow import Flow, flows_of
from auditor.runtime.primitives import is_linear
from auditor.runtime.program import Draw, Loop, Op, Program, Step, Var, rewritten, walk


@lru_cache(maxsize=64)
def training_loops(program: Program) -> dict[int, Loop]:
    """The outermost loops that draw noise, and mix the data with noisy state other than by sums.

    They go by their place among the steps, which equal programs share.
    """
    loops = {place: step for place, step in enumerate(program.steps) if isinstance(step, Loop)}
    return {place: loop for place, loop in loops.items() if _trains(program, loop)}


def labels_in(loop: Loop) -> list[str]:
    return [step.site.label for step, _ in walk(loop.body) if isinstance(step, Draw)]


def _trains(program: Program, loop: Loop) -> bool:
    def is_float(var: Var) -> bool:
        return bool(jnp.issubdtype(program.types[var].dtype, jnp.floating))

    flows, steps = flows_of(program), [step for step, _ in walk(loop.body)]
    noise = {
        s.output for s in steps if isinstance(s, Draw) and isinstance(s.site.family, Shiftable)
    }
    noisy = _reached(loop.body, noise)
    state = {c.before for c in loop.carries if c.after in noisy and is_float(c.before)}
    outer = set(given_to(program, loop)) - {carry.before for carry in loop.carries}
    by_state = _reached(loop.body, state)
    by_data = _reached(loop.body, {var for var in outer if Flow.DATA in flows[var]})
    return any(
        isinstance(step, Op)
        and not is_linear(step.name)
        and any(is_float(var) and var in by_state and var in by_data for var in step.outputs)
        for step in steps
    )


def _reached(steps: tuple[Step, ...], sources: Collection[Var]) -> set[Var]:
    """Within one pass. An inner loop may carry anything that it reads to anything that it makes."""
    reached = set(sources)
    for step in steps:
        if isinstance(step, Loop):
            if reached.intersection([*step.inputs, *_made_by(step)]):
                reached |= _made_by(step)
        elif reached.intersection(step.inputs):
            reached.update(step.outputs)
    return reached


def _made_by(step: Step) -> set[Var]:
    if not isinstance(step, Loop):
        return set(step.outputs)
    made = {var for carry in step.carries for var in (carry.before, carry.final)}
    made |= {read.part for read in step.reads} | {write.whole for write in step.writes}
    return made.union(*map(_made_by, step.body))


def given_to(program: Program, loop: Loop) -> list[Var]:
    """The variables, constants aside, that are known when a pass starts and that it reads."""
    read = {var for step in loop.body for var in step.inputs} | set(_results(loop))
    return sorted(read.difference(program.constants, *map(_made_by, loop.body)))


def _results(loop: Loop) -> tuple[Var, ...]:
    return *(carry.after for carry in loop.carries), *(write.part for write in loop.writes)


def one_pass(program: Program, place: int) -> Program:
    """It takes what `given_to` lists as its data, and releases what the pass hands on."""

    def unstacked(step: Op | Draw) -> list[Step]:
        if isinstance(step, Draw):
            return [replace(step, site=replace(step.site, loops=step.site.loops[1:]))]
        return [step]

    loop = training_loops(program)[place]
    return replace(
        program,
        steps=rewritten(loop.body, unstacked),
        data=tuple(given_to(program, loop)),
        release=_results(loop),
        digest=f"pass {place} of {program.digest}",
    )
