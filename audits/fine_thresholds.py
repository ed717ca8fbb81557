"""A pure learner of thresholds fails as its problems get finer, and what mends it.

Run `python -m auditor.audits.fine_thresholds`. There are K problems (Chaudhuri and Hsu 2011). Each
is uniform on its own interval of width 1/K, whose upper half is labelled 1.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array

import auditor
from auditor.audits.effort import sized
from auditor.audits.study import (
    Interval,
    Tabulated,
    audit_table,
    mean_of,
    plot_intervals,
    repeated,
    shown,
    study,
    trials_option,
)
from auditor.models.grid_thresholds import grid_threshold, ramp_threshold, sampled_threshold
from auditor.models.semi_private.learner import best_fit
from auditor.models.semi_private.thresholds import THRESHOLDS, learn_threshold

EPSILON, SLOPE, LEAST_WIDTH = 0.25, 4.0, 0.5
RECORDS, FINEST = 100, 40
# K is 2**bits.
BITS, SIZES = (0, 4, 8, 12, 16, 24, FINEST), (25, 100, 400, 1600)
_GRID_BITS = 4  # The grid has 16 cells in each problem's interval.


class Problems(NamedTuple):
    """One for each trial."""

    middle: np.ndarray
    width: float

    def points(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.middle[:, None] + self.width * (rng.random((len(self.middle), count)) - 0.5)


def error(thresholds: np.ndarray, problems: Problems) -> np.ndarray:
    return np.minimum(np.abs(thresholds - problems.middle) / problems.width, 0.5)


def ramp_risk(thresholds: np.ndarray, problems: Problems) -> np.ndarray:
    """By the midpoint rule, over the points between the threshold and the right one."""
    share, steps = error(thresholds, problems), (np.arange(100)[:, None] + 0.5) / 100
    distances = np.abs(thresholds - problems.middle) - steps * share * problems.width
    return share * np.minimum(SLOPE * distances, 1).mean(axis=0)


class Learner(NamedTuple):
    name: str
    # From the bits of its grid, to a model of the private points, their labels and public points.
    model: Callable[[int], Callable[[Array, Array, Array], Array]]
    risk: Callable[[np.ndarray, Problems], np.ndarray] = error
    least_width: float = 0.0


@cache
def _on_grid(bits: int) -> Callable[[Array, Array, Array], Array]:
    return lambda x, y, public: grid_threshold(x, y, EPSILON, bits)


def _gridless(model: Callable[[Array, Array, Array], Array]) -> Callable[[int], Any]:
    return lambda bits: model


LEARNERS = (
    Learner("pure, on the grid", _on_grid),
    Learner("plain ERM", _gridless(lambda x, y, _: best_fit(THRESHOLDS, x, y))),
    Learner(
        "Lipschitz loss", _gridless(lambda x, y, _: ramp_threshold(x, y, EPSILON, SLOPE)), ramp_risk
    ),
    Learner("bounded density", _on_grid, least_width=LEAST_WIDTH),
    Learner("√n public points", _gridless(partial(learn_threshold, epsilon=EPSILON))),
    Learner("(0, 1/√n)-DP", _gridless(lambda x, y, _: sampled_threshold(x, y, math.isqrt(len(x))))),
)


@study("fine_thresholds")
@trials_option(400)
def main(figure: Any, trials: int) -> Iterator[Tabulated]:
    """Print and draw each learner's excess risk, against the number of problems and of records."""
    compiled = cache(repeated)

    @cache
    def excess(learner: Learner, bits: int, n: int) -> Interval:
        rng = np.random.default_rng([bits, n])
        width = max(2.0**-bits, learner.least_width)
        # The middles lie on the grid, and the intervals in [0, 1].
        middles = width / 2 + rng.integers(2**bits * (1 - width) + 1, size=trials) / 2**bits
        problems = Problems(middles, width)
        x, public = problems.points(rng, n), problems.points(rng, math.isqrt(n))
        learned = compiled(learner.model(bits + _GRID_BITS))(x, x >= middles[:, None], public)
        return mean_of(learner.risk(learned, problems))

    all_bits, sizes = sized((BITS, SIZES), ((FINEST,), (RECORDS,)))
    settings = [(bits, RECORDS) for bits in all_bits] + [(FINEST, n) for n in sizes if n != RECORDS]
    rows = (
        [f"2^{bits}", f"{n:,}", *(shown(excess(each, bits, n), 100, 3) for each in LEARNERS)]
        for bits, n in settings
    )
    yield ("K", "n", *(f"{learner.name}, %" for learner in LEARNERS)), rows
    yield audit_table(_audits())
    _draw(figure, excess, all_bits, sizes)


def _audits() -> Iterator[tuple[str, Any]]:
    """Of smaller instances, on which the worst events are common enough to see."""
    pure = {"epsilon": EPSILON, "n": 40}
    audited: list[tuple[Any, dict[str, Any]]] = [
        (grid_threshold, pure | {"bits": FINEST + _GRID_BITS}),
        (ramp_threshold, pure | {"slope": SLOPE}),
        (learn_threshold, pure),
        (sampled_threshold, {"n": 16, "groups": 4}),
    ]
    for model, params in sized(audited, audited[2:3]):
        for result in auditor.check(model, params=params, samples=sized(None, 1000)).results:
            yield model.__name__, result


def _draw(
    figure: Any,
    excess: Callable[[Learner, int, int], Interval],
    all_bits: Sequence[int],
    sizes: Sequence[int],
) -> None:
    figure.set_size_inches(12, 4.2)
    finer, larger = figure.subplots(1, 2, sharey=True)
    for learner, marker in zip(LEARNERS, "osD^vP", strict=True):
        style = {"marker": marker, "label": learner.name}
        plot_intervals(
            finer, [(bits, excess(learner, bits, RECORDS)) for bits in all_bits], **style
        )
        plot_intervals(larger, [(n, excess(learner, FINEST, n)) for n in sizes], **style)
    limit = {"color": "grey", "linestyle": ":", "label": "n = log(K/2)/ε: least for a pure learner"}
    finer.axvline(1 + EPSILON * RECORDS / math.log(2), **limit)
    larger.axvline((FINEST - 1) * math.log(2) / EPSILON, **limit)
    finer.set(title=f"n = {RECORDS}, ε = {EPSILON}", xlabel="log₂ K", ylabel="excess risk")
    larger.set(title=f"log₂ K = {FINEST}, ε = {EPSILON}", xlabel="n", xscale="log")
    figure.legend(*finer.get_legend_handles_labels(), loc="outside lower center", ncols=4)


if __name__ == "__main__":
    main()
