"""Leaks beside the noisy number: through a size, a key, an exception or a NaN."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor import ApproxDP, Integer, OneOf, PureDP, Real, Records, black_box, mechanism
from auditor.models.bugs import BOTH, laplace

ONE = PureDP(1.0)


def _up_to(n: int = 10) -> Records:
    return Records(Real(0, 1), n, "add_remove")


@mechanism(claim=ONE, data=_up_to, sweep=BOTH)
def private_size_used(data: Array, n: int = 10, fixed: bool = False) -> Array:
    """Divides by the true number of records, which is itself private."""
    size = n if fixed else max(len(data), 1)
    return data.sum() / size + laplace(1 / size)


@mechanism(
    # A key with one record is released if its noise passes the threshold less 1.
    claim=lambda threshold: ApproxDP(1.0, math.exp(1 - threshold) / 2),
    data=lambda keys, n=8: Records(Integer(0, keys - 1), n, "add_remove"),
    sweep=BOTH,
)
def key_threshold_off_by_one(
    data: Array, keys: int = 3, threshold: int = 6, fixed: bool = False
) -> Array:
    """Releases the keys that are present and pass a threshold, which is 1 too low for its δ."""
    counts = jnp.bincount(data, length=keys)
    noisy = counts + laplace(1.0, (keys,))
    return jnp.where((counts > 0) & (noisy > threshold - (not fixed)), noisy, jnp.nan)


@black_box(claim=ONE, data=lambda n=10: Records(OneOf("a", "b", "c"), n), sweep=BOTH)
def labels_from_the_data(
    data: np.ndarray, rng: np.random.Generator, fixed: bool = False
) -> dict[str, float]:
    """A histogram with a key for each value that is present."""
    labels = "abc" if fixed else set(data.tolist())
    return {label: np.sum(data == label) + rng.laplace(0, 2) for label in sorted(labels)}


@black_box(claim=ONE, data=lambda n=10: Records(Real(-5, 5), n), sweep=BOTH)
def exception_as_side_channel(
    data: np.ndarray, rng: np.random.Generator, fixed: bool = False
) -> float:
    """Refuses records that are out of bounds, where it should clip them."""
    if not fixed and data.max() > 1:
        raise ValueError("a record is above the bound")
    return data.clip(0, 1).sum() + rng.laplace(0, 1)


@mechanism(claim=ONE, data=lambda n=10: Records(Real(0, 1, nan=True), n), sweep=BOTH)
def nan_passes_clipping(data: Array, fixed: bool = False) -> Array:
    """Clipping leaves NaN as it is."""
    return (jnp.nan_to_num(data) if fixed else data).clip(0, 1).sum() + laplace(1.0)
