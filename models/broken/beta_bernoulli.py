"""The posterior of a coin's bias, with a prior that is not truncated."""

import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, PureDP, Records, mechanism


@mechanism(
    claim=lambda epsilon=100.0: PureDP(epsilon),
    data=lambda n=20: Records(Integer(0, 1), n),
    population=dist.Bernoulli(0.3),
    loss=lambda bias, bit: -dist.Bernoulli(bias).log_prob(bit),
)
def coin_bias(bits: Array) -> Array:
    """Near 0, one more 1 among the bits makes a bias less likely without limit."""
    bias = numpyro.sample("bias", dist.Beta(1.0, 1.0))
    numpyro.sample("bits", dist.Bernoulli(bias), obs=bits)
    return bias
