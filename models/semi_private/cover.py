"""A class of hypotheses, and its cover: one member for each way in which it labels some points."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from auditor import AuditError, Integer, Real

_LABELS_AT_ONCE = 2**20
_MOST_LABELS = 2**30
_WORD = 32


class HypothesisClass(NamedTuple):
    """Both functions are written in `jax.numpy`. A hypothesis is an array."""

    # The points that an audit tries.
    point: Real | Integer
    # From points to a stack of hypotheses, with every dichotomy of the points at least once.
    candidates: Callable[[Array], Array]
    # From a hypothesis and one point to its label, as a boolean.
    predict: Callable[[Array, Array], Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.point.shape if isinstance(self.point, Real) else ()

    def points(self, name: str, given: Array) -> Array:
        points, shape = jnp.asarray(given), self.shape
        if points.ndim == 0 or points.shape[1:] != shape:
            raise AuditError(f"{name} has shape {points.shape}. Give it points of shape {shape}.")
        return points

    def labels(self, hypothesis: Array, points: Array) -> Array:
        return jax.vmap(self.predict, (None, 0))(hypothesis, points)

    def misclassified(self, hypothesis: Array, record: dict[str, Array]) -> Array:
        return self.predict(hypothesis, record["x"]) != (record["y"] > 0)


class Cover(NamedTuple):
    """Compiled code needs fixed shapes, so repeats of a dichotomy are masked and not dropped."""

    hypotheses: Array
    is_kept: Array


def cover(family: HypothesisClass, points: Array) -> Cover:
    """The first candidate for each dichotomy of the points.

    Guarantee: for VC dimension d, O(d·log(1/α)/α) points from a population make it an α-cover
    with high probability. Source: Alon, Bassily and Moran (2019).
    """
    points = family.points("public", points)
    count = jax.eval_shape(family.candidates, points).shape[0]
    if count * len(points) > _MOST_LABELS:
        raise AuditError(
            f"{len(points):,} public points give {count:,} hypotheses, which is too many to "
            "compare on them. Use fewer of the points."
        )
    hypotheses = family.candidates(points)
    dichotomies = in_batches(lambda h: _packed(family.labels(h, points)), hypotheses, len(points))
    order = jnp.lexsort(dichotomies.T)  # Stable, so the first of each kind leads its run.
    is_new = jnp.any(dichotomies[order[1:]] != dichotomies[order[:-1]], axis=1)
    return Cover(hypotheses, jnp.ones(count, bool).at[order[1:]].set(is_new))


def in_batches(function: Callable[[Array], Array], stack: Array, points: int) -> Array:
    """Maps a function that visits so many points over a stack, in bounded memory."""
    batch = max(1, _LABELS_AT_ONCE // max(1, points))
    if len(stack) <= batch:
        return jax.vmap(function)(stack)
    return jax.lax.map(function, stack, batch_size=batch)


def _packed(labels: Array) -> Array:
    """As whole words, of which there is at least one."""
    bits = jnp.pad(labels, (0, _WORD - len(labels) % _WORD)).reshape(-1, _WORD).astype(jnp.uint32)
    return jnp.sum(bits << jnp.arange(_WORD, dtype=jnp.uint32), axis=1, dtype=jnp.uint32)
