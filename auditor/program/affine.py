"""Recognises a release that is an affine function of standard noise, and reads off its law."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.program.families import LocationScale
from auditor.program.flow import Flow, Flows, analyse
from auditor.program.interpreter import interpret
from auditor.program.ir import Draw, Program, Site
from auditor.spec.datasets import Dataset, columns

_MOST_DRAWS = 2**21


class Projection(NamedTuple):
    """The release is centre + M·z. For a direction θ, θ·release is θ·centre + slopes·z."""

    centre: np.ndarray
    slopes: np.ndarray
    # This is M·Mᵀ·θ, which is the covariance times θ if z is Gaussian.
    covariance_product: np.ndarray
    is_valid: np.ndarray


@lru_cache(maxsize=64)
def is_affine(program: Program) -> bool:
    """Tell whether all randomness is independent standard noise z, and the release affine in it.

    Guarantee: if so, the release is centre + M·z on every dataset, up to rounding.
    Assumes: the table of primitives is right.
    """
    if program.has_other_randomness or not sum(site.size for site in program.sites):
        return False
    if not all(isinstance(site.family, LocationScale) for site in program.sites):
        return False
    flows = affine_flows(program)
    return not any(Flow.NONLINEAR in flows[var] for var in program.release)


def affine_flows(program: Program) -> Flows:
    """Find the flows of a program whose sites all have a location and a scale."""

    def of_draw(draw: Draw, flows: Flows) -> Flow:
        location, scale = (flows[var] for var in draw.params)
        return location | Flow.LINEAR | (Flow.NONLINEAR if scale & Flow.RANDOM else Flow.NONE)

    return analyse(program, of_draw)


def laws_by_draw(program: Program) -> np.ndarray:
    """Name the law of each entry of z, for an affine program."""
    if _is_pooled(program):
        return np.array(["normal"])
    return np.repeat(_laws(program), [site.size for site in program.sites])


def standard_law(program: Program) -> str | None:
    """Name the law of Z, if every projection of the release is an affine function of one such Z."""
    is_scalar = program.structure.rows == 2 and [site.size for site in program.sites] == [1]
    is_known = is_affine(program) and (is_scalar or set(_laws(program)) == {"normal"})
    return _laws(program)[0] if is_known else None


def project(program: Program, dataset: Dataset, direction: np.ndarray) -> Projection:
    return Projection(*jax.device_get(_projector(program)(columns(dataset), direction)))


def centres_and_slopes(
    program: Program, stack: Dataset
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute, for each dataset, the centre, all of M, and whether the parameters are valid."""
    centres, rows, _, is_valid = jax.device_get(_projector_of_each(program)(columns(stack)))
    return centres[:, 0], rows, is_valid[:, 0]


def _laws(program: Program) -> list[str]:
    return [site.family.law for site in program.sites if isinstance(site.family, LocationScale)]


def _is_pooled(program: Program) -> bool:
    """Tell whether a projection replaces its many Gaussian draws by the one that they add up to."""
    return set(_laws(program)) == {"normal"} and sum(s.size for s in program.sites) > _MOST_DRAWS


@lru_cache(maxsize=32)
def _projector_of_each(program: Program) -> Callable[..., Any]:
    rows = jax.vmap(_projector(program), (None, 0))
    return jax.jit(jax.vmap(lambda data: rows(data, jnp.eye(program.structure.rows - 1))))


@lru_cache(maxsize=32)
def _projector(program: Program) -> Callable[..., Any]:
    def visit(site: Site, params: list[Array], taken: Array, standard: Array) -> Any:
        assert isinstance(site.family, LocationScale)
        is_valid = site.family.is_valid(params) | ~jnp.asarray(taken)
        return site.family.affine(params, standard), is_valid

    def projection(data: list[Array], direction: Array) -> Any:
        def release(standard: dict[str, Array]) -> Any:
            run = interpret(program, data, None, standard, visit)
            return run.entries, jnp.array([valid.all() for valid in run.records.values()]).all()

        zero = {site.label: jnp.zeros(site.stacked_shape) for site in program.sites}
        centre, forward, is_valid = jax.linearize(release, zero, has_aux=True)
        (pulled,) = jax.linear_transpose(forward, zero)(direction)
        slopes = jnp.concatenate([pulled[site.label].ravel() for site in program.sites])
        if _is_pooled(program):
            slopes = jnp.linalg.norm(slopes, keepdims=True)
        return centre, slopes, forward(pulled), is_valid

    return jax.jit(projection)
