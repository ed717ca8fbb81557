"""Read records from a pandas or Polars DataFrame, or from a dict of columns.

Neither library is imported. Values keep their types, so nothing is guessed about their layout.
"""

import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from auditor.errors import AuditError
from auditor.spec.tables.fields import Field, Row, TableError, counted, named_columns, only_columns
from auditor.spec.tables.values import PLAIN_NUMBER, are_valid, stack_of, value_of

# Rows are numbered as in a spreadsheet saved from the frame, whose header is row 1.
FIRST_ROW = 2
_NUMERIC = "biuf"


class _Column(NamedTuple):
    """A column holds one value for each record. A vector gives one for each of its entries."""

    name: str
    values: np.ndarray
    # This is the shape of the vector that it is an entry of.
    shape: tuple[int, ...] = ()


class Frame:
    """A frame is a private copy of the columns that a `Table` was given."""

    def __init__(self, kind: str, columns: Iterable[tuple[Any, Any]]) -> None:
        self.name = f"the Table's {kind}"
        arrays = [(str(name).strip(), self._copied(name, column)) for name, column in columns]
        if not any(len(values) for _, values in arrays):
            raise AuditError(f"{self.name} holds no records. Give it a column of one or more.")
        lengths = [(len(values), name) for name, values in arrays]
        (fewest, short), (most, long) = min(lengths), max(lengths)
        if fewest < most:
            raise AuditError(
                f"{self.where(FIRST_ROW + fewest)}, column {short!r} has no value: it holds "
                f"{fewest:,}, and column {long!r} holds {most:,}. Give them all one length."
            )
        self.kind, self.size = kind, most
        self._columns = [column for pair in arrays for column in _entries(*pair)]

    @classmethod
    def of(cls, source: Any) -> "Frame | None":
        """Copy a DataFrame or a dict of columns, and return None for anything else."""
        if isinstance(source, Mapping):
            return cls("dict", source.items())
        # The class is asked, since a frame answers to the names of its columns too.
        if hasattr(type(source), "get_columns"):
            return cls("DataFrame", ((column.name, column) for column in source.get_columns()))
        if hasattr(type(source), "columns") and hasattr(type(source), "items"):
            return cls("DataFrame", source.items())
        return None

    def where(self, row: int | None) -> str:
        """Name a row both as reports do and as Python does, to start a message."""
        if row is None or row < FIRST_ROW:
            return f"in {self.name}"
        return f"in row {row} of {self.name} (position {row - FIRST_ROW}, counting from 0)"

    def read(self, fields: Sequence[Field]) -> list[np.ndarray]:
        """Return an array of values for each field, or raise at the first invalid record."""
        for column in self._columns:
            if any(not x.headers or column.name in x.headers for x in fields if x.example.ndim):
                _refuse_ragged(column)
        header = Row(FIRST_ROW - 1, [column.name for column in self._columns])
        if fields[0].headers:
            places = named_columns(header, fields, is_file=False)
        else:
            filled = [at for at, column in enumerate(self._columns) if not _is_padding(column)]
            places = only_columns(header, filled, fields[0], is_file=False)
        chosen = {field: [self._columns[at] for at in own] for field, own in places.items()}
        values = {field: [_checked(x, field) for x in own] for field, own in chosen.items()}
        faults = [fault for own in values.values() for _, fault in own if fault]
        if faults:
            first, others = min(faults), sum(fault.count_of_bad for fault in faults) - 1
            more = f" It has {counted(others, 'more bad value')}." if others else ""
            raise TableError(first.message + more, FIRST_ROW + first.position)
        return [_stack(field, chosen[field], [x for x, _ in values[field]]) for field in fields]

    def _copied(self, name: Any, column: Any) -> np.ndarray:
        """Copy a column into an array whose first axis runs over the records."""
        if isinstance(column, np.ma.MaskedArray):
            column = column.tolist()  # A masked value becomes None.
        elif hasattr(column, "to_numpy"):
            column = column.to_numpy()
        elif hasattr(column, "__array__"):
            column = np.asarray(column)
        is_array = isinstance(column, np.ndarray) and column.ndim > 0
        if not is_array and (isinstance(column, str | bytes) or not isinstance(column, Sequence)):
            raise AuditError(
                f"in {self.name}, column {name!r} is of type {type(column).__name__}. Give a list "
                "or an array, with one value for each record."
            )
        if is_array and column.dtype.kind != "O":
            # Dates would otherwise pass for whole numbers.
            return np.array(column, None if column.dtype.kind in _NUMERIC else str)
        try:
            return np.array(list(column), object)
        except ValueError:  # Its arrays have several shapes, which is a fault only if it is read.
            return np.fromiter(column, object, len(column))


