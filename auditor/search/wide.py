"""Statistics for wide releases, such as the iterates of a training run, learned from runs alone."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg, sparse

from auditor.core.events import Linear, Statistic, Stepwise
from auditor.core.releases import FORM_ROW, Form
from auditor.core.rounding import LEAST_RELATIVE, Rounding, Tolerance
from auditor.search.steps import groupings, innovations, rates_and_shifts, step_directions
from auditor.stats.step_scores import HIGHEST, StepScores

# Statistics that are fitted entry by entry read this many at most.
WIDE_ROWS = 32
_RUNS_PER_NUMBER, _LEAST_RUNS, _MOST_RUNS = 3, 32, 4096
# The mean of the gaps between a and b holds under this share of their energy.
_AIMLESS = 0.2
_MOST_ROUNDING = 1e-3
_MOST_QUIET_ROWS = 64
# A direction with under this share of the usual variance carries no noise.
_NOISELESS = 1e-10
# Cells meet at the centre, which must not be a value that the release takes up to rounding.
_OFF_CENTRE = math.pi / 1000

Fit = tuple[Statistic, Tolerance]
# Directions, rates, and shifts with their signs.
_Steps = tuple[sparse.csr_array, np.ndarray, np.ndarray]


def diagonal_projection(a: np.ndarray, b: np.ndarray, rounding: Rounding) -> Fit | None:
    """Every entry, as if they were independent."""
    weights = _diagonal_weights(a, b)
    return _linear(np.arange(len(a)), weights, a, rounding) if weights.any() else None


def step_scores(a: np.ndarray, b: np.ndarray, rounding: Rounding, form: Form) -> Iterator[Fit]:
    """The evidence of each step, less what the steps before it explain."""
    if len(a) != form.rows:
        return
    a, b = a[:, :_MOST_RUNS], b[:, :_MOST_RUNS]
    gaps = ((a - b) / (b.std(axis=1, keepdims=True) + 1e-50)).clip(-1e50, 1e50)
    is_aimless = (gaps.mean(axis=1) ** 2).sum() < _AIMLESS * (gaps**2).mean(axis=1).sum()
    fits = [_along_the_mean, *[_in_any_direction] * bool(is_aimless)]
    for steps, fit in itertools.product(groupings(form), fits):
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
    weights = _diagonal_weights(a, b)
    if not weights.any():
        return None
    plain = step_directions(steps, weights)
    if not 1 < plain.shape[0] <= a.shape[1] / _RUNS_PER_NUMBER:
        return None
    directions = innovations(plain, np.cov(plain @ b))
    return None if directions is None else (directions, *rates_and_shifts(directions @ (a - b)))


def _in_any_direction(a: np.ndarray, b: np.ndarray, steps: np.ndarray) -> _Steps | None:
    """Each entry, both ways. A record's gradient in a network has a size, but no mean direction."""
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


def quiet_direction(
    a: np.ndarray, b: np.ndarray, rows: np.ndarray, rounding: Rounding
) -> Fit | None:
    """A combination of entries that is constant on b, and not on a.

    It shows noise that was used twice, or a release confined to a subspace that the data chose.
    The means need not differ, so Fisher's direction misses it.
    """
    rows = rows[: min(_MOST_QUIET_ROWS, a.shape[1] // _RUNS_PER_NUMBER)]
    if rows.size < 2:
        return None
    on_a, on_b = (side[rows] - b[rows].mean(axis=1, keepdims=True) for side in (a, b))
    units = np.sqrt((on_a**2 + on_b**2).mean(axis=1, keepdims=True)) + 1e-150
    variances, axes = linalg.eigh((on_b / units) @ (on_b / units).T / b.shape[1])
    silent = axes[:, variances < _NOISELESS]
    if not silent.size:
        return None
    moved = silent.T @ (on_a / units)
    spreads, combinations = linalg.eigh(moved @ moved.T / a.shape[1])
    if spreads[-1] < 1e3 * _NOISELESS:
        return None
    return _linear(rows, silent @ combinations[:, -1] / units[:, 0], a, rounding)


def _diagonal_weights(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    gap = (a - b).mean(axis=1)
    weights = gap / (a.var(axis=1) + b.var(axis=1) + 1e-6 * gap**2 + 1e-300)
    weights[FORM_ROW] = 0.0
    return weights


def _linear(rows: np.ndarray, weights: np.ndarray, a: np.ndarray, rounding: Rounding) -> Fit:
    weights = weights / np.abs(weights).max()
    error = np.abs(weights) @ rounding.errors(np.abs(a).max(axis=1))[rows]
    kept = np.flatnonzero(weights)
    return Linear(rows[kept], weights[kept]), Tolerance(LEAST_RELATIVE, error)
