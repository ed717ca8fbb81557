"""Charts a comparison's privacy against its risk, and against each parameter that was swept."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from auditor.report.charts import Chart, NoChart, add_legend, folded, number
from auditor.report.columns import is_exact, label_of, words_for
from auditor.report.marks import (
    HOW_TO_READ,
    LARGEST,
    MARKS,
    LogScale,
    Mark,
    draw_loss,
    in_groups,
    in_words,
    is_estimate,
    is_plottable,
    limits_of,
    value_of,
    why_not,
)
from auditor.report.model import Column, Fields, to_jsonable
from auditor.report.text import format_parameter

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_RISK = "Privacy against risk"
# The first few of these that were measured get a panel each.
_PREFERRED = "pure_dp", "approx_dp", "on_average_kl", "kl", "tv", "random_dp", "personal_dp"
_MOST_PANELS, _MOST_TICKS = 3, 7
_PANEL_HEIGHT, _OFF_SCALE = 1.45, "#f0f0f0"
# Positive numbers that span more than this ratio go on a log scale.
_WIDEST_LINEAR = 8


class _Series(NamedTuple):
    """These are one mechanism's results that differ in a single parameter, or one result."""

    name: str
    columns: list[Column]


def sweep_charts(columns: list[Column]) -> list[Chart | NoChart]:
    """Return no chart for a single result, which has nothing to be set against."""
    if len(columns) < 2:
        return []
    swept = dict.fromkeys(name for own in _by_mechanism(columns) for name in _swept(own))
    against_each = [chart for name in swept for chart in _parameter_charts(columns, name)]
    return [*_risk_charts(columns), *against_each]


def _key(value: Any) -> str:
    """Return what tells a parameter's values apart, the same before and after they are stored."""
    return json.dumps(to_jsonable(value))


def _by_mechanism(columns: list[Column]) -> list[list[Column]]:
    groups: dict[tuple[str, str], list[Column]] = {}
    for column in columns:
        groups.setdefault((column.mechanism, column.file), []).append(column)
    return list(groups.values())


def _values(columns: Iterable[Column], name: str) -> dict[str, Any]:
    return {_key(each.params[name]): each.params[name] for each in columns if name in each.params}


def _swept(own: list[Column]) -> list[str]:
    return [name for name in own[0].params if len(_values(own, name)) > 1]


def _are_numbers(values: Iterable[Any]) -> bool:
    plain = map(to_jsonable, values)
    return all(type(value) in (int, float) and abs(value) < LARGEST for value in plain)


def _longest_sweep(own: list[Column]) -> str | None:
    """Return the numeric parameter that takes the most values, if any was swept."""
    numeric = [name for name in _swept(own) if _are_numbers(_values(own, name).values())]
    return max(numeric, key=lambda name: len(_values(own, name)), default=None)


def _series(own: list[Column], along: str | None, everything: list[Column]) -> list[_Series]:
    """Split one mechanism's results by the parameters other than `along`."""
    first, others = own[0], [name for name in _swept(own) if name != along]
    is_ambiguous = any(x.mechanism == first.mechanism and x.file != first.file for x in everything)
    mechanism = f"{first.file} {first.mechanism}" if is_ambiguous else first.mechanism
    if along and _are_numbers(_values(own, along).values()):
        own = sorted(own, key=lambda column: column.params[along])
    found: dict[str, _Series] = {}
    for column in own:
        held = {name: column.params.get(name) for name in others}
        setting = ", ".join(f"{name}={format_parameter(value)}" for name, value in held.items())
        series = found.setdefault(_key(held), _Series(f"{mechanism} {setting}".strip(), []))
        series.columns.append(column)
    return list(found.values())


def _panels(columns: Sequence[Column]) -> list[str]:
    measured = [row for row in _PREFERRED if any("lower" in x.variants[row] for x in columns)]
    return measured[:_MOST_PANELS]


def _draw_losses(
    axes: "Axes",
    points: Sequence[tuple[float, Fields]],
    scale: LogScale,
    mark: Mark,
    sizes: Sequence[float],
    is_joined: bool = True,
) -> None:
    """Draw losses upright at their positions. The line between them breaks at a missing one."""
    if is_joined:
        heights = [scale.place_of(entry) if "lower" in entry else math.nan for _, entry in points]
        axes.plot([at for at, _ in points], heights, color=mark.colour, linewidth=0.8, alpha=0.5)
    for (at, entry), size in zip(points, sizes, strict=True):
        if "lower" in entry and math.isfinite(at):
            draw_loss(axes, entry, scale, at, mark, is_upright=True, size=size)


def label_losses(axes: "Axes", scale: LogScale, label: str) -> None:
    axes.set_yticks(*scale.ticks())
    for edge, end in zip((scale.least, scale.most), scale.ends, strict=True):
        axes.axhspan(edge, end, color=_OFF_SCALE, linewidth=0, zorder=0)
    axes.set(ylim=scale.ends, ylabel=label)
    axes.grid()


