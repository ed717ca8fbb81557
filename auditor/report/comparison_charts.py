"""Charts a comparison: the variants, the spread of ε over people, and KL against the gap."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from auditor.report.charts import (
    BLUE,
    GREY,
    INK,
    Chart,
    NoChart,
    add_legend,
    folded,
    label_powers,
    number,
)
from auditor.report.columns import LEAVE_ONE_OUT, heading_of, is_lower_figure, label_of, words_for
from auditor.report.losses import UNBOUNDED
from auditor.report.marks import (
    HOW_TO_READ,
    MARKS,
    LogScale,
    Mark,
    draw_loss,
    in_groups,
    in_words,
    is_plottable,
    limits_of,
    upper_of,
    value_of,
    why_not,
)
from auditor.report.model import Column, Fields
from auditor.report.people import INFINITE, words_for_part
from auditor.report.sweep_charts import sweep_charts

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_VARIANTS, _SPREAD, _GAP = "The variants", "ε from person to person", "On-average KL and the gap"
_MOST_BOXES = 12
# On a linear scale wider than this multiple of the least median, that box would be a dot.
_WIDEST_LINEAR = 100
_BOX = "minimum", "percentile_25", "median", "percentile_75", "maximum"


class _Named(NamedTuple):
    name: str
    column: Column


class _Point(NamedTuple):
    # This is its index among all results.
    place: int
    name: str
    kl: Fields
    gap: Fields


def comparison_charts(columns: list[Column]) -> list[Chart | NoChart]:
    named = [_Named(" ".join(heading_of(each, columns).split("\n")), each) for each in columns]
    return [
        *_variant_charts(named),
        *_spread_charts(named),
        *_gap_charts(named),
        *sweep_charts(columns),
    ]


def _variant_charts(named: list[_Named]) -> list[Chart | NoChart]:
    entries = [entry for each in named for entry in each.column.variants.values()]
    if not any("lower" in entry for entry in entries):
        return [NoChart(_VARIANTS, why_not(entries))]
    scale = LogScale.of(entry for entry in entries if "lower" in entry)
    rows = [k for k in named[0].column.variants if any("lower" in c.variants[k] for _, c in named)]
    return [_variant_chart(group, rows, scale) for group in in_groups(named)]


def _variant_chart(named: Sequence[_Named], rows: list[str], scale: LogScale) -> Chart:
    def draw(figure: "Figure") -> None:
        axes = figure.add_subplot()
        for place, ((name, column), mark) in enumerate(zip(named, MARKS, strict=False)):
            offset = 0.8 * ((place + 0.5) / len(named) - 0.5)
            axes.plot([], [], mark.shape, color=mark.colour, label=folded(name, 50, 1))
            for row, key in enumerate(rows):
                if "lower" in column.variants[key]:
                    _draw_variant(axes, column.variants[key], scale, row + offset, mark)
        for row in range(0, len(rows), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="#f3f3f3", linewidth=0, zorder=0)
        axes.set_yticks(range(len(rows)), list(map(label_of, rows)))
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel="privacy loss (log scale)")
        axes.tick_params(axis="y", length=0)
        axes.set_xticks(*scale.ticks())
        axes.set_xlim(scale.ends)
        axes.grid(axis="x")
        add_legend(figure, 1)

    caption = (
        f"Further right is less private. {HOW_TO_READ} Each row measures something else, so "
        "compare results within a row."
    )
    if any(words_for(v) for _, c in named for v in c.variants.values() if "lower" in v):
        caption += " A mark with words beside it is off the scale, and is no measurement."
    summary = " ".join(
        f"{folded(name, 200, 1)}: "
        + ", ".join(
            f"{label_of(k)} {in_words(v)}" for k, v in column.variants.items() if "lower" in v
        )
        + "."
        for name, column in named
    )
    height = 0.7 + len(rows) * (0.2 + 0.06 * len(named)) + 0.19 * len(named)
    return Chart(_VARIANTS, caption, summary, draw, height)


def _draw_variant(axes: "Axes", entry: Fields, scale: LogScale, row: float, mark: Mark) -> None:
    draw_loss(axes, entry, scale, row, mark, is_upright=False)
    if words := words_for(entry):
        at = (scale.place_of(entry), row), (-6, 0)
        axes.annotate(words, *at, textcoords="offset points", ha="right", va="center", fontsize=7)


def _spread_charts(named: list[_Named]) -> list[Chart | NoChart]:
    epsilons = [
        (f"{name}: {key.replace('_replacement', ' change')}", entry)
        for name, column in named
        for key, entry in column.per_instance.items()
        if key != LEAVE_ONE_OUT
    ]
    boxes = [(name, entry) for name, entry in epsilons if "unavailable" not in entry]
    if not boxes:
        return [NoChart(_SPREAD, why_not(entry for _, entry in epsilons))]
    if all(words_for_part(entry, "percentile_25") for _, entry in boxes):
        words = words_for_part(boxes[0][1], "percentile_25")
        verb = "" if words == UNBOUNDED else "is "
        return [NoChart(_SPREAD, f"for most people ε {verb}{words}, so there is no spread to draw")]
    values = [_drawn(entry, field) for _, entry in boxes for field in _BOX]
    return [_spread_chart(group, values) for group in in_groups(boxes, _MOST_BOXES)]


def _drawn(spread: Fields, field: str) -> float:
    """Return a quantile, or ∞ to put one that is huge or still growing off the scale."""
    return math.inf if words_for_part(spread, field) else spread[field]


def _part_in_words(spread: Fields, field: str) -> str:
    return words_for_part(spread, field) or number(spread[field])


def _spread_chart(boxes: Sequence[tuple[str, Fields]], values: list[float]) -> Chart:
    highest = max(filter(math.isfinite, values), default=0.0) or 1.0
    medians = (_drawn(entry, "median") for _, entry in boxes)
    typical = min((each for each in medians if 0 < each < math.inf), default=highest)
    is_log = highest > _WIDEST_LINEAR * typical
    start, end = (typical / 30, 4 * highest) if is_log else (0.0, 1.15 * highest)

    def draw(figure: "Figure") -> None:
        axes = figure.add_subplot()
        for row, (name, entry) in enumerate(boxes):
            least, lower, median, upper, most = (
                min(max(_drawn(entry, field), start), end) for field in _BOX
            )
            axes.plot(
                [least, most],
                [row, row],
                "|-",
                color=INK,
                linewidth=1,
                markersize=7,
                label="all people",
            )
            axes.barh(
                row,
                upper - lower,
                0.3,
                lower,
                color="#b9d3ea",
                edgecolor=BLUE,
                zorder=3,
                label="middle half",
            )
            axes.plot(median, row, "o", color=BLUE, zorder=4, label="median")
            who, _, change = name.rpartition(": ")
            text = f"{folded(who, 42, 1)}: {change}{', at least' if is_lower_figure(entry) else ''}"
            axes.annotate(
                text,
                (0.01, row - 0.24),
                xycoords=("axes fraction", "data"),
                fontsize=8.5,
                in_layout=False,
            )
        axes.set(ylim=(len(boxes) - 0.6, -0.65), yticks=[])
        if is_log:
            axes.set(xscale="log", xlim=(start, 1.5 * end))
            label_powers(axes.xaxis, start, highest)
        else:
            axes.set_xlim(-0.02 * end, 1.03 * end)
            axes.locator_params("x", nbins=6)
        if math.inf in values:
            ticks = [tick for tick in axes.get_xticks() if 0 <= tick <= highest]
            beyond = {_part_in_words(x, "maximum") for _, x in boxes if _drawn(x, "maximum") > end}
            last = beyond.pop() if len(beyond) == 1 else "off the scale"
            last = "∞" if last == INFINITE else last.replace(" ", "\n", 1)
            axes.set_xticks([*ticks, end], [*map(number, ticks), last])
        axes.set_xlabel("one person's ε (log scale)" if is_log else "one person's ε")
        axes.grid(axis="x")
        add_legend(figure)

    caption = (
        "How much each person's own record can change the odds of an output: when it gives way to "
        "a random record from the population, or to the worst one that was tried. A long line to "
        "the right means that a few people are far more exposed than most."
    )
    if any(is_lower_figure(entry) for _, entry in boxes):
        caption += " Rows that say “at least” are lower bounds: the true values may be higher."
    summary = " ".join(
        f"{folded(name, 200, 1)}: "
        + ", ".join(f"{x} {_part_in_words(entry, x)}" for x in ("minimum", "median", "maximum"))
        + "."
        for name, entry in boxes
    )
    return Chart(_SPREAD, caption, summary, draw, 1.0 + 0.48 * len(boxes))


def _gap_charts(named: list[_Named]) -> list[Chart | NoChart]:
    points = [
        _Point(place, name, column.variants.on_average_kl, column.generalization.gap)
        for place, (name, column) in enumerate(named)
    ]
    known = [each for each in points if "lower" in each.kl and "lower" in each.gap]
    if not known:
        return [NoChart(_GAP, why_not([points[0].kl, points[0].gap]))]
    finite = [each for each in known if is_plottable(each.kl) and is_plottable(each.gap)]
    if not finite:
        return [NoChart(_GAP, "one of the two is infinite or vast")]
    left_out = len(points) - len(finite)
    return [_gap_chart(group, left_out) for group in in_groups(finite, 2 * len(MARKS))]


def _gap_chart(points: Sequence[_Point], left_out: int) -> Chart:
    def errors(entry: Fields) -> np.ndarray:
        lower, upper = limits_of(entry)
        return np.array([[value_of(entry) - lower], [upper - value_of(entry)]]).clip(0)

    def draw(figure: "Figure") -> None:
        axes = figure.add_subplot()
        axes.axhline(0, color=GREY, linewidth=0.7)
        axes.axvline(0, color=GREY, linewidth=0.7)
        for place, name, kl, gap in points:
            colour, marker = MARKS[place % len(MARKS)]
            at = value_of(gap), value_of(kl)
            axes.errorbar(*at, errors(kl), errors(gap), "none", ecolor=colour, elinewidth=0.9)
            if upper_of(kl) == math.inf:
                arrow = {"arrowstyle": "<-", "color": colour, "linewidth": 0.9}
                axes.annotate("", at, (0, 18), textcoords="offset points", arrowprops=arrow)
            label = f"{place + 1}. {folded(name, 50, 1)}"
            axes.plot(*at, marker, color=colour, markersize=6, label=label, zorder=3)
            axes.annotate(str(place + 1), at, (5, 4), textcoords="offset points", fontsize=8)
        axes.margins(0.12)
        axes.locator_params(nbins=5)
        axes.set(xlabel="gap: risk less empirical risk", ylabel="on-average KL")
        add_legend(figure, 1)

    caption = (
        "Higher is less private on average, and further right overfits more. Lines reach to each "
        "figure's limits, and an arrow marks a KL with no upper limit. For a Gibbs posterior, "
        "on-average KL is exactly γ times the gap."
    )
    if left_out:
        caption += f" It leaves out {left_out} where one of the two is infinite, vast or missing."
    summary = " ".join(
        f"{folded(name, 200, 1)}: on-average KL {in_words(kl)}, gap {in_words(gap)}."
        for _, name, kl, gap in points
    )
    return Chart(_GAP, caption, summary, draw, 2.6 + 0.19 * len(points))
