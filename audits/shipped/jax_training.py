"""Logistic regression by optax's DP-SGD, and by jax_privacy's clipping and noise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from auditor import mechanism
from auditor.audits.shipped.problem import (
    CLAIM,
    CLIP,
    EXAMPLES,
    FEATURES,
    RATE,
    STEPS,
    N,
    multiplier,
)

START = {"w": np.zeros(FEATURES), "b": np.zeros(())}


def loss(model: dict[str, Any], x: Array, y: Array) -> Array:
    return optax.sigmoid_binary_cross_entropy(x @ model["w"] + model["b"], y).sum()


@mechanism(claim=CLAIM, data=EXAMPLES)
def optax_dpsgd(x: Array, y: Array, key: Array, share: float = 1.0) -> Any:
    """optax divides by the batch's length, so the gradients are padded to a public one."""
    for_noise, for_coins = jax.random.split(key)
    optimiser = optax.contrib.dpsgd(0.5, CLIP, share * multiplier(), for_noise)
    gradients = jax.vmap(jax.grad(lambda m, x, y, kept: kept * loss(m, x, y)), (None, 0, 0, 0))

    def step(carried: Any, batch: Array) -> Any:
        rows = (jnp.zeros((N, *a.shape[1:]), a.dtype).at[: len(a)].set(a) for a in (x, y, batch))
        updates, state = optimiser.update(gradients(carried[0], *rows), carried[1])
        return (optax.apply_updates(carried[0], updates), state), None

    batches = jax.random.bernoulli(for_coins, RATE, (STEPS, len(x)))
    return jax.lax.scan(step, (START, optimiser.init(START)), batches)[0][0]


def _descent(privatizer: Any, x: Array, y: Array) -> Any:
    import jax_privacy

    gradient = jax_privacy.clipped_grad(loss, l2_clip_norm=CLIP, batch_argnums=(1, 2))

    def step(carried: Any, _: None) -> Any:
        model, state = carried
        noisy, state = privatizer.update(gradient(model, x, y), state)
        return (jax.tree.map(lambda p, g: p - 0.1 * g, model, noisy), state), None

    return jax.lax.scan(step, (START, privatizer.init(START)), length=STEPS)[0][0]


@mechanism(claim=CLAIM, data=EXAMPLES)
def jax_privacy_independent(x: Array, y: Array, key: Array, share: float = 1.0) -> Any:
    from jax_privacy.noise_addition import gaussian_privatizer

    scale = share * multiplier(1) * CLIP
    return _descent(gaussian_privatizer(stddev=scale, prng_key=key), x, y)


@mechanism(claim=CLAIM, data=EXAMPLES, sweep={"form": ["dense", "streaming"]})
def jax_privacy_correlated(x: Array, y: Array, key: Array, form: str, share: float = 1.0) -> Any:
    """The noise is C⁻¹·z. A record is in every step, so its sensitivity is ‖C·1‖ clips."""
    from jax_privacy.matrix_factorization import toeplitz
    from jax_privacy.noise_addition import matrix_factorization_privatizer

    bands = np.array([1, 0.5, 0.375])
    strategy = sum(band * np.eye(STEPS, k=-k) for k, band in enumerate(bands))
    noising = (
        np.linalg.inv(strategy) if form == "dense" else toeplitz.inverse_as_streaming_matrix(bands)
    )
    scale = share * multiplier(1, 1) * CLIP * np.linalg.norm(np.sum(strategy, axis=1))
    return _descent(matrix_factorization_privatizer(noising, stddev=scale, prng_key=key), x, y)
