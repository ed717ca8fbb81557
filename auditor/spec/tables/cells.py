"""Read a CSV file's cells as numbers or labels, and refuse rows that sum up the others."""

import math
import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from auditor.spec.tables.fields import Field, Row, TableError, counted, shortened
from auditor.spec.tables.layout import Layout
from auditor.spec.tables.values import PLAIN_NUMBER, are_valid, stack_of, value_of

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


@np.errstate(over="ignore", invalid="ignore")
def read_values(layout: Layout, decimal: str | None) -> list[np.ndarray]:
    """Return an array of values for each field, or raise at the first invalid record."""
    _refuse_labelled_totals(layout)
    mark, reason = (decimal, f'Table has decimal="{decimal}"') if decimal else _decimal_mark(layout)
    stacks: list[object] = []
    faults = []
    for field, places in layout.columns.items():
        cells = [row.cells[at] for row in layout.rows for at in places]
        if mark == "." and (plain := _plain_numbers(cells, field)) is not None:
            stacks.append(plain)
            continue
        known = {
            cell: value_of(
                cell, parse_number(cell, mark), field, partial(_why_no_number, cell, mark, reason)
            )
            for cell in set(cells)
        }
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


def _plain_numbers(cells: Sequence[str], field: Field) -> np.ndarray | None:
    """Read the cells all at once if each is a valid number in its plainest form, as most are."""
    if field.labels or not all(map(PLAIN_NUMBER.fullmatch, cells)):
        return None
    values = np.fromiter(map(float, cells), float, len(cells))
    return values if are_valid(values, field).all() else None


def _why_no_number(cell: str, mark: str, reason: str) -> str:
    if math.isnan(parse_number(cell, "," if mark == "." else ".")):
        return f"is not a number. Write it plainly, as in -12{mark}5."
    name = "point" if mark == "." else "comma"
    return f"is no number with a decimal {name}, and {reason}. Use one decimal mark throughout."


def _stack(layout: Layout, field: Field, flat: object) -> np.ndarray:
    places = layout.columns[field]

    def row_at(index: int) -> Row:
        row = layout.rows[index]
        return row._replace(cells=[row.cells[at] for at in places])

    names = [layout.header.cells[at] if layout.header else str(at + 1) for at in places]
    return stack_of(flat, field, names, row_at)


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


def parse_number(cell: str, mark: str) -> float:
    """Return the cell's value, or NaN if it is no number with this decimal mark."""
    match = _NUMBERS[mark].fullmatch(cell if cell.isascii() else cell.translate(_PLAIN_SIGNS))
    return float(match[0].replace(match[1] or " ", "").replace(",", ".")) if match else math.nan
