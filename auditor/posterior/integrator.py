"""What the methods ask of anything that computes posteriors."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from auditor.posterior import grids
from auditor.posterior.density import Density, Targets
from auditor.posterior.gaussians import Gaussians, climbed, far_apart
from auditor.posterior.nodes import Nodes, effective_size, nodes_at
from auditor.spec.datasets import Dataset

_SKETCH_DRAWS = 256


class Integrator(ABC):
    """`quick` serves the many datasets of an average, and `careful` a witness."""

    name: str
    # How many datasets `quick` does best to take at once, and the work of each, in evaluations.
    batch: int
    quick_work: int
    # Nodes for each dataset.
    quick_runs: int
    least_careful_runs: int

    def __init__(self, density: Density) -> None:
        self.density = density

    @abstractmethod
    def quick(
        self, stack: Dataset, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Nodes, Gaussians]:
        """`like` is a fit from an earlier call on similar datasets, which looked for more modes."""

    @abstractmethod
    def careful(
        self,
        targets: Targets,
        rng: np.random.Generator,
        most_runs: float,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> Nodes:
        """With at most this many nodes for each target, if that is `least_careful_runs` or more."""

    @abstractmethod
    def normaliser(
        self, targets: Targets, nodes: Nodes, rng: np.random.Generator
    ) -> tuple[float, float]:
        """The log normalising constant of one target, and its standard error."""

    def sketch(
        self, targets: Targets, rng: np.random.Generator, start: Gaussians | None = None
    ) -> tuple[Nodes, Gaussians]:
        """A few unchecked nodes, for the search. They move smoothly with the dataset."""
        density, count, dimension = self.density, len(targets.held), self.density.dimension
        fit = start
        if fit is None:
            starts = far_apart(density, targets, 2, rng)
            fit = Gaussians.standard(count, dimension)._replace(centre=starts[:, 0])
        if start is None or dimension > 2:
            fit = climbed(density, targets, fit, steps=4 if start else 25)
        if dimension <= 2:
            fit = grids.zoomed(density, targets, fit)
            standard, log_volumes = grids.COARSE[dimension].nodes(np.full(dimension, 0.5))
        else:
            half = np.random.default_rng(0).normal(size=(_SKETCH_DRAWS // 2, dimension))
            standard = np.concatenate([half, -half])
            log_volumes = (standard**2).sum(axis=1) / 2
        free = fit.placed(standard)
        heights = density.at_free(free, targets)
        nodes = nodes_at(
            density, targets, free, heights + log_volumes + fit.log_volume[:, None], heights, rng
        )
        if dimension > 2:  # Weights that a few nodes dominate say less than none.
            is_ragged = (effective_size(nodes.log_mass) < 16)[:, None] & np.isfinite(nodes.log_mass)
            nodes = nodes._replace(log_mass=np.where(is_ragged, nodes.log_mass / 8, nodes.log_mass))
        return nodes, fit
