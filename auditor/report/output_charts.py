"""Charts the release's distributions on the two datasets, with the witness's event shaded."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from auditor.options import ONE_RUN
from auditor.report.charts import (
    BLUE,
    INK,
    ORANGE,
    SHADE,
    Chart,
    NoChart,
    add_legend,
    folded,
    label_powers,
    number,
)
from auditor.report.model import Fields, Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_TITLE = "Outputs on the two datasets"
_SOURCES = {
    "counted": "All of it is counted in the runs that tested the witness.",
    "computed": "All of it is computed from the model.",
    "weighted": "On b it is computed, and on a estimated from runs steered to the tail.",
    "chains": "All of it is estimated from the NUTS chains.",
}
_NOT_COMPUTED = "the bound comes from the model's formula alone, and neither law was computed"
_ABOUT_CANARIES = (
    "A fair coin decided each canary, and each was then given a score from the one release. The "
    "further apart the two groups lie, the more the release gives the coins away. The shaded "
    "scores are the surest, and only they were used as guesses."
)
# An event that is rarer than this, on either side, needs a log scale to be seen.
_RARE = 0.004
_LEAST_DRAWN = 1e-300
# These are the heights, in inches, of a line of an outcome's label and of its two bars.
_LINE, _BARS = 0.155, 0.34


class _Labels(NamedTuple):
    a: str
    b: str
    event: str
    quantity: str


_OF_PAIR = _Labels("on dataset a", "on dataset b", "the event", "probability")
_OF_CANARIES = _Labels("coin was heads", "coin was tails", "guessed", "share of canaries")


def outputs_chart(result: Result) -> Chart | NoChart:
    found = result.distributions or _of_event_alone(result.witness)
    if found is None:
        return NoChart(_TITLE, _NOT_COMPUTED)
    is_one_run = result.method == ONE_RUN
    words = _OF_CANARIES if is_one_run else _OF_PAIR
    bins = [each for each in found.bins if math.isfinite(each.high - each.low)]
    ends = [each for each in found.bins if not math.isfinite(each.high - each.low)]
    tails = [] if bins else [_tail_outcome(found.axis, each) for each in ends]
    outcomes = [*found.outcomes, *tails]
    on_a, on_b = _mass([each for each in found.bins + found.outcomes if each.in_event])
    is_log = 0 < on_a < _RARE or 0 < on_b < _RARE / 4
    labels = [folded(each.label, 54, 3) for each in outcomes]
    heights = [2.5] if bins else []
    if outcomes:
        heights.append(_height_of(labels) + 0.45)

    def draw(figure: "Figure") -> None:
        panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
        if bins:
            _draw_bins(panels[0].add_subplot(), found, bins, words, is_log=is_log)
        if outcomes:
            _draw_outcomes(panels[-1].add_subplot(), outcomes, labels, words, is_log=is_log)
        add_legend(figure, first=(words.a, words.b))

    sentences = [_ABOUT_CANARIES] if is_one_run else _about_pair(result, found, bins)
    if is_log:
        sentences.append("The scale is logarithmic, since the event is rare.")
    if bins and max(beyond := _mass(ends)) > 0.01:
        sentences.append("Beyond the ends lie {:.2g} on a and {:.2g} on b.".format(*beyond))
    title = "Scores of the canaries" if is_one_run else _TITLE
    summary = _summary(found.axis, bins, outcomes, words)
    return Chart(title, " ".join(sentences), summary, draw, sum(heights) + 0.35)


def _of_event_alone(witness: Fields | None) -> Fields | None:
    """Return two outcomes, the event and its complement, if their probabilities are known."""
    if not witness or "probability_a" not in witness:
        return None
    a, b = witness.probability_a, witness.probability_b
    outcomes = [
        Fields(label=witness.event.description, a=a, b=b, in_event=True),
        Fields(label="all other outputs", a=1 - a, b=1 - b, in_event=False),
    ]
    return Fields(source=None, axis=None, bins=[], outcomes=outcomes)


def _mass(parts: Sequence[Fields]) -> tuple[float, float]:
    return sum(each.a for each in parts), sum(each.b for each in parts)


def _tail_outcome(axis: str, end: Fields) -> Fields:
    side = f"> {number(end.low)}" if end.high == math.inf else f"≤ {number(end.high)}"
    return Fields(end, label=f"{axis} {side}")


def _about_pair(result: Result, found: Fields, bins: list[Fields]) -> list[str]:
    assert result.witness is not None
    inside = [each for each in found.bins + found.outcomes if each.in_event]
    sentences = ["The more the two differ, the more an output tells which dataset was used."]
    if "point" in found:
        is_shown = bins and bins[0].low <= found.point <= bins[-1].high
        place = "marked by the dotted line" if is_shown else "far out in the tail, off this chart"
        sentences.append(
            f"The witness is a single point, at {number(found.point)}, {place}: the two densities "
            "differ there by the highest ratio that was found."
        )
    elif inside:
        a, b = _mass(inside)
        is_shaded = _event_intervals(bins) or any(x.in_event for x in found.outcomes) or not bins
        name = "The shaded event" if is_shaded else "The event is too slight to shade. It"
        kind = "frequency" if found.source == "counted" else "probability"
        sentences.append(f"{name} has {kind} {number(a)} on a, and {number(b)} on b.")
    elif "probability_a" in result.witness:
        sentences.append("The event is too far out in the tail to be drawn.")
    else:
        sentences.append("This bound weighs all outputs, so no one event is shaded.")
    return [*sentences, _SOURCES[found.source]] if found.source in _SOURCES else sentences


def _summary(axis: str | None, bins: list[Fields], outcomes: list[Fields], words: _Labels) -> str:
    def described(name: str, parts: list[Fields]) -> str:
        a, b = _mass(parts)
        place = f" ({words.event})" if parts[0].in_event else ""
        return f"{folded(name, 200, 1)}{place}: {a:.3g} {words.a}, {b:.3g} {words.b}."

    stretches = [list(run) for _, run in groupby(bins, lambda each: each.in_event)][:8]
    return " ".join(
        [described(f"{axis} from {s[0].low:.4g} to {s[-1].high:.4g}", s) for s in stretches]
        + [described(each.label, [each]) for each in outcomes]
    )


def _event_intervals(bins: list[Fields]) -> list[tuple[float, float]]:
    """Return the intervals in the event. A bin that the event splits goes with its heavier part."""
    ranges = groupby(bins, lambda each: (each.low, each.high))
    leading = (max(parts, key=lambda each: each.a + each.b) for _, parts in ranges)
    runs = (list(run) for is_inside, run in groupby(leading, lambda x: x.in_event) if is_inside)
    return [(run[0].low, run[-1].high) for run in runs]


def _draw_bins(
    axes: "Axes", found: Fields, bins: list[Fields], words: _Labels, *, is_log: bool
) -> None:
    are_points = all(each.low == each.high for each in bins)
    heights = (
        _draw_points(axes, bins, words)
        if are_points
        else _draw_steps(axes, bins, words, is_log=is_log)
    )
    places = np.unique([each.low for each in bins])
    pad = (np.diff(places).min() / 2 if places.size > 1 else 0.5) if are_points else 0.0
    for low, high in _event_intervals(bins):
        _shade(axes.axvspan, low - pad, high + pad, words)
    if bins[0].low <= found.get("point", math.nan) <= bins[-1].high:
        axes.axvline(found.point, color=INK, linestyle=":", label="the witness")
    axes.margins(x=0.02)
    axes.locator_params("x", nbins=6)
    axes.set_xlabel(folded(found.axis.rstrip(","), 52))
    axes.set_ylabel(words.quantity if are_points else f"{words.quantity} per unit")
    if is_log:
        low, high = _log_limits(heights[heights > 0])
        axes.set_yscale("log")
        axes.set_ylim(low, high)
        label_powers(axes.yaxis, low, high)
    else:
        axes.set_ylim(0, 1.08 * heights.max())


def _draw_steps(axes: "Axes", bins: list[Fields], words: _Labels, *, is_log: bool) -> np.ndarray:
    edges = np.unique([[each.low, each.high] for each in bins])
    places = np.searchsorted(edges, [each.low for each in bins])
    a, b = (
        np.bincount(places, [each[side] for each in bins], edges.size - 1) / np.diff(edges)
        for side in "ab"
    )
    heights = np.append(a, b)
    if is_log:  # An empty bin is a gap, since a line would plunge.
        a[a == 0], b[b == 0] = np.nan, np.nan
    axes.stairs(a, edges, baseline=None, color=BLUE, linewidth=1.7, label=words.a, zorder=3)
    axes.stairs(
        b,
        edges,
        baseline=None,
        color=ORANGE,
        linewidth=1.7,
        linestyle=(0, (2.5, 1)),
        label=words.b,
        zorder=4,
    )
    return heights


def _draw_points(axes: "Axes", bins: list[Fields], words: _Labels) -> np.ndarray:
    values, a, b = np.array([[each.low, each.a, each.b] for each in bins]).T
    axes.vlines(values, 0, np.maximum(a, b), color="#aaaaaa", linewidth=0.7)
    common: dict[str, Any] = {"linestyle": "none", "clip_on": False}
    axes.plot(values[a > 0], a[a > 0], "o", color=BLUE, label=words.a, **common)
    axes.plot(
        values[b > 0], b[b > 0], "s", color=ORANGE, mfc="none", mew=1.3, label=words.b, **common
    )
    return np.append(a, b)


def _height_of(labels: Sequence[str]) -> float:
    return sum(_BARS + _LINE * (1 + label.count("\n")) for label in labels)


def _draw_outcomes(
    axes: "Axes", outcomes: list[Fields], labels: list[str], words: _Labels, *, is_log: bool
) -> None:
    """Draw two bars for each outcome, with its label above them. The y axis is in inches."""
    masses = np.array([[each.a, each.b] for each in outcomes])
    low, high = _log_limits(masses[masses > 0]) if is_log else (0.0, masses.max())
    ends = np.array([_height_of(labels[:count]) for count in range(len(labels) + 1)])
    styles: list[dict[str, Any]] = [
        {"color": BLUE, "label": words.a},
        {"facecolor": "white", "edgecolor": ORANGE, "hatch": "//////", "label": words.b},
    ]
    for side, style in enumerate(styles):
        widths, places = np.maximum(masses[:, side] - low, 0), ends[1:] - 0.25 + 0.135 * side
        bars = axes.barh(places, widths, 0.11, low, zorder=3, **style)
        axes.bar_label(bars, [f"{mass:.3g}" for mass in masses[:, side]], padding=3, fontsize=8)
    for each, label, top, bottom in zip(outcomes, labels, ends, ends[1:], strict=False):
        place = {"xy": (0.01, top + 0.02), "xycoords": ("axes fraction", "data")}
        axes.annotate(label, va="top", fontsize=8.5, in_layout=False, **place)  # type: ignore[arg-type]
        if each.in_event:
            _shade(axes.axhspan, top + 0.01, bottom - 0.02, words)
    if is_log:
        axes.set_xscale("log")
        label_powers(axes.xaxis, low, 1.0)
    # This leaves room for each bar's number.
    axes.set_xlim(low, high * (high / low) ** 0.15 if is_log else 1.2 * high)
    axes.set(ylim=(ends[-1], 0), yticks=[], xlabel=words.quantity)
    if not is_log:
        axes.set_xticks([tick for tick in axes.get_xticks() if tick <= min(1.2 * high, 1.0001)])


def _shade(span: Any, start: float, end: float, words: _Labels) -> None:
    span(start, end, color=SHADE, linewidth=1, zorder=0, label=words.event)


def _log_limits(heights: np.ndarray) -> tuple[float, float]:
    return max(float(heights.min()) / 10, _LEAST_DRAWN), 3 * float(heights.max())
