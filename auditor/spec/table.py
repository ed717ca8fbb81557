"""Define `Table`, which holds the user's own records: a CSV file, a DataFrame or a dict."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from auditor.errors import AuditError, location
from auditor.spec.arguments import one_of
from auditor.spec.datasets import Dataset
from auditor.spec.record_types import Columns, RecordType
from auditor.spec.tables.cells import read_values
from auditor.spec.tables.fields import Names, TableError, counted, fields_of
from auditor.spec.tables.frames import FIRST_ROW, Frame
from auditor.spec.tables.layout import find_layout, read_text


class Rows(NamedTuple):
    """A table's records are kept with their row numbers, as a spreadsheet shows them."""

    records: Dataset
    numbers: np.ndarray


class Table:
    """A table holds the records of a CSV file or a DataFrame, for `population=` or `dataset=`.

    Columns are matched to the record's fields by name. No record is dropped or clipped: a bad or
    ambiguous value is an error that names its row. Rows are numbered as in a spreadsheet, so the
    first record of a DataFrame is row 2.

    Args:
        path: the file, relative to the mechanism's file. Or else a pandas or Polars DataFrame, or a
            dict of lists or arrays, which is copied at once.
        columns: other header names to read: one or a list for a record without fields, or else a
            dict of these by field.
        decimal: a file's decimal mark, "." or ","; by default it is found from the file.
        encoding: a file's text encoding; by default it is found from the file.
        show_values: whether reports may hold the table's values.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | Mapping[str, Any] | Any,
        *,
        columns: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None,
        decimal: str | None = None,
        encoding: str | None = None,
        show_values: bool = False,
    ) -> None:
        frame = Frame.of(path)
        self._source: str | Frame = frame or _checked_path(path)
        for name, value in (("decimal", decimal), ("encoding", encoding)):
            if frame and value is not None:
                raise AuditError(
                    f"Table's {name} is for reading a file, and a {frame.kind} needs none. Leave "
                    "it out."
                )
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

    @property
    def path(self) -> str | None:
        """Return the file's path, or None if the records were given in memory."""
        return self._source if isinstance(self._source, str) else None

    @path.setter
    def path(self, path: str | os.PathLike[str]) -> None:
        self._source = _checked_path(path)

    @property
    def _name(self) -> str:
        """Return what a message calls this table."""
        return self._source if isinstance(self._source, str) else self._source.name

    def __repr__(self) -> str:
        if isinstance(self._source, Frame):
            return f"Table(<{self._source.kind} of {counted(self._source.size, 'row')}>)"
        return f"Table({self.path!r})"

    def _from(self, folder: Path) -> "Table":
        """Return a copy whose path is resolved against `folder`, for use from any other."""
        moved = copy.copy(self)
        if self.path is not None:
            moved.path = os.path.abspath(folder / os.path.expanduser(self.path))
        return moved

    def _read(self, record: RecordType, folder: Path) -> Rows:
        if isinstance(self._source, Frame):
            stacks, numbers = self._read_frame(record, self._source)
        else:
            stacks, numbers = self._read_file(record, folder / os.path.expanduser(self._source))
        if isinstance(record, Columns):
            return Rows(dict(zip(record.fields, stacks, strict=True)), numbers)
        return Rows(stacks[0], numbers)

    def _read_frame(self, record: RecordType, frame: Frame) -> tuple[list[np.ndarray], np.ndarray]:
        try:
            return frame.read(fields_of(record, self._columns)), FIRST_ROW + np.arange(frame.size)
        except TableError as error:
            raise AuditError(f"{frame.where(error.row)}, {error}") from None

    def _read_file(self, record: RecordType, path: Path) -> tuple[list[np.ndarray], np.ndarray]:
        encoding = "utf-8"
        try:
            fields = fields_of(record, self._columns)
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
        return stacks, np.array([row.number for row in layout.rows])


def _checked_path(path: Any) -> str:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        # The repr of an array would put its values in the message.
        given = repr(text) if isinstance(text, str) else f"a value of type {type(path).__name__}"
        raise AuditError(
            'Table takes the path of a CSV file, as in Table("a.csv"), a pandas or Polars '
            f"DataFrame, or a dict of columns, not {given}."
        )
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
