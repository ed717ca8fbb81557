"""Closed intervals on the line. A hypothesis is its two ends, and labels what lies between 1."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor import Real
from auditor.models.semi_private.cover import HypothesisClass
from auditor.models.semi_private.learner import learn, noisy_labels, semi_private

_EMPTY = np.array([[np.inf, -np.inf]])


def _between_points(points: Array) -> Array:
    ends = jnp.sort(points)[jnp.stack(jnp.triu_indices(len(points)), axis=1)]
    return jnp.concatenate([_EMPTY, ends])


INTERVALS = HypothesisClass(
    point=Real(0, 1),
    candidates=_between_points,
    predict=lambda ends, point: (ends[0] <= point) & (point <= ends[1]),
)
TARGET = (0.3, 0.7)


@semi_private(INTERVALS, noisy_labels(INTERVALS, TARGET))
def learn_interval(x: Array, y: Array, public: Array, epsilon: float = 1.0) -> Array:
    """An interval between two public points, or the empty one."""
    return learn(INTERVALS, x, y, public, epsilon)
