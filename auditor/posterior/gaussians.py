"""Rough Gaussian fits to posteriors, in free numbers. They place nodes; no bound rests on them."""

from typing import NamedTuple

import numpy as np

from auditor.posterior.density import Density, Targets

_MOST_STEPS = 60
_STEP_SHARES = np.array([0.0, 3.0, 1.0, 0.5, 0.2, 0.04, 4e-3, 1e-4])
_WIDEST = 1e7
_NUMBERS_IN_MEMORY = 2**21


class Gaussians(NamedTuple):
    """`centre + root @ x` for a standard x, along the first axis."""

    centre: np.ndarray
    root: np.ndarray

    @classmethod
    def standard(cls, count: int, dimension: int) -> "Gaussians":
        return cls(np.zeros((count, dimension)), np.tile(np.eye(dimension), (count, 1, 1)))

    def take(self, rows: np.ndarray) -> "Gaussians":
        return Gaussians(self.centre[rows], self.root[rows])

    def placed(self, standard: np.ndarray) -> np.ndarray:
        return self.centre[:, None] + standard @ self.root.swapaxes(1, 2)

    def standardised(self, free: np.ndarray) -> np.ndarray:
        return (free - self.centre[:, None]) @ np.linalg.inv(self.root).swapaxes(1, 2)

    @property
    def log_volume(self) -> np.ndarray:
        return np.linalg.slogdet(self.root)[1]


def climbed(
    density: Density, targets: Targets, start: Gaussians, steps: int = _MOST_STEPS
) -> Gaussians:
    """Newton's method. Curvature is taken across the fit's own width, which smooths over kinks."""
    fit = Gaussians(start.centre.copy(), start.root.copy())
    rows = np.arange(len(fit.centre))
    for active in np.array_split(rows, min(1 + fit.root.size // _NUMBERS_IN_MEMORY, rows.size)):
        _climb(density, targets, fit, active, steps)
    return fit


def _climb(
    density: Density, targets: Targets, fit: Gaussians, active: np.ndarray, steps: int
) -> None:
    axes = np.eye(density.dimension)
    for _ in range(steps):
        now, own = fit.take(active), targets.take(active)
        slopes = density.slopes(now.placed(np.concatenate([axes, -axes])), own)[1]
        with np.errstate(all="ignore"):
            slopes = slopes @ now.root
        is_finite = (np.abs(slopes) < 1e150).all(axis=(1, 2))
        ahead, behind = np.split(np.where(is_finite[:, None, None], slopes, 0.0), 2, axis=1)
        bends = (behind - ahead) / 2
        sizes, turns = np.linalg.eigh((bends + bends.swapaxes(1, 2)) / 2)
        sizes = np.where(is_finite[:, None], np.abs(sizes), 16.0)
        along = np.einsum("bji,bj->bi", turns, (ahead + behind).mean(axis=1) / 2)
        along /= np.maximum(sizes, 1e-3)
        step = np.einsum("bij,bj->bi", turns, along)
        tried = now.placed(_STEP_SHARES[:, None] * step[:, None]).clip(-1e12, 1e12)
        best = density.slopes(tried, own)[0].argmax(axis=1)
        fit.centre[active] = tried[np.arange(active.size), best]
        root = now.root @ turns / np.sqrt(sizes.clip(1 / 16, 1e4))[:, None]
        fit.root[active] = _tamed(root)
        moved = _STEP_SHARES[best] * np.abs(along * np.sqrt(sizes)).max(axis=1)
        is_flat = np.linalg.norm(root, axis=1) > _WIDEST
        is_fitted = ((np.abs(np.log(sizes + 1e-300)) < 0.7) | is_flat).all(axis=1)
        active = active[(moved > 0.3) | ~is_fitted]
        if not active.size:
            break


def _tamed(root: np.ndarray) -> np.ndarray:
    """Neither unbounded nor singular; and symmetric, so that similar fits place nodes alike."""
    turns, sizes, _ = np.linalg.svd(root)
    sizes = np.minimum(sizes, _WIDEST)
    sizes = np.maximum(sizes, np.maximum(1e-9 * sizes[:, :1], 1e-12))
    return turns * sizes[:, None] @ turns.swapaxes(1, 2)


def far_apart(
    density: Density, targets: Targets, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Starting points for each target, in opposite pairs, spread about as widely as the prior."""
    size = len(targets.held)
    priors = density.targets(targets.data, observes=False)
    prior = climbed(density, priors, Gaussians.standard(size, density.dimension), steps=12)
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
