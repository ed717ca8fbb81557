"""Bayesian logistic regression by private variational inference: DP-SGD on a mean-field ELBO."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

from auditor import ApproxDP, mechanism
from auditor.models.learners.classification import clipped, misclassified, noisy_point
from auditor.models.learners.dp_sgd import LEARNING_RATE, Training, up_to_n_points
from auditor.spec.arguments import positive_number

CLIP = 0.5


def mean_misclassifies(fitted: dict[str, Array], record: dict[str, Array]) -> Array:
    """The 0-1 loss of the posterior predictive, which sides with the mean weights."""
    return misclassified(fitted["mean"], record)


@mechanism(
    claim=lambda epsilon, delta: ApproxDP(epsilon, delta),
    data=up_to_n_points,
    population=noisy_point,
    loss=mean_misclassifies,
)
def private_vi(
    x: Array,
    y: Array,
    epsilon: float = 1.0,
    delta: float = 1e-5,
    steps: int = 20,
    sampling_rate: float = 0.2,
    n: int = 20,
    every_step: bool = False,
    clip: float = CLIP,
    learning_rate: float = LEARNING_RATE,
) -> dict[str, Array]:
    """Fits an independent normal to each weight's posterior, under a standard normal prior.

    It returns their `mean` and `scale`, with a row for each step if `every_step` is true.
    Guarantee: (epsilon, delta)-DP when a record is added or removed, whatever its norm. A record's
    gradient is clipped as one vector, over the means and the scales together.
    Assumes: `n` is a public guess at the number of records. It only scales the steps.
    """
    run = Training(x, y, epsilon, delta, steps, sampling_rate, n, clip)

    def add_noise(total: Array) -> Array:
        return numpyro.sample("gradient", dist.Normal(total, run.multiplier * run.clip))

    return fit(run, add_noise, every_step, learning_rate)


def fit(
    run: Training, add_noise: Callable[[Array], Array], every_step: bool, learning_rate: float
) -> dict[str, Array]:
    """Climbs the ELBO over n, with one reparameterised draw of the weights in each step."""
    positive_number("learning_rate", learning_rate)
    dimension = run.records.shape[1]

    def step(params: Array, _: None) -> tuple[Array, Array | None]:
        draw = numpyro.sample("draw", dist.Normal().expand([dimension]))
        each = jax.vmap(jax.grad(_log_likelihood), (None, None, 0))(params, draw, run.records)
        total = add_noise(run.poisson_batch() @ clipped(each, run.clip))
        # The prior's term reads no data, so it is neither clipped nor noised.
        ascent = total - run.rate * jax.grad(_kl_to_prior)(params)
        params = params + learning_rate * ascent / run.batch_size
        return params, params if every_step else None

    final, iterates = scan(step, jnp.zeros(2 * dimension), None, length=run.steps)
    mean, scale = _mean_and_scale(iterates if every_step else final)
    return {"mean": mean, "scale": scale}


def _mean_and_scale(params: Array) -> tuple[Array, Array]:
    mean, unconstrained = jnp.split(params, 2, axis=-1)
    return mean, jax.nn.softplus(unconstrained)


def _log_likelihood(params: Array, draw: Array, record: Array) -> Array:
    mean, scale = _mean_and_scale(params)
    return jax.nn.log_sigmoid(record @ (mean + scale * draw))


def _kl_to_prior(params: Array) -> Array:
    mean, scale = _mean_and_scale(params)
    return jnp.sum((mean**2 + scale**2 - 1) / 2 - jnp.log(scale))
