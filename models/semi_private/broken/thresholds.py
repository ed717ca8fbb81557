"""Three mistakes in the semi-private learner, shown on thresholds."""

import jax.numpy as jnp
from jax import Array

from auditor.models.semi_private.cover import cover
from auditor.models.semi_private.learner import choose, learn
from auditor.models.semi_private.thresholds import THRESHOLDS, threshold_learner

NARROW = 0.05


@threshold_learner
def covers_the_private_points(x: Array, y: Array, public: Array, epsilon: float = 1.0) -> Array:
    """The released threshold is somebody's point, so its ε is infinite."""
    return learn(THRESHOLDS, x, y, x, epsilon)


@threshold_learner
def spends_epsilon_twice(x: Array, y: Array, public: Array, epsilon: float = 1.0) -> Array:
    """Charges ε a mistake, though a replaced record helps some thresholds as it hurts others."""
    return choose(THRESHOLDS, cover(THRESHOLDS, public), x, y, penalty=epsilon)


@threshold_learner
def widens_a_narrow_cover(x: Array, y: Array, public: Array, epsilon: float = 1.0) -> Array:
    """Private on most public samples. One that is bunched is stretched to the private range."""
    stretched = jnp.linspace(x.min(), x.max(), len(public))
    return learn(THRESHOLDS, x, y, jnp.where(jnp.ptp(public) < NARROW, stretched, public), epsilon)
