"""Enumerates the posterior of a model whose latents are all discrete."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from auditor.posterior.density import OverPoints, coarsest_spacing, is_excluded
from auditor.posterior.model import Model
from auditor.posterior.pointwise import pointwise_likelihood
from auditor.posterior.sites import every_choice
from auditor.program.enumeration import Traces
from auditor.program.interpreter import results_of
from auditor.program.ir import Program
from auditor.program.rounding_errors import OVERHEAD, rounding_errors
from auditor.program.survey import cost_of
from auditor.program.symmetry import Symmetry, symmetry_of
from auditor.spec.datasets import Dataset, length, stacked
from auditor.stats.divergences import normalised


class FinitePosterior:
    """This computes the release and the posterior mass of every joint outcome of the latents."""

    def __init__(self, model: Model) -> None:
        self._model, self.choices = model, every_choice(model.discrete)
        self.count = len(self.choices)
        exact = model.traced_terms([0.0]).program
        spacings = (coarsest_spacing(exact.releasing([term])) for term in exact.release)
        high = model.traced_terms([4 * spacing for spacing in spacings]).program
        release, nothing = model.release.program, jnp.zeros(0)
        self._release_and_terms = _by_choice(model.traced_with_release())
        self.numbers_per_choice = OVERHEAD * cost_of(self._release_and_terms).held

        def one(discrete: Array, data: Any) -> Any:
            inputs = [discrete, *jax.tree.leaves(data)]
            run = partial(results_of, data=inputs, key=nothing)
            totals = [sum(term.sum() for term in run(terms)) for terms in (exact, high)]
            # The terms are summed here, outside the program, with an error of their own.
            floats = (term for term in run(high) if jnp.issubdtype(term.dtype, jnp.floating))
            of_sum = sum(jnp.abs(t).sum() * float(jnp.finfo(t.dtype).eps) ** 0.9 for t in floats)
            return (
                run(release),
                rounding_errors(release, run),
                *totals,
                of_sum + sum(error.sum() for error in rounding_errors(high, run)),
                is_excluded(high, nothing, inputs),
            )

        self._listed = self._over_choices(one)

    @cached_property
    def symmetry(self) -> Symmetry:
        """Return the program's symmetry in the records, ignoring the order of the summed terms."""
        released = self._release_and_terms.release[: len(self._model.structure.leaves)]
        return symmetry_of(replace(self._release_and_terms, release=released), self._model.example)

    def always_holds(self, tests: Program, stack: Dataset) -> bool:
        """Return whether a program from `symmetry` is true for every outcome and dataset."""

        def one(discrete: Array, data: Any) -> Array:
            return jnp.concatenate(results_of(tests, jax.tree.leaves(data), discrete)).all()

        return bool(self._over_choices(one)(stack).all())

    def listed(self, stack: Dataset) -> Traces:
        """Return each dataset's releases and log masses, with upper bounds on the masses."""
        *arrays, log_mass, high, errors, is_zero = self._listed(stack)
        is_possible = log_mass > -np.inf
        with np.errstate(invalid="ignore"):
            total = logsumexp(log_mass, axis=1, keepdims=True)
            is_valid = np.isfinite(total) & ~np.isnan(log_mass)
            log_mass = log_mass - total
            errors = np.where(is_possible, errors, 0.0)
            # The error of the other dataset's mass is about the same, and so is each normaliser's.
            errors = 2 * (errors + (np.exp(log_mass) * errors).sum(axis=1, keepdims=True))
            # A zero that may be an underflow could hide any mass.
            high = np.where(high > -np.inf, high - total + errors, np.where(is_zero, -np.inf, 0.0))
        leaves, of_leaves = jax.tree.map(lambda array: np.moveaxis(array, 2, 0), arrays)
        return Traces.of(self._model.structure, leaves, of_leaves, log_mass, high, is_valid)

    def without_each(self, dataset: Dataset) -> np.ndarray | None:
        """Return the release's log masses with all records, and then without each one's terms.

        This returns None unless each record has terms of its own, and the release reads no data.
        """
        model, stack = self._model, stacked([dataset])
        by_record = pointwise_likelihood(model)
        if by_record is None or model.release.reads_data:
            return None

        def one(discrete: Array, data: Any) -> Any:
            terms = jax.tree.leaves(model.traced_terms([0.0])(np.zeros(0), discrete, data))
            own = by_record(discrete, data)
            return own, sum(term.sum() for term in terms) - own.sum()

        table, rest = (part[0] for part in self._over_choices(one)(stack))
        if not np.isfinite(table).all() or np.isnan(rest).any():
            return None
        log_mass = table.sum(axis=1) + rest - np.vstack([np.zeros(self.count), table.T])
        cells = np.unique(self.listed(stack).releases[:, 0].T, axis=0, return_inverse=True)[1]
        merged = np.full((cells.max() + 1, len(log_mass)), -np.inf)
        np.logaddexp.at(merged, cells.ravel(), log_mass.T)
        return normalised(merged.T)

    def _over_choices(self, function: Callable[[Array, Any], Any]) -> Callable[[Dataset], Any]:
        over_points = OverPoints(function, self.count, self.numbers_per_choice)
        points = self.choices.astype(float)
        return lambda stack: over_points(
            np.broadcast_to(points, (length(stack), *points.shape)), stack
        )


def _by_choice(program: Program) -> Program:
    """Make the discrete latents the program's key, since they are what differs from run to run."""
    digest = f"by choice, {program.digest}"
    return replace(program, key=program.data[0], data=program.data[1:], digest=digest)
