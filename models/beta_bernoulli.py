"""One draw from the posterior of a coin's bias (Wang, Fienberg and Smola 2015)."""

import math

import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, PureDP, Records, mechanism


@mechanism(
    claim=lambda margin: PureDP(2 * math.log((1 - margin) / margin)),
    data=lambda n=20: Records(Integer(0, 1), n),
    population=dist.Bernoulli(0.3),
    loss=lambda bias, bit: -dist.Bernoulli(bias).log_prob(bit),
)
def coin_bias(bits: Array, margin: float = 0.1) -> Array:
    """The prior stays clear of 0 and 1, so that no bit is ever very surprising."""
    bias = numpyro.sample("bias", dist.Uniform(margin, 1 - margin))
    numpyro.sample("bits", dist.Bernoulli(bias), obs=bits)
    return bias
