"""Five learners' privacy against their test error. Run `python -m auditor.audits.tradeoff`.

The task and the learners are in `patients`. The measurements are saved as JSON, from which
`--redraw` gives the table and the figure again.
"""

import json
import math
from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR
from pathlib import Path
from typing import Any

import click

import auditor
from auditor.audits.effort import sized
from auditor.audits.patients import DELTA, LEARNERS, RECORDS, patients
from auditor.audits.study import Tabulated, is_measured, shown, study
from auditor.options import DEFAULT_CONFIDENCE
from auditor.report.columns import words_for
from auditor.report.files import OutputFile
from auditor.report.losses import format_figure
from auditor.report.marks import (
    MARKS,
    LogScale,
    Mark,
    is_estimate,
    is_plottable,
    limits_of,
    upper_of,
    value_of,
)
from auditor.report.model import Fields, to_jsonable
from auditor.report.sweep_charts import draw_against_risk, growing_sizes, label_losses

EPSILONS = (0.3, 1.0, 3.0)
# Each group of entries has its own call of `compare`, and each learner its own runs for them. A
# posterior counts every node of its quadrature as a run.
_CALLS = ("approx_dp",), ("on_average_kl",), ("risk", "gap")
_RUNS = {
    "tempered posterior": (100_000, 500_000, 1_000_000),
    "output perturbation": (100_000, 100_000, 16_000),
    "objective perturbation": (30_000, 60_000, 16_000),
    "DP-SGD": (30_000, 100_000, 16_000),
    "semi-private": (20_000, 200_000, 16_000),
}
_LOSSES = {"approx_dp": f"worst-case ε, at δ = {DELTA:g}", "on_average_kl": "on-average KL"}
_HEADINGS = "learner", "promised ε", "worst-case ε", "on-average KL", "gap, %", "test error, %"
_NUMBERS = "lower", "estimate", "upper"


@study("tradeoff")
@click.option(
    "--numbers", default="tradeoff.json", show_default=True, help="Where to save the measurements."
)
@click.option("--redraw", is_flag=True, help="Read the saved measurements, and measure nothing.")
@click.option(
    "--effort",
    type=click.FloatRange(min=0, min_open=True),
    default=1.0,
    help="Multiplies the runs behind every figure.",
)
@click.option("--jobs", type=click.IntRange(min=1), default=1, show_default=True, help="Threads.")
def main(figure: Any, numbers: str, redraw: bool, effort: float, jobs: int) -> Iterator[Tabulated]:
    """Print and draw worst-case ε, on-average KL and the gap, against test error."""
    points: list[Fields] = []

    def rows() -> Iterator[list[str]]:
        for point in _saved(numbers) if redraw else _measured(numbers, effort, jobs):
            points.append(point)
            yield _row(point)

    yield _HEADINGS, rows()
    _draw(figure, points)


def _measured(path: str, effort: float, jobs: int) -> Iterator[Fields]:
    """Measure each setting, and save all that is known after each."""
    file, points = OutputFile(path), []
    patients()  # A missing extra is then reported as such, and not as a faulty population.
    names = sized(list(LEARNERS), ["semi-private"])
    settings = [(name, epsilon) for name in names for epsilon in sized(EPSILONS, EPSILONS[1:2])]
    confidence = 1 - (1 - DEFAULT_CONFIDENCE) / (len(settings) * len(_CALLS))
    for name, epsilon in settings:
        params = {"epsilon": epsilon} | sized({}, {"n": 10, "n_public": 3})
        point = Fields(learner=name, epsilon=epsilon, n=params.get("n", RECORDS))
        for entries, runs in zip(_CALLS, _RUNS[name], strict=True):
            (column,) = auditor.compare(
                LEARNERS[name],
                params=params,
                only=entries,
                delta=DELTA,
                confidence=confidence,
                jobs=jobs,
                samples=math.ceil(effort * sized(runs, 2000)),
            ).results
            for entry in entries:
                point[entry] = Fields(column._entries[entry], seconds=column.seconds)
                point[entry].pop("witness", None)
        points.append(point)
        file.write(json.dumps(to_jsonable(points), indent=1, ensure_ascii=False) + "\n")
        yield point


