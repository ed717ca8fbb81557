"""Report noisy max (Dwork and Roth 2014), for answers that may move both ways."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Queries, mechanism


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Queries(5))
def noisy_max(answers: Array, epsilon: float = 1.0) -> Array:
    """The position of the largest answer, after Laplace noise."""
    noise = numpyro.sample("noise", dist.Laplace(0.0, 2 / epsilon), sample_shape=answers.shape)
    return jnp.argmax(answers + noise)
