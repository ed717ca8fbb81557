"""Follows NumPyro's checks on a distribution's parameters, which compiled code skips.

In a plain call, invalid parameters raise a ValueError, and whether that happens can depend on the
data. Under `jit` the same model draws without complaint.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from numpyro.distributions import Distribution, constraints

from auditor.runtime.compiling import compiled
from auditor.runtime.flow import Flow, flows_of
from auditor.runtime.interpreter import results_of
from auditor.runtime.program import Program
from auditor.spec.datasets import Dataset, columns


@contextmanager
def recording_validation() -> Iterator[list[Array]]:
    """While a model is traced, this collects the checks that a plain call would make.

    Those inside a loop or a jitted helper are left out, since a plain call skips them too.
    """
    accepted: list[Array] = []
    validate, outermost = Distribution.validate_args, get_opaque_trace_state()

    def recording(law: Distribution, strict: bool = True) -> None:
        validate(law, strict)
        if get_opaque_trace_state() == outermost:
            for name, value in law.get_args().items():
                constraint = law.arg_constraints[name]
                if isinstance(value, jax.core.Tracer) and not constraints.is_dependent(constraint):
                    accepted.append(jnp.all(constraint(value)))

    with mock.patch.object(Distribution, "validate_args", recording):
        yield accepted


def with_validation(traced: Program) -> Program:
    """The model's own program, from one that releases the recorded checks after its arrays."""
    count, flows = len(traced.form.leaves), flows_of(traced)
    program, checks = traced.releasing(traced.release[:count]), traced.release[count:]
    of_data = [var for var in checks if not flows[var] & Flow.RANDOM]

    def needs_no_other_draw(var: int) -> bool:
        check = traced.releasing([var])
        return not check.has_other_randomness and set(check.sites) <= set(program.sites)

    # Only a listing of every trace reads these, and it needs finite draws.
    is_finite = all(site.outcomes for site in program.sites)
    of_draws = [var for var in checks if is_finite and var not in of_data]
    of_draws = list(filter(needs_no_other_draw, of_draws))
    return replace(
        program,
        validation_of_data=traced.releasing(of_data) if of_data else None,
        validation_of_draws=traced.releasing(of_draws) if of_draws else None,
    )


def is_accepted(program: Program, dataset: Dataset) -> bool:
    """Whether the parameters that the data alone decide pass NumPyro's checks."""
    checks = program.validation_of_data
    return checks is None or bool(_checker(checks)(columns(dataset)))


def are_accepted(program: Program, stack: Dataset) -> np.ndarray:
    """As `is_accepted`, for each dataset along the first axis."""
    checks, data = program.validation_of_data, columns(stack)
    if checks is None:
        return np.ones(len(data[0]), bool)
    return np.asarray(_checker_of_each(checks)(data))


def _passes(checks: Program, data: Sequence[Array]) -> Array:
    return jnp.concatenate(results_of(checks, data)).all()


@lru_cache(maxsize=64)
def _checker(checks: Program) -> Callable[..., Any]:
    return compiled(lambda data: _passes(checks, data), in_haste=True)


@lru_cache(maxsize=64)
def _checker_of_each(checks: Program) -> Callable[..., Any]:
    return compiled(jax.vmap(lambda data: _passes(checks, data)), in_haste=True)
