"""Finds the entries of a release that are constant or Gaussian on one dataset, and their law.

An entry may be constant only because a condition on the data, a gate, switches its noise off. Runs
with shifted noise can then reach its other values on a neighbouring dataset.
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

from auditor.program.coupling import coupler
from auditor.program.dependence import AFFINE, FIXED, preserves_affine, with_dependence
from auditor.program.families import Shiftable, is_gaussian
from auditor.program.flow import Flow, Flows, analyse, flows_of
from auditor.program.interpreter import compiled, interpret
from auditor.program.ir import Draw, Op, Program, Site, Step, all_steps, rewritten
from auditor.program.noise import by_site, draw_noise, from_standard, gaussian_sites, rows_of
from auditor.program.survey import is_slow_to_compile
from auditor.program.walk import Analysis
from auditor.spec.datasets import Dataset, columns

_DIRECTIONS_AT_ONCE = 16
_NEGLIGIBLE = 1e-11

Shift = dict[str, np.ndarray]


@lru_cache(maxsize=64)
def may_have_gaussian_part(program: Program) -> bool:
    """Tell, without a run, whether Gaussian noise has a linear path to the release."""

    def of_draw(draw: Draw, flows: Flows) -> Flow:
        return Flow.LINEAR if is_gaussian(draw.site.family) else Flow.NONLINEAR

    flows = analyse(program, of_draw)
    return any(Flow.LINEAR in flows[var] for var in program.release)


def fixed_entries(program: Program, dataset: Dataset) -> np.ndarray:
    """Tell which entries of the release provably have one value in every run on this dataset."""
    return _dependence_of(program, dataset) == FIXED


def gaussian_rows(program: Program, dataset: Dataset) -> np.ndarray:
    """Find the release's rows that are centre + M·z, for the standard normals z of its sites."""
    return 1 + np.flatnonzero(_dependence_of(program, dataset) == AFFINE)


def linear_law(
    program: Program, dataset: Dataset, directions: sparse.csr_array
) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """Compute the mean and covariance of directions·release, and its slopes in z.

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
        slopes.append(sparsified(pulled[:count]))
    return np.concatenate(means), np.hstack(covariances), sparse.vstack(slopes, format="csr")


def sparsified(rows: np.ndarray) -> sparse.csr_array:
    """Make a sparse matrix, without the weights that only rounding keeps from zero."""
    is_negligible = np.abs(rows) <= _NEGLIGIBLE * np.abs(rows).max(axis=1, keepdims=True)
    return sparse.csr_array(np.where(is_negligible, 0.0, rows))


def movable_sites(program: Program) -> list[Site]:
    return [site for site in program.sites if isinstance(site.family, Shiftable) and site.size]


@lru_cache(maxsize=64)
def has_gate(program: Program) -> bool:
    """Tell, without a run, whether a condition on the data alone may switch some noise off."""
    flows, conditions = flows_of(program), _Conditions(program).walk(program.steps)
    is_gated = any(
        isinstance(step, Op)
        and step.name in ("and", "or", "select_n", "mul")
        and any(conditions[var] for var in step.inputs)
        and any(flows[var] & Flow.RANDOM for var in step.inputs)
        for step, _ in all_steps(program.steps)
    )
    return is_gated and bool(movable_sites(program)) and not is_slow_to_compile(program)


def shifted_sampler(program: Program, dataset: Dataset, runs: int) -> Callable[[Shift, int], Any]:
    """Make a function of (shift, seed) that gives shifted runs' entries and importance weights.

    Guarantee: an event's weighted frequency is, in expectation, at most its probability.
    """
    data, coupled = columns(dataset), coupler(program, program, False)
    still = {site.label: np.zeros(site.stacked_shape) for site in movable_sites(program)}

    def moved(shift: Shift, seed: int) -> tuple[np.ndarray, np.ndarray]:
        noise = draw_noise(program, seed, 0, runs)
        _, leaves, weights, _ = coupled(noise, noise, data, data, still | shift)
        return np.concatenate([np.asarray(leaf, float) for leaf in leaves]), np.asarray(weights)

    return moved


class _Conditions(Analysis[bool]):
    """A variable's value is true if it is a test of the data alone, or computed from such tests."""

    unknown = False

    def __init__(self, program: Program) -> None:
        super().__init__({}, False)
        self._types, self._flows = program.types, flows_of(program)

    def of_op(self, op: Op) -> list[bool]:
        is_derived = all(self.values[var] for var in op.inputs)
        return [
            self._flows[var] == Flow.DATA and (is_derived or self._types[var].dtype == bool)
            for var in op.outputs
        ]


def _dependence_of(program: Program, dataset: Dataset) -> np.ndarray:
    return np.asarray(_classifier(program)(columns(dataset)))


@lru_cache(maxsize=16)
def _classifier(program: Program) -> Callable[..., Any]:
    return compiled(
        lambda data: _entries_at(with_dependence(program), data, _generic_normals(program)),
        quick_compile=True,
    )


def _generic_normals(program: Program) -> np.ndarray:
    """Give values of z to evaluate at. Zero will not do, as a model may divide by their norm."""
    return np.cos(np.arange(rows_of(gaussian_sites(program))) ** 2.0)


def _entries_at(program: Program, data: list[Array], normals: Any) -> Array:
    """Compute the release at these normals, with all other randomness held at one value."""
    noise: dict[str, Any] = {s.label: s.family.median_noise(s.noise_shape) for s in program.sites}
    noise |= by_site(gaussian_sites(program), normals)
    return interpret(program, data, jax.random.key(0), noise, from_standard).entries


@lru_cache(maxsize=16)
def _linearised(program: Program) -> Callable[..., Any]:
    def stopped(step: Op | Draw) -> list[Step]:
        """Stop the derivatives that no Gaussian entry needs, as a NaN among them would spread."""
        if isinstance(step, Draw) or (preserves_affine(program, step) and step.name != "div"):
            return [step]
        free = 1 if preserves_affine(program, step) else 0  # A dividend keeps its derivative.

        def apply(*values: Any) -> Any:
            return step.apply(*values[:free], *map(jax.lax.stop_gradient, values[free:]))

        return [replace(step, apply=apply)]

    linear = replace(program, steps=rewritten(program.steps, stopped))

    def law(data: list[Array], directions: Array) -> Any:
        start = jnp.asarray(_generic_normals(program))
        entries, forward = jax.linearize(lambda z: _entries_at(linear, data, z), start)
        (pulled,) = jax.vmap(jax.linear_transpose(forward, start))(directions)
        return entries - forward(start), pulled, jax.vmap(forward)(pulled)

    return compiled(law, quick_compile=True)
