"""Numbers as people write them, with either decimal mark."""

import contextlib
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from auditor.spec.tables.text import TableError

TRUTH_VALUES = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
MISSING = re.compile(r"|[-–—?.]+|n\.?/?a\.?|<na>|[+-]?nan|null|none|missing|#.+[!?]|#n/a", re.I)
INFINITE = re.compile(r"[-+−]?(inf|infinity|∞)", re.I)
MARK_NAMES = {".": "point", ",": "comma"}
OTHER_MARK = {".": ",", ",": "."}

# Unicode's own normal forms would turn 10² into 102.
_PLAIN_SIGNS = str.maketrans("−–‐‑－＋．，’\u00a0\u2009\u202f", "-----+.,'   ")
_GRAMMARS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(?:\d*|[1-9]\d?\d?([{other} '])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?:[{mark}]\d*)?(?:[eE][+-]?\d+)?"
    )
    for mark, other in OTHER_MARK.items()
}


class DecimalMark(NamedTuple):
    mark: str
    reason: str  # Why this one, as a clause for messages.


def parse_number(cell: str, mark: str) -> float:
    """The cell's value, or NaN if it is no number with this decimal mark."""
    match = _GRAMMARS[mark].fullmatch(cell if cell.isascii() else cell.translate(_PLAIN_SIGNS))
    if not match:
        return math.nan
    digits = match[0].replace(match[1], "") if match[1] else match[0]
    return float(digits.replace(",", "."))


def parse_numbers(cells: Sequence[str], mark: str) -> np.ndarray:
    if re.fullmatch(rf"[0-9eE+{mark}-]*", "".join(cells)):
        with contextlib.suppress(ValueError):
            return np.array([float(cell.replace(",", ".")) for cell in cells])
    values = {cell: parse_number(cell, mark) for cell in set(cells)}
    return np.array([values[cell] for cell in cells])


def find_decimal_mark(cells: Iterable[tuple[int, str]], delimiter: str) -> DecimalMark:
    """The mark of the first number that can be read in one way only. Cells come with their rows."""
    doubt = None
    for row, cell in cells:
        if cell.isdigit():
            continue
        point, comma = parse_number(cell, "."), parse_number(cell, ",")
        if math.isnan(point) != math.isnan(comma):
            return DecimalMark("," if math.isnan(point) else ".", f"row {row} has {cell!r}")
        # Between commas, 1.234 is what every program writes for a fraction.
        if not (doubt or math.isnan(point) or point == comma or (delimiter == "," and "." in cell)):
            doubt = TableError(
                f"{cell!r} may be {point:g} or {comma:g}, and no other number settles it. "
                f'Pass decimal="." to Table for {point:g}, or decimal="," for {comma:g}.',
                row,
            )
    if doubt:
        raise doubt
    return DecimalMark(".", "no number has a decimal comma")
