"""Four bugs in DP-SGD, each under the accountant's claim for the correct algorithm.

`reuses_noise` and `fixed_batches` leak through the sequence of iterates, so keep `every_step` on.
"""

import jax.numpy as jnp
from jax import Array

from auditor import ApproxDP, mechanism
from auditor.models.learners.classification import clipped
from auditor.models.learners.dp_sgd import Training, up_to_n_points


def _claim(epsilon: float, delta: float) -> ApproxDP:
    return ApproxDP(epsilon, delta)


@mechanism(claim=_claim, data=up_to_n_points)
def clips_after_averaging(
    x: Array,
    y: Array,
    epsilon: float = 1.0,
    delta: float = 1e-5,
    steps: int = 20,
    sampling_rate: float = 0.2,
    n: int = 20,
    every_step: bool = True,
) -> Array:
    """Clips the batch's mean gradient, so one record can move it by the whole clipping norm."""
    run = Training(x, y, epsilon, delta, steps, sampling_rate, n)

    def noisy_gradient(weights: Array, _: Array) -> Array:
        mean = run.poisson_batch() @ run.gradients(weights) / run.batch_size
        return clipped(mean, run.clip) + run.noise() / run.batch_size

    return run.descend(noisy_gradient, every_step)


@mechanism(claim=_claim, data=up_to_n_points)
def divides_noise_twice(
    x: Array,
    y: Array,
    epsilon: float = 1.0,
    delta: float = 1e-5,
    steps: int = 20,
    sampling_rate: float = 0.2,
    n: int = 20,
    every_step: bool = True,
) -> Array:
    """Divides the noise by the batch size, and then divides the noisy sum by it again."""
    run = Training(x, y, epsilon, delta, steps, sampling_rate, n)

    def noisy_gradient(weights: Array, _: Array) -> Array:
        noise = run.noise() / run.batch_size
        return (run.clipped_sum(weights, run.poisson_batch()) + noise) / run.batch_size

    return run.descend(noisy_gradient, every_step)


@mechanism(claim=_claim, data=up_to_n_points)
def reuses_noise(
    x: Array,
    y: Array,
    epsilon: float = 1.0,
    delta: float = 1e-5,
    steps: int = 20,
    sampling_rate: float = 0.2,
    n: int = 20,
    every_step: bool = True,
) -> Array:
    """Draws its noise once for all steps, so the difference of two updates has none."""
    run = Training(x, y, epsilon, delta, steps, sampling_rate, n)
    noise = run.noise()

    def noisy_gradient(weights: Array, _: Array) -> Array:
        return (run.clipped_sum(weights, run.poisson_batch()) + noise) / run.batch_size

    return run.descend(noisy_gradient, every_step)


@mechanism(claim=_claim, data=up_to_n_points)
def fixed_batches(
    x: Array,
    y: Array,
    epsilon: float = 1.0,
    delta: float = 1e-5,
    steps: int = 20,
    sampling_rate: float = 0.2,
    n: int = 20,
    every_step: bool = True,
) -> Array:
    """Cycles through fixed batches, but accounts for Poisson sampling.

    Whoever sees every step knows which ones a record is in, so sampling amplifies nothing.
    """
    run = Training(x, y, epsilon, delta, steps, sampling_rate, n)
    batches = round(1 / sampling_rate)

    def noisy_gradient(weights: Array, number: Array) -> Array:
        batch = (jnp.arange(len(x)) - number) % batches == 0
        return (run.clipped_sum(weights, batch) + run.noise()) / run.batch_size

    return run.descend(noisy_gradient, every_step)
