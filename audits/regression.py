"""Privacy and risk of a line's Gibbs posterior. Run `python -m auditor.audits.regression`."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Real, Records, mechanism
from auditor.audits.tempering import Study, command
from auditor.models.linear_regression import linear_regression, point_near_a_line, squared_error


def regression_study(
    title: str, population: Any, n: int, mean_square_x: float, gammas: Sequence[float]
) -> Study:
    def laplace_regression(x: Array, y: Array, gamma: float = 1.0) -> Array:
        """Least squares, clipped to the posterior's box, with Laplace noise of the same risk."""
        spread = x - x.mean()
        slope = jnp.clip(spread @ y / (spread @ spread + 1e-3), -2, 2)
        line = jnp.array([jnp.clip(y.mean() - slope * x.mean(), -2, 2), slope])
        # A draw of two weights adds 1 / (γn) to the risk, and noise its variance times E(1 + x²).
        scale = math.sqrt(1 / (gamma * len(x)) / (2 * (1 + mean_square_x)))
        return numpyro.sample("beta", dist.Laplace(line, scale))

    data = Records({"x": Real(-2, 2), "y": Real(-1, 1)}, n)
    audited = mechanism(data=data, population=population, loss=squared_error)
    return Study(title, audited(linear_regression), audited(laplace_regression), gammas)


main = command(
    "regression",
    lambda: regression_study(
        "Linear regression, n = 100", point_near_a_line, 100, 4 / 3, (0.1, 0.3, 1, 3)
    ),
)

if __name__ == "__main__":
    main()
