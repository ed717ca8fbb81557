"""How many public and private records the semi-private learner needs.

Run `python -m auditor.audits.semi_private`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from auditor.audits.covers import Quality, Task
from auditor.audits.effort import sized
from auditor.audits.reduction import reduce
from auditor.audits.study import (
    CONFIDENCE,
    Interval,
    Tabulated,
    mean_of,
    plot_intervals,
    share_of,
    shown,
    spanned,
    study,
    trials_option,
)
from auditor.models.semi_private import halfplanes, intervals, thresholds

PUBLIC, PRIVATE = (8, 16, 32, 64), (64, 256, 1024, 4096)
# The rate 1/α² is for the worst noise, which grows with n. The first edge is no noise at all.
EDGES = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32)
ALPHA, DILUTED_PUBLIC = 0.15, (2, 4, 8)
_RESAMPLES = 2000


class Grid(NamedTuple):
    task: Task
    qualities: list[Quality]
    # By public size, private size, edge and trial.
    excess: np.ndarray

    def worst(self, public: int, private: int) -> Interval:
        """At the edge with the highest mean, which biases it a little upwards."""
        return max(map(mean_of, self.excess[public, private]), key=lambda each: each.estimate)


@study("semi_private")
@trials_option(100)
def main(figure: Any, trials: int) -> Iterator[Tabulated]:
    """Print and draw excess error by public and private size, covers, and the reduction."""
    tasks = (
        Task("thresholds", thresholds.THRESHOLDS, thresholds.TARGET, vc=1, probe_points=1024),
        Task("intervals", intervals.INTERVALS, intervals.TARGET, vc=2, probe_points=45),
        Task("halfplanes", halfplanes.HALFPLANES, halfplanes.TARGET, vc=3, probe_points=32),
    )
    grids: list[Grid] = []

    def rows() -> Iterator[list[str]]:
        for task in sized(tasks, tasks[:1]):
            grids.append(_measure(task, trials))
            yield from _rows(grids[-1])

    sizes = (f"n = {n:,}" for n in PRIVATE)
    yield ("class", "public", *sizes, "floor", f"{ALPHA}-covers, %"), rows()
    needs = "public: α^−k", "α·public/VC", "private: α^−k", "α²·private/VC"
    yield ("class", "VC", *needs), map(_needs, grids)
    excesses = "diluted / p", "reduced", "undiluted"
    yield ("public", "p", "private", "only dummies", *excesses), _reductions(4 * trials)
    _draw(figure, grids)


def _measure(task: Task, trials: int) -> Grid:
    rng = np.random.default_rng(task.vc)
    covers = [task.covers(rng, n_public, trials) for n_public in PUBLIC]
    excess = [[task.excess_errors(rng, each, n, EDGES) for n in PRIVATE] for each in covers]
    return Grid(task, list(map(task.quality, covers)), np.array(excess))


def _rows(grid: Grid) -> Iterator[list[str]]:
    for row, (n_public, quality) in enumerate(zip(PUBLIC, grid.qualities, strict=True)):
        errors = (
            *(grid.worst(row, column) for column in range(len(PRIVATE))),
            mean_of(quality.floor),
        )
        covered = Interval(*(100 * share for share in share_of(quality.radius <= ALPHA)))
        yield [grid.task.name, f"{n_public}", *(shown(e, 100, 3) for e in errors), spanned(covered)]


def _needs(grid: Grid) -> list[str]:
    """Each size is fitted where the other is largest.

    The public one is fitted without noise. The private one is fitted at the worst noise, to the
    excess above the cover's floor, which is the part that private records can remove.
    """
    by_public = grid.excess[:, -1, :1]
    by_private = grid.excess[-1] - np.outer(EDGES, grid.qualities[-1].floor)
    cells = [grid.task.name, f"{grid.task.vc}"]
    for sizes, excess, power in (PUBLIC, by_public, 1), (PRIVATE, by_private, 2):
        constants = excess.mean(axis=2).max(axis=1) ** power * sizes / grid.task.vc
        cells += [spanned(exponent(sizes, excess)), f"{min(constants):.2g} to {max(constants):.2g}"]
    return cells


def exponent(sizes: Sequence[int], excess: np.ndarray) -> Interval:
    """The k of size ∝ α^−k, where α is the highest mean of `excess`, by size, edge and trial.

    Guarantee: asymptotic, by the percentile bootstrap. Assumes: independent trials, a power law.
    """
    trials = excess.shape[2]
    weights = np.random.default_rng(0).multinomial(trials, [1 / trials] * trials, _RESAMPLES)
    means = excess @ np.vstack([np.ones(trials), weights]).T / trials
    logs = np.log(np.maximum(means.max(axis=1), np.finfo(float).tiny))
    fitted, *resampled = np.polyfit(np.log(sizes), logs, 1)[0]
    low, high = np.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Interval(-1 / low, -1 / fitted, -1 / high if high < 0 else np.inf)


def _reductions(trials: int) -> Iterator[list[str]]:
    for n_public in sized(DILUTED_PUBLIC, DILUTED_PUBLIC[:1]):
        found = reduce(n_public, trials)
        sizes = f"{n_public}", f"{found.p:g}", f"{found.n:,}", spanned(found.only_dummies)
        others = (shown(excess, digits=3) for excess in (found.reduced, found.undiluted))
        yield [*sizes, shown(found.diluted, 1 / found.p, 3), *others]


def _draw(figure: Any, grids: Sequence[Grid]) -> None:
    figure.set_size_inches(13, 4)
    *panels, covering = figure.subplots(1, len(grids) + 1)
    for axes, grid, marker in zip(panels, grids, "os^", strict=False):
        for row, (n_public, quality) in enumerate(zip(PUBLIC, grid.qualities, strict=True)):
            points = [(n, grid.worst(row, column)) for column, n in enumerate(PRIVATE)]
            plot_intervals(axes, points, color=f"C{row}", marker=".", label=f"{n_public} public")
            axes.axhline(quality.floor.mean(), color=f"C{row}", linestyle=":")
        slope = points[0][1].estimate * np.sqrt(PRIVATE[0] / np.array(PRIVATE))
        axes.plot(PRIVATE, slope, "k--", linewidth=1, label="slope −1/2")
        axes.set(title=grid.task.name, xlabel="private records", xscale="log", yscale="log")
        axes.sharey(panels[0])
        shares = [share_of(quality.radius <= ALPHA) for quality in grid.qualities]
        style = {"marker": marker, "color": f"C{4 + grid.task.vc}", "label": grid.task.name}
        plot_intervals(covering, zip(PUBLIC, shares, strict=True), **style)
    panels[0].set_ylabel("excess error, at the worst noise")
    panels[0].plot([], [], "k:", label="floor: the cover's best")
    covering.set(title=f"share of covers within {ALPHA}", xlabel="public points")
    covering.legend()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)


if __name__ == "__main__":
    main()
