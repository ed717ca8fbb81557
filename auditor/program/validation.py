"""Follows NumPyro's checks on a distribution's parameters, which compiled code skips.

In a plain call, invalid parameters raise a ValueError, and whether that happens can depend on the
data. Under `jit` the same model draws without complaint.

Infinite logits are refused too, but they have a meaning: a mask rules outcomes out with them. So
they are audited as under `jit`, and only noted.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from numpyro.distributions import Distribution, constraints

from auditor.program.flow import Flow, flows_of
from auditor.program.interpreter import compiled, results_of
from auditor.program.ir import Checks, Program, Var
from auditor.spec.datasets import Dataset, columns


class Recorded(NamedTuple):
    """These are the results of the checks that NumPyro makes while a model is traced."""

    # Infinite logits count as valid here.
    are_valid: list[Array]
    logits_are_finite: list[Array]


def _finite_logits(law: Distribution) -> Distribution:
    """Copy a distribution with large logits in place of infinite ones."""
    if "logits" not in law.get_args():
        return law
    finite = copy.copy(law)
    finite.logits = jnp.nan_to_num(law.logits, nan=jnp.nan)
    return finite


def allowing_infinite_logits() -> AbstractContextManager[Any]:
    """Make plain calls accept infinite logits within this context, as compiled code does."""
    validate = Distribution.validate_args
    return mock.patch.object(
        Distribution,
        "validate_args",
        lambda law, strict=True: validate(_finite_logits(law), strict),
    )


@contextmanager
def recording_validation() -> Iterator[Recorded]:
    """Collect, while a model is traced, the checks that a plain call would make.

    Those inside a loop or a jitted helper are left out, since a plain call skips them too.
    """
    recorded = Recorded([], [])
    validate, outermost = Distribution.validate_args, get_opaque_trace_state()

    def recording(law: Distribution, strict: bool = True) -> None:
        validate(law, strict)
        if get_opaque_trace_state() != outermost:
            return
        for name, value in law.get_args().items():
            constraint = law.arg_constraints[name]
            if not isinstance(value, jax.core.Tracer) or constraints.is_dependent(constraint):
                continue
            if name == "logits":
                recorded.logits_are_finite.append(~jnp.isinf(value).any())
                value = jnp.where(jnp.isinf(value), 0, value)
            recorded.are_valid.append(jnp.all(constraint(value)))

    with mock.patch.object(Distribution, "validate_args", recording):
        yield recorded


def with_validation(traced: Program, logit_checks: int) -> Program:
    """Separate the model's program from the recorded checks, which follow its release.

    The last `logit_checks` of them test that logits are finite.
    """
    count, flows = len(traced.structure.leaves), flows_of(traced)
    program, end = traced.releasing(traced.release[:count]), len(traced.release) - logit_checks
    # Only enumeration reads the checks on draws, and it needs finite sites.
    is_finite = all(site.outcomes for site in program.sites)

    def is_enumerable(var: Var) -> bool:
        check = traced.releasing([var])
        return not check.has_other_randomness and set(check.sites) <= set(program.sites)

    def grouped(checks: Sequence[Var]) -> Checks:
        of_data = [var for var in checks if not flows[var] & Flow.RANDOM]
        of_draws = [
            var for var in checks if is_finite and var not in of_data and is_enumerable(var)
        ]
        return Checks(*(traced.releasing(each) if each else None for each in (of_data, of_draws)))

    return replace(
        program,
        validity=grouped(traced.release[count:end]),
        finite_logits=grouped(traced.release[end:]),
    )


def is_accepted(checks: Checks, dataset: Dataset) -> bool:
    """Tell whether the parameters that the data alone decide pass these checks."""
    return checks.of_data is None or bool(_checker(checks.of_data)(columns(dataset)))


def are_accepted(checks: Checks, stack: Dataset) -> np.ndarray:
    """Apply `is_accepted` to each dataset along the first axis."""
    data = columns(stack)
    if checks.of_data is None:
        return np.ones(len(data[0]), bool)
    return np.asarray(_checker_of_each(checks.of_data)(data))


def _passes(checks: Program, data: Sequence[Array]) -> Array:
    return jnp.concatenate(results_of(checks, data)).all()


@lru_cache(maxsize=64)
def _checker(checks: Program) -> Callable[..., Any]:
    return compiled(lambda data: _passes(checks, data), quick_compile=True)


@lru_cache(maxsize=64)
def _checker_of_each(checks: Program) -> Callable[..., Any]:
    return compiled(jax.vmap(lambda data: _passes(checks, data)), quick_compile=True)
