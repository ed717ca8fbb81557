"""The geometric mechanism (Ghosh, Roughgarden and Sundararajan 2009)."""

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
    """A count, plus the difference of two geometric draws."""
    geometric = dist.Geometric(probs=-jnp.expm1(-epsilon))
    return jnp.sum(data) + numpyro.sample("up", geometric) - numpyro.sample("down", geometric)
