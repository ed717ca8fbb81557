"""Splits a posterior's log density by record, where each record has terms of its own."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.posterior.model import Model
from auditor.program.interpreter import compiled
from auditor.spec.datasets import Dataset, length, split_public, with_public

# Two given records are parted by at least one mixture, but for a chance of 2 to the minus this.
_MIXTURES = 14


def record_axes(
    function: Callable[[Any], list[Array]], first: Any, second: Any, n: int
) -> list[int | None] | None:
    """Find the axis along which each result follows the n rows of the argument, or return None.

    A result that ignores the argument has None for its axis.

    Assumes: what holds on random mixtures of the rows of two random arguments holds on all.
    """
    masks = np.random.default_rng(0).random((_MIXTURES + 2, n)) < 0.5
    masks[0], masks[1] = True, False

    def mixed(mask: Array, both: Any) -> list[Array]:
        return function(jax.tree.map(lambda x, y: jnp.where(mask, x.T, y.T).T, *both))

    results = compiled(jax.vmap(mixed, (0, None)), quick_compile=True)(masks, (first, second))
    axes: list[int | None] = []
    for result in map(np.asarray, results):
        if _are_close(result, result[:1]):
            axes.append(None)
            continue
        for axis in np.flatnonzero(np.array(result.shape[1:]) == n):
            rows = np.moveaxis(result, axis + 1, 1).reshape(*masks.shape, -1)
            if _are_close(rows, np.where(masks[..., None], rows[0], rows[1])):
                axes.append(int(axis))
                break
        else:
            return None
    return axes


def _are_close(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, 1e-11, 1e-13, equal_nan=True)


def summed_by_record(term: Array, axis: int) -> Array:
    return jnp.moveaxis(term, axis, 0).reshape(term.shape[axis], -1).sum(axis=1)


def random_like(model: Model, rng: np.random.Generator) -> Dataset | None:
    """Draw a dataset of the model's shape from the domain, or return None unless it has records."""
    records = model.setting.records
    private, public = split_public(model.example)
    return with_public(records._record._random(rng, length(private)), public) if records else None


def random_values(model: Model, data: Dataset, rng: np.random.Generator, count: int) -> np.ndarray:
    """Draw values of the continuous latents from near the middle of their supports."""
    each = jax.vmap(lambda free: model.constrain(free, model.first_outcomes, data)[0])
    return np.asarray(compiled(each, quick_compile=True)(rng.normal(size=(count, model.dimension))))


def observed_by_record(model: Model) -> Callable[[Array, Any], Array] | None:
    """Do as `pointwise_likelihood`, for any observed terms that have one axis of length n.

    A record's fields may then reach other terms too, as its input does in a Gaussian process.
    """
    n = length(model.example)
    shapes = [term.shape for term in model.terms.shapes[1]]
    axes = [shape.index(n) if shape.count(n) == 1 else None for shape in shapes]
    if model.discrete or set(axes) <= {None}:
        return None
    return lambda values, data: _by_record(model.terms(values, np.zeros(0), data)[1], axes)


def _by_record(terms: list[Array], axes: list[int | None]) -> Any:
    each = zip(terms, axes, strict=True)
    return sum(summed_by_record(term, axis) for term, axis in each if axis is not None)


def pointwise_likelihood(model: Model) -> Callable[[Array, Any], Array] | None:
    """Return a function from (values, dataset) to each record's log likelihood, if there is one.

    There is if each record reaches the log density through observed terms of its own alone, and
    the latents are all continuous or all discrete.
    """
    rng = np.random.default_rng(0)
    first, second = (random_like(model, rng) for _ in range(2))
    if first is None or (model.discrete and model.continuous) or model.constrain.reads_data:
        return None
    traced = model.traced_terms([0.0]) if model.discrete else model.terms
    values, (private, public) = random_values(model, first, rng, 1)[0], split_public(first)
    outcomes = [rng.choice(x.outcomes, x.size) for x in model.discrete if x.outcomes]
    values = np.concatenate([values, *outcomes])

    def split(values: Any, data: Any) -> Any:
        return traced(values[: model.width], values[model.width :], data)

    def terms(records: Any) -> list[Array]:
        return jax.tree.leaves(split(values, with_public(records, public)))

    axes = record_axes(terms, private, split_public(second)[0], length(private))
    priors = len(model.terms.shapes[0])
    if axes is None or set(axes[:priors]) - {None} or set(axes) == {None}:
        return None

    return lambda values, data: _by_record(split(values, data)[1], axes[priors:])
