"""The results of `check`, as text for a terminal or a log."""

import io
from collections import Counter

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from auditor.report.model import Report, Result
from auditor.report.snippet import pasteable_test
from auditor.report.text import describe_setting, details_of, print_trimmed

_STYLES = {"violated": "red", "inconclusive": "yellow", "not_refuted": "green", "verified": "green"}


def print_report(report: Report[Result], console: Console, start: int = 0) -> None:
    """Print the results from number `start` on, and then the summary of them all."""
    for result in report.results[start:]:
        print_result(result, report.confidence, console)
    if len(report.results) + len(report.errors) > 1:
        counts = Counter(result.verdict for result in report.results)
        parts = [f"{counts[v]} {v.replace('_', ' ')}" for v in _STYLES if counts[v]]
        leaks = sum(x.floats.verdict == "violated" for x in report.results if x.floats)
        parts += [f"{leaks} violated in the low bits"] * bool(leaks)
        parts += [f"{len(report.errors)} could not be audited"] * bool(report.errors)
        console.print(Text(", ".join(parts), "bold"))


def as_text(result: Result, confidence: float) -> str:
    stream = io.StringIO()
    print_result(result, confidence, Console(file=stream, width=10_000, color_system=None))
    return stream.getvalue()


def print_result(result: Result, confidence: float, console: Console) -> None:
    console.print(_heading(result))
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in details_of(result, confidence):
        table.add_row(label, Text(text))  # Text, so that a user's brackets are not markup.
    print_trimmed(Padding.indent(table, 2), console)
    console.print()
    if "violated" in result._verdicts:
        console.print(Text("# A test that fails until this is mended:", "dim"))
        console.print(Text(pasteable_test(result) + "\n"), soft_wrap=True)


def _heading(result: Result) -> Text:
    return Text.assemble(
        (result.verdict.replace("_", " ").upper(), f"bold {_STYLES[result.verdict]}"),
        (f"  {result.mechanism}", "bold"),
        describe_setting("", result.params),
        (f"  {result.file}", "dim"),
    )
