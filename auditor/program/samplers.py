"""Lists the functions of `jax.random` that draw from a trusted family, and their parameters.

A call counts as one of these only if its body is what JAX traces for the function itself, which
`jaxprs` checks. Any other call is inlined, and the samplers that it calls in turn may still count.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, random

from auditor.program.families import FAMILIES, Family


class Sampler(NamedTuple):
    """A sampler is a function of `jax.random`, with the family that gives its law."""

    family: Family
    # Each takes a key, a shape, a dtype and the function's arrays, and draws in one of its modes.
    modes: Sequence[Callable[..., Array]]
    # This takes the dtype and the function's arrays, and gives the family's parameters.
    parameters: Callable[..., Sequence[Any]]


def _standard(distribution: type, *modes: Callable[..., Array]) -> Sampler:
    return Sampler(FAMILIES[distribution], modes, lambda dtype: (0.0, 1.0))


def _bernoulli(mode: str, key: Array, shape: Any, dtype: Any, p: Array) -> Array:
    return random.bernoulli(key, p, shape, mode)


def _chance(dtype: Any, p: Array) -> Sequence[Array]:
    """JAX compares a uniform with `p`, which so may be any number, or NaN."""
    return (jnp.where(p > 0, jnp.minimum(p, 1), 0),)


def _interval(dtype: Any, low: Array, high: Array) -> Sequence[Array]:
    """Keep the upper end out, which a double would often enough reach when it is rounded."""
    low, high = low.astype(dtype), high.astype(dtype)
    return low, high if dtype == jnp.float64 else jnp.nextafter(high, low)


SAMPLERS = {
    "normal": _standard(dist.Normal, random.normal),
    "laplace": _standard(dist.Laplace, random.laplace),
    "logistic": _standard(dist.Logistic, random.logistic),
    "cauchy": _standard(dist.Cauchy, random.cauchy),
    "gumbel": _standard(
        dist.Gumbel, partial(random.gumbel, mode="low"), partial(random.gumbel, mode="high")
    ),
    "exponential": Sampler(FAMILIES[dist.Exponential], [random.exponential], lambda dtype: (1.0,)),
    "gamma": Sampler(
        FAMILIES[dist.Gamma],
        [lambda key, shape, dtype, a: random.gamma(key, a, shape, dtype)],
        lambda dtype, a: (a.astype(dtype), 1.0),
    ),
    "uniform": Sampler(FAMILIES[dist.Uniform], [random.uniform], _interval),
    "bernoulli": Sampler(
        FAMILIES[dist.BernoulliProbs],
        [partial(_bernoulli, "low"), partial(_bernoulli, "high")],
        _chance,
    ),
    # These are JAX's own bounds, which `direct_draws` settles once it knows their values.
    "randint": Sampler(
        FAMILIES[dist.DiscreteUniform],
        [lambda key, shape, dtype, low, high: random.randint(key, shape, low, high, dtype)],
        lambda dtype, low, high: (low, high),
    ),
}
