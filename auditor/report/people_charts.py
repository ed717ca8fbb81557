"""Charts who is exposed: the people of a dataset, in order of their leave-one-out KL."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from auditor.report.charts import BLUE, GREY, ORANGE, Chart, NoChart, folded, label_powers, number
from auditor.report.columns import LEAVE_ONE_OUT, heading_of, is_lower_figure
from auditor.report.losses import in_words
from auditor.report.marks import LogScale, in_groups, why_not
from auditor.report.model import Column, Fields
from auditor.report.people import INFINITE, Tie, ranking, without_spread

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TITLE = "Who is most exposed"
_MOST_PANELS, _MOST_LABELS = 3, 5
# With more people than this, ranks go on a log scale, and all but the first few become a band.
_MOST_MARKS, _FIRST_FEW, _STEPS_OF_BAND = 100, 20, 150
# A highest loss that is over this multiple of the lower quartile calls for a log scale.
_WIDEST_LINEAR = 10
# Losses that lie further under the highest, or under this floor, are drawn as about 0.
_MOST_POWERS, _LEAST_POWER = 8, -9
_BAND, _OFF_SCALE = "#b9d3ea", "#f0f0f0"


class _Panel(NamedTuple):
    """This holds one result's people, in order. A loss that is given in words is ∞ here."""

    name: str
    entry: Fields
    ties: list[Tie]
    lower: np.ndarray
    estimate: np.ndarray
    # It is ∞ where a person has no upper limit, or a huge one.
    upper: np.ndarray

    @classmethod
    def of(cls, name: str, entry: Fields) -> "_Panel":
        ties = ranking(entry)
        limits = [
            [math.inf] * 3 if tie.words else [row.lower, row.estimate, _upper_of(row)]
            for tie in ties
            for row in tie.rows
        ]
        return cls(name, entry, ties, *np.array(limits).T)


def _upper_of(row: Fields) -> float:
    return math.inf if row.upper is None or in_words(row.upper) else row.upper


def people_charts(columns: list[Column]) -> list[Chart | NoChart]:
    """Return a panel for each result that ranks its people, all on one scale."""
    having = [column for column in columns if LEAVE_ONE_OUT in column.per_instance]
    entries = [column.per_instance[LEAVE_ONE_OUT] for column in having]
    panels = [
        _Panel.of(" ".join(heading_of(column, columns).split("\n")), entry)
        for column, entry in zip(having, entries, strict=True)
        if "unavailable" not in entry and "rows" in entry and not without_spread(entry)
    ]
    if not panels:
        return [NoChart(_TITLE, _why_none(entries))] if entries else []
    scale, left_out = _log_scale(panels), len(columns) - len(panels)
    return [_chart(group, scale, left_out) for group in in_groups(panels, _MOST_PANELS)]


def _why_none(entries: list[Fields]) -> str:
    measured = next((entry for entry in entries if "unavailable" not in entry), None)
    if measured is None:
        return why_not(entries)
    if words := without_spread(measured):
        return f"nobody is ranked, since the table gives KL as “{words}”"
    return "resampled people have no rows. Add dataset=Table(...) to see your own"


def _log_scale(panels: Sequence[_Panel]) -> LogScale | None:
    """Return a log scale for these people, or None if a linear one shows them as well."""
    losses = np.concatenate([panel.estimate for panel in panels])
    positive = losses[(losses > 0) & (losses < math.inf)]
    is_narrow = not positive.size or positive.max() <= _WIDEST_LINEAR * np.quantile(positive, 0.25)
    if is_narrow and losses.max() < math.inf:
        return None
    if not positive.size:
        return LogScale(-1, 0)
    most = max(math.floor(math.log10(positive.max())), _LEAST_POWER) + 1
    least = math.floor(math.log10(positive.min()))
    uppers = np.concatenate([panel.upper for panel in panels])
    top = math.ceil(math.log10(uppers[uppers < math.inf].max(initial=10.0 ** (most - 1))))
    return LogScale(max(least, most - _MOST_POWERS, _LEAST_POWER), max(most, top))


def _chart(panels: Sequence[_Panel], scale: LogScale | None, left_out: int) -> Chart:
    def draw(figure: "Figure") -> None:
        every = figure.subplots(len(panels), squeeze=False, sharey=True)[:, 0].tolist()
        for axes, panel in zip(every, panels, strict=True):
            _draw_people(axes, panel, scale)
            _label_ranks(axes, panel.estimate.size)
            _label_rows(axes, panel, scale)
            title = folded(panel.name, 40, 1) + ", at least" * is_lower_figure(panel.entry)
            axes.set_title(title, loc="left", fontsize=9, pad=18)
            axes.set_ylabel("KL, left out" + " (log scale)" * (scale is not None))
        _label_losses(every, panels, scale)

    caption = (
        "Each mark is one person: the KL between the releases with and without their record. Its "
        "line joins its limits. The most exposed are labelled by their row in the dataset."
    )
    if any(panel.estimate.size > _MOST_MARKS for panel in panels):
        caption += f" After the first {_FIRST_FEW}, people form a curve, and their limits a band."
    if any(np.isinf(panel.upper[panel.estimate < math.inf]).any() for panel in panels):
        caption += " A triangle has no useful upper limit."
    if any(is_lower_figure(panel.entry) for panel in panels):
        caption += " Where it says “at least”, the true values may be higher."
    if any(panel.ties[0].words for panel in panels):
        caption += " People above the scale tie, and stand in no order."
    if left_out:
        caption += f" It leaves out {left_out} of the results, which rank nobody reliably."
    summary = " ".join(
        f"{folded(panel.name, 200, 1)}: "
        + "; ".join(
            f"{_name_of(tie)} {tie.words or number(tie.rows[0].estimate)}"
            for tie in panel.ties[:_MOST_LABELS]
        )
        + "."
        for panel in panels
    )
    return Chart(_TITLE, caption, summary, draw, 0.7 + 2.2 * len(panels))


