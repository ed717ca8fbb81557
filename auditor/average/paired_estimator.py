"""Bounds the ε or KL of each of many pairs from below, by runs on common noise and a soft event.

A soft event f maps a release into [0, 1], and (ε, δ)-DP gives E_a f ≤ exp(ε)·E_b f + δ. On common
noise f is nearly equal in the two runs, so a small ε takes far fewer runs than by two counts. A
multiple of f is also a critic, which bounds KL.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from auditor.average.coordinates import Coordinates, learn_coordinates
from auditor.average.estimators import Estimator, LossQuery, PairBatch
from auditor.average.paired_runs import planned_runs
from auditor.backends.runner import rounding_of
from auditor.core.releases import padded
from auditor.core.rounding import Rounding
from auditor.job import Job
from auditor.methods.sampling import sampled_bounds
from auditor.spec.claims import KLPrivacy
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Pair
from auditor.stats.betting import log_ratio_lower_bound, mean_lower_bound
from auditor.stats.intervals import Bounds

_MOST_PAIRS = 300
_SHARE_FOR_PILOT, _MOST_PILOT_RUNS = 0.1, 4096
# Rivals for one person's worst replacement are ranked on this share of the pilot runs each.
_SHARE_FOR_RIVAL = 0.25
_LEAST_RUNS = 128
# A soft event rises around one of these quantiles of its statistic, over so many deviations.
_LEVELS = np.array([0.01, 0.04, 0.12, 0.3, 0.5, 0.7, 0.88, 0.96, 0.99])
_WIDTHS = np.array([0.1, 0.5, 1.5])
_MOST_WEIGHT = 6.0


class _SoftEvent(NamedTuple):
    """This is a ramp along one direction. If it falls, it is likelier on b than on a."""

    forecast: float
    coordinates: Coordinates
    direction: np.ndarray
    middle: float
    slope: float
    # As a critic, it scores a release by `weight` times the ramp, less `level`.
    weight: float = 0.0
    level: float = 0.0

    def of(self, releases: np.ndarray) -> np.ndarray:
        return _ramp(self.coordinates.along(self.direction, releases), self.middle, self.slope)


class PairedEstimator(Estimator):
    """This bounds any mechanism's ε, by a soft event for each pair that fresh runs confirm.

    The pairs of a batch share their first dataset, and are rivals: only the one that looks worst on
    pilot runs is confirmed, and the others get a bound of 0.
    """

    method, guarantee = "counts", "finite_sample"
    batch = 1
    is_biased_low = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        sampled_bounds(job)  # This refuses a method that the mechanism does not allow.
        self._planned = planned_runs(job)
        self._detectable_loss = 0.0
        self.is_thread_safe = job.runner.is_thread_safe
        # More pairs narrow the interval of a quantile, and more runs raise each pair's bound.
        self.expect(int(np.clip(math.sqrt(self._planned) / 12, 2, _MOST_PAIRS)))
        self.notes[
            "each pair's loss was bounded by sampling, which misses small losses: estimates are "
            "rough, and there is no upper bound"
        ] = None

    def expect(self, pairs: int, rivals: int = 1) -> None:
        self.affordable = pairs
        runs = max(self._planned // pairs, _LEAST_RUNS)
        fitting = max(NUMBERS_IN_MEMORY // 4 // self.job.runner.widest_structure.rows, 4)
        self._pilot = int(min(max(_SHARE_FOR_PILOT * runs / 2, 16), _MOST_PILOT_RUNS, fitting))
        self._for_rival = max(2, int(_SHARE_FOR_RIVAL * self._pilot))
        ranking = self._for_rival * (rivals + 1) if rivals > 1 else 0
        self._fresh = int(np.clip((runs - ranking) // 2 - self._pilot, 2, 4 * fitting))

    def bases_within_budget(self, neighbours: int) -> int:
        return min(self.affordable, super().bases_within_budget(neighbours))

    @property
    def detectable_loss(self) -> float:
        return self._detectable_loss

    def typical(self, bounds: Bounds) -> np.ndarray:
        return bounds.lower  # The highest of many rough estimates would be above the truth.

    def runs(self, bases: int, pairs: int) -> int:
        ranking = self._for_rival * (bases + pairs) if pairs > bases else 0
        return ranking + 2 * bases * (self._pilot + self._fresh)

    def measure(self, batch: PairBatch, query: LossQuery, seed: int) -> Bounds:
        """Choose a pair, a direction and a soft event on pilot runs, and confirm it on fresh ones.

        Guarantee: it is that of `log_ratio_lower_bound`, since all is fixed before the fresh runs.
        Assumes: the claim is pure or approximate DP in both directions, or KL in one.
        """
        assert query.errors is not None
        assert query.both_ways != isinstance(query.claim, KLPrivacy)
        rate, delta = query.errors.spend(), query.claim._delta
        seeds = np.random.default_rng(seed).integers(2**62, size=3).tolist()
        lower, estimate = np.zeros((2, batch.owners.size))
        chosen = self._worst_rival(batch, seeds[0]) if batch.owners.size > 1 else 0
        pair = batch.pair(chosen)
        pilot, rounding = self._paired(pair, seeds[1], self._pilot), self._rounding(pair)
        events = _soft_events(pilot, rounding, delta, self._fresh, -math.log(rate))
        events = events if query.both_ways else _critics(pilot, rounding)
        if (event := max(events, key=lambda each: each.forecast, default=None)) and event.weight:
            values = event.of(self._paired(pair, seeds[2], self._fresh))
            lower[chosen], estimate[chosen] = _kl(values, event, rate)
        elif event and query.both_ways:
            values = event.of(self._paired(pair, seeds[2], self._fresh))
            likelier, rarer = values if event.slope > 0 else values[::-1]
            # The allowance is that of `ApproxDP`, whose ε can jump at δ.
            slack = getattr(query.claim, "_slack_delta", delta)
            lower[chosen] = log_ratio_lower_bound(likelier, rarer, delta=slack, error_rate=rate)
            seen = float(query.claim._loss_of_event(likelier.mean(), rarer.mean()))
            estimate[chosen] = max(seen if math.isfinite(seen) else 0.0, lower[chosen])
        if not self._detectable_loss:
            ones = np.ones(self._fresh)
            self._detectable_loss = log_ratio_lower_bound(
                ones, 0 * ones, delta=delta, error_rate=rate
            )
        return Bounds(lower, estimate, np.full(lower.size, np.inf))

    def _rounding(self, pair: Pair) -> Rounding:
        return rounding_of(self.job.runner, *pair)

    def _paired(self, pair: Pair, seed: int, runs: int) -> np.ndarray:
        """Return releases by (row, side, run)."""
        drawn = self.job.runner.run_each([(dataset, seed, runs) for dataset in pair])
        return np.stack(padded(list(drawn)), axis=1)

    def _worst_rival(self, batch: PairBatch, seed: int) -> int:
        """Find the pair whose releases move furthest, in units of their noise."""
        datasets = [batch.pair(0).a, *(batch.pair(k).b for k in range(batch.owners.size))]
        orders = [(dataset, seed, self._for_rival) for dataset in datasets]
        base, *others = padded(list(self.job.runner.run_each(orders)))
        runs = np.stack([np.stack([base] * len(others), axis=1), np.stack(others, axis=1)], axis=1)
        sizes = np.zeros(len(others))
        for coordinates in learn_coordinates(runs, self._rounding(batch.pair(0))):
            on_a, on_b = coordinates(runs).swapaxes(0, 1)
            moves = on_a - on_b
            # Without the second term, a move that is only noisy would look large.
            squares = moves.mean(axis=2) ** 2 - moves.var(axis=2) / (self._for_rival - 1)
            sizes = np.maximum(sizes, squares.sum(axis=0))
        return int(sizes.argmax())


def _ramp(values: np.ndarray, middle: np.ndarray | float, slope: np.ndarray | float) -> np.ndarray:
    return np.clip(0.5 + slope * (values - middle), 0.0, 1.0)


class _Ramps(NamedTuple):
    """These are the ramps along one direction, with their values by (side, middle, slope, run)."""

    coordinates: Coordinates
    direction: np.ndarray
    middles: np.ndarray
    slopes: np.ndarray
    values: np.ndarray

    def best(self, forecasts: np.ndarray, sign: int = 1) -> _SoftEvent:
        middle, slope = np.unravel_index(forecasts.argmax(), forecasts.shape)
        place = self.middles[middle], sign * self.slopes[slope]
        return _SoftEvent(float(forecasts.max()), self.coordinates, self.direction, *place)


def _soft_events(
    pilot: np.ndarray, rounding: Rounding, delta: float, runs: int, margin: float
) -> Iterator[_SoftEvent]:
    """Yield the best ramp in each kind of coordinates, and forecast its ratio after `runs`."""
    for ramps in _ramps(pilot, rounding):
        for sign, (likelier, rarer) in ((1, ramps.values), (-1, 1 - ramps.values[::-1])):
            yield ramps.best(_forecasts(likelier, rarer, delta, runs, margin), sign)


def _critics(pilot: np.ndarray, rounding: Rounding) -> Iterator[_SoftEvent]:
    """Yield the best critic in each kind of coordinates, with the KL that it shows on the pilot."""
    for ramps in _ramps(pilot, rounding):
        on_a, on_b = ramps.values
        spread = (on_a.var(axis=-1) + on_b.var(axis=-1)) / 2 + 1 / on_a.shape[-1]
        weights = np.clip((on_a - on_b).mean(axis=-1) / spread, -_MOST_WEIGHT, _MOST_WEIGHT)
        levels = np.log(np.exp(weights[..., None] * on_b).mean(axis=-1))
        terms = weights[..., None] * on_a - np.exp(weights[..., None] * on_b - levels[..., None])
        shown = terms.mean(axis=-1) + 1 - levels - terms.std(axis=-1) / on_a.shape[-1] ** 0.5
        best = shown.argmax()
        yield ramps.best(shown)._replace(weight=weights.flat[best], level=levels.flat[best])


def _kl(values: np.ndarray, critic: _SoftEvent, error_rate: float) -> tuple[float, float]:
    """Bound KL from below by E_a T − E_b (exp T − 1), and give that mean too.

    Guarantee: that of `mean_lower_bound`, since the scores have a known range.
    Source: Nguyen, Wainwright and Jordan (2010).
    """
    on_a, on_b = critic.weight * values - critic.level
    lowest, highest = np.sort([-critic.level, critic.weight - critic.level])
    terms, floor = on_a - np.expm1(on_b), lowest - math.expm1(highest)
    raised = mean_lower_bound(np.fmax(terms - floor, 0), np.ones(terms.size), error_rate=error_rate)
    lower = max(raised + floor, 0.0)
    return lower, max(float(terms.mean()), lower)


def _ramps(pilot: np.ndarray, rounding: Rounding) -> Iterator[_Ramps]:
    """Yield the ramps to try in each kind of coordinates.

    Each half of the pilot runs is judged along the direction in which the other half moves.
    """
    half = pilot.shape[2] // 2
    for coordinates in learn_coordinates(pilot[:, :, None], rounding):
        halves = np.split(coordinates(pilot[..., : 2 * half]), 2, axis=2)
        moves = [(each[:, 0] - each[:, 1]).mean(axis=1) for each in halves]
        direction = _unit(moves[0] + moves[1])
        own = np.tensordot(direction, np.concatenate(halves, axis=2), 1)
        judged = [
            np.tensordot(_unit(move), each - each.mean(axis=(1, 2), keepdims=True), 1)
            for move, each in zip(moves[::-1], halves, strict=True)
        ]
        values = np.concatenate(judged, axis=1) + own.mean()
        middles = np.append(np.quantile(own, _LEVELS), own.mean())
        # A coordinate's noise is about 1, and the floor keeps a ramp gentle where there is none.
        slopes = 1 / (_WIDTHS * max(own.std(axis=1).mean(), 0.3))
        rising = _ramp(values[:, None, None], middles[:, None, None], slopes[:, None])
        yield _Ramps(coordinates, direction, middles, slopes, rising)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / max(float(np.linalg.norm(vector)), 1e-300)


def _forecasts(
    likelier: np.ndarray, rarer: np.ndarray, delta: float, runs: int, margin: float
) -> np.ndarray:
    """Forecast the bound on the ratio of two means, from pilot runs along the last axis."""
    pilots = likelier.shape[-1]
    # An output that b has not yet given may be as common as one in all of its runs so far.
    p, q = likelier.mean(axis=-1), rarer.mean(axis=-1) + margin / runs + 0.25 / pilots
    spread = (likelier - (p / q)[..., None] * rarer).std(axis=-1)
    return (p - delta - spread * (math.sqrt(2 * margin / runs) + pilots**-0.5)) / q
