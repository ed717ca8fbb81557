"""The Gibbs posterior of a line, on bounded data (Wang, Lei and Fienberg 2016)."""

import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Real, Records, mechanism

# A residual is at most 1 + 2 + 2·2.
LARGEST_LOSS = 49


def point_near_a_line() -> dict[str, Array]:
    x = numpyro.sample("x", dist.Uniform(-2.0, 2.0))
    return {"x": x, "y": x / 4 + numpyro.sample("error", dist.Uniform(-0.5, 0.5))}


def squared_error(beta: Array, record: dict[str, Array]) -> Array:
    return (record["y"] - beta[0] - beta[1] * record["x"]) ** 2


@mechanism(
    claim=lambda gamma: PureDP(2 * gamma * LARGEST_LOSS),
    data=lambda n=100: Records({"x": Real(-2, 2), "y": Real(-1, 1)}, n),
    population=point_near_a_line,
    loss=squared_error,
)
def linear_regression(x: Array, y: Array, gamma: float = 1.0) -> Array:
    """One draw of the intercept and the slope, each between -2 and 2."""
    beta = numpyro.sample("beta", dist.Uniform(-2.0, 2.0).expand([2]).to_event(1))
    numpyro.factor("fit", -gamma * squared_error(beta, {"x": x, "y": y}).sum())
    return beta
