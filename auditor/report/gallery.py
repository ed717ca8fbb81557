"""Assembles what the HTML page and a notebook both show: brief verdicts, charts and templates."""

from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import jinja2

from auditor.options import SCORES
from auditor.report.accounting import heading_of
from auditor.report.bound_charts import curve_chart, progress_chart, range_chart
from auditor.report.charts import Chart, NoChart, folded, legible
from auditor.report.columns import describe_briefly, label_of
from auditor.report.comparison_charts import comparison_charts
from auditor.report.model import COVERED, Report, Result
from auditor.report.output_charts import outputs_chart
from auditor.report.people_charts import people_charts
from auditor.report.roc_chart import roc_chart
from auditor.report.text import describe_setting, rows_of
from auditor.spec.claims.base import describe_claim

# The verdicts are listed from the most serious to the least.
MEANINGS = {
    "violated": "the mechanism leaks more than it claims, and the witness shows where",
    "inconclusive": "the audit could not have refuted the claim, so it says nothing about it",
    "uncovered": "the search found no violation, but the noise does not account for the claim",
    "not_refuted": "the search found no violation. That is not a proof: a leak may lie in datasets "
    "or outputs that were not tried",
    "proved": "the claim follows from the program for every pair of neighbours, assuming real "
    "arithmetic, ideal samplers and the declared domain",
    "verified": "every pair of neighbours was computed exactly, and the claim holds on all of them",
}


class VerdictLine(NamedTuple):
    """A line sums up one result, as a row in a table of verdicts."""

    verdict: str
    subject: str
    claim: str
    measured: str
    # The caveat says what the verdict alone would hide.
    caveat: str


def line_of(result: Result, confidence: float) -> VerdictLine:
    measured = dict(rows_of(result, confidence)).get("measured", "no bound was confirmed")
    by_verdict = {"not_refuted": ["not a proof"], "inconclusive": [*result.notes]}
    caveats = by_verdict.get(heading := heading_of(result), [])
    if heading == "not_refuted" and result.accounting and result.accounting.status == COVERED:
        caveats = ["covered by its noise, but not a proof"]
    if result.floats and result.floats.verdict != "not_refuted":
        caveats.append(f"{result.floats.verdict} in the low bits")
    subject = describe_setting(result.mechanism, result.params)
    claim = describe_claim(result.claim)
    return VerdictLine(heading, subject, claim, measured, "; ".join(caveats))


def headline_of(report: Report[Any]) -> str:
    """Count the report's outcomes, as in "1 violated, 2 not refuted"."""
    results, counts = report.results, Counter[str]()
    if report._is_comparison:
        counts["settings compared" if len(results) > 1 else "setting compared"] = len(results)
        entries = (entry for result in results for entry in result._entries.values())
        counts["of the entries inconclusive"] = sum("inconclusive" in entry for entry in entries)
    else:
        for verdict in MEANINGS:
            counts[verdict.replace("_", " ")] = sum(heading_of(each) == verdict for each in results)
        floats = (each.floats.verdict for each in results if each.floats)
        counts.update(
            f"{verdict} in the low bits" for verdict in floats if verdict != "not_refuted"
        )
    counts["rose above the baseline"] = sum(x.change == "rose" for x in report.baseline or ())
    counts["could not be audited"] = len(report.errors)
    return ", ".join(f"{count} {what}" for what, count in counts.items() if count) or "No results"


def in_brief(report: Report[Any]) -> str:
    """Return the headline, and then a line of plain text for each result."""
    lines = [headline_of(report)]
    for result in report.results:
        if isinstance(result, Result):
            verdict, subject, claim, *rest = line_of(result, report.confidence)
            found = "; ".join([f"claims {claim}", *filter(None, rest)])
            lines.append(f"{verdict.replace('_', ' ').upper()}  {subject}: {found}")
        else:
            found = ", ".join(
                f"{label_of(name)} ({describe_briefly(name, entry)})"
                if "median" in entry
                else f"{label_of(name)} {describe_briefly(name, entry)}"
                for name, entry in result._entries.items()
                if "unavailable" not in entry or "unreliable" in entry
            )
            lines.append(f"{describe_setting(result.mechanism, result.params)}: {found}")
    return "\n".join(lines)


def charts_of(result: Result) -> list[Chart | NoChart]:
    if result.estimate is None:
        return [NoChart("Figures", "no bound was confirmed, so there is nothing to draw")]
    if result.scope == "population":
        return [range_chart(result)]
    if result.method == SCORES:
        return [roc_chart(result), curve_chart(result)]
    return [outputs_chart(result), curve_chart(result), progress_chart(result)]


def titled_charts(report: Report[Any]) -> Iterator[tuple[str, Chart | NoChart]]:
    """Yield each chart with a title that says what it is about, for use outside the page."""
    if report._is_comparison:
        # The people come last, since a program may pick the other figures by their places.
        charts = [*comparison_charts(report.results), *people_charts(report.results)]
        yield from ((chart.title, chart) for chart in charts)
        return
    for result in report.results:
        line = line_of(result, report.confidence)
        verdict = f"{line.claim}: {line.verdict.replace('_', ' ')}"
        about = "\n".join(folded(text, 50, 1) for text in (line.subject, verdict))
        yield from ((f"{chart.title}\n{about}", chart) for chart in charts_of(result))


def render(template: str, **values: Any) -> str:
    """Fill in an HTML template, escaping the values so that they stay text."""
    return legible(_environment().get_template(template).render(values))


@cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("auditor.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
