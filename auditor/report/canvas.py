"""Draws charts as figures or SVG, without reading or changing the caller's Matplotlib style."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from xml.etree import ElementTree

from auditor.quiet import without_matplotlib_log

with without_matplotlib_log():
    from matplotlib import style
    from matplotlib.figure import Figure

from auditor.report.charts import INK, Chart

# At this width, in inches, the text can still be read on a phone.
_WIDTH = 4.0
_STYLE: dict[str, Any] = {
    "font.size": 9,
    "text.parse_math": False,
    "text.color": INK,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.columnspacing": 1.1,
    "legend.handletextpad": 0.5,
    "lines.markersize": 4.5,
    "hatch.linewidth": 0.6,
    # The browser then sets the text, in a font that has its characters.
    "svg.fonttype": "none",
    "svg.hashsalt": "dpaudit",
}
_XLINK = "{http://www.w3.org/1999/xlink}href"
_LONG_DECIMALS = re.compile(r"(\.\d\d)\d+")


@contextmanager
def _styled() -> Iterator[None]:
    with style.context(["default", _STYLE]), warnings.catch_warnings(), without_matplotlib_log():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        warnings.filterwarnings("ignore", "constrained_layout not applied")
        yield


class ReportFigure(Figure):
    """This figure applies our style whenever it is drawn, which is when text is laid out."""

    def draw(self, renderer: Any) -> None:
        with _styled():
            super().draw(renderer)

    def get_tightbbox(self, *arguments: Any, **options: Any) -> Any:
        with _styled():
            return super().get_tightbbox(*arguments, **options)

    def _repr_png_(self) -> bytes:
        """Render the figure for a notebook, which otherwise needs pyplot to be loaded."""
        stream = io.BytesIO()
        with _styled():
            self.savefig(stream, format="png", dpi=130)
        return stream.getvalue()


def figure_of(chart: Chart, heading: str | None = None) -> ReportFigure:
    with _styled():
        height = chart.height + (0.2 + 0.17 * heading.count("\n") if heading else 0)
        figure = ReportFigure((_WIDTH, height), layout="constrained")
        chart.draw(figure)
        if heading:
            figure.suptitle(heading, fontsize=9.5, fontweight="bold")
        figure.set_label(chart.title)
    return figure


def svg_of(chart: Chart, name: str) -> str:
    """Return SVG to inline in HTML, with ids that start with `name` and no global styles."""
    stream = io.BytesIO()
    with _styled():
        figure_of(chart).savefig(stream, format="svg")
    root = ElementTree.fromstring(stream.getvalue())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    for parent in root.iter():
        parent[:] = [child for child in parent if child.tag not in ("metadata", "style")]
        _localise(parent, name)
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": chart.summary}
    return ElementTree.tostring(root, encoding="unicode")


def _localise(element: ElementTree.Element, name: str) -> None:
    attributes = element.attrib
    if element.tag == "g":
        attributes.pop("id", None)
    if "id" in attributes:
        attributes["id"] = f"{name}-{attributes['id']}"
    if _XLINK in attributes:
        attributes["href"] = attributes.pop(_XLINK).replace("#", f"#{name}-")
    for key in {"style", "clip-path"} & attributes.keys():
        attributes[key] = attributes[key].replace("url(#", f"url(#{name}-")
    for key in {"d", "x", "y"} & attributes.keys():
        attributes[key] = _LONG_DECIMALS.sub(r"\1", " ".join(attributes[key].split()))
    element.tail = None
    if element.tag != "text":
        element.text = None
