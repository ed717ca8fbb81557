"""Noise that is less random than it looks."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import PureDP, Real, Records, black_box, mechanism
from auditor.models.bugs import BOTH, laplace

ONE = PureDP(1.0)


def _unit(n: int = 10) -> Records:
    return Records(Real(0, 1), n)


@mechanism(claim=ONE, data=_unit, sweep=BOTH)
def key_reuse(data: Array, fixed: bool = False) -> Array:
    """Draws two noises from one key, so the difference of its two releases has none."""
    key = numpyro.prng_key()
    keys = jax.random.split(key) if fixed else (key, key)
    noise = jnp.array([jax.random.laplace(each) for each in keys])
    return jnp.array([data.sum(), (1 - data).sum()]) + 2 * noise


@black_box(claim=ONE, data=_unit, sweep=BOTH)
def fixed_seed(data: np.ndarray, rng: np.random.Generator, fixed: bool = False) -> float:
    """Seeds its generator anew in every call."""
    return data.sum() + (rng if fixed else np.random.default_rng(0)).laplace(0, 1)


@mechanism(claim=ONE, data=_unit, sweep=BOTH)
def low_bits(data: Array, grid: int = 1024, fixed: bool = False) -> Array:
    """Right for real numbers. But some floats can come from one sum only, as --floats shows."""
    if not fixed:
        return data.sum() + laplace(1.0)
    steps = numpyro.sample("steps", dist.Geometric(-math.expm1(-1 / grid)), sample_shape=(2,))
    return (jnp.round(grid * data).sum() + steps[0] - steps[1]) / grid
