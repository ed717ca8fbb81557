"""Sums the discrete latents out of a model that also has continuous ones.

Sites with few joint outcomes are enumerated. The others must have one entry for each member of a
plate, as a mixture's assignments do, and are summed out entry by entry.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from auditor.errors import AuditError
from auditor.posterior.model import Model
from auditor.posterior.sites import Latent
from auditor.spec.datasets import Dataset

_MOST_CHOICES = 64
_REFUSAL = (
    "its discrete latents ({}) cannot be summed out: they have too many outcomes together, and are "
    "not independent entries of one plate. Sum them out in the model, with MixtureSameFamily or "
    "with logsumexp and factor."
)


def _outcomes(latent: Latent) -> range:
    assert latent.outcomes is not None
    return latent.outcomes


class DiscreteLatents:
    """This marginalises and samples a model's discrete latents, given its continuous ones."""

    def __init__(self, model: Model) -> None:
        self._model = model
        enumerated: list[Latent] = []
        for latent in sorted(model.discrete, key=lambda each: each.size):
            bits = sum(x.size * math.log2(len(_outcomes(x))) for x in [*enumerated, latent])
            if bits <= math.log2(_MOST_CHOICES) + 1e-9:
                enumerated.append(latent)
        plated = [latent for latent in model.discrete if latent not in enumerated]
        self._refusal = AuditError(_REFUSAL.format(", ".join(each.name for each in plated)))
        self._members = plated[0].size if plated else 0
        if any(each.size != self._members for each in plated) or (
            math.prod(len(_outcomes(each)) for each in plated) > _MOST_CHOICES
        ):
            raise self._refusal
        owners = [latent for latent in model.discrete for _ in range(latent.size)]
        # Each discrete entry belongs to this member of the plate, or to 0 if it is enumerated.
        self._member_of = np.array(
            [k if each in plated else 0 for each in model.discrete for k in range(each.size)], int
        )
        is_enumerated = np.array([owner in enumerated for owner in owners], bool)
        rows = list(itertools.product(*(_outcomes(each) for each in owners if each in enumerated)))
        self._enumerated = np.zeros((len(rows), len(owners)))
        self._enumerated[:, is_enumerated] = rows
        self._plated = np.array(
            [
                [dict(zip(plated, choice, strict=True)).get(owner, 0) for owner in owners]
                for choice in itertools.product(*map(_outcomes, plated))
            ],
            float,
        )

    @property
    def choices(self) -> int:
        """Return how many evaluations of the model it takes to sum them out."""
        return len(self._enumerated) * len(self._plated)

    @property
    def has_plate(self) -> bool:
        return bool(self._members)

    @property
    def every_choice(self) -> np.ndarray:
        """Return each joint outcome in which all members of the plate take the same values."""
        return (self._enumerated[:, None] + self._plated).reshape(self.choices, -1)

    def joint(self, continuous: Array, discrete: Array, data: Any) -> Array:
        """Return the joint log density of all the latents and the data."""
        terms = jax.tree.leaves(self._model.terms(continuous, discrete, data))
        return sum((term.sum() for term in terms), jnp.zeros(()))

    def summed_out(self, continuous: Array, data: Any, observes: Any = True) -> Array:
        """Return the continuous latents' log density, or without `observes` their log prior."""
        if not self._model.discrete:
            return self._split(continuous, self._enumerated[0], data, observes)[0]
        return logsumexp(self._by_choice(continuous, data, observes)[0])

    def completed(self, continuous: Array, data: Any, key: Array) -> tuple[Array, Array]:
        """Return each enumerated outcome with a draw of the plated sites, and its log chance."""
        totals, members = self._by_choice(continuous, data, True)
        discrete = jnp.asarray(self._enumerated)
        if self._members:
            drawn = jax.random.categorical(key, members, axis=1)[:, self._member_of]
            discrete += jnp.asarray(self._plated)[drawn, np.arange(self._member_of.size)]
        return discrete, jax.nn.log_softmax(totals)

    def any_values(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw `count` joint outcomes uniformly."""
        drawn = rng.integers(len(self._plated), size=(count, max(self._members, 1)))
        plated = self._plated[drawn[:, self._member_of], np.arange(self._member_of.size)]
        return self._enumerated[rng.integers(len(self._enumerated), size=count)] + plated

    def require_independence(self, continuous: np.ndarray, dataset: Dataset) -> None:
        """Check, on random assignments, that the density is a product over the plate."""
        if not self._members:
            return
        rng, joint = np.random.default_rng(0), jax.jit(self.joint)
        split = jax.jit(jax.vmap(self._split, (None, 0, None, None)))
        for choice in self._enumerated[rng.integers(len(self._enumerated), size=4)]:
            rest, members = map(np.asarray, split(continuous, choice + self._plated, dataset, True))
            drawn = rng.integers(len(self._plated), size=self._members)
            plated = self._plated[drawn[self._member_of], np.arange(self._member_of.size)]
            expected = rest[0] + members[drawn, np.arange(self._members)].sum()
            if not np.isclose(joint(continuous, choice + plated, dataset), expected, 1e-10, 1e-9):
                raise self._refusal

    def _split(self, continuous: Array, discrete: Any, data: Any, observes: Any) -> Any:
        """Return the log density outside the plate, and that of each member."""
        prior, likelihood = self._model.terms(continuous, discrete, data)
        rest, members = jnp.zeros(()), jnp.zeros(self._members)
        for term, counts in [*((t, True) for t in prior), *((t, observes) for t in likelihood)]:
            if self._members and term.shape[:1] == (self._members,):
                members += jnp.where(counts, term.reshape(self._members, -1).sum(axis=1), 0.0)
            else:
                rest += jnp.where(counts, term.sum(), 0.0)
        return rest, members

    def _by_choice(self, continuous: Array, data: Any, observes: Any) -> tuple[Array, Array]:
        """Return each enumerated outcome's log total, and its terms by (plated outcome, member)."""
        each = jax.vmap(jax.vmap(lambda values: self._split(continuous, values, data, observes)))
        rest, members = each(self._enumerated[:, None] + self._plated)
        return rest[:, 0] + logsumexp(members, axis=1).sum(axis=1), members
