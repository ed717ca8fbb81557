"""Prints a measurement as the Markdown table that the manual holds."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table, terminal = Table(*headings, box=box.MARKDOWN), Console(stderr=True)
    for row in track(
        rows, "Measuring", console=terminal, transient=True, disable=not terminal.is_terminal
    ):
        table.add_row(*row)
    Console(width=200).print(table)
