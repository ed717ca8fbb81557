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

from auditor.core import releases
from auditor.posterior.sites import (
    Latent,
    Site,
    constrained,
    latents_of,
    listed_value,
    log_jacobian,
    log_terms,
    run_with,
)
from auditor.program.calling import release_of
from auditor.program.ir import Program
from auditor.program.jaxprs import read_program
from auditor.proof import boxes
from auditor.proof.boxes import INF
from auditor.proof.branching import Worst, worst_of
from auditor.proof.differences import Cases
from auditor.proof.domains import Neighbours
from auditor.proof.graph import FLOAT, INT, Graph
from auditor.proof.nodes import Node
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

        def value_of(site: Site) -> Any:
            value = given[site["name"]]
            return value if site["fn"].support.is_discrete else constrained(site, value)

        returned, sites = run_with(setting, in_order(data, dataset), value_of)
        # NumPyro clamps a probability away from 0, and these are the true masses.
        terms = [log_terms(site, 0.0) for site in sites.values() if site["type"] == "sample"]
        terms += [log_jacobian(sites[x.name], given[x.name]) for x in latents if x.outcomes is None]
        drawn = {name: [site["value"]] for name, site in sites.items()}
        order = [name for name in sites if name in given]
        structure, arrays = releases.split(release_of(setting, returned, drawn, order))
        structures.append(structure)
        return [*arrays, sum(jnp.sum(term) for term in terms)]

    types = [jax.ShapeDtypeStruct(*_type_of(latent)) for latent in latents]
    closed = jax.make_jaxpr(model)(0, types, dataset)
    return read_program(closed, {}, structures[-1]).pruned()


def _type_of(latent: Latent) -> tuple[tuple[int, ...], Any]:
    return (latent.free_shape, FLOAT) if latent.outcomes is None else (latent.shape, INT)


def free_value(graph: Graph, latent: Latent) -> Node:
    shape, dtype = _type_of(latent)
    low, high = (latent.outcomes[0], latent.outcomes[-1]) if latent.outcomes else (-INF, INF)
    return graph.input("unknown", boxes.between(np.full((1, *shape), low), high), dtype)


def range_of_moves(neighbours: Neighbours, density: Node) -> tuple[float, Worst]:
    """Bound the width of the range in which the log density moves, over all latents."""

    def furthest(sign: int) -> Worst:
        def measure(cases: Cases) -> np.ndarray:
            box = cases.difference(density).box
            return np.where(box.nan, INF, box.high if sign > 0 else -box.low)[:, None]

        return worst_of(neighbours, [density], measure, {})

    upwards = furthest(1)
    downwards = upwards if neighbours.replaces else furthest(-1)
    return max(float(upwards.figures[0] + downwards.figures[0]) * (1 + 1e-12), 0.0), upwards
