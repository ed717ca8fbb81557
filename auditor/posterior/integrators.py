"""Turns posteriors into weighted nodes, and checks that the nodes can be trusted.

Quadrature serves up to three dimensions, and `nuts` serves the rest.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from auditor.posterior import grids
from auditor.posterior.density import Density, Targets
from auditor.posterior.gaussians import Gaussians, laplace_fit, overdispersed_starts
from auditor.posterior.nodes import UNDEFINED, IntegrationReport, Nodes, effective_size, nodes_at
from auditor.spec.datasets import Dataset

_SKETCH_DRAWS = 256

_STARTS, _CAREFUL_SHIFTS = 12, 16
_MOST_CAREFUL_WORK = 200_000_000
# These are relative errors of a normaliser. Bounds allow for them, and they average out.
_WORTH_REFINING, _MOST_ERROR, _MOST_TRUNCATED = 0.05, 0.25, 0.001


class Integrator(ABC):
    """An integrator computes posteriors: quickly for many datasets, or carefully for a witness."""

    name: str
    # `quick` is best given `batch` datasets, and each takes `quick_work` density evaluations.
    batch: int
    quick_work: int
    # Each dataset gets this many nodes from `quick`, and at least this many from `careful`.
    quick_runs: int
    least_careful_runs: int

    def __init__(self, density: Density) -> None:
        self.density = density

    @abstractmethod
    def quick(self, stack: Dataset, rng: np.random.Generator, like: Any) -> tuple[Nodes, Any]:
        """Return checked nodes for each dataset of a stack, and what was learned about them.

        `like` is None, or what an earlier call learned about similar datasets.
        """

    @abstractmethod
    def careful(
        self,
        targets: Targets,
        rng: np.random.Generator,
        most_runs: float,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> Nodes:
        """Return accurate nodes: at most the larger of `most_runs` and `least_careful_runs`."""

    @abstractmethod
    def normaliser(
        self, targets: Targets, nodes: Nodes, rng: np.random.Generator
    ) -> tuple[float, float]:
        """Return the log normalising constant of one target, and its standard error."""

    def sketch(
        self, targets: Targets, rng: np.random.Generator, start: Gaussians | None = None
    ) -> tuple[Nodes, Gaussians]:
        """Return a few unchecked nodes that move smoothly with the data, and fits, for a search."""
        density, count, dimension = self.density, len(targets.held), self.density.dimension
        fit = start
        if fit is None:
            starts = overdispersed_starts(density, targets, 2, rng)
            fit = Gaussians.standard(count, dimension)._replace(centre=starts[:, 0])
        if start is None or dimension > 2:
            fit = laplace_fit(density, targets, fit, steps=4 if start else 25)
        if dimension <= 2:
            fit = grids.adapted_fit(density, targets, fit)
            standard, log_volumes = grids.COARSE[dimension].nodes(np.full(dimension, 0.5))
        else:
            half = np.random.default_rng(0).normal(size=(_SKETCH_DRAWS // 2, dimension))
            standard = np.concatenate([half, -half])
            log_volumes = (standard**2).sum(axis=1) / 2
        free = fit.placed(standard)
        log_density = density.at_free(free, targets)
        nodes = nodes_at(
            density,
            targets,
            free,
            log_density + log_volumes + fit.log_volume[:, None],
            log_density,
            rng,
        )
        if dimension > 2:  # Importance weights that a few nodes dominate are tempered.
            log_mass = nodes.log_mass
            is_degenerate = (effective_size(log_mass) < 16)[:, None] & np.isfinite(log_mass)
            nodes = nodes._replace(log_mass=np.where(is_degenerate, log_mass / 8, log_mass))
        return nodes, fit


class Quadrature(Integrator):
    """This integrates on randomly shifted lattices, each of which is one replicate."""

    name = "quadrature"

    def __init__(self, density: Density) -> None:
        super().__init__(density)
        # A release that hides something is cut into cells, which takes more nodes.
        few = density.dimension == 3 or density.model.is_indirect or density.model.effort > 1
        self._shifts = 2 if density.is_one_to_one else 8 if few else 32
        size = grids.COARSE[density.dimension].per_axis ** density.dimension
        self.quick_runs, self.quick_work = self._shifts * size, (self._shifts + 2) * size
        self.least_careful_runs = _CAREFUL_SHIFTS * size
        each = self.quick_runs * density.discrete.choices * density.model.effort**2
        self.batch = int(np.clip(2**17 // each, 4, 512))

    def quick(
        self, stack: Dataset, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Nodes, Gaussians]:
        targets, dimension = self.density.targets(stack), self.density.dimension
        fit, modes = self._fitted(targets, rng, like)
        nodes = self._on_lattice(targets, fit, modes, grids.COARSE[dimension], self._shifts, rng)
        is_rough = _normaliser_error(nodes.log_mass, nodes.replicates).max() > _WORTH_REFINING
        if is_rough or any(account.failure for account in nodes.reports):
            fit, modes = self._fitted(targets, rng, None)
            nodes = self._on_lattice(
                targets, fit, modes, grids.MEDIUM[dimension], self._shifts, rng
            )
        return nodes, fit

    def careful(
        self,
        targets: Targets,
        rng: np.random.Generator,
        most_runs: float,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> Nodes:
        dimension = self.density.dimension
        most = min(most_runs, _MOST_CAREFUL_WORK / self.density.cost) / _CAREFUL_SHIFTS
        finer = (lattices[dimension] for lattices in (grids.FINE, grids.MEDIUM))
        lattice = next(
            (each for each in finer if each.per_axis**dimension <= most), grids.COARSE[dimension]
        )
        fit, modes = self._fitted(targets, rng, None)
        return self._on_lattice(targets, fit, modes, lattice, _CAREFUL_SHIFTS, rng)

    def normaliser(
        self, targets: Targets, nodes: Nodes, rng: np.random.Generator
    ) -> tuple[float, float]:
        errors = _normaliser_error(nodes.log_mass, nodes.replicates) + nodes.unseen
        return float(nodes.log_normaliser[0]), float(errors[0])

    def _fitted(
        self, targets: Targets, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Gaussians, np.ndarray | None]:
        """Return each target's fit, and the modes found if there was no `like` to start from."""
        modes = None
        if like is None:
            starts = overdispersed_starts(self.density, targets, _STARTS, rng)
            start, modes = grids.find_modes(self.density, targets, starts)
        else:
            start = like.take(np.zeros(len(targets.held), int))
        return grids.adapted_fit(self.density, targets, start), modes

    def _on_lattice(
        self,
        targets: Targets,
        fit: Gaussians,
        modes: np.ndarray | None,
        lattice: grids.Lattice,
        replicates: int,
        rng: np.random.Generator,
    ) -> Nodes:
        density, count = self.density, len(targets.held)
        shifts = rng.random((count, replicates, density.dimension))
        if replicates == 2:  # Shifts half a step apart have errors that differ the most.
            shifts[:, 1] = (shifts[:, 0] + 0.5) % 1
        grid = grids.evaluate_grid(density, targets, fit, lattice, shifts)
        nodes = nodes_at(density, targets, *grid, rng)
        spread, is_missed = _normaliser_error(nodes.log_mass, replicates), np.zeros(count, bool)
        if modes is not None:
            is_missed = grids.misses_a_mode(
                density, targets, fit, lattice, modes, nodes.log_normaliser
            )
        beyond = grids.truncated_mass(grid, lattice)
        is_heavy = beyond > _MOST_TRUNCATED
        troubles = {
            UNDEFINED: ~np.isfinite(nodes.log_normaliser),
            "the posterior has several modes, too far apart for one grid": is_missed,
            "the posterior's tails are too heavy to integrate, or it is improper": is_heavy,
            "the posterior is too rough for quadrature": ~(spread < _MOST_ERROR),
        }
        reports = [
            IntegrationReport(
                next((text for text, holds in troubles.items() if holds[row]), None),
                {"integrator": self.name, "normaliser_error": float(spread[row])},
                has_modes=bool(is_missed[row]),
            )
            for row in range(count)
        ]
        return nodes._replace(replicates=replicates, reports=reports, unseen=beyond)


def _normaliser_error(log_mass: np.ndarray, replicates: int) -> np.ndarray:
    """Return the standard error of each log normaliser, from the spread of its replicates."""
    totals = np.exp(log_mass).reshape(len(log_mass), replicates, -1).sum(axis=2)
    return totals.std(axis=1, ddof=1) * math.sqrt(replicates)
