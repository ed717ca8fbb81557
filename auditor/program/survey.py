"""What the text of a Program tells before it runs: its cost, its constants and its training loops.

In training, what a record adds depends on the weights, and so on all earlier noise. No shift that
is fixed beforehand can keep two runs together, but one that is chosen pass by pass can.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp

from auditor.program.affine import Flow, flows_of
from auditor.program.families import Shiftable
from auditor.program.ir import Draw, Loop, Op, Program, Step, Var, rewritten, walk
from auditor.program.noise import noise_rows
from auditor.program.primitives import is_linear

_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "max", "min", "clamp")
_REAL_KINDS = ("integral", "real floating")
_MOST_CONSTANTS = 6
MOST_DEFAULT_RUNS = 8_000_000
_DEFAULT_WORK = 3_000_000_000
_MANY_SITES = 12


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


class Cost(NamedTuple):
    """Counts of numbers. They size batches and budgets, and do not depend on the machine."""

    # Computed once for a whole batch.
    per_dataset: int
    per_run: int
    # In memory at once, for each run.
    held: int


def cost_of(program: Program) -> Cost:
    flows = flows_of(program)
    per_dataset, per_run, largest = sum(map(program.size_of, program.data)), 0, 0
    for step, passes in walk(program.steps):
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
    """As is a training run, in a scan or written out by a Python loop."""
    return bool(training_loops(program)) or len(program.sites) > _MANY_SITES


def worthwhile_runs(program: Program) -> int:
    """A learner's loop makes each run costly, but its events are no commoner for that."""
    has_loop = any(isinstance(step, Loop) for step in program.steps)
    work = _DEFAULT_WORK * (3 if has_loop or is_slow_to_compile(program) else 1)
    return min(max(work // cost_of(program).per_run, 4000), MOST_DEFAULT_RUNS)


def constants_of(program: Program) -> list[float]:
    """Scalars that meet the data or the noise: first in tests, then as offsets."""
    flows, values = flows_of(program), dict(program.constants)
    tested: list[float] = []
    offsets: list[float] = []
    for op, _ in walk(program.steps):
        if not isinstance(op, Op):
            continue
        if op.name in ("convert_element_type", "broadcast_in_dim") and op.inputs[0] in values:
            values[op.outputs[0]] = values[op.inputs[0]]
        elif op.name in (*_TESTS, "add", "sub") and any(flows[var] for var in op.inputs):
            known = [values[var] for var in op.inputs if var in values]
            scalars = [x for x in known if x.size == 1 and jnp.isdtype(x.dtype, _REAL_KINDS)]
            (tested if op.name in _TESTS else offsets).extend(float(x.item()) for x in scalars)
    # Larger ones stand for infinity, as in a mask.
    usable = [x for x in tested if 0 < abs(x) < 1e15] + [x for x in offsets if 0 < abs(x) < 1e9]
    return list(dict.fromkeys(usable))[:_MOST_CONSTANTS]
