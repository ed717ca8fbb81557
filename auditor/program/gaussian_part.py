"""The entries of a release that are exactly Gaussian on one dataset, and their law.

Finds outputs that the data switch off, and runs a model with its noise moved to reach them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse

from auditor.program.affine import Flow, analyse, flows_of
from auditor.program.coupling import coupler
from auditor.program.dependence import AFFINE, FIXED, keeps_degree, with_degrees
from auditor.program.families import Shiftable, is_gaussian
from auditor.program.interpreter import compiled, interpret
from auditor.program.ir import Draw, Op, Program, Site, Step, rewritten, walk
from auditor.program.noise import by_site, draw_noise, from_standard, gaussian_sites, rows_of
from auditor.program.survey import is_slow_to_compile
from auditor.spec.datasets import Dataset, columns

_DIRECTIONS_AT_ONCE = 16
_NEGLIGIBLE = 1e-11


@lru_cache(maxsize=64)
def may_have_gaussian_part(program: Program) -> bool:
    """A quick test: whether Gaussian noise has any linear path to the release."""

    def of_draw(draw: Draw, flows: dict[int, Flow]) -> Flow:
        return Flow.LINEAR if is_gaussian(draw.site.family) else Flow.NONLINEAR

    flows = analyse(program, of_draw)
    return any(Flow.LINEAR in flows[var] for var in program.release)


def gaussian_rows(program: Program, dataset: Dataset) -> np.ndarray:
    """The rows of the release that are centre + M·z, for the standard normals z of its sites."""
    return 1 + np.flatnonzero(degrees_of(program, dataset) == AFFINE)


def degrees_of(program: Program, dataset: Dataset) -> np.ndarray:
    return np.asarray(_degrees(program)(columns(dataset)))


def linear_law(
    program: Program, dataset: Dataset, directions: sparse.csr_array
) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """The mean and covariance of directions·release, and its slopes in z.

    Assumes: each direction, a row of weights on the release's rows, reads Gaussian rows only.
    """
    means, covariances, slopes = [], [], []
    for start in range(0, directions.shape[0], _DIRECTIONS_AT_ONCE):
        chunk = directions[start : start + _DIRECTIONS_AT_ONCE][:, 1:]
        count = chunk.shape[0]
        weights = np.pad(chunk.toarray(), ((0, _DIRECTIONS_AT_ONCE - count), (0, 0)))
        centre, pulled, pushed = map(np.asarray, _linearised(program)(columns(dataset), weights))
        means.append(chunk @ centre)
        covariances.append(directions[:, 1:] @ pushed[:count].T)
        slopes.append(thinned(pulled[:count]))
    return np.concatenate(means), np.hstack(covariances), sparse.vstack(slopes, format="csr")


def thinned(rows: np.ndarray) -> sparse.csr_array:
    """Without the weights that only rounding keeps from zero."""
    is_dust = np.abs(rows) <= _NEGLIGIBLE * np.abs(rows).max(axis=1, keepdims=True)
    return sparse.csr_array(np.where(is_dust, 0.0, rows))


def _irregular(program: Program) -> np.ndarray:
    """Standard normals to evaluate at. Zero will not do: a model may divide by their norm."""
    return np.cos(np.arange(rows_of(gaussian_sites(program))) ** 2.0)


def _at(program: Program, data: list[Array], normals: Any) -> Array:
    """With all other randomness held at some one value."""
    noise: dict[str, Any] = {s.label: s.family.median_noise(s.noise_shape) for s in program.sites}
    noise |= by_site(gaussian_sites(program), normals)
    return interpret(program, data, jax.random.key(0), noise, from_standard).entries


@lru_cache(maxsize=16)
def _degrees(program: Program) -> Callable[..., Any]:
    return compiled(
        lambda data: _at(with_degrees(program), data, _irregular(program)), in_haste=True
    )


@lru_cache(maxsize=16)
def _linearised(program: Program) -> Callable[..., Any]:
    def stopped(step: Op | Draw) -> list[Step]:
        """No Gaussian entry depends on these derivatives, but a NaN among them would spread."""
        if isinstance(step, Draw) or (keeps_degree(program, step) and step.name != "div"):
            return [step]
        free = int(keeps_degree(program, step))

        def apply(*values: Any) -> Any:
            return step.apply(*values[:free], *map(jax.lax.stop_gradient, values[free:]))

        return [replace(step, apply=apply)]

    linear = replace(program, steps=rewritten(program.steps, stopped))

    def law(data: list[Array], directions: Array) -> Any:
        start = jnp.asarray(_irregular(program))
        entries, forward = jax.linearize(lambda z: _at(linear, data, z), start)
        (pulled,) = jax.vmap(jax.linear_transpose(forward, start))(directions)
        return entries - forward(start), pulled, jax.vmap(forward)(pulled)

    return compiled(law, in_haste=True)


Shift = dict[str, np.ndarray]


def movable_sites(program: Program) -> list[Site]:
    return [site for site in program.sites if isinstance(site.family, Shiftable) and site.size]


@lru_cache(maxsize=64)
def has_gate(program: Program) -> bool:
    """A quick test: whether a condition on the data alone decides if some noise shows."""
    flows, conditions = flows_of(program), set[int]()
    is_gated = False
    for op in (step for step, _ in walk(program.steps) if isinstance(step, Op)):
        given = [var for var in op.inputs if var in conditions]
        if op.name in ("and", "or", "select_n", "mul") and given:
            is_gated |= any(flows[var] & Flow.RANDOM for var in op.inputs)
        for var in op.outputs:
            is_condition = program.types[var].dtype == bool or len(given) == len(op.inputs)
            if is_condition and flows[var] == Flow.DATA:
                conditions.add(var)
    return is_gated and bool(movable_sites(program)) and not is_slow_to_compile(program)


def fixed_entries(program: Program, dataset: Dataset) -> np.ndarray:
    """By entry of the release, whether it provably has one value in every run on this dataset."""
    return degrees_of(program, dataset) == FIXED


def mover(program: Program, dataset: Dataset, runs: int) -> Callable[[Shift, int], Any]:
    """(shift, seed) → entries by run, and weights that give each event at most its chance."""
    data, coupled = columns(dataset), coupler(program, program, False)
    still = {site.label: np.zeros(site.stacked_shape) for site in movable_sites(program)}

    def moved(shift: Shift, seed: int) -> tuple[np.ndarray, np.ndarray]:
        noise = draw_noise(program, seed, 0, runs)
        _, leaves, weights, _ = coupled(noise, noise, data, data, still | shift)
        return np.concatenate([np.asarray(leaf, float) for leaf in leaves]), np.asarray(weights)

    return moved
