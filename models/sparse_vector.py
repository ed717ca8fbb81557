"""The sparse vector technique (algorithm 1 of Lyu, Su and Li 2017), stopping at one hit."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

from auditor import PureDP, Queries, mechanism

MISS, HIT, STOPPED = 0, 1, -1


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Queries(10))
def above_threshold(answers: Array, epsilon: float = 1.0, threshold: float = 0.5) -> Array:
    """Says of each answer whether it is above a noisy threshold, until the first that is."""
    noisy_threshold = threshold + numpyro.sample("threshold", dist.Laplace(0.0, 2 / epsilon))

    def step(stopped: Array, answer: Array) -> tuple[Array, Array]:
        hit = answer + numpyro.sample("noise", dist.Laplace(0.0, 4 / epsilon)) >= noisy_threshold
        return stopped | hit, jnp.where(stopped, STOPPED, jnp.where(hit, HIT, MISS))

    return scan(step, jnp.array(False), answers)[1]
