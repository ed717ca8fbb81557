"""Learns coordinates for a release, in which a change of record mostly shifts the mean.

They are learned from pilot runs, and no guarantee rests on how well they fit. But they must not
tell apart outputs that differ only by rounding. So every map here is flat or gentle on that scale.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtri

from auditor.average.paired_runs import with_rows
from auditor.core.events import cell_codes
from auditor.core.releases import STRUCTURE_ROW
from auditor.core.rounding import Rounding, Tolerance, clusters
from auditor.search.partitions import movement, tamed

_MOST_ROWS, _MOST_RANKED_ROWS, _MOST_BINNED_ROWS = 1024, 16, 6
_MOST_KINDS, _MOST_JOINED_ROWS, _MOST_OUTCOMES = 16, 8, 32
_MOST_FITTED_RUNS = 4096
# A feature takes at least this many times the rounding error to move by one unit.
_GENTLE = 300
_RANKS = np.array([0.001, 0.005, 0.02, 0.06, 0.15, 0.3, 0.5, 0.7, 0.85, 0.94, 0.98, 0.995, 0.999])
_BIN_EDGES = np.array([0.002, 0.1, 0.35, 0.65, 0.9, 0.998])

# This takes releases by (row, run), and gives finite numbers by (feature, run).
_Features = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Coordinates:
    """These are features of a release, scaled so that their noise is about a standard normal's."""

    features: _Features
    # This is a matrix, or a column of scales where the runs are too few for a covariance.
    whitening: np.ndarray
    rows: int

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        """Replace the first axis, of rows, by one of coordinates."""
        values = self._features_of(releases)
        whitened = self.whitening * values if self._is_diagonal else self.whitening @ values
        return whitened.reshape(-1, *releases.shape[1:])

    def along(self, direction: np.ndarray, releases: np.ndarray) -> np.ndarray:
        """Project the coordinates on one direction, without computing them all."""
        weights = (
            direction * self.whitening[:, 0] if self._is_diagonal else direction @ self.whitening
        )
        return (weights @ self._features_of(releases)).reshape(releases.shape[1:])

    @property
    def _is_diagonal(self) -> bool:
        return self.whitening.shape[1] == 1

    def _features_of(self, releases: np.ndarray) -> np.ndarray:
        return self.features(with_rows(releases.reshape(len(releases), -1), self.rows))


