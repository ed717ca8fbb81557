"""Computes posteriors of up to three numbers on grids, and checks that the grids hold them."""

import math

import numpy as np

from auditor.posterior import grids
from auditor.posterior.density import Density, Targets
from auditor.posterior.gaussians import Gaussians, far_apart
from auditor.posterior.integrator import Integrator
from auditor.posterior.nodes import UNDEFINED, Account, Nodes, nodes_at
from auditor.spec.datasets import Dataset

_STARTS, _CAREFUL_SHIFTS = 12, 16
_MOST_CAREFUL_WORK = 200_000_000
# Relative errors of a normaliser. Bounds allow for them, and they average out over datasets.
_WORTH_REFINING, _MOST_SPREAD, _MOST_BEYOND = 0.05, 0.25, 0.001


class Quadrature(Integrator):
    name = "quadrature"

    def __init__(self, density: Density) -> None:
        super().__init__(density)
        # A release that hides something is cut into cells, which takes more nodes.
        self._shifts = 2 if density.is_whole else 8 if density.dimension == 3 else 32
        size = grids.COARSE[density.dimension].per_axis ** density.dimension
        self.quick_runs, self.quick_work = self._shifts * size, (self._shifts + 2) * size
        self.least_careful_runs = _CAREFUL_SHIFTS * size
        self.batch = int(np.clip(2**17 // self.quick_runs // density.discrete.choices, 4, 512))

    def quick(
        self, stack: Dataset, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Nodes, Gaussians]:
        targets, dimension = self.density.targets(stack), self.density.dimension
        fit, tops = self._fitted(targets, rng, like)
        nodes = self._on(targets, fit, tops, grids.COARSE[dimension], self._shifts, rng)
        is_rough = _spread(nodes.log_mass, nodes.replicates).max() > _WORTH_REFINING
        if is_rough or any(account.trouble for account in nodes.accounts):
            fit, tops = self._fitted(targets, rng, None)
            nodes = self._on(targets, fit, tops, grids.MEDIUM[dimension], self._shifts, rng)
        return nodes, fit

    def careful(self, targets: Targets, rng: np.random.Generator, most_runs: float) -> Nodes:
        dimension = self.density.dimension
        most = min(most_runs, _MOST_CAREFUL_WORK / self.density.cost) / _CAREFUL_SHIFTS
        finer = (lattices[dimension] for lattices in (grids.FINE, grids.MEDIUM))
        lattice = next(
            (each for each in finer if each.per_axis**dimension <= most), grids.COARSE[dimension]
        )
        return self._on(targets, *self._fitted(targets, rng, None), lattice, _CAREFUL_SHIFTS, rng)

    def normaliser(
        self, targets: Targets, nodes: Nodes, rng: np.random.Generator
    ) -> tuple[float, float]:
        errors = _spread(nodes.log_mass, nodes.replicates) + nodes.unseen
        return float(nodes.log_normaliser[0]), float(errors[0])

    def _fitted(
        self, targets: Targets, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Gaussians, np.ndarray | None]:
        tops = None
        if like is None:
            starts = far_apart(self.density, targets, _STARTS, rng)
            start, tops = grids.peaks(self.density, targets, starts)
        else:
            start = like.take(np.zeros(len(targets.held), int))
        return grids.zoomed(self.density, targets, start), tops

    def _on(
        self,
        targets: Targets,
        fit: Gaussians,
        tops: np.ndarray | None,
        lattice: grids.Lattice,
        replicates: int,
        rng: np.random.Generator,
    ) -> Nodes:
        density, count = self.density, len(targets.held)
        shifts = rng.random((count, replicates, density.dimension))
        if replicates == 2:  # Half a step apart, so that their errors differ as much as they can.
            shifts[:, 1] = (shifts[:, 0] + 0.5) % 1
        grid = grids.laid(density, targets, fit, lattice, shifts)
        nodes = nodes_at(density, targets, *grid, rng)
        spread, is_missed = _spread(nodes.log_mass, replicates), np.zeros(count, bool)
        if tops is not None:
            is_missed = grids.misses_a_peak(
                density, targets, fit, lattice, tops, nodes.log_normaliser
            )
        beyond = grids.beyond_the_edge(grid, lattice)
        is_heavy = beyond > _MOST_BEYOND
        troubles = {
            UNDEFINED: ~np.isfinite(nodes.log_normaliser),
            "the posterior has several modes, too far apart for one grid": is_missed,
            "the posterior's tails are too heavy to integrate, or it is improper": is_heavy,
            "the posterior is too rough for quadrature": ~(spread < _MOST_SPREAD),
        }
        accounts = [
            Account(
                next((text for text, holds in troubles.items() if holds[row]), None),
                {"integrator": self.name, "normaliser_error": float(spread[row])},
            )
            for row in range(count)
        ]
        return nodes._replace(replicates=replicates, accounts=accounts, unseen=beyond)


def _spread(log_mass: np.ndarray, replicates: int) -> np.ndarray:
    """The standard error of each log normaliser."""
    totals = np.exp(log_mass).reshape(len(log_mass), replicates, -1).sum(axis=2)
    return totals.std(axis=1, ddof=1) * math.sqrt(replicates)
