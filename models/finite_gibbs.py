"""A Gibbs posterior over three hypotheses, small enough for every figure to be exact."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, PureDP, Records, mechanism


def distance(guess: Array, record: Array) -> Array:
    return jnp.abs(guess - record) / 2


@mechanism(
    # A loss whose range has width B gives 2γB.
    claim=lambda gamma: PureDP(2 * gamma),
    data=lambda n=4: Records(Integer(0, 2), n),
    population=lambda: dist.Categorical(jnp.array([0.5, 0.3, 0.2])),
    loss=distance,
)
def gibbs_choice(data: Array, gamma: float = 2.0) -> Array:
    """Picks 0, 1 or 2, favouring those close to the records."""
    guess = numpyro.sample("guess", dist.Categorical(jnp.array([0.2, 0.3, 0.5])))
    numpyro.factor("fit", -gamma * distance(guess, data).sum())
    return guess
