"""Lays randomly shifted quadrature lattices over a posterior of up to three dimensions.

A lattice is uniform in t, with nodes at x = 2·sinh(t/2) standard deviations, so it is dense in the
middle and reaches far into the tails. The trapezoid rule converges exponentially on it for a
smooth density (Trefethen and Weideman 2014). Each shift gives an unbiased estimate, so the spread
of several shifts shows the error.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from auditor.posterior.density import Density, Targets
from auditor.posterior.gaussians import Gaussians, laplace_fit
from auditor.spec.datasets import take
from auditor.stats.divergences import log_total

MAX_DIMENSION = 3
_MOST_ADAPTATIONS = 40
# Beyond so many standard deviations, a node with a notable share of the mass is tested.
_FAR, _LOG_NOTABLE, _TESTED_AT_ONCE, _MOST_ROUNDING = 12, -11, 8, 30


class Lattice(NamedTuple):
    """A lattice has `per_axis` nodes along each axis, `spacing` apart in t."""

    per_axis: int
    spacing: float

    def nodes(self, shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return standardised nodes and their log volumes, for shifts in [0, 1) by (..., axis)."""
        dimension = shifts.shape[-1]
        steps = np.indices((self.per_axis,) * dimension).reshape(dimension, -1).T
        along = (np.arange(self.per_axis) - self.per_axis / 2 + shifts[..., None]) * self.spacing
        places, widths = 2 * np.sinh(along / 2), np.log(self.spacing * np.cosh(along / 2))
        axes = np.arange(dimension)
        return places[..., axes, steps], widths[..., axes, steps].sum(axis=-1)

    def is_outermost(self, dimension: int) -> np.ndarray:
        steps = np.indices((self.per_axis,) * dimension).reshape(dimension, -1)
        return ((steps == 0) | (steps == self.per_axis - 1)).any(axis=0)


# Each resolution has a lattice for each dimension.
COARSE = {1: Lattice(64, 0.5), 2: Lattice(20, 0.8), 3: Lattice(15, 0.9)}
MEDIUM = {1: Lattice(768, 0.05), 2: Lattice(64, 0.4), 3: Lattice(22, 0.75)}
FINE = {1: Lattice(4096, 0.014), 2: Lattice(112, 0.26), 3: Lattice(28, 0.68)}


class GridNodes(NamedTuple):
    """These are quadrature nodes by target and node, with each shift's nodes contiguous."""

    free: np.ndarray
    log_mass: np.ndarray
    log_density: np.ndarray


def evaluate_grid(
    density: Density, targets: Targets, fit: Gaussians, lattice: Lattice, shifts: np.ndarray
) -> GridNodes:
    """Evaluate each target on shifted lattices, with shifts by (target, replicate, axis)."""
    standard, log_volumes = lattice.nodes(shifts)
    count, replicates, dimension = shifts.shape
    free = fit.placed(standard.reshape(count, -1, dimension))
    log_volumes = log_volumes.reshape(count, -1) + fit.log_volume[:, None] - np.log(replicates)
    log_density = density.at_free(free, targets)
    log_mass = log_density + log_volumes
    is_noise = _rounding_noise(density, targets, free, standard.reshape(free.shape), log_mass)
    return GridNodes(free, *(np.where(is_noise, -np.inf, x) for x in (log_mass, log_density)))


def _can_test(density: Density, targets: Targets) -> bool:
    """Tell whether a free point gives all the values at which the rounding error is bounded."""
    return bool(np.isnan(targets.held).all()) and not density.keeps_discrete


def _rounding_noise(
    density: Density, targets: Targets, free: np.ndarray, standard: np.ndarray, log_mass: np.ndarray
) -> np.ndarray:
    """Mark the far nodes that seem to hold mass only because their density has no right digits."""
    is_far = np.broadcast_to((standard**2).sum(axis=-1) > _FAR**2, log_mass.shape)
    near = log_total(np.where(is_far, -np.inf, log_mass))[:, None]
    is_suspect, is_noise = is_far & (log_mass > near + _LOG_NOTABLE), np.zeros(log_mass.shape, bool)
    rows = np.flatnonzero(is_suspect.any(axis=1) & _can_test(density, targets))
    while rows.size:  # Heavy tails are real, so a target is left once its heaviest are sound.
        order = np.argsort(np.where(is_suspect, -log_mass, np.inf)[rows], axis=1)
        chosen, data = (rows[:, None], order[:, :_TESTED_AT_ONCE]), take(targets.data, rows)
        errors = density.errors(density.constrained(free[chosen], data)[0], data)
        is_noise[chosen] |= is_suspect[chosen] & ~(errors < _MOST_ROUNDING)
        is_suspect[chosen] = False
        rows = rows[is_noise[chosen].any(axis=1) & is_suspect[rows].any(axis=1)]
    return is_noise


