"""Regularised logistic regression, and the noise that the two perturbation methods add to it."""

import math

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax
from jax import Array

from auditor import AuditError

# The logistic loss's largest second derivative.
CURVATURE = 0.25
TOLERANCE = 1e-10
_LEAST_REGULARISATION = 1e-8


def minimiser(records: Array, regularisation: float, tilt: Array | float = 0.0) -> Array:
    """Minimises the mean logistic loss + regularisation·‖w‖²/2 + tilt·w.

    Guarantee: in exact arithmetic, the result is within TOLERANCE / regularisation of the true
    minimiser on every dataset. The number of steps does not depend on the data: it is about
    50·√(1 + 1/(4·regularisation)). In float32, rounding adds about 1e-6 at regularisation 0.01.
    Assumes: the signed records lie in the unit ball.
    Source: Nesterov's constant-momentum method, for a smooth and strongly convex function.
    """
    if regularisation < _LEAST_REGULARISATION:
        raise AuditError(
            f"regularisation is {regularisation:g}, which would take the optimiser too many "
            f"steps. Raise it to at least {_LEAST_REGULARISATION:g}."
        )
    smoothness = CURVATURE + regularisation
    rate = math.sqrt(regularisation / smoothness)
    optimiser = optax.sgd(1 / smoothness, momentum=(1 - rate) / (1 + rate), nesterov=True)
    # The first gradient has norm at most 1. So after k steps, the point that optax keeps is within
    # 3√2·(1 - rate)^((k - 1)/2) / regularisation.
    steps = 1 + math.ceil(2 * math.log(3 * math.sqrt(2) / TOLERANCE) / rate)

    def step(state: tuple[Array, optax.OptState], _: None) -> tuple[tuple, None]:
        weights, momentum = state
        fit = jax.nn.sigmoid(-records @ weights) @ records / len(records)
        update, momentum = optimiser.update(regularisation * weights + tilt - fit, momentum)
        return (optax.apply_updates(weights, update), momentum), None

    start = jnp.zeros_like(records[0]) - tilt / regularisation
    (weights, _), _ = jax.lax.scan(step, (start, optimiser.init(start)), length=steps)
    return weights


def radial_noise(name: str, dimension: int, scale: float) -> Array:
    """A vector b with density proportional to exp(-‖b‖ / scale).

    As in one dimension, where this is Laplace noise, it is a Gaussian with a random variance:
    chi-squared with dimension + 1 degrees of freedom.
    """
    # Squared normals compile and run several times as fast as NumPyro's Gamma sampler.
    normals = numpyro.sample(f"{name}_spread", dist.Normal().expand([dimension + 1]))
    spread = scale * jnp.linalg.norm(normals)
    return numpyro.sample(name, dist.Normal(0.0, spread).expand([dimension]))