def _saved(path: str) -> list[Fields]:
    def revived(fields: dict[str, Any]) -> Fields:
        # JSON holds an infinite number as text.
        return Fields(fields | {k: float(fields[k]) for k in _NUMBERS if fields.get(k) is not None})

    try:
        return json.loads(Path(path).read_text(encoding="utf-8"), object_hook=revived)
    except (OSError, ValueError) as error:
        raise click.ClickException(
            f"cannot read {path}: {error}. Run the study without --redraw to write it."
        ) from error


def _row(point: Fields) -> list[str]:
    losses = [_between_limits(point[name]) for name in _LOSSES]
    errors = [shown(point[name], factor=100, digits=3) for name in ("gap", "risk")]
    return [point.learner, f"{point.epsilon:g}", *losses, *errors]


def _between_limits(entry: Fields) -> str:
    if not is_measured(entry):
        return shown(entry)
    lower = format_figure(entry.lower, math.inf, ROUND_FLOOR)
    if (upper := upper_of(entry)) == math.inf:
        return words_for(entry) or f"≥ {lower}"
    return f"{lower} to {format_figure(upper, math.inf, ROUND_CEILING)}"


def _draw(figure: Any, points: Sequence[Fields]) -> None:
    figure.set_size_inches(12, 4.4)
    *private, gap = panels = figure.subplots(1, 3, sharex=True)
    lines = {
        name: (own, mark)
        for name, mark in zip(LEARNERS, MARKS, strict=False)
        if (own := [point for point in points if point.learner == name])
    }
    for axes, (name, title) in zip(private, _LOSSES.items(), strict=True):
        scale = LogScale.of(point[name] for point in points if is_measured(point[name]))
        for own, mark in lines.values():
            draw_against_risk(axes, [(point.risk, point[name]) for point in own], scale, mark)
        label_losses(axes, scale, "")
        axes.set_title(title)
    for name, (own, mark) in lines.items():
        _draw_gaps(gap, own, mark)
        gap.plot([], [], mark.shape, color=mark.colour, label=name)
    gap.axhline(0, color="grey", linewidth=0.7)
    gap.set_title("generalization gap")
    if any(is_plottable(point.risk) for point in points):
        # The accurate settings would crowd together on a linear scale.
        gap.set_xscale("log")
        gap.xaxis.get_major_locator().set_params(subs=(1, 1.5, 2, 3, 4, 6, 8))
        gap.set_xticks([], minor=True)
    for axis in gap.xaxis, gap.yaxis:
        axis.set_major_formatter(lambda share, _: f"{round(100 * share, 6) + 0.0:g}%")
    for axes in panels:
        axes.set_xlabel("test error")
        axes.grid(True, alpha=0.3)
    promised = ", ".join(f"{x:g}" for x in sorted({point.epsilon for point in points}))
    figure.legend(
        loc="outside lower center",
        ncols=len(lines),
        title=f"Marks grow with the promised ε: {promised}. "
        "Bars join a lower and an upper limit, and an arrow marks a lower bound.",
    )
    figure.suptitle(f"Breast cancer diagnosis, from {points[0].n} patients")


def _draw_gaps(axes: Any, points: Sequence[Fields], mark: Mark) -> None:
    sized_points = zip(points, growing_sizes(len(points)), strict=True)
    known = [(p.risk, p.gap, s) for p, s in sized_points if is_plottable(p.risk)]
    places = [(value_of(risk), value_of(gap)) for risk, gap, _ in known]
    style = {"color": mark.colour, "linewidth": 1}
    axes.plot([x for x, _ in places], [y for _, y in places], alpha=0.5, **style)
    for (risk, gap, size), (x, y) in zip(known, places, strict=True):
        axes.plot(limits_of(risk), [y, y], **style)
        axes.plot([x, x], limits_of(gap), "_-", **style)
        fill = "white" if is_estimate(gap) else mark.colour
        axes.plot(x, y, mark.shape, markersize=size, mfc=fill, zorder=3, **style)


if __name__ == "__main__":
    main()
