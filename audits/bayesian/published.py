"""Statistics of many draws, and predictive data, from a normal mean whose losses are known.

Two records differ by 2/3 in mean square, and the posterior's precision is 21. So one draw has an
on-average KL of 1/63.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import sample

from auditor import Real, Records, mechanism, postprocess

DRAWS = 4000
ON_AVERAGE_KL = {
    "posterior_mean": DRAWS / 63,
    "posterior_median": 2 / math.pi * DRAWS / 63,  # This is the limit for small shifts.
    "predictive_data": 20 / 41 / 63,
}
_PEOPLE: Any = {"data": Records(Real(-1, 1), n=20), "population": dist.Uniform(-1, 1)}


def _mean(data: Any) -> Any:
    mean = sample("mean", dist.Normal())
    sample("data", dist.Normal(mean), obs=data)
    return mean


@mechanism(**_PEOPLE, draws=DRAWS)
def _draws(data: Any) -> Any:
    return _mean(data)


posterior_mean = postprocess(_draws, lambda drawn: jnp.mean(jnp.array(drawn)))
posterior_median = postprocess(_draws, lambda drawn: jnp.median(jnp.array(drawn)))


@mechanism(**_PEOPLE)
def predictive_data(data: Any) -> Any:
    return sample("synthetic", dist.Normal(_mean(data)).expand([20]))
