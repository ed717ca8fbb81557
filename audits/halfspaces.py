"""The records that private halfspace learners need. Run `python -m auditor.audits.halfspaces`."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from auditor.audits.effort import sized
from auditor.audits.planted import Planted
from auditor.audits.sample_size import TRIALS, compiled, median_of, records_needed
from auditor.audits.study import Interval, Tabulated, plot_intervals, study
from auditor.models.learners.classification import to_unit
from auditor.models.learners.halfspace_net import halfspace_net
from auditor.models.learners.halfspace_sgd import halfspace_sgd
from auditor.models.learners.noisy_sgd import HINGE, noisy_sgd
from auditor.models.learners.projection import practical_dimension, random_projection

ERROR, STEPS, BATCHES, SKEW = 0.05, 100, 10, 0.7
NET_DIMENSION = 4
PROJECTED_DIMENSIONS = (4, 16, 64, 150, 1024, 4096, 16384)


def _schedule(x: Array) -> dict[str, int]:
    return {"steps": STEPS, "batch_size": max(1, len(x) // BATCHES)}


def _projected(x: Array, y: Array, epsilon: float, margin: float) -> Array:
    rows = practical_dimension(margin, ERROR)
    return halfspace_sgd(x, y, epsilon, margin=margin, projected_dimension=rows, **_schedule(x))


def _unprojected(x: Array, y: Array, epsilon: float, margin: float) -> Array:
    return noisy_sgd(x, y, epsilon, radius=1.0, margin=margin, **_schedule(x))


def _widened(x: Array, y: Array, epsilon: float, margin: float) -> Array:
    """Its ball leaves each coordinate as much room as the projected learner's does."""
    radius = math.sqrt(x.shape[1] / practical_dimension(margin, ERROR))
    return noisy_sgd(x, y, epsilon, radius=radius, margin=margin, **_schedule(x))


class Learner(NamedTuple):
    name: str
    model: Callable[..., Array]
    margin: float = 0.4
    skew: float = SKEW
    # Where the search starts, in units of 1/(εγ²). A poor guess only costs time.
    guess: float = 60


PROJECTED = Learner("projection, SGD", _projected)
NET = Learner(
    "projection, net", partial(halfspace_net, projected_dimension=NET_DIMENSION), 0.9, 0, 12
)
LEARNERS = (
    PROJECTED,
    Learner("SGD in the unit ball", _unprojected, guess=120),
    Learner("SGD in a ball that grows as √d", _widened),
    Learner("SGD in the unit ball, no skew", _unprojected, skew=0, guess=16),
    NET,
)


class Task(NamedTuple):
    learner: Learner
    margin: float
    dimension: int = 1000
    epsilon: float = 1.0

    @property
    def lower_bound(self) -> float:
        return 1 / (self.epsilon * self.margin**2)


# By the field that varies, with the label of its axis.
SWEEPS = {
    ("dimension", "dimension d"): [
        Task(each, each.margin, dimension) for each in LEARNERS for dimension in (100, 1000, 10_000)
    ],
    ("epsilon", "ε"): [
        Task(each, each.margin, epsilon=epsilon)
        for each in (PROJECTED, NET)
        for epsilon in (0.125, 0.25, 0.5, 1.0)
    ],
    ("margin", "margin γ"): [Task(PROJECTED, margin) for margin in (0.15, 0.2, 0.3, 0.4)],
}
_EASIEST = Task(LEARNERS[3], margin=0.4, dimension=100)


@study("halfspaces")
def main(figure: Any) -> Iterator[Tabulated]:
    """Print and draw the records needed for 5% error, and the margin that a projection keeps."""
    jax.config.update("jax_enable_x64", False)  # Halves the largest datasets.
    figure.set_size_inches(13, 4.4)
    *panels, last = figure.subplots(1, 4)
    sweeps = sized(SWEEPS, {key: [_EASIEST] for key in SWEEPS})
    tasks = list(dict.fromkeys(task for sweep in sweeps.values() for task in sweep))
    needed: dict[Task, Interval] = {}

    def rows() -> Iterator[list[str]]:
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            found = pool.map(_needed, tasks, range(len(tasks)))
            for task, records in zip(tasks, found, strict=True):
                needed[task] = records
                yield _row(task, records)

    yield ("learner", "d", "ε", "γ", "records", "interval", "1/(εγ²)", "ratio"), rows()
    for axes, ((field, label), sweep) in zip(panels, sweeps.items(), strict=True):
        _draw_sweep(axes, field, {task: needed[task] for task in sweep})
        axes.set(title=f"records needed, against {label}", xlabel=label)

    kept = {m: _margin_kept(m) for m in PROJECTED_DIMENSIONS[: sized(None, 1)]}
    yield (
        ("m", "share of the margin that 95% of records keep", "interval"),
        (
            [f"{m:,}", f"{k.estimate:.3f}", f"{k.lower:.3f} to {k.upper:.3f}"]
            for m, k in kept.items()
        ),
    )
    plot_intervals(last, kept.items(), color="C0", marker="o")
    last.axhline(HINGE, color="grey", linestyle=":", label=f"the paper's {HINGE}")
    last.set(
        title="share of γ kept by 95% of records", xlabel="projected dimension m", xscale="log"
    )
    last.legend(loc="lower right")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(f"Halfspaces with error {ERROR:g}. The net has γ = 0.9, the others γ = 0.4")


def _needed(task: Task, seed: int) -> Interval:
    learner = partial(task.learner.model, epsilon=task.epsilon, margin=task.margin)
    population = Planted(task.dimension, task.margin, task.learner.skew)
    return records_needed(learner, population, ERROR, task.learner.guess * task.lower_bound, seed)


def _margin_kept(projected_dimension: int) -> Interval:
    population, rng = Planted(256, PROJECTED.margin, SKEW), np.random.default_rng(0)

    def margins(x: Array, y: Array) -> Array:
        projection = random_projection(projected_dimension, population.dimension)
        return y * (to_unit(x @ projection.T) @ to_unit(projection @ population.best))

    run = compiled(margins, *population.records(rng, 500))
    trials = [run(seed, *population.records(rng, 500)) for seed in range(TRIALS)]
    return median_of(np.quantile(trials, ERROR, axis=1) / population.margin)


def _row(task: Task, records: Interval) -> list[str]:
    return [
        task.learner.name,
        f"{task.dimension:,}",
        f"{task.epsilon:g}",
        f"{task.margin:g}",
        f"{records.estimate:,}",
        f"{records.lower:,} to {records.upper:,}",
        f"{task.lower_bound:.3g}",
        f"{records.estimate / task.lower_bound:.0f}",
    ]


def _draw_sweep(axes: Any, field: str, needed: dict[Task, Interval]) -> None:
    for learner in dict.fromkeys(task.learner for task in needed):
        own = {getattr(task, field): task for task in needed if task.learner == learner}
        number = LEARNERS.index(learner)
        style = {"color": f"C{number}", "marker": "osD^v"[number], "label": learner.name}
        plot_intervals(axes, [(at, needed[task]) for at, task in own.items()], **style)
        if learner in (PROJECTED, NET):
            bounds = [task.lower_bound for task in own.values()]
            label = f"1/(εγ²) for {learner.name}"
            axes.plot(list(own), bounds, "--", color=style["color"], label=label)
    axes.set(xscale="log", yscale="log")
    axes.set_xticks(list(own), [f"{at:,g}" for at in own])
    axes.set_xticks([], minor=True)


if __name__ == "__main__":
    main()
