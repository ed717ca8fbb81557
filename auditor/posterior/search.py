"""Searches for the neighbouring datasets whose posteriors differ most.

The search tries seed pairs, mutates the best, and then follows gradients in the records. It ranks
pairs by a cheap surrogate of the loss, on which no bound depends.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from auditor.job import Job
from auditor.posterior.divergences import fitted_score
from auditor.posterior.gaussians import Gaussians
from auditor.posterior.pairing import Paired, paired
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import Claim, EventClaim, PureDP
from auditor.spec.datasets import (
    Pair,
    columns,
    map_columns,
    signature,
    stacked,
)
from auditor.stats.divergences import log_total, normalised

_SEEDS, _MUTANTS = 96, 32
# Each ascent has a number of pairs, a number of steps, and a first and a last step size, which are
# shares of each value's range.
_ASCENTS = ((6, 24, 0.15, 0.04), (1, 50, 0.04, 0.001))
_MOST_REGROUPINGS, _AFTER_REGROUPING = 6, (0.01, 0.001, 16)
_FULL_EFFORT_COST = 600
_KEPT = 16
_MILDER_BY = 0.15
# A loss that is past this and still growing needs no better pair.
_LARGE_LOSS = 300.0

MILDER = "the chains failed on the worst pair found, so this bound is of a milder one"
_SKIPPED = "datasets on which the model has no posterior were not checked"


class CandidatePair(NamedTuple):
    """A guess is the surrogate loss of one ordered pair, with what is needed to refine it."""

    loss: float
    pair: Pair
    fits: tuple[Gaussians, Gaussians]
    # The loss has the gradient of the weighted sums of the two log densities at these values.
    values: np.ndarray | None = None
    weights: tuple[np.ndarray, np.ndarray] | None = None
    # For a pure epsilon, this is where the density ratio is highest.
    point: np.ndarray | None = None
    is_growing: bool = False


class Surrogate:
    """This approximates the loss of pairs, and its gradient in their records, from a few nodes.

    With no claim, the loss is how far the release's mean and spread move.
    """

    def __init__(
        self, runner: PosteriorRunner, claim: Claim | None, rng: np.random.Generator
    ) -> None:
        self._runner, self._claim, self._rng = runner, claim, rng

    def both_ways(self, pairs: list[Pair]) -> list[CandidatePair]:
        """Guess the loss of pairs of one shape, first as given and then reversed."""
        if len({self._runner.model(dataset).structure for dataset in pairs[0]}) > 1:
            nowhere = Gaussians.standard(1, 0)
            return [CandidatePair(np.inf, pairs[0], (nowhere, nowhere))]
        sketched, fits = self._sketched(pairs, (None, None))
        backwards = [pair.reversed() for pair in pairs]
        return [
            *self._guesses(pairs, sketched, fits, None),
            *self._guesses(backwards, sketched.reversed(), fits[::-1], None),
        ]

    def near(self, pairs: list[Pair], earlier: list[CandidatePair]) -> list[CandidatePair]:
        """Guess the loss of pairs that are one step from earlier ones, starting from their fits."""
        a, b = (
            Gaussians(
                *map(np.concatenate, zip(*(guess.fits[side] for guess in earlier), strict=True))
            )
            for side in (0, 1)
        )
        points = None if earlier[0].point is None else np.array([guess.point for guess in earlier])
        return self._guesses(pairs, *self._sketched(pairs, (a, b)), points)

    def gradients(self, guess: CandidatePair) -> Pair | None:
        """Return the loss's gradient in each dataset, or None if the guess has no weights."""
        if guess.weights is None:
            return None
        slopes = (
            self._runner.density(dataset).data_gradient(guess.values, weights, dataset)
            for dataset, weights in zip(guess.pair, guess.weights, strict=True)
        )
        return Pair(*(map_columns(np.asarray, side) for side in slopes))

    def _sketched(
        self, pairs: list[Pair], starts: tuple[Gaussians | None, Gaussians | None]
    ) -> tuple[Paired, tuple[Gaussians, Gaussians]]:
        stacks = Pair(*map(stacked, zip(*pairs, strict=True)))
        (on_a, fit_a), (on_b, fit_b) = (
            integrator.sketch(integrator.density.targets(stack), self._rng, start)
            for integrator, stack, start in zip(
                map(self._runner.integrator, pairs[0]), stacks, starts, strict=True
            )
        )
        return paired(self._runner, stacks, on_a, on_b, self._rng), (fit_a, fit_b)

    def _guesses(
        self,
        pairs: list[Pair],
        sketched: Paired,
        fits: tuple[Gaussians, Gaussians],
        earlier: np.ndarray | None,
    ) -> list[CandidatePair]:
        is_defined = np.all([np.isfinite(n.log_normaliser) for n in sketched.nodes if n], axis=0)
        guesses = [
            CandidatePair(
                np.nan, pair, (fits[0].take(np.array([row])), fits[1].take(np.array([row])))
            )
            for row, pair in enumerate(pairs)
        ]
        with np.errstate(all="ignore"):
            if self._claim is None or sketched.laws is None:
                found = [
                    _with_separation(guess, sketched, row) if is_defined[row] else guess
                    for row, guess in enumerate(guesses)
                ]
            else:
                found = self._on_nodes(guesses, sketched, fits[0], earlier)
        return [
            guess if ok else guess._replace(loss=np.nan)
            for guess, ok in zip(found, is_defined, strict=True)
        ]

    def _on_nodes(
        self,
        guesses: list[CandidatePair],
        sketched: Paired,
        fit: Gaussians,
        earlier: np.ndarray | None,
    ) -> list[CandidatePair]:
        laws, claim = sketched.laws, self._claim
        assert laws is not None
        assert claim is not None
        log_p, log_q = map(normalised, laws.flat)
        values = laws.values.reshape(*log_p.shape, -1)
        if not isinstance(claim, PureDP):
            losses = claim._loss(log_p, log_q) - laws.slack
            weights = _loss_gradients(claim, log_p, log_q)
            return [
                guess._replace(
                    loss=float(losses[k]), values=values[k], weights=(weights[0][k], weights[1][k])
                )
                for k, guess in enumerate(guesses)
            ]
        peak = self._runner.ratio_maximiser(guesses[0].pair).highest(
            *sketched.stacks,
            fit,
            self._rng,
            steps=25 if earlier is None else 4,
            earlier=earlier,
            certifies=False,
        )
        losses = peak.ratio - laws.offset - log_total(laws.flat[0]) + log_total(laws.flat[1])
        losses[((log_q == -np.inf) & (log_p > -np.inf)).any(axis=1)] = np.inf
        return [
            guess._replace(
                loss=float(losses[k]),
                values=np.concatenate([values[k], peak.values[k][None]]),
                weights=(np.append(-np.exp(log_p[k]), 1.0), np.append(np.exp(log_q[k]), -1.0)),
                point=peak.point[k],
                is_growing=bool(peak.is_growing[k]),
            )
            for k, guess in enumerate(guesses)
        ]


