"""Mechanisms that add noise to every answer."""

import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Queries, mechanism

CLAIM = PureDP(0.1)
NUMBER = Queries(1, low=-10, high=10)
COUNTS = Queries(5, norm="l1", low=0, high=10, integer=True)


@mechanism(claim=CLAIM, data=NUMBER)
def laplace(x: Array) -> Array:
    return numpyro.sample("release", dist.Laplace(x, 10.0))


@mechanism(claim=PureDP(math.log(9 / 8)), data=Queries(1, low=0, high=5, integer=True))
def truncated_geometric(x: Array) -> Array:
    up, down = (numpyro.sample(name, dist.Geometric(1 / 9)) for name in ("up", "down"))
    return jnp.clip(x + up - down, 0, 5)


@mechanism(claim=CLAIM, data=COUNTS)
def noisy_hist_1(x: Array) -> Array:
    return numpyro.sample("release", dist.Laplace(x, 10.0))


@mechanism(claim=CLAIM, data=COUNTS)
def noisy_hist_2(x: Array) -> Array:
    """Broken: the scale is inverted."""
    return numpyro.sample("release", dist.Laplace(x, 0.1))


@mechanism(claim=CLAIM, data=NUMBER)
def laplace_parallel(x: Array) -> Array:
    return x + numpyro.sample("noise", dist.Laplace(0.0, 200.0), sample_shape=(20,))


@mechanism(claim=CLAIM, data=Queries(10, low=-10, high=10))
def prefix_sum(x: Array) -> Array:
    """Broken: its noise covers one moving answer, and all ten may move."""
    return jnp.cumsum(numpyro.sample("noisy", dist.Laplace(x, 10.0)))
