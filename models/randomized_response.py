"""Randomized response (Warner 1965)."""

import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, KLPrivacy, PureDP, Records, mechanism


def claims(p: float) -> list[PureDP | KLPrivacy]:
    epsilon = abs(math.log(p / (1 - p)))
    return [PureDP(epsilon), KLPrivacy(abs(2 * p - 1) * epsilon)]


@mechanism(claim=claims, data=Records(Integer(0, 1), n=3))
def randomized_response(data: Array, p: float = 0.75) -> Array:
    """Each bit is told truly with probability p, and flipped otherwise."""
    with numpyro.plate("people", len(data)):
        truthful = numpyro.sample("truthful", dist.Bernoulli(p))
    return jnp.where(truthful, data, 1 - data)
