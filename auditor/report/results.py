"""Prints the results of `check`, with a test for each violation, and the output of `list`."""

import ast
import inspect
import io
import pprint
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from auditor.errors import display_path
from auditor.options import ONE_RUN, SCORES
from auditor.report.accounting import heading_of
from auditor.report.model import Report, Result, to_jsonable
from auditor.report.text import describe_setting, details_of, print_trimmed
from auditor.spec.cases import expand
from auditor.spec.claims.base import describe_claim
from auditor.spec.mechanism import Mechanism

# A test leaves out an event or a pair with more characters than this, and searches for it again.
_LONGEST_EVENT, _LONGEST_PAIR = 700, 3000
_WIDTH = 84
_IMPORT = "from auditor.testing import assert_private"

_STYLES = {
    "violated": "red",
    "inconclusive": "yellow",
    "uncovered": "yellow",
    "not_refuted": "green",
    "proved": "green",
    "verified": "green",
}


def print_report(report: Report[Result], console: Console, start: int = 0) -> None:
    """Print the results from number `start` on, and then the summary of them all."""
    for result in report.results[start:]:
        print_result(result, report.confidence, console)
    if len(report.results) + len(report.errors) > 1:
        counts = Counter(map(heading_of, report.results))
        parts = [f"{counts[v]} {v.replace('_', ' ')}" for v in _STYLES if counts[v]]
        if leaks := sum(x.floats.verdict == "violated" for x in report.results if x.floats):
            parts.append(f"{leaks} violated in the low bits")
        if report.errors:
            parts.append(f"{len(report.errors)} could not be audited")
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
        table.add_row(label, Text(text))  # Text keeps a user's brackets from being markup.
    print_trimmed(Padding.indent(table, 2), console)
    console.print()
    if has_test(result):
        console.print(Text("# A test that fails until this is mended:", "dim"))
        console.print(Text(pasteable_test(result) + "\n"), soft_wrap=True)


def _heading(result: Result) -> Text:
    heading = heading_of(result)
    return Text.assemble(
        (heading.replace("_", " ").upper(), f"bold {_STYLES[heading]}"),
        (f"  {result.mechanism}", "bold"),
        describe_setting("", result.params),
        (f"  {result.file}", "dim"),
    )


def print_mechanisms(mechanisms: Sequence[Mechanism], console: Console) -> None:
    for mechanism in mechanisms:
        cases = expand([mechanism], {}) if mechanism.claim is not None else []
        module = mechanism.function.__module__ or ""
        source = module if module.startswith("auditor.") else display_path(mechanism.file)
        console.print(Text(f"{source}::{mechanism.name}", "bold"))
        claims = dict.fromkeys(describe_claim(case.claim._as_data()) for case in cases)
        domains = dict.fromkeys(repr(case.setting.domain) for case in cases)
        lines = [
            (inspect.getdoc(mechanism.function) or "").partition("\n")[0],
            f"{'; '.join(claims)} on {'; '.join(domains)}" if cases else "no claim",
        ]
        for line in filter(None, lines):
            console.print(Text(f"  {line}"))


def has_test(result: Result) -> bool:
    """Tell whether this is a violation by a mechanism that a test could run."""
    return "violated" in result._verdicts and result.method != SCORES


def pasteable_test(result: Result) -> str:
    """Return the source of a test that fails while the leak is there, and passes once it is not."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", result.mechanism).strip("_") or "mechanism"
    arguments = [ascii(result.target) if result.target else name]
    values = {key: _literal(result.params[key]) for key in result.chosen}
    if params := [f"{key!a}: {text}" for key, text in values.items() if text]:
        arguments.append("params={" + ", ".join(params) + "}")
    if result.method == ONE_RUN:
        arguments.append(f"method={ONE_RUN!r}")
    if result.verdict != "violated":
        arguments.append("floats=True")
    elif witness := _witness(result):
        text = pprint.pformat(witness, width=_WIDTH, compact=True, sort_dicts=False)
        escaped = text.encode("ascii", "backslashreplace").decode()
        arguments.append("witness=" + escaped.replace("\n", "\n" + " " * len("witness=")))
    lines = [
        f"# Add {key!a} to params: its value has no literal." for key in values if not values[key]
    ]
    if result.target is None:
        lines.append("# Define the mechanism here, as it was.")
    lines += ["assert_private(", *(textwrap.indent(f"{x},", "    ") for x in arguments), ")"]
    body = textwrap.indent("\n".join(lines), "    ")
    return f"{_IMPORT}\n\n\ndef test_{name}_keeps_its_claim():\n{body}"


def _literal(value: Any) -> str | None:
    value = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, float) and isinstance(to_jsonable(value), str):
        return f"float({to_jsonable(value)!r})"
    try:
        return ascii(ast.literal_eval(repr(value)))
    except (SyntaxError, ValueError):
        return None


def _witness(result: Result) -> dict[str, Any] | None:
    whole = to_jsonable(result.witness)
    if whole is None or whole["a"] is None:
        return None
    witness = {"claim": to_jsonable(result.claim)} | _pick(whole, "a", "b", "public")
    if len(str(witness)) > _LONGEST_PAIR:
        return None
    # An exact method, a tilt and a posterior's search each work out their own event from the pair.
    is_counted = result.method in ("trace", "counts") and "tilt" not in whole
    event = _pick(whole["event"], "description", "axes", "cells", "scores", "forms")
    if is_counted and len(str(event)) <= _LONGEST_EVENT:
        witness |= {"method": result.method, "event": event}
        witness |= _pick(whole, "order", "shares_hidden", "paved")
    return witness


def _pick(data: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: data[name] for name in names if name in data}
