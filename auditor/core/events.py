"""Frozen partitions of the outputs: a few statistics of the release, each cut into bins.

Where keys come and go, an entry's place means something else in each run.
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
class Feature:
    """By `reading`, one of:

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
        found = np.array([by_structure(STRUCTURES_BY_CODE[code]) for code in codes.tolist()], int)[
            places
        ]
        if self.reading != "named":
            return found.astype(float)
        return np.where(found > 0, releases[found, np.arange(found.size)], np.nan)

    def _row(self, structure: Structure) -> int:
        """0 if there is none."""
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


def _rows(releases: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """An entry that these outputs lack reads as NaN."""
    picked = releases[np.minimum(rows, len(releases) - 1)]
    picked[rows >= len(releases)] = np.nan
    return picked


@dataclass(frozen=True)
class Entry:
    """One row: the form's code, or a released number."""

    row: int

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        return (
            releases[self.row]
            if self.row < len(releases)
            else _rows(releases, np.array([self.row]))[0]
        )

    def as_data(self) -> dict[str, Any]:
        return (
            {"kind": "form"}
            if self.row == STRUCTURE_ROW
            else {"kind": "entry", "entry": self.row - 1}
        )


@dataclass(frozen=True, eq=False)
class Linear:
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
    """A sum of piecewise-linear functions, one for each row. NaN adds nothing."""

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
class Stepwise:
    """A sum of scores, each of one linear function of the release."""

    # For each step, a weight on every row.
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


Statistic = Entry | Linear | Additive | Stepwise | Feature


@dataclass(frozen=True, eq=False)
class Axis:
    """A statistic's bins: −inf, the intervals that end at each edge and one more, +inf, NaN."""

    statistic: Statistic
    edges: np.ndarray
    # The single value that an edge lies just above or below, where there is one.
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
        """Edges on both sides of each atom, and after each cut, clear of rounding error."""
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
        """Edges `below` and `above` each atom, whose least value is given, and further ones."""
        values = np.where((below < 0) & (above > 0), 0.0, lowest).tolist()
        atoms = dict(zip([*below.tolist(), *above.tolist()], values * 2, strict=True))
        return cls(statistic, np.unique(np.concatenate([below, above, after])), atoms)

    @property
    def bin_count(self) -> int:
        return self.edges.size + 4

    def numbered_bins(self) -> "Event":
        """The function that scores each bin by its number."""
        numbers = np.arange(1, self.bin_count)
        return Event((self,), numbers[:, None], numbers.astype(float))

    @cached_property
    def _all_edges(self) -> np.ndarray:
        return np.concatenate(
            [[-_LARGEST], self.edges.clip(-_LARGEST, _LARGEST), [_LARGEST, np.inf]]
        )

    def bins(self, releases: np.ndarray) -> np.ndarray:
        values = self.statistic(releases)
        if self.edges.size > 100:
            return np.searchsorted(self._all_edges, values)
        # Several times faster than a binary search. Threads queue for the GIL after every call,
        # so one call takes many edges.
        bins = np.full(values.shape, self._all_edges.size, np.uint8)
        step = max(1, _COMPARISONS_AT_ONCE // max(values.size, 1))
        for start in range(0, self._all_edges.size, step):
            is_below = values <= self._all_edges[start : start + step, None]
            bins -= is_below.view(np.uint8).sum(axis=0, dtype=np.uint8)
        return bins.astype(int)


def cell_codes(bins: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """One 64-bit hash for each combination of bins, given by axis."""
    codes = np.zeros(len(bins[0]), np.uint64)
    for along_axis in bins:
        codes = (codes + along_axis.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        codes ^= codes >> np.uint64(29)
    return codes


def positions(known: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Where each code stands among the sorted known ones, or one past the end."""
    found = np.minimum(np.searchsorted(known, codes), known.size - 1)
    return np.where(known[found] == codes, found, known.size)


@dataclass(frozen=True, eq=False)
class Event:
    """Listed cells with a score each; all other outputs score 0. A set of outputs scores 1."""

    axes: tuple[Axis, ...]
    # One row of bins for each cell.
    cells: np.ndarray
    scores: np.ndarray

    @property
    def all_scores(self) -> np.ndarray:
        return np.append(self.scores, 0.0)

    @property
    def is_set(self) -> bool:
        return bool(np.all(self.scores == 1))

    def cell_of(self, releases: np.ndarray) -> np.ndarray:
        """For each run, its place in `all_scores`."""
        bins = [axis.bins(releases) for axis in self.axes]
        if len(self.axes) == 1:
            table = np.full(self.axes[0].bin_count, len(self.cells))
            table[self.cells[:, 0]] = np.arange(len(self.cells))
            return table.take(bins[0])
        codes = cell_codes(self.cells.T)
        order = np.argsort(codes)
        return np.append(order, len(order))[positions(codes[order], cell_codes(bins))]

    def simplified(self) -> "Event":
        """The same event, without the edges of a single axis that divide nothing."""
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
