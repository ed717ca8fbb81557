"""Charts a result's bounds against its claim: by δ, by the runs made, or as an interval."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR
from typing import TYPE_CHECKING

import numpy as np

from auditor.options import ONE_RUN
from auditor.report.charts import (
    BLUE,
    FORBIDDEN,
    INK,
    Chart,
    NoChart,
    add_legend,
    label_powers,
    number,
    power_of_ten,
)
from auditor.report.losses import at_least, format_bound, in_words
from auditor.report.model import Result
from auditor.report.text import notes_on
from auditor.spec.claims import ApproxDP, Claim
from auditor.spec.claims.base import claim_of, symbol_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CURVE, _PROGRESS, _RANGE = "ε(δ) against the claim", "The bound as runs accumulate", "The loss"
# δ = 0 is drawn here on the log scale.
_ZERO = 1e-14


def implied_epsilons(claim: Claim, deltas: Sequence[float]) -> np.ndarray:
    """Return, for each δ, about the highest ε of a mechanism that meets the claim.

    Guarantee: none, since it maximises over a grid of events. It is drawn, and decides no verdict.
    Assumes: each event lies on or above the claim's trade-off curve.
    Source: Dong, Roth and Su (2022).
    """
    ends = [delta + (1 - delta) * np.geomspace(1e-15, 0.5, 30) for delta in deltas]
    p = np.unique(np.concatenate([1 / (1 + np.exp(-np.arange(-39, 18, 0.02))), *ends]))
    with np.errstate(all="ignore"):
        logs = np.log(p), np.log(list(map(claim._trade_off(claim._claimed), p.tolist())))
        found = [np.fmax.reduce(ApproxDP(0, d)._event_loss(*logs), initial=0.0) for d in deltas]
    # A claim that Gaussian noise can meet says nothing at δ = 0, though no grid reaches that far.
    is_open = claim._claimed > 0 and math.isfinite(claim._of_gaussian(1.0))
    return np.where(np.equal(deltas, 0) & is_open, np.inf, found)


def curve_chart(result: Result) -> Chart | NoChart:
    """Chart the lower bounds on ε(δ) against the most that the claim allows."""
    if not result.curve:
        return NoChart(_CURVE, "this bound has no witness to measure at other values of δ")
    shown = {point.delta: point.lower for point in result.curve}
    if result.claim.get("delta", 0) > 10 * _ZERO:
        shown[result.claim.delta] = max(shown.get(result.claim.delta, 0.0), result.lower)
    deltas, lowers = np.array(sorted(shown.items())).T
    fine = np.unique([*deltas, *np.geomspace(deltas[1], max(deltas[-1], 0.5), 90)])
    claimed = implied_epsilons(claim_of(result.claim)._distance, fine.tolist())
    # A note that the loss is growing applies to the result's own bound, and to any as high.
    notes = [result.notes if lower >= 0.99 * result.lower else [] for lower in lowers]
    words = [in_words(*point) for point in zip(lowers, notes, strict=True)]
    is_worded = [bool(each) for each in words]

    def draw(figure: "Figure") -> None:
        axes = figure.add_subplot()
        high = _y_limit(np.where(is_worded, np.inf, lowers), claimed)
        top = _set_y_axis(axes, high, lowers, words)
        places, line = np.maximum(fine, _ZERO / 2), np.where(np.isinf(claimed), np.nan, claimed)
        floor = line.clip(max=high if top > high else np.inf)
        axes.fill_between(places, floor, floor.clip(min=2 * top), color=FORBIDDEN, linewidth=0)
        line[line > floor] = np.nan  # It must not run through the row of values beyond the scale.
        axes.plot(places, line, "--", color=INK, linewidth=1.3, label="most that the claim allows")
        axes.plot(
            np.maximum(deltas, _ZERO),
            np.where(is_worded, top, np.minimum(lowers, top)),
            "o-",
            color=BLUE,
            linewidth=0.8,
            drawstyle="steps-pre",  # A bound at one δ holds at smaller ones, and not at larger.
            clip_on=False,
            label="ε is at least",
        )
        ticks = [1e-12, 1e-9, 1e-6, 1e-3, 0.1]
        axes.set(xscale="log", xlim=(_ZERO / 2, fine[-1]), xlabel="δ", ylabel="ε")
        axes.set_xticks([_ZERO, *ticks], ["0", *map(power_of_ten, ticks)])
        axes.set_xticks([], minor=True)
        add_legend(figure, 2)

    is_limited = np.isfinite(claimed)
    sentences = {
        "Each point is a lower bound on ε, when outputs of probability δ are set aside.": True,
        "One in the tinted area contradicts the claim.": is_limited.any(),
        "Where there is no dashed line, the claim sets no limit.": not is_limited.all(),
        "Low points prove nothing, since the true ε may be higher.": result.verdict != "verified",
    }
    caption = " ".join(text for text, applies in sentences.items() if applies)
    points = zip(deltas, lowers, notes, claimed[np.searchsorted(fine, deltas)], strict=True)
    summary = " ".join(
        f"At δ = {delta:g}, ε {_at_least(lower, own)}, and the claim allows {number(limit)}."
        for delta, lower, own, limit in points
    )
    return Chart(_CURVE, caption, summary, draw)


def progress_chart(result: Result) -> Chart | NoChart:
    """Chart the lower bound against the number of runs that tested the witness."""
    if reason := _why_no_progress(result):
        return NoChart(_PROGRESS, reason)
    symbol = symbol_of(result.claim.notion)
    runs, lowers = np.array([[look.samples, look.lower] for look in result.progress]).T

    def draw(figure: "Figure") -> None:
        axes = figure.add_subplot()
        highest = lowers[np.isfinite(lowers)].max(initial=result.claimed)
        top = _set_y_axis(axes, 1.18 * (highest or 1.0), lowers)
        axes.axhspan(result.claimed, 2 * top, color=FORBIDDEN, linewidth=0, zorder=0)
        axes.axhline(result.claimed, linestyle="--", color=INK, linewidth=1.3, label="the claim")
        label = f"{symbol} is at least"
        axes.plot(runs, lowers.clip(max=top), "o-", color=BLUE, clip_on=False, label=label)
        ends = min(runs[0] / 1.5, runs[-1] / 70), 1.5 * runs[-1]
        axes.set(xscale="log", xlim=ends, xlabel="runs that tested the witness", ylabel=symbol)
        label_powers(axes.xaxis, *ends)
        add_legend(figure)

    caption = (
        "The search chose a witness, and fresh runs then tested it. The claim is violated once the "
        "lower bound enters the tinted area."
    )
    if result.verdict != "violated":
        caption += (
            f" This audit got as far as {_rounded_down(result.lower, result.claimed)}. More runs, "
            "or other datasets, could show more."
        )
    looks = (
        f"{_rounded_down(low, result.claimed)} after {n:,.0f} runs"
        for n, low in zip(runs, lowers, strict=True)
    )
    summary = f"The claim is {number(result.claimed)}. {symbol} is at least {', '.join(looks)}."
    return Chart(_PROGRESS, caption, summary, draw)


def range_chart(result: Result) -> Chart | NoChart:
    """Chart the interval for a claim about a population, which has no single pair to show."""
    symbol, is_known = symbol_of(result.claim.notion), result.upper is not None
    if in_words(result.lower, notes_on(result), result.claimed):
        return NoChart(_RANGE, f"{symbol} {at_least(result.lower, result.notes, result.claimed)}")
    every = np.array([result.lower, result.estimate, result.upper if is_known else math.inf])
    every[[bool(in_words(each, claimed=result.claimed)) for each in every]] = math.inf

    def draw(figure: "Figure") -> None:
        axes = figure.add_subplot()
        end = 1.25 * max([*every[np.isfinite(every)], result.claimed]) or 1.0
        lower, estimate, upper = every.clip(max=end)
        axes.axvspan(result.claimed, end, color=FORBIDDEN, linewidth=0)
        axes.axvline(result.claimed, linestyle="--", color=INK, linewidth=1.3, label="the claim")
        axes.plot([lower, upper], [0, 0], "|-", color=BLUE, markersize=9, label="its limits")
        if not result.biased_low:
            axes.plot(estimate, 0, "o", color=BLUE, clip_on=False, label="estimate")
        if math.isinf(every[2]):
            text = "∞" if math.isinf(result.lower) else "no upper limit"
            axes.annotate(text, (end, 0), (-3, 9), textcoords="offset points", ha="right")
        axes.set(xlim=(0, end), yticks=[], xlabel=symbol)
        axes.locator_params("x", nbins=5)
        add_legend(figure)

    caption = (
        "The claim is violated if the whole bar lies to the right of the dashed line. It speaks of "
        "many pairs of datasets, drawn from the population and measured together. So there is no "
        "one pair of distributions, no ε(δ) curve, and no history of the bound to draw."
    )
    upper = format_bound(every[2], result.claimed, ROUND_CEILING)
    summary = (
        f"{symbol} lies between {_rounded_down(result.lower, result.claimed)} and {upper}. "
        f"The claim is {number(result.claimed)}."
    )
    return Chart(_RANGE, caption, summary, draw, 1.6)


def _why_no_progress(result: Result) -> str | None:
    if result.method == ONE_RUN:
        return "this bound comes from a single run"
    if result.guarantee != "finite_sample":
        return "this bound was computed, and does not grow with repeated runs"
    return "the runs were judged once, at their end" if len(result.progress) < 2 else None


def _y_limit(lowers: np.ndarray, claimed: np.ndarray) -> float:
    """Choose the top of the ε axis, leaving out a bound at δ = 0 that would flatten the others."""
    highest = lowers[1:][np.isfinite(lowers[1:])].max(initial=0.0)
    if (known := claimed[np.isfinite(claimed)]).size:
        highest = max(highest, min(known.max(), max(4 * highest, 1.5 * known.min())))
    if math.isfinite(claimed[0]):
        highest = max(highest, claimed[0])
    if lowers[0] <= 3 * highest or (highest == 0 and math.isfinite(lowers[0])):
        highest = max(highest, lowers[0])
    return 1.18 * (highest or 1.0)


def _set_y_axis(
    axes: "Axes", high: float, values: np.ndarray, words: Sequence[str | None] = ()
) -> float:
    """Scale the axis to `high`, and return the height at which to draw values beyond it."""
    axes.set_ylim(0, high)
    axes.locator_params("y", nbins=6)
    axes.grid(axis="y")
    labels = words or [None] * values.size
    beyond = [(x, said) for x, said in zip(values, labels, strict=True) if said or x > high]
    if not beyond:
        return high
    least, said = min(beyond, key=lambda each: each[0])
    label = (said or _rounded_down(least)).replace(" ", "\n", 1)
    top = 1.15 * high
    ticks = [tick for tick in axes.get_yticks() if 0 <= tick <= high]
    axes.set_yticks([*ticks, top], [*(f"{tick:.9g}" for tick in ticks), label])
    axes.set_ylim(0, 1.2 * high)
    # This is the usual mark of a broken axis.
    axes.text(
        0,
        (high + top) / 2,
        "≈",
        transform=axes.get_yaxis_transform(),
        size=13,
        ha="center",
        va="center",
    )
    return top


def _at_least(lower: float, notes: list[str]) -> str:
    if in_words(lower, notes):
        return at_least(lower, notes)
    return f"is at least {_rounded_down(lower)}"


def _rounded_down(lower: float, claimed: float = math.inf) -> str:
    return format_bound(lower, claimed, ROUND_FLOOR)
