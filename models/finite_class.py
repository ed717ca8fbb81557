"""The exponential mechanism as a learner of a finite class (Kasiviswanathan and others 2011)."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from auditor import Integer, PureDP, Records, mechanism
from auditor.models.semi_private.cover import Cover
from auditor.models.semi_private.learner import choose, mistakes
from auditor.models.semi_private.thresholds import THRESHOLDS
from auditor.spec.arguments import positive_number

POINTS = 3
HYPOTHESES = POINTS + 1


def noisy_record(noise: float = 0.35) -> dict[str, Array]:
    x = numpyro.sample("x", dist.DiscreteUniform(0, POINTS - 1))
    return {"x": x, "y": (x > 0) ^ numpyro.sample("is_flipped", dist.Bernoulli(noise))}


@jax.jit
def fewest_mistakes(data: dict[str, Array]) -> Array:
    return jnp.argmin(mistakes(THRESHOLDS, jnp.arange(HYPOTHESES), data["x"], data["y"]))


@mechanism(
    claim=lambda epsilon: PureDP(epsilon),
    data=lambda n=8: Records({"x": Integer(0, POINTS - 1), "y": Integer(0, 1)}, n),
    population=noisy_record,
    loss=THRESHOLDS.misclassified,
    erm=fewest_mistakes,
)
def finite_learner(x: Array, y: Array, epsilon: float = 1.0) -> Array:
    """One of the four thresholds on three points, favouring those with fewer mistakes."""
    every = Cover(jnp.arange(HYPOTHESES), jnp.ones(HYPOTHESES, bool))
    return choose(THRESHOLDS, every, x, y, positive_number("epsilon", epsilon) / 2)
