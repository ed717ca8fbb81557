"""Match a record's fields to a table's columns, by the names in its header."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from auditor.errors import did_you_mean
from auditor.spec.datasets import format_value
from auditor.spec.record_types import Columns, OneOf, RecordType

Names = tuple[str, ...]

# With no limit on the separators, a long run of them would take quadratic time.
_NUMBERED = re.compile(r"(.*?)[\s_.-]{0,20}+[\[(]?(\d{1,9})[\])]?")
_SEPARATORS = "Columns are separated by commas, semicolons, tabs or pipes."

TRUTH_VALUES = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
MISSING = re.compile(r"|[-–—?.]+|n\.?/?a\.?|<na>|[+-]?nan|null|none|missing|#.+[!?]|#n/a", re.I)
INFINITE = re.compile(r"[-+−]?(inf|infinity|∞)", re.I)


class TableError(Exception):
    """A table has a fault, which `Table` restates with the name of its source."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row


class Row(NamedTuple):
    """A row holds stripped cells, and is numbered as in a spreadsheet."""

    number: int
    cells: list[str]
    has_stray_quote: bool = False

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


def fields_of(record: RecordType, columns: Names | dict[str, Names] | None) -> list[Field]:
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


def named_columns(
    header: Row, fields: Sequence[Field], *, is_file: bool = True
) -> dict[Field, list[int]]:
    """Return each field's column indices, or raise if two names match one column."""
    wanted = [(field, name.strip()) for field in fields for name in field.headers]
    columns: dict[Field, list[int]] = {field: [] for field in fields}
    owners: dict[int, str] = {}
    for field, name in wanted:
        others = {other for _, other in wanted} - {name}
        for at in _columns_of(name, field, header, others, is_file):
            if at in owners:
                raise TableError(
                    f"the column {header.cells[at]!r} matches both {owners[at]!r} and {name!r}. "
                    f"Give each its own, with {field.usage}.",
                    header.number,
                )
            owners[at] = name
            columns[field].append(at)
    return columns


def _columns_of(name: str, field: Field, header: Row, others: set[str], is_file: bool) -> list[int]:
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
    if is_file and all(is_value(cell, []) for cell in header.filled):
        message = f"there {lack}, since the file has no header. Add a first row that names them."
        raise TableError(message, header.number)
    hint = did_you_mean(repr(name), map(repr, free.values()), 0.7) if size == 1 else ""
    hint += f" {_SEPARATORS}" if is_file and len(header.cells) == 1 else ""
    message = f"there {lack}. The header has {listed(header.filled)}.{hint} {fix}"
    raise TableError(message, header.number)


def only_columns(
    header: Row | None, filled: list[int], field: Field, *, is_file: bool = True
) -> dict[Field, list[int]]:
    """Give a record without names every column except an unnamed index, with x9 before x10."""
    if header and header.cells[0] in ("", "Unnamed: 0"):
        filled = [at for at in filled if at]
    names = [header.cells[at] for at in filled] if header else []
    if len(filled) != field.size:
        has = counted(len(filled), "column") + (f" ({listed(names)})" if header else "")
        fix = f"{'Pass' if header else 'Add a header, and pass'} {field.usage} to choose."
        if len(filled) < field.size and not is_file:
            fix = "Add the missing columns."
        elif len(filled) < field.size:
            fix = f"Add the missing columns, or an empty row below any title. {_SEPARATORS}"
        elif not header and field.size == 1:
            fix += " A row like 1,500 may be one number or several columns: for one, pass decimal=."
        whole = "the file" if is_file else "it"
        message = f"{whole} has {has}, but {field.domain} takes {field.size}. {fix}"
        raise TableError(message, header.number if header else None)
    stems = {_key(_split_number(name)[0]) for name in names}
    if header and len(stems) == 1 and all(map(_NUMBERED.fullmatch, names)):
        filled.sort(key=lambda at: _split_number(header.cells[at])[1])
    return {field: filled}


def _key(name: str) -> str:
    """Normalise a header name, so that case, spaces, underscores and hyphens do not matter."""
    return re.sub(r"^# |[ _‐–-]", "", folded(name))  # numpy.savetxt puts "# " before the header.


def _split_number(cell: str) -> tuple[str, int]:
    """Split a name such as `x_1` into its stem and its number. Other names have an empty stem."""
    match = _NUMBERED.fullmatch(cell)
    return (match[1], int(match[2])) if match else ("", 0)


def name_counts(head: Sequence[Row], fields: Sequence[Field]) -> list[int]:
    """Count the wanted names that each row holds, plain or numbered."""
    names = {_key(name) for field in fields for name in field.headers}
    stems = {_key(name) for field in fields if field.example.ndim for name in field.headers}
    counts = []
    for row in head:
        plain = names.intersection(map(_key, row.cells))
        numbered = stems.intersection(_key(_split_number(cell)[0]) for cell in row.cells)
        counts.append(len(plain | numbered))
    return counts


def folded(text: str) -> str:
    """Return a form that ignores letter case, Unicode composition and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def is_value(cell: str, fields: Sequence[Field]) -> bool:
    """Tell whether a cell is meant as a value, even a bad one, rather than as a name."""
    if re.match(r"(?!# )\W*\d", cell) or MISSING.fullmatch(cell) or INFINITE.fullmatch(cell):
        return True
    return cell.lower() in TRUTH_VALUES or any(folded(cell) in f.spellings for f in fields)


def shortened(text: str, most: int = 40) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def listed(cells: Sequence[str]) -> str:
    return format_value([shortened(cell) for cell in cells], most=20)[1:-1]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
