"""Ranks the people of a per-person entry, and finds those whose loss is no number to rank by.

A loss that is infinite, huge or still growing only tells where the search stopped. Such people tie.
"""

import itertools
import math
from typing import NamedTuple

from auditor.report.losses import UNBOUNDED, in_words, notes_on_pairs
from auditor.report.model import Fields

INFINITE = "infinite"
# Figures that agree to this many digits are the same one, rounded in two ways.
_DIGITS = 9
_MOST_LISTED = 5


class Tie(NamedTuple):
    """These rows share a place in the ranking. Most ties hold only one."""

    rows: list[Fields]
    # These replace the figure, if it is infinite, huge or still growing.
    words: str | None

    def numbers(self, most: int = _MOST_LISTED) -> str:
        """List the first rows' numbers, and count the others."""
        listed = ", ".join(str(row.row) for row in self.rows[:most])
        return f"{listed} and {len(self.rows) - most:,} more" if self.rows[most:] else listed


def words_for_part(spread: Fields, field: str) -> str | None:
    """Return the words that replace a quantile over people, if it is infinite, huge or growing."""
    return _words(spread, spread[field], spread.maximum)


def _words(entry: Fields, value: float, highest: float) -> str | None:
    if value == math.inf:
        is_shown = entry.get("maximum_lower") == math.inf and "unreliable" not in entry
        return INFINITE if is_shown else UNBOUNDED
    notes = entry.get("notes", [])  # If anyone's loss is growing, the highest is.
    return in_words(value, notes if value >= highest else notes_on_pairs(value, notes))


def ranking(entry: Fields) -> list[Tie]:
    """Group an entry's rows by their estimates, highest first, and each group by row number."""
    known = (row for row in entry.get("rows", ()) if not math.isnan(row.estimate))
    rows = sorted(known, key=lambda row: -row.estimate)

    def words(row: Fields) -> str | None:
        return _words(entry, row.estimate, rows[0].estimate)

    def place(row: Fields) -> str | None:
        return None if words(row) else f"{row.estimate + 0.0:.{_DIGITS}g}"

    groups = (list(group) for _, group in itertools.groupby(rows, place))
    # The last of a group has the least loss, so its words hold for all of them.
    return [Tie(sorted(group, key=lambda row: row.row), words(group[-1])) for group in groups]


def who_is_measured(entry: Fields) -> str:
    if entry.people is None:
        return "the whole population"
    one, several = ("row", "rows")
    if entry.source != "dataset":
        one, several = "resampled person", "resampled people"
    return f"{entry.people:,} {one if entry.people == 1 else several}"


def without_spread(entry: Fields) -> str | None:
    """Say in one line that the loss has no figure for everyone, or for most if they have no rows.

    Return None if there are figures or rows to show.
    """
    if words := words_for_part(entry, "minimum"):
        return f"{words} for everyone"
    # A person who is replaced by their own like loses nothing, so a few may be finite.
    for field, share in (("percentile_25", "75%"), ("median", "half")):
        if "rows" not in entry and (words := words_for_part(entry, field)):
            return f"{words} for at least {share} of {who_is_measured(entry)}"
    return None
