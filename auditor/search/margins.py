"""Measures how near a dataset comes to turning each of a program's tests of the data.

A test is a truth value that reads the data and no noise. Its margin is positive where it is true,
negative where it is false, and continuous between, as in the robustness of Fainekos and Pappas
(2009). A conjunction has the least margin of its parts, so a slope leads towards it too.
"""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from auditor.program.flow import Flow, flows_of
from auditor.program.interpreter import compiled, run_without_draws
from auditor.program.ir import Op, Program, Var
from auditor.program.primitives import Trait, has, linear_positions

_MOST_TESTS, _MOST_ENTRIES = 200, 4
_RULES: dict[str, Callable[..., Array]] = {
    "lt": lambda x, y: y - x,
    "le": lambda x, y: y - x,
    "gt": jnp.subtract,
    "ge": jnp.subtract,
    "eq": lambda x, y: -jnp.abs(x - y),
    "ne": lambda x, y: jnp.abs(x - y),
    "and": jnp.minimum,
    "or": jnp.maximum,
    "not": jnp.negative,
    "reduce_and": jnp.min,
    "reduce_or": jnp.max,
}


class Probe(NamedTuple):
    """A probe runs a program's tests on a dataset's columns."""

    # This gives each test's outcome and margin.
    run: Callable[[list[Any]], tuple[Array, Array]]
    # This gives the gradient in each column of the margin of the test with some number.
    slopes: Callable[[list[Any], int], list[Array]]


@lru_cache(maxsize=16)
def probe_of(program: Program) -> Probe | None:
    """Compile a probe of the tests outside the program's loops, or return None if it has none.

    A long array of tests counts as two: whether any is true, and whether all are.
    """
    flows = flows_of(program)
    tested = [
        var
        for step in program.pruned().steps
        if isinstance(step, Op)
        for var in step.outputs
        if flows[var] == Flow.DATA and program.types[var].dtype == bool and program.size_of(var)
    ][-_MOST_TESTS:]
    if not tested:
        return None
    tests = program.releasing(tested)

    def brief(values: Array) -> Array:
        is_short = values.size <= _MOST_ENTRIES
        return jnp.ravel(values) if is_short else jnp.stack([values.max(), values.min()])

    def joined(values: Mapping[Var, Array]) -> Array:
        return jnp.concatenate([brief(values[var]) for var in tested])

    def run(data: list[Array]) -> tuple[Array, Array]:
        known = run_without_draws(tests, data).known
        return joined(known), joined(_margins(tests, known))

    def slopes(data: list[Array], number: int) -> list[Array]:
        def margin(reals: list[Array]) -> Array:
            given = [x if x.dtype == y.dtype else y for x, y in zip(reals, data, strict=True)]
            return run(given)[1][number]

        reals = [x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float) for x in data]
        return jax.grad(margin)(reals)

    return Probe(*(compiled(each, quick_compile=True) for each in (run, slopes)))


def _margins(program: Program, known: Mapping[Var, Any]) -> dict[Var, Array]:
    """Give a margin to each truth value. One that has no rule gets 1 or −1."""
    margins: dict[Var, Array] = {}

    def of(var: Var) -> Array:
        value = jnp.asarray(known[var])
        if value.dtype != bool:
            return value.astype(float)
        # A truth value that reads no data must never seem to be the nearest to turning.
        size = 1.0 if Flow.DATA in flows_of(program)[var] else 1e100
        return margins[var] if var in margins else jnp.where(value, size, -size)

    for op in (step for step in program.steps if isinstance(step, Op)):
        var = op.outputs[0]
        if program.types[var].dtype == bool and op.name in _RULES:
            axes = [op.params["axes"]] if op.name.startswith("reduce_") else []
            margins[var] = _RULES[op.name](*map(of, op.inputs), *axes)
        elif program.types[var].dtype == bool and has(op.name, Trait.COPIES):
            moved = linear_positions(op.name, len(op.inputs))
            inputs = (of(x) if at in moved else known[x] for at, x in enumerate(op.inputs))
            margins.update(zip(op.outputs, op.apply(*inputs), strict=True))
    return {var: of(var) for var in program.release}
