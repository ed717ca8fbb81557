"""Read a CSV file as rows of cells, whatever they mean.

Turn the cells of a CSV file into values, and check each against its field.
"""

import bisect
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import chardet
import numpy as np

from auditor.errors import did_you_mean
from auditor.spec.datasets import format_value
from auditor.spec.record_types import Ball, Integer, OneOf, Real, RecordType

_WIDE_ENCODINGS = ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_ENCODINGS = ("utf-8", "utf-8-sig", *_WIDE_ENCODINGS, "cp1252")
# Joined files keep such marks, and one before the first number would make it pass for a header.
_HIDDEN = re.compile("\ufeff|ï»¿|\u200b|\x1a")


class TableError(Exception):
    """What is wrong with a table, for `Table` to restate with the file's name."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class Row(NamedTuple):
    number: int  # As a spreadsheet numbers it.
    cells: list[str]
    has_stray_quote: bool

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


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
    # Text in a given encoding may look binary, so then only a known format is refused.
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

    The csv module does not serve: its limit on a cell's length holds for the whole process, and
    it either reads `"1"5` as 15 or refuses a space after a closing quote.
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


def shortened(text: str, most: int = 40) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def listed(cells: Sequence[str]) -> str:
    return format_value([shortened(cell) for cell in cells], most=20)[1:-1]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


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


class Field:
    """A field of the record, or a whole record without names, and the headers that it asks for.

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
    delimiter: str
    header: Row | None
    rows: list[Row]  # One for each record.
    columns: dict[Field, list[int]]


class _Fault(NamedTuple):
    complaint: str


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


@np.errstate(over="ignore", invalid="ignore")
def read_values(layout: Layout, decimal: str | None) -> list[np.ndarray]:
    """Return each field's stack of values, or raise at a row that is not a valid record."""
    _refuse_labelled_totals(layout)
    mark, reason = (decimal, f'Table has decimal="{decimal}"') if decimal else _decimal_mark(layout)
    stacks, faults = [], []
    for field, places in layout.columns.items():
        cells = [row.cells[at] for row in layout.rows for at in places]
        known = {cell: _value(cell, field, mark, reason) for cell in set(cells)}
        stacks.append([known[cell] for cell in cells])
        faults += [
            (index, at, fault.complaint, field)
            for index, row in enumerate(layout.rows)
            for at in places
            if isinstance(fault := known[row.cells[at]], _Fault)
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


def _value(cell: str, field: Field, mark: str, reason: str) -> float | str | _Fault:
    """Return the cell's number or label, or else what is wrong with it."""
    kind, value = field.kind, parse_number(cell, mark)
    if isinstance(kind, Integer | OneOf):
        value = _TRUTH_VALUES.get(cell.lower(), value)
    labels = field.spellings.get(folded(cell), []) if field.labels else []
    if cell in labels or len(labels) == 1:
        return cell if cell in labels else labels[0]
    if not cell:
        return _Fault("is empty. Fill it in, or delete the row.")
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
    return _Fault(f"holds {shortened(cell)!r}, which {fault}")


def _stack(layout: Layout, field: Field, flat: Sequence[object]) -> np.ndarray:
    """Return the values in the field's own shape and dtype, if its domain holds them all."""
    # A value of OneOf in single precision equals the cell only once that is rounded alike.
    dtype = field.example.dtype if field.example.dtype.kind == "f" else None
    values, cast = np.array(flat, dtype).reshape(-1, *field.example.shape), field.kind._cast
    if (stack := cast(values)) is not None:
        return np.asarray(stack)
    # A record type judges a whole stack at once, so bisection finds the first row at fault.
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
