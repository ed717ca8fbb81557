"""Kinds of bug that privacy libraries have shipped. `fixed=True` gives each one's correct twin."""

import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike

BOTH = {"fixed": [False, True]}


def laplace(scale: ArrayLike, shape: tuple[int, ...] = (), name: str = "noise") -> Array:
    return numpyro.sample(name, dist.Laplace(0.0, scale), sample_shape=shape)
