"""How far apart two releases lie under the same noise, and its gradient in the records."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from auditor.runtime.compiling import compiled
from auditor.runtime.interpreter import interpret
from auditor.runtime.noise import expanded, unpack
from auditor.runtime.primitives import is_linear
from auditor.runtime.program import Draw, Op, Program, Site, Step, rewritten


@lru_cache(maxsize=16)
def separator(on_a: Program, on_b: Program) -> Callable[..., Any]:
    """(a, b, noise of a, noise of b, weights) → the separation, and its gradients in a and b.

    Each entry has two weights: for the square of its mean gap, and for the variance of its gap.
    """

    def releases(program: Program, data: list[Array], noise: Array) -> Array:
        guarded = replace(program, steps=rewritten(program.steps, _guarded))

        def one(column: Array) -> Array:
            by_site, key = unpack(program, column)
            return interpret(guarded, data, key, by_site, _sample).entries

        return jax.vmap(one, 1)(expanded(program, noise))

    def separation(a: Any, b: Any, noise_a: Array, noise_b: Array, weights: Array) -> Array:
        gaps = releases(on_a, a, noise_a) - releases(on_b, b, noise_b)
        gaps = jnp.where(jnp.isfinite(gaps), gaps, 0.0)
        return gaps.mean(axis=0) ** 2 @ weights[0] + gaps.var(axis=0) @ weights[1]

    return compiled(jax.value_and_grad(separation, (0, 1), allow_int=True), in_haste=True)


def _sample(site: Site, params: list[Array], _: Array, noise: Array) -> Any:
    return site.family.sample(params, noise, site.shape), ()


@jax.custom_vjp
def _finite_backwards(value: Array) -> Array:
    return value


_finite_backwards.defvjp(
    lambda value: (value, None), lambda _, slope: (jnp.where(jnp.isfinite(slope), slope, 0),)
)


def _guarded(step: Op | Draw) -> list[Step]:
    """The norm of one record's zero gradient has no derivative, and its NaN would spread."""
    if isinstance(step, Draw) or is_linear(step.name):
        return [step]

    def apply(*values: Any) -> Any:
        return step.apply(*(_finite_backwards(x) if _is_traced_float(x) else x for x in values))

    return [replace(step, apply=apply)]


def _is_traced_float(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.floating)
