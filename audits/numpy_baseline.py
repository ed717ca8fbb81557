"""The benchmark's mechanisms in plain vectorised NumPy, and a count of a witness on them.

They share no code with the auditor, so they serve as a baseline for speed and as a check on it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from auditor.models.benchmark.rappor import FILTERS, LOWEST

# (answers, generator, runs) → one row of released numbers for each run
Sampler = Callable[[np.ndarray, Generator, int], np.ndarray]


def _laplace(scale: float) -> Sampler:
    return lambda x, rng, runs: x + rng.laplace(0, scale, (runs, x.size))


def _exponential(x: np.ndarray, rng: Generator, runs: int) -> np.ndarray:
    return x + rng.exponential(20, (runs, x.size))


def _across(reduce: Callable[..., np.ndarray], noisy: Sampler) -> Sampler:
    return lambda x, rng, runs: reduce(noisy(x, rng, runs), axis=1).reshape(runs, -1)


def _sparse_vector(
    threshold: float, scales: tuple[float, float], most: int | None, shows: float | None = None
) -> Sampler:
    """A hit also shows the compared value if `shows` is 0, or fresh noise of that scale."""

    def sample(x: np.ndarray, rng: Generator, runs: int) -> np.ndarray:
        noisy = _laplace(scales[1])(x, rng, runs) if scales[1] else x
        hits = noisy >= threshold + rng.laplace(0, scales[0], (runs, 1))
        if most is None:
            return hits
        outcomes = np.where(hits.cumsum(axis=1) - hits >= most, -1, hits)
        if shows is None:
            return outcomes
        values = _laplace(shows)(x, rng, runs) if shows else noisy
        return np.hstack([outcomes, np.where(outcomes == 1, values, 0.0)])

    return sample


def _truncated_geometric(x: np.ndarray, rng: Generator, runs: int) -> np.ndarray:
    up, down = rng.geometric(1 / 9, (2, runs, 1))
    return np.clip(x + up - down, 0, 5)


def _flipped(flip: float) -> Sampler:
    return lambda x, rng, runs: FILTERS[x[0] - LOWEST] ^ (rng.random((runs, 20)) < flip)


def _rappor(x: np.ndarray, rng: Generator, runs: int) -> np.ndarray:
    return _flipped(0.375)(x, rng, runs) ^ (rng.random((runs, 20)) < 0.45)


def _side_by_side(x: np.ndarray, rng: Generator, runs: int) -> np.ndarray:
    parts = _sparse_vector(1, (20, 40), 2, shows=0), _sparse_vector(1, (40, 40 / 3), 2)
    return np.hstack([part(x, rng, runs) for part in parts])


SAMPLERS: dict[str, Sampler] = {
    "laplace": _laplace(10),
    "truncated_geometric": _truncated_geometric,
    "noisy_hist_1": _laplace(10),
    "noisy_hist_2": _laplace(0.1),
    "report_noisy_max_1": _across(np.argmax, _laplace(20)),
    "report_noisy_max_2": _across(np.argmax, _exponential),
    "report_noisy_max_3": _across(np.max, _laplace(20)),
    "report_noisy_max_4": _across(np.max, _exponential),
    "svt_1": _sparse_vector(0.5, (20, 40), 1),
    "svt_2": _sparse_vector(1, (20, 40), 1),
    "svt_3": _sparse_vector(1, (20, 20), 1, shows=0),
    "svt_4": _sparse_vector(1, (40, 40 / 3), 1),
    "svt_5": _sparse_vector(1, (20, 0), None),
    "svt_6": _sparse_vector(1, (20, 20), None),
    "rappor": _rappor,
    "one_time_rappor": _flipped(0.475),
    "laplace_parallel": lambda x, rng, runs: x + rng.laplace(0, 200, (runs, 20)),
    "svt_34_parallel": _side_by_side,
    "prefix_sum": _across(np.cumsum, _laplace(10)),
    "numerical_svt": _sparse_vector(1, (30, 120), 2, shows=60),
}
# These find the noisy values that a release determines, since an event may read those.
_RECOVERIES = {"prefix_sum": lambda releases: np.diff(releases, prepend=0)}


def sampler_for(name: str, event: dict[str, Any]) -> Sampler:
    """Give the sampler of the values that `event` reads."""
    if "reads" not in event:
        return SAMPLERS[name]
    return lambda x, rng, runs: _RECOVERIES[name](SAMPLERS[name](x, rng, runs))


def in_event(event: dict[str, Any], releases: np.ndarray) -> np.ndarray:
    """Which finite releases, one per row, lie in an event as a report gives it."""
    cells = np.array(event["cells"])
    candidates, groups = np.arange(len(releases)), np.zeros(len(releases), int)
    cell_groups = np.zeros(len(cells), int)
    # Axis by axis, keep the runs whose bins so far are those of some cell.
    for axis, cell_bins in zip(event["axes"], cells.T, strict=True):
        bins = 1 + np.searchsorted(axis["edges"], statistic(axis, releases[candidates]))
        width = len(axis["edges"]) + 4
        known, cell_groups = np.unique(cell_groups * width + cell_bins, return_inverse=True)
        codes = groups * width + bins
        kept = np.isin(codes, known)
        candidates, groups = candidates[kept], np.searchsorted(known, codes[kept])
    return np.bincount(candidates, minlength=len(releases)) > 0


def statistic(axis: dict[str, Any], releases: np.ndarray) -> np.ndarray:
    if axis["kind"] == "entry":
        return releases[:, axis["entry"]]
    entries = releases[:, axis["entries"]]
    if axis["kind"] == "linear":
        return entries @ axis["weights"]
    return np.sum(list(map(np.interp, entries.T, axis["knots"], axis["levels"])), axis=0)
