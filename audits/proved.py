"""Proves claims whose true loss is known, on 10 records and on 1,000, each in a fresh command.

Run `python -m auditor.audits.proved`. Its figures are in docs/benchmark.md.
"""

import math
from collections.abc import Iterator
from typing import Any

import click
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from jax import Array

from auditor import ApproxDP, Ball, GaussianDP, Integer, PureDP, Queries, Real, Records, mechanism
from auditor.audits.effort import quick_option, sized
from auditor.audits.processes import run_check
from auditor.audits.tables import print_table

ONE, ANY = PureDP(1.0), Real(-math.inf, math.inf)
STEPS, RATE, MULTIPLIER, CLIP = 100, 0.05, 1.3, 0.7
# This is what dp-accounting's PLD accountant gives for those, at δ = 1e-5.
SGD_EPSILON = 2.1191552


def _laplace(name: str, value: Array, scale: Any) -> Array:
    return numpyro.sample(name, dist.Laplace(value, scale))


@mechanism(claim=ONE, data=lambda n=10: Records(ANY, n))
def clipped_mean(data: Array) -> Array:
    return _laplace("mean", data.clip(-2, 3).mean(), 5 / len(data))


@mechanism(claim=ONE, data=lambda n=10: Records(Real(0, 1), n, "add_remove"))
def histogram(data: Array) -> Array:
    steps = numpyro.sample("steps", dist.Geometric(-math.expm1(-1)), sample_shape=(2, 10))
    return jnp.histogram(data, 10, (0, 1))[0] + steps[0] - steps[1]


@mechanism(claim=GaussianDP(1.0), data=lambda n=10: Records(Ball(1, 4), n))
def second_moments(data: Array) -> Array:
    return numpyro.sample("moments", dist.Normal(data.T @ data, math.sqrt(2)))


@mechanism(claim=ONE, data=lambda n=10: Queries(n))
def noisy_max(answers: Array) -> Array:
    return jnp.argmax(_laplace("scores", answers, 2.0))


@mechanism(claim=PureDP(math.log(3)), data=lambda n=10: Records(Integer(0, 1), n))
def randomized_response(data: Array) -> Array:
    return (data ^ numpyro.sample("flips", dist.Bernoulli(0.25).expand([len(data)]))).mean()


@mechanism(claim=PureDP(2.0), data=lambda n=10: Records(ANY, n, "add_remove"))
def adaptive_clip(data: Array) -> tuple[Array, Array]:
    clip = _laplace("count", (data > 5).sum(), 1.0).clip(1, 50)
    return clip, _laplace("total", data.clip(0, clip).sum(), clip)


_RNG = np.random.default_rng(0)
_WEIGHTS = {"hidden": _RNG.normal(0, 0.3, (8, 16)), "out": _RNG.normal(0, 0.3, (16, 3))}


def _masked_loss(weights: dict[str, Array], x: Array, y: Array, is_kept: Array) -> Array:
    logits = jax.nn.relu(x @ weights["hidden"]) @ weights["out"]
    return is_kept * optax.softmax_cross_entropy_with_integer_labels(logits, y)


@mechanism(
    claim=ApproxDP(SGD_EPSILON, 1e-5),
    data=lambda n: Records({"x": Real(-1, 1, (8,)), "y": Integer(0, 2)}, n, "add_remove"),
)
def optax_network(x: Array, y: Array, key: Array, n: int = 10) -> Any:
    for_noise, for_coins = jax.random.split(key)
    optimiser = optax.contrib.dpsgd(0.1, CLIP, MULTIPLIER, for_noise, momentum=0.9)
    gradients = jax.vmap(jax.grad(_masked_loss), (None, 0, 0, 0))

    def step(carried: Any, batch: Array) -> Any:
        rows = (jnp.zeros((n, *a.shape[1:]), a.dtype).at[: len(a)].set(a) for a in (x, y, batch))
        updates, state = optimiser.update(gradients(carried[0], *rows), carried[1])
        return (optax.apply_updates(carried[0], updates), state), None

    batches = jax.random.bernoulli(for_coins, RATE, (STEPS, len(x)))
    return jax.lax.scan(step, (_WEIGHTS, optimiser.init(_WEIGHTS)), batches)[0][0]


@mechanism(claim=ONE, data=lambda n=10: Records({"x": Real(-1, 1, (3,)), "y": Integer(0, 1)}, n))
def tempered_logistic(x: Array, y: Array, gamma: float = 1 / 12) -> Array:
    """A margin is at most 6 in size, so the log likelihood has a range of 6·gamma."""
    weights = numpyro.sample("weights", dist.TruncatedNormal(low=-2, high=2).expand([3]))
    with numpyro.handlers.scale(scale=gamma):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)
    return weights


_OWN = "clipped_mean histogram second_moments noisy_max randomized_response adaptive_clip"
_TARGETS = [
    *(f"auditor.audits.proved::{name}" for name in _OWN.split()),
    "auditor.models.semi_private.halfplanes::learn_halfplane",
    "auditor.models.learners.dp_sgd::dp_sgd",
    "auditor.audits.proved::optax_network",
    "auditor.models.beta_bernoulli::coin_bias",
    "auditor.models.linear_regression::linear_regression",
    "auditor.audits.proved::tempered_logistic",
]


def _rows() -> Iterator[list[str]]:
    for target in sized(_TARGETS, _TARGETS[:1]):
        runs = [run_check(f"{target} --set n={n}") for n in sized((10, 1000), (10,))]
        results = [run.results[0] for run in runs]
        found = [result["accounting"] for result in results]
        bounds = {f"{x['loss']:.6g}" if x["status"] == "proved" else "none" for x in found}
        yield [
            target.partition("::")[2],
            f"{results[0]['claimed']:.6g}",
            ", ".join(sorted(bounds)),
            ", ".join(f"{result['lower']:.3g}" for result in results),
            ", ".join(f"{run.seconds:.1f}" for run in runs),
        ]


@click.command()
@quick_option
def main() -> None:
    """Prove claims on 10 records and on 1,000."""
    print_table(("mechanism", "claim", "proved", "lower", "s"), _rows())


if __name__ == "__main__":
    main()
