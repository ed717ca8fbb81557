"""The Gaussian mechanism with the textbook calibration, outside the range where it holds."""

import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import ApproxDP, Ball, Records, mechanism


@mechanism(
    claim=lambda epsilon, delta: ApproxDP(epsilon, delta),
    data=Records(Ball(1, dim=3), n=10),
)
def private_sum(data: Array, epsilon: float = 10.0, delta: float = 1e-5) -> Array:
    """Uses σ = √(2 ln(1.25/δ))/ε at ε = 10, but that formula is proved only for ε < 1."""
    sigma = 2 * math.sqrt(2 * math.log(1.25 / delta)) / epsilon
    return numpyro.sample("total", dist.Normal(jnp.sum(data, axis=0), sigma))