def growing_sizes(count: int) -> list[float]:
    """Return sizes for this many marks, from the smallest to the largest."""
    return np.linspace(3.2, 7, count).tolist() if count > 1 else [5.0]


def _log_if_wide(axes: "Axes", side: Literal["x", "y"], values: Sequence[float]) -> str:
    """Put the x or y axis on a log scale if the values call for one, and return words for that."""
    if not 1 / LARGEST < min(values) < max(values) / _WIDEST_LINEAR:
        axes.locator_params(side, nbins=5)
        return ""
    axes.set(**{f"{side}scale": "log"})
    axis = axes.xaxis if side == "x" else axes.yaxis
    is_narrow = max(values) < 1000 * min(values)
    locator: Any = axis.get_major_locator()
    locator.set_params(subs=(1, 3) if is_narrow else (1,), numticks=_MOST_TICKS)
    # The default labels need mathtext, which our style turns off.
    axis.set_major_formatter(lambda value, _: number(value))
    axis.set_ticks([], minor=True)
    return " (log scale)"


def _add_names(figure: "Figure", series: Sequence[_Series]) -> None:
    """Add the legend. Numbers keep names apart that are alike once they are shortened."""
    for place, (each, mark) in enumerate(zip(series, MARKS, strict=False), 1):
        label = f"{place}. {folded(each.name, 50, 1)}"
        figure.axes[0].plot([], [], mark.shape, color=mark.colour, label=label)
    add_legend(figure, 1)


def _notes(series: Sequence[_Series], rows: Sequence[str]) -> str:
    """Return the sentences that end a caption, on how to read the marks and on what is missing."""
    columns = [column for each in series for column in each.columns]
    entries = [column.variants[row] for column in columns for row in rows]
    notes = [HOW_TO_READ]
    if any("lower" in entry and words_for(entry) for entry in entries):
        notes.append("A mark in the top grey band, short of ∞, is vast and is no measurement.")
    if missing := sum("lower" not in entry for entry in entries):
        notes.append(f"Of the losses, {missing} could not be measured: the table says why.")
    if len({column.neighbours for column in columns}) > 1:
        notes.append("The worst cases are over different neighbours, which the table gives.")
    return " ".join(notes)


def _summary(series: Sequence[_Series], rows: Sequence[str], along: Sequence[str | None]) -> str:
    sentences = []
    for each, name in zip(series, along, strict=True):
        for column in each.columns:
            setting = f" at {name}={format_parameter(column.params[name])}" if name else ""
            entries = {row: column._entries[row] for row in (*rows, "risk")}
            found = [f"{label_of(k)} {in_words(v)}" for k, v in entries.items() if "lower" in v]
            subject = folded(each.name + setting, 200, 1)
            sentences.append(f"{subject}: {', '.join(found) or 'nothing measured'}.")
    return " ".join(sentences)


def _risk_charts(columns: list[Column]) -> list[Chart | NoChart]:
    risks = [column.generalization.risk for column in columns]
    if not any("lower" in risk for risk in risks):
        return [NoChart(_RISK, why_not(risks))]
    placed = [column for column in columns if is_plottable(column.generalization.risk)]
    if not (rows := _panels(placed)):
        return [NoChart(_RISK, "no result has both a finite risk and a measured privacy loss")]
    lines = [
        (series, along)
        for own in _by_mechanism(columns)
        for along in [_longest_sweep(own)]
        for series in _series(own, along, columns)
        if any(is_plottable(column.generalization.risk) for column in series.columns)
    ]
    left_out = len(columns) - len(placed)
    return [_risk_chart(group, rows, placed, left_out) for group in in_groups(lines)]


def _risk_chart(
    lines: Sequence[tuple[_Series, str | None]],
    rows: list[str],
    placed: list[Column],
    left_out: int,
) -> Chart:
    series, along = [each for each, _ in lines], [name for _, name in lines]

    def draw(figure: "Figure") -> None:
        panels = figure.subplots(len(rows), sharex=True, squeeze=False)[:, 0]
        for axes, row in zip(panels, rows, strict=True):
            scale = LogScale.of(x.variants[row] for x in placed if "lower" in x.variants[row])
            for each, mark in zip(series, MARKS, strict=False):
                pairs = [(x.generalization.risk, x.variants[row]) for x in each.columns]
                draw_against_risk(axes, pairs, scale, mark)
            label_losses(axes, scale, label_of(row))
        risks = [value_of(column.generalization.risk) for column in placed]
        panels[-1].set_xlabel("risk" + _log_if_wide(panels[-1], "x", risks))
        _add_names(figure, series)

    caption = "Lower is more private, on a log scale, and further left has less risk."
    if names := " or ".join(dict.fromkeys(folded(name, 40, 1) for name in along if name)):
        caption += f" Along a line, the marks grow with {names}."
    if len({(column.mechanism, column.file) for column in placed}) > 1:
        caption += " Each mechanism's risk is in its own loss, on its own population."
    if left_out:
        caption += f" It leaves out {left_out} whose risk is missing or infinite."
    height = 0.6 + _PANEL_HEIGHT * len(rows) + 0.19 * len(series)
    summary = _summary(series, rows, along)
    return Chart(_RISK, f"{caption} {_notes(series, rows)}", summary, draw, height)


