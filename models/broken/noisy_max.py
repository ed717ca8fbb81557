"""Noisy max that releases too much. Its true ε is 2.5 times the claim."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Queries, mechanism


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Queries(5))
def noisy_max(answers: Array, epsilon: float = 1.0) -> Array:
    """Releases the largest noisy answer itself, in place of its position."""
    noise = numpyro.sample("noise", dist.Laplace(0.0, 2 / epsilon), sample_shape=answers.shape)
    return jnp.max(answers + noise)