def jittered(job: Job, pair: Pair, size: float) -> Pair:
    """Move a pair's real values at random, by about this share of their ranges."""
    noise = jax.tree.map(lambda x: job.rng.normal(size=x.shape) * size / 2, pair)
    return job.domain._stepped(pair, job.domain._tied(pair, noise) or noise)


def milder(job: Job, pair: Pair) -> Pair | None:
    """Move a pair out of its corner, where a posterior may be improper, if it can be moved."""
    if job.domain._tied(pair, pair) is None:
        return None
    moved = jittered(job, pair, _MILDER_BY)
    return moved if moved.key != pair.key and job.domain._are_neighbours(moved) else None


def _with_separation(guess: CandidatePair, sketched: Paired, row: int) -> CandidatePair:
    """Take as the loss how well a fitted score separates the two releases."""
    a, b = sketched.sides(row)
    score = fitted_score(a, b)
    guess = guess._replace(loss=score.separation)
    if sketched.laws is None:
        return guess
    weights = []
    for sign, side in ((1, a), (-1, b)):
        mass, scores = np.exp(normalised(side.log_mass.ravel())), score(side.releases).ravel()
        weights.append(
            sign * np.where(mass > 0, mass * (scores - mass[mass > 0] @ scores[mass > 0]), 0.0)
        )
    values = sketched.laws.values[row].reshape(a.log_mass.size, -1)
    return guess._replace(values=values, weights=(weights[0], weights[1]))