def draw_against_risk(
    axes: "Axes", pairs: Sequence[tuple[Fields, Fields]], scale: LogScale, mark: Mark
) -> None:
    """Draw a line of marks that grow, from pairs of a risk and a loss, with the limits of both."""
    points = [(value_of(risk) if is_plottable(risk) else math.nan, loss) for risk, loss in pairs]
    _draw_losses(axes, points, scale, mark, growing_sizes(len(pairs)))
    for risk, loss in pairs:
        if is_plottable(risk) and "lower" in loss and not is_exact(risk):
            axes.plot(limits_of(risk), [scale.place_of(loss)] * 2, color=mark.colour, linewidth=1)


def _parameter_charts(columns: list[Column], name: str) -> list[Chart | NoChart]:
    title = f"Privacy against {folded(name, 40, 1)}"
    having = [column for column in columns if name in column.params]
    if not (rows := _panels(having)):
        return [NoChart(title, why_not(having[0].variants.values()))]
    series = [each for own in _by_mechanism(having) for each in _series(own, name, columns)]
    left_out = len(columns) - len(having)
    return [
        _parameter_chart(title, name, group, rows, having, left_out) for group in in_groups(series)
    ]


def _parameter_chart(
    title: str,
    name: str,
    series: Sequence[_Series],
    rows: list[str],
    having: list[Column],
    left_out: int,
) -> Chart:
    values = _values(having, name)
    is_numeric = _are_numbers(values.values())
    places = {key: float(values[key]) if is_numeric else k for k, key in enumerate(values)}
    risks = [x.generalization.risk for x in having if is_plottable(x.generalization.risk)]

    # Later series are smaller, so that they hide no earlier one with the same loss.
    sizes = growing_sizes(len(series))[::-1]

    def points(which: int, row: str) -> list[tuple[float, Fields]]:
        # Categories have room between them, so each series gets a lane of its own.
        lane = 0 if is_numeric else 0.6 * ((which + 0.5) / len(series) - 0.5)
        own = series[which].columns
        return [(places[_key(x.params[name])] + lane, x._entries[row]) for x in own]

    def draw(figure: "Figure") -> None:
        panels = figure.subplots(len(rows) + bool(risks), sharex=True, squeeze=False)[:, 0]
        for axes, row in zip(panels, rows, strict=False):
            scale = LogScale.of(x.variants[row] for x in having if "lower" in x.variants[row])
            for which, mark in enumerate(MARKS[: len(series)]):
                own = points(which, row)
                _draw_losses(axes, own, scale, mark, [sizes[which]] * len(own), is_numeric)
            label_losses(axes, scale, label_of(row))
        last = panels[-1]
        if risks:
            for which, mark in enumerate(MARKS[: len(series)]):
                _draw_risks(last, points(which, "risk"), mark, is_joined=is_numeric)
            last.set_ylabel("risk" + _log_if_wide(last, "y", list(map(value_of, risks))))
            last.grid()
        _label_parameter(last, name, {places[key]: values[key] for key in values}, is_numeric)
        _add_names(figure, series)

    caption = "Higher is less private, on a log scale."
    if left_out:
        caption += f" It leaves out {left_out} without this parameter."
    summary = _summary(series, rows, [name] * len(series))
    height = 0.6 + _PANEL_HEIGHT * (len(rows) + bool(risks)) + 0.19 * len(series)
    return Chart(title, f"{caption} {_notes(series, rows)}", summary, draw, height)


def _draw_risks(
    axes: "Axes", points: Sequence[tuple[float, Fields]], mark: Mark, is_joined: bool
) -> None:
    if is_joined:
        heights = [value_of(risk) if is_plottable(risk) else math.nan for _, risk in points]
        axes.plot([at for at, _ in points], heights, color=mark.colour, linewidth=0.8, alpha=0.5)
    for at, risk in points:
        if is_plottable(risk):
            if not is_exact(risk):
                axes.plot([at, at], limits_of(risk), "_-", color=mark.colour, linewidth=1)
            fill = "white" if is_estimate(risk) else mark.colour
            axes.plot(at, value_of(risk), mark.shape, color=mark.colour, mfc=fill)


def _label_parameter(axes: "Axes", name: str, values: dict[float, Any], is_numeric: bool) -> None:
    label = folded(name, 40, 1)
    if is_numeric:
        axes.set_xlabel(label + _log_if_wide(axes, "x", list(values)))
        return
    texts = [folded(format_parameter(value), 18, 1) for value in values.values()]
    is_crowded = len(texts) * (1 + max(map(len, texts))) > 40
    axes.set_xticks(list(values), texts, rotation=90 if is_crowded else 0)
    axes.set(xlim=(-0.5, len(values) - 0.5), xlabel=label)
