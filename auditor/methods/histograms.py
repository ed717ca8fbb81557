"""Reduces two laws to a report's `distributions`, which has a small, fixed size.

No bound rests on anything here.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from auditor.core.rounding import Tolerance, clusters
from auditor.report.model import Fields
from auditor.spec.datasets import format_value

_BINS, _MOST_POINTS, _MOST_NAMED = 44, 48, 8
# The mass that may lie beyond either end of the picture, and for heavy tails the farthest that an
# end lies from a quartile, in interquartile ranges.
_TAIL, _FARTHEST = 0.002, 4.0
# A value with this much mass, among continuous ones, is an outcome of its own.
_LEAST_ATOM, _MOST_ATOMS = 0.01, 4
_MOST_MERGED = 2000
_HUGE = 1e150


class Masses(NamedTuple):
    """These are each output's probabilities on the two datasets, and whether it is in the event."""

    a: np.ndarray
    b: np.ndarray
    inside: np.ndarray

    def take(self, which: np.ndarray) -> "Masses":
        return Masses(self.a[which], self.b[which], self.inside[which])

    def grouped(self, groups: np.ndarray) -> tuple[np.ndarray, "Masses"]:
        """Return one output of each group, and its masses. The event may divide a group in two."""
        _, first, places = np.unique(
            2 * groups + self.inside, return_index=True, return_inverse=True
        )
        a, b = (np.bincount(places, side, first.size) for side in (self.a, self.b))
        return first, Masses(a, b, self.inside[first])

    def total(self, which: np.ndarray | int) -> Fields:
        a, b = (float(f"{side[which].sum():.6g}") for side in (self.a, self.b))
        return Fields(a=a, b=b, in_event=bool(self.inside[which].any()))