def _heights(losses: np.ndarray, scale: LogScale | None) -> np.ndarray:
    return losses if scale is None else np.array([scale.place(loss) for loss in losses])


def _draw_people(axes: "Axes", panel: _Panel, scale: LogScale | None) -> None:
    count, is_open = panel.estimate.size, np.isinf(panel.upper) & (panel.estimate < math.inf)
    upper = np.where(is_open, panel.estimate, panel.upper)
    low, middle, high = (_heights(x, scale) for x in (panel.lower, panel.estimate, upper))
    ranks = np.arange(1, count + 1)
    has_mark = ranks <= (count if count <= _MOST_MARKS else _FIRST_FEW)
    axes.vlines(ranks[has_mark], low[has_mark], high[has_mark], color=BLUE, linewidth=0.8)
    for shape, chosen in (("o", has_mark & ~is_open), ("^", has_mark & is_open)):
        size = 4.5 if count <= 30 else 2.8
        axes.plot(ranks[chosen], middle[chosen], shape, color=BLUE, markersize=size, zorder=3)
    if count > _MOST_MARKS:
        # Each step of the band holds the limits of all its people, and the page stays small.
        starts = np.unique(np.geomspace(_FIRST_FEW, count - 1, _STEPS_OF_BAND).round().astype(int))
        ends = np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts)
        edges, (bottom, top) = [*(starts + 0.5), count + 0.5], ([*x, x[-1]] for x in ends)
        axes.fill_between(edges, bottom, top, step="post", color=_BAND, linewidth=0)
        finite = middle.copy()
        if (tied := int(np.isinf(panel.estimate).sum())) > _FIRST_FEW:
            axes.plot([_FIRST_FEW + 1, tied], [middle[0]] * 2, color=BLUE, linewidth=2.8)
            finite[:tied] = math.nan
        axes.plot(ranks[_FIRST_FEW:], finite[_FIRST_FEW:], color=BLUE, linewidth=1.4)


def _label_ranks(axes: "Axes", count: int) -> None:
    if count > _MOST_MARKS:
        axes.set(xscale="log", xlim=(0.75, 1.3 * count))
        label_powers(axes.xaxis, 1, count)
    else:
        step = next(step for step in (1, 2, 5, 10, 20) if count <= 8 * step)
        axes.set_xticks(sorted({1, *range(step, count + 1, step)}))
        axes.set_xlim(0.5 - 0.02 * count, 0.5 + 1.02 * count)
    who = "person" if count == 1 else "people"
    axes.set_xlabel(f"rank among {count:,} {who}" + " (log scale)" * (count > _MOST_MARKS))


def _label_losses(
    every: Sequence["Axes"], panels: Sequence[_Panel], scale: LogScale | None
) -> None:
    """Label the axis that the panels share. It has a place for 0 or ∞ only if someone is there."""
    for axes in every:
        axes.grid(axis="y")
    if scale is None:
        top = every[0].get_ylim()[1] if any(x.estimate.any() for x in panels) else 1.0
        every[0].set_ylim(-0.04 * top, 1.08 * top)
        every[0].locator_params("y", nbins=5)
        return
    places, labels = scale.ticks()
    beyond = {panel.ties[0].words for panel in panels} - {None}
    labels[-1] = "∞" if beyond == {INFINITE} else "off\nscale"
    has_zero = any(
        scale.place(panel.lower.min()) < scale.least - scale.step / 2 for panel in panels
    )
    bottom = scale.ends[0] if has_zero else scale.least - 0.3 * scale.step
    top = scale.ends[1] if beyond else scale.most + 0.3 * scale.step
    for axes in every:
        for is_used, *span in ((has_zero, bottom, scale.least), (beyond, scale.most, top)):
            if is_used:
                axes.axhspan(*span, color=_OFF_SCALE, linewidth=0, zorder=0)
    every[0].set_yticks(places, labels)
    every[0].set_ylim(bottom, top)


def _name_of(tie: Tie) -> str:
    return f"{len(tie.rows):,} tied" if tie.rows[1:] else f"row {tie.rows[0].row}"


def _label_rows(axes: "Axes", panel: _Panel, scale: LogScale | None) -> None:
    """Name the first people in a strip above the panel, where no label can hide a mark."""
    line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 3}
    shown = [tie for tie in panel.ties[:_MOST_LABELS] if tie.rows[0].estimate > 0]
    rank, across = 1, -math.inf
    for place, tie in enumerate(shown):
        at = rank, _heights(panel.estimate[rank - 1 : rank], scale)[0]
        above = axes.transAxes.inverted().transform(axes.transData.transform((rank, 1)))[0]
        # A label stands over its mark, unless that crowds the one before or those to come.
        last = 1 - (len(shown) - place - 0.5) / _MOST_LABELS
        across = min(max(above, across + 1 / _MOST_LABELS, 0.3 / _MOST_LABELS), last)
        axes.annotate(
            _name_of(tie),
            at,
            (across, 1.02),
            textcoords="axes fraction",
            ha="center",
            va="bottom",
            fontsize=8,
            arrowprops=line | {"relpos": (0.5, 0)},
        )
        axes.plot(*at, "o", mfc="none", color=ORANGE, markersize=7, zorder=4)
        rank += len(tie.rows)
