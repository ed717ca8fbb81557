"""Defines a chart, and the colours and labels that charts share, without importing Matplotlib."""

import math
import re
import textwrap
import unicodedata
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# Blue and orange stay apart under each kind of colour blindness, and differ in lightness for print.
BLUE, ORANGE, INK, GREY, SHADE = "#0b5394", "#e08a00", "#1c1c1c", "#666666", "#dedede"
FORBIDDEN = "#fbe9e4"
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
# XML 1.0 and UTF-8 have no way to write most of these. The rest would reorder the text after them.
_ILLEGIBLE = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class Chart(NamedTuple):
    """A chart holds a figure's text, and a function that draws it when it is needed."""

    title: str
    # The caption says how to read the figure.
    caption: str
    # The summary says what it shows, for a reader who cannot see it.
    summary: str
    draw: Callable[["Figure"], None]
    # The height is in inches.
    height: float = 2.9


class NoChart(NamedTuple):
    """This takes the place of a chart that would mislead, or would have nothing to show."""

    title: str
    reason: str


def legible(text: str) -> str:
    """Escape control characters and lone surrogates, so that text is safe in XML or a figure."""
    return _ILLEGIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def folded(text: str, width: int = 58, lines: int = 2) -> str:
    """Wrap and shorten the user's text to fit a figure."""
    text = " ".join(legible(text[: 4 * width * lines]).split())
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    parts = textwrap.wrap(text, int(width / (1 + wide / max(len(text), 1))))
    return "\n".join(parts[:lines]) + ("…" if len(parts) > lines else "")


def number(value: float) -> str:
    return "∞" if value == math.inf else f"{value + 0.0:.4g}"


def power_of_ten(value: float) -> str:
    """Format a power of ten without mathtext, which our style turns off."""
    exponent = round(math.log10(value))
    return f"{value:,g}" if -3 <= exponent <= 3 else "10" + str(exponent).translate(_SUPERSCRIPTS)


def label_powers(axis: "Axis", low: float, high: float) -> None:
    """Put ticks at a few powers of ten between these limits of a logarithmic axis."""
    least, most = math.ceil(math.log10(low)), math.floor(math.log10(high))
    step = max(1, math.ceil((most - least) / 5))
    ticks = [10.0**k for k in range(least, most + 1) if k % step == 0]
    axis.set_ticks(ticks, [power_of_ten(tick) for tick in ticks])
    axis.set_ticks([], minor=True)


def add_legend(figure: "Figure", columns: int = 3, first: Sequence[str] = ()) -> None:
    """Add a legend below the axes, where it hides nothing, with each label once."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    entries = {label: entries[label] for label in first if label in entries} | entries
    figure.legend([*entries.values()], [*entries], loc="outside lower center", ncols=columns)
