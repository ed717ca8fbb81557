"""The user's own records, from a CSV file."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from auditor.errors import AuditError, location
from auditor.spec.arguments import one_of
from auditor.spec.csv_cells import Field, TableError, listed, read_text, read_values
from auditor.spec.csv_layout import find_layout
from auditor.spec.datasets import Dataset
from auditor.spec.record_types import Columns, RecordType

Names = tuple[str, ...]


class Rows(NamedTuple):
    records: Dataset
    numbers: np.ndarray  # Each record's row, as a spreadsheet numbers it.


class Table:
    """The records in a CSV file, whose path is relative to the mechanism's file.

    Columns are matched to the record's fields by name. `columns` gives other names: one or a list
    for a record without fields, or else a dict of these by field. `decimal` ("." or ",") and
    `encoding` are found from the file unless given. Reports hold none of the table's values
    unless `show_values` is true.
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
        self.path = _path(path)
        self._columns: Names | dict[str, Names] | None = None
        if isinstance(columns, Mapping):
            self._columns = {field: _names(names) for field, names in columns.items()}
        elif columns is not None:
            self._columns = _names(columns)
        self._decimal = None if decimal is None else one_of("Table's decimal", decimal, (".", ","))
        self._encoding = None if encoding is None else _encoding(encoding)
        if not isinstance(show_values, bool):
            raise AuditError(f"Table's show_values must be True or False, but is {show_values!r}.")
        self.show_values = show_values

    def __repr__(self) -> str:
        return f"Table({self.path!r})"

    def _from(self, folder: Path) -> "Table":
        """The same table, for a mechanism in any other folder."""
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


def _path(path: Any) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        # The repr of a data frame would put its values in the message.
        given = repr(text) if isinstance(text, str) else f"a value of type {type(path).__name__}"
        raise AuditError(f'Table takes the path of a CSV file, as in Table("a.csv"), not {given}.')
    return text


def _names(given: Any) -> Names:
    is_list = isinstance(given, Sequence) and not isinstance(given, str)
    names = tuple(given) if is_list else (given,)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise AuditError(
            "Table's columns must be a header name, a list of names, or a dict of these by field, "
            f'as in columns={{"x": ["age", "bmi"], "y": "outcome"}}, but has {given!r}.'
        )
    return names


def _encoding(name: Any) -> str:
    try:
        "".encode(name)
    except (LookupError, TypeError, ValueError):
        raise AuditError(
            f'Table\'s encoding must name a text encoding, such as "cp1252", but is {name!r}.'
        ) from None
    return str(name)
