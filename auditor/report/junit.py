"""Renders a report as JUnit XML, for a CI server."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.etree import ElementTree

from auditor.report.accounting import shortfall_of
from auditor.report.changes import details_of, subject_of
from auditor.report.charts import legible
from auditor.report.columns import describe_briefly, words_for
from auditor.report.losses import at_least, in_words
from auditor.report.model import Column, Report, Result
from auditor.report.people import words_for_part
from auditor.report.results import as_text
from auditor.report.text import describe_setting
from auditor.spec.claims.base import describe_claim

# An inconclusive audit is an error and not a skip, because it must not show as a pass.
_TAGS = {
    "violated": "failure",
    "rose": "failure",
    "inconclusive": "error",
    "unusable": "error",
    "short_of_required": "error",
    **dict.fromkeys(("unavailable", "not_compared", "new", "gone"), "skipped"),
}


class _TestCase(NamedTuple):
    group: str
    name: str
    outcome: str
    message: str
    text: str = ""
    seconds: float = 0.0


def to_junit(report: Report[Any], required: str | None = None) -> bytes:
    cases = list(_cases(report, required))
    tags = Counter(_TAGS.get(case.outcome) for case in cases)
    totals: dict[str, Any] = {
        "tests": len(cases),
        "failures": tags["failure"],
        "errors": tags["error"],
        "skipped": tags["skipped"],
        "time": f"{sum(result.seconds for result in report.results):.3f}",
    }
    root = ElementTree.Element("testsuites")
    suite = _append(root, "testsuite", name="dpaudit", **totals)
    for case in cases:
        test = _append(suite, "testcase", classname=case.group, name=case.name, time=case.seconds)
        if tag := _TAGS.get(case.outcome):
            _append(test, tag, case.text, message=case.message, type=case.outcome)
        else:
            _append(test, "system-out", case.text or case.message)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _append(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: Any
) -> ElementTree.Element:
    element = ElementTree.SubElement(
        parent, tag, {k: legible(str(v)) for k, v in attributes.items()}
    )
    element.text = legible(text) or None
    return element


def _cases(report: Report[Any], required: str | None) -> Iterator[_TestCase]:
    for result in report.results:
        yield from (
            _of_result(result, report, required)
            if isinstance(result, Result)
            else _of_column(result)
        )
    for change in report.baseline or ():
        message = "; ".join(details_of(change))
        yield _TestCase("baseline", subject_of(change), change.change, message)
    for error in report.errors:
        yield _TestCase("errors", error.mechanism, "unusable", error.message)


def _of_result(result: Result, report: Report[Result], required: str | None) -> Iterator[_TestCase]:
    claim, text = describe_claim(result.claim), as_text(result, report.confidence)
    name = f"{describe_setting(result.mechanism, result.params)}: {claim}"
    message = f"{result.verdict}: {_describe_loss(result.lower, result.notes)}"
    outcome = result.verdict
    if required and result._falls_short_of(required):
        outcome, message = "short_of_required", shortfall_of(result, required)
    yield _TestCase(result.file, name, outcome, message, text, result.seconds)
    if floats := result.floats:
        message = f"{floats.verdict}: in the low bits, {_describe_loss(floats.lower, floats.notes)}"
        yield _TestCase(result.file, f"{name}, in floats", floats.verdict, message, text)


def _describe_loss(lower: float, notes: list[str]) -> str:
    if in_words(lower, notes):
        return f"the loss {at_least(lower, notes)}"
    return f"the loss is at least {lower:.6g}"


def _of_column(column: Column) -> Iterator[_TestCase]:
    for key, entry in column._entries.items():
        name = f"{describe_setting(column.mechanism, column.params)}: {key}"
        if "unavailable" in entry:
            outcome = "inconclusive" if "inconclusive" in entry else "unavailable"
            text = describe_briefly(key, entry) if "unreliable" in entry else ""
            yield _TestCase(column.file, name, outcome, entry.unavailable, text)
        elif "median" in entry and words_for_part(entry, "maximum"):
            yield _TestCase(column.file, name, "measured", describe_briefly(key, entry))
        else:
            numbers = (f"{k} = {v:.6g}" for k, v in entry.items() if isinstance(v, float))
            words = words_for(entry) if "scope" in entry else None
            yield _TestCase(column.file, name, "measured", words or ", ".join(numbers))
