"""Small mechanisms for the closure study, on records that are uniform over four values."""

import itertools
import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, OnAverageKL, PureDP, Real, Records, mechanism
from auditor.models.laplace import private_mean

VALUES = 4
POPULATION = dist.DiscreteUniform(0, VALUES - 1)


def records(n: int = 1, neighbours: str = "replace") -> Records:
    return Records(Integer(0, VALUES - 1), n, neighbours)


def _kl_of_tell(epsilon: float) -> float:
    """Two records differ with probability 1 − 1/VALUES."""
    return (1 - 1 / VALUES) * epsilon * math.expm1(epsilon) / (math.exp(epsilon) + VALUES - 1)


@mechanism(
    claim=lambda epsilon: [PureDP(epsilon), OnAverageKL(_kl_of_tell(epsilon))],
    data=records,
    population=POPULATION,
)
def tell(data: Array, epsilon: float = 2.0) -> Array:
    """Randomized response, on each record."""
    is_true = data[:, None] == jnp.arange(VALUES)
    return numpyro.sample("told", dist.Categorical(logits=epsilon * is_true))


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=records, population=POPULATION)
def confirm(data: Array, previous: Array | int = 0, epsilon: float = 2.0) -> Array:
    """Randomized response, on whether some record is `previous`."""
    return _respond(jnp.any(data == previous), epsilon)


@mechanism(data=lambda n=3: records(n), population=POPULATION)
def nearly_all(data: Array, gamma: float = 4.0) -> Array:
    """A copy of the dataset, whose log-probability falls with the square of its wrong records."""
    copies = jnp.array(list(itertools.product(range(VALUES), repeat=len(data))))
    wrong = jnp.sum(copies != data, axis=1)
    return numpyro.sample("copy", dist.Categorical(logits=-gamma * wrong**2))


@mechanism(claim=lambda epsilon: PureDP(epsilon), data=Records(Real(0, 1), n=2))
def mean_of_two(data: Array, epsilon: float = 2.0) -> Array:
    """The Laplace mechanism."""
    return private_mean(data, epsilon)


def amplified(epsilon: float, q: float) -> float:
    return math.log1p(q * math.expm1(epsilon))


@mechanism(claim=lambda epsilon, n: PureDP(amplified(epsilon, 1 / n)), data=lambda n=4: records(n))
def names_its_sample(data: Array, epsilon: float = 2.0) -> tuple[Array, Array]:
    """`confirm` on one random record. It says which, so its claim is false."""
    row = numpyro.sample("row", dist.DiscreteUniform(0, len(data) - 1))
    return row, _respond(data[row] == 0, epsilon)


def _respond(truth: Array, epsilon: float) -> Array:
    return numpyro.sample("answer", dist.Bernoulli(logits=jnp.where(truth, epsilon, -epsilon)))
