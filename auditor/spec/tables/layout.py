"""Decode a CSV file, split it into rows, and find its header and its records.

No record is ever dropped: whatever could be read in two ways is an error.
"""

import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import chardet

from auditor.errors import did_you_mean
from auditor.spec.tables.fields import (
    Field,
    Row,
    TableError,
    counted,
    folded,
    is_value,
    listed,
    name_counts,
    named_columns,
    only_columns,
)

_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ENCODINGS = ("utf-8", "utf-8-sig", *_WIDE_ENCODINGS, "cp1252")
# Concatenated files keep their byte-order marks, and one before a number would hide a record.
_HIDDEN = re.compile("\ufeff|ï»¿|\u200b|\x1a")

# The header must lie within this many rows.
_HEAD_ROWS = 100


class Layout(NamedTuple):
    """A layout holds one row for each record, and each field's column indices."""

    delimiter: str
    header: Row | None
    rows: list[Row]
    columns: dict[Field, list[int]]


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """Return the file's text, and the encoding that it was read in."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        hint = did_you_mean(repr(path.name), [repr(p.name) for p in path.parent.glob("*")], 0.75)
        raise TableError(
            f"there is no such file. A table's path is relative to the mechanism's file.{hint}"
        ) from None
    except OSError as error:
        cause = "is a folder" if path.is_dir() else f"file cannot be read ({error.strerror})"
        raise TableError(f"this {cause}. Give Table the path of a readable CSV file.") from None
    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    encoding = encoding or found["encoding"]
    # Text may look binary, so with an encoding given, only a known binary format is refused.
    is_other_format = not found["encoding"] and found["mime_type"] != "application/octet-stream"
    if encoding is None or is_other_format:
        raise TableError(
            "this file holds binary data, as a workbook or an archive does, not CSV text. "
            "Save the table as CSV in UTF-8, and pass that file."
        )
    try:
        return _HIDDEN.sub("", data.decode(encoding)), encoding
    except UnicodeError as error:
        raise TableError(
            f"this text is not valid {encoding}. Save the table as CSV in UTF-8, or pass its "
            'encoding, as in Table(..., encoding="cp1251").',
            data.count(b"\n", 0, getattr(error, "start", 0)) + 1,
        ) from None


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not empty. Quoting follows RFC 4180, with spaces allowed around it.

    The csv module is not used because its limit on a cell's length holds for the whole process,
    and it either reads `"1"5` as 15 or refuses a space after a closing quote.
    """
    mark = re.escape(delimiter)
    spaces = rf"[^\S\r\n{mark}]*+"
    quoted, bare = rf'("(?:[^"]++|"")*+"){spaces}', rf"([^\r\n{mark}]*+)"
    number, cells, is_stray = 1, [], False
    for match in re.finditer(rf"{spaces}(?:{quoted}|{bare})(\r\n?|\n|\Z|{mark})", text):
        in_quotes, plain, end = match.groups("")
        cells.append((plain or in_quotes[1:-1].replace('""', '"')).strip())
        is_stray |= plain.startswith('"')
        if end != delimiter:
            # pandas writes "" for a missing value in a single column.
            if any(cells) or (in_quotes and len(cells) == 1):
                yield Row(number, cells, is_stray)
            number, cells, is_stray = number + 1, [], False


def find_layout(text: str, fields: Sequence[Field], decimal: str | None) -> Layout:
    """Locate the records in a file's text, in rows that line up with the header."""
    if declared := re.match(r'"?sep=([^"\r\n])"?[,; \t]*(?=[\r\n])', text, re.I):
        text, delimiter = text[declared.end() :], declared[1]
    else:  # Commas lose a tie, since they also occur inside numbers.
        delimiter = max("\t;|,", key=lambda each: _delimiter_score(text, each, fields))
    rows = list(split_rows(text, delimiter))
    if not rows:
        raise TableError("this file is empty. Export the table again, or pass another file.")
    head = rows[:_HEAD_ROWS]
    start = (
        _start_by_names(head, fields) if fields[0].headers else _start_by_values(head, fields[0])
    )
    header, rows = rows[start - 1] if start else None, rows[start:]
    if header and not fields[0].headers and rows and len(header.filled) < fields[0].size:
        header = header if _adjacent(header, rows[0]) else None  # One set apart is a title.
    if delimiter == "," and not declared and _is_one_column(header, rows, fields[0].size, decimal):
        whole = [row for row in split_rows(text, "\x1f") if row.number >= rows[0].number]
        if not any(row.has_stray_quote for row in whole):
            delimiter, rows = "", whole
    everything = [header, *rows] if header else rows
    _refuse_stray_quotes(everything)
    columns = named_columns(header, fields) if header and fields[0].headers else None
    rows = _without_repeats(header, rows, fields) if header else rows
    if not rows:
        raise TableError("there are no records below the header. Export the table again.")
    filled = _align(everything)
    if len(filled) == 1:
        _refuse_gaps(everything)
    return Layout(delimiter, header, rows, columns or only_columns(header, filled, fields[0]))


def _delimiter_score(text: str, delimiter: str, fields: Sequence[Field]) -> tuple[int, int]:
    """Rank a delimiter by the wanted names that it reveals, and then by its rows of one width."""
    head = list(islice(split_rows(text, delimiter), _HEAD_ROWS))
    widths = [len(row.cells) for row in head]
    usual = max(statistics.multimode(widths), default=1)
    return max(name_counts(head, fields), default=0), widths.count(usual) if usual > 1 else 0


