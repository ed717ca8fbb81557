"""The report that Python callers get, which knows how to show itself.

Matplotlib and Jinja are imported only when they are needed, so that importing the auditor is quick.
"""

import dataclasses
from importlib import import_module
from typing import TYPE_CHECKING, Any

from auditor.report.charts import legible
from auditor.report.model import Outcome, Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Figures(list["Figure"]):
    """A notebook would show a plain list of figures as text."""

    def _ipython_display_(self) -> None:
        # Only IPython calls this, so it is no dependency.
        import_module("IPython.display").display(*self)


class ShownReport(Report[Outcome]):
    @classmethod
    def of(cls, report: Report[Outcome]) -> "ShownReport[Outcome]":
        return cls(
            **{f.name: getattr(report, f.name) for f in dataclasses.fields(report) if f.init}
        )

    def plot(self) -> list["Figure"]:
        """The Matplotlib figures of `--html`, result by result. They do not belong to pyplot.

        Each has its title as its label. A picture that cannot exist for a result is left out.
        """
        from auditor.report.canvas import figure_of
        from auditor.report.charts import Chart
        from auditor.report.gallery import titled_charts

        charts = titled_charts(self)
        return Figures(figure_of(each, title) for title, each in charts if isinstance(each, Chart))

    def _repr_html_(self) -> str:
        from auditor.report.columns import sheet_of
        from auditor.report.gallery import line_of, render

        report: Report[Any] = self
        if self._is_comparison:
            return render("notebook.html.jinja", sheet=sheet_of(report))
        lines = [line_of(result, self.confidence) for result in report.results]
        return render("notebook.html.jinja", lines=lines)

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """For IPython in a terminal, where all the fields would fill the screen."""
        from auditor.report.gallery import in_brief

        printer.text(legible(in_brief(self)))
