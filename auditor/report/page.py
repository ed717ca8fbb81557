"""Renders a report as one HTML page, which needs no script and nothing from the network."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from auditor.report import changes
from auditor.report.accounting import heading_of
from auditor.report.canvas import svg_of
from auditor.report.charts import Chart, NoChart
from auditor.report.columns import sheet_of
from auditor.report.comparison_charts import comparison_charts
from auditor.report.gallery import MEANINGS, VerdictLine, charts_of, headline_of, line_of, render
from auditor.report.model import Column, Report, Result
from auditor.report.people_charts import people_charts
from auditor.report.results import has_test, pasteable_test
from auditor.report.text import describe_setting, details_of
from auditor.spec.datasets import format_value

# Each result takes about half a second to draw, and adds 30 kB.
_MOST_DRAWN = 100
_LONGEST_DATASET = 300
_NOT_DRAWN = NoChart(
    "Figures",
    f"only the {_MOST_DRAWN} gravest results are drawn. Audit this one alone, as FILE::NAME and "
    "with --set, to see its own",
)


class _Figures(NamedTuple):
    # Each chart comes with its SVG.
    drawn: list[tuple[Chart, str]]
    missing: list[NoChart]

    @classmethod
    def of(cls, charts: Sequence[Chart | NoChart], name: str) -> "_Figures":
        drawn = [chart for chart in charts if isinstance(chart, Chart)]
        return cls(
            [(chart, svg_of(chart, f"{name}-{place}")) for place, chart in enumerate(drawn)],
            [chart for chart in charts if isinstance(chart, NoChart)],
        )


class _Section(NamedTuple):
    anchor: str
    result: Result
    line: VerdictLine
    rows: list[tuple[str, str]]
    figures: _Figures
    test: str | None


def to_html(report: Report[Any]) -> str:
    shared = {
        "report": report,
        "headline": headline_of(report),
        "confidence": f"{100 * report.confidence:.12g}%",
        "changes": [
            (change.change, changes.subject_of(change), changes.details_of(change))
            for change in report.baseline or ()
        ],
        "tidied": inspect.cleandoc,
    }
    if report._is_comparison:
        return render("compare.html.jinja", **shared, **_of_comparison(report))
    return render("check.html.jinja", **shared, sections=_sections(report), meanings=MEANINGS)


def _sections(report: Report[Result]) -> list[_Section]:
    """Return a section for each result, with the most serious verdicts first."""
    severity = list(MEANINGS).index
    results = sorted(
        report.results, key=lambda x: min(map(severity, [heading_of(x), *x._verdicts]))
    )
    sections, room = [], _MOST_DRAWN
    for place, result in enumerate(results, 1):
        anchor = f"result-{place}"
        figures = _Figures.of(charts_of(result) if room else [_NOT_DRAWN], anchor)
        if figures.drawn:
            room -= 1
        test = pasteable_test(result) if has_test(result) else None
        line, rows = line_of(result, report.confidence), _rows(result, report.confidence)
        sections.append(_Section(anchor, result, line, rows, figures, test))
    return sections


def _rows(result: Result, confidence: float) -> list[tuple[str, str]]:
    """Return a result's details, with the witness's two datasets, to which the figures refer."""
    rows, witness = details_of(result, confidence), result.witness
    if witness and witness.a is not None:
        place = [label for label, _ in rows].index("event")
        texts = {f"dataset {side}": format_value(witness[side]) for side in "ab"}
        rows[place:place] = [
            (label, text if len(text) <= _LONGEST_DATASET else f"{text[:_LONGEST_DATASET]}…")
            for label, text in texts.items()
        ]
    return rows


def _of_comparison(report: Report[Column]) -> dict[str, Any]:
    settings: dict[tuple[str, str, str | None], list[str]] = {}
    for column in report.results:
        own = settings.setdefault((column.mechanism, column.file, column.description), [])
        own.append(describe_setting(column.mechanism, column.params))
    charts = [*people_charts(report.results), *comparison_charts(report.results)]
    return {
        "sheet": sheet_of(report),
        "figures": _Figures.of(charts, "figure"),
        "settings": settings,
    }
