"""One-run audits of DP-SGD on handwritten digits, and of the Gaussian mechanism.

Run `python -m auditor.audits.digits`. Its figures are in docs/benchmark.md. The digits are
E. Alpaydin's (1998), from the UCI Machine Learning Repository, as scikit-learn ships them.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.contrib.control_flow import scan

from auditor import ApproxDP, GaussianDP, Integer, Queries, Real, Records, Table, check, mechanism
from auditor.audits.effort import quick_option, sized
from auditor.audits.study import needs
from auditor.audits.tables import print_table

CONFIDENCE, DELTA = 0.95, 1e-5
PIXELS, HIDDEN, CLASSES = 64, 256, 10
RECORDS, HELD_OUT = 2000, 400
STEPS, SAMPLING_RATE, LEARNING_RATE = 200, 0.25, 1.0
# Steinke, Nasr and Jagielski's worked example: guesses, right ones and ε, when the truth is 4.38.
GAUSSIAN_EPSILON, PUBLISHED = 4.3771781, ("1,510", "1,439", "2.676")

Network = dict[str, Array]


def _logits(network: Network, images: ArrayLike) -> Array:
    return jax.nn.relu(jnp.dot(images, network["inner"])) @ network["outer"]


def cross_entropy(network: Network, record: dict[str, Array]) -> Array:
    return -jax.nn.log_softmax(_logits(network, record["image"]))[record["label"]]


def _gradient_sum(
    network: Network, image: Array, label: Array, is_taken: Array, clips: bool
) -> Network:
    """Of the records' gradients, each cut to norm 1. A layer's is an outer product."""
    hidden = jax.nn.relu(image @ network["inner"])
    at_outer = jax.nn.softmax(hidden @ network["outer"]) - jax.nn.one_hot(label, CLASSES)
    at_inner = at_outer @ network["outer"].T * (hidden > 0)
    layers = {"inner": (image, at_inner), "outer": (hidden, at_outer)}
    squares = sum((a**2).sum(axis=1) * (b**2).sum(axis=1) for a, b in layers.values())
    weights = is_taken / jnp.maximum(1, jnp.sqrt(squares)) if clips else is_taken
    return {name: (a.T * weights) @ b for name, (a, b) in layers.items()}


def dp_sgd(image: Array, label: Array, sigma: float, clips: bool = True) -> Network:
    """Its broken twin forgets to clip."""
    batch = SAMPLING_RATE * RECORDS

    def step(network: Network, _: None) -> tuple[Network, None]:
        is_taken = numpyro.sample("batch", dist.Bernoulli(SAMPLING_RATE).expand(label.shape))
        noisy = {
            name: numpyro.sample(f"{name}_gradient", dist.Normal(total, sigma))
            for name, total in _gradient_sum(network, image, label, is_taken, clips).items()
        }
        return jax.tree.map(lambda w, g: w - LEARNING_RATE * g / batch, network, noisy), None

    start = {
        name: numpyro.sample(name, dist.Normal(0.0, shape[0] ** -0.5).expand(shape))
        for name, shape in (("inner", (PIXELS, HIDDEN)), ("outer", (HIDDEN, CLASSES)))
    }
    return scan(step, start, None, length=STEPS)[0]


def _sigma_for(epsilon: float) -> float:
    def training(sigma: float) -> Any:
        step = dp_accounting.PoissonSampledDpEvent(
            SAMPLING_RATE, dp_accounting.GaussianDpEvent(sigma)
        )
        return dp_accounting.SelfComposedDpEvent(step, STEPS)

    return dp_accounting.calibrate_dp_mechanism(
        dp_accounting.pld.PLDAccountant,
        training,
        epsilon,
        DELTA,
        dp_accounting.ExplicitBracketInterval(1, 100),
        tol=1e-2,
    )


def _digit_rows(folder: Path, seed: int) -> Iterator[list[str]]:
    digits = needs("sklearn.datasets").load_digits()
    rows = np.random.default_rng(0).permutation(
        np.column_stack([digits.data / 8 - 1, digits.target])
    )
    test, train = rows[:HELD_OUT], rows[HELD_OUT:]
    pixels, path = [f"pixel_{k}" for k in range(PIXELS)], folder / "digits.csv"
    np.savetxt(path, train, "%g", ",", header=",".join([*pixels, "label"]), comments="")
    record = {"image": Real(-1, 1, (PIXELS,)), "label": Integer(0, CLASSES - 1)}
    for epsilon in sized([1, 4], [1]):
        audited = mechanism(
            claim=ApproxDP(epsilon, DELTA),
            data=Records(record, RECORDS, neighbours="add_remove"),
            population=Table(path, columns={"image": pixels, "label": "label"}),
            loss=cross_entropy,
        )(dp_sgd)
        sigma = _sigma_for(epsilon)
        for clips in sized([True, False], [True]):
            params = {"sigma": sigma, "clips": clips}
            result = _audit(audited, seed, params)
            trained = numpyro.handlers.seed(dp_sgd, seed)(
                train[:, :-1], train[:, -1].astype(int), sigma, clips
            )
            accuracy = np.mean(_logits(trained, test[:, :-1]).argmax(axis=1) == test[:, -1])
            name = "correct" if clips else "not clipped"
            yield [name, f"{sigma:.2f}", *_cells(result), f"{accuracy:.1%}"]


def gaussian(answers: Array) -> Array:
    return numpyro.sample("noisy", dist.Normal(answers, 1.0))


def _gaussian_rows(seed: int) -> Iterator[list[str]]:
    yield ["published", "ε", f"{GAUSSIAN_EPSILON:.4g}", *PUBLISHED, "", "", ""]
    for symbol, claim in (("ε", ApproxDP(GAUSSIAN_EPSILON, DELTA)), ("μ", GaussianDP(1))):
        audited = mechanism(claim=claim, data=Queries(sized(100_000, 1000), norm="l2"))(gaussian)
        result = _audit(audited, seed, {})
        claimed, guesses, correct, lower, estimate, verdict, _ = _cells(result)
        binomial = result.witness.lower_by_test.get("binomial")
        shown = f"{binomial:.3f}" if binomial else ""
        yield ["dpaudit", symbol, claimed, guesses, correct, shown, lower, estimate, verdict]


def _audit(audited: Any, seed: int, params: dict[str, Any]) -> Any:
    report = check(audited, method="one-run", confidence=CONFIDENCE, seed=seed, params=params)
    return report.results[0]


def _cells(result: Any) -> list[str]:
    counts = (f"{count:,}" for count in (result.witness.guesses, result.witness.correct))
    bounds = (f"{bound:.3f}" for bound in (result.lower, result.estimate))
    return [f"{result.claimed:.4g}", *counts, *bounds, result.verdict, f"{result.seconds:.0f}"]


@click.command()
@click.option("--seed", default=0, type=click.IntRange(min=0), show_default=True)
@quick_option
def main(seed: int) -> None:
    """Audit DP-SGD on digits, and the Gaussian mechanism, each from one run."""
    counts, bounds = ("guesses", "right"), ("lower", "estimate", "verdict")
    with tempfile.TemporaryDirectory() as folder:
        headings = ("DP-SGD", "σ", "claimed ε", *counts, *bounds, "s", "test accuracy")
        print_table(headings, _digit_rows(Path(folder), seed))
    print_table(
        ("Gaussian mechanism", "of", "truth", *counts, "binomial test", *bounds),
        _gaussian_rows(seed),
    )


if __name__ == "__main__":
    main()
