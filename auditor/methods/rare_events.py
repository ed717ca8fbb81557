"""Bounds the loss of events that are too rare to sample, by importance sampling of the coupling.

A bound on a rare event needs weights that are provably bounded on it. That takes structure: here,
a release that is affine in Gaussian and Laplace noise, whose events are half-spaces of the noise.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_banded

from auditor.backends.threads import parallel_map
from auditor.core.counts import curve_of
from auditor.core.error_budget import ErrorBudget
from auditor.job import Finding, Job
from auditor.methods.confirming import Trial, chunk_size
from auditor.methods.histograms import Masses, of_cells
from auditor.methods.replay_intervals import Control, beside_rare_event, half_space
from auditor.program.affine import laws_by_draw
from auditor.report.model import Fields
from auditor.search.event_data import event_as_data, name_of
from auditor.search.fisher import Projected, project_pair
from auditor.spec.claims import EventClaim
from auditor.spec.datasets import Pair
from auditor.stats.betting import Histogram, margin_in_nats, mean_lower_bound, mean_upper_bound
from auditor.stats.standard_laws import log_cell_masses
from auditor.stats.tilting import Tail

_KEPT = np.array([1.0, 0.0])
_LEAST_LOG_PROBABILITY = -600.0
_SHARE_OF_RUNS_FOR_CONTROL = 0.04
# These shares of the error budget give each bound the rate of one in a sampled trial.
_SHARE_FOR_BOUND, _SHARE_FOR_COMMON = 1 / 2, 1 / 6
# The control's edges, in standard deviations of the noise, around each dataset's centre.
_CONTROL_EDGES = np.linspace(-2.5, 2.5, 11)
# For the picture: cells on each side of 0, and the Laplace draws that do not count as Gaussian.
_DRAWN_CELLS, _MOST_CONVOLVED = 4000, 100


class RareEvent(NamedTuple):
    """A rare event is a half-space of the noise, with the tilt under which it is common."""

    forecast: float
    pair: Pair
    projected: Projected
    tail: Tail
    # About the log of P_a / P_b, to keep the weights within the histogram's range.
    log_ratio: float
    # If the event is only part of the half-space, this tells which draws are in it, on a and on b.
    contains: Callable[[Sequence[np.ndarray], np.random.Generator], list[np.ndarray]] | None = None


def propose_rare_event(job: Job, pair: Pair, margin: float) -> RareEvent | None:
    """Choose the half-space with the highest bound, as a saddlepoint approximation forecasts it.

    `margin` is the log wealth that each of its bounds will need, as in `margin_in_nats`.
    """
    claim = job.claim
    projected = project_pair(job, pair) if isinstance(claim, EventClaim) else None
    if projected is None or projected.gap == 0 or not isinstance(claim, EventClaim):
        return None
    laws = [laws_by_draw(program) for program in projected.programs]
    slopes, gap = projected.slopes[1] * np.sign(projected.gap), abs(projected.gap)
    is_shift = np.array_equal(laws[0], laws[1]) and np.allclose(*projected.slopes, 1e-13, 0)
    normal, laplace = (slopes[(laws[1] == law) & (slopes != 0)] for law in ("normal", "laplace"))
    if not (is_shift and 0 < normal.size + laplace.size == np.count_nonzero(slopes)):
        return None

    tilts = np.geomspace(0.01, 40, 200) / np.linalg.norm(slopes)
    tilts /= np.hypot(1, tilts * np.abs(laplace).max(initial=0))
    tails = [Tail(normal, laplace, tilt) for tilt in tilts]
    thresholds = np.array([tail.threshold for tail in tails])
    acceptance = np.array([tail.rough_acceptance for tail in tails])
    log_q = np.array([tail.log_ceiling for tail in tails]) + np.log(acceptance)
    log_p = np.interp(thresholds - gap, thresholds, log_q)
    unseen = margin / (acceptance * job.budget.planned / 2)
    # On the event, a weight varies mostly through the signs of the Laplace draws.
    moves = tails[0].shift(gap)[1]
    if not normal.size:  # The approximation can overshoot the highest weight that there is.
        log_p = np.minimum(log_p, log_q + np.abs(moves).sum())
    spread = np.sqrt([moves**2 @ (1 - (tilt * laplace) ** 2) for tilt in tilts])
    with np.errstate(all="ignore"):
        doubt = np.log1p(unseen + np.sqrt(2 * unseen * np.expm1(spread**2)))
        shortfall = np.log1p(np.sqrt(2 * unseen))
        forecasts = np.fmax(claim._event_loss(log_p - doubt - shortfall, log_q - shortfall), 0.0)
    forecasts[log_q < _LEAST_LOG_PROBABILITY] = 0
    best = int(np.argmax(forecasts >= 0.997 * forecasts.max()))  # No rarer than it needs to be.
    return RareEvent(
        float(forecasts[best]), pair, projected, tails[best], log_p[best] - log_q[best]
    )


def _spread_of(tail: Tail) -> float:
    """Return the standard deviation of the untilted sum."""
    return math.sqrt(tail.normal @ tail.normal + 2 * tail.laplace @ tail.laplace)


def _law_of_sum(tail: Tail, middles: np.ndarray) -> np.ndarray:
    """Approximate the untilted sum's masses on even cells, accurately far into the tails.

    Adding Laplace noise of scale s turns a density f into the g for which g − s²·g″ = f.
    """
    step, scales = middles[1] - middles[0], np.sort(np.abs(tail.laplace))
    many, largest = scales[:-_MOST_CONVOLVED], scales[-_MOST_CONVOLVED:]
    spread = max(math.sqrt(tail.normal @ tail.normal + 2 * many @ many), 1e-6 * step)
    masses = np.nan_to_num(np.exp(log_cell_masses("normal", 0, spread, middles[1:] - step / 2)[1]))
    for pull in (largest / step) ** 2:
        bands = np.outer([-pull, 1 + 2 * pull, -pull], np.ones(masses.size))
        masses = solve_banded((1, 1), bands, masses)
    return masses


class TiltedTrial(Trial):
    """This trial confirms a rare event S, from traces on b given S and their replays on a.

    Guarantee: `lower` at all looks and the common event's interval hold together, except with the
    probability of `errors`.
    Assumes: trusted densities, and a release that `program.affine` showed to be affine in them.
    Source: as `trace`, with P_b(S) known from the share of draws that are kept.
    """

    def __init__(self, job: Job, event: RareEvent, errors: ErrorBudget) -> None:
        self._job, self._event = job, event
        # The mean weight from below, and the share that is kept from both sides.
        # A part of the half-space also needs its share of those, from above.
        bounds = 4 if event.contains else 3
        self._error_rate = errors.take(_SHARE_FOR_BOUND, "tilted runs").spend(bounds)
        self._weights, self._kept, self._inside = Histogram(), np.zeros(2), np.zeros(2)
        self._looks: dict[int, float] = {}
        self.runs_per_unit = 1.0
        draws = event.tail.normal.size + event.tail.laplace.size
        self.units_per_chunk = chunk_size(job, 3 * draws)
        line = event.projected
        midway = half_space(line.statistic, line.centre + line.gap / 2, is_above=line.gap > 0)
        runs = _SHARE_OF_RUNS_FOR_CONTROL * min(job.budget.planned, job.budget.left)
        centres = line.centre + np.array([[0.0], [line.gap / 2], [line.gap]])
        edges = np.unique(centres + _spread_of(event.tail) * _CONTROL_EDGES)
        control = Control.along(line.statistic, edges)
        for_common = errors.take(_SHARE_FOR_COMMON, "a common event")
        self._comparable = beside_rare_event(job, event.pair, midway, control, runs, for_common)

    def advance(self, chunks: Iterable[tuple[int, int]]) -> None:
        for tally, kept, inside in parallel_map(self._tallied, chunks, self._job.jobs):
            self._weights.counts += tally
            self._kept += kept
            self._inside += inside
            if self._kept.sum() >= 2 * max(self._looks, default=0):
                self._bounds()

    def _tallied(self, seed: int, runs: int) -> tuple[np.ndarray, list[int], list[int]]:
        event, rng = self._event, np.random.default_rng(seed)
        drawn = event.tail.draw(rng, runs)
        log_weights = event.tail.log_weights(*drawn, abs(event.projected.gap))
        weights = np.exp(np.minimum(log_weights - event.log_ratio, 40.0))
        kept = inside = weights.size
        if event.contains:
            on_a, on_b = event.contains(drawn, rng)
            weights, inside = weights * on_a, int(on_b.sum())
        return self._weights.tally(weights), [kept, runs - kept], [inside, kept - inside]

    def detectable_loss(self) -> float:
        return math.inf if self._kept[0] > 10 * margin_in_nats(self._error_rate) else 0.0

    def _bounds(self) -> tuple[float, list[np.ndarray]]:
        """Bound the loss, give the corners of the two log probabilities, and note the look."""
        values, times, rate = self._weights.values, self._weights.counts, self._error_rate
        least = mean_lower_bound(values, times, error_rate=rate)
        shares = [
            bound(_KEPT, self._kept, error_rate=rate)
            for bound in (mean_lower_bound, mean_upper_bound)
        ]
        part = mean_upper_bound(_KEPT, self._inside, error_rate=rate) if self._event.contains else 1
        corners = [self._log_probabilities(least, share, part) for share in shares]
        lower = min(map(self._loss, corners))
        self._looks[int(self._kept.sum())] = lower
        return lower, corners

    def look(self) -> Finding:
        lower, corners = self._bounds()
        share, part = self._kept[0] / self._kept.sum(), self._inside[0] / max(self._kept[0], 1)
        seen = self._log_probabilities(self._weights.mean, share, part)
        projected, tail = self._event.projected, self._event.tail
        sign = math.copysign(1, projected.gap)
        edge = projected.centre + sign * tail.threshold
        event = half_space(projected.statistic, edge, is_above=sign > 0)
        p, q = np.exp(seen)
        evidence = {
            "event": event_as_data(event, self._job.runner),
            "probability_a": min(1.0, float(p)),
            "probability_b": float(q),
            "tilt": sign * float(tail.tilt),
            **self._comparable,
        }
        estimate = max(lower, self._loss(seen))
        return Finding(
            "trace",
            "finite_sample",
            lower,
            estimate,
            None,
            self._event.pair,
            evidence,
            partial(curve_of, [[tuple(np.exp(corner)) for corner in corners]]),
            distributions=self._distributions,
            progress=dict(self._looks).copy,
        )

    def _distributions(self) -> Fields | None:
        """Plot from the law of the noise, since the tilted draws show nothing outside the event."""
        if self._event.contains:  # The release has another law than the values that it encloses.
            return None
        projected, tail = self._event.projected, self._event.tail
        gap, sign = abs(projected.gap), 1 if projected.gap > 0 else -1
        step = (tail.threshold + gap + 12 * _spread_of(tail)) / _DRAWN_CELLS
        # The threshold is an edge, and the cells reach equally far to both sides of 0.
        step = (
            tail.threshold / (round(tail.threshold / step) + 0.5) if tail.threshold > step else step
        )
        middles = step * np.arange(-_DRAWN_CELLS, _DRAWN_CELLS + 1)
        on_a, on_b = (_law_of_sum(tail, middles - centre) for centre in (gap, 0.0))
        masses = Masses(on_a[::sign], on_b[::sign], (middles > tail.threshold)[::sign])
        edges = projected.centre + middles[1:] - step / 2
        name = name_of(projected.statistic, self._job.runner.widest_structure)
        return Fields(source="computed", **of_cells(name, edges, masses))

    def _log_probabilities(self, mean_weight: float, kept_share: float, part: float) -> np.ndarray:
        with np.errstate(divide="ignore"):
            of_half_space = self._event.tail.log_ceiling + np.log(kept_share)
            return of_half_space + np.log([mean_weight, part]) + [self._event.log_ratio, 0.0]

    def _loss(self, log_probabilities: np.ndarray) -> float:
        assert isinstance(self._job.claim, EventClaim)
        log_p, log_q = log_probabilities
        with np.errstate(all="ignore"):
            return float(np.fmax(self._job.claim._event_loss(log_p, log_q), 0.0))
