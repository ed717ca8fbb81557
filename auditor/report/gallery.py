"""Which charts a result has, and in what order."""

from collections.abc import Iterator
from typing import Any

from auditor.report.bound_charts import curve_chart, progress_chart, range_chart
from auditor.report.charts import Chart, NoChart, folded
from auditor.report.comparison_charts import comparison_charts
from auditor.report.model import Report, Result
from auditor.report.output_charts import outputs_chart
from auditor.report.overview import line_of


def charts_of(result: Result) -> list[Chart | NoChart]:
    if result.estimate is None:
        return [NoChart("Figures", "no bound was confirmed, so there is nothing to draw")]
    if result.scope == "population":
        return [range_chart(result)]
    return [outputs_chart(result), curve_chart(result), progress_chart(result)]


def titled_charts(report: Report[Any]) -> Iterator[tuple[str, Chart | NoChart]]:
    """For figures that stand alone, each must say what it is of."""
    if report._is_comparison:
        yield from ((chart.title, chart) for chart in comparison_charts(report.results))
        return
    for result in report.results:
        line = line_of(result, report.confidence)
        verdict = f"{line.claim}: {line.verdict.replace('_', ' ')}"
        about = "\n".join(folded(text, 50, 1) for text in (line.subject, verdict))
        yield from ((f"{chart.title}\n{about}", chart) for chart in charts_of(result))
