"""Recognises a release that is an affine function of standard noise, and reads off its law."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.runtime.families import LocationScale
from auditor.runtime.flow import Flow, Flows, analyse
from auditor.runtime.interpreter import interpret
from auditor.runtime.program import Draw, Program, Site
from auditor.spec.datasets import Dataset, columns


class Projection(NamedTuple):
    """The release is centre + M·z. For a direction θ, θ·release is θ·centre + scale·Z."""

    centre: np.ndarray
    scale: np.ndarray
    # M·Mᵀ·θ: the covariance times θ, if z is Gaussian.
    covariance_product: np.ndarray
    is_valid: np.ndarray


@lru_cache(maxsize=64)
def standard_law(program: Program) -> str | None:
    """The law of Z, if every projection of the release is an affine function of one such Z."""
    families = [site.family for site in program.sites]
    laws = {family.law if isinstance(family, LocationScale) else None for family in families}
    if program.has_other_randomness or len(laws) != 1 or None in laws:
        return None
    is_scalar = program.form.rows == 2 and sum(site.size for site in program.sites) == 1
    if laws != {"normal"} and not is_scalar:
        return None

    def of_draw(draw: Draw, flows: Flows) -> Flow:
        location, scale = (flows[var] for var in draw.params)
        return location | Flow.LINEAR | (Flow.BENT if scale & Flow.RANDOM else Flow.NONE)

    flows = analyse(program, of_draw)
    return None if any(Flow.BENT in flows[var] for var in program.release) else laws.pop()


def project(program: Program, dataset: Dataset, direction: np.ndarray) -> Projection:
    return Projection(*jax.device_get(_projector(program)(columns(dataset), direction)))


@lru_cache(maxsize=32)
def _projector(program: Program) -> Callable[..., Any]:
    def visit(site: Site, params: list[Array], taken: Array, standard: Array) -> Any:
        assert isinstance(site.family, LocationScale)
        return site.family.affine(params, standard), site.family.is_valid(params) | ~jnp.asarray(
            taken
        )

    def projection(data: list[Array], direction: Array) -> Any:
        def release(standard: dict[str, Array]) -> Any:
            run = interpret(program, data, None, standard, visit)
            return run.release[1:], jnp.array([valid.all() for valid in run.records.values()]).all()

        zero = {site.label: jnp.zeros(site.stacked_shape) for site in program.sites}
        centre, forward, is_valid = jax.linearize(release, zero, has_aux=True)
        (pulled,) = jax.linear_transpose(forward, zero)(direction)
        slopes = jnp.concatenate([slope.ravel() for slope in pulled.values()])
        scale = (
            slopes[0] if slopes.size == 1 else jnp.linalg.norm(slopes)
        )  # One noise may be skewed.
        return centre, scale, forward(pulled), is_valid

    return jax.jit(projection)
