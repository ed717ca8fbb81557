"""Quick guesses at the loss of many pairs, and its gradient in their records. For the search."""

from typing import NamedTuple

import numpy as np

from auditor.posterior.cells import fitted_score
from auditor.posterior.gaussians import Gaussians
from auditor.posterior.pairing import Paired, paired
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import Claim, EventClaim, PureDP
from auditor.spec.datasets import Pair, map_columns, stacked
from auditor.stats.log_space import log_total, normalised


class Guess(NamedTuple):
    """For one ordered pair."""

    loss: float
    pair: Pair
    fits: tuple[Gaussians, Gaussians]
    # The loss moves as the weighted sums of the two log densities at these values do.
    values: np.ndarray | None = None
    weights: tuple[np.ndarray, np.ndarray] | None = None
    # For a pure epsilon: where the ratio is highest.
    point: np.ndarray | None = None
    is_growing: bool = False


class Surrogate:
    """With no claim, the loss is how far the release's mean and spread move."""

    def __init__(
        self, runner: PosteriorRunner, claim: Claim | None, rng: np.random.Generator
    ) -> None:
        self._runner, self._claim, self._rng = runner, claim, rng

    def both_ways(self, pairs: list[Pair]) -> list[Guess]:
        """For pairs of one shape."""
        if len({self._runner.model(dataset).form for dataset in pairs[0]}) > 1:
            nowhere = Gaussians.standard(1, 0)
            return [Guess(np.inf, pairs[0], (nowhere, nowhere))]
        sketched, fits = self._sketched(pairs, (None, None))
        backwards = [pair.reversed() for pair in pairs]
        return [
            *self._guesses(pairs, sketched, fits, None),
            *self._guesses(backwards, sketched.reversed(), fits[::-1], None),
        ]

    def near(self, pairs: list[Pair], earlier: list[Guess]) -> list[Guess]:
        """For pairs that are a step away from earlier ones."""
        a, b = (
            Gaussians(
                *map(np.concatenate, zip(*(guess.fits[side] for guess in earlier), strict=True))
            )
            for side in (0, 1)
        )
        points = None if earlier[0].point is None else np.array([guess.point for guess in earlier])
        return self._guesses(pairs, *self._sketched(pairs, (a, b)), points)

    def gradients(self, guess: Guess) -> Pair | None:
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
    ) -> list[Guess]:
        is_defined = np.all([np.isfinite(n.log_normaliser) for n in sketched.nodes if n], axis=0)
        guesses = [
            Guess(np.nan, pair, (fits[0].take(np.array([row])), fits[1].take(np.array([row]))))
            for row, pair in enumerate(pairs)
        ]
        with np.errstate(all="ignore"):
            if self._claim is None or sketched.laws is None:
                found = [
                    _separated(guess, sketched, row) if is_defined[row] else guess
                    for row, guess in enumerate(guesses)
                ]
            else:
                found = self._on_nodes(guesses, sketched, fits[0], earlier)
        return [
            guess if ok else guess._replace(loss=np.nan)
            for guess, ok in zip(found, is_defined, strict=True)
        ]

    def _on_nodes(
        self, guesses: list[Guess], sketched: Paired, fit: Gaussians, earlier: np.ndarray | None
    ) -> list[Guess]:
        laws, claim = sketched.laws, self._claim
        assert laws is not None
        assert claim is not None
        log_p, log_q = map(normalised, laws.flat)
        values = laws.values.reshape(*log_p.shape, -1)
        if not isinstance(claim, PureDP):
            losses, weights = claim._loss(log_p, log_q) - laws.slack, _weights(claim, log_p, log_q)
            return [
                guess._replace(
                    loss=float(losses[k]), values=values[k], weights=(weights[0][k], weights[1][k])
                )
                for k, guess in enumerate(guesses)
            ]
        peak = self._runner.climber(guesses[0].pair).highest(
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


def _separated(guess: Guess, sketched: Paired, row: int) -> Guess:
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


def _weights(claim: Claim, log_p: np.ndarray, log_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The loss's slope in each node's unnormalised log mass, up to a factor."""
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
