"""Sums listed traces into the law of the release, for several datasets over one set of outcomes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from auditor.job import NotApplicable
from auditor.runtime.enumerating import Traces
from auditor.runtime.releases import padded
from auditor.search.events import Axis, Entry, cell_codes
from auditor.search.rounding import Rounding, clusters

_MOST_CELLS = 30_000_000


class Laws(NamedTuple):
    axes: tuple[Axis, ...]
    # One row of bins for each outcome.
    cells: np.ndarray
    # By dataset and outcome.
    log_mass: np.ndarray
    log_mass_high: np.ndarray


def laws_of(listed: Sequence[Traces], rounding: Rounding) -> Laws:
    """Outputs within `rounding` of each other are one outcome."""
    releases = np.concatenate(
        padded([t.releases.reshape(len(t.releases), -1) for t in listed]), axis=1
    )
    traces_each = np.concatenate([np.full(len(t.log_mass), t.log_mass.shape[1]) for t in listed])
    owners = np.repeat(np.arange(traces_each.size), traces_each)

    axes = []
    for row in np.flatnonzero((releases != releases[:, :1]).any(axis=1)).tolist() or [
        len(releases) - 1
    ]:
        tolerance = rounding.of(releases[row])
        lowest, highest, _ = clusters(np.unique(releases[row]), tolerance)
        axes.append(Axis.around(Entry(row), tolerance, lowest, highest))
    bins = [axis.bins(releases) for axis in axes]
    _, first, outcomes = np.unique(cell_codes(bins), return_index=True, return_inverse=True)
    shape = traces_each.size, first.size
    if shape[0] * shape[1] > _MOST_CELLS:
        raise NotApplicable("it has too many different outputs to list")
    places = owners * first.size + outcomes

    def summed(log_masses: np.ndarray) -> np.ndarray:
        largest = np.full(shape[0] * shape[1], -1e300)
        np.maximum.at(largest, places, log_masses)
        with np.errstate(divide="ignore"):
            total = np.log(np.bincount(places, np.exp(log_masses - largest[places]), largest.size))
        return (largest + total).reshape(shape)

    return Laws(
        tuple(axes),
        np.column_stack([along_axis[first] for along_axis in bins]),
        summed(np.concatenate([t.log_mass.ravel() for t in listed])),
        summed(np.concatenate([t.log_mass_high.ravel() for t in listed])),
    )
