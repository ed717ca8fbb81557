"""Rows that sum up a table, and could pass for records."""

import math
import re
from collections.abc import Sequence

import numpy as np

from auditor.spec.tables.columns import shortened
from auditor.spec.tables.layout import Layout
from auditor.spec.tables.text import TableError

_TOTAL = r"(grand |sub[ -]?)?tota(l|ls|le|al|ux)|sum|summe|gesamt|insgesamt|somme|итого|合计|合計"
_ANYWHERE = re.compile(rf"({_TOTAL})\W*", re.I)
_AT_THE_END = re.compile(
    rf"({_TOTAL})\b.*|.* total|(mean|average|avg|median|overall|all|mittelwert|moyenne)\W*", re.I
)
# With fewer terms, a record may be the sum of the others by chance.
_TELLING_TERMS = 6


def refuse_labelled_totals(layout: Layout) -> None:
    used = {at for positions in layout.positions for at in positions}
    *above, last = layout.rows
    for at in sorted(set(range(len(last.cells))) - used):
        texts = {row.cells[at] for row in above if at < len(row.cells)}
        labels = set(filter(_ANYWHERE.fullmatch, texts))
        # A word that the column also holds higher up is a category, as "average" may be.
        if last.cells[at] not in texts and _AT_THE_END.fullmatch(last.cells[at]):
            labels.add(last.cells[at])
        for row in layout.rows if labels else ():
            if row.filled[:1] == row.cells[at : at + 1] and row.filled[0] in labels:
                raise TableError(
                    f"this row starts with {shortened(row.filled[0])!r}, so it looks like a "
                    "summary and not a record. Delete it, or reword that cell if it is a record.",
                    row.number,
                )


def refuse_bare_totals(layout: Layout, columns: Sequence[np.ndarray]) -> None:
    """`columns` hold the numbers that were read."""
    if not columns or not all(math.isclose(c[:-1].sum(), c[-1], rel_tol=1e-9) for c in columns):
        return
    terms = [np.abs(column[:-1]) for column in columns]
    if max(np.count_nonzero(each) for each in terms) < 2:
        return
    telling = sum(
        np.count_nonzero(each)
        for each, column in zip(terms, columns, strict=True)
        if each.max() < 0.99 * abs(column[-1])
    )
    *above, last = layout.rows
    follows_gap = last.number > above[-1].number + 1
    lacks_a_cell = len(last.filled) < min(len(row.filled) for row in above)
    if lacks_a_cell or telling >= (1 if follows_gap else _TELLING_TERMS):
        raise TableError(
            "this row is the sum of the rows above it, so it looks like a total and not a record. "
            "Delete it, or move it up if it is a record.",
            last.number,
        )
