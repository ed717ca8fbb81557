"""Sums listed traces into the law of the release, for several datasets over one set of outcomes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from auditor.errors import NotApplicable
from auditor.job import Stated
from auditor.runtime.enumerating import Traces
from auditor.runtime.releases import padded
from auditor.search.events import Axis, Entry, Event, cell_codes
from auditor.search.rounding import LEAST_ABSOLUTE, LEAST_RELATIVE, cap_for, capped
from auditor.spec.datasets import Dataset

_MOST_CELLS = 30_000_000


class Laws(NamedTuple):
    axes: tuple[Axis, ...]
    # One row of bins for each outcome.
    cells: np.ndarray
    # By dataset and outcome.
    log_mass: np.ndarray
    log_mass_high: np.ndarray
    # The rows in which some different numbers were taken for one.
    merged: tuple[int, ...]

    def stated(self, number: int, dataset: Dataset, ranked_by: np.ndarray | None = None) -> Stated:
        """The law of that dataset, with its outcomes in this order or else in their own."""
        order = np.lexsort(self.cells.T[::-1] if ranked_by is None else [ranked_by])
        event = Event(self.axes, self.cells[order], np.arange(1.0, order.size + 1))
        masses = np.append(np.exp(self.log_mass[number][order]), 0.0)
        return Stated(dataset, event.cell_of, event.all_scores, masses)


def laws_of(listed: Sequence[Traces], *, merges: bool = True) -> Laws:
    """If it `merges`, outputs that lie within their rounding errors of each other are one outcome.

    Merging can only lower a loss, so lower bounds come with it, and upper bounds without.
    """
    releases = np.concatenate(
        padded([t.releases.reshape(len(t.releases), -1) for t in listed]), axis=1
    )
    traces_each = np.concatenate([np.full(len(t.log_mass), t.log_mass.shape[1]) for t in listed])
    owners = np.repeat(np.arange(traces_each.size), traces_each)
    log_mass, log_mass_high = (
        np.concatenate([side.ravel() for side in sides])
        for sides in zip(*((t.log_mass, t.log_mass_high) for t in listed), strict=True)
    )

    axes, merged = [], []
    is_constant = (releases == releases[:, :1]).all(axis=1) | np.isnan(releases).all(axis=1)
    for row in np.flatnonzero(~is_constant).tolist() or [len(listed[0].releases) - 1]:
        errors = np.concatenate([t.errors_in(row).ravel() for t in listed]) if merges else None
        axis, has_merged = _axis(row, releases[row], errors)
        axes.append(axis)
        merged += [row] * has_merged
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

    cells = np.column_stack([along_axis[first] for along_axis in bins])
    return Laws(tuple(axes), cells, summed(log_mass), summed(log_mass_high), tuple(merged))


def _axis(row: int, values: np.ndarray, errors: np.ndarray | None) -> tuple[Axis, bool]:
    """A bin for each run of values whose errors overlap, and whether any holds several."""
    is_finite = np.isfinite(values)
    distinct, places = np.unique(values[is_finite], return_inverse=True)
    if errors is None:
        return Axis(Entry(row), distinct), False
    sizes = np.abs(distinct)
    reach = LEAST_RELATIVE * sizes + LEAST_ABSOLUTE
    np.maximum.at(reach, places, errors[is_finite])
    reach = capped(reach, sizes, cap_for(distinct))
    with np.errstate(over="ignore"):
        above = np.maximum.accumulate(distinct + reach)
        below = np.minimum.accumulate((distinct - reach)[::-1])[::-1]
    starts = np.flatnonzero(below > np.append(-np.inf, above[:-1]))
    ends = np.append(starts[1:], distinct.size)[: starts.size] - 1
    axis = Axis.between(Entry(row), below[starts], above[ends], distinct[starts])
    return axis, starts.size < distinct.size
