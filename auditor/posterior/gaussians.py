"""Fits rough Gaussians to posteriors in unconstrained space, to place nodes and start chains.

No bound depends on a fit being accurate.
"""

from typing import NamedTuple

import numpy as np

from auditor.posterior.density import Density, Targets

_MOST_STEPS = 60
_STEP_SHARES = np.array([0.0, 3.0, 1.0, 0.5, 0.2, 0.04, 4e-3, 1e-4])
_WIDEST = 1e7
_NUMBERS_IN_MEMORY = 2**21


class Gaussians(NamedTuple):
    """Each row is the law of `centre + root @ x`, for a standard normal x."""

    centre: np.ndarray
    root: np.ndarray

    @classmethod
    def standard(cls, count: int, dimension: int) -> "Gaussians":
        return cls(np.zeros((count, dimension)), np.tile(np.eye(dimension), (count, 1, 1)))

    def take(self, rows: np.ndarray) -> "Gaussians":
        return Gaussians(self.centre[rows], self.root[rows])

    def placed(self, standard: np.ndarray) -> np.ndarray:
        """Map standard normal points, given by (row, point, coordinate), to each Gaussian."""
        return self.centre[:, None] + standard @ self.root.swapaxes(1, 2)

    def standardised(self, free: np.ndarray) -> np.ndarray:
        """Invert `placed`."""
        return (free - self.centre[:, None]) @ np.linalg.inv(self.root).swapaxes(1, 2)

    @property
    def log_volume(self) -> np.ndarray:
        return np.linalg.slogdet(self.root)[1]


def laplace_fit(
    density: Density, targets: Targets, start: Gaussians, steps: int = _MOST_STEPS
) -> Gaussians:
    """Fit a Laplace approximation to each target by Newton's method.

    The curvature is a finite difference across the fit's own width, which smooths over kinks.
    """
    fit = Gaussians(start.centre.copy(), start.root.copy())
    rows = np.arange(len(fit.centre))
    for active in np.array_split(rows, min(1 + fit.root.size // _NUMBERS_IN_MEMORY, rows.size)):
        _newton_steps(density, targets, fit, active, steps)
    return fit


def _newton_steps(
    density: Density, targets: Targets, fit: Gaussians, active: np.ndarray, steps: int
) -> None:
    """Update the `active` rows of `fit` in place, until they converge or the steps run out."""
    axes = np.eye(density.dimension)
    for _ in range(steps):
        now, own = fit.take(active), targets.take(active)
        gradients = density.slopes(now.placed(np.concatenate([axes, -axes])), own)[1]
        with np.errstate(all="ignore"):
            gradients = gradients @ now.root
        is_finite = (np.abs(gradients) < 1e150).all(axis=(1, 2))
        ahead, behind = np.split(np.where(is_finite[:, None, None], gradients, 0.0), 2, axis=1)
        curvature = (behind - ahead) / 2
        sizes, eigenvectors = np.linalg.eigh((curvature + curvature.swapaxes(1, 2)) / 2)
        sizes = np.where(is_finite[:, None], np.abs(sizes), 16.0)
        along = np.einsum("bji,bj->bi", eigenvectors, (ahead + behind).mean(axis=1) / 2)
        along /= np.maximum(sizes, 1e-3)
        step = np.einsum("bij,bj->bi", eigenvectors, along)
        tried = now.placed(_STEP_SHARES[:, None] * step[:, None]).clip(-1e12, 1e12)
        best = density.slopes(tried, own)[0].argmax(axis=1)
        fit.centre[active] = tried[np.arange(active.size), best]
        root = now.root @ eigenvectors / np.sqrt(sizes.clip(1 / 16, 1e4))[:, None]
        fit.root[active] = _regularised(root)
        moved = _STEP_SHARES[best] * np.abs(along * np.sqrt(sizes)).max(axis=1)
        is_flat = np.linalg.norm(root, axis=1) > _WIDEST
        is_fitted = ((np.abs(np.log(sizes + 1e-300)) < 0.7) | is_flat).all(axis=1)
        active = active[(moved > 0.3) | ~is_fitted]
        if not active.size:
            break


def _regularised(root: np.ndarray) -> np.ndarray:
    """Clip a root's singular values, and make it symmetric so that close fits place nodes alike."""
    eigenvectors, sizes, _ = np.linalg.svd(root)
    sizes = np.minimum(sizes, _WIDEST)
    sizes = np.maximum(sizes, np.maximum(1e-9 * sizes[:, :1], 1e-12))
    return eigenvectors * sizes[:, None] @ eigenvectors.swapaxes(1, 2)


def overdispersed_starts(
    density: Density, targets: Targets, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw starting points for each target, in antithetic pairs about as spread as the prior."""
    size = len(targets.held)
    priors = density.targets(targets.data, observes=False)
    prior = laplace_fit(density, priors, Gaussians.standard(size, density.dimension), steps=12)
    spread = np.linalg.norm(prior.root, axis=2)
    is_proper = density.is_unconstrained & (spread < _WIDEST / 10)
    spread = np.where(
        is_proper, np.maximum(spread, 1.0), np.where(density.is_unconstrained, 10, 1.2)
    )
    half = rng.normal(size=(size, -(-count // 2), density.dimension)).clip(-2, 2)
    standard = np.concatenate([half, -half], axis=1)[:, :count]
    starts = np.where(is_proper, prior.centre, 0.0)[:, None] + spread[:, None] * standard
    for attempt in range(24):  # The likelihood may rule out most of the prior.
        is_possible = density.at_free(starts, targets) > -np.inf
        if is_possible.all():
            break
        again = rng.normal(size=starts.shape) * (
            spread[:, None] if attempt % 2 else 1.5 ** (attempt / 2)
        )
        starts = np.where(is_possible[..., None], starts, again)
    return starts
