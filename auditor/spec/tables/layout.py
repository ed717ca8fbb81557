"""The cells of a table that hold its records, in rows that line up with its header."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from auditor.spec.tables.columns import Field, folded, in_numeric_order, listed, match_columns
from auditor.spec.tables.dialect import (
    NO_DELIMITER,
    Row,
    find_delimiter,
    refuse_stray_quotes,
    split_lines,
    split_rows,
    usual_width,
)
from auditor.spec.tables.header import split_header
from auditor.spec.tables.numbers import parse_number
from auditor.spec.tables.text import TableError


class Layout(NamedTuple):
    delimiter: str
    header: Row | None
    rows: list[Row]
    positions: list[list[int]]  # Of each field's columns.

    def column_name(self, at: int) -> str:
        return repr(self.header.cells[at]) if self.header else str(at + 1)


def find_layout(text: str, fields: Sequence[Field], decimal: str | None) -> Layout:
    lines, declared = split_lines(text)
    delimiter = declared or find_delimiter(lines, fields)
    rows = split_rows(lines, delimiter)
    # A title may quote what it likes, as long as it swallows no other row.
    refuse_stray_quotes(row for row in rows if row.spans_lines)
    if not rows:
        raise TableError("this file is empty. Export the table again, or pass another file.")
    header, rows = split_header(rows, fields)
    if delimiter == "," and not declared and _is_one_column(header, rows, lines, fields, decimal):
        delimiter, first = NO_DELIMITER, rows[0].number
        rows = [row for row in split_rows(lines, delimiter) if row.number >= first]
    refuse_stray_quotes([header, *rows] if header else rows)
    positions = None
    if header and fields[0].headers:
        positions = match_columns(fields, header.cells, header.number)
    repeats = _repeats(header, rows, fields)
    if len(rows) == len(repeats):
        raise TableError("there are no records below the header. Export the table again.")
    width = len(header.cells) if header else usual_width(rows)
    rows = _aligned(rows, header, width)
    everything = [header, *rows] if header else rows
    filled = [at for at in range(width) if any(row.cells[at] for row in everything)]
    if len(filled) == 1:
        _refuse_gaps(everything)
    positions = positions or [_only_columns(header, filled, fields[0])]
    return Layout(delimiter, header, [row for row in rows if row.number not in repeats], positions)


def _is_one_column(
    header: Row | None,
    rows: Sequence[Row],
    lines: Sequence[str],
    fields: Sequence[Field],
    decimal: str | None,
) -> bool:
    """Whether the commas are inside the values of a single column."""
    if (header and len(header.cells) > 1) or (not header and fields[0].kind._numbers > 1):
        return False
    split = [row for row in rows if len(row.filled) > 1]
    if not split or any('",' in line for line in lines[rows[0].number - 1 :]):
        return False
    if header or fields[0].labels:
        return True
    joined = ",".join(split[0].cells)
    if all(math.isnan(parse_number(joined, mark)) for mark in ".,"):
        return False
    if decimal is None and len(split) == len(rows):
        raise TableError(
            f"{joined!r} may be one number or several columns, and there is no "
            'header to settle it. For one number, pass decimal="," to Table (or decimal="." if '
            'commas group thousands). For columns, add a header and pass columns="name".',
            split[0].number,
        )
    return True


def _aligned(rows: Sequence[Row], header: Row | None, width: int) -> list[Row]:
    """Rows of at least `width` cells. Only trailing delimiters may differ."""
    model = header or next(row for row in rows if len(row.cells) == width)
    least = max((at + 1 for at, cell in enumerate(model.cells) if cell), default=1)
    uneven = [row for row in rows if len(row.cells) != width]
    if not uneven:
        return list(rows)
    # Where the last cell may be empty, one more delimiter may have shifted a value into it.
    may_shift = any(len(row.cells) == width and not row.cells[-1] for row in (model, *rows))
    ragged = [
        row for row in uneven if len(row.cells) < least or any(row.cells[width - may_shift :])
    ]
    if ragged:
        row, others = ragged[0], len(ragged) - 1
        fix = (
            "Put quotes around a value that holds the delimiter, such as a decimal comma, "
            "or give every column a name."
            if len(row.cells) > width
            else "Fill it in, or delete it if it is a note or a footer."
        )
        raise TableError(
            f"this row has {counted(len(row.cells), 'cell')} ({listed(row.cells)}), but "
            f"{'the header in ' if header else ''}row {model.number} has {width}. {fix}"
            + (f" The same goes for {counted(others, 'more row')}." if others else ""),
            row.number,
        )
    for row in uneven:
        row.cells.extend([""] * (width - len(row.cells)))
    return list(rows)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _refuse_gaps(rows: Sequence[Row]) -> None:
    pairs = list(itertools.pairwise(row.number for row in rows))
    gaps = [number for above, below in pairs for number in range(above + 1, below)]
    is_double_spaced = len(pairs) > 1 and all(below == above + 2 for above, below in pairs)
    if gaps and not is_double_spaced:
        raise TableError(
            "this row is empty, and in a file of one column that may be a missing value. "
            "Fill it in, or delete the row."
            + (f" The same goes for {counted(len(gaps) - 1, 'more row')}." if gaps[1:] else ""),
            gaps[0],
        )


def _only_columns(header: Row | None, filled: list[int], field: Field) -> list[int]:
    if header and header.cells[0] in ("", "Unnamed: 0"):
        filled = [at for at in filled if at]
    size = field.kind._numbers
    if len(filled) == size:
        return in_numeric_order(filled, header.cells) if header else filled
    names = f" ({listed([header.cells[at] for at in filled])})" if header else ""
    if len(filled) > size:
        fix = f"{'Pass' if header else 'Add a header, and pass'} {field.usage} to choose."
    else:
        fix = (
            "Add the missing columns, or check that commas, semicolons, tabs or pipes separate "
            "them and that an empty row follows any title."
        )
    raise TableError(
        f"the file has {counted(len(filled), 'column')}{names}, but {field.domain} takes {size}. "
        + fix,
        header.number if header else None,
    )


def _repeats(header: Row | None, rows: Sequence[Row], fields: Sequence[Field]) -> set[int]:
    """Files that were joined repeat their header, but "smoker" may be a label under "smoker"."""
    labels = {folded(label) for field in fields for label in field.labels}
    if not header or labels.issuperset(map(folded, header.filled)):
        return set()
    return {row.number for row in rows if row.cells == header.cells}