class _Fault(NamedTuple):
    """This is a column's first bad value."""

    position: int
    message: str
    count_of_bad: int


def _entries(name: str, values: np.ndarray) -> list[_Column]:
    """Split a column of vectors into numbered columns, as a file would hold them."""
    shape = values.shape[1:]
    flat = values.reshape(len(values), math.prod(shape)).T
    if len(flat) == 1:
        return [_Column(name, flat[0])]
    return [_Column(f"{name}[{at}]", entry, shape) for at, entry in enumerate(flat)]


def _is_padding(column: _Column) -> bool:
    """Tell whether pandas made this column of the delimiters that end a file's rows."""
    is_unnamed = re.fullmatch(r"Unnamed: \d+", column.name) and column.values.dtype.kind == "f"
    return bool(is_unnamed and np.isnan(column.values).all())


def _refuse_ragged(column: _Column) -> None:
    """Raise at the first of a column's vectors that is missing, or has an unusual length."""
    if column.values.dtype.kind != "O":
        return
    shapes = [
        getattr(item, "shape", (len(item),) if isinstance(item, list | tuple) else ())
        for item in column.values
    ]
    usual = statistics.mode([shape for shape in shapes if shape] or [()])
    for position, shape in enumerate(shapes):
        if shape != usual:
            own = f"a vector of shape {shape}" if shape else "no vector"
            raise TableError(
                f"column {column.name!r} holds {own}, but the others have shape {usual}. "
                "Correct it, or delete the row.",
                FIRST_ROW + position,
            )


def _checked(column: _Column, field: Field) -> tuple[Any, _Fault | None]:
    """Return a column's numbers or labels, and its first fault if it has any."""
    values = column.values
    _require_shape(column, field)
    is_numeric = values.dtype.kind in _NUMERIC or set(map(type, values)) <= {float, bool}
    if is_numeric and not field.labels and are_valid(numbers := values.astype(float), field).all():
        return numbers, None
    read = [_value(item, field) for item in values.tolist()]
    bad = [at for at, value in enumerate(read) if isinstance(value, TableError)]
    if not bad:
        return read, None
    return read, _Fault(bad[0], f"column {column.name!r} {read[bad[0]]}", len(bad))


def _require_shape(column: _Column, field: Field) -> None:
    """Refuse a matrix that would have to be rearranged to fit the field."""
    shape, wanted = column.shape, field.example.shape
    if len(shape) > 1 and shape != wanted:
        raise TableError(
            f"the values of column {column.name.rpartition('[')[0]!r} have shape {shape}, but "
            f"{field.domain} takes {wanted}. Reshape the column, or change the field's shape."
        )


def _value(item: Any, field: Field) -> float | str | TableError:
    if getattr(item, "ndim", None) == 0:
        item = item.item()
    if isinstance(item, Real | Decimal):
        try:
            number = float(item)
        except OverflowError:
            number = math.inf
        cell = str(item)
    else:
        cell = str(item).strip()
        is_plain = isinstance(item, str) and PLAIN_NUMBER.fullmatch(cell)
        number = float(cell) if is_plain else math.nan
    # A missing value must not pass for a label that is spelled like it, such as "None".
    if not isinstance(item, str) and cell.lower() in ("none", "nan", "nat", "<na>"):
        return TableError(f"has a missing value ({cell}). Fill it in, or delete the row.")
    return value_of(cell, number, field, lambda: "is not a number. Convert the column to numbers.")


def _stack(field: Field, columns: Sequence[_Column], values: Sequence[Any]) -> np.ndarray:
    def row_at(index: int) -> Row:
        return Row(FIRST_ROW + index, [str(column.values[index]) for column in columns])

    return stack_of(np.column_stack(values), field, [column.name for column in columns], row_at)
