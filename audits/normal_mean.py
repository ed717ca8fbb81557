"""A normal mean's privacy and risk against gamma. Run `python -m auditor.audits.normal_mean`."""

import math

import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Real, Records, mechanism
from auditor.audits.tempering import Study, command
from auditor.models.normal_mean import POPULATION_SCALE, PRIOR_SCALE, normal_mean, squared_error


@mechanism(
    data=Records(Real(-math.inf, math.inf), n=50),
    population=dist.Normal(1.0, POPULATION_SCALE),
    loss=squared_error,
)
def laplace_mean(data: Array, gamma: float = 0.5) -> Array:
    """Records are clipped at four standard deviations. The noise has the posterior's variance."""
    variance = 1 / (2 * gamma * len(data) + PRIOR_SCALE**-2)
    clipped = data.clip(1 - 4 * POPULATION_SCALE, 1 + 4 * POPULATION_SCALE)
    return numpyro.sample("mean", dist.Laplace(clipped.mean(), math.sqrt(variance / 2)))


main = command(
    "normal_mean",
    lambda: Study("Normal mean, n = 50", normal_mean, laplace_mean, (0.02, 0.1, 0.5, 2.5)),
)

if __name__ == "__main__":
    main()
