"""An adaptive analyst overfits a plain holdout, and not a reusable one.

Run `python -m auditor.audits.reusable_holdout`. The experiment follows Dwork, Feldman, Hardt,
Pitassi, Reingold and Roth (2015), on features of ±1.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

import auditor
from auditor.audits.effort import sized
from auditor.audits.study import (
    Tabulated,
    audit_table,
    mean_of,
    plot_intervals,
    repeated,
    shown,
    study,
    trials_option,
)
from auditor.models.thresholdout import ReusableHoldout, epsilon_of, thresholdout

RECORDS, FEATURES = 2000, 2000
SELECTED = (11, 21, 41, 81, 161)  # Odd, so that a vote has no ties.
# A mean of fair bits has this standard deviation.
CHANCE = 0.5 / math.sqrt(RECORDS)
THRESHOLD, SIGMA, BUDGET = 4 * CHANCE, CHANCE / 6, 100
# How many features tell anything, and how often each of those agrees with the label.
POPULATIONS = {"no signal": 0, "21 useful features": 21}
AGREEMENT = 0.56
HOLDOUTS = ("plain", "reusable")


class Accuracies(NamedTuple):
    """For each number of selected features."""

    training: Any
    reported: Any
    fresh: Any


@study("reusable_holdout")
@trials_option(50)
def main(figure: Any, trials: int) -> Iterator[Tabulated]:
    """Print and draw the accuracy that each holdout reports, beside that on fresh records."""
    rng, analyse = np.random.default_rng(0), repeated(_with_both_holdouts)
    found, spent = dict[tuple[str, str], Accuracies](), list[int]()
    for population, useful in POPULATIONS.items():
        runs = [analyse(*_agreements(rng, useful)) for _ in range(trials)]
        spent.extend(int(used[0]) for _, used in runs)
        for holdout in HOLDOUTS:
            found[population, holdout] = Accuracies(
                *np.concatenate([each[holdout] for each, _ in runs]).transpose(1, 2, 0)
            )
    headings = "training, %", "reported, %", "fresh, %", "reported − fresh"
    rows = (
        [*labels, f"{count}", *(shown(mean_of(each[k]), 100, 3) for each in (*own, overfit))]
        for labels, own in found.items()
        for overfit in [own.reported - own.fresh]
        for k, count in enumerate(SELECTED)
    )
    yield ("population", "holdout", "features", *headings), rows
    guarantee = f"{epsilon_of(BUDGET, SIGMA, RECORDS):.3g}"
    usage = [f"{BUDGET}", shown(mean_of(spent), digits=3), f"{max(spent)}", guarantee]
    yield ("budget", "spent", "most spent", "ε = 2B/(σn)"), [usage]
    yield audit_table(
        (f"thresholdout, B = {budget}", result)
        for budget in sized([1, 2], [1])
        for result in auditor.check(
            thresholdout, params={"budget": budget}, samples=sized(None, 1000)
        ).results
    )
    _draw(figure, found)


def _agreements(rng: np.random.Generator, useful: int) -> np.ndarray:
    """Three samples, of one trial each. An entry is 1 where the feature agrees with the label."""
    shape = 3, 1, RECORDS
    bits = np.unpackbits(rng.integers(256, size=(*shape, FEATURES // 8), dtype=np.uint8), axis=-1)
    bits[..., :useful] = rng.random((*shape, useful)) < AGREEMENT
    return bits


def _with_both_holdouts(training: Array, holdout: Array, fresh: Array) -> tuple[Any, Array]:
    reusable = ReusableHoldout(THRESHOLD, SIGMA, BUDGET)
    asks = (lambda holdout, training: holdout.mean(axis=0)), reusable.ask
    found = (analyst(ask, training, holdout, fresh) for ask in asks)
    return dict(zip(HOLDOUTS, found, strict=True)), reusable.spent


def analyst(
    ask: Callable[[Array, Array], Array], training: Array, holdout: Array, fresh: Array
) -> Array:
    """Keeps the strongest features that the holdout confirms, and asks it how their vote does."""
    edge = training.mean(axis=0) - 0.5
    is_confirmed = jnp.sign(edge) * (ask(holdout, training) - 0.5) > CHANCE
    best = jnp.argsort(-jnp.abs(edge) * is_confirmed)[: max(SELECTED)]

    def is_right(sample: Array) -> Array:
        votes = jnp.cumsum(jnp.sign(edge[best]) * (2.0 * sample[:, best] - 1), axis=1)
        return votes[:, np.array(SELECTED) - 1] > 0

    reported = ask(is_right(holdout), is_right(training))
    return jnp.stack([is_right(training).mean(axis=0), reported, is_right(fresh).mean(axis=0)])


def _draw(figure: Any, found: dict[tuple[str, str], Accuracies]) -> None:
    figure.set_size_inches(12, 3.8)
    panels = figure.subplots(1, len(found), sharex=True, sharey=True)
    for axes, ((population, holdout), own) in zip(panels, found.items(), strict=True):
        for name, marker, by_count in zip(own._fields, "os^", own, strict=True):
            means = map(mean_of, by_count)
            plot_intervals(axes, zip(SELECTED, means, strict=True), marker=marker, label=name)
        axes.set(title=f"{population}\n{holdout} holdout", xlabel="features selected")
    panels[0].set_ylabel("accuracy")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)


if __name__ == "__main__":
    main()
