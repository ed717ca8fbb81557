"""From a table's text to rows of cells."""

import contextlib
import csv
import io
import itertools
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from auditor.spec.tables.columns import Field, count_named
from auditor.spec.tables.text import TableError

# Commas come last: they also turn up inside the numbers of a file that uses another delimiter.
_DELIMITERS = "\t;|,"
NO_DELIMITER = "\x1f"
HEAD_ROWS = 100
_LIMIT_LOCK = threading.Lock()


class Row(NamedTuple):
    number: int
    cells: list[str]
    has_stray_quote: bool = False
    spans_lines: bool = False

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def split_lines(text: str) -> tuple[list[str], str | None]:
    """The lines, and the delimiter if a first line such as `sep=;` declares it."""
    lines = io.StringIO(text, newline="").readlines()
    declared = lines and re.fullmatch(r'"?sep=([^"\r\n])"?[,;\s]*', lines[0], re.I)
    return (["\n", *lines[1:]], declared[1]) if declared else (lines, None)


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    """The csv module has one limit for the whole process, so it is put back."""
    with _LIMIT_LOCK:
        limit = csv.field_size_limit(2**31 - 1)
        try:
            yield
        finally:
            csv.field_size_limit(limit)


def split_rows(lines: Sequence[str], delimiter: str, most: int | None = None) -> list[Row]:
    """The rows that are not empty. A line break between quotes starts no new row."""
    with _cells_of_any_length():
        return list(itertools.islice(_rows(lines, delimiter), most))


def _rows(lines: Sequence[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    mark = re.escape(delimiter)
    padding = re.compile(rf'"[^\S\r\n{mark}]++(?=[{mark}\r\n]|$)')
    start = 0
    for number, cells in enumerate(reader, 1):
        spanned, start = lines[start : reader.line_num], reader.line_num
        text, is_stray = "".join(spanned), False
        if '"' in text:
            try:  # Only strict mode notices, but it would also refuse spaces after a quote.
                next(csv.reader([padding.sub('"', text)], reader.dialect, strict=True))
            except csv.Error:
                is_stray = True
        stripped = list(map(str.strip, cells))
        # pandas writes "" for a missing value in a single column.
        if any(stripped) or is_stray or text.strip() == '""':
            yield Row(number, stripped, is_stray, len(spanned) > 1)


def refuse_stray_quotes(rows: Iterable[Row]) -> None:
    """A lenient reader would take `"1"5` for 15, and let an open quote swallow the rows below."""
    for row in rows:
        if row.has_stray_quote:
            raise TableError(
                'a cell here has text after its closing quote, as in "1"5, or opens a quote (") '
                "that it does not close. Put quotes around the whole cell and double those inside "
                "it, or remove them.",
                row.number,
            )


def usual_width(rows: Iterable[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def find_delimiter(lines: Sequence[str], fields: Sequence[Field]) -> str:
    """The one that reveals the most wanted names, and then the most rows of one width."""

    def merit(delimiter: str) -> tuple[int, int]:
        # A stray quote is reported later, if this delimiter wins on the other rows.
        head = split_rows(lines, delimiter, HEAD_ROWS)
        rows = [row for row in head if not (row.has_stray_quote and row.spans_lines)]
        width = usual_width(rows)
        named = max((count_named(fields, row.cells) for row in rows), default=0)
        return named, sum(len(row.cells) == width > 1 for row in rows)

    return max(_DELIMITERS, key=merit)
