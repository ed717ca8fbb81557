"""A posterior and a Laplace mechanism of equal risk, against gamma."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import click
import numpy as np

import auditor
from auditor.audits.effort import sized
from auditor.audits.study import Tabulated, is_measured, plot_intervals, shown, study

_MEASURED = ["variants", "per_instance", "generalization"]
_KINDS = ("posterior", "Laplace")
_GROWING = "keeps growing"
_HEADINGS = (
    "γ",
    "mechanism",
    "risk",
    "pure ε ≥",
    "95% of people",
    "on-average KL",
    "gap",
    "γ · gap",
)


class Study(NamedTuple):
    title: str
    # Both take gamma, and the second sets its noise to match the first's risk.
    posterior: Callable[..., Any]
    laplace: Callable[..., Any]
    gammas: Sequence[float]


class Point(NamedTuple):
    gamma: float
    kind: str
    result: Any

    @property
    def epsilon(self) -> float:
        entry = self.result.variants.pure_dp
        is_growing = any(_GROWING in note for note in entry.get("notes", ()))
        return float("inf" if is_growing else entry.get("lower", "nan"))

    def entry(self, name: str) -> Any:
        return (self.result.variants | self.result.generalization)[name]


def command(name: str, build: Callable[[], Study]) -> click.Command:
    @study(name)
    @click.option("--samples", type=float, help="Runs for each row.")
    @click.option(
        "--gamma", "gammas", type=float, multiple=True, help="In place of the usual ones."
    )
    def run(figure: Any, samples: Any, gammas: Sequence[float]) -> Iterator[Tabulated]:
        """Print a table and draw a figure of privacy and risk against gamma."""
        built, points = build(), list[Point]()

        def rows() -> Iterator[list[str]]:
            for gamma in gammas or sized(built.gammas, built.gammas[:1]):
                pair = built.posterior, built.laplace
                report = auditor.compare(
                    *pair,
                    params={"gamma": gamma},
                    samples=samples or sized(None, 100_000),
                    only=sized(_MEASURED, ["gap", "risk"]),
                )
                points.extend(map(Point, [gamma] * 2, _KINDS, report.results))
                yield from map(_row, points[-2:])

        yield _HEADINGS, rows()
        _draw(figure, built.title, points)

    return run


def _row(point: Point) -> list[str]:
    people, is_endless = point.result.per_instance.random_replacement, point.epsilon == float("inf")
    return [
        f"{point.gamma:g}",
        point.kind,
        shown(point.entry("risk")),
        "∞" if is_endless else _figure(point.result.variants.pure_dp, "lower", 4),
        "∞" if is_endless else _figure(people, "percentile_95", 3),
        shown(point.entry("on_average_kl")),
        shown(point.entry("gap")),
        shown(point.entry("gap"), point.gamma) if point.kind == _KINDS[0] else "",
    ]


def _figure(entry: Any, field: str, digits: int) -> str:
    return f"{entry.get(field):.{digits}g}" if is_measured(entry) else shown(entry)


def _draw(figure: Any, title: str, points: Sequence[Point]) -> None:
    figure.set_size_inches(12, 3.8)
    worst, *others = figure.subplots(1, 4, sharex=True)
    names = {
        "on_average_kl": "on-average KL",
        "gap": "generalization gap",
        "risk": "risk (lower is better)",
    }
    for kind, colour, marker in zip(_KINDS, ("C0", "C1"), "os", strict=True):
        own, style = (
            [p for p in points if p.kind == kind],
            {"color": colour, "marker": marker, "label": kind},
        )
        worst.plot([p.gamma for p in own], [p.epsilon for p in own], **style)
        if any(point.epsilon == float("inf") for point in own):
            worst.text(0.04, 0.92, f"{kind}: ε = ∞", color=colour, transform=worst.transAxes)
        for axes, name in zip(others, names, strict=True):
            plot_intervals(axes, [(p.gamma, p.entry(name)) for p in own], **style)
    gibbs = [
        (p.gamma, p.entry("gap"))
        for p in points
        if p.kind == _KINDS[0] and is_measured(p.entry("gap"))
    ]
    others[0].plot(
        [g for g, _ in gibbs],
        [g * e.estimate for g, e in gibbs],
        "kx",
        label="γ · posterior's gap",
        zorder=3,
    )
    for axes, name in zip(
        (worst, *others), ("worst-case ε (lower bound)", *names.values()), strict=True
    ):
        axes.set(title=name, xlabel="γ", xscale="log")
        axes.grid(alpha=0.3)
    for axes in (worst, others[0]):
        if np.isfinite(axes.dataLim.y1):  # A small budget can leave it empty.
            axes.set_yscale("log")
    others[1].set_ylim(0, 1.3 * others[1].get_ylim()[1])
    figure.legend(*others[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(title)
