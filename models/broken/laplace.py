"""The Laplace mechanism with the wrong sensitivity. Its true ε is twice the claim."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Real, Records, mechanism


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Records(Real(-1, 1), n=10))
def private_mean(data: Array, epsilon: float = 1.0) -> Array:
    """Scales the noise to the largest record, but a replaced record can move by twice that."""
    noise = numpyro.sample("noise", dist.Laplace(0.0, 1 / (len(data) * epsilon)))
    return jnp.mean(data) + noise
