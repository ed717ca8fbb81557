"""Defines critics, which guess the log likelihood ratio of a release on each of many pairs.

A bound holds for any critic that was fixed before its runs, so a poor guess costs only power.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import numpy as np
from scipy.special import expit

from auditor.average.coordinates import Coordinates, learn_coordinates
from auditor.average.paired_runs import PairedRuns
from auditor.core.rounding import Rounding
from auditor.spec.datasets import Pair, columns

PILOT_COUNTS = (1, 4, 16, 64)
_NEWTON_STEPS, _STEADINESS = 7, 0.006
# These are in units of the noise.
_SOFTNESS, _RADII = (0.15, 0.6), (0.3, 2.0)


class Critic(Protocol):
    """A critic scores releases. It is never told which dataset of a pair a release came from."""

    @property
    def pilots(self) -> int:
        """Return how many pilot runs it needs on each dataset."""

    @property
    def most_scores(self) -> float:
        """Return how many releases it can afford to score."""

    @property
    def draw_counts(self) -> Sequence[int]:
        """List the numbers of fresh runs on each dataset that are worth considering."""

    def scores(self, pairs: Pair, pilots: np.ndarray, releases: np.ndarray) -> np.ndarray:
        """Guess log P_a / P_b by (pair, run), for releases by (row, pair, run).

        `pairs` holds two stacks of datasets, and `pilots` is as in `PairedRuns`. A score may be
        infinite, and NaN counts as 0. It must hardly change if a release is rounded otherwise.
        """


@dataclass(frozen=True, eq=False)
class LogRatioCritic:
    """This critic computes its scores from the datasets, by a JAX function, with no pilot runs.

    The function takes the columns of datasets a, those of datasets b, the entries of each pair's
    releases and keys. Each has a first axis of `batch` pairs, and so has its result. A pair has one
    key, so that the errors of a randomised function cancel between the two sides.
    """

    log_ratio: Callable[[list[Any], list[Any], Any, Any], Any]
    rng: np.random.Generator
    most_scores: float
    batch: int
    # It has one count, so that the function is compiled once.
    draw_counts: tuple[int]
    pilots: int = 0

    def scores(self, pairs: Pair, pilots: np.ndarray, releases: np.ndarray) -> np.ndarray:
        count, entries, found = releases.shape[1], np.moveaxis(releases[1:], 0, -1), []
        for start in range(0, count, self.batch):
            # The last batch is filled up, so that the function is compiled once.
            places = np.minimum(np.arange(start, start + self.batch), count - 1)
            (a, b), keys = map(columns, pairs.take(places)), fresh_keys(self.rng, self.batch)
            found.append(np.asarray(self.log_ratio(a, b, entries[places], keys)))
        return np.concatenate(found)[:count]


def fresh_keys(rng: np.random.Generator, count: int) -> Any:
    bits = rng.integers(2**32, size=(count, 2), dtype=np.uint32)
    return jax.random.wrap_key_data(jax.numpy.asarray(bits), impl="threefry2x32")


@dataclass(frozen=True, eq=False)
class ShiftCritic:
    """This critic sees only releases. It takes a pair's two laws for one law in two places.

    Pilot runs on common noise show where the pair's releases lie, and how far the change of record
    moves them. The score is a fitted mix of the log ratios that a move gives under Gaussian,
    Laplace and radial noise, with terms for a change of spread.
    """

    coordinates: Coordinates
    pilots: int
    # A release that is no further than this from its twin was only rounded differently.
    rounding: Rounding
    # The pilots' shared noise puts their mean this far from a typical release.
    offset: np.ndarray
    weights: np.ndarray
    most_scores: float = np.inf
    draw_counts: Sequence[int] = tuple(2**power for power in range(9))

    def scores(self, pairs: Pair, pilots: np.ndarray, releases: np.ndarray) -> np.ndarray:
        return np.tensordot(self.weights, self.basis(pilots, self.coordinates(releases)), 1)

    def basis(self, pilots: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the functions that are mixed, for releases that have these coordinates."""
        on_a, on_b = pilots[:, 0, :, : self.pilots], pilots[:, 1, :, : self.pilots]
        with np.errstate(invalid="ignore", over="ignore"):
            errors = self.rounding.errors(np.abs(on_b).reshape(len(on_b), -1))
            # Whole numbers, such as the code of a structure, are never merged.
            is_same = np.abs(on_a - on_b) < np.minimum(errors.reshape(on_b.shape), 0.25)
        a, b = self.coordinates(np.where(is_same, on_b, on_a)), self.coordinates(on_b)
        move = (a - b).mean(axis=2, keepdims=True)
        centred = places - (a + b).mean(axis=2, keepdims=True) / 2 + self.offset
        size = np.sqrt(np.sum(move**2, axis=0))
        along = np.sum(centred * (move / np.maximum(size, 1e-300)), axis=0)
        radius = np.sqrt(np.sum(centred**2, axis=0) / len(centred))
        capped, ones = np.tanh(size), np.ones_like(along)
        found = [
            size * along,
            np.clip(along, -size / 2, size / 2),
            capped * np.tanh(along),
            capped * ones,
            *(size * along / np.sqrt(along**2 + soft**2) for soft in _SOFTNESS),
            *(size * along / (radius + near) for near in _RADII),
        ]
        if self.pilots > 1:
            spread_a, spread_b = (np.sqrt(x.var(axis=2).mean(axis=0))[:, None] for x in (a, b))
            total = spread_a + spread_b + 0.01
            stretch = (spread_a - spread_b) / total
            found += [stretch * ones, stretch * np.minimum(radius / total, 3)]
        return np.array(found)


