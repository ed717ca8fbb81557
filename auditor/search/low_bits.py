"""Searches for events on the low bits of a float, which the real-number search rounds away.

Adding noise to a nonzero number leaves a multiple of that number's spacing, even where the sum is
tiny, and adding it to 0 does not (Haney, Desfontaines, Hartman, Shrestha and Hay 2022). Samplers
also leave gaps of their own (Mironov 2012). Both show in the place of the lowest bit that is set.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from auditor.core.releases import Structure

_MANTISSA = 53
# Exponents of doubles, and of their lowest bits, fit in this many places.
_PLACES, _LOWEST = 4096, -1200
_MOST_ROWS = 16


class BitEvent(NamedTuple):
    """This event says that the lowest set bit of `factor` times an entry is in certain places.

    With `by_size`, each place is paired with the exponent of that product.
    """

    row: int
    factor: float
    by_size: bool
    cells: np.ndarray

    def cells_of(self, releases: np.ndarray) -> np.ndarray:
        """Return each run's cell, or −1 if its entry is missing, zero or not finite."""
        if self.row >= len(releases):
            return np.full(releases.shape[1], -1)
        with np.errstate(over="ignore"):
            values = self.factor * releases[self.row]
        has_bits = np.isfinite(values) & (values != 0)
        fraction, exponent = np.frexp(np.where(has_bits, np.abs(values), 1.0))
        mantissa = np.ldexp(fraction, _MANTISSA).astype(np.int64)
        lowest = exponent - _MANTISSA + np.frexp(mantissa & -mantissa)[1] - 1
        cells = lowest - _LOWEST
        if self.by_size:
            cells += _PLACES * (exponent - _LOWEST)
        return np.where(has_bits, cells, -1)

    def hits(self, releases: np.ndarray) -> int:
        return int(np.isin(self.cells_of(releases), self.cells).sum())

    def running_counts(self, releases: np.ndarray) -> np.ndarray:
        """Count the runs in the first cell, in the first two cells, and so on."""
        return _counts(self.cells, self.cells_of(releases)).cumsum()

    def as_data(self, structure: Structure) -> dict[str, Any]:
        sizes, places = (part + _LOWEST for part in np.divmod(self.cells, _PLACES))
        entry = structure.label(self.row) + (f" × {self.factor:g}" if self.factor != 1 else "")
        which = f"{self.cells.size:,} places" if self.cells.size > 1 else "one place"
        return {
            "description": f"the lowest set bit of {entry} is in {which}, from 2^{places.min()} to "
            f"2^{places.max()}" + (", given its size" if self.by_size else ""),
            "row": self.row,
            "factor": self.factor,
            "lowest_bits": places.tolist(),
            "exponents": sizes.tolist() if self.by_size else None,
        }


def bit_events(on_a: np.ndarray, on_b: np.ndarray, factors: set[float]) -> Iterator[BitEvent]:
    """Yield an event for each way to read the bits, with the cells seen on a by falling odds.

    `factors` may undo a division that followed the noise, and scrambled its bits.
    """
    is_fractional = [np.any(np.isfinite(row) & (row != np.round(row))) for row in on_a]
    rows = np.flatnonzero(is_fractional)[:_MOST_ROWS].tolist()
    for row, factor, by_size in itertools.product(rows, sorted(factors), (False, True)):
        reading = BitEvent(row, factor, by_size, np.zeros(0, int))
        seen = reading.cells_of(on_a)
        cells, in_a = np.unique(seen[seen >= 0], return_counts=True)
        odds = in_a / (_counts(cells, reading.cells_of(on_b)) + 1)
        yield reading._replace(cells=cells[np.argsort(-odds, kind="stable")])


def _counts(cells: np.ndarray, seen: np.ndarray) -> np.ndarray:
    ordered = np.sort(seen)
    return np.searchsorted(ordered, cells, "right") - np.searchsorted(ordered, cells)
