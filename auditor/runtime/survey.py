"""What a Program's text tells before it runs: its cost, and the constants worth trying."""

from typing import NamedTuple

import jax.numpy as jnp

from auditor.runtime.flow import Flow, flows_of
from auditor.runtime.noise import noise_rows
from auditor.runtime.passes import training_loops
from auditor.runtime.program import Loop, Op, Program, walk

_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "max", "min", "clamp")
_REAL_KINDS = ("integral", "real floating")
_MOST_CONSTANTS = 6
MOST_DEFAULT_RUNS = 8_000_000
_DEFAULT_WORK = 3_000_000_000
_MANY_SITES = 12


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
    edges = noise_rows(program) + program.form.rows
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
