"""Defines events, which are frozen functions of a release.

A statistic maps each run to a number, an axis cuts one statistic into bins, and an event gives a
score to some cells of the grid that its axes span. All of them read a matrix of releases, which has
one column for each run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from auditor.core.releases import STRUCTURE_ROW, STRUCTURES_BY_CODE, Structure
from auditor.core.rounding import Tolerance
from auditor.stats.tilting import StepScores

READINGS = ("fact", "named", "among", "facts", "numbers")

_LARGEST = np.finfo(float).max
_COMPARISONS_AT_ONCE, _STEPS_AT_ONCE = 2**22, 2**17


@dataclass(frozen=True)
class Entry:
    """This statistic is one row of the release: the structure's code, or a released number."""

    row: int

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        if self.row < len(releases):
            return releases[self.row]
        return np.full(releases.shape[1], np.nan)

    def as_data(self) -> dict[str, Any]:
        if self.row == STRUCTURE_ROW:
            return {"kind": "form"}
        return {"kind": "entry", "entry": self.row - 1}


@dataclass(frozen=True, eq=False)
class Linear:
    """This statistic is a weighted sum of some rows of the release."""

    rows: np.ndarray
    weights: np.ndarray

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore", over="ignore"):
            return np.einsum("i,ij->j", self.weights, _rows(releases, self.rows))

    def as_data(self) -> dict[str, Any]:
        return {
            "kind": "linear",
            "entries": (self.rows - 1).tolist(),
            "weights": self.weights.tolist(),
        }


@dataclass(frozen=True, eq=False)
class Additive:
    """This statistic sums one piecewise-linear function for each row. A NaN adds nothing."""

    rows: np.ndarray
    knots: Sequence[np.ndarray]
    levels: Sequence[np.ndarray]

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        total = np.zeros(releases.shape[1])
        for values, knots, levels in zip(
            _rows(releases, self.rows), self.knots, self.levels, strict=True
        ):
            term = np.interp(values, knots, levels)
            total += np.where(np.isnan(term), 0.0, term)
        return total

    def as_data(self) -> dict[str, Any]:
        return {
            "kind": "additive",
            "entries": (self.rows - 1).tolist(),
            "knots": [knots.tolist() for knots in self.knots],
            "levels": [levels.tolist() for levels in self.levels],
        }


@dataclass(frozen=True, eq=False)
class Nearness:
    """This statistic is how much nearer some rows are to one centre than to another."""

    rows: np.ndarray
    # The first of its two rows is the centre that scores higher.
    centres: np.ndarray
    # Each row is measured in its own unit.
    units: np.ndarray

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        values = _rows(releases, self.rows) / self.units[:, None]
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = (values - (centre / self.units)[:, None] for centre in self.centres)
            to_first, to_second = (np.sqrt(np.einsum("ij,ij->j", gap, gap)) for gap in gaps)
            return to_second - to_first

    def as_data(self) -> dict[str, Any]:
        return {
            "kind": "nearness",
            "entries": (self.rows - 1).tolist(),
            "ends": self.centres.tolist(),
            "units": self.units.tolist(),
        }


