"""PyDP, the Python wrapper of Google's library. It has no histogram."""

import numpy as np
from pydp.algorithms import laplacian, numerical_mechanisms

from auditor import ApproxDP, PureDP, Queries, Real, Records, black_box

_LAPLACE = numerical_mechanisms.LaplaceMechanism(epsilon=1.0, sensitivity=1.0)
_GAUSSIAN = numerical_mechanisms.GaussianMechanism(epsilon=1.0, delta=0.01, sensitivity=1.0)
_UNIT = Records(Real(0, 1), n=10, neighbours="add_remove")
_BOUNDED = {"epsilon": 1.0, "lower_bound": 0.0, "upper_bound": 1.0, "dtype": "float"}


@black_box(claim=PureDP(1), data=Queries(1))
def laplace(answers: np.ndarray) -> float:
    return _LAPLACE.add_noise(answers.item())


@black_box(claim=ApproxDP(1, 0.01), data=Queries(1))
def gaussian(answers: np.ndarray) -> float:
    return _GAUSSIAN.add_noise(answers.item())


@black_box(claim=PureDP(1), data=_UNIT)
def mean(data: np.ndarray) -> float:
    return laplacian.BoundedMean(**_BOUNDED).quick_result(data.tolist())


@black_box(claim=PureDP(1), data=_UNIT)
def quantile(data: np.ndarray) -> float:
    return laplacian.Percentile(percentile=0.5, **_BOUNDED).quick_result(data.tolist())
