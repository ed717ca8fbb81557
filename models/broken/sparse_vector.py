"""Two published mistakes in the sparse vector technique, as listed by Lyu, Su and Li (2017)."""

import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Queries, mechanism


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Queries(10))
def never_stops(answers: Array, epsilon: float = 1.0, threshold: float = 0.5) -> Array:
    """Goes on after a hit, so its loss grows with the number of answers."""
    noisy_threshold = threshold + numpyro.sample("threshold", dist.Laplace(0.0, 2 / epsilon))
    noise = numpyro.sample("noise", dist.Laplace(0.0, 2 / epsilon), sample_shape=answers.shape)
    return answers + noise >= noisy_threshold


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Queries(10))
def no_query_noise(answers: Array, epsilon: float = 1.0, threshold: float = 0.5) -> Array:
    """Adds noise to the threshold alone, so the order of the answers shows. Its ε is infinite."""
    return answers >= threshold + numpyro.sample("threshold", dist.Laplace(0.0, 2 / epsilon))
