"""The semi-private learner on a finite population, where every error is an exact count."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.stats import qmc

from auditor.audits.study import repeated
from auditor.models.semi_private.cover import Cover, HypothesisClass, cover
from auditor.models.semi_private.learner import choose

POPULATION, EPSILON = 1024, 1.0


class Quality(NamedTuple):
    """Of a cover, in each trial. A distance is the share of the population labelled differently."""

    # From the target to the nearest member.
    floor: np.ndarray
    # The same from the farthest probe. The whole class can only lie farther.
    radius: np.ndarray


class Task:
    """Evenly spread points in the unit cube, labelled by a target in the class."""

    def __init__(
        self, name: str, family: HypothesisClass, target: object, vc: int, probe_points: int
    ) -> None:
        self.name, self.family, self.target, self.vc = name, family, np.asarray(target), vc
        self._probe_points = probe_points

    @cached_property
    def points(self) -> np.ndarray:
        shape = self.family.shape
        return qmc.Sobol(int(np.prod(shape)), seed=0).random(POPULATION).reshape(-1, *shape)

    @cached_property
    def truth(self) -> np.ndarray:
        return np.asarray(self.family.labels(self.target, self.points))

    def covers(self, rng: np.random.Generator, n_public: int, trials: int) -> Cover:
        public = self.points[rng.integers(POPULATION, size=(trials, n_public))]
        return repeated(partial(cover, self.family))(public)

    def quality(self, covers: Cover) -> Quality:
        def words(hypotheses: Array) -> Array:
            labels = jax.vmap(self.family.labels, (0, None))(hypotheses, self.points)
            return jnp.packbits(labels, axis=1).view(jnp.uint64)

        @jax.jit
        def probes() -> Array:
            others = self.family.candidates(jnp.asarray(self.points[: self._probe_points]))
            return words(jnp.concatenate([self.target[None], others]))

        listed = probes()

        def distances(among: Cover) -> Array:
            members = words(among.hypotheses).T

            def nearest(probe: Array) -> Array:
                apart = sum(map(jax.lax.population_count, members ^ probe[:, None]))
                return jnp.min(apart, where=among.is_kept, initial=POPULATION)

            return jax.lax.map(nearest, listed) / POPULATION

        found = repeated(distances)(covers)
        return Quality(found[:, 0], found.max(axis=1))

    def excess_errors(
        self, rng: np.random.Generator, covers: Cover, n: int, edges: Sequence[float]
    ) -> np.ndarray:
        """By edge and trial. A label is right with probability (1 + edge)/2.

        The excess error is then the edge times the distance from the target.
        """

        def distance(among: Cover, x: Array, y: Array) -> Array:
            learned = choose(self.family, among, x, y, EPSILON / 2)
            return jnp.sum(self.family.labels(learned, self.points) != self.truth) / POPULATION

        run, found = repeated(distance, seed=int(rng.integers(2**32))), []
        for edge in edges:
            rows = rng.integers(POPULATION, size=(len(covers.is_kept), n))
            is_flipped = rng.random(rows.shape) < (1 - edge) / 2
            found.append(edge * run(covers, self.points[rows], self.truth[rows] ^ is_flipped))
        return np.array(found)
