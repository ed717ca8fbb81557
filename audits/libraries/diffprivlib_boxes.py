"""diffprivlib, on its own randomness."""

from typing import Any

import numpy as np
from diffprivlib import mechanisms, models, tools

from auditor import ApproxDP, PureDP, Queries, Real, Records, black_box

_LAPLACE = mechanisms.Laplace(epsilon=1, sensitivity=1)
_GAUSSIAN = mechanisms.GaussianAnalytic(epsilon=1, delta=0.01, sensitivity=1)


@black_box(claim=PureDP(1), data=Queries(1))
def laplace(answers: np.ndarray) -> float:
    return _LAPLACE.randomise(answers.item())


@black_box(claim=ApproxDP(1, 0.01), data=Queries(1))
def gaussian(answers: np.ndarray) -> float:
    return _GAUSSIAN.randomise(answers.item())


@black_box(claim=PureDP(1), data=Records(Real(0, 1), n=10))
def mean(data: np.ndarray) -> float:
    """Its noise is scaled by the number of records, which is therefore public."""
    return tools.mean(data, epsilon=1, bounds=(0, 1))


@black_box(claim=PureDP(1), data=Records(Real(0, 1), n=5))
def quantile(data: np.ndarray) -> float:
    return tools.quantile(data, 0.5, epsilon=1, bounds=(0, 1))


@black_box(claim=PureDP(1), data=Records(Real(0, 1), n=10, neighbours="add_remove"))
def histogram(data: np.ndarray) -> Any:
    """Its sensitivity of 1 is that of adding or removing a record."""
    return tools.histogram(data, epsilon=1, bins=3, range=(0, 1))


@black_box(
    claim=PureDP(1),
    data=lambda low: Records({"x": Real(low, 1), "y": Real(0, 1)}, n=3),
    sweep={"low": [-1, 0]},
)
def linear_regression(x: np.ndarray, y: np.ndarray, low: float) -> np.ndarray:
    model = models.LinearRegression(
        epsilon=1, bounds_X=(low, 1), bounds_y=(0, 1), fit_intercept=False
    )
    return model.fit(x[:, None], y).coef_
