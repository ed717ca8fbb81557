"""Reads a program's cost, constants and training loops from its steps, without running it.

No guarantee rests on these readings: a fault in them only loosens a bound.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp

from auditor.program.families import Shiftable
from auditor.program.flow import Flow, flows_of
from auditor.program.ir import Draw, Loop, Op, Program, Step, Var, all_steps, rewritten
from auditor.program.noise import noise_rows
from auditor.program.primitives import is_linear
from auditor.program.walk import Analysis

_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "max", "min", "clamp")
_REAL_KINDS = ("integral", "real floating")
_MOST_CONSTANTS = 6
MOST_DEFAULT_RUNS = 8_000_000
_DEFAULT_WORK = 3_000_000_000
_MANY_SITES = 12


class Cost(NamedTuple):
    """A cost counts numbers, so that batches and budgets do not depend on the machine."""

    # These are computed once for a whole batch.
    per_dataset: int
    per_run: int
    # Each run holds so many in memory at once.
    held: int


@lru_cache(maxsize=64)
def training_loops(program: Program) -> dict[int, Loop]:
    """Find the outermost loops that draw noise, and mix the data non-linearly with noisy state.

    In training, what a record adds depends on the weights, and so on all earlier noise. No shift
    that is fixed beforehand can keep two runs together, but one that is chosen pass by pass can.
    Each loop is given by its index among the steps, which equal programs share.
    """
    loops = {place: step for place, step in enumerate(program.steps) if isinstance(step, Loop)}
    return {place: loop for place, loop in loops.items() if _trains(program, loop)}


def given_to(program: Program, loop: Loop) -> list[Var]:
    """List the variables, constants aside, that are known when a pass starts and that it reads."""
    read = {var for step in loop.body for var in step.inputs} | set(loop.results)
    return sorted(read.difference(program.constants, *(step.outputs for step in loop.body)))


def one_pass(program: Program, place: int) -> Program:
    """Make a program of one pass of a training loop, whose data are what `given_to` lists."""

    def unstacked(step: Op | Draw) -> list[Step]:
        if isinstance(step, Draw):
            return [replace(step, site=replace(step.site, loops=step.site.loops[1:]))]
        return [step]

    loop = training_loops(program)[place]
    return replace(
        program,
        steps=rewritten(loop.body, unstacked),
        data=tuple(given_to(program, loop)),
        release=loop.results,
        digest=f"pass {place} of {program.digest}",
    )


def cost_of(program: Program) -> Cost:
    flows = flows_of(program)
    per_dataset, per_run, largest = sum(map(program.size_of, program.data)), 0, 0
    for step, passes in all_steps(program.steps):
        random = [var for var in (*step.inputs, *step.outputs) if flows[var] & Flow.RANDOM]
        size = max(map(program.size_of, random or (*step.inputs, *step.outputs)))
        if random:
            reads_all = isinstance(step, Op) and step.name == "dot_general"
            per_run += passes * (max(map(program.size_of, step.inputs)) if reads_all else size)
            largest = max(largest, size)
        else:
            per_dataset += passes * size
    edges = noise_rows(program) + program.structure.rows
    return Cost(per_dataset, per_run + edges, 2 * largest + edges)


def is_slow_to_compile(program: Program) -> bool:
    """Tell whether the program is a training run, in a scan or unrolled into many sites."""
    return bool(training_loops(program)) or len(program.sites) > _MANY_SITES


def worthwhile_runs(program: Program) -> int:
    """Choose a default number of runs from the cost of one."""
    # A learner's loop makes each run costly but its events no commoner, so it gets more work.
    has_loop = any(isinstance(step, Loop) for step in program.steps)
    work = _DEFAULT_WORK * (3 if has_loop or is_slow_to_compile(program) else 1)
    return min(max(work // cost_of(program).per_run, 4000), MOST_DEFAULT_RUNS)


def constants_of(program: Program) -> list[float]:
    """List scalars that meet the data or the noise, first in comparisons and then as offsets."""
    flows = flows_of(program)
    sources = _Constants({var: var for var in program.constants}, None).walk(program.steps)
    tested: list[float] = []
    offsets: list[float] = []
    for op in (step for step, _ in all_steps(program.steps) if isinstance(step, Op)):
        if op.name in (*_TESTS, "add", "sub") and any(flows[var] for var in op.inputs):
            known = [program.constants[c] for var in op.inputs if (c := sources[var]) is not None]
            scalars = [x for x in known if x.size == 1 and jnp.isdtype(x.dtype, _REAL_KINDS)]
            (tested if op.name in _TESTS else offsets).extend(float(x.item()) for x in scalars)
    # Larger ones stand for infinity, as in a mask.
    usable = [x for x in tested if 0 < abs(x) < 1e15] + [x for x in offsets if 0 < abs(x) < 1e9]
    return list(dict.fromkeys(usable))[:_MOST_CONSTANTS]


def _trains(program: Program, loop: Loop) -> bool:
    def reached(sources: Iterable[Var]) -> dict[Var, bool]:
        return _Reached(dict.fromkeys(sources, True), False).walk(loop.body)

    flows, steps = flows_of(program), [step for step, _ in all_steps(loop.body)]
    noisy = reached(
        s.output for s in steps if isinstance(s, Draw) and isinstance(s.site.family, Shiftable)
    )
    outer = set(given_to(program, loop)) - {carry.before for carry in loop.carries}
    by_state = reached(
        c.before for c in loop.carries if noisy[c.after] and program.is_float(c.before)
    )
    by_data = reached(var for var in outer if Flow.DATA in flows[var])
    return any(
        isinstance(step, Op)
        and not is_linear(step.name)
        and any(by_state[var] and by_data[var] and program.is_float(var) for var in step.outputs)
        for step in steps
    )


class _Reached(Analysis[bool]):
    """A variable's value is true if a source may reach it. An inner loop mixes all that it has."""

    unknown, enters_loops = True, False

    def of_step(self, step: Step) -> bool:
        return any(self.values[var] for var in (*step.inputs, *step.outputs))


class _Constants(Analysis[Var | None]):
    """A variable's value is the constant that it converts or broadcasts, if there is one."""

    unknown = None

    def of_op(self, op: Op) -> list[Var | None]:
        if op.name in ("convert_element_type", "broadcast_in_dim"):
            return [self.values[op.inputs[0]]]
        return [None] * len(op.outputs)