@dataclass(frozen=True, eq=False)
class Stepwise:
    """This statistic sums log likelihood ratios, each of one linear function of the release."""

    # Each step has one row here, with a weight for every row of the release.
    directions: sparse.csr_array
    centres: np.ndarray
    scores: StepScores

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        steps, width = self.directions.shape
        rows = releases if len(releases) == width else _rows(releases, np.arange(width))
        parts = np.array_split(rows, 1 + steps * rows.shape[1] // _STEPS_AT_ONCE, axis=1)
        totals = [self.scores.total(self.directions @ x - self.centres[:, None]) for x in parts]
        return self.scores.unit * np.concatenate(totals)

    def as_data(self) -> dict[str, Any]:
        ends, scores = self.directions.indptr[1:-1], self.scores
        return {
            "kind": "stepwise",
            "entries": [rows.tolist() for rows in np.split(self.directions.indices - 1, ends)],
            "weights": [weights.tolist() for weights in np.split(self.directions.data, ends)],
            "centres": self.centres.tolist(),
            "rates": scores.rates.tolist(),
            "shifts": scores.shifts.tolist(),
            "unit": scores.unit,
        }


@dataclass(frozen=True)
class Feature:
    """This statistic reads a black box's output by name or by value, and not by position.

    Where keys come and go, a position means something else in each run. `reading` is one of these:

    - fact: 1 if the fact `name` is true of the output, or else 0;
    - named: the entry at `number` of the array `name`, or NaN if there is none;
    - among: how many entries equal `number`;
    - facts, numbers: how many of these the output has.
    """

    reading: str
    name: str = ""
    number: int = 0

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        if self.reading == "among":
            return (releases[1:] == self.number).sum(axis=0).astype(float)
        codes, places = np.unique(releases[STRUCTURE_ROW], return_inverse=True)
        by_structure: Callable[[Structure], int] = {
            "fact": lambda structure: self.name in structure.facts,
            "named": self._row,
            "facts": lambda structure: len(structure.facts),
            "numbers": lambda structure: structure.rows - 1,
        }[self.reading]
        by_code = [by_structure(STRUCTURES_BY_CODE[code]) for code in codes.tolist()]
        found = np.array(by_code, int)[places]
        if self.reading != "named":
            return found.astype(float)
        return np.where(found > 0, releases[found, np.arange(found.size)], np.nan)

    def _row(self, structure: Structure) -> int:
        """Return the row of the named entry in this structure, or 0 if it has none."""
        span = structure.spans_by_name.get(self.name, range(0))
        return span[self.number] if self.number < len(span) else 0

    @property
    def label(self) -> str:
        return {
            "fact": self.name,
            "named": f"{self.name}.flat[{self.number}]" if self.number else self.name,
            "among": f"the number of entries that equal {self.number}",
            "facts": "the number of keys and strings",
            "numbers": "the number of entries",
        }[self.reading]

    def as_data(self) -> dict[str, Any]:
        return {
            "kind": "feature",
            "reading": self.reading,
            "name": self.name,
            "number": self.number,
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> "Feature":
        feature = cls(data["reading"], str(data["name"]), int(data["number"]))
        if feature.reading not in READINGS or (feature.reading == "named" and feature.number < 0):
            raise ValueError("a feature has an unknown reading, or a place below 0")
        return feature


Statistic = Entry | Linear | Additive | Nearness | Stepwise | Feature


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis cuts a statistic into bins.

    In order, the bins hold −inf, the finite interval that ends at each edge and includes it, the
    finite values above the last edge, +inf, and NaN.
    """

    statistic: Statistic
    edges: np.ndarray
    # An atom is a value that recurs. The edges just below and above it are mapped to it.
    atoms: Mapping[float, float] = field(default_factory=dict)

    @classmethod
    def around(
        cls,
        statistic: Statistic,
        tolerance: Tolerance,
        lowest: np.ndarray,
        highest: np.ndarray,
        cuts: Sequence[float] | np.ndarray = (),
    ) -> "Axis":
        """Put edges on both sides of each atom and just after each cut, clear of rounding error.

        Each atom is a cluster of values, which runs from `lowest` to `highest`.
        """
        below, above = lowest - tolerance.at(lowest), highest + tolerance.at(highest)
        after = np.asarray(cuts) + tolerance.at(np.asarray(cuts))
        return cls.between(statistic, below, above, lowest, after)

    @classmethod
    def between(
        cls,
        statistic: Statistic,
        below: np.ndarray,
        above: np.ndarray,
        lowest: np.ndarray,
        after: Sequence[float] | np.ndarray = (),
    ) -> "Axis":
        """Put edges at `below`, `above` and `after`. The first two enclose the atoms `lowest`."""
        values = np.where((below < 0) & (above > 0), 0.0, lowest).tolist()
        atoms = dict(zip([*below.tolist(), *above.tolist()], values * 2, strict=True))
        return cls(statistic, np.unique(np.concatenate([below, above, after])), atoms)

    @property
    def bin_count(self) -> int:
        return self.edges.size + 4

    def numbered_bins(self) -> "Event":
        """Return the score function that gives each bin its own number."""
        numbers = np.arange(1, self.bin_count)
        return Event((self,), numbers[:, None], numbers.astype(float))

    @cached_property
    def _all_edges(self) -> np.ndarray:
        return np.concatenate(
            [[-_LARGEST], self.edges.clip(-_LARGEST, _LARGEST), [_LARGEST, np.inf]]
        )

    def bins(self, releases: np.ndarray) -> np.ndarray:
        """Return the number of each run's bin."""
        values = self.statistic(releases)
        if self.edges.size > 100:
            return np.searchsorted(self._all_edges, values)
        # Comparisons are several times faster than a binary search. Threads queue for the GIL after
        # every call, so one call takes many edges.
        bins = np.full(values.shape, self._all_edges.size, np.uint8)
        step = max(1, _COMPARISONS_AT_ONCE // max(values.size, 1))
        for start in range(0, self._all_edges.size, step):
            is_below = values <= self._all_edges[start : start + step, None]
            bins -= is_below.view(np.uint8).sum(axis=0, dtype=np.uint8)
        return bins.astype(int)


@dataclass(frozen=True, eq=False)
class Event:
    """An event gives each listed cell a score, and all other outputs a score of 0.

    If all the listed cells score 1, it is a set of outputs. Otherwise it is a score function.
    """

    axes: tuple[Axis, ...]
    # Each cell is a row, which holds its bin on every axis.
    cells: np.ndarray
    scores: np.ndarray

    @property
    def all_scores(self) -> np.ndarray:
        return np.append(self.scores, 0.0)

    @property
    def is_set(self) -> bool:
        return bool(np.all(self.scores == 1))

    def cell_of(self, releases: np.ndarray) -> np.ndarray:
        """Return the index of each run's cell in `all_scores`. The last is for unlisted cells."""
        bins = [axis.bins(releases) for axis in self.axes]
        if len(self.axes) == 1:
            table = np.full(self.axes[0].bin_count, len(self.cells))
            table[self.cells[:, 0]] = np.arange(len(self.cells))
            return table.take(bins[0])
        codes = cell_codes(self.cells.T)
        order = np.argsort(codes)
        return np.append(order, len(order))[positions(codes[order], cell_codes(bins))]

    def simplified(self) -> "Event":
        """Return the same event without the edges between equal scores, if it has one axis."""
        if len(self.axes) > 1:
            return self
        (axis,) = self.axes
        scores = np.zeros(axis.bin_count)
        scores[self.cells[:, 0]] = self.scores
        divides = np.diff(scores[1:-2]) != 0
        scores = scores[np.concatenate([[True, True], divides, [True, True]])]
        cells = np.flatnonzero(scores)
        if not cells.size:
            return self
        return Event((replace(axis, edges=axis.edges[divides]),), cells[:, None], scores[cells])


def cell_codes(bins: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Hash each combination of bins to 64 bits. `bins` has one row for each axis."""
    codes = np.zeros(len(bins[0]), np.uint64)
    for along_axis in bins:
        codes = (codes + along_axis.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        codes ^= codes >> np.uint64(29)
    return codes


def positions(known: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return each code's index among the sorted `known` codes, or `known.size` if it is absent."""
    found = np.minimum(np.searchsorted(known, codes), known.size - 1)
    return np.where(known[found] == codes, found, known.size)


def _rows(releases: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Select rows of the releases, with NaN for any row that they lack."""
    picked = releases[np.minimum(rows, len(releases) - 1)]
    picked[rows >= len(releases)] = np.nan
    return picked
