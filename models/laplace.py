"""The Laplace mechanism (Dwork, McSherry, Nissim and Smith 2006)."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Real, Records, mechanism


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Records(Real(0, 1), n=10))
def private_mean(data: Array, epsilon: float = 1.0) -> Array:
    """The mean of numbers in [0, 1], with Laplace noise."""
    noise = numpyro.sample("noise", dist.Laplace(0.0, 1 / (len(data) * epsilon)))
    return jnp.mean(data) + noise
