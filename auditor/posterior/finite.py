"""Lists the posterior of a model whose latents are all discrete."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from auditor.posterior.batching import OverPoints
from auditor.posterior.model import Model
from auditor.posterior.precision import is_excluded, rounding_error
from auditor.posterior.sites import every_choice
from auditor.runtime.enumerating import Traces
from auditor.runtime.symmetry import ignores_record_order
from auditor.spec.datasets import Dataset, length


class FinitePosterior:
    def __init__(self, model: Model, float_spacing: float) -> None:
        self._model, self.choices = model, every_choice(model.discrete)
        self.count = len(self.choices)
        exact, high = model.traced_terms(0.0), model.traced_terms(4 * float_spacing)
        self._programs = exact.program, model.release.program
        nothing = np.zeros(0)

        def one(discrete: Array, data: Any) -> Any:
            totals = [
                sum(term.sum() for term in jax.tree.leaves(terms(nothing, discrete, data)))
                for terms in (exact, high)
            ]
            inputs = [discrete, *jax.tree.leaves(data)]
            leaves = [leaf.astype(float) for leaf in model.release(nothing, discrete, data)]
            return (
                jnp.concatenate([jnp.array([model.form.code]), *leaves]),
                *totals,
                rounding_error(high.program, jnp.zeros(0), inputs),
                is_excluded(high.program, jnp.zeros(0), inputs),
            )

        self._listed = OverPoints(one, min(self.count, 256), 4 * model.terms.cost)

    @property
    def ignores_record_order(self) -> bool:
        """The log density is the sum of the terms, so their own order does not matter."""
        terms, release = (replace(program, data=program.data[1:]) for program in self._programs)
        programs = replace(terms, release=()), release
        return all(ignores_record_order(each, self._model.example) for each in programs)

    def listed(self, stack: Dataset) -> Traces:
        points = np.broadcast_to(self.choices.astype(float), (length(stack), *self.choices.shape))
        releases, log_mass, high, errors, is_zero = self._listed(points, stack)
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
        return Traces(np.moveaxis(releases, 2, 0), log_mass, high, is_valid)
