"""Learns partitions of the outputs, from runs on two datasets with the same noise."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from auditor.core.events import Additive, Axis, Entry, Linear, Nearness, Statistic
from auditor.core.releases import STRUCTURE_ROW, Structure
from auditor.core.rounding import LEAST_ABSOLUTE, LEAST_RELATIVE, Rounding, Tolerance, clusters
from auditor.search.wide import WIDE_ROWS, Fit, diagonal_projection, quiet_direction, step_scores

_FEW_ROWS = 8
_MOST_ATOMS = 48
_MOST_FITTED_RUNS = 10_000
_HUGE = 1e100
# Radial noise raises the variance of the entries' total size by more than this factor.
_RADIAL = 1.12


def movement(on_a: np.ndarray, on_b: np.ndarray, rounding: Rounding) -> np.ndarray:
    """Return how far the change of dataset moves each row, in units of its noise."""
    with np.errstate(invalid="ignore", over="ignore"):
        is_finite = np.abs(on_a + on_b) < _HUGE
        a, b = np.where(is_finite, on_a, 0.0), np.where(is_finite, on_b, 0.0)
    jumps = ~is_finite & (on_a != on_b) & ~(np.isnan(on_a) & np.isnan(on_b))
    centres = [side.mean(axis=1, keepdims=True) for side in (a, b)]
    spreads = [
        np.abs(side - centre).mean(axis=1) for side, centre in zip((a, b), centres, strict=True)
    ]
    errors = rounding.errors(np.abs(a))
    errors[STRUCTURE_ROW] = 0.25
    # The quieter side sets the unit, so that a rare large output on one side counts for more.
    unit = np.minimum(*spreads) + 0.02 * np.maximum(*spreads) + errors.mean(axis=1)
    distance = np.maximum(np.abs(a - b) - errors, 0.0).mean(axis=1)
    with np.errstate(over="ignore"):
        return np.minimum(distance / unit, 100.0) + 100.0 * jumps.mean(axis=1)


def partitions(
    on_a: np.ndarray,
    on_b: np.ndarray,
    rounding: Rounding,
    structure: Structure,
    moved: np.ndarray | None = None,
) -> Iterator[tuple[Axis, ...]]:
    """Yield candidate partitions, the easiest to read first. `moved` may replace `movement`."""
    few_a, few_b = on_a[:, :_MOST_FITTED_RUNS], on_b[:, :_MOST_FITTED_RUNS]
    moved = movement(on_a, on_b, rounding) if moved is None else moved
    varies = (moved > 0) | (few_a != few_a[:, :1]).any(axis=1)
    rows = [row for row in np.argsort(-moved, kind="stable")[:WIDE_ROWS].tolist() if varies[row]]
    rows = rows or [len(on_a) - 1]
    tolerances = {
        row: rounding.of(np.append(few_a[row], few_b[row]), row) for row in [STRUCTURE_ROW, *rows]
    }

    for row in dict.fromkeys([STRUCTURE_ROW, *rows[:2]] if varies[STRUCTURE_ROW] else rows[:2]):
        yield (fine_axis(Entry(row), tolerances[row], on_a, on_b),)
    if len(rows) == 1:
        return

    def grid(chosen: list[int], bins: int) -> tuple[Axis, ...]:
        shares = np.arange(1, bins) / bins
        return tuple(_axis(Entry(row), tolerances[row], few_a, few_b, shares) for row in chosen)

    changed = sorted(row for row in rows if moved[row] > 0.01 * moved.max())
    if 1 < len(changed) <= _FEW_ROWS:
        yield tuple(halves(Entry(row), tolerances[row], few_a, few_b) for row in changed)
    rows.sort()
    outcomes = grid(rows, 1)
    has_atoms = any(axis.atoms for axis in outcomes)
    if has_atoms or not np.isfinite([few_a[rows], few_b[rows]]).all():
        yield outcomes
    # The joint outcomes of all the arrays may be too rare, so each array is also tried alone.
    if has_atoms and 1 < len(structure.leaves) <= 4:
        for span in structure.spans:
            if part := tuple(a for row, a in zip(rows, outcomes, strict=True) if row in span):
                yield part
    if len(rows) <= _FEW_ROWS or has_atoms:
        finer = grid(rows, max(min(12, int(300 ** (1 / len(rows)))), 4 if has_atoms else 0))
        if any(f.edges.size > o.edges.size for f, o in zip(finer, outcomes, strict=True)):
            yield finer
    if not moved.any():
        return
    numbers = [row for row in rows if row != STRUCTURE_ROW]
    tame_a, tame_b = tamed(few_a), tamed(few_b)
    scores = [
        _linear(numbers, tolerances, tame_a, tame_b),
        _additive(numbers, tolerances, few_a, few_b),
    ]
    if not has_atoms:
        by_movement = 1 + np.argsort(-moved[1:], kind="stable")
        scores.append(_nearness(numbers, tolerances, tame_a, tame_b))
        scores.append(quiet_direction(tame_a, tame_b, by_movement, rounding))
        if len(rows) > _FEW_ROWS:
            scores += step_scores(tame_a, tame_b, rounding, structure)
    if np.count_nonzero(moved) > WIDE_ROWS:
        scores.append(diagonal_projection(tame_a, tame_b, rounding))
    for statistic, tolerance in filter(None, scores):
        yield (fine_axis(statistic, tolerance, on_a, on_b),)


def fine_axis(
    statistic: Statistic, tolerance: Tolerance, on_a: np.ndarray, on_b: np.ndarray
) -> Axis:
    """Cut a statistic at many quantiles, which reach as far into its tails as the runs do."""
    tail = 0.05 * 0.5 ** np.arange(max(0.0, np.log2(0.05 * on_a.shape[1])))
    shares = np.concatenate([tail, np.linspace(0.1, 0.9, 21), 1 - tail])
    return _axis(statistic, tolerance, on_a, on_b, shares)


def coarse_axis(
    statistic: Statistic, tolerance: Tolerance, on_a: np.ndarray, on_b: np.ndarray
) -> Axis:
    """Give each value that recurs its own bin, and halve the values between any two of those."""
    values = statistic(on_b)
    lowest, highest, counts = clusters(np.append(statistic(on_a), values), tolerance)
    atoms = _commonest(counts, _MOST_ATOMS)
    axis = Axis.around(statistic, tolerance, lowest[atoms], highest[atoms])
    bins, ends = axis.bins(on_b), [None, *map(axis.atoms.get, axis.edges.tolist()), None]
    gaps = [k + 1 for k, (low, high) in enumerate(pairwise(ends)) if low is None or low != high]
    middles = np.array([np.median(values[bins == k]) for k in gaps if (bins == k).any()])
    return replace(axis, edges=np.union1d(axis.edges, middles + tolerance.at(middles)))


def halves(statistic: Statistic, tolerance: Tolerance, on_a: np.ndarray, on_b: np.ndarray) -> Axis:
    """Cut at the median on a, past which a shifted Laplace's likelihood ratio is at its highest."""
    values = statistic(on_a)
    finite = np.sort(values[np.isfinite(values)])
    median, no_atoms = finite[finite.size // 2 :][:1], np.array([])
    return Axis.around(statistic, tolerance, no_atoms, no_atoms, median)


def _axis(
    statistic: Statistic,
    tolerance: Tolerance,
    on_a: np.ndarray,
    on_b: np.ndarray,
    shares: np.ndarray,
) -> Axis:
    """Give each value that recurs its own bin, and cut the others at the quantiles `shares`."""
    sides = statistic(on_a), statistic(on_b)
    lowest, highest, counts = clusters(np.concatenate(sides), tolerance)
    if counts.size <= min(_MOST_ATOMS, counts.sum() / 4):
        return Axis.around(statistic, tolerance, lowest, highest)
    atoms = _commonest(counts, _MOST_ATOMS // 4)
    counts[atoms] = 0
    ranks = np.searchsorted(np.cumsum(counts), shares * counts.sum())
    cuts = list(highest[ranks]) if counts.size else []
    if shares.size > _MOST_ATOMS // 4:  # Where one side's support ends, the other may go on.
        finite = [side[np.isfinite(side)] for side in sides if np.isfinite(side).any()]
        tops, bottoms = [side.max() for side in finite], [side.min() for side in finite]
        cuts += [*tops, *(bottom - 2 * tolerance.at(bottom) for bottom in bottoms)]
        if finite and min(tops) < max(bottoms):
            cuts.append(min(tops) / 2 + max(bottoms) / 2)
    return Axis.around(statistic, tolerance, lowest[atoms], highest[atoms], cuts)


def _commonest(counts: np.ndarray, most: int) -> np.ndarray:
    # A value can come twice without being an atom, since both datasets had the same noise.
    atoms = np.flatnonzero(counts > 2)
    return atoms[np.argsort(-counts[atoms], kind="stable")[:most]]


def tamed(values: np.ndarray) -> np.ndarray:
    """Replace by 0 each NaN, and each number so large that a fit would overflow."""
    return np.where(np.abs(values) < _HUGE, values, 0.0)


def _linear(
    rows: list[int], tolerances: dict[int, Tolerance], on_a: np.ndarray, on_b: np.ndarray
) -> Fit | None:
    """Fit Fisher's linear discriminant of these rows."""
    weights = _discriminant(on_a[rows], on_b[rows], 1e-12)
    if len(rows) < 2 or not weights.any():
        return None
    weights /= np.abs(weights).max()
    kept = np.abs(weights) > 1e-9
    error = _error_of_sum(
        weights, [_largest_error(tolerances[row], np.append(on_a[row], on_b[row])) for row in rows]
    )
    return Linear(np.array(rows)[kept], weights[kept]), error


def _additive(
    rows: list[int], tolerances: dict[int, Tolerance], on_a: np.ndarray, on_b: np.ndarray
) -> Fit | None:
    """Fit the log likelihood ratio as a sum over entries, which it is under independent noise."""
    knots = {row: _knots(on_a[row], on_b[row], tolerances[row]) for row in rows}
    knots = {row: points for row, points in knots.items() if points.size > 1}
    if len(knots) < 2:
        return None

    def ramps(releases: np.ndarray) -> np.ndarray:
        rising = [(releases[row] - k[:-1, None]) / np.diff(k)[:, None] for row, k in knots.items()]
        return np.nan_to_num(np.concatenate(rising).clip(0, 1), copy=False)

    rises = _discriminant(ramps(on_a), ramps(on_b), 1e-3)
    if not rises.any():
        return None
    ends = np.cumsum([points.size - 1 for points in knots.values()])
    by_row = np.split(rises / np.abs(rises).max(), ends[:-1])
    slopes = [
        np.abs(rise / np.diff(k)).max() for rise, k in zip(by_row, knots.values(), strict=True)
    ]
    levels = [np.concatenate([[0.0], np.cumsum(rise)]) for rise in by_row]
    errors = [_largest_error(tolerances[row], points) for row, points in knots.items()]
    of_levels = LEAST_RELATIVE * len(knots) * np.abs(np.concatenate(levels)).sum()
    error = _error_of_sum(np.array([*slopes, 1.0]), [*errors, of_levels])
    return Additive(np.array(list(knots)), list(knots.values()), levels), error


def _nearness(
    rows: list[int], tolerances: dict[int, Tolerance], on_a: np.ndarray, on_b: np.ndarray
) -> Fit | None:
    """Fit the log likelihood ratio of radial noise, if the entries' sizes go together as there."""
    centres = np.array([side[rows].mean(axis=1) for side in (on_a, on_b)])
    gaps = np.abs(on_b[rows] - centres[1][:, None])
    units = gaps.mean(axis=1)
    errors = [_largest_error(tolerances[row], np.append(on_a[row], on_b[row])) for row in rows]
    if len(rows) < 2 or not np.all(units > 1000 * np.array(errors)):
        return None
    sizes = gaps / units[:, None]
    if sizes.sum(axis=0).var() < _RADIAL * sizes.var(axis=1).sum():
        return None
    return Nearness(np.array(rows), centres, units), _error_of_sum(2 / units, errors)


def _knots(on_a: np.ndarray, on_b: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Choose the knots of one entry's piecewise-linear function."""
    # A shifted Laplace's ratio bends at the two medians.
    sides = [np.sort(side[np.abs(side) < _HUGE]) for side in (on_a, on_b)]
    shares = np.array([[0.001, 0.15, 0.5, 0.999], [0.001, 0.5, 0.85, 0.999]])
    points = [
        side[(at * side.size).astype(int)]
        for side, at in zip(sides, shares, strict=True)
        if side.size
    ]
    joined = np.concatenate([[], *points])
    coarse = tolerance._replace(absolute=1000 * _largest_error(tolerance, joined))
    return clusters(joined, coarse).lowest


def _discriminant(features_a: np.ndarray, features_b: np.ndarray, ridge: float) -> np.ndarray:
    """Return Fisher's direction. A small ridge lets it find combinations that carry no noise."""
    means = [side.mean(axis=1, keepdims=True) for side in (features_a, features_b)]
    centred = np.concatenate([features_a - means[0], features_b - means[1]], axis=1)
    covariance, gap = centred @ centred.T / centred.shape[1], (means[0] - means[1])[:, 0]
    unit = np.sqrt(np.diag(covariance) + 1e-6 * gap**2) + 1e-150
    scaled = covariance / unit / unit[:, None] + ridge * np.eye(unit.size)
    return np.linalg.solve(scaled, gap / unit) / unit


def _largest_error(tolerance: Tolerance, values: np.ndarray) -> float:
    """Return the largest value's rounding error. It has no cap, since weighted sums are rounded."""
    return tolerance.relative * float(np.abs(values).max(initial=0)) + tolerance.absolute


def _error_of_sum(slopes: np.ndarray, errors: list[float]) -> Tolerance:
    return Tolerance(LEAST_RELATIVE, 2 * float(np.abs(slopes) @ errors) + LEAST_ABSOLUTE)
