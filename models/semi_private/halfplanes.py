"""Halfplanes. A hypothesis (a, b, c) labels a point 1 where a·x₀ + b·x₁ + c > 0.

Points within a few rounding errors of a line count as on it.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor import Real
from auditor.models.semi_private.cover import HypothesisClass, in_batches
from auditor.models.semi_private.learner import learn, noisy_labels, semi_private

_CONSTANTS = np.array([[0.0, 0.0, -1.0], [0.0, 0.0, 1.0]])
_ROUNDINGS = 8


def _separators(points: Array) -> Array:
    """The two constants, and a line for each ordered pair: Cover's (1965) count, m² − m + 2.

    Turn a separating line one way until it touches a point of each label, with no point between
    them. Those two points then name the dichotomy, whatever else is tied or in line with them.
    """
    points, count = points.astype(float), len(points)
    if count < 2:
        return jnp.asarray(_CONSTANTS)
    first, ahead = jnp.divmod(jnp.arange(count * (count - 1)), count - 1)
    pairs = points[jnp.stack([first, (first + ahead + 1) % count], axis=1)]
    lines = in_batches(lambda pair: _separator(pair[0], pair[1], points), pairs, count)
    return jnp.concatenate([_CONSTANTS, lines])


def _separator(inside: Array, outside: Array, points: Array) -> Array:
    """The line through two points, turned to split them, but short of any point that is off it."""
    middle, along = (inside + outside) / 2, outside - inside
    across = jnp.array([-along[1], along[0]])
    offsets = points - middle
    height, reach = jnp.sum(offsets * across, axis=1), jnp.sum(offsets * along, axis=1)
    # Points in line are off it by the rounding of their coordinates, which leaves no room to turn.
    lever = jnp.abs(offsets).sum(axis=1) + jnp.abs(along).sum()
    size = jnp.abs(points).max(axis=1) + jnp.abs(middle).max()
    is_off = jnp.abs(height) > _ROUNDINGS * jnp.finfo(points.dtype).eps * size * lever
    is_ahead = is_off & (height * reach > 0)
    turn = jnp.min(jnp.where(is_ahead, height / jnp.where(is_ahead, reach, 1), 1), initial=1) / 2
    normal = across - turn * along
    return jnp.append(normal, -jnp.sum(normal * middle))


HALFPLANES = HypothesisClass(
    point=Real(0, 1, shape=(2,)),
    candidates=_separators,
    predict=lambda line, point: line[0] * point[0] + line[1] * point[1] + line[2] > 0,
)
TARGET = (1.0, 2.0, -1.4)


@semi_private(HALFPLANES, noisy_labels(HALFPLANES, TARGET))
def learn_halfplane(x: Array, y: Array, public: Array, epsilon: float = 1.0) -> Array:
    """A line that passes close to two public points, or a constant."""
    return learn(HALFPLANES, x, y, public, epsilon)
