"""Noise from NumPy and from JAX, with no privacy library."""

import jax
import numpy as np
from jax import Array

from auditor import PureDP, Queries, Real, Records, black_box, mechanism
from auditor.audits.shipped.problem import CLAIM, multiplier

_VECTOR = Queries(3, norm="l2")


@black_box(claim=PureDP(1.0), data=Records(Real(0, 1), n=10))
def numpy_laplace(data: np.ndarray, rng: np.random.Generator, share: float = 1.0) -> float:
    return data.mean() + rng.laplace(0, share / len(data))


@black_box(claim=CLAIM, data=_VECTOR)
def numpy_global_gaussian(data: np.ndarray, share: float = 1.0) -> np.ndarray:
    return np.round(data + share * multiplier(1, 1) * np.random.randn(3))


@mechanism(claim=CLAIM, data=_VECTOR)
def jax_gaussian(data: Array, key: Array, share: float = 1.0) -> Array:
    return jax.nn.softmax(data + share * multiplier(1, 1) * jax.random.normal(key, data.shape))
