"""Reads a wide release as a sequence of steps, each with fresh noise of its own.

Iterates of a training run share most of their noise. What a step adds to the earlier ones is
independent of them, so that evidence from all steps adds up.
"""

from collections.abc import Iterator

import numpy as np
from scipy import linalg, sparse

from auditor.core.releases import Form
from auditor.program.gaussian_part import thinned
from auditor.stats.step_scores import HIGHEST

MOST_STEPS = 2000
_MOST_WEIGHTS = 2_000_000
# A step with less than this share of its variance to itself repeats earlier ones.
_REPEATED = 1e-8


def groupings(form: Form) -> Iterator[np.ndarray]:
    """Ways to number each row's step: all as one, by array, by first axis, and by last axis."""
    shapes = [shape or (1,) for _, shape in form.leaves]
    places = [np.indices(shape).reshape(len(shape), -1) for shape in shapes]
    candidates = [
        [np.zeros_like(place[0]) for place in places],
        [np.full_like(place[0], number) for number, place in enumerate(places)],
        *(_along(axis, places, shapes) for axis in (0, -1)),
    ]
    seen = set()
    for parts in candidates:
        steps = np.concatenate([[0], *parts])
        steps //= steps.max() // MOST_STEPS + 1
        if steps.tobytes() not in seen:
            seen.add(steps.tobytes())
            yield steps


def _along(axis: int, places: list[np.ndarray], shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """An array with fewer steps than the longest, such as a final value, comes after them all."""
    longest = max((shape[axis] for shape in shapes), default=0)
    return [
        place[axis] if shape[axis] == longest else np.full_like(place[axis], longest)
        for place, shape in zip(places, shapes, strict=True)
    ]


def step_directions(steps: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """One row for each step that has any weight, with a largest weight of 1."""
    rows = np.flatnonzero(np.abs(weights) > 1e-12 * np.abs(weights).max())
    numbers = np.unique(steps[rows], return_inverse=True)[1]
    largest = np.zeros(numbers.max() + 1)
    np.maximum.at(largest, numbers, np.abs(weights[rows]))
    entries = weights[rows] / largest[numbers], (numbers, rows)
    return sparse.csr_array(entries, (largest.size, weights.size))


def innovations(directions: sparse.csr_array, covariance: np.ndarray) -> sparse.csr_array | None:
    """What each direction adds to those before it, with a variance of 1."""
    spreads = np.sqrt(np.diag(covariance).clip(0))
    if not (np.isfinite(covariance).all() and spreads.all()):
        return None
    correlations = covariance / spreads / spreads[:, None]
    try:
        ridged = linalg.cholesky(correlations + _REPEATED / 100 * np.eye(spreads.size), lower=True)
        kept = np.flatnonzero(np.diag(ridged) ** 2 > _REPEATED)
        factor = linalg.cholesky(correlations[np.ix_(kept, kept)], lower=True)
    except linalg.LinAlgError:
        return None
    mixing = thinned(linalg.solve_triangular(factor, np.diag(1 / spreads[kept]), lower=True))
    if mixing.nnz * directions.nnz / spreads.size > _MOST_WEIGHTS:
        return None
    return mixing @ directions[kept]


def rates_and_shifts(moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each step, the on-or-off move with the first two moments of those seen, by run.

    Values that are alike are made equal, which averages out their luck. A shift has a sign.
    """
    mean, square = moves.mean(axis=1), (moves**2).mean(axis=1)
    shifts = np.divide(square, mean, out=np.zeros_like(mean), where=mean != 0)
    rates = np.divide(mean, shifts, out=np.zeros_like(mean), where=shifts != 0)
    is_seen = np.abs(mean) > 1e-4 * np.abs(mean).max()
    if not is_seen.any():
        return rates, np.zeros_like(shifts)
    usual = rates[is_seen].mean()
    is_usual = np.abs(rates - usual) <= 4 * np.sqrt(usual / moves.shape[1])
    rates = np.where(is_usual, usual, _on_grid(rates)).clip(max=1.0)
    sizes = _on_grid(np.abs(shifts).clip(max=HIGHEST / 1.5))
    return rates, np.where(is_seen, np.copysign(sizes, shifts), 0.0)


def _on_grid(values: np.ndarray) -> np.ndarray:
    """To within 5%."""
    middle = np.median(values[values > 0])
    with np.errstate(divide="ignore"):
        return middle * 1.1 ** np.round(np.log(values / middle) / np.log(1.1))
