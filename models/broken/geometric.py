"""The geometric mechanism with half of its noise. Its true ε is infinite."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, PureDP, Records, mechanism


@mechanism(
    claim=lambda epsilon: PureDP(epsilon),
    data=Records(Integer(0, 1), n=10, neighbours="add_remove"),
)
def private_count(data: Array, epsilon: float = 1.0) -> Array:
    """Adds noise that is never negative, so the release is never below the true count."""
    return jnp.sum(data) + numpyro.sample("up", dist.Geometric(probs=-jnp.expm1(-epsilon)))
