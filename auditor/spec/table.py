"""Read the user's own records from a CSV file.

The reader splits the text into rows, finds the header and each field's columns, and parses the
cells. It never drops or clips a record: whatever could be read in two ways is an error.
"""

import bisect
import copy
import math
import os
import re
import statistics
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import chardet
import numpy as np

from auditor.errors import AuditError, did_you_mean, location
from auditor.spec.arguments import one_of
from auditor.spec.datasets import Dataset, format_value
from auditor.spec.record_types import Ball, Columns, Integer, OneOf, Real, RecordType

Names = tuple[str, ...]

_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ENCODINGS = ("utf-8", "utf-8-sig", *_WIDE_ENCODINGS, "cp1252")
# Concatenated files keep their byte-order marks, and one before a number would hide a record.
_HIDDEN = re.compile("\ufeff|ï»¿|\u200b|\x1a")

# The header must lie within this many rows.
_HEAD_ROWS = 100
# With no limit on the separators, a long run of them would take quadratic time.
_NUMBERED = re.compile(r"(.*?)[\s_.-]{0,20}+[\[(]?(\d{1,9})[\])]?")
_SEPARATORS = "Columns are separated by commas, semicolons, tabs or pipes."

_TRUTH_VALUES = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MISSING = re.compile(r"|[-–—?.]+|n\.?/?a\.?|<na>|[+-]?nan|null|none|missing|#.+[!?]|#n/a", re.I)
_INFINITE = re.compile(r"[-+−]?(inf|infinity|∞)", re.I)
# Unicode's own normal forms would turn 10² into 102.
_PLAIN_SIGNS = str.maketrans("−–‐‑－＋．，’\u00a0\u2009\u202f", "-----+.,'   ")
_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:\d*|[1-9]\d?\d?([{other} '])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}

_SUMS = r"(grand |sub[ -]?)?tota(l|ls|le|al|ux)|sum|summe|gesamt|insgesamt|somme|итого|合计|合計"
_MEANS = r"mean|average|avg|median|overall|all|mittelwert|moyenne"
_TOTAL = re.compile(rf"({_SUMS})\W*", re.I)
_SUMMARY = re.compile(rf"({_SUMS})\b.*|.* total|({_MEANS})\W*", re.I)
_WIDEN = "Correct it, or widen the record's domain."


class Rows(NamedTuple):
    """A table's records are kept with their row numbers, as a spreadsheet shows them."""

    records: Dataset
    numbers: np.ndarray


class Table:
    """A table holds the records of a CSV file, for `population=` or `dataset=`.

    Columns are matched to the record's fields by name. No record is dropped or clipped: a bad or
    ambiguous value is an error that names its row.

    Args:
        path: the file, relative to the mechanism's file.
        columns: other header names to read: one or a list for a record without fields, or else a
            dict of these by field.
        decimal: the decimal mark, "." or ","; by default it is found from the file.
        encoding: the text encoding; by default it is found from the file.
        show_values: whether reports may hold the table's values.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        columns: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        show_values: bool = False,
    ) -> None:
        self.path = _checked_path(path)
        self._columns: Names | dict[str, Names] | None = None
        if isinstance(columns, Mapping):
            self._columns = {field: _checked_names(names) for field, names in columns.items()}
        elif columns is not None:
            self._columns = _checked_names(columns)
        self._decimal = None if decimal is None else one_of("Table's decimal", decimal, (".", ","))
        self._encoding = None if encoding is None else _checked_encoding(encoding)
        if not isinstance(show_values, bool):
            raise AuditError(f"Table's show_values must be True or False, but is {show_values!r}.")
        self.show_values = show_values

    def __repr__(self) -> str:
        return f"Table({self.path!r})"

    def _from(self, folder: Path) -> "Table":
        """Return a copy whose path is resolved against `folder`, for use from any other."""
        moved = copy.copy(self)
        moved.path = os.path.abspath(folder / os.path.expanduser(self.path))
        return moved

    def _read(self, record: RecordType, folder: Path) -> Rows:
        path, encoding = folder / os.path.expanduser(self.path), "utf-8"
        try:
            fields = _fields(record, self._columns)
            text, encoding = read_text(path, self._encoding)
            layout = find_layout(text, fields, self._decimal)
            stacks = read_values(layout, self._decimal)
        except TableError as error:
            message = str(error)
            if not (self._encoding or encoding.lower().startswith("utf-8") or message.isascii()):
                message += (
                    f" The file is not UTF-8, and was read as {encoding}. If its text looks "
                    'wrong, pass its encoding, as in Table(..., encoding="cp1251").'
                )
            raise AuditError(message, location(str(path), error.row)) from None
        numbers = np.array([row.number for row in layout.rows])
        if isinstance(record, Columns):
            return Rows(dict(zip(record.fields, stacks, strict=True)), numbers)
        return Rows(stacks[0], numbers)


def _checked_path(path: Any) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        # The repr of a data frame would put its values in the message.
        given = repr(text) if isinstance(text, str) else f"a value of type {type(path).__name__}"
        raise AuditError(f'Table takes the path of a CSV file, as in Table("a.csv"), not {given}.')
    return text


def _checked_names(given: Any) -> Names:
    is_list = isinstance(given, Sequence) and not isinstance(given, str)
    names = tuple(given) if is_list else (given,)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise AuditError(
            "Table's columns must be a header name, a list of names, or a dict of these by field, "
            f'as in columns={{"x": ["age", "bmi"], "y": "outcome"}}, but has {given!r}.'
        )
    return names


def _checked_encoding(name: Any) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError, ValueError):
        raise AuditError(
            f'Table\'s encoding must name a text encoding, such as "cp1252", but is {name!r}.'
        ) from None
    return str(name)


class TableError(Exception):
    """A table has a fault, which `Table` restates with the file's name."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class Row(NamedTuple):
    """A row holds stripped cells, and is numbered as in a spreadsheet."""

    number: int
    cells: list[str]
    has_stray_quote: bool

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


class Field:
    """A field, or a whole record without names, asks for columns by their headers.

    It has a header for each of its columns, one that numbered columns share, or none.
    """

    def __init__(self, name: str | None, kind: RecordType, headers: Sequence[str]) -> None:
        self.kind, self.headers, self.size = kind, headers, kind._numbers
        self.example = np.asarray(kind._random(np.random.default_rng(0), 1))[0]
        values = np.ravel(np.asarray(kind._all())).tolist() if isinstance(kind, OneOf) else []
        self.labels = sorted({value for value in values if isinstance(value, str)})
        self.spellings: dict[str, list[str]] = {}
        for label in self.labels:
            self.spellings.setdefault(folded(label), []).append(label)
        self.domain = shortened(repr(kind), 120)
        names = '"name"' if self.size == 1 else f"[{self.size} names]"
        self.usage = "columns=" + (names if name is None else f'{{"{name}": {names}}}')
        if len(headers) not in (0, 1, self.size):
            raise TableError(
                f"columns= lists {len(headers)} names for {self.domain}, which takes "
                f"{self.size}. Pass {self.usage}."
            )


class Layout(NamedTuple):
    """A layout holds one row for each record, and each field's column indices."""

    delimiter: str
    header: Row | None
    rows: list[Row]
    columns: dict[Field, list[int]]


def _fields(record: RecordType, columns: Names | dict[str, Names] | None) -> list[Field]:
    """Pair each field of the record with the headers that it asks for."""
    if not isinstance(record, Columns):
        if isinstance(columns, dict):
            raise TableError(
                f"columns= is a dict, but the record {record!r} has no named fields. "
                f"Pass {Field(None, record, ()).usage}."
            )
        return [Field(None, record, columns or ())]
    if isinstance(columns, tuple):
        raise TableError(
            "the record has named fields, so columns= must be a dict by field, "
            f"as in columns={{{next(iter(record.fields))!r}: {columns[0]!r}}}."
        )
    given = columns or {}
    if unknown := [name for name in given if name not in record.fields]:
        raise TableError(
            f"columns= has the key {unknown[0]!r}, but the record's fields are "
            f"{listed(list(record.fields))}. Its keys are fields, and its values are headers."
        )
    return [Field(name, kind, given.get(name, (name,))) for name, kind in record.fields.items()]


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
    columns = _named_columns(header, fields) if header and fields[0].headers else None
    rows = _without_repeats(header, rows, fields) if header else rows
    if not rows:
        raise TableError("there are no records below the header. Export the table again.")
    filled = _align(everything)
    if len(filled) == 1:
        _refuse_gaps(everything)
    return Layout(delimiter, header, rows, columns or _only_columns(header, filled, fields[0]))


def _delimiter_score(text: str, delimiter: str, fields: Sequence[Field]) -> tuple[int, int]:
    """Rank a delimiter by the wanted names that it reveals, and then by its rows of one width."""
    head = list(islice(split_rows(text, delimiter), _HEAD_ROWS))
    widths = [len(row.cells) for row in head]
    usual = max(statistics.multimode(widths), default=1)
    return max(_name_counts(head, fields), default=0), widths.count(usual) if usual > 1 else 0


def _start_by_names(head: Sequence[Row], fields: Sequence[Field]) -> int:
    """Return the index after the header, which is the first row with the most wanted names."""
    counts = _name_counts(head, fields)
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
        cells = [above.cells[i] for each in _named_columns(header, fields).values() for i in each]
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


def _named_columns(header: Row, fields: Sequence[Field]) -> dict[Field, list[int]]:
    """Return each field's column indices, or raise if two names match one column."""
    wanted = [(field, name.strip()) for field in fields for name in field.headers]
    columns: dict[Field, list[int]] = {field: [] for field in fields}
    owners: dict[int, str] = {}
    for field, name in wanted:
        for at in _columns_of(name, field, header, {other for _, other in wanted} - {name}):
            if at in owners:
                raise TableError(
                    f"the column {header.cells[at]!r} matches both {owners[at]!r} and {name!r}. "
                    f"Give each its own, with {field.usage}.",
                    header.number,
                )
            owners[at] = name
            columns[field].append(at)
    return columns


def _columns_of(name: str, field: Field, header: Row, others: set[str]) -> list[int]:
    """Find the column of a name, or its numbered columns. Skip exact matches of `others`."""
    size = field.size // len(field.headers)
    free = {at: cell for at, cell in enumerate(header.cells) if cell and cell not in others}

    def matches(names: dict[int, str]) -> list[int]:
        loose = [at for at, each in names.items() if _key(each) == _key(name)]
        exact = [at for at in loose if names[at] == name]
        return exact if len(exact) >= size else loose

    fix = f"Correct the header, or pass {field.usage}."
    if size == 1 and (found := matches(free)):
        if len(found) == 1:
            return found
        copies = " and ".join(f"{free[at]!r} (column {at + 1})" for at in found)
        raise TableError(f"{name!r} matches {copies}. Rename all but one of them.", header.number)
    stems = {at: _split_number(cell)[0] for at, cell in free.items()}
    if field.example.ndim and len(field.headers) == 1 and (found := matches(stems)):
        numbers, places = zip(
            *sorted((_split_number(free[at])[1], at) for at in found), strict=True
        )
        if numbers in (tuple(range(size)), tuple(range(1, size + 1))):
            return list(places)
        raise TableError(
            f"{name!r} takes {size} columns, numbered in turn from 0 or 1, but the header has "
            f"{listed([free[at] for at in places])}. {fix}",
            header.number,
        )
    lack = f"is no column {name!r}" if size == 1 else f"are no columns '{name}1' to '{name}{size}'"
    if all(is_value(cell, []) for cell in header.filled):
        message = f"there {lack}, since the file has no header. Add a first row that names them."
        raise TableError(message, header.number)
    hint = did_you_mean(repr(name), map(repr, free.values()), 0.7) if size == 1 else ""
    hint += f" {_SEPARATORS}" if len(header.cells) == 1 else ""
    message = f"there {lack}. The header has {listed(header.filled)}.{hint} {fix}"
    raise TableError(message, header.number)


def _only_columns(header: Row | None, filled: list[int], field: Field) -> dict[Field, list[int]]:
    """Give a record without names every column except an unnamed index, with x9 before x10."""
    if header and header.cells[0] in ("", "Unnamed: 0"):
        filled = [at for at in filled if at]
    names = [header.cells[at] for at in filled] if header else []
    if len(filled) != field.size:
        has = counted(len(filled), "column") + (f" ({listed(names)})" if header else "")
        fix = f"{'Pass' if header else 'Add a header, and pass'} {field.usage} to choose."
        if len(filled) < field.size:
            fix = f"Add the missing columns, or an empty row below any title. {_SEPARATORS}"
        elif not header and field.size == 1:
            fix += " A row like 1,500 may be one number or several columns: for one, pass decimal=."
        message = f"the file has {has}, but {field.domain} takes {field.size}. {fix}"
        raise TableError(message, header.number if header else None)
    stems = {_key(_split_number(name)[0]) for name in names}
    if header and len(stems) == 1 and all(map(_NUMBERED.fullmatch, names)):
        filled.sort(key=lambda at: _split_number(header.cells[at])[1])
    return {field: filled}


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


@np.errstate(over="ignore", invalid="ignore")
def read_values(layout: Layout, decimal: str | None) -> list[np.ndarray]:
    """Return an array of values for each field, or raise at the first invalid record."""
    _refuse_labelled_totals(layout)
    mark, reason = (decimal, f'Table has decimal="{decimal}"') if decimal else _decimal_mark(layout)
    stacks, faults = [], []
    for field, places in layout.columns.items():
        cells = [row.cells[at] for row in layout.rows for at in places]
        known = {cell: _parse_cell(cell, field, mark, reason) for cell in set(cells)}
        stacks.append([known[cell] for cell in cells])
        faults += [
            (index, at, str(fault), field)
            for index, row in enumerate(layout.rows)
            for at in places
            if isinstance(fault := known[row.cells[at]], TableError)
        ]
    if faults:
        index, at, complaint, field = min(faults)
        message = f"column {repr(layout.header.cells[at]) if layout.header else at + 1} {complaint}"
        if 0 < index == len(layout.rows) - 1:
            message += " If this row is a total or a footer, delete it."
        elif index == 0 and layout.header and not re.search(r"\d", "".join(layout.rows[0].cells)):
            message += " If this row holds units or more headings, delete it."
            message += "" if field.headers else f" If this row is the header, pass {field.usage}."
        if len(faults) > 1:
            message += f" The file has {counted(len(faults) - 1, 'more bad value')}."
        raise TableError(message, layout.rows[index].number)
    arrays = [_stack(layout, *pair) for pair in zip(layout.columns, stacks, strict=True)]
    if amounts := [each.reshape(len(each), -1) for each in arrays if each.dtype.kind != "U"]:
        _refuse_bare_total(layout.rows, np.hstack(amounts, dtype=float))
    return arrays


def _decimal_mark(layout: Layout) -> tuple[str, str]:
    """Return the mark of the first number that has only one reading, and a clause that cites it."""
    numeric = [at for field, places in layout.columns.items() if not field.labels for at in places]
    doubt = None
    for row, cell in ((row.number, row.cells[at]) for row in layout.rows for at in numeric):
        point, comma = (0, 0) if cell.isdigit() else (parse_number(cell, m) for m in ".,")
        if math.isnan(point) != math.isnan(comma):
            return "," if math.isnan(point) else ".", f"row {row} has {shortened(cell)!r}"
        # Between commas, 1.234 is what every program writes for a fraction.
        if abs(point - comma) > 0 and not (layout.delimiter == "," and "." in cell):
            doubt = doubt or TableError(
                f"{cell!r} may be {point:g} or {comma:g}, and no other number settles it. "
                f'Pass decimal="." to Table for {point:g}, or decimal="," for {comma:g}.',
                row,
            )
    if doubt:
        raise doubt
    return ".", "no number has a decimal comma"


def _parse_cell(cell: str, field: Field, mark: str, reason: str) -> float | str | TableError:
    """Return the cell's number or label, or else an error that says what is wrong with it."""
    kind, value = field.kind, parse_number(cell, mark)
    if isinstance(kind, Integer | OneOf):
        value = _TRUTH_VALUES.get(cell.lower(), value)
    labels = field.spellings.get(folded(cell), []) if field.labels else []
    if cell in labels or len(labels) == 1:
        return cell if cell in labels else labels[0]
    if not cell:
        return TableError("is empty. Fill it in, or delete the row.")
    if _MISSING.fullmatch(cell):
        fault = "marks a missing value. Fill it in, or delete the row."
    elif field.labels:
        fault = f"is none of {listed(field.labels)}. {_WIDEN}"
    elif math.isinf(value) or _INFINITE.fullmatch(cell):
        fault = "is not finite. Correct it, or delete the row."
    elif math.isnan(value) and not math.isnan(parse_number(cell, "," if mark == "." else ".")):
        name = "point" if mark == "." else "comma"
        fault = (
            f"is no number with a decimal {name}, and {reason}. Use one decimal mark throughout."
        )
    elif math.isnan(value):
        fault = f"is not a number. Write it plainly, as in -12{mark}5."
    elif isinstance(kind, Integer) and value % 1:
        fault = "is not a whole number. Correct it, or make the field a Real."
    elif isinstance(kind, Real | Integer) and not kind.low <= value <= kind.high:
        fault = f"is outside {field.domain}. {_WIDEN}"
    else:
        return value
    return TableError(f"holds {shortened(cell)!r}, which {fault}")


def _stack(layout: Layout, field: Field, flat: Sequence[object]) -> np.ndarray:
    """Return the values in the field's shape and dtype, or raise at a row outside its domain."""
    # A single-precision value of OneOf equals the cell only if the cell is rounded the same way.
    dtype = field.example.dtype if field.example.dtype.kind == "f" else None
    values, cast = np.array(flat, dtype).reshape(-1, *field.example.shape), field.kind._cast
    if (stack := cast(values)) is not None:
        return np.asarray(stack)
    # A record type checks all rows at once, so bisection finds the first row at fault.
    index = bisect.bisect(range(len(values)), False, key=lambda i: cast(values[: i + 1]) is None)
    row, places = layout.rows[index], layout.columns[field]
    names = listed([layout.header.cells[at] if layout.header else str(at + 1) for at in places])
    norm = f", of norm {np.linalg.norm(values[index])}" if isinstance(field.kind, Ball) else ""
    raise TableError(
        f"under {names}, this row holds {listed([row.cells[at] for at in places])}{norm}, "
        f"which is outside {field.domain}. {_WIDEN}",
        row.number,
    )


def _refuse_labelled_totals(layout: Layout) -> None:
    """Raise at a row whose first text, in an unused column, calls it a total or a summary."""
    used = {at for places in layout.columns.values() for at in places}
    *above, last = layout.rows
    for row in layout.rows:
        at = next((at for at, cell in enumerate(row.cells) if cell), 0)
        cell = "" if at in used else row.cells[at]
        is_summary = row is last and _SUMMARY.fullmatch(cell)
        # A word that also occurs higher up is a category, as "average" may be.
        if _TOTAL.fullmatch(cell) or (is_summary and all(r.cells[at] != cell for r in above)):
            raise TableError(
                f"this row starts with {shortened(cell)!r}, so it looks like a summary and not a "
                "record. Delete it, or reword that cell if it is a record.",
                row.number,
            )


def _refuse_bare_total(rows: Sequence[Row], amounts: np.ndarray) -> None:
    """Raise if the last row is the sum of the others, unless that may well be chance."""
    terms, last = amounts[:-1], amounts[-1]
    counts = np.count_nonzero(terms, axis=0)
    if counts.max() < 2 or not np.allclose(terms.sum(axis=0), last, rtol=1e-9, atol=0):
        return
    # A sum that one term dominates is no evidence, and nor is a sum of very few terms.
    evidence = counts[np.abs(terms).max(axis=0) < 0.99 * np.abs(last)].sum()
    follows_gap = rows[-1].number > rows[-2].number + 1
    lacks_a_cell = len(rows[-1].filled) < min(len(row.filled) for row in rows[:-1])
    if lacks_a_cell or evidence >= (1 if follows_gap else 6):
        raise TableError(
            "this row is the sum of the rows above it, so it looks like a total and not a record. "
            "Delete it, or move it up if it is a record.",
            rows[-1].number,
        )


def _key(name: str) -> str:
    """Normalise a header name, so that case, spaces, underscores and hyphens do not matter."""
    return re.sub(r"^# |[ _‐–-]", "", folded(name))  # numpy.savetxt puts "# " before the header.


def _split_number(cell: str) -> tuple[str, int]:
    """Split a name such as `x_1` into its stem and its number. Other names have an empty stem."""
    match = _NUMBERED.fullmatch(cell)
    return (match[1], int(match[2])) if match else ("", 0)


def _name_counts(head: Sequence[Row], fields: Sequence[Field]) -> list[int]:
    """Count the wanted names that each row holds, plain or numbered."""
    names = {_key(name) for field in fields for name in field.headers}
    stems = {_key(name) for field in fields if field.example.ndim for name in field.headers}
    counts = []
    for row in head:
        plain = names.intersection(map(_key, row.cells))
        numbered = stems.intersection(_key(_split_number(cell)[0]) for cell in row.cells)
        counts.append(len(plain | numbered))
    return counts


def _adjacent(above: Row, below: Row) -> bool:
    return above.number + 1 == below.number


def folded(text: str) -> str:
    """Return a form that ignores letter case, Unicode composition and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def is_value(cell: str, fields: Sequence[Field]) -> bool:
    """Tell whether a cell is meant as a value, even a bad one, rather than as a name."""
    if re.match(r"(?!# )\W*\d", cell) or _MISSING.fullmatch(cell) or _INFINITE.fullmatch(cell):
        return True
    return cell.lower() in _TRUTH_VALUES or any(folded(cell) in f.spellings for f in fields)


def parse_number(cell: str, mark: str) -> float:
    """Return the cell's value, or NaN if it is no number with this decimal mark."""
    match = _NUMBERS[mark].fullmatch(cell if cell.isascii() else cell.translate(_PLAIN_SIGNS))
    return float(match[0].replace(match[1] or " ", "").replace(",", ".")) if match else math.nan


def shortened(text: str, most: int = 40) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def listed(cells: Sequence[str]) -> str:
    return format_value([shortened(cell) for cell in cells], most=20)[1:-1]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
