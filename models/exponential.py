"""The exponential mechanism (McSherry and Talwar 2007)."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, PureDP, Records, mechanism

CANDIDATES = 4


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Records(Integer(0, CANDIDATES - 1), n=20))
def private_vote(data: Array, epsilon: float = 1.0) -> Array:
    """Picks a candidate, favouring those with more votes."""
    votes = jnp.bincount(data, length=CANDIDATES)
    return numpyro.sample("winner", dist.Categorical(logits=epsilon * votes / 2))
