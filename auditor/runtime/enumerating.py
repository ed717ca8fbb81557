"""Lists every trace of a program whose sites are all finite, with its probability."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.runtime.families import Finite
from auditor.runtime.interpreter import interpret
from auditor.runtime.program import Program, Site
from auditor.runtime.survey import cost_of
from auditor.spec.datasets import Dataset, columns, length

MAX_TRACES = 2**16
_NUMBERS_IN_MEMORY = 2**22


class Traces(NamedTuple):
    """Arrays whose last two axes are the dataset and the trace."""

    releases: np.ndarray
    log_mass: np.ndarray
    # Rounded up: a probability computed as 1 - p or by softmax can be off by more than itself.
    log_mass_high: np.ndarray
    is_valid: np.ndarray


def count_traces(program: Program) -> float:
    if program.has_other_randomness or any(site.outcomes is None for site in program.sites):
        return math.inf
    bits = sum(site.size * math.log2(len(site.outcomes or [0])) for site in program.sites)
    return round(2**bits) if bits < 40 else math.inf


def list_traces(program: Program, stack: Dataset, float_spacing: float) -> Traces:
    """For each dataset along the first axis of `stack`."""
    cost, count = cost_of(program), length(stack)
    fitting = _NUMBERS_IN_MEMORY // (cost.held * int(count_traces(program)) + cost.per_dataset)
    chunk = max(1, min(count, fitting))
    parts = []
    for start in range(0, count, chunk):
        # The last chunk repeats a dataset, to keep the compiled shape.
        rows = np.minimum(np.arange(start, start + chunk), count - 1)
        parts.append(
            _lister(program)([column[rows] for column in columns(stack)], 4 * float_spacing)
        )
    return Traces(
        *(np.concatenate(part, axis=-2)[..., :count, :] for part in zip(*parts, strict=True))
    )


def outcomes_of(program: Program, number: Any) -> dict[str, Any]:
    """By site, the digits of a trace's number in mixed radix. A column gives several traces."""
    values, stride = {}, 1
    for site in program.sites:
        assert site.outcomes is not None
        base = len(site.outcomes)
        digits = number // (stride * base ** np.arange(site.size)) % base
        values[site.label] = site.outcomes.start + digits.reshape(
            digits.shape[:-1] + site.stacked_shape
        )
        stride *= base**site.size
    return values


@lru_cache(maxsize=32)
def _lister(program: Program) -> Callable[..., Any]:
    def one(number: Array, data: list[Array], rounding: Any) -> Any:
        def visit(site: Site, params: list[Array], taken: Array, value: Array) -> Any:
            assert isinstance(site.family, Finite)
            assert site.outcomes is not None
            masses = [site.family.log_mass(params, value, up).sum() for up in (0.0, rounding)]
            # A site in a branch that is not taken has no effect, so any law will do.
            uniform = -value.size * math.log(len(site.outcomes))
            is_valid = site.family.is_valid(params) | ~jnp.asarray(taken)
            return value, (*(jnp.where(taken, mass, uniform) for mass in masses), is_valid)

        run = interpret(program, data, None, outcomes_of(program, number), visit)
        mass, high = (
            sum((r[k].sum() for r in run.records.values()), jnp.zeros(())) for k in (0, 1)
        )
        release = jnp.append(program.form.code, run.entries)
        return release, mass, high, jnp.array([r[2].all() for r in run.records.values()]).all()

    def batch(stack: list[Array], rounding: Any) -> Any:
        each_trace = jax.vmap(one, (0, None, None), (1, 0, 0, 0))
        each_dataset = jax.vmap(each_trace, (None, 0, None), (1, 0, 0, 0))
        return each_dataset(jnp.arange(count_traces(program)), stack, rounding)

    return jax.jit(batch)
