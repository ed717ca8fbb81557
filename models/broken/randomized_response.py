"""Randomized response with the wrong lie. Its true ε is ln 7."""

import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, PureDP, Records, mechanism


@mechanism(claim=lambda p: PureDP(math.log(p / (1 - p))), data=Records(Integer(0, 1), n=3))
def randomized_response(data: Array, p: float = 0.75) -> Array:
    """Answers with a coin in place of the flipped bit, so half of the lies are true."""
    with numpyro.plate("people", len(data)):
        truthful = numpyro.sample("truthful", dist.Bernoulli(p))
        coin = numpyro.sample("coin", dist.Bernoulli(0.5))
    return jnp.where(truthful, data, coin)
