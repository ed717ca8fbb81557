"""Prints a comparison within a terminal's width, without cutting text or folding a number.

Cells are wrapped first. Columns that still do not fit go into further tables below.
"""

import re
from collections.abc import Iterator, Sequence

from rich import box
from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.table import Table
from rich.text import Text

from auditor.report.columns import TextTable, sheet_of
from auditor.report.model import Column, Report
from auditor.report.text import print_trimmed

# A phrase is an interval, a figure with its sign and name, or a word.
_PHRASE = re.compile(r"\(\S+ to \S+|(?:(?:[εδ]|KL|R-hat|ESS) |\()?[=≈≥≤] \S+|row \d\S*|\S+")
# Each column takes this much besides its text, for padding and a gap.
_MARGIN = 3
# A column is given room for its longest phrase, within these limits.
_NARROWEST, _WIDEST_PHRASE = 18, 28
# Labels are wrapped to this width if that makes room for another column.
_WRAPPED_LABEL = 26


def print_comparison(report: Report[Column], console: Console) -> None:
    sheet = sheet_of(report, max(1, len(report.results)))
    if (most := _columns_that_fit(sheet.grids[0], console.width)) < len(report.results):
        sheet = sheet_of(report, most)
    for grid in sheet.grids:
        print_trimmed(_table(grid, console.width), console)
        console.print()
    for notes in filter(None, (sheet.meanings, sheet.footnotes)):
        _print_notes(notes, console)
        console.print()
    console.print(Text("\n".join(wrapped(sheet.key, console.width))), soft_wrap=True)


def wrapped(text: str, width: int) -> list[str]:
    """Break text between phrases, and keep its indent. Only a word wider than a line is split."""
    lines = []
    for paragraph in text.split("\n"):
        if cell_len(paragraph) <= width:
            lines.append(paragraph)
            continue
        indent, line = paragraph[: len(paragraph) - len(paragraph.lstrip(" "))], ""
        room = max(width - len(indent), 2)
        for piece in _pieces(paragraph, room):
            if line and cell_len(f"{line} {piece}") > room:
                lines.append(indent + line)
                line = ""
            line = f"{line} {piece}" if line else piece
        lines.append(indent + line)
    return lines


def _pieces(text: str, width: int) -> Iterator[str]:
    for phrase in _PHRASE.findall(text):
        if cell_len(phrase) <= width:
            yield phrase
            continue
        for word in phrase.split():
            while cell_len(word) > width:
                # A long name=value is split after the name, which keeps its number whole.
                first = chop_cells(word, width)[0]
                first = first[: first.rfind("=") + 1] or first
                yield first
                word = word[len(first) :]
            yield word


def _texts(grid: TextTable) -> list[Sequence[str]]:
    """Return the texts of each column, starting with the labels."""
    return list(zip(["", *grid.headings], *grid.rows, strict=True))


def _unwrapped_width(texts: Sequence[str]) -> int:
    return max(cell_len(line) for text in texts for line in text.split("\n"))


def _least_width(texts: Sequence[str]) -> int:
    phrases = (cell_len(phrase) for text in texts for phrase in _PHRASE.findall(text))
    longest = min(max(phrases, default=0), _WIDEST_PHRASE)
    return min(max(longest, _NARROWEST), _unwrapped_width(texts))


def _columns_that_fit(grid: TextTable, width: int) -> int:
    """Return how many columns a table may have, so that the tables come out about equal."""
    labels, *columns = _texts(grid)
    each = max(map(_least_width, columns)) + _MARGIN
    most = max(1, (width - min(_unwrapped_width(labels), _WRAPPED_LABEL) - _MARGIN + 1) // each)
    tables = -(-len(columns) // most)
    return -(-len(columns) // tables)


def _widths(texts: list[Sequence[str]], width: int) -> list[int]:
    """Narrow the widest column of figures in turn, then the labels, and last whatever is widest."""
    widths, least = list(map(_unwrapped_width, texts)), list(map(_least_width, texts))
    for _ in range(sum(widths) + _MARGIN * len(widths) - 1 - width):
        spare = [at for at in range(len(widths)) if widths[at] > least[at]]
        choices = [at for at in spare if at] or spare or range(len(widths))
        widths[max(choices, key=widths.__getitem__)] -= 1
    return widths


def _table(grid: TextTable, width: int) -> Table:
    widths = _widths(_texts(grid), width)

    def cells(row: list[str]) -> list[Text]:
        return [Text("\n".join(wrapped(*each))) for each in zip(row, widths, strict=True)]

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in cells(["", *grid.headings]):
        table.add_column(heading, overflow="fold")
    for row in grid.rows:
        table.add_row(*cells(row))
    return table


def _print_notes(notes: list[tuple[str, str]], console: Console) -> None:
    """Print each text beside its label, or below it if the labels would take half the width."""
    indent = max(cell_len(label) for label, _ in notes) + _MARGIN
    is_beside = 2 * indent <= console.width
    indent = indent if is_beside else _MARGIN
    for label, text in notes:
        lines = [" " * indent + line for line in wrapped(text, console.width - indent)]
        first = lines.pop(0)[1 + cell_len(label) :] if is_beside else ""
        shown = Text.assemble(" ", (label, "dim"), "\n".join([first, *lines]))
        console.print(shown, soft_wrap=True)
