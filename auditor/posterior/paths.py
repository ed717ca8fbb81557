"""Samples along the path from one posterior to another, and beyond it, by sequential Monte Carlo.

With f = log p̃_a − log p̃_b, each stage is a's posterior tilted by a function of f. Tilting by −f
leads to b, and tilting the other way leads into the tail that decides ε at a small δ. Particles are
reweighted, resampled and moved by Hamiltonian Monte Carlo, in independent replicates.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from auditor.cutoff import require_time
from auditor.posterior.chains import moment_fit
from auditor.posterior.density import Density
from auditor.posterior.nodes import effective_size, resampled
from auditor.spec.datasets import Pair, take
from auditor.stats.divergences import log_total

# Given points by (path, point, coordinate) and the paths' numbers, this gives the free log density
# on a, its gradient, and the same on b.
Ends = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]]

_MOST_STAGES = 40
# Each stage keeps this share of the effective sample size.
_KEPT_SHARE = 0.55
_LEAPFROGS, _LONGEST_STEP, _MOST_MOVES = 3, 0.55, 4
# A stage's particles are moved until they have had this many moves accepted, on average.
_ACCEPTED = 0.8


def ends_of(a: Density, b: Density, stacks: Pair) -> Ends | None:
    """Return the two ends of each pair's path, or None unless they share a free space."""
    if a.keeps_discrete or a.model.constrain.reads_data or b.model.constrain.reads_data:
        return None
    if a.model.constrain.digest_without_data != b.model.constrain.digest_without_data:
        return None

    def ends(free: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        sides = zip((a, b), stacks, strict=True)
        each = (side.many_slopes(free, side.targets(take(stack, rows))) for side, stack in sides)
        return tuple(array for side in each for array in side)

    return ends


def reversed_ends(ends: Ends) -> Ends:
    def swapped(free: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        found = ends(free, rows)
        return *found[2:], *found[:2]

    return swapped


class _Points(NamedTuple):
    """These are particles by (path, replicate, particle), with a's log density and f at each."""

    free: np.ndarray
    on_a: np.ndarray
    slope_a: np.ndarray
    ratio: np.ndarray
    ratio_slope: np.ndarray

    def take(self, rows: np.ndarray) -> "_Points":
        return _Points(*(part[rows] for part in self))


class _Cloud:
    """A cloud holds each path's particles, which follow p̃_a·exp(Σ weight·min(f, cap)).

    The sum is over the stages so far. The caps keep every stage proper.
    """

    def __init__(self, ends: Ends, free: np.ndarray, rng: np.random.Generator) -> None:
        self._ends, self._rng, count = ends, rng, len(free)
        self.points = self._at(free.copy(), np.arange(count))
        self.weights, self.caps = np.zeros((count, 0)), np.zeros((count, 0))
        # By path and replicate, this estimates the log mean of the tilt under a.
        self.log_normaliser = np.zeros(free.shape[:2])
        self._steps = np.full(count, _LONGEST_STEP)

    def stage(self) -> list[np.ndarray]:
        """Return a copy of the particles, of their f and of the log normalisers."""
        return [x.copy() for x in (self.points.free, self.points.ratio, self.log_normaliser)]

    def tilt(self, ratio: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log tilt at these values of f, and its derivative."""
        total, slope = np.zeros(ratio.shape), np.zeros(ratio.shape)
        for weight, cap in zip(self.weights[rows].T, self.caps[rows].T, strict=True):
            weight, cap = weight[:, None, None], cap[:, None, None]
            total += np.where(weight == 0, 0.0, weight * np.minimum(ratio, cap))
            slope += weight * (ratio < cap)
        return total, slope

    def advance(self, rows: np.ndarray, most: np.ndarray, caps: np.ndarray) -> np.ndarray:
        """Add a stage to these paths, with as much of the weight `most` as is safe. Return that."""
        require_time()
        scores = np.minimum(self.points.ratio[rows], caps[:, None, None])
        weights = most * _safe_share(most[:, None] * scores.reshape(rows.size, -1))
        new = np.zeros((2, len(self.weights), 1))
        new[:, rows, 0] = weights, caps
        self.weights, self.caps = np.hstack([self.weights, new[0]]), np.hstack([self.caps, new[1]])
        log_mass = weights[:, None, None] * scores
        size = log_mass.shape[-1]
        self.log_normaliser[rows] += log_total(log_mass) - np.log(size)
        places = resampled(log_mass, size, self._rng.random(log_mass.shape[:2]))
        for part in self.points:
            part[rows] = part[rows[:, None, None], np.arange(places.shape[1])[:, None], places]
        roots, accepted = moment_fit(self.points.free[rows]).root, np.zeros(rows.size)
        for _ in range(_MOST_MOVES):
            if (still := accepted < _ACCEPTED).any():
                accepted[still] += self._move(rows[still], roots[still])
        return weights

    def _at(self, free: np.ndarray, rows: np.ndarray) -> _Points:
        found = self._ends(free.reshape(len(free), -1, free.shape[-1]), rows)
        on_a, slope_a, on_b, slope_b = (x.reshape(*free.shape[:3], *x.shape[2:]) for x in found)
        # Where b has no density, f is only very large, so that a weight of 0 times it is 0.
        ratio = np.where(on_b > -np.inf, on_a - on_b, 1e200)
        return _Points(free, np.array(on_a), np.array(slope_a), ratio, slope_a - slope_b)

    def _move(self, rows: np.ndarray, roots: np.ndarray) -> np.ndarray:
        """Make one Hamiltonian move, adapt the step size, and return the share accepted."""
        start, roots = self.points.take(rows), roots[:, None]

        def height_and_force(points: _Points) -> tuple[np.ndarray, np.ndarray]:
            tilt, slope = self.tilt(points.ratio, rows)
            force = (points.slope_a + slope[..., None] * points.ratio_slope) @ roots
            return points.on_a + tilt, np.where(np.isfinite(force), force, 0.0)

        jitter = self._rng.uniform(0.7, 1.1, (*start.ratio.shape, 1))
        step, now = self._steps[rows, None, None, None] * jitter, start
        momentum, (height, force) = self._rng.normal(size=now.free.shape), height_and_force(now)
        energy = (momentum**2).sum(axis=-1) / 2 - height
        for _ in range(_LEAPFROGS):
            momentum += step / 2 * force
            now = self._at(now.free + step * momentum @ roots.swapaxes(2, 3), rows)
            height, force = height_and_force(now)
            momentum += step / 2 * force
        gain = energy - (momentum**2).sum(axis=-1) / 2 + height
        is_kept = np.log(self._rng.random(gain.shape)) < gain
        for part, old, new in zip(self.points, start, now, strict=True):
            old[is_kept] = new[is_kept]
            part[rows] = old
        shares = is_kept.mean(axis=(1, 2))
        self._steps[rows] = np.minimum(self._steps[rows] * (0.3 + 0.9 * shares), _LONGEST_STEP)
        return shares


def _safe_share(log_weights: np.ndarray) -> np.ndarray:
    """Find, for each row, about the largest power up to 1 that leaves its weights even enough."""
    least = _KEPT_SHARE * (log_weights > -1e100).sum(axis=1)
    low, high = np.full(len(log_weights), -30.0), np.zeros(len(log_weights))
    for _ in range(9):
        middle = (low + high) / 2
        is_safe = effective_size(np.exp(middle)[:, None] * log_weights) >= least
        low, high = np.where(is_safe, middle, low), np.where(is_safe, high, middle)
    return np.where(effective_size(log_weights) >= least, 1.0, np.exp(low))


class Arrival(NamedTuple):
    """These are draws from each b, by (path, replicate, particle), and how it compares with a."""

    free: np.ndarray
    ratio: np.ndarray
    # This is log(Z_a / Z_b), with its standard error, which is infinite if b was not reached.
    offset: np.ndarray
    error: np.ndarray


@np.errstate(all="ignore")
def between(ends: Ends, on_a: np.ndarray, rng: np.random.Generator) -> Arrival:
    """Carry draws from each a, given by (path, replicate, particle, coordinate), to its b.

    Guarantee: each replicate's estimate of Z_b / Z_a is asymptotically unbiased, however well the
    moves mix. The error is asymptotic, and takes several replicates.
    Assumes: the particles can reach every mode of b.
    Source: Del Moral, Doucet and Jasra (2006).
    """
    cloud, left = _Cloud(ends, on_a, rng), np.ones(len(on_a))
    for _ in range(_MOST_STAGES):
        if (rows := np.flatnonzero(left > 0)).size:
            left[rows] += cloud.advance(rows, -left[rows], np.full(rows.size, np.inf))
    each, count = cloud.log_normaliser, on_a.shape[1]
    total = log_total(each) - np.log(count)
    error = np.exp(each - total[:, None]).std(axis=1) / np.sqrt(max(count - 1, 1))
    error = np.where((left > 0) | ~np.isfinite(total), np.inf, error)
    return Arrival(cloud.points.free, cloud.points.ratio, -total, error)


class Tail(NamedTuple):
    """These are weighted draws from each a, by (path, replicate, draw), that reach a high f."""

    free: np.ndarray
    ratio: np.ndarray
    # Each replicate's masses add up to about 1.
    log_mass: np.ndarray


@np.errstate(all="ignore")
def beyond(ends: Ends, on_a: np.ndarray, rarity: float, rng: np.random.Generator) -> Tail:
    """Carry draws from each a away from its b, until a gives their f about the chance `rarity`.

    Guarantee: the weighted draws estimate the chance of any set consistently.
    Assumes: the particles can reach every part of the tail that matters.
    Source: the stages are pooled by the balance heuristic of Veach and Guibas (1995).
    """
    cloud, rows, size = _Cloud(ends, on_a, rng), np.arange(len(on_a)), on_a.shape[2]
    stages = [cloud.stage()]
    for _ in range(_MOST_STAGES):
        ratio = cloud.points.ratio[rows]
        low, middle, cap = np.quantile(ratio, [0.25, 0.5, 0.97], axis=(1, 2))
        log_mass = cloud.log_normaliser[rows, :, None] - cloud.tilt(ratio, rows)[0]
        above = np.where(ratio > middle[:, None, None], log_mass, -np.inf).reshape(rows.size, -1)
        goes_on = (log_total(above) > np.log(rarity * above.shape[1])) & (cap < 1e100) & (cap > low)
        if not (rows := rows[goes_on]).size:
            break
        cloud.advance(rows, 20 / (cap - low)[goes_on], cap[goes_on])
        stages.append(cloud.stage())
    free, ratio = (np.concatenate([stage[part] for stage in stages], axis=2) for part in (0, 1))
    tilt, log_density = np.zeros(ratio.shape), np.zeros(ratio.shape)
    for weight, cap, (*_, total) in zip(cloud.weights.T, cloud.caps.T, stages[1:], strict=True):
        tilt += weight[:, None, None] * np.minimum(ratio, cap[:, None, None])
        log_density = np.logaddexp(log_density, tilt - total[..., None])
    return Tail(free, ratio, -log_density - np.log(size))
