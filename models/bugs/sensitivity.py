"""Noise that is too small for what it hides."""

import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, PureDP, Real, Records, Users, mechanism
from auditor.models.bugs import BOTH, laplace

ONE = PureDP(1.0)


@mechanism(claim=ONE, data=lambda n=10: Records(Real(0, 1), n), sweep=BOTH)
def budget_spent_twice(data: Array, fixed: bool = False) -> tuple[Array, Array]:
    """Two releases, each at the whole ε."""
    scale = 2.0 if fixed else 1.0
    return data.sum() + laplace(scale), (data**2).sum() + laplace(scale, name="more noise")


@mechanism(claim=ONE, data=lambda low, high, n=10: Records(Real(low, high), n), sweep=BOTH)
def wrong_end_of_bounds(
    data: Array, low: float = -0.5, high: float = 1.0, fixed: bool = False
) -> Array:
    """Takes the largest square to be that of the lower bound."""
    return (data**2).sum() + laplace(max(low**2, high**2) if fixed else low**2)


@mechanism(claim=ONE, data=lambda choices, n=10: Records(Integer(0, choices - 1), n), sweep=BOTH)
def selection_sensitivity_halved(data: Array, choices: int = 3, fixed: bool = False) -> Array:
    """An exponential mechanism without its factor of 2, on scores that move both ways."""
    votes = jnp.bincount(data, length=choices)
    return numpyro.sample("choice", dist.Categorical(logits=votes / (2 if fixed else 1)))


@mechanism(claim=ONE, data=lambda width=4, n=10: Records(Real(0, 1, (width,)), n), sweep=BOTH)
def l2_sensitivity_under_laplace(data: Array, fixed: bool = False) -> Array:
    """Scales Laplace noise to the Euclidean norm of a record."""
    width = data.shape[1]
    return data.sum(axis=0) + laplace(width if fixed else math.sqrt(width), (width,))


@mechanism(claim=ONE, data=lambda n=10: Records(Real(0, 1), n), sweep=BOTH)
def sensitivity_of_a_mean(data: Array, fixed: bool = False) -> Array:
    """Releases a sum under the noise that a mean would need."""
    return data.sum() + laplace(1.0 if fixed else 1 / len(data))


@mechanism(claim=ONE, data=lambda n=10: Records(Real(-math.inf, math.inf), n), sweep=BOTH)
def clipped_copy_unused(data: Array, bound: float = 100.0, fixed: bool = False) -> Array:
    """Clips the records, and then sums the originals."""
    clipped = data.clip(0, bound)
    return (clipped if fixed else data).sum() + laplace(bound)


@mechanism(claim=ONE, data=lambda most, n=4: Users(Real(0, 1), n, most), sweep=BOTH)
def records_counted_as_users(
    value: Array, user: Array, most: int = 3, fixed: bool = False
) -> Array:
    """Hides one record, where a user may hold several."""
    return value.sum() + laplace(most if fixed else 1.0)
