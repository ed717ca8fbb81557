"""A histogram with Laplace noise on every count."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, PureDP, Records, mechanism

BINS = 5


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Records(Integer(0, BINS - 1), n=20))
def private_histogram(data: Array, epsilon: float = 1.0) -> Array:
    """Noisy counts. A replaced record changes two of them."""
    counts = jnp.bincount(data, length=BINS)
    with numpyro.plate("bins", BINS):
        return numpyro.sample("counts", dist.Laplace(counts, 2 / epsilon))
