"""Bounds the loss of a draw from a posterior, by how far one record can move its log density.

Guarantee: if the move lies in a range of width ε over the latents' whole support, one exact draw is
ε-DP, since the normalising constant moves within that range too.
Source: McSherry and Talwar (2007); for posteriors, Wang, Fienberg and Smola (2015).
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from auditor.core import releases
from auditor.posterior.sites import (
    Latent,
    Site,
    is_in_scan,
    latents_of,
    listed_value,
    log_terms,
    run_with,
)
from auditor.program.calling import release_of
from auditor.program.ir import Program
from auditor.program.jaxprs import read_program
from auditor.proof import boxes
from auditor.proof.boxes import INF
from auditor.proof.branching import Branching, Worst
from auditor.proof.differences import Cases
from auditor.proof.graph import FLOAT, INT, Graph
from auditor.proof.nodes import Node, NoProof
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, in_order


def latents_in(setting: Setting, example: Dataset) -> list[Latent]:
    found: list[Latent] = []

    def discover(data: Any) -> None:
        found.extend(latents_of(run_with(setting, in_order(data, example), listed_value)[1]))

    jax.eval_shape(discover, example)
    return found


def trace_density(setting: Setting, latents: Sequence[Latent], dataset: Any) -> Program:
    """Trace the release's arrays and then the log density, as functions of the free latents.

    The program's data are the latents, and then the dataset's columns.
    """
    structures = []

    def model(_: Any, free: list[jax.Array], data: Any) -> list[Any]:
        given = {latent.name: value for latent, value in zip(latents, free, strict=True)}

        volumes: list[Any] = []

        def value_of(site: Site) -> Any:
            value = given[site["name"]]
            if site["fn"].support.is_discrete:
                return value
            value, volume = _in_support(site, value)
            volumes.append(volume)
            return value

        returned, sites = run_with(setting, in_order(data, dataset), value_of)
        # NumPyro clamps a probability away from 0, and these are the true masses.
        terms = [log_terms(site, 0.0) for site in sites.values() if site["type"] == "sample"]
        drawn = {name: [site["value"]] for name, site in sites.items()}
        order = [name for name in sites if name in given]
        structure, arrays = releases.split(release_of(setting, returned, drawn, order))
        structures.append(structure)
        return [*arrays, sum(jnp.sum(term) for term in (*terms, *volumes))]

    types = [jax.ShapeDtypeStruct(*_type_of(latent)) for latent in latents]
    closed = jax.make_jaxpr(model)(0, types, dataset)
    return read_program(closed, {}, structures[-1]).pruned()


def _in_support(site: Site, free: jax.Array) -> tuple[jax.Array, Any]:
    """Map free values onto a whole support, with the part of the log Jacobian that data may move.

    NumPyro's own maps stop short of the ends, which would bound a likelihood that has no bound.
    """
    support = site["fn"].support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if is_in_scan(site):
        raise NoProof(f"no rule covers latent site {site['name']!r}, which is inside a `scan`")
    if support == constraints.real:
        return free, 0.0
    if support == constraints.simplex:
        return jax.nn.softmax(jnp.concatenate([free, jnp.zeros_like(free[..., :1])], -1)), 0.0
    if isinstance(support, constraints.interval):
        width = support.upper_bound - support.lower_bound
        return support.lower_bound + width * jax.nn.sigmoid(free), jnp.log(width) + 0 * free
    if isinstance(support, constraints.greater_than):
        return support.lower_bound + jnp.exp(free), 0.0
    if isinstance(support, constraints.less_than):
        return support.upper_bound - jnp.exp(free), 0.0
    raise NoProof(f"no rule covers the support of latent site {site['name']!r}")


def _type_of(latent: Latent) -> tuple[tuple[int, ...], Any]:
    return (latent.free_shape, FLOAT) if latent.outcomes is None else (latent.shape, INT)


def free_value(graph: Graph, latent: Latent) -> Node:
    shape, dtype = _type_of(latent)
    low, high = (latent.outcomes[0], latent.outcomes[-1]) if latent.outcomes else (-INF, INF)
    return graph.input("unknown", boxes.between(np.full((1, *shape), low), high), dtype)


def range_of_moves(branching: Branching, density: Node) -> tuple[float, Worst]:
    """Bound the width of the range in which the log density moves, over all latents."""

    def furthest(sign: int) -> Worst:
        def measure(cases: Cases) -> np.ndarray:
            box = cases.difference(density).box
            return np.where(box.nan, INF, box.high if sign > 0 else -box.low)[:, None]

        return branching.worst([density], measure, {})

    upwards = furthest(1)
    downwards = upwards if branching.neighbours.replaces else furthest(-1)
    return max(float(upwards.figures[0] + downwards.figures[0]) * (1 + 1e-12), 0.0), upwards
