"""Which columns of a table each field of a record takes."""

import difflib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from auditor.spec.datasets import format_value
from auditor.spec.record_types import Columns, OneOf, RecordType
from auditor.spec.tables.text import TableError

Names = tuple[str, ...]

_LETTER = re.compile(r"[^\W\d_]")
# With no limit on the separators, a long run of them would take quadratic time.
_NUMBERED = re.compile(r"(.*?)[\s_.-]{0,20}+[\[(]?(\d{1,9})[\])]?")


class Field(NamedTuple):
    name: str | None  # None if the record has no names.
    kind: RecordType
    headers: Names  # One for each column, one that numbered columns share, or none.

    @property
    def example(self) -> np.ndarray:
        """A stack of one value, for its dtype and shape."""
        return np.asarray(self.kind._random(np.random.default_rng(0), 1))

    @property
    def labels(self) -> list[str]:
        """The strings that its cells may hold. A field of numbers has none."""
        values = self.kind._all() if isinstance(self.kind, OneOf) else np.array([])
        return np.unique(values).tolist() if values.dtype.kind == "U" else []

    @property
    def domain(self) -> str:
        text = repr(self.kind).replace(", shape=()", "")
        return text if len(text) <= 120 else text[:118] + "…)"

    @property
    def usage(self) -> str:
        """How `columns=` is written for this field."""
        names = '"name"' if self.kind._numbers == 1 else f"[{self.kind._numbers} names]"
        return "columns=" + (names if self.name is None else f'{{"{self.name}": {names}}}')


class _Wanted(NamedTuple):
    field: Field
    name: str
    size: int


def record_fields(record: RecordType, columns: Names | Mapping[str, Names] | None) -> list[Field]:
    if not isinstance(record, Columns):
        if isinstance(columns, Mapping):
            raise TableError(
                f"columns= is a dict, but the record {record!r} has no named fields. "
                f"Pass {Field(None, record, ()).usage}."
            )
        fields = [Field(None, record, columns or ())]
    elif isinstance(columns, tuple):
        raise TableError(
            "the record has named fields, so columns= must be a dict by field, "
            f"as in columns={{{next(iter(record.fields))!r}: {columns[0]!r}}}."
        )
    else:
        given = columns or {}
        if unknown := [name for name in given if name not in record.fields]:
            raise TableError(
                f"columns= has the key {unknown[0]!r}, but the record's fields are "
                f"{listed(list(record.fields))}. Its keys are fields, and its values are headers."
            )
        fields = [Field(key, kind, given.get(key, (key,))) for key, kind in record.fields.items()]
    for field in fields:
        if len(field.headers) not in (0, 1, field.kind._numbers):
            raise TableError(
                f"columns= lists {len(field.headers)} names for {field.domain}, which takes "
                f"{field.kind._numbers}. Pass {field.usage}."
            )
    return fields


