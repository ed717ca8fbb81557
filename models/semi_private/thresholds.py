"""Thresholds on the line. A hypothesis is the least point that it labels 1."""

import jax.numpy as jnp
from jax import Array

from auditor import Real
from auditor.models.semi_private.cover import HypothesisClass
from auditor.models.semi_private.learner import learn, noisy_labels, semi_private

THRESHOLDS = HypothesisClass(
    point=Real(0, 1),
    candidates=lambda points: jnp.append(points, jnp.inf),
    predict=lambda threshold, point: point >= threshold,
)
TARGET = 0.4

threshold_learner = semi_private(THRESHOLDS, noisy_labels(THRESHOLDS, TARGET))


@threshold_learner
def learn_threshold(x: Array, y: Array, public: Array, epsilon: float = 1.0) -> Array:
    """One of the public points, or infinity."""
    return learn(THRESHOLDS, x, y, public, epsilon)