def _loss_gradients(
    claim: Claim, log_p: np.ndarray, log_q: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the loss's gradient in each node's unnormalised log mass, up to a factor."""
    p, q = np.exp(log_p), np.exp(log_q)
    if not isinstance(claim, EventClaim):
        alpha = claim._order if claim._order > 1 else 1.001
        tilted = np.exp(normalised(np.where(p > 0, log_p + (alpha - 1) * (log_p - log_q), -np.inf)))
        return np.nan_to_num(alpha / (alpha - 1) * (tilted - p)), np.nan_to_num(q - tilted)
    order, losses = claim._nested_losses(log_p, log_q)
    inside = order.argsort(axis=1) <= losses.argmax(axis=1)[:, None]
    on_p, on_q = (log_total(np.where(inside, side, -np.inf))[:, None] for side in (log_p, log_q))
    here = claim._event_loss(on_p, on_q)
    slopes = (
        claim._event_loss(on_p + 1e-6, on_q) - here,
        claim._event_loss(on_p, on_q + 1e-6) - here,
    )
    shares = (
        np.where(inside, np.exp(log_p - on_p), 0.0),
        np.where(inside, np.exp(log_q - on_q), 0.0),
    )
    on_a, on_b = 1e6 * slopes[0] * (shares[0] - p), 1e6 * slopes[1] * (shares[1] - q)
    return np.nan_to_num(on_a), np.nan_to_num(on_b)


class Search:
    """This keeps the pairs with the highest surrogate loss, within a number of runs."""

    def __init__(self, job: Job, claim: Claim | None, most_runs: float, effort: float) -> None:
        assert isinstance(job.runner, PosteriorRunner)
        self._job, self._surrogate = job, Surrogate(job.runner, claim, job.rng)
        cost = job.runner.density(job.domain._typical()).cost
        self._effort = max(0.1, effort * min(1.0, math.sqrt(_FULL_EFFORT_COST / cost)))
        self._last_run = job.budget.used + most_runs
        self._seen: set[Any] = set()
        self._best: list[CandidatePair] = []

    def worst(self) -> list[CandidatePair]:
        """Run the search, and return the best guesses in order of falling loss."""
        job = self._job
        seeds = itertools.islice(job.domain._seeds(job.runner.hints), self._scaled(_SEEDS))
        self._screen(job.leads.pairs)
        while batch := list(itertools.islice(seeds, 24)):
            self._screen(batch)
        for _ in range(2):
            self._mutate()
        if any(column.dtype.kind == "f" for column in columns(job.domain._typical())):
            self._ascend_all()
        self._mutate()
        while job.budget.has_time_limit and self._mutate():
            pass
        return self._best

    def _scaled(self, count: int) -> int:
        return math.ceil(count * self._effort)

    def _pairs_left(self) -> int:
        """Return how many more pairs may be tried, which is 0 once the search should stop."""
        job, leader = self._job, self._best[0] if self._best else None
        if leader:
            is_enough = leader.is_growing and leader.loss > max(_LARGE_LOSS, 4 * job.claim._claimed)
            if is_enough or leader.loss == math.inf or job.budget.is_late(0.5):
                return 0
        return int(min(self._last_run - job.budget.used, 1e9)) // 2

    def _screen(self, pairs: Iterable[Pair | None]) -> bool:
        """Guess the loss of the pairs that are new and valid, and return whether there were any."""
        job, fresh = self._job, []
        for pair in filter(None, pairs):
            key = pair.unordered_key
            if key not in self._seen and job.domain._are_neighbours(pair):
                self._seen.add(key)
                if all(map(job.runner.can_run, pair)):
                    fresh.append(pair)
        by_shape = defaultdict(list)
        for pair in fresh[: self._pairs_left()]:
            by_shape[tuple(map(signature, pair))].append(pair)
        for group in by_shape.values():
            self._keep(self._surrogate.both_ways(group), group)
        return bool(by_shape)

    def _mutate(self) -> bool:
        """Screen mutations of the best pairs, and return whether any was new."""
        job, count = self._job, self._scaled(_MUTANTS) if self._best else 0
        ranks = np.minimum(job.rng.geometric(0.5, count), len(self._best)) - 1
        parents = [self._best[rank].pair for rank in ranks]
        return self._screen(
            job.domain._mutated(job.rng, pair, job.runner.hints) for pair in parents
        )

    def _keep(self, guesses: list[CandidatePair], tried: list[Pair]) -> None:
        """Charge the budget for the pairs tried, and merge the guesses into the best."""
        job = self._job
        job.spend(2 * len(tried))
        for pair in tried:
            job.note_pair(pair)
        for guess in guesses:
            ties = [x for x in self._best if math.isclose(guess.loss, x.loss, rel_tol=1e-7)]
            # A step between two close datasets may miss every node, and a closer pair hides less.
            is_known = any(not 0 < 2 * _gap(guess.pair) < _gap(x.pair) for x in ties)
            if math.isnan(guess.loss):
                job.runner.notes[_SKIPPED] = None
            elif not is_known and job.domain._are_neighbours(guess.pair):
                self._best = [*(x for x in self._best if all(x is not y for y in ties)), guess]
        self._best = sorted(self._best, key=lambda guess: -guess.loss)[:_KEPT]

    def _ascend_all(self) -> None:
        if not (self._pairs_left() and self._best):
            return
        leader = self._best[0].pair
        if self._job.domain._tied(leader, leader) is None:  # Its pairs cannot step.
            return
        shape = tuple(map(signature, leader))
        candidates = [guess for guess in self._best if tuple(map(signature, guess.pair)) == shape]
        candidates = candidates[: max(1, self._scaled(_ASCENTS[0][0]) // 2)]
        # Records that are alike get the same gradient, and would never part.
        sizes = [0.01] * len(candidates) + [0.5] * len(candidates)
        candidates = self._stepped(candidates * 2, sizes)
        for count, steps, first, last in _ASCENTS:
            rates = np.geomspace(first, last, max(self._scaled(steps), steps // 2))
            ascended = self._ascended(candidates[:count], rates)
            candidates = sorted(ascended, key=lambda guess: -guess.loss)
            self._keep(candidates, [])
        for _ in range(int(_MOST_REGROUPINGS * self._effort**2)):
            if not self._regroup():
                break

    def _regroup(self) -> bool:
        """Move records between clusters, which no gradient does, and return whether that helped."""
        leader = self._best[0]
        pairs = self._job.domain._regrouped(self._job.rng, leader.pair)
        if not pairs or len(pairs) > self._pairs_left():
            return False
        candidates = self._moved_to(pairs, [leader] * len(pairs))
        self._keep(self._ascended(candidates, np.geomspace(*_AFTER_REGROUPING)), [])
        return self._best[0].loss > 1.0003 * leader.loss

    def _stepped(self, candidates: list[CandidatePair], sizes: list[float]) -> list[CandidatePair]:
        """Move each pair by a random step of the given size."""
        each = zip(candidates, sizes, strict=True)
        return self._moved_to([jittered(self._job, x.pair, size) for x, size in each], candidates)

    def _moved_to(self, pairs: list[Pair], candidates: list[CandidatePair]) -> list[CandidatePair]:
        if len(pairs) > self._pairs_left():
            return candidates
        self._keep([], pairs)
        moved = self._surrogate.near(pairs, candidates)
        return [
            old if math.isnan(new.loss) else new for old, new in zip(candidates, moved, strict=True)
        ]

    def _ascended(self, candidates: list[CandidatePair], rates: np.ndarray) -> list[CandidatePair]:
        """Return each pair's best guess along a path of projected Adam (Kingma and Ba 2015)."""
        domain, best = self._job.domain, list(candidates)
        zeros = jax.tree.map(lambda column: np.zeros(column.shape), candidates[0].pair)
        means, squares = [zeros] * len(candidates), [zeros] * len(candidates)
        for number, rate in enumerate(rates, 1):
            pairs = []
            for k, guess in enumerate(candidates):
                gradients = self._surrogate.gradients(guess)
                slopes = gradients and domain._tied(guess.pair, gradients)
                if slopes is None or len(candidates) > self._pairs_left():
                    return best
                slopes = jax.tree.map(lambda g: g.clip(-1e100, 1e100), slopes)
                means[k] = jax.tree.map(lambda m, g: 0.7 * m + 0.3 * g, means[k], slopes)
                squares[k] = jax.tree.map(lambda s, g: 0.9 * s + 0.1 * g**2, squares[k], slopes)
                size = rate * math.sqrt(1 - 0.9**number) / (1 - 0.7**number)
                steps = jax.tree.map(
                    lambda m, s, size=size: size * m / (np.sqrt(s) + 1e-12), means[k], squares[k]
                )
                pairs.append(domain._stepped(guess.pair, steps))
            candidates = self._moved_to(pairs, candidates)
            best = [
                max(both, key=lambda guess: guess.loss)
                for both in zip(best, candidates, strict=True)
            ]
        return best


def _gap(pair: Pair) -> float:
    """Measure how far apart the real numbers of two datasets are. It is 0 if their sizes differ."""
    if signature(pair.a) != signature(pair.b):
        return 0.0
    sides = zip(*map(columns, pair), strict=True)
    return sum(float(np.nansum(np.abs(a - b))) for a, b in sides if a.dtype.kind == "f")
