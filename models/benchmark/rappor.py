"""RAPPOR (Erlingsson, Pihur and Korolova 2014): a Bloom filter under randomized response."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Queries, mechanism

LOWEST, BITS = -10, 20
VALUE = Queries(1, low=LOWEST, high=10, integer=True)
# For each value, MurmurHash3 of its decimal string with the seeds 0 to 3, modulo BITS.
HASHES = [
    [2, 1, 2, 4],
    [17, 11, 4, 11],
    [5, 18, 12, 3],
    [4, 11, 17, 17],
    [1, 2, 4, 16],
    [7, 5, 7, 16],
    [4, 8, 6, 14],
    [7, 2, 19, 2],
    [3, 11, 4, 8],
    [18, 11, 17, 15],
    [11, 11, 18, 0],
    [3, 10, 13, 3],
    [11, 19, 10, 7],
    [0, 19, 3, 14],
    [8, 9, 18, 7],
    [0, 14, 6, 11],
    [0, 6, 14, 17],
    [8, 11, 1, 18],
    [7, 10, 18, 6],
    [1, 7, 7, 6],
    [3, 9, 18, 2],
]
FILTERS = (np.array(HASHES)[..., None] == np.arange(BITS)).any(axis=1)
MOST_DIFFERING_BITS = 8


def tight_claim(probability_of_truth: float) -> PureDP:
    return PureDP(MOST_DIFFERING_BITS * math.log(probability_of_truth / (1 - probability_of_truth)))


def blurred_filter(x: Array, flip: float) -> Array:
    bloom = jnp.asarray(FILTERS)[x[0] - LOWEST]
    return numpyro.sample("permanent", dist.Bernoulli(jnp.where(bloom, 1 - flip, flip)))


@mechanism(claim=tight_claim(0.525), data=VALUE)
def one_time_rappor(x: Array) -> Array:
    return blurred_filter(x, 0.475)


@mechanism(claim=tight_claim(0.625 * 0.55 + 0.375 * 0.45), data=VALUE)
def rappor(x: Array) -> Array:
    return numpyro.sample("sent", dist.Bernoulli(jnp.where(blurred_filter(x, 0.375), 0.55, 0.45)))
