"""From a table's text to rows of cells."""

import contextlib
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from auditor.spec.tables.columns import Field, count_named
from auditor.spec.tables.text import TableError

# Commas come last: they also turn up inside the numbers of a file that uses another delimiter.
_DELIMITERS = "\t;|,"
NO_DELIMITER = "\x1f"
HEAD_ROWS = 100


class Row(NamedTuple):
    number: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def split_lines(text: str) -> tuple[list[str], str | None]:
    """The lines, and the delimiter if a first line such as `sep=;` declares it."""
    lines = io.StringIO(text, newline="").readlines()
    declared = lines and re.fullmatch(r'"?sep=([^"\r\n])"?[,;\s]*', lines[0], re.I)
    return (["\n", *lines[1:]], declared[1]) if declared else (lines, None)


def split_rows(lines: Sequence[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not empty. A line break between quotes starts no new row."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = start = 0
    try:
        for cells in reader:
            if reader.line_num > start + 1:
                # A stray quote would swallow the rows below it, and only strict mode notices.
                spanned = lines[start : reader.line_num]
                list(csv.reader(spanned, reader.dialect, strict=True))
            number += 1
            cells = list(map(str.strip, cells))
            # pandas writes "" for a missing value in a single column.
            if any(cells) or lines[start].strip() == '""':
                yield Row(number, cells)
            start = reader.line_num
    except csv.Error:
        raise TableError(
            'a cell here is too long, or opens a quote (") that it does not close. '
            "Close the quote, or remove it.",
            number + 1,
        ) from None


def usual_width(rows: Iterable[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def find_delimiter(lines: Sequence[str], fields: Sequence[Field]) -> str:
    """The one that reveals the most wanted names, and then the most rows of one width."""

    def merit(delimiter: str) -> tuple[int, int]:
        rows: list[Row] = []
        # A bad quote is reported later, if this delimiter wins on the rows above it.
        with contextlib.suppress(TableError):
            rows.extend(itertools.islice(split_rows(lines, delimiter), HEAD_ROWS))
        width = usual_width(rows)
        named = max((count_named(fields, row.cells) for row in rows), default=0)
        return named, sum(len(row.cells) == width > 1 for row in rows)

    return max(_DELIMITERS, key=merit)
