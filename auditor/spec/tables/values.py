"""From a table's cells to records, with every cell checked against its field."""

import math
from collections.abc import Sequence

import numpy as np

from auditor.spec.record_types import Ball, Integer, OneOf, Real
from auditor.spec.tables.columns import Field, folded, listed, shortened
from auditor.spec.tables.header import is_value
from auditor.spec.tables.layout import Layout, counted
from auditor.spec.tables.numbers import (
    INFINITE,
    MARK_NAMES,
    MISSING,
    OTHER_MARK,
    TRUTH_VALUES,
    DecimalMark,
    find_decimal_mark,
    parse_number,
    parse_numbers,
)
from auditor.spec.tables.text import TableError
from auditor.spec.tables.totals import refuse_bare_totals, refuse_labelled_totals

_WIDEN = "Correct it, or widen the record's domain."


@np.errstate(over="ignore", invalid="ignore")
def read_values(layout: Layout, fields: Sequence[Field], decimal: str | None) -> list[np.ndarray]:
    """Each field's stack of values."""
    refuse_labelled_totals(layout)
    placed = list(zip(fields, layout.positions, strict=True))
    if decimal:
        mark = DecimalMark(decimal, f'Table has decimal="{decimal}"')
    else:
        numeric = [at for field, positions in placed if not field.labels for at in positions]
        cells = ((row.number, row.cells[at]) for row in layout.rows for at in numeric)
        mark = find_decimal_mark(cells, layout.delimiter)
    blocks, bad = [], []
    for field, positions in placed:
        columns = [[row.cells[at] for row in layout.rows] for at in positions]
        blocks.append(np.column_stack([_parsed(cells, field, mark) for cells in columns]))
        bad.append(_bad_cells(blocks[-1], field))
    if count := sum(int(each.sum()) for each in bad):
        index, at, which = min(
            (index, layout.positions[which][part], which)
            for which, each in enumerate(bad)
            for index, part in np.argwhere(each)[:1].tolist()
        )
        raise TableError(
            _complaint(layout, index, at, *placed[which], blocks[which][index], mark)
            + _place_hint(layout, index, fields[which])
            + (f" The file has {counted(count - 1, 'more bad value')}." if count > 1 else ""),
            layout.rows[index].number,
        )
    amounts = [block for block, field in zip(blocks, fields, strict=True) if not field.labels]
    refuse_bare_totals(layout, [column for block in amounts for column in block.T])
    return [_stack(block, field) for block, field in zip(blocks, fields, strict=True)]


def _parsed(cells: Sequence[str], field: Field, decimal: DecimalMark) -> np.ndarray:
    """Numbers, or positions among the field's labels. NaN stands for a cell that is neither."""
    if labels := field.labels:
        keys = [folded(label) for label in labels]
        exact = {label: at for at, label in enumerate(labels)}
        loose = {key: at for at, key in enumerate(keys) if keys.count(key) == 1}
        found = {cell: exact.get(cell, loose.get(folded(cell), math.nan)) for cell in set(cells)}
        return np.array([found[cell] for cell in cells], dtype=float)
    values = parse_numbers(cells, decimal.mark)
    if isinstance(field.kind, Integer | OneOf):
        for at in np.flatnonzero(np.isnan(values)).tolist():
            values[at] = TRUTH_VALUES.get(cells[at].lower(), math.nan)
    dtype = field.example.dtype
    return values.astype(dtype) if dtype.kind == "f" else values


def _bad_cells(block: np.ndarray, field: Field) -> np.ndarray:
    """A vector that is bad only as a whole is marked at its first cell."""
    kind, bad = field.kind, ~np.isfinite(block)
    if isinstance(kind, Real | Integer):
        bad |= (block < kind.low) | (block > kind.high)
        return bad | (block % 1 != 0) if isinstance(kind, Integer) else bad
    if isinstance(kind, Ball):
        outside = np.linalg.norm(block, axis=1) > kind.radius
    elif isinstance(kind, OneOf):
        values = np.reshape(np.asarray(kind._all()), (-1, kind._numbers))
        values = np.searchsorted(field.labels, values) if field.labels else values
        allowed = set(map(tuple, values.tolist()))
        outside = np.array([tuple(row) not in allowed for row in block.tolist()])
    else:  # Any type can be asked row by row, which is slower.
        rows = block.reshape(-1, 1, *field.example.shape[1:])
        outside = np.array([kind._cast(row) is None for row in rows])
    bad[:, 0] |= outside & ~bad.any(axis=1)
    return bad


def _stack(block: np.ndarray, field: Field) -> np.ndarray:
    values = np.array(field.labels)[block.astype(int)] if field.labels else block
    return values.astype(field.example.dtype).reshape(-1, *field.example.shape[1:])


def _complaint(
    layout: Layout,
    index: int,
    at: int,
    field: Field,
    positions: Sequence[int],
    values: np.ndarray,
    decimal: DecimalMark,
) -> str:
    cells, kind = layout.rows[index].cells, field.kind
    if np.isfinite(values).all() and len(values) > 1 and not isinstance(kind, Real):
        first, last = layout.column_name(positions[0]), layout.column_name(positions[-1])
        norm = f", of norm {float(np.linalg.norm(values))!r}" if isinstance(kind, Ball) else ""
        return (
            f"columns {first} to {last} hold {listed([cells[each] for each in positions])}{norm}, "
            f"which is outside {field.domain}. {_WIDEN}"
        )
    cell, value = cells[at], values[positions.index(at)]
    column = f"column {layout.column_name(at)}"
    holds = f"{column} holds {shortened(cell)!r}"
    if not cell:
        return f"{column} is empty. Fill it in, or delete the row."
    if math.isnan(value) and MISSING.fullmatch(cell):
        return f"{holds}, which marks a missing value. Fill it in, or delete the row."
    if field.labels:
        return f"{holds}, which is none of {listed(field.labels)}. {_WIDEN}"
    if math.isinf(value) or INFINITE.fullmatch(cell):
        return f"{holds}, which is not finite. Correct it, or delete the row."
    if isinstance(kind, Integer) and value % 1 > 0:
        return f"{holds}, which is not a whole number. Correct it, or make the field a Real."
    if not math.isnan(value):
        return f"{holds}, which is outside {field.domain}. {_WIDEN}"
    if not math.isnan(parse_number(cell, OTHER_MARK[decimal.mark])):
        return (
            f"{holds}, which is no number with a decimal {MARK_NAMES[decimal.mark]}, and "
            f"{decimal.reason}. Use one decimal mark throughout."
        )
    return f"{holds}, which is not a number. Write it plainly, as in -12{decimal.mark}5."


def _place_hint(layout: Layout, index: int, field: Field) -> str:
    """A row at either end of the table may be no record at all."""
    cells = layout.rows[index].filled
    if 0 < index == len(layout.rows) - 1:
        return " If this row is a total or a footer, delete it."
    if index or not layout.header or field.labels or any(map(str.isdigit, "".join(cells))):
        return ""
    if field.headers or any(is_value(cell, set()) for cell in cells):
        return " If this row holds units or more headings, delete it."
    return f" If this row is the header, below a title, pass {field.usage}."
