"""The results of `check`, as text for a terminal or a log."""

import io
from collections import Counter
from decimal import ROUND_CEILING, ROUND_FLOOR

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from auditor.options import ONE_RUN
from auditor.report.model import Report, Result
from auditor.report.snippet import pasteable_test
from auditor.report.text import describe_setting, format_bound, print_trimmed, rows_of
from auditor.spec.notions import symbol_of

_STYLES = {"violated": "red", "inconclusive": "yellow", "not_refuted": "green", "verified": "green"}


def print_report(report: Report[Result], console: Console) -> None:
    for result in report.results:
        _print_result(result, report.confidence, console)
    if len(report.results) + len(report.errors) > 1:
        counts = Counter(result.verdict for result in report.results)
        parts = [f"{counts[v]} {v.replace('_', ' ')}" for v in _STYLES if counts[v]]
        leaks = sum(x.floats.verdict == "violated" for x in report.results if x.floats)
        parts += [f"{leaks} violated in the low bits"] * bool(leaks)
        parts += [f"{len(report.errors)} could not be audited"] * bool(report.errors)
        console.print(Text(", ".join(parts), "bold"))


def as_text(result: Result, confidence: float) -> str:
    stream = io.StringIO()
    _print_result(result, confidence, Console(file=stream, width=10_000, color_system=None))
    return stream.getvalue()


def _print_result(result: Result, confidence: float, console: Console) -> None:
    console.print(_heading(result))
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    rows = rows_of(result, confidence)
    rows += [("power", _power(result))] if result.verdict == "not_refuted" else []
    for label, text in [*rows, *(("note", note) for note in result.notes), *_float_rows(result)]:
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


def _power(result: Result) -> str:
    symbol = symbol_of(result.claim.notion)
    where = "pairs like these" if result.witness is None else "this pair and event"
    if result.method == ONE_RUN:
        where = "these canaries"
    if result.detectable is None:
        return f"too little was seen on {where} to say how large a leak would have been caught"
    if result.detectable == result.claimed:
        return "any excess over the claim would have been caught on the pairs that were computed"
    least = format_bound(result.detectable, result.claimed, ROUND_CEILING)
    return f"on {where}, a true {symbol} of about {least} or more would have been caught"


def _float_rows(result: Result) -> list[tuple[str, str]]:
    """Apart from the verdict, which is about real numbers."""
    found = result.floats
    if found is None:
        return []
    lower = format_bound(found.lower, result.claimed, ROUND_FLOOR)
    verdict, symbol = found.verdict.replace("_", " ").upper(), symbol_of(result.claim.notion)
    lines = [f"{verdict} in the low bits: {symbol} ≥ {lower}, from {found.samples:,} runs"]
    if found.witness and found.verdict == "violated":
        lines += [found.witness["difference"], found.witness["event"]["description"]]
    return [("floats" * (not k), line) for k, line in enumerate([*lines, *found.notes])]
