"""What all of a report's charts share. Matplotlib is not imported until one is drawn.

Makes any string fit to be written into XML, HTML or a figure.
"""

import math
import re
import textwrap
import unicodedata
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

# XML 1.0 and UTF-8 have no way to write most of these. The rest would reorder the text after them.
_ILLEGIBLE = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def legible(text: str) -> str:
    """With control characters and lone surrogates spelled as Python spells them."""
    return _ILLEGIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# Blue and orange stay apart under each kind of colour blindness, and differ in lightness for print.
BLUE, ORANGE, INK, GREY, SHADE = "#0b5394", "#e08a00", "#1c1c1c", "#666666", "#dedede"
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Chart(NamedTuple):
    title: str
    # How to read it.
    caption: str
    # What it shows, for a reader who cannot see it.
    summary: str
    draw: Callable[["Figure"], None]
    # In inches.
    height: float = 2.9


class NoChart(NamedTuple):
    """Stands where a picture would mislead, or has nothing to show."""

    title: str
    reason: str


def folded(text: str, width: int = 58, lines: int = 2) -> str:
    """The user's text, cut to fit a figure."""
    text = " ".join(legible(text[: 4 * width * lines]).split())
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    parts = textwrap.wrap(text, int(width / (1 + wide / max(len(text), 1))))
    return "\n".join(parts[:lines]) + "…" * (len(parts) > lines)


def number(value: float) -> str:
    return "∞" if value == math.inf else f"{value + 0.0:.4g}"


def power_of_ten(value: float, _: Any = None) -> str:
    """Matplotlib's own labels on a log scale need mathtext, which is off."""
    exponent = round(math.log10(value))
    return f"{value:,g}" if -3 <= exponent <= 3 else "10" + str(exponent).translate(_RAISED)


def label_powers(axis: "Axis", low: float, high: float) -> None:
    """On a log scale between these limits."""
    least, most = math.ceil(math.log10(low)), math.floor(math.log10(high))
    step = max(1, math.ceil((most - least) / 5))
    ticks = [10.0**k for k in range(least, most + 1) if k % step == 0]
    axis.set_ticks(ticks, [power_of_ten(tick) for tick in ticks])
    axis.set_ticks([], minor=True)


def add_legend(figure: "Figure", columns: int = 3, first: Sequence[str] = ()) -> None:
    """Below the axes, where it hides nothing. Each label comes once."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    entries = {label: entries[label] for label in first if label in entries} | entries
    figure.legend([*entries.values()], [*entries], loc="outside lower center", ncols=columns)
