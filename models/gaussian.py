"""The Gaussian mechanism, calibrated analytically (Balle and Wang 2018)."""

import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr

from auditor import ApproxDP, Ball, Records, mechanism


def analytic_sigma(epsilon: float, delta: float) -> float:
    """The least standard deviation that gives (epsilon, delta)-DP at sensitivity 1."""

    def excess_delta(log_sigma: float) -> float:
        mu = math.exp(-log_sigma)
        on_b = math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu))
        return ndtr(mu / 2 - epsilon / mu) - on_b - delta

    return math.exp(brentq(excess_delta, -10, 30, xtol=1e-14))


@mechanism(
    claim=lambda epsilon, delta: ApproxDP(epsilon, delta),
    data=Records(Ball(1, dim=3), n=10),
)
def private_sum(data: Array, epsilon: float = 1.0, delta: float = 1e-5) -> Array:
    """The sum of vectors in the unit ball, with Gaussian noise."""
    sensitivity = 2  # The ball's diameter.
    sigma = sensitivity * analytic_sigma(epsilon, delta)
    return numpyro.sample("total", dist.Normal(jnp.sum(data, axis=0), sigma))
