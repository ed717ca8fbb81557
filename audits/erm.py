"""Private logistic regression on real patients. Run `python -m auditor.audits.erm`.

The data are the Wisconsin diagnostic breast cancer records of Wolberg, Street and Mangasarian, as
scikit-learn ships them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import click
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from scipy import stats

import auditor
from auditor.audits.effort import sized
from auditor.audits.study import Interval, Tabulated, needs, plot_intervals, shown, study
from auditor.models.learners.classification import misclassified, signed_records, to_unit
from auditor.models.learners.dp_sgd import dp_sgd
from auditor.models.learners.erm import minimiser
from auditor.models.learners.noisy_sgd import noisy_sgd
from auditor.models.learners.objective_perturbation import objective_perturbation
from auditor.models.learners.output_perturbation import output_perturbation

PUBLIC, TRAINING, FOLDS, SHUFFLES, CONFIDENCE = 69, 400, 5, 200, 0.99
EPSILONS = (0.1, 0.3, 1.0, 3.0)
STEPS, BATCHES = 20, 5


class Learner(NamedTuple):
    name: str
    model: Callable[..., Array]
    # Its parameters for a number of records and an ε. They give every size the same noise.
    params: Callable[[int, float], dict[str, Any]]
    audited_records: int


def _regularised(n: int, epsilon: float) -> dict[str, Any]:
    return {"regularisation": 10 / (n * epsilon)}


def _batched(n: int, epsilon: float) -> dict[str, Any]:
    return {"steps": STEPS, "batch_size": n // BATCHES}


def _sampled(n: int, epsilon: float) -> dict[str, Any]:
    return {"steps": STEPS, "sampling_rate": 1 / BATCHES, "n": n, "learning_rate": n / 40}


LEARNERS = (
    Learner("output perturbation", output_perturbation, _regularised, 5),
    Learner("objective perturbation", objective_perturbation, _regularised, 5),
    Learner("noisy SGD", noisy_sgd, _batched, 5),
    Learner("DP-SGD", dp_sgd, _sampled, 1),
)


class Point(NamedTuple):
    learner: Learner
    claimed: float
    audit: Any
    test_error: Interval
    gap: Interval


@study("erm")
@click.option("--samples", type=float, help="Runs for each audit.  [default: 300000]")
@click.option(
    "--epsilon", "epsilons", type=float, multiple=True, help="In place of the usual ones."
)
def main(figure: Any, samples: Any, epsilons: Sequence[float]) -> Iterator[Tabulated]:
    """Print and draw each learner's audited ε, test error and gap, against its claimed ε."""
    x, y = _patients()
    baseline, baseline_gap = _errors(lambda x, y: minimiser(signed_records(x, y), 1e-3), x, y)
    points: list[Point] = []

    def rows() -> Iterator[list[str]]:
        for learner in sized(LEARNERS, LEARNERS[:1]):
            for epsilon in epsilons or sized(EPSILONS, EPSILONS[:1]):
                audit = _audit(learner, epsilon, samples or sized(300_000, 1000))
                trained = partial(
                    learner.model, epsilon=epsilon, **learner.params(TRAINING, epsilon)
                )
                points.append(point := Point(learner, epsilon, audit, *_errors(trained, x, y)))
                privacy = [f"{epsilon:g}", f"{audit.lower:.3f}", audit.verdict]
                yield [learner.name, *privacy, *_shown(point.test_error, point.gap)]
        yield ["not private", "", "", "", *_shown(baseline, baseline_gap)]

    yield ("learner", "claimed ε", "audited ε ≥", "verdict", "test error, %", "gap, %"), rows()
    _draw(figure, points, baseline, baseline_gap)


def _patients() -> tuple[Array, Array]:
    """Unit vectors with an intercept, standardised by records that are then set aside as public."""
    x, y = needs("sklearn.datasets").load_breast_cancer(return_X_y=True)
    public, private = np.split(np.random.default_rng(0).permutation(len(x)), [PUBLIC])
    standard = (x[private] - x[public].mean(axis=0)) / x[public].std(axis=0)
    features = jnp.column_stack([standard, np.ones(len(private))])
    return to_unit(features), jnp.asarray(2 * y[private] - 1)


def _audit(learner: Learner, epsilon: float, samples: Any) -> Any:
    n = learner.audited_records
    params = {"epsilon": epsilon, "n": n, "dimension": 1} | learner.params(n, epsilon)
    (result,) = auditor.check(learner.model, params=params, samples=samples).results
    return result


def _errors(model: Callable[[Array, Array], Array], x: Array, y: Array) -> list[Interval]:
    """The mean test error and gap, over repeated cross-validation and the learner's own noise."""

    def one_split(key: Array, order: Array) -> Array:
        own = order[:TRAINING]
        weights = numpyro.handlers.seed(model, key)(x[own], y[own])
        wrong = jax.vmap(partial(misclassified, weights))({"x": x, "y": y})[order].astype(float)
        test_error = wrong[TRAINING:].mean()
        return jnp.array([test_error, test_error - wrong[:TRAINING].mean()])

    rng, fold, rounds = np.random.default_rng(0), len(x) - TRAINING, sized(SHUFFLES, 2)
    shuffles = [rng.permutation(len(x)) for _ in range(rounds)]
    orders = np.array([np.roll(order, k * fold) for order in shuffles for k in range(FOLDS)])
    keys = jax.random.split(jax.random.key(0), len(orders))
    splits = np.asarray(jax.lax.map(lambda split: one_split(*split), (keys, orders)))
    # The folds of one shuffle are not independent, so each shuffle is one observation.
    runs = splits.reshape(rounds, FOLDS, -1).mean(axis=1)
    means = runs.mean(axis=0)
    lower, upper = stats.t.interval(CONFIDENCE, rounds - 1, means, stats.sem(runs))
    return list(map(Interval, lower, means, upper))


def _shown(*shares: Interval) -> list[str]:
    return [shown(share, factor=100, digits=3) for share in shares]


def _draw(figure: Any, points: Sequence[Point], *baselines: Interval) -> None:
    figure.set_size_inches(12, 4)
    privacy, error, gap = panels = figure.subplots(1, 3, sharex=True)
    for learner, marker in zip(LEARNERS, "osD^", strict=True):
        own = [point for point in points if point.learner is learner]
        style = {"marker": marker, "label": learner.name}
        privacy.plot([p.claimed for p in own], [p.audit.lower / p.claimed for p in own], **style)
        plot_intervals(error, [(p.claimed, p.test_error) for p in own], **style)
        plot_intervals(gap, [(p.claimed, p.gap) for p in own], **style)
    for axes, baseline in zip((error, gap), baselines, strict=True):
        axes.axhspan(baseline.lower, baseline.upper, color="grey", alpha=0.4, label="not private")
    privacy.axhline(1, color="grey", linestyle=":")
    privacy.set_ylim(bottom=0)
    privacy.grid(alpha=0.3)
    error.set_ylim(bottom=0)
    titles = "audited ε (lower bound) / claimed ε", "test error", "generalization gap"
    claims = sorted({point.claimed for point in points})
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlabel="claimed ε", xscale="log")
    gap.set_xticks(claims, [f"{claim:g}" for claim in claims])
    gap.set_xticks([], minor=True)
    figure.legend(*error.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.suptitle(f"Breast cancer diagnosis, from {TRAINING} patients")


if __name__ == "__main__":
    main()
