"""What subsampling, composition, groups and post-processing do to pure DP and on-average KL.

Run `python -m auditor.audits.closure`. Each row is an audit of a rule's prediction.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import auditor
from auditor import OnAverageKL, compose, group, postprocess, subsample
from auditor.audits.closure_parts import (
    VALUES,
    amplified,
    confirm,
    mean_of_two,
    names_its_sample,
    nearly_all,
    tell,
)
from auditor.audits.effort import sized
from auditor.audits.study import Tabulated, limits, study
from auditor.models.finite_gibbs import gibbs_choice

EPSILONS, SHARES = (0.5, 2.0), (0.1, 0.25, 0.5)
# The part, and its parameters.
SAMPLINGS: dict[str, tuple[Any, dict[str, Any]]] = {
    "response, replace": (confirm, {}),
    "response, Poisson": (confirm, {"n": 2, "neighbours": "add_remove"}),
    "Laplace, replace": (mean_of_two, {}),
}
_NOTIONS = {"pure_dp": "pure DP", "on_average_kl": "on-average KL"}


class Sampled(NamedTuple):
    name: str
    epsilon: float
    q: float
    result: Any


class Ruled(NamedTuple):
    operation: str
    rule: str
    result: Any


@study("closure")
def main(figure: Any) -> Iterator[Tabulated]:
    """Print and draw each closure rule's prediction, beside the loss that is measured."""
    sampled = list(_subsampled())
    measured = "measured", "share of it", "verdict"
    rows = (
        [name, f"{epsilon:g}", f"{q:g}", f"{2 * q * math.exp(epsilon):.4g}", *_cells(result)]
        for name, epsilon, q, result in sampled
    )
    yield ("mechanism", "ε", "q", "2q·e^ε", "log(1 + q(e^ε − 1))", *measured), rows
    ruled = list(_ruled())
    rows = ([name, _notion(result), rule, *_cells(result)] for name, rule, result in ruled)
    yield ("operation", "notion", "rule", "predicted", *measured), rows
    _draw(figure, sampled, ruled)


def _subsampled() -> Iterator[Sampled]:
    for name, (part, params) in SAMPLINGS.items():
        for epsilon in sized(EPSILONS, EPSILONS[:1]):
            for q in sized(SHARES, SHARES[-1:]):
                report = auditor.check(
                    subsample(part, q),
                    params=params | {"epsilon": epsilon},
                    samples=sized(None, 10_000),
                )
                yield Sampled(name, epsilon, q, *report.results)


def _ruled() -> Iterator[Ruled]:
    """Where no theorem gives a claim, the rule that one might guess is stated as one."""
    fixed = max(on_average_kl(confirm, previous=value) for value in range(VALUES))
    guessed_sum = OnAverageKL(on_average_kl(tell) + fixed)

    def doubled(part: Any) -> Any:
        return group(part, 2, claim=OnAverageKL(2 * on_average_kl(part)))

    audits: list[tuple[str, str, Any]] = [
        ("relabel the answer", "no rise", postprocess(tell, lambda told: (told + 1) % VALUES)),
        ("keep its parity", "no rise", postprocess(tell, lambda told: told % 2)),
        ("compose independently", "sum", compose(tell, tell)),
        ("compose adaptively", "sum", compose(tell, confirm)),
        (
            "the same, KL at a fixed answer",
            "sum, guessed",
            compose(tell, confirm, claim=guessed_sum),
        ),
        ("group of 2, Laplace", "twice", group(mean_of_two, 2)),
        ("group of 2, Gibbs", "twice", doubled(gibbs_choice)),
        ("group of 2, not Gibbs", "twice, guessed", doubled(nearly_all)),
        ("subsample a quarter", "the lemma, or q times", subsample(tell, 0.25)),
        ("subsample, and say who", "the lemma, guessed", names_its_sample),
    ]
    for operation, rule, model in sized(audits, audits[4:5]):
        results = auditor.check(model, samples=sized(None, 10_000)).results
        yield from (Ruled(operation, rule, result) for result in results)


def on_average_kl(model: Any, **params: Any) -> float:
    (column,) = auditor.compare(model, params=params, only=["on_average_kl"]).results
    return column.variants.on_average_kl.estimate


def _notion(result: Any) -> str:
    return _NOTIONS[result.claim.notion]


def _cells(result: Any) -> list[str]:
    share = result.lower / result.claimed
    return [f"{result.claimed:.4g}", limits(result), f"{share:.1%}", result.verdict]


def _draw(figure: Any, sampled: Sequence[Sampled], ruled: Sequence[Ruled]) -> None:
    figure.set_size_inches(12, 4.6)
    lemma, rules = figure.subplots(1, 2)
    shares = np.geomspace(0.08, 1)
    for epsilon in EPSILONS:
        tight = lemma.plot(shares, [amplified(epsilon, q) for q in shares], "k", linewidth=1)
        loose = lemma.plot(shares, 2 * shares * math.exp(epsilon), ":", color="grey")
        lemma.annotate(f"ε = {epsilon:g}", (1, epsilon), (-40, -32), textcoords="offset points")
    marks = []
    for name, marker in zip(SAMPLINGS, "o+x", strict=True):
        own = np.array([(row.q, row.result.lower) for row in sampled if row.name == name])
        marks += lemma.plot(*own.T, marker, markersize=10, fillstyle="none")
    lemma.legend([*loose, *tight, *marks], ["2q·e^ε", "log(1 + q(e^ε − 1))", *SAMPLINGS])
    lemma.set(title="ε after subsampling (lower bound)", xlabel="q", xscale="log", yscale="log")
    lemma.grid(alpha=0.3)
    rules.barh(
        range(len(ruled)),
        [row.result.lower / row.result.claimed for row in ruled],
        tick_label=[f"{row.operation}: {_notion(row.result)}" for row in ruled],
        color=["C3" if row.result.verdict == "violated" else "C0" for row in ruled],
    )
    rules.axvline(1, color="k", linewidth=1)
    rules.invert_yaxis()
    rules.set_title("measured / predicted (red: refuted)")


if __name__ == "__main__":
    main()