def folded(text: str) -> str:
    """Equal for texts that differ only in letter case, Unicode form or spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def listed(names: Sequence[str]) -> str:
    return format_value([shortened(name) for name in names], most=20)[1:-1]


def shortened(text: str) -> str:
    return text if len(text) <= 40 else text[:39] + "…"


def count_named(fields: Sequence[Field], cells: Sequence[str]) -> int:
    """How many of the wanted names a row holds."""
    if all(_LETTER.search(name) for field in fields for name in field.headers):
        cells = list(filter(_LETTER.search, cells))  # Rows of numbers then cost little.
    keys = set(map(_key, cells))
    stems = {_key(match[1]) for match in map(_NUMBERED.fullmatch, cells) if match}
    return sum(
        _key(name) in keys or (field.kind._numbers == size and _key(name) in stems)
        for field, name, size in _wanted(fields)
    )


def match_columns(fields: Sequence[Field], header: Sequence[str], row: int) -> list[list[int]]:
    """For each field, the positions of its columns in the header."""
    wanted = _wanted(fields)
    exact = {each.name.strip() for each in wanted if each.size == 1}
    positions: dict[str | None, list[int]] = {field.name: [] for field in fields}
    taken: dict[int, _Wanted] = {}
    for each in wanted:
        # A column that bears another wanted name exactly belongs to that one.
        others = exact - {each.name.strip()} if each.size == 1 else exact
        free = {at: cell for at, cell in enumerate(header) if cell and cell not in others}
        found = _plain(each, free, row) or _numbered(each, free, wanted, row)
        if not found:
            raise TableError(_missing(each, header, list(free.values())), row)
        for at in found:
            if taken.setdefault(at, each) is not each:
                raise TableError(
                    f"the column {header[at]!r} matches both {taken[at].name!r} and "
                    f"{each.name!r}. Give each its own, with {each.field.usage}.",
                    row,
                )
        positions[each.field.name] += found
    return list(positions.values())


def in_numeric_order(positions: list[int], header: Sequence[str]) -> list[int]:
    """Columns such as x1, x10, x2 in the order of their numbers. Others stay as they are."""
    parts = {at: match for at in positions if (match := _NUMBERED.fullmatch(header[at]))}
    if len(parts) < len(positions) or len({_key(match[1]) for match in parts.values()}) > 1:
        return positions
    return sorted(positions, key=lambda at: int(parts[at][2]))


@lru_cache(maxsize=4096)
def _key(name: str) -> str:
    # numpy.savetxt puts "# " before the header.
    return re.sub(r"^# |[ _‐–-]", "", folded(name))


def _wanted(fields: Sequence[Field]) -> list[_Wanted]:
    return [
        _Wanted(field, name, field.kind._numbers // len(field.headers))
        for field in fields
        for name in field.headers
    ]


def _best(name: str, cells: Mapping[int, str]) -> list[int]:
    exact = [at for at, cell in cells.items() if cell == name.strip()]
    return exact or [at for at, cell in cells.items() if _key(cell) == _key(name)]


def _plain(wanted: _Wanted, cells: Mapping[int, str], row: int) -> list[int]:
    found = _best(wanted.name, cells) if wanted.size == 1 else []
    if len(found) > 1:
        copies = " and ".join(f"{cells[at]!r} (column {at + 1})" for at in found)
        raise TableError(f"{wanted.name!r} matches {copies}. Rename all but one of them.", row)
    return found


def _numbered(
    wanted: _Wanted, cells: Mapping[int, str], everything: Sequence[_Wanted], row: int
) -> list[int]:
    if wanted.field.example.ndim == 1 or len(wanted.field.headers) > 1:
        return []
    others = {each.name for each in everything if each.size > 1} - {wanted.name}
    parts = {at: match for at, cell in cells.items() if (match := _NUMBERED.fullmatch(cell))}
    stems = {at: match[1] for at, match in parts.items() if match[1] not in others}
    found = _best(wanted.name, stems)
    if len(found) < wanted.size:
        found = [at for at, stem in stems.items() if _key(stem) == _key(wanted.name)]
    found.sort(key=lambda at: int(parts[at][2]))
    numbers = [int(parts[at][2]) for at in found]
    if found and numbers not in (list(range(wanted.size)), list(range(1, wanted.size + 1))):
        raise TableError(
            f"{wanted.name!r} takes {wanted.size} columns, numbered in turn from 0 or 1, but the "
            f"header has {listed([cells[at] for at in found])}. "
            f"Correct the header, or pass {wanted.field.usage}.",
            row,
        )
    return found


def _missing(wanted: _Wanted, header: Sequence[str], free: Sequence[str]) -> str:
    field, name, size = wanted
    names, keys = [cell for cell in header if cell], {_key(cell): cell for cell in free}
    close = difflib.get_close_matches(_key(name), keys, 1)
    close = close or [key for key in keys if key.startswith(_key(name))]
    lack = f"is no column {name!r}" if size == 1 else f"are no columns '{name}1' to '{name}{size}'"
    if not any(map(_LETTER.search, names)):
        return f"there {lack}, since the file has no header. Add a first row that names them."
    hint = f" Did you mean {keys[close[0]]!r}?" if close and size == 1 else ""
    if len(names) == 1 and re.search(r"[\s:,;]", names[0]):
        hint += " Columns are separated by commas, semicolons, tabs or pipes."
    return (
        f"there {lack}. The header has {listed(names)}.{hint} "
        f"Correct the header, or pass {field.usage}."
    )
