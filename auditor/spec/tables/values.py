"""Check a table's values against their fields, and say what is wrong with a bad one.

No value is ever clipped or filled in. Files and frames share these rules.
"""

import bisect
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from auditor.spec.record_types import Ball, Integer, OneOf, Real
from auditor.spec.tables.fields import (
    INFINITE,
    MISSING,
    TRUTH_VALUES,
    Field,
    Row,
    TableError,
    folded,
    listed,
    shortened,
)

# This is a number as programs write it, which has one reading if the decimal mark is a point.
PLAIN_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_WIDEN = "Correct it, or widen the record's domain."


def are_valid(values: np.ndarray, field: Field) -> np.ndarray:
    """Tell for many numbers at once whether `value_of` would accept each in a numeric field."""
    kind, is_valid = field.kind, np.isfinite(values)
    if isinstance(kind, Real | Integer):
        is_valid &= (kind.low <= values) & (values <= kind.high)
    return is_valid & (values == np.floor(values)) if isinstance(kind, Integer) else is_valid


def value_of(
    cell: str, value: float, field: Field, if_no_number: Callable[[], str]
) -> float | str | TableError:
    """Return the cell's number or label, or else an error that says what is wrong with it.

    `value` is the cell as a number, or NaN. `if_no_number` words that fault, to follow "which".
    """
    kind = field.kind
    if isinstance(kind, Integer | OneOf):
        value = TRUTH_VALUES.get(cell.lower(), value)
    labels = field.spellings.get(folded(cell), []) if field.labels else []
    if cell in labels or len(labels) == 1:
        return cell if cell in labels else labels[0]
    if not cell:
        return TableError("is empty. Fill it in, or delete the row.")
    if MISSING.fullmatch(cell):
        fault = "marks a missing value. Fill it in, or delete the row."
    elif field.labels:
        fault = f"is none of {listed(field.labels)}. {_WIDEN}"
    elif math.isinf(value) or INFINITE.fullmatch(cell):
        fault = "is not finite. Correct it, or delete the row."
    elif math.isnan(value):
        fault = if_no_number()
    elif isinstance(kind, Integer) and value % 1:
        fault = "is not a whole number. Correct it, or make the field a Real."
    elif isinstance(kind, Real | Integer) and not kind.low <= value <= kind.high:
        fault = f"is outside {field.domain}. {_WIDEN}"
    else:
        return value
    return TableError(f"holds {shortened(cell)!r}, which {fault}")


def stack_of(
    flat: Any, field: Field, names: Sequence[str], row_at: Callable[[int], Row]
) -> np.ndarray:
    """Return the values in the field's shape and dtype, or raise at a row outside its domain.

    `names` are the field's columns, and `row_at` gives a record's cells in them by its index.
    """
    # A single-precision value of OneOf equals the cell only if the cell is rounded the same way.
    dtype = field.example.dtype if field.example.dtype.kind == "f" else None
    values, cast = np.array(flat, dtype).reshape(-1, *field.example.shape), field.kind._cast
    if (stack := cast(values)) is not None:
        return np.asarray(stack)
    # A record type checks all rows at once, so bisection finds the first row at fault.
    index = bisect.bisect(range(len(values)), False, key=lambda i: cast(values[: i + 1]) is None)
    row = row_at(index)
    norm = f", of norm {np.linalg.norm(values[index])}" if isinstance(field.kind, Ball) else ""
    raise TableError(
        f"under {listed(names)}, this row holds {listed(row.cells)}{norm}, "
        f"which is outside {field.domain}. {_WIDEN}",
        row.number,
    )
