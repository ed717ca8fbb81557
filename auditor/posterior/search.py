"""Finds the pairs of datasets whose posteriors differ most: seeds, mutations, then gradients."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from auditor.job import Job
from auditor.posterior.runner import PosteriorRunner
from auditor.posterior.surrogates import Guess, Surrogate
from auditor.spec.claims import Claim
from auditor.spec.datasets import Pair, columns, signature

_SEEDS, _BROOD = 96, 32
# Pairs that climb together, their steps, and the first and last step as a share of each range.
_ASCENTS = ((6, 24, 0.15, 0.04), (1, 50, 0.04, 0.001))
_MOST_REGROUPINGS, _AFTER_REGROUPING = 6, (0.01, 0.001, 16)
_FULL_EFFORT_COST = 600
_KEPT = 16
# A loss that is past this and still growing needs no better pair.
_PLENTY = 300.0

_SKIPPED = "datasets on which the model has no posterior were not checked"


class Search:
    def __init__(self, job: Job, claim: Claim | None, most_runs: float, effort: float) -> None:
        assert isinstance(job.runner, PosteriorRunner)
        self._job, self._surrogate = job, Surrogate(job.runner, claim, job.rng)
        cost = job.runner.density(job.domain._typical()).cost
        self._effort = max(0.1, effort * min(1.0, math.sqrt(_FULL_EFFORT_COST / cost)))
        self._last_run = job.budget.used + most_runs
        self._seen: set[Any] = set()
        self._best: list[Guess] = []

    def worst(self) -> list[Guess]:
        """By falling loss."""
        job = self._job
        seeds = itertools.islice(job.domain._seeds(job.runner.hints), self._scaled(_SEEDS))
        while batch := list(itertools.islice(seeds, 24)):
            self._screen(batch)
        for _ in range(2):
            self._breed()
        if any(column.dtype.kind == "f" for column in columns(job.domain._typical())):
            self._ascend_all()
        self._breed()
        while job.budget.fills_time and self._breed():
            pass
        return self._best

    def _scaled(self, count: int) -> int:
        return math.ceil(count * self._effort)

    def _room(self) -> int:
        """For how many more pairs."""
        job, leader = self._job, self._best[0] if self._best else None
        if leader:
            is_plenty = leader.is_growing and leader.loss > max(_PLENTY, 4 * job.claim._claimed)
            if is_plenty or leader.loss == math.inf or job.budget.is_late(0.5):
                return 0
        return int(min(self._last_run - job.budget.used, 1e9)) // 2

    def _screen(self, pairs: Iterable[Pair | None]) -> bool:
        job, fresh = self._job, []
        for pair in filter(None, pairs):
            key = pair.unordered_key
            if key not in self._seen and job.domain._are_neighbours(pair):
                self._seen.add(key)
                if all(map(job.runner.can_run, pair)):
                    fresh.append(pair)
        by_shape = defaultdict(list)
        for pair in fresh[: self._room()]:
            by_shape[tuple(map(signature, pair))].append(pair)
        for group in by_shape.values():
            self._keep(self._surrogate.both_ways(group), group)
        return bool(by_shape)

    def _breed(self) -> bool:
        job, count = self._job, self._scaled(_BROOD) * bool(self._best)
        ranks = np.minimum(job.rng.geometric(0.5, count), len(self._best)) - 1
        parents = [self._best[rank].pair for rank in ranks]
        return self._screen(
            job.domain._mutated(job.rng, pair, job.runner.hints) for pair in parents
        )

    def _keep(self, guesses: list[Guess], tried: list[Pair]) -> None:
        job = self._job
        job.spend(2 * len(tried))
        for pair in tried:
            job.note_pair(pair)
        for guess in guesses:
            is_known = any(math.isclose(guess.loss, x.loss, rel_tol=1e-7) for x in self._best)
            if math.isnan(guess.loss):
                job.runner.notes[_SKIPPED] = None
            elif not is_known and job.domain._are_neighbours(guess.pair):
                self._best.append(guess)
        self._best = sorted(self._best, key=lambda guess: -guess.loss)[:_KEPT]

    def _ascend_all(self) -> None:
        if not (self._room() and self._best):
            return
        leader = self._best[0].pair
        if self._job.domain._tied(leader, leader) is None:  # Its pairs cannot step.
            return
        shape = tuple(map(signature, leader))
        field = [guess for guess in self._best if tuple(map(signature, guess.pair)) == shape]
        field = field[: max(1, self._scaled(_ASCENTS[0][0]) // 2)]
        # Records that are alike get the same gradient, and would never part.
        field = self._stepped(field * 2, [*[0.01] * len(field), *[0.5] * len(field)])
        for count, steps, first, last in _ASCENTS:
            rates = np.geomspace(first, last, max(self._scaled(steps), steps // 2))
            field = sorted(self._ascended(field[:count], rates), key=lambda guess: -guess.loss)
            self._keep(field, [])
        for _ in range(int(_MOST_REGROUPINGS * self._effort**2)):
            if not self._regroup():
                break

    def _regroup(self) -> bool:
        """Records settle in groups, and no gradient moves one across. True if this paid."""
        leader = self._best[0]
        pairs = self._job.domain._regrouped(self._job.rng, leader.pair)
        if not pairs or len(pairs) > self._room():
            return False
        field = self._moved_to(pairs, [leader] * len(pairs))
        self._keep(self._ascended(field, np.geomspace(*_AFTER_REGROUPING)), [])
        return self._best[0].loss > 1.0003 * leader.loss

    def _stepped(self, field: list[Guess], sizes: list[float]) -> list[Guess]:
        """At random."""
        domain, rng, pairs = self._job.domain, self._job.rng, []
        for guess, size in zip(field, sizes, strict=True):
            noise = jax.tree.map(
                lambda x, size=size: rng.normal(size=x.shape) * size / 2, guess.pair
            )
            pairs.append(domain._stepped(guess.pair, domain._tied(guess.pair, noise) or noise))
        return self._moved_to(pairs, field)

    def _moved_to(self, pairs: list[Pair], field: list[Guess]) -> list[Guess]:
        if len(pairs) > self._room():
            return field
        self._keep([], pairs)
        moved = self._surrogate.near(pairs, field)
        return [old if math.isnan(new.loss) else new for old, new in zip(field, moved, strict=True)]

    def _ascended(self, field: list[Guess], rates: np.ndarray) -> list[Guess]:
        """The best that each reaches by Adam (Kingma and Ba 2015), kept inside the domain."""
        domain, best = self._job.domain, list(field)
        zeros = jax.tree.map(lambda column: np.zeros(column.shape), field[0].pair)
        means, squares = [zeros] * len(field), [zeros] * len(field)
        for number, rate in enumerate(rates, 1):
            pairs = []
            for k, guess in enumerate(field):
                gradients = self._surrogate.gradients(guess)
                slopes = gradients and domain._tied(guess.pair, gradients)
                if slopes is None or len(field) > self._room():
                    return best
                slopes = jax.tree.map(lambda g: g.clip(-1e100, 1e100), slopes)
                means[k] = jax.tree.map(lambda m, g: 0.7 * m + 0.3 * g, means[k], slopes)
                squares[k] = jax.tree.map(lambda s, g: 0.9 * s + 0.1 * g**2, squares[k], slopes)
                size = rate * math.sqrt(1 - 0.9**number) / (1 - 0.7**number)
                steps = jax.tree.map(
                    lambda m, s, size=size: size * m / (np.sqrt(s) + 1e-12), means[k], squares[k]
                )
                pairs.append(domain._stepped(guess.pair, steps))
            field = self._moved_to(pairs, field)
            best = [
                max(both, key=lambda guess: guess.loss) for both in zip(best, field, strict=True)
            ]
        return best