def adapted_fit(density: Density, targets: Targets, start: Gaussians) -> Gaussians:
    """Move and rescale each fit until a coarse lattice around it matches the mass that it finds."""
    dimension, lattice = density.dimension, COARSE[density.dimension]
    standard, log_volumes = lattice.nodes(np.full(dimension, 0.5))
    widths = lattice.spacing**2 * (1 + standard**2 / 4)
    # The weights are tapered, so that a heavy tail does not set the scale.
    log_weights = log_volumes - 2 * np.log1p((standard**2).sum(axis=1) / 16)
    fit = Gaussians(start.centre.copy(), start.root.copy())
    active = np.arange(len(fit.centre))
    for _ in range(_MOST_ADAPTATIONS):
        now = fit.take(active)
        own, free = targets.take(active), now.placed(standard)
        log_mass = density.at_free(free, own) + log_weights
        log_mass[_rounding_noise(density, own, free, standard, log_mass)] = -np.inf
        is_found = log_mass.max(axis=1) > -np.inf
        shares = softmax(np.where(is_found[:, None], log_mass, 0.0), axis=1)
        mean = shares @ standard
        offsets = standard - mean[:, None]
        spread = (offsets * shares[..., None]).swapaxes(1, 2) @ offsets
        spread += np.eye(dimension) * (shares @ widths)[:, None] / 12
        sizes, eigenvectors = np.linalg.eigh(spread)
        fit.centre[active] = now.placed(mean[:, None])[:, 0]
        fit.root[active] = now.root @ eigenvectors * np.sqrt(sizes)[:, None]
        is_near = (np.abs(mean).max(axis=1) < 1) & (np.abs(np.log(sizes)).max(axis=1) < 0.8)
        active = active[is_found & ~is_near & (np.abs(fit.root[active]).max(axis=(1, 2)) < 1e9)]
        if not active.size:
            break
    return fit


def truncated_mass(grid: GridNodes, lattice: Lattice) -> np.ndarray:
    """Estimate the share of mass outside the lattice, for tails no heavier than a Cauchy's."""
    count, size, dimension = grid.free.shape
    outer = lattice.is_outermost(dimension)
    at_edge = grid.log_mass.reshape(count, size // outer.size, -1)[..., outer]
    with np.errstate(invalid="ignore"):
        share = logsumexp(at_edge, axis=(1, 2)) - logsumexp(grid.log_mass, axis=1)
    return np.nan_to_num(np.exp(share)) * 2 / lattice.spacing


def find_modes(
    density: Density, targets: Targets, starts: np.ndarray
) -> tuple[Gaussians, np.ndarray]:
    """Return the fit at each target's highest mode, and the mode that each start climbs to."""
    count, each, dimension = starts.shape
    start = Gaussians.standard(count * each, dimension)._replace(
        centre=starts.reshape(-1, dimension)
    )
    found = laplace_fit(density, targets.take(np.repeat(np.arange(count), each)), start)
    modes = found.centre.reshape(starts.shape)
    heights = density.at_free(modes, targets)
    is_apart = np.ptp(np.nan_to_num(heights, neginf=-1e300), axis=1) > 1
    if is_apart.any() and _can_test(density, targets):  # A climb may have ended in rounding noise.
        errors = density.errors(density.constrained(modes, targets.data)[0], targets.data)
        heights = np.where(errors < _MOST_ROUNDING, heights, -np.inf)
    best = np.arange(count) * each + heights.argmax(axis=1)
    return found.take(best), np.where(heights[..., None] > -np.inf, modes, found.centre[best, None])


def misses_a_mode(
    density: Density,
    targets: Targets,
    fit: Gaussians,
    lattice: Lattice,
    modes: np.ndarray,
    log_normaliser: np.ndarray,
) -> np.ndarray:
    """Return whether a mode that could matter is narrow enough to fall between the nodes."""
    count, each, dimension = modes.shape
    standard = fit.standardised(modes)
    widths = lattice.spacing * np.sqrt(1 + standard**2 / 4)
    moves = np.concatenate([np.eye(dimension), -np.eye(dimension)]) * widths[:, :, None]
    around = fit.placed((standard[:, :, None] + moves).reshape(count, -1, dimension))
    beside = density.at_free(around, targets).reshape(count, each, 2, dimension)
    log_density = density.at_free(modes, targets)
    is_narrow = log_density - beside.max(axis=2).min(axis=2) > 2.5
    log_share = (
        log_density + np.log(widths).sum(axis=2) + (fit.log_volume - log_normaliser)[:, None]
    )
    return (is_narrow & (log_share > np.log(1e-7))).any(axis=1)
