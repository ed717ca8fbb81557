"""The Gibbs posterior of a mean. It has no finite ε, and yet leaks little on average."""

import math

import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import OnAverageKL, Real, Records, mechanism

PRIOR_SCALE, POPULATION_SCALE = 10.0, 2.0


def squared_error(mean: Array, record: Array) -> Array:
    return (mean - record) ** 2


def on_average_kl(gamma: float, n: int) -> float:
    return 4 * gamma**2 * POPULATION_SCALE**2 / (2 * gamma * n + PRIOR_SCALE**-2)


@mechanism(
    claim=lambda gamma, n: OnAverageKL(on_average_kl(gamma, n)),
    data=lambda n=50: Records(Real(-math.inf, math.inf), n),
    population=dist.Normal(1.0, POPULATION_SCALE),
    loss=squared_error,
)
def normal_mean(data: Array, gamma: float = 0.5) -> Array:
    """One draw of the mean, under squared error at inverse temperature gamma."""
    mean = numpyro.sample("mean", dist.Normal(0.0, PRIOR_SCALE))
    numpyro.factor("fit", -gamma * squared_error(mean, data).sum())
    return mean
