"""Learns statistics of a wide release, such as the iterates of a training run, from runs alone.

Such iterates share most of their noise. What each step adds to the earlier ones, its innovation, is
independent of them, so the evidence from all the steps adds up.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg, sparse

from auditor.core.events import Linear, Statistic, Stepwise
from auditor.core.releases import STRUCTURE_ROW, Structure
from auditor.core.rounding import LEAST_RELATIVE, Rounding, Tolerance
from auditor.program.gaussian_part import sparsified
from auditor.stats.tilting import HIGHEST, StepScores

_MOST_STEPS = 2000
_MOST_WEIGHTS = 2_000_000
# A step is dropped if the earlier ones explain all but this share of its variance.
_REPEATED = 1e-8

# Statistics that are fitted entry by entry read this many at most.
WIDE_ROWS = 32
_RUNS_PER_NUMBER, _LEAST_RUNS, _MOST_RUNS = 3, 32, 4096
# The gaps between a and b have no mean direction if their mean holds under this share of their sum
# of squares.
_UNDIRECTED = 0.2
_MOST_ROUNDING = 1e-3
_MOST_QUIET_ROWS = 64
# A direction with under this share of the usual variance carries no noise.
_NOISELESS = 1e-10
# Cells meet at the centre, which must not be a value that the release takes up to rounding.
_OFF_CENTRE = math.pi / 1000

Fit = tuple[Statistic, Tolerance]
# Fitted steps have directions, rates and signed shifts.
_Steps = tuple[sparse.csr_array, np.ndarray, np.ndarray]


def diagonal_projection(a: np.ndarray, b: np.ndarray, rounding: Rounding) -> Fit | None:
    """Fit Fisher's direction over all the entries, as if they were independent."""
    weights = _diagonal_weights(a, b)
    return _linear(np.arange(len(a)), weights, a, rounding) if weights.any() else None