def of_outcomes(masses: Masses, label: Callable[[int], str]) -> Fields:
    """Name the likeliest outcomes in the event and outside it, and pool the rest."""
    likelier = np.maximum(masses.a, masses.b)
    order = np.argsort(-likelier, kind="stable")[: np.count_nonzero(likelier)]
    inside, outside = order[masses.inside[order]], order[~masses.inside[order]]
    outcomes = []
    for own, others in ((inside, outside), (outside, inside)):
        room = max(_MOST_NAMED // 2, _MOST_NAMED - others.size)
        named, rest = np.split(own, [room if own.size <= room else room - 1])
        outcomes += [Fields(label=label(int(k)), **masses.total(k)) for k in np.sort(named)]
        if rest.size:
            text = "all other outputs" + " in the event" * (own is inside)
            outcomes.append(Fields(label=text, **masses.total(rest)))
    return Fields(axis=None, bins=[], outcomes=outcomes)


def of_numbers(
    name: str,
    values: np.ndarray,
    masses: Masses,
    tolerance: Tolerance,
    *,
    cuts: np.ndarray | None = None,
    is_listed: bool = False,
) -> Fields:
    """Bin a statistic's values. Unless they are listed, they are a sample in which atoms recur.

    `cuts` are where the event starts and ends, if that is known better than the values show it.
    """
    is_possible = masses.a + masses.b > 0
    values, masses = values[is_possible], masses.take(is_possible)
    count = _bin_count(masses)
    distinct, places, times = np.unique(values, return_inverse=True, return_counts=True)
    is_discrete = is_listed or 4 * distinct.size <= values.size
    if is_discrete and distinct.size <= _MOST_MERGED:
        lowest = clusters(distinct, tolerance).lowest
        tidy = np.where(np.abs(lowest) < tolerance.absolute, 0.0, lowest)
        is_finite = np.isfinite(distinct)
        distinct[is_finite] = tidy[np.searchsorted(lowest, distinct[is_finite], "right") - 1]
        values, places = distinct[places], np.unique(distinct, return_inverse=True)[1][places]
    first, masses = masses.grouped(places)
    values, times = values[first], times[places[first]]

    is_apart = ~np.isfinite(values)
    if is_discrete and values.size <= _MOST_NAMED:
        is_apart[:] = True
    elif not is_discrete:
        heights = np.maximum(masses.a, masses.b) * (times > 2 + times.sum() / 1000)
        heaviest = np.argsort(-heights)[:_MOST_ATOMS]
        is_apart[heaviest[heights[heaviest] > _LEAST_ATOM]] = True
    apart, rest = values[is_apart], values[~is_apart]
    found = of_outcomes(masses.take(is_apart), lambda k: _equation(name, float(apart[k])))
    if rest.size:
        found.update(axis=name, bins=_bins(rest, masses.take(~is_apart), cuts, count, is_discrete))
    return found


def of_cells(name: str, edges: np.ndarray, masses: Masses) -> Fields:
    """Coarsen a fine partition of the line, with a cell below the first edge and one above each."""
    ends = np.concatenate([edges[:1], edges, edges[-1:]])
    middles = ends[:-1] / 2 + ends[1:] / 2
    middles[-1] = np.nextafter(edges[-1], np.inf)
    cuts = edges[np.diff(masses.inside)]
    chosen = _nearest(edges, _edges(middles, masses, cuts, _BINS))
    return Fields(axis=name, bins=_binned(middles, masses, chosen), outcomes=[])


def _equation(name: str, value: float) -> str:
    return f"{name} is NaN or missing" if np.isnan(value) else f"{name} = {format_value(value)}"


def _bins(
    values: np.ndarray, masses: Masses, cuts: np.ndarray | None, count: int, is_discrete: bool
) -> list[Fields]:
    """Bin values that are finite and sorted."""
    between = values[:-1] / 2 + values[1:] / 2
    if cuts is None or is_discrete:
        cuts = between[np.diff(masses.inside)]
    if not is_discrete or values.size == 1:
        return _binned(values, masses, _edges(values, masses, cuts, count))
    low, high = _extent(values, masses)
    is_shown = (values >= low) & (values <= high)
    if is_shown.sum() > _MOST_POINTS:  # An edge through a lattice would make the bars uneven.
        return _binned(values, masses, _nearest(between, _edges(values, masses, cuts, _BINS)))
    bins = _binned(values[~is_shown], masses.take(~is_shown), np.array([low, high]))
    bins += [
        Fields(low=float(values[k]), high=float(values[k]), **masses.total(k))
        for k in np.flatnonzero(is_shown).tolist()
    ]
    return sorted(bins, key=lambda each: (each.low, each.high))


def _extent(values: np.ndarray, masses: Masses) -> tuple[float, float]:
    """Choose a range that covers the bulk of each law, and of the event however rare it is."""
    values, ends = values.clip(-_HUGE, _HUGE), []
    for mass in (masses.a, masses.b, masses.a * masses.inside):
        if mass.any():
            places = np.searchsorted(mass.cumsum() / mass.sum(), [_TAIL, 0.25, 0.75, 1 - _TAIL])
            least, lower, upper, most = values[places]
            reach = _FARTHEST * (upper - lower) or np.inf
            ends += [max(least, lower - reach), min(most, upper + reach)]
    return float(min(ends)), float(max(ends))


def _bin_count(masses: Masses) -> int:
    """Apply Rice's rule to the effective size of the smaller sample."""
    sizes = (side.sum() ** 2 / (side @ side) for side in (masses.a, masses.b) if side.any())
    return min(_BINS, round(2 * min(sizes) ** (1 / 3)))


def _edges(values: np.ndarray, masses: Masses, cuts: np.ndarray, count: int) -> np.ndarray:
    """Space edges about evenly, with one at each cut that leaves no sliver."""
    low, high = _extent(values, masses)
    margin = 0.03 * (high - low)
    low, high = np.clip([low - margin, high + margin], values[0], values[-1]).tolist()
    if high - low <= 1e-12 * abs(high) + 1 / _HUGE:  # No density could be read off.
        return np.array([high])
    stops, width = [np.nextafter(low, -np.inf)], (high - low) / count
    for cut in cuts[cuts < high - width / 20].tolist():
        if cut > stops[-1] + width / 20 and len(stops) < _BINS // 2:
            stops.append(cut)
    parts = (
        np.linspace(start, end, 1 + max(1, round((end - start) / width)))
        for start, end in pairwise([*stops, high])
    )
    return np.unique(np.concatenate(list(parts)))


def _nearest(allowed: np.ndarray, edges: np.ndarray) -> np.ndarray:
    places = np.interp(edges, allowed, np.arange(allowed.size))
    return np.unique(allowed[places.round().astype(int)])


def _binned(values: np.ndarray, masses: Masses, edges: np.ndarray) -> list[Fields]:
    """Return the bins that are not empty. Each includes its upper edge."""
    places, ends = np.searchsorted(edges, values), [-np.inf, *edges.tolist(), np.inf]
    first, masses = masses.grouped(places)
    return [
        Fields(low=ends[place], high=ends[place + 1], **masses.total(k))
        for k, place in enumerate(places[first].tolist())
        if masses.a[k] + masses.b[k] > 0
    ]