def fitted_critics(runs: PairedRuns, rounding: Rounding) -> Iterator[tuple[Critic, np.ndarray]]:
    """Yield critics that see only releases, each with its scores by (pair, side and run)."""
    releases = both_sides(runs.fresh)
    for coordinates in learn_coordinates(runs.fresh, rounding):
        places, pilots = coordinates(releases), coordinates(runs.pilots)
        for count in (each for each in PILOT_COUNTS if each <= pilots.shape[3]):
            gaps = pilots[..., :count].mean(axis=(1, 3)) - places.mean(axis=2)
            offset = gaps.mean(axis=1)[:, None, None]
            critic = ShiftCritic(coordinates, count, rounding, offset, np.zeros(0))
            basis = critic.basis(runs.pilots, places)
            weights = _logistic_fit(basis)
            yield replace(critic, weights=weights), np.tensordot(weights, basis, 1)


def both_sides(fresh: np.ndarray) -> np.ndarray:
    """Put each pair's runs on b after those on a, which hides their side from a critic."""
    return np.concatenate([fresh[:, 0], fresh[:, 1]], axis=2)


def _logistic_fit(basis: np.ndarray) -> np.ndarray:
    """Weigh the functions so as to tell each pair's first half of runs from its second.

    The best such classifier is the log likelihood ratio, and Newton's method finds it. A penalty on
    the noise in the gap between paired runs keeps sharp functions out where they add little.
    """
    # The floor keeps a function that is only rounding error from being magnified.
    units = np.sqrt(np.mean(basis**2, axis=(1, 2))) + 1e-4
    on_a, on_b = np.split(basis / units[:, None, None], 2, axis=2)
    signed, gaps = np.concatenate([on_a, -on_b], axis=2).reshape(len(basis), -1), on_a - on_b
    noise = (gaps - gaps.mean(axis=2, keepdims=True)).reshape(len(basis), -1)
    rough_loss = abs(gaps[0].mean()) * units[0] + 1e-12
    ridge = 0.2 * np.eye(len(basis)) + _STEADINESS / rough_loss * noise @ noise.T
    weights = np.zeros(len(basis))
    for _ in range(_NEWTON_STEPS):
        wrong = expit(-weights @ signed)
        curvature = (signed * (wrong * (1 - wrong))) @ signed.T + ridge
        step = np.linalg.solve(curvature, signed @ wrong - ridge @ weights)
        weights += step
        if np.abs(step).max() < 0.02 * np.abs(weights).max():
            break
    return weights / units