def quiet_direction(
    a: np.ndarray, b: np.ndarray, rows: np.ndarray, rounding: Rounding
) -> Fit | None:
    """Find a combination of entries that is constant on b, and not on a.

    It shows noise that was used twice, or a release confined to a subspace that the data chose.
    The means need not differ, so Fisher's direction misses it.
    """
    rows = rows[: min(_MOST_QUIET_ROWS, a.shape[1] // _RUNS_PER_NUMBER)]
    if rows.size < 2:
        return None
    on_a, on_b = (side[rows] - b[rows].mean(axis=1, keepdims=True) for side in (a, b))
    units = np.sqrt((on_a**2 + on_b**2).mean(axis=1, keepdims=True)) + 1e-150
    variances, axes = linalg.eigh((on_b / units) @ (on_b / units).T / b.shape[1])
    null_space = axes[:, variances < _NOISELESS]
    if not null_space.size:
        return None
    moved = null_space.T @ (on_a / units)
    spreads, combinations = linalg.eigh(moved @ moved.T / a.shape[1])
    if spreads[-1] < 1e3 * _NOISELESS:
        return None
    return _linear(rows, null_space @ combinations[:, -1] / units[:, 0], a, rounding)


def _diagonal_weights(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gap = (a - b).mean(axis=1)
    weights = gap / (a.var(axis=1) + b.var(axis=1) + 1e-6 * gap**2 + 1e-300)
    weights[STRUCTURE_ROW] = 0.0
    return weights


def _linear(rows: np.ndarray, weights: np.ndarray, a: np.ndarray, rounding: Rounding) -> Fit:
    """Return the weighted sum of these rows, with the tolerance for its rounding."""
    weights = weights / np.abs(weights).max()
    error = np.abs(weights) @ rounding.errors(np.abs(a).max(axis=1))[rows]
    kept = np.flatnonzero(weights)
    return Linear(rows[kept], weights[kept]), Tolerance(LEAST_RELATIVE, error)


def step_scores(
    a: np.ndarray, b: np.ndarray, rounding: Rounding, structure: Structure
) -> Iterator[Fit]:
    """Yield log likelihood ratios that sum over the steps' innovations, for each grouping."""
    if len(a) != structure.rows:
        return
    a, b = a[:, :_MOST_RUNS], b[:, :_MOST_RUNS]
    gaps = ((a - b) / (b.std(axis=1, keepdims=True) + 1e-50)).clip(-1e50, 1e50)
    is_undirected = (gaps.mean(axis=1) ** 2).sum() < _UNDIRECTED * (gaps**2).mean(axis=1).sum()
    fits = [_along_the_mean, _in_any_direction] if is_undirected else [_along_the_mean]
    for steps, fit in itertools.product(groupings(structure), fits):
        found = fit(a, b, steps)
        if found is None or not found[2].any():
            continue
        directions, rates, shifts = found
        kept = np.flatnonzero(shifts)
        directions = sparse.diags_array(np.sign(shifts), format="csr")[kept] @ directions
        # Rounding must not decide a step's cell, as it could where a step has next to no noise.
        error = abs(directions) @ rounding.errors(np.abs(a).max(axis=1))
        if error.max() < _MOST_ROUNDING:
            centres = directions @ b.mean(axis=1) + _OFF_CENTRE
            scores = StepScores(rates[kept], np.abs(shifts[kept]))
            yield Stepwise(directions, centres, scores), Tolerance(0.0, scores.unit / 4)


def _along_the_mean(a: np.ndarray, b: np.ndarray, steps: np.ndarray) -> _Steps | None:
    """Fit one direction for each step, along the mean gap between a and b."""
    weights = _diagonal_weights(a, b)
    if not weights.any():
        return None
    plain = step_directions(steps, weights)
    if not 1 < plain.shape[0] <= a.shape[1] / _RUNS_PER_NUMBER:
        return None
    directions = innovations(plain, np.cov(plain @ b))
    return None if directions is None else (directions, *rates_and_shifts(directions @ (a - b)))


def _in_any_direction(a: np.ndarray, b: np.ndarray, steps: np.ndarray) -> _Steps | None:
    """Fit both signs of every entry, since a gradient may have a size but no mean direction."""
    sizes = np.bincount(steps[1:])
    alike = np.flatnonzero(sizes == sizes[0])
    if alike.size < 3 or sizes[0] < 2 or a.shape[1] < _LEAST_RUNS:
        return None
    chosen = 1 + np.flatnonzero(np.isin(steps[1:], alike))
    rows = chosen[np.argsort(steps[chosen], kind="stable")].reshape(alike.size, -1)
    centred = b - b.mean(axis=1, keepdims=True)
    # Two earlier steps cover momentum.
    lagged = np.stack([rows[2:], rows[1:-1], rows[:-2]], axis=-1)
    weights = np.ones(lagged.shape)
    for own, reads in zip(weights, lagged, strict=True):
        values = centred[reads.T].reshape(3, -1)
        products = values @ values.T
        own[:, 1:] = -np.linalg.lstsq(products[1:, 1:], products[1:, 0])[0]
    ends = np.arange(0, lagged.size + 1, 3)
    plain = sparse.csr_array((weights.ravel(), lagged.ravel(), ends), (ends.size - 1, len(a)))
    spreads = (plain @ b).std(axis=1)
    if not spreads.all():
        return None
    directions = sparse.diags_array(1 / spreads, format="csr") @ plain
    squares = (directions @ (a - b)).clip(-HIGHEST, HIGHEST) ** 2
    if squares.mean() < 1e-12:
        return None
    shift = math.sqrt((squares**2).mean() / squares.mean())
    rates = np.full(2 * spreads.size, squares.mean() / shift**2 / 2)
    both = sparse.vstack([directions] * 2, format="csr")
    return both, rates, np.repeat([shift, -shift], spreads.size)


def groupings(structure: Structure) -> Iterator[np.ndarray]:
    """Yield ways to assign rows to steps: all as one, by array, by first axis and by last axis."""
    shapes = [shape or (1,) for _, shape in structure.leaves]
    places = [np.indices(shape).reshape(len(shape), -1) for shape in shapes]
    candidates = [
        [np.zeros_like(place[0]) for place in places],
        [np.full_like(place[0], number) for number, place in enumerate(places)],
        *(_along(axis, places, shapes) for axis in (0, -1)),
    ]
    seen = set()
    for parts in candidates:
        steps = np.concatenate([[0], *parts])
        steps //= steps.max() // _MOST_STEPS + 1
        if steps.tobytes() not in seen:
            seen.add(steps.tobytes())
            yield steps


def _along(axis: int, places: list[np.ndarray], shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """Number steps along an axis. A shorter array, such as a final value, comes after them all."""
    longest = max((shape[axis] for shape in shapes), default=0)
    return [
        place[axis] if shape[axis] == longest else np.full_like(place[axis], longest)
        for place, shape in zip(places, shapes, strict=True)
    ]


def step_directions(steps: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """Return a row of weights for each step that has any, scaled so that its largest is 1."""
    rows = np.flatnonzero(np.abs(weights) > 1e-12 * np.abs(weights).max())
    numbers = np.unique(steps[rows], return_inverse=True)[1]
    largest = np.zeros(numbers.max() + 1)
    np.maximum.at(largest, numbers, np.abs(weights[rows]))
    entries = weights[rows] / largest[numbers], (numbers, rows)
    return sparse.csr_array(entries, (largest.size, weights.size))


def innovations(directions: sparse.csr_array, covariance: np.ndarray) -> sparse.csr_array | None:
    """Return what each direction adds to those before it, with variance 1, or None on failure."""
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
    mixing = sparsified(linalg.solve_triangular(factor, np.diag(1 / spreads[kept]), lower=True))
    if mixing.nnz * directions.nnz / spreads.size > _MOST_WEIGHTS:
        return None
    return mixing @ directions[kept]


def rates_and_shifts(moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit each step's moves, by their first two moments, as a signed shift that occurs at a rate.

    `moves` has a row for each step and a column for each run. Similar values are made equal, which
    averages out their sampling error.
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
    """Round values to a geometric grid through their median, which moves each by at most 5%."""
    middle = np.median(values[values > 0])
    with np.errstate(divide="ignore"):
        return middle * 1.1 ** np.round(np.log(values / middle) / np.log(1.1))
