"""Information between a dataset and a Gibbs posterior's draw, against its gap and on-average KL.

Run `python -m auditor.audits.information`. The model is finite, so every figure is exact.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import auditor
from auditor.audits.effort import sized
from auditor.audits.study import Tabulated, study
from auditor.models.finite_gibbs import gibbs_choice

RECORDS, GAMMAS = 4, (0.1, 0.3, 1.0, 2.0, 5.0, 10.0, 20.0)
# A loss in [0, 1] is sub-Gaussian with this σ.
SIGMA = 0.5


class Point(NamedTuple):
    gamma: float
    mutual_information: float
    gap: float
    on_average_kl: float
    max_information: float
    # The ε between any two datasets, which bounds the max-information of every population.
    most_information: float

    @property
    def gap_chain(self) -> dict[str, float]:
        return {
            "I/(nγ)": self.mutual_information / (RECORDS * self.gamma),
            "gap": self.gap,
            "σ√(2I/n)": SIGMA * math.sqrt(2 * self.mutual_information / RECORDS),
        }

    @property
    def kl_chain(self) -> dict[str, float]:
        return {
            "on-average KL": self.on_average_kl,
            "k/n, this population": self.max_information / RECORDS,
            "k/n, every population": self.most_information / RECORDS,
        }


@study("information")
def main(figure: Any) -> Iterator[Tabulated]:
    """Print and draw the bounds from mutual information I and max-information k, against γ."""
    points = list(map(measure, sized(GAMMAS, GAMMAS[-2:-1])))
    yield (
        ("γ", "I", *points[0].gap_chain, *points[0].kl_chain, "bounds that fail"),
        map(_row, points),
    )
    _draw(figure, points)


def measure(gamma: float) -> Point:
    params = {"gamma": gamma, "n": RECORDS}
    names = ["mutual_information", "gap", "on_average_kl", "max_information"]
    (column,) = auditor.compare(gibbs_choice, params=params, only=names).results
    entries = column.information | column.generalization | column.variants
    (whole,) = auditor.check(auditor.group(gibbs_choice, RECORDS), params=params).results
    assert whole.upper is not None
    exact = {name: entries[name].estimate for name in names}
    return Point(gamma, most_information=whole.upper, **exact)


def _row(point: Point) -> list[str]:
    (least, low), (_, gap), (most, high) = point.gap_chain.items()
    (_, kl), *kl_bounds = point.kl_chain.items()
    holds = {least: low <= gap, most: gap <= high} | {name: kl <= k for name, k in kl_bounds}
    figures = point.mutual_information, *point.gap_chain.values(), *point.kl_chain.values()
    failed = "; ".join(name for name, is_true in holds.items() if not is_true)
    return [f"{point.gamma:g}", *(f"{value:.4g}" for value in figures), failed or "none"]


def _draw(figure: Any, points: Sequence[Point]) -> None:
    figure.set_size_inches(10, 4)
    chains = {
        "mutual information and the gap": [point.gap_chain for point in points],
        "max-information and on-average KL": [point.kl_chain for point in points],
    }
    for axes, (title, chain) in zip(figure.subplots(1, 2), chains.items(), strict=True):
        for name in chain[0]:
            style = "o-" if name in ("gap", "on-average KL") else ".--"
            axes.plot(
                [point.gamma for point in points],
                [values[name] for values in chain],
                style,
                label=name,
            )
        axes.set(title=title, xlabel="γ", xscale="log", yscale="log")
        axes.grid(alpha=0.3)
        axes.legend()


if __name__ == "__main__":
    main()
