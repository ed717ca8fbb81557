"""Quadrature in up to three dimensions, on randomly shifted lattices that follow the posterior.

A lattice is even in t, with nodes at x = 2·sinh(t/2) standard deviations: close in the middle, and
reaching far into the tails. The trapezoid rule converges exponentially on it for a smooth
density (Trefethen and Weideman 2014). Each shift is unbiased, so their spread shows the error.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from auditor.posterior.density import Density, Targets
from auditor.posterior.gaussians import Gaussians, climbed

MAX_DIMENSION = 3
_MOST_ZOOMS = 40


class Lattice(NamedTuple):
    per_axis: int
    spacing: float

    def nodes(self, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Standard points and their log volumes, for shifts in [0, 1) by (..., axis)."""
        dimension = shifts.shape[-1]
        steps = np.indices((self.per_axis,) * dimension).reshape(dimension, -1).T
        along = (np.arange(self.per_axis) - self.per_axis / 2 + shifts[..., None]) * self.spacing
        places, widths = 2 * np.sinh(along / 2), np.log(self.spacing * np.cosh(along / 2))
        axes = np.arange(dimension)
        return places[..., axes, steps], widths[..., axes, steps].sum(axis=-1)

    def is_outermost(self, dimension: int) -> np.ndarray:
        steps = np.indices((self.per_axis,) * dimension).reshape(dimension, -1)
        return ((steps == 0) | (steps == self.per_axis - 1)).any(axis=0)


# By dimension.
COARSE = {1: Lattice(64, 0.5), 2: Lattice(20, 0.8), 3: Lattice(15, 0.9)}
MEDIUM = {1: Lattice(768, 0.05), 2: Lattice(64, 0.4), 3: Lattice(22, 0.75)}
FINE = {1: Lattice(4096, 0.014), 2: Lattice(112, 0.26), 3: Lattice(28, 0.68)}


class Grid(NamedTuple):
    """By target and node. The nodes of one shift lie together."""

    free: np.ndarray
    log_mass: np.ndarray
    log_density: np.ndarray


def laid(
    density: Density, targets: Targets, fit: Gaussians, lattice: Lattice, shifts: np.ndarray
) -> Grid:
    """Shifts have the axes (target, replicate, axis)."""
    standard, log_volumes = lattice.nodes(shifts)
    count, replicates, dimension = shifts.shape
    free = fit.placed(standard.reshape(count, -1, dimension))
    log_volumes = log_volumes.reshape(count, -1) + fit.log_volume[:, None] - np.log(replicates)
    heights = density.at_free(free, targets)
    return Grid(free, heights + log_volumes, heights)


def zoomed(density: Density, targets: Targets, start: Gaussians) -> Gaussians:
    """Move and rescale a coarse lattice until it sits on the mass that it finds."""
    dimension, lattice = density.dimension, COARSE[density.dimension]
    standard, log_volumes = lattice.nodes(np.full(dimension, 0.5))
    widths = lattice.spacing**2 * (1 + standard**2 / 4)
    # Tapered, so that a heavy tail does not set the scale.
    log_weights = log_volumes - 2 * np.log1p((standard**2).sum(axis=1) / 16)
    fit = Gaussians(start.centre.copy(), start.root.copy())
    active = np.arange(len(fit.centre))
    for _ in range(_MOST_ZOOMS):
        now = fit.take(active)
        log_mass = density.at_free(now.placed(standard), targets.take(active)) + log_weights
        is_found = log_mass.max(axis=1) > -np.inf
        shares = softmax(np.where(is_found[:, None], log_mass, 0.0), axis=1)
        mean = shares @ standard
        offsets = standard - mean[:, None]
        spread = (offsets * shares[..., None]).swapaxes(1, 2) @ offsets
        spread += np.eye(dimension) * (shares @ widths)[:, None] / 12
        sizes, turns = np.linalg.eigh(spread)
        fit.centre[active] = now.placed(mean[:, None])[:, 0]
        fit.root[active] = now.root @ turns * np.sqrt(sizes)[:, None]
        is_near = (np.abs(mean).max(axis=1) < 1) & (np.abs(np.log(sizes)).max(axis=1) < 0.8)
        active = active[is_found & ~is_near & (np.abs(fit.root[active]).max(axis=(1, 2)) < 1e9)]
        if not active.size:
            break
    return fit


def beyond_the_edge(grid: Grid, lattice: Lattice) -> np.ndarray:
    """The share of the mass outside the lattice, if the tails are no heavier than a Cauchy's."""
    count, size, dimension = grid.free.shape
    outer = lattice.is_outermost(dimension)
    at_edge = grid.log_mass.reshape(count, size // outer.size, -1)[..., outer]
    with np.errstate(invalid="ignore"):
        share = logsumexp(at_edge, axis=(1, 2)) - logsumexp(grid.log_mass, axis=1)
    return np.nan_to_num(np.exp(share)) * 2 / lattice.spacing


def peaks(density: Density, targets: Targets, starts: np.ndarray) -> tuple[Gaussians, np.ndarray]:
    """Where each start climbs to, by target and start, and the fit at each target's highest."""
    count, each, dimension = starts.shape
    start = Gaussians.standard(count * each, dimension)._replace(
        centre=starts.reshape(-1, dimension)
    )
    found = climbed(density, targets.take(np.repeat(np.arange(count), each)), start)
    tops = found.centre.reshape(starts.shape)
    return found.take(np.arange(count) * each + density.at_free(tops, targets).argmax(axis=1)), tops


def misses_a_peak(
    density: Density,
    targets: Targets,
    fit: Gaussians,
    lattice: Lattice,
    tops: np.ndarray,
    log_normaliser: np.ndarray,
) -> np.ndarray:
    """Whether a peak that could matter is so narrow that it falls between the nodes."""
    count, each, dimension = tops.shape
    standard = fit.standardised(tops)
    widths = lattice.spacing * np.sqrt(1 + standard**2 / 4)
    moves = np.concatenate([np.eye(dimension), -np.eye(dimension)]) * widths[:, :, None]
    around = fit.placed((standard[:, :, None] + moves).reshape(count, -1, dimension))
    beside = density.at_free(around, targets).reshape(count, each, 2, dimension)
    heights = density.at_free(tops, targets)
    is_narrow = heights - beside.max(axis=2).min(axis=2) > 2.5
    log_share = heights + np.log(widths).sum(axis=2) + (fit.log_volume - log_normaliser)[:, None]
    return (is_narrow & (log_share > np.log(1e-7))).any(axis=1)
