"""The exponential mechanism without its factor of 2. Its true ε is nearly twice the claim."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, PureDP, Records, mechanism

CANDIDATES = 4


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Records(Integer(0, CANDIDATES - 1), n=20))
def private_vote(data: Array, epsilon: float = 1.0) -> Array:
    """Forgets that a changed vote lowers one score as it raises another."""
    votes = jnp.bincount(data, length=CANDIDATES)
    return numpyro.sample("winner", dist.Categorical(logits=epsilon * votes))
