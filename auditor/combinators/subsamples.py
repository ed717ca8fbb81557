"""Draws a subsample inside a NumPyro model, in a way that the exact methods can follow."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from auditor.errors import AuditError
from auditor.program.tracing import NotTraceable

_MOST_LISTED_SUBSAMPLES = 4096
# Past this, sorting all rows is quicker.
_MOST_DRAWN_IN_TURN = 32
# Each size of a Poisson subsample is a copy of the model in the compiled program.
_MOST_COMPILED_SIZES = 24


def uniform_rows(n: int, size: int) -> jax.Array:
    """Without replacement, and in random order."""
    if size > _MOST_DRAWN_IN_TURN:
        return jax.random.permutation(numpyro.prng_key(), n)[:size]
    if math.perm(n, size) > _MOST_LISTED_SUBSAMPLES:
        # Each is a place among the rows still left, and steps over those that were drawn earlier.
        places = np.arange(size)
        rows = jax.random.randint(numpyro.prng_key(), (size,), 0, n - places)
        for earlier in places[-2::-1]:
            rows += (places > earlier) & (rows >= rows[earlier])
        return rows
    subsamples = jnp.array(list(itertools.permutations(range(n), size)))
    return subsamples[numpyro.sample("subsample", dist.DiscreteUniform(0, len(subsamples) - 1))]


def on_poisson_rows(run: Callable[[Any, str], Any], n: int, q: float) -> Any:
    """`run(rows, scope)` on the rows that are kept, each with probability q, in their order.

    The model gets the true size. A compiled program has fixed shapes, so it runs every size and
    picks one. Where that cannot be done, the audit falls back to plain runs.
    """
    kept = numpyro.sample("kept", dist.Bernoulli(q), sample_shape=(n,)) if n else np.zeros(0, int)
    if isinstance(kept, jax.core.Tracer):
        if n > _MOST_COMPILED_SIZES:
            raise NotTraceable(f"takes a Poisson subsample of over {_MOST_COMPILED_SIZES} records")
        order, size = jnp.argsort(1 - kept, stable=True), kept.sum()
        try:
            each = [run(order[:count], f"size {count}") for count in range(n + 1)]
            return jax.tree.map(lambda *leaves: jnp.stack(leaves)[size], *each)
        except AuditError:
            raise
        except Exception as error:  # Raising, or another form, is an output too.
            raise NotTraceable(
                "takes a Poisson subsample, and some size of it raises, gives another form of "
                "release or does not compile"
            ) from error
    try:
        return run(np.flatnonzero(np.asarray(kept)), "subsampled")
    except AssertionError as error:
        if "size of plate should be positive" not in str(error):
            raise
        raise AuditError(
            "a Poisson subsample can be empty, and NumPyro has no plate of size 0. Give the site "
            "a sample_shape in place of its plate."
        ) from error
