"""Defines the report that the Python API returns, which can plot and display itself.

Matplotlib and Jinja are imported only when they are needed, so that importing the auditor is quick.
"""

import dataclasses
from importlib import import_module
from typing import TYPE_CHECKING, Any

from auditor.report.charts import Chart, legible
from auditor.report.model import Outcome, Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Figures(list["Figure"]):
    """This list displays its figures in a notebook, where a plain list would show as text."""

    def _ipython_display_(self) -> None:
        # Only IPython calls this, so it is no dependency.
        import_module("IPython.display").display(*self)


class ShownReport(Report[Outcome]):
    """This report can also draw its figures, and display itself in IPython or a notebook."""

    @classmethod
    def of(cls, report: Report[Outcome]) -> "ShownReport[Outcome]":
        return cls(
            **{f.name: getattr(report, f.name) for f in dataclasses.fields(report) if f.init}
        )

    def plot(self) -> list["Figure"]:
        """Return the Matplotlib figures of `--html`, result by result, without using pyplot.

        Each has its title as its label. A picture that cannot exist for a result is left out.
        """
        from auditor.report.canvas import figure_of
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
        """Print a summary in IPython's terminal, where all the fields would fill the screen."""
        from auditor.report.gallery import in_brief

        printer.text(legible(in_brief(self)))
