"""diffprivlib's mechanisms and its regression, which need no `noise=`."""

from typing import Any

import numpy as np
from diffprivlib import mechanisms, models

from auditor import Integer, PureDP, Queries, Real, Records, black_box
from auditor.audits.shipped.problem import CLAIM

_ONE = PureDP(1.0)


@black_box(claim=_ONE, data=Queries(1))
def diffprivlib_laplace(answers: np.ndarray, share: float = 1.0) -> float:
    return mechanisms.Laplace(epsilon=1, sensitivity=share).randomise(answers.item())


@black_box(claim=CLAIM, data=Queries(1))
def diffprivlib_gaussian(answers: np.ndarray, share: float = 1.0) -> float:
    noise = mechanisms.GaussianAnalytic(epsilon=CLAIM.epsilon, delta=CLAIM.delta, sensitivity=share)
    return noise.randomise(answers.item())


@black_box(claim=_ONE, data=Records(Integer(0, 1), n=10))
def diffprivlib_geometric(bits: np.ndarray, share: float = 1.0) -> int:
    return mechanisms.Geometric(epsilon=1 / share).randomise(int(bits.sum()))


@black_box(claim=_ONE, data=Records(Integer(0, 1), n=20))
def diffprivlib_exponential(votes: np.ndarray, share: float = 1.0) -> int:
    tally = np.bincount(votes, minlength=2).tolist()
    return mechanisms.Exponential(epsilon=1, sensitivity=share, utility=tally).randomise()


@black_box(
    claim=_ONE,
    data=lambda low: Records({"x": Real(low, 1), "y": Real(0, 1)}, n=3),
    sweep={"low": [-1, 0]},
)
def diffprivlib_regression(x: np.ndarray, y: np.ndarray, low: float, share: float = 1.0) -> Any:
    """With a lower bound of 0, the sum of squares gets no noise: that is a known fault."""
    bounds = {"bounds_X": (low, 1), "bounds_y": (0, 1)}
    model = models.LinearRegression(epsilon=1 / share, fit_intercept=False, **bounds)
    return model.fit(x[:, None], y).coef_
