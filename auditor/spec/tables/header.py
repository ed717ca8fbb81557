"""Where a table's header is, below any title, and where its records start."""

import re
from collections.abc import Sequence

from auditor.spec.tables.columns import Field, count_named, folded
from auditor.spec.tables.dialect import HEAD_ROWS, Row, usual_width
from auditor.spec.tables.numbers import INFINITE, MISSING, TRUTH_VALUES
from auditor.spec.tables.text import TableError


def split_header(rows: Sequence[Row], fields: Sequence[Field]) -> tuple[Row | None, list[Row]]:
    """The header, if there is one, and the rows below it."""
    head = rows[:HEAD_ROWS]
    labels = {folded(label) for field in fields for label in field.labels}
    if fields[0].headers:
        at = _named_header(head, fields, labels)
        return rows[at], list(rows[at + 1 :])
    start = _first_record(head, fields[0], labels)
    if start == 0:
        _refuse_numbered_header(head)
        return None, list(rows)
    header = rows[start - 1]
    is_title = len(header.filled) < fields[0].kind._numbers and not _touch(header, rows[start])
    return None if is_title else header, list(rows[start:])


def is_value(cell: str, labels: set[str]) -> bool:
    """Whether a cell is meant as a value, even a bad one, rather than as a name."""
    return bool(
        re.match(r"\W*\d", cell)
        or MISSING.fullmatch(cell)
        or INFINITE.fullmatch(cell)
        or cell.lower() in TRUTH_VALUES
        or folded(cell) in labels
    )


def _values_in(row: Row, labels: set[str]) -> int:
    is_comment = row.cells[0].startswith("# ") and folded(row.cells[0]) not in labels
    return 0 if is_comment else sum(is_value(cell, labels) for cell in row.filled)


def _touch(above: Row, below: Row) -> bool:
    return above.number + 1 == below.number


def _counts_from_zero(cells: Sequence[str]) -> bool:
    return bool(cells) and list(cells) == [str(at) for at in range(len(cells))]


def _named_header(head: Sequence[Row], fields: Sequence[Field], labels: set[str]) -> int:
    scores = [count_named(fields, row.cells) for row in head]
    if not any(scores):  # The likeliest header, for the message to list.
        width = usual_width(head)
        full = (at for at, row in enumerate(head) if len(row.filled) > width / 2)
        return next(full, 0)
    at = scores.index(max(scores))
    # A title may be the very name of a column.
    if scores[at + 1 : at + 2] == [scores[at]] and len(head[at].filled) == 1:
        below = head[at + 1]
        is_wider = len(below.filled) > 1 or not _touch(head[at], below)
        at += is_wider and not _values_in(below, labels)
    if at and _touch(above := head[at - 1], header := head[at]):
        pairs = zip(header.cells, above.cells, strict=False)
        over_names = [cell for name, cell in pairs if count_named(fields, [name])]
        is_full = len(above.cells) == len(header.cells) and all(over_names)
        if is_full and over_names and all(is_value(cell, labels) for cell in over_names):
            raise TableError(
                f"this row looks like a record, but is above the header in row {header.number}. "
                "Move the header up, or delete this row if it is no record.",
                above.number,
            )
    return at


def _first_record(head: Sequence[Row], field: Field, labels: set[str]) -> int:
    """Where the records start, with no names to go by. A row in doubt counts as a record."""
    values = [_values_in(row, labels) for row in head]
    has_index = len(head) > 1 and head[1].cells[0] and not head[0].cells[0]
    if has_index and _counts_from_zero(head[0].cells[1:]):  # As pandas names unnamed columns.
        return 1
    whole = (
        at
        for at, row in enumerate(head)
        if values[at] == len(row.filled) >= field.kind._numbers
        # A title may start with a number, as "2024 survey" does.
        and (labels or not re.search(r"\d [^\W\d]", row.filled[0]))
    )
    start = next(whole, next((at for at, count in enumerate(values) if count), len(head)))
    while start and (values[start - 1] or not head[start - 1].filled):
        start -= 1
    if start == len(head):
        raise TableError(
            f"no row holds a value of {field.domain}. "
            "Check that this is the right file, and that it has records below its header."
        )
    # Only an empty row, a # or a smaller width tells a title from a header above a bad record.
    while (
        start > 1
        and _touch(head[start - 2], head[start - 1])
        and not head[start - 2].cells[0].startswith("#")
        and len(head[start - 2].filled) >= len(head[start - 1].filled)
        and len(head[start - 2].cells) == len(head[start - 1].cells)
    ):
        start -= 1
    return start


def _refuse_numbered_header(head: Sequence[Row]) -> None:
    first, below = head[0], [cell for row in head[1:] for cell in row.cells]
    if _counts_from_zero(first.cells) and below and all("." in cell for cell in below):
        raise TableError(
            "this row may be a record, or the column numbers that pandas writes as a header. "
            f"Pass columns={first.cells} if it is the header, or else add a header above it.",
            first.number,
        )