def _start_by_names(head: Sequence[Row], fields: Sequence[Field]) -> int:
    """Return the index after the header, which is the first row with the most wanted names."""
    counts = name_counts(head, fields)
    at = counts.index(max(counts))
    if not any(counts):  # The error will list the widest row, as the likeliest header.
        return 1 + max(range(len(head)), key=lambda at: len(head[at].cells))
    # A title may be the same word as a column's name.
    may_be_title = len(head[at].filled) == 1 and counts[at] in counts[at + 1 : at + 2]
    if may_be_title and not any(is_value(cell, fields) for cell in head[at + 1].filled):
        at += 1
    header, above = head[at], head[at - 1]
    is_apart = not _adjacent(above, header) and sum(is_value(c, fields) for c in above.filled) < 2
    if at and not is_apart and len(above.cells) == len(header.cells):
        cells = [above.cells[i] for each in named_columns(header, fields).values() for i in each]
        if all(cell and is_value(cell, fields) for cell in cells):
            raise TableError(
                f"this row looks like a record, but is above the header in row {header.number}. "
                "Move the header up, or delete this row if it is no record.",
                above.number,
            )
    return at + 1


def _start_by_values(head: Sequence[Row], field: Field) -> int:
    """Return the index of the first record, without names to go by. A doubtful row is a record."""
    numbers = [str(at) for at in range(field.size)]  # pandas gives these to unnamed columns.
    if head[0].cells == ["", *numbers] and head[1:] and head[1].cells[0]:
        return 1
    if head[0].cells == numbers and head[1:] and all("." in c for r in head[1:] for c in r.cells):
        raise TableError(
            "this row may be a record, or the column numbers that pandas writes as a header. "
            f"Pass columns={numbers} if it is the header, or else add a header above it.",
            head[0].number,
        )
    values = [sum(is_value(cell, [field]) for cell in row.filled) for row in head]
    whole = (
        at
        for at, row in enumerate(head)
        if values[at] == len(row.filled) >= field.size
        # A title may start with a number, as "2024 survey" does.
        and (field.labels or not re.search(r"\d [^\W\d]", row.filled[0]))
    )
    start = next(whole, next((at for at, count in enumerate(values) if count), len(head)))
    while start and (values[start - 1] or not head[start - 1].filled):
        start -= 1
    # A header above a bad record looks like a title, which has a gap, a # or fewer cells.
    for above, below in reversed(list(pairwise(head[:start]))):
        is_alike = len(above.cells) == len(below.cells) and len(above.filled) >= len(below.filled)
        if not (is_alike and _adjacent(above, below)) or above.cells[0].startswith("#"):
            break
        start -= 1
    return start


def _is_one_column(header: Row | None, rows: Sequence[Row], size: int, decimal: str | None) -> bool:
    """Tell whether the rows have commas that lie inside the values of a single column."""
    if all(len(row.filled) < 2 for row in rows):
        return False
    if header:
        return len(header.cells) == 1
    return size == 1 and (decimal is not None or any(len(row.cells) == 1 for row in rows))


def _without_repeats(header: Row, rows: list[Row], fields: Sequence[Field]) -> list[Row]:
    """Drop the repeated headers of concatenated files, unless the header's names are labels too."""
    if all(any(folded(cell) in field.spellings for field in fields) for cell in header.filled):
        return rows
    copy = next((row for row in rows if row.cells == header.cells), None)
    if copy and all(cell and is_value(cell, fields) for cell in header.cells):
        message = "this row may be a record, or the header again. Give the columns names in words."
        raise TableError(message, copy.number)
    return [row for row in rows if row.cells != header.cells]


def _refuse_stray_quotes(rows: Sequence[Row]) -> None:
    if stray := next((row for row in rows if row.has_stray_quote), None):
        raise TableError(
            'a cell here has text after its closing quote, as in "1"5, or opens a quote (") '
            "that it does not close. Put quotes around the whole cell and double those inside "
            "it, or remove them.",
            stray.number,
        )


def _align(rows: Sequence[Row]) -> list[int]:
    """Pad rows that only lack trailing delimiters, and return the columns that hold anything."""
    first, width = rows[0], len(rows[0].cells)
    least = max((at + 1 for at, cell in enumerate(first.cells) if cell), default=1)
    uneven = [row for row in rows if len(row.cells) != width]
    # Where the last cell may be empty, one more delimiter may have shifted a value into it.
    spare = width - 1 if any(row.cells[width - 1 :] == [""] for row in rows) else width
    if ragged := [row for row in uneven if len(row.cells) < least or any(row.cells[spare:])]:
        row, more = ragged[0], f" The same goes for {counted(len(ragged) - 1, 'more row')}."
        fix = "Fill it in, or delete it if it is a note or a footer."
        if len(row.cells) > width:
            fix = "Put quotes around a value that holds the delimiter, such as a decimal comma, "
            fix += "or give every column a name."
        raise TableError(
            f"this row has {counted(len(row.cells), 'cell')} ({listed(row.cells)}), but row "
            f"{first.number} has {width}. {fix}{more if ragged[1:] else ''}",
            row.number,
        )
    for row in uneven:
        row.cells.extend([""] * (width - len(row.cells)))
    return [at for at in range(width) if any(row.cells[at] for row in rows)]


def _refuse_gaps(rows: Sequence[Row]) -> None:
    """Raise at an empty row in a single column, unless the whole file is double-spaced."""
    steps = [below.number - above.number for above, below in pairwise(rows)]
    gaps = [row.number + 1 for row, step in zip(rows, steps, strict=False) if step > 1]
    if gaps and not (len(steps) > 1 and set(steps) == {2}):
        raise TableError(
            "this row is empty, and in a file of one column that may be a missing value. "
            "Fill it in, or delete the row.",
            gaps[0],
        )


def _adjacent(above: Row, below: Row) -> bool:
    return above.number + 1 == below.number