def learn_coordinates(runs: np.ndarray, rounding: Rounding) -> Iterator[Coordinates]:
    """Yield coordinates for releases by (row, side, pair, run): linear, by rank, and by bin.

    Ranks undo a monotone map and tame heavy tails. Bins see atoms, NaN, a change of spread, and
    an output's form. Nothing is yielded if the runs differ by no more than rounding.
    """
    runs = runs[:, :, : max(1, _MOST_FITTED_RUNS // runs.shape[3]), :_MOST_FITTED_RUNS]
    flat = runs.reshape(len(runs), -1)
    on_a, on_b = np.split(flat, 2, axis=1)
    moved = movement(on_a, on_b, rounding)
    order = 1 + np.argsort(-moved[1:], kind="stable")[:_MOST_ROWS]
    tolerances = {row: rounding.of(flat[row], row) for row in order.tolist() if moved[row] > 0}
    # An entry that does not move may still show the noise on one that does.
    for row in order[len(tolerances) : _MOST_RANKED_ROWS].tolist() if moved.any() else ():
        tolerances[row] = rounding.of(flat[row], row)
    for learn in (_linear, _ranked, _binned):
        if features := learn(flat, tolerances):
            values = features(flat)
            if len(values):
                whitening = _whitening(values.reshape(-1, *runs.shape[1:]))
                yield Coordinates(features, whitening, len(runs))


def _whitening(values: np.ndarray) -> np.ndarray:
    """Invert the root of the covariance within a dataset, for features that range over about 1."""
    centred = (values - values.mean(axis=3, keepdims=True)).reshape(len(values), -1)
    moves = (values[:, 0] - values[:, 1]).mean(axis=2)
    # Without noise the size of the move sets the unit.
    floor = 1e-3 * np.mean(moves**2, axis=1) + 1e-6 * values.var(axis=(1, 2, 3)) + 1e-12
    if centred.shape[1] < 8 * len(values):
        return 1 / np.sqrt(np.mean(centred**2, axis=1) + floor)[:, None]
    covariance = centred @ centred.T / centred.shape[1] + np.diag(floor)
    return np.linalg.inv(np.linalg.cholesky(covariance))


def _linear(runs: np.ndarray, tolerances: dict[int, Tolerance]) -> _Features | None:
    rows = np.array(list(tolerances), int)
    values = tamed(runs[rows])
    low, high = values.min(axis=1), values.max(axis=1)
    errors = np.array(
        [
            each.at(size)
            for each, size in zip(tolerances.values(), np.maximum(-low, high), strict=True)
        ]
    )
    # The others vary so little that whitening could magnify their rounding errors.
    kept = values.std(axis=1) > _GENTLE * errors
    if not kept.any():
        return None
    rows, low, width = rows[kept], low[kept, None], (high - low)[kept, None]

    def features(releases: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.fmin(np.fmax((releases[rows] - low) / width, -1.0), 2.0)

    return features


def _ranked(runs: np.ndarray, tolerances: dict[int, Tolerance]) -> _Features | None:
    if len(tolerances) > _MOST_RANKED_ROWS:
        return None
    curves = {}
    for row, tolerance in tolerances.items():
        knots, ranks = _knots(runs[row], tolerance, _RANKS)
        if knots.size > 2:
            curves[row] = knots, ndtri(ranks) / 6

    def features(releases: np.ndarray) -> np.ndarray:
        return np.nan_to_num([np.interp(releases[row], *curve) for row, curve in curves.items()])

    return features if curves else None


def _binned(runs: np.ndarray, tolerances: dict[int, Tolerance]) -> _Features | None:
    parts: list[_Features] = []
    # These are the steps between the values of entries that take only a few.
    steps: list[_Features] = []
    for place, (row, tolerance) in enumerate(list(tolerances.items())[:_MOST_RANKED_ROWS]):
        lowest, highest, counts = clusters(runs[row], tolerance)
        if 0 < counts.size <= min(_MOST_KINDS, counts.sum() / 8):
            steps.append(partial(_exceeds, row, highest[:-1] / 2 + lowest[1:] / 2))
        elif place < _MOST_BINNED_ROWS:
            parts.append(partial(_ramps, row, _knots(runs[row], tolerance, _BIN_EDGES)[0]))
            atoms = np.argsort(-counts, kind="stable")[:4]
            atoms = atoms[counts[atoms] > max(4, counts.sum() / 50)]
            ends = lowest[atoms], highest[atoms]
            below, above = ends[0] - tolerance.at(ends[0]), ends[1] + tolerance.at(ends[1])
            parts.append(partial(_between, row, below, above))
        if counts.sum() < runs.shape[1]:
            parts.append(partial(_not_finite, row))
    if np.ptp(runs[STRUCTURE_ROW]):
        parts.append(_commonest(lambda releases: releases[STRUCTURE_ROW], runs))
    if len(steps) > 1:
        joined = steps[:_MOST_JOINED_ROWS]
        parts.append(
            _commonest(lambda x: cell_codes([each(x).sum(axis=0) for each in joined]), runs)
        )
    parts += steps
    return (lambda x: np.concatenate([part(x) for part in parts], dtype=float)) if parts else None


def _knots(
    values: np.ndarray, tolerance: Tolerance, levels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return quantiles that lie far more than rounding apart, and the middle rank of each."""
    ordered = np.sort(values[np.abs(values) < 1e100])
    if not ordered.size:
        return ordered, ordered
    knots = ordered[(levels * ordered.size).astype(int)]
    knots = knots[
        np.diff(knots, prepend=-np.inf) > _GENTLE * tolerance._replace(most=np.inf).at(knots)
    ]
    first, last = np.searchsorted(ordered, knots), np.searchsorted(ordered, knots, "right")
    return knots, (first + last) / (2 * ordered.size)


def _ramps(row: int, knots: np.ndarray, releases: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        rising = (releases[row] - knots[:-1, None]) / np.diff(knots)[:, None]
    return np.fmin(np.fmax(rising, 0.0), 1.0)


def _exceeds(row: int, edges: np.ndarray, releases: np.ndarray) -> np.ndarray:
    return releases[row] > edges[:, None]


def _between(row: int, below: np.ndarray, above: np.ndarray, releases: np.ndarray) -> np.ndarray:
    return (releases[row] >= below[:, None]) & (releases[row] <= above[:, None])


def _not_finite(row: int, releases: np.ndarray) -> np.ndarray:
    values = releases[row]
    return np.array([np.isnan(values), values == np.inf, values == -np.inf])


def _commonest(label: Callable[[np.ndarray], np.ndarray], runs: np.ndarray) -> _Features:
    """Indicate each of the labels that these runs have most often."""
    labels, counts = np.unique(label(runs), return_counts=True)
    common = labels[np.argsort(-counts, kind="stable")[:_MOST_OUTCOMES], None]
    return lambda releases: label(releases) == common
