"""Privacy gives stability, and stability gives generalization (Wang, Lei and Fienberg 2016).

Run `python -m auditor.audits.stability`. For a loss in [0, 1], gap ≤ stability ≤ TV ≤ tanh(ε/2).
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import auditor
from auditor.audits.closure_parts import amplified
from auditor.audits.effort import sized
from auditor.audits.study import Tabulated, limits, plot_intervals, study
from auditor.models.finite_class import HYPOTHESES, finite_learner

EPSILON, SIZES, SAMPLES = 1.0, (4, 16, 64, 144), 800_000
CHAIN = {"gap": "gap", "stability": "stability", "tv": "TV"}
EXCESS = "excess_empirical_risk"
LEARNERS = ("whole dataset", "q = 1/√n")

# Its parameter n is the size of the subsample, so that the dataset has n² records.
on_a_root = auditor.subsample(finite_learner, lambda n: 1 / n)


class Point(NamedTuple):
    learner: str
    n: int
    epsilon: float
    most_excess: float
    entries: dict[str, Any]

    @property
    def bounds(self) -> list[float]:
        return [math.tanh(self.epsilon / 2), self.most_excess]


@study("stability")
def main(figure: Any) -> Iterator[Tabulated]:
    """Print and draw the gap, stability, TV and excess empirical risk as n grows."""
    points: list[Point] = []

    def rows() -> Iterator[list[str]]:
        for learner in LEARNERS:
            for n in sized(SIZES, SIZES[:1]):
                points.append(point := measure(learner, n))
                most_tv, most_excess = (f"{bound:.4g}" for bound in point.bounds)
                chain = (limits(point.entries[name]) for name in CHAIN)
                excess = limits(point.entries[EXCESS]), most_excess
                yield [learner, f"{n}", f"{point.epsilon:.3g}", *chain, most_tv, *excess]

    excess = "excess empirical risk", "its bound"
    yield ("learner", "n", "ε", *CHAIN.values(), "tanh(ε/2)", *excess), rows()
    _draw(figure, points)


def measure(learner: str, n: int) -> Point:
    is_whole = learner == LEARNERS[0]
    model, seen = (finite_learner, n) if is_whole else (on_a_root, math.isqrt(n))
    params, only = {"n": seen, "epsilon": EPSILON}, [*CHAIN, EXCESS]
    (column,) = auditor.compare(model, params=params, only=only, samples=SAMPLES).results
    most_excess = 2 * math.log(HYPOTHESES) / (EPSILON * seen)
    if not is_whole:
        # By Hoeffding's maximal inequality, the subsample misjudges the dataset by at most this.
        most_excess += math.sqrt(math.log(HYPOTHESES) / (2 * seen))
    entries = column.generalization | column.learning | column.variants
    return Point(learner, n, amplified(EPSILON, seen / n), most_excess, entries)


def _draw(figure: Any, points: Sequence[Point]) -> None:
    figure.set_size_inches(12, 4)
    *chains, excess = figure.subplots(1, 3, sharex=True)
    for axes, learner, colour in zip(chains, LEARNERS, ("C3", "C4"), strict=True):
        own = [point for point in points if point.learner == learner]
        sizes = [point.n for point in own]
        most_tv, most_excess = zip(*(point.bounds for point in own), strict=True)
        axes.plot(sizes, most_tv, "k--", label="tanh(ε/2)")
        for (name, label), marker in zip(CHAIN.items(), "os^", strict=True):
            plot_intervals(axes, [(p.n, p.entries[name]) for p in own], marker=marker, label=label)
        axes.set_title(learner)
        axes.sharey(chains[0])
        style = {"color": colour, "marker": "o", "label": learner}
        plot_intervals(excess, [(p.n, p.entries[EXCESS]) for p in own], **style)
        excess.plot(sizes, most_excess, "--", color=colour, label="its bound")
    excess.set_title("excess empirical risk")
    for axes in (*chains, excess):
        axes.set(xlabel="n", xscale="log", yscale="log")
        axes.legend()


if __name__ == "__main__":
    main()
