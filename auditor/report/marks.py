"""Reads an entry of a comparison as a mark between its limits, and draws it on a log scale."""

import math
from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR
from typing import TYPE_CHECKING, Any, NamedTuple

from auditor.report.charts import BLUE, INK, ORANGE, number, power_of_ten
from auditor.report.columns import (
    NOT_ASKED_FOR,
    is_exact,
    is_lower_figure,
    proved_limit,
    upper_limit,
    words_for,
)
from auditor.report.losses import format_bound, is_growing
from auditor.report.model import Fields

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Mark(NamedTuple):
    colour: str
    # The shapes tell results apart without colour.
    shape: str


MARKS = (
    Mark(BLUE, "o"),
    Mark(ORANGE, "s"),
    Mark(INK, "^"),
    Mark("#00876c", "D"),
    Mark("#a23b8c", "v"),
    Mark("#4aa3df", "P"),
)
HOW_TO_READ = (
    "A mark with an arrow is a lower bound, and the true loss may lie anywhere beyond it. A line "
    "with a bar at each end joins a lower and an upper limit. A hollow mark is an estimate, and a "
    "filled one with neither arrow nor bars is exact."
)
# A smaller loss is drawn as about 0.
_LEAST = 1e-9
# A loss just under a power of ten, such as 0.0999, adds no further power to a scale.
_SLACK = 0.01
# Matplotlib's own arithmetic on a scale overflows near the largest float.
LARGEST = 1e100


def in_groups(items: Sequence[Any], size: int = len(MARKS)) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def why_not(entries: Iterable[Fields]) -> str:
    """Return why these entries have no figure, from one that was asked for if there is any."""
    reasons = (entry.unavailable for entry in entries if "unavailable" in entry)
    return min(reasons, key=lambda reason: reason == NOT_ASKED_FOR)


def is_estimate(entry: Fields) -> bool:
    """Return whether an entry's best figure is its estimate, and not a bound or the exact value."""
    return not (entry.estimate is None or is_lower_figure(entry) or is_exact(entry))


def value_of(entry: Fields) -> float:
    """Return the value to plot: the estimate if it can be trusted, or else the lower bound."""
    return entry.estimate if is_estimate(entry) else entry.lower


def upper_of(entry: Fields) -> float:
    """Return an entry's upper limit, measured or proved, or ∞ if it has none."""
    measured = math.inf if is_growing(entry.notes) else upper_limit(entry)
    # An estimate's line shows its error, which a bound on the worst pair says nothing of.
    return measured if is_estimate(entry) else min(measured, proved_limit(entry))


def is_plottable(entry: Fields) -> bool:
    """Return whether an entry was measured, and has a place on an axis with no tick for ∞."""
    return "lower" in entry and abs(value_of(entry)) < LARGEST and not words_for(entry)


def limits_of(entry: Fields) -> list[float]:
    """Return the two ends of an entry's line on such an axis. An infinite end is at the mark."""
    ends = entry.lower, upper_of(entry)
    return [end if abs(end) < LARGEST else value_of(entry) for end in ends]


def in_words(entry: Fields) -> str:
    if words := words_for(entry):
        return words
    if is_exact(entry):
        return number(value_of(entry))
    if is_estimate(entry):
        return f"about {number(entry.estimate)}"
    lower, upper = format_bound(entry.lower, math.inf, ROUND_FLOOR), upper_of(entry)
    if upper == math.inf:
        return f"at least {lower}"
    return f"from {lower} to {format_bound(upper, math.inf, ROUND_CEILING)}"


class LogScale(NamedTuple):
    """This scale spans some powers of ten, with an extra tick at either end for 0 and for ∞."""

    least: int
    most: int

    @classmethod
    def of(cls, entries: Iterable[Fields]) -> "LogScale":
        """Return the scale that holds these entries' marks and upper limits."""
        values = [f(x) for x in entries if not words_for(x) for f in (value_of, upper_of)]
        powers = [math.log10(value) for value in values if _LEAST <= value < math.inf] or [0.0]
        return cls(math.floor(min(powers) + _SLACK), math.floor(max(powers) + _SLACK) + 1)

    @property
    def step(self) -> float:
        return (self.most - self.least) / 7

    @property
    def ends(self) -> tuple[float, float]:
        return self.least - 1.4 * self.step, self.most + 1.4 * self.step

    def place(self, value: float) -> float:
        if value == math.inf:
            return self.most + self.step
        # A lower limit under the scale's first power is rounded down, to 0.
        is_on_scale = value >= _LEAST and math.log10(value) + _SLACK >= self.least
        return math.log10(value) if is_on_scale else self.least - self.step

    def place_of(self, entry: Fields) -> float:
        # A loss in words is off the scale, but not at ∞, since an infinite loss was not shown.
        return self.most + 0.5 * self.step if words_for(entry) else self.place(value_of(entry))

    def ticks(self) -> tuple[list[float], list[str]]:
        powers = range(self.most, self.least - 1, -math.ceil((self.most - self.least) / 4))
        ticks = {float(power): power_of_ten(10.0**power) for power in powers}
        if self.most - self.least <= 2 and max(-self.least, self.most) <= 3:
            ticks |= {math.log10(3 * 10.0**k): f"{3 * 10.0**k:g}" for k in powers[1:]}
        return [self.place(0), *ticks, self.place(math.inf)], ["≈0", *ticks.values(), "∞"]


def draw_loss(
    axes: "Axes",
    entry: Fields,
    scale: LogScale,
    across: float,
    mark: Mark,
    *,
    is_upright: bool,
    size: float = 4.5,
) -> None:
    """Draw a loss with its limits along one axis, at the position `across` on the other."""

    def plot(places: list[float], style: str, **more: Any) -> None:
        others = [across] * len(places)
        points = (others, places) if is_upright else (places, others)
        axes.plot(*points, style, color=mark.colour, linewidth=1, **more)

    place, bar = scale.place_of(entry), "_" if is_upright else "|"
    if words_for(entry):
        plot([place, place + 0.5 * scale.step], ":")
    elif not is_exact(entry):
        lower, upper = scale.place(entry.lower), upper_of(entry)
        if upper < math.inf:
            plot([lower, scale.place(upper)], f"{bar}-", markersize=6)
        else:
            tip = place + 0.8 * scale.step
            plot([lower, tip], "-")
            plot([tip], "2" if is_upright else "4", markersize=7)
    fill = "white" if is_estimate(entry) else mark.colour
    plot([place], mark.shape, mfc=fill, markersize=size, zorder=3)
