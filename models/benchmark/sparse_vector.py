"""Variants of the sparse vector technique. Each answer reads as a miss, a hit or stopped."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.contrib.control_flow import scan

from auditor import PureDP, Queries, mechanism

MISS, HIT, STOPPED = 0, 1, -1

audited = mechanism(claim=PureDP(0.1), data=Queries(10, low=-10, high=10))


def noise(name: str, scale: float, shape: tuple[int, ...] = ()) -> Array:
    return numpyro.sample(name, dist.Laplace(0.0, scale), sample_shape=shape)


def until(hits: Array, most: int) -> Array:
    return jnp.where(jnp.cumsum(hits) - hits >= most, STOPPED, jnp.where(hits, HIT, MISS))


def with_values(outcomes: Array, values: Array) -> tuple[Array, Array]:
    return outcomes, jnp.where(outcomes == HIT, values, 0.0)


@audited
def svt_1(x: Array) -> Array:
    return until(x + noise("query", 40, x.shape) >= 0.5 + noise("threshold", 20), 1)


@audited
def svt_2(x: Array) -> Array:
    """Draws the threshold again after a hit."""

    def step(state: tuple[Array, Array], answer: Array) -> tuple[tuple[Array, Array], Array]:
        threshold, stopped = state
        hit = answer + noise("query", 40) >= threshold
        outcome = jnp.where(stopped, STOPPED, jnp.where(hit, HIT, MISS))
        return (jnp.where(hit, 1 + noise("redrawn", 20), threshold), stopped | hit), outcome

    return scan(step, (1 + noise("threshold", 20), jnp.array(False)), x)[1]


@audited
def svt_3(x: Array, most: int = 1, scale: float = 20.0) -> tuple[Array, Array]:
    """Broken: a hit shows the very value that was compared."""
    noisy = x + noise("query", scale, x.shape)
    return with_values(until(noisy >= 1 + noise("threshold", 20), most), noisy)


@audited
def svt_4(x: Array, most: int = 1) -> Array:
    """Broken: too little noise on the answers."""
    return until(x + noise("query", 40 / 3, x.shape) >= 1 + noise("threshold", 40), most)


@audited
def svt_5(x: Array) -> Array:
    """Broken: no noise on the answers, and no stop."""
    return x >= 1 + noise("threshold", 20)


@audited
def svt_6(x: Array) -> Array:
    """Broken: no stop."""
    return x + noise("query", 20, x.shape) >= 1 + noise("threshold", 20)


@audited
def svt_34_parallel(x: Array) -> tuple[tuple[Array, Array], Array]:
    """Broken: two broken variants side by side."""
    first = numpyro.handlers.scope(svt_3, "first")(x, most=2, scale=40.0)
    return first, numpyro.handlers.scope(svt_4, "second")(x, most=2)


@audited
def numerical_svt(x: Array) -> tuple[Array, Array]:
    """A hit shows its answer with fresh noise."""
    outcomes = until(x + noise("query", 120, x.shape) >= 1 + noise("threshold", 30), 2)
    return with_values(outcomes, x + noise("value", 60, x.shape))
