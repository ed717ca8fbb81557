"""Maximises the log ratio of two posterior densities, whose peak is often far from their mass."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.posterior.density import Density, derivative
from auditor.posterior.gaussians import Gaussians
from auditor.spec.datasets import Dataset, take

GROWING = (
    "the loss keeps growing in the posterior's tails, so no finite ε is likely to hold; the bound "
    "is only the largest value that was certified"
)

# A loss that only the limits of floats can have kept finite.
VAST = 1e30
# Normalisers cannot matter to a log ratio that peaks above this.
HUGE = 1e6

_POINTS_PER_SCALE, _STARTS = 8, 4
# Rounding may spoil the optimum, so these shares of the way to it from the centre are tried too.
_BACKTRACKS = np.array([0.5, 0.03, 1e-3, 3e-5])


class Peak(NamedTuple):
    """A peak is the best point found for the log density ratio, with a row for each pair."""

    # The ratio is log p̃_a − log p̃_b, less an allowance for rounding.
    ratio: np.ndarray
    # The point holds the unconstrained coordinates, and then any discrete values.
    point: np.ndarray
    values: np.ndarray
    is_growing: np.ndarray


class RatioMaximiser:
    """This maximises the log ratio of two densities by gradient ascent from several starts."""

    def __init__(self, on_a: Density, on_b: Density) -> None:
        self._on_a, self._on_b = on_a, on_b

        def ratio(point: Array, pair: Any) -> Array:
            continuous = on_a.constrain(point[: on_a.dimension], pair[0])[0]
            values = jnp.concatenate([continuous, point[on_a.dimension :]])
            a, b = on_a.log_density(values, pair[0]), on_b.log_density(values, pair[1])
            # The penalty keeps the climb out of places where the difference is all rounding.
            total = a - b - 1e-13 * (jnp.abs(a) + jnp.abs(b))
            return jnp.where(jnp.isfinite(total), total, -jnp.inf)

        self._slopes = on_a.over_points(derivative(ratio), _STARTS)

    def highest(
        self,
        a: Dataset,
        b: Dataset,
        fit: Gaussians,
        rng: np.random.Generator,
        *,
        steps: int = 40,
        earlier: np.ndarray | None = None,
        certifies: bool = True,
    ) -> Peak:
        """Find each pair's peak, given stacks of datasets and a Gaussian fit to each a.

        Guarantee: if `certifies`, the true ratio at `values` is at least `ratio`, which is infinite
        only where b provably has no density.
        Assumes: the densities are continuous there, and no point lies on a bound of its support.
        """
        pool = self._candidates(fit, rng, earlier)
        values = self._values(pool, a)
        with np.errstate(invalid="ignore"):
            on_a, on_b = self._on_a.at_values(values, a), self._on_b.at_values(values, b)
            ratios = on_a - on_b - 1e-13 * (np.abs(on_a) + np.abs(on_b))
        best = np.argsort(
            -np.nan_to_num(ratios, nan=-np.inf, posinf=-np.inf), axis=1, kind="stable"
        )
        starts = np.take_along_axis(pool, best[:, :_STARTS, None], 1)
        ends, objective = self._maximised(starts, (a, b), steps)

        rows = np.arange(len(pool))
        start, end = (points[rows, objective.argmax(axis=1)][:, None] for points in (starts, ends))
        centre = np.concatenate([fit.centre[:, None], end[..., fit.centre.shape[1] :]], axis=2)
        back = centre + _BACKTRACKS[:, None] * (end - centre)
        points = np.concatenate([end, back, start], axis=1)
        peak = self._best(points, a, b, certifies)
        if (
            certifies
            and (objective.max(axis=1) - peak.ratio > 0.01 * np.abs(peak.ratio) + 1e-3).any()
        ):
            # The climb went after rounding noise, so a point that it passed over may be better.
            peak = self._best(np.concatenate([points, pool], axis=1), a, b, certifies)
        is_outside = np.isfinite(on_a) & (on_b == -np.inf)
        return self._with_exclusions(peak, pool, values, is_outside, a, b)

    def _candidates(
        self, fit: Gaussians, rng: np.random.Generator, earlier: np.ndarray | None
    ) -> np.ndarray:
        """Draw starting points around the fit and around the origin, at several scales."""
        count, dimension = fit.centre.shape
        noise = rng.normal(size=(6, count, _POINTS_PER_SCALE, dimension))
        near = [fit.placed(part * scale) for part, scale in zip(noise, (1, 4, 30), strict=False)]
        far = [noise[3] * 1.5, noise[4] * 6, np.sign(noise[5]) * 12]
        pool = np.concatenate([*near, *far], axis=1).clip(*self._on_a.limits)
        if self._on_a.keeps_discrete:
            discrete = self._on_a.discrete.any_values(rng, count * pool.shape[1])
            pool = np.concatenate([pool, discrete.reshape(*pool.shape[:2], -1)], axis=2)
        if earlier is not None:
            pool[:, 0] = earlier
        return pool

    def _values(self, points: np.ndarray, a: Dataset) -> np.ndarray:
        free, discrete = np.split(points, [self._on_a.dimension], axis=2)
        return np.concatenate([self._on_a.constrained(free, a)[0], discrete], axis=2)

    def _maximised(
        self, points: np.ndarray, pair: Any, steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ascend by Rprop, which follows the gradient's signs (Riedmiller and Braun 1993)."""
        free = slice(self._on_a.dimension)
        objective, slopes = self._slopes(points, pair)
        signs = np.sign(np.nan_to_num(slopes[..., free]))
        sizes = np.full(signs.shape, 0.3)
        for _ in range(steps):
            tried = points.copy()
            tried[..., free] = (points[..., free] + sizes * signs).clip(*self._on_a.limits)
            if np.abs(tried - points).max() < 1e-9:
                break
            new_objective, slopes = self._slopes(tried, pair)
            new_signs = np.sign(np.nan_to_num(slopes[..., free]))
            gains = (new_objective > objective)[..., None]
            is_steady = new_signs == signs
            sizes *= np.where(gains, np.where(is_steady, 2.2, 0.5), np.where(is_steady, 0.6, 0.25))
            points, signs = np.where(gains, tried, points), np.where(gains, new_signs, signs)
            objective = np.maximum(objective, new_objective)
        return points, objective

    def _best(self, points: np.ndarray, a: Dataset, b: Dataset, certifies: bool) -> Peak:
        """Choose each pair's best point, and say whether the ratio still grows at the far end.

        The first point is the end of the ascent, and the second is halfway there.
        """
        values, rows = self._values(points, a), np.arange(len(points))
        with np.errstate(invalid="ignore"):
            on_a, on_b = self._on_a.at_values(values, a), self._on_b.at_values(values, b)
            if certifies:
                errors = self._on_a.errors(values, a) + self._on_b.errors(values, b)
            else:
                errors = 1e-13 * (np.abs(on_a) + np.abs(on_b))
            ratios = np.nan_to_num(
                on_a - on_b - errors, nan=-np.inf, posinf=-np.inf, neginf=-np.inf
            )
            gain, total = ratios[:, 0] - ratios[:, 1], ratios[:, 0] - ratios[:, len(_BACKTRACKS)]
            is_growing = (np.abs(points[:, 0]).max(axis=1) > 99) & (
                gain > np.maximum(total / 30, 1e-4)
            )
        best = ratios.argmax(axis=1)
        return Peak(ratios[rows, best], points[rows, best], values[rows, best], is_growing)

    def _with_exclusions(
        self,
        peak: Peak,
        pool: np.ndarray,
        values: np.ndarray,
        is_outside: np.ndarray,
        a: Dataset,
        b: Dataset,
    ) -> Peak:
        """Make the ratio infinite where two points are provably outside b's support.

        One point is not enough, because rounding could have put it on a boundary.
        """
        rows = np.flatnonzero(is_outside.sum(axis=1) >= 2)
        if rows.size:
            first = np.argsort(~is_outside[rows], axis=1, kind="stable")[:, :2]
            shown = values[rows[:, None], first]
            is_proven = self._on_b.excludes(shown, take(b, rows)).all(axis=1)
            is_proven &= (self._on_a.errors(shown, take(a, rows)) < 1).all(axis=1)
            rows, first = rows[is_proven], first[is_proven, 0]
            peak.ratio[rows], peak.is_growing[rows] = np.inf, False
            peak.point[rows], peak.values[rows] = pool[rows, first], values[rows, first]
        return peak
