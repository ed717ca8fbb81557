"""Four ways to report a noisy maximum."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Queries, mechanism

audited = mechanism(claim=PureDP(0.1), data=Queries(5, low=-10, high=10))


def with_laplace(x: Array) -> Array:
    return x + numpyro.sample("noise", dist.Laplace(0.0, 20.0), sample_shape=x.shape)


def with_exponential(x: Array) -> Array:
    return x + numpyro.sample("noise", dist.Exponential(1 / 20), sample_shape=x.shape)


@audited
def report_noisy_max_1(x: Array) -> Array:
    return jnp.argmax(with_laplace(x))


@audited
def report_noisy_max_2(x: Array) -> Array:
    return jnp.argmax(with_exponential(x))


@audited
def report_noisy_max_3(x: Array) -> Array:
    """Broken: releases the value."""
    return jnp.max(with_laplace(x))


@audited
def report_noisy_max_4(x: Array) -> Array:
    """Broken: releases the value, whose lowest possible outcome moves with the answers."""
    return jnp.max(with_exponential(x))
