"""Draws noise from far in the tail of a weighted sum, by exponential tilting.

The sum is T = slopes·z, for independent z that are each standard normal or standard Laplace.

The log likelihood ratio of a release that comes in steps: its tails, and draws from them.

Each step gives a number that is standard normal on b. On a it is taken to move by the step's shift
with the step's rate, as when a record is sampled into a batch. That model only shapes the score and
the proposals: no bound assumes it.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, logsumexp, ndtr, ndtri


class Tail(NamedTuple):
    """The event T > threshold, and the tilt that makes it common."""

    normal: np.ndarray
    laplace: np.ndarray
    tilt: float

    @property
    def threshold(self) -> float:
        """The mean of T under the tilt."""
        pull = self.tilt * self.laplace
        return float(
            self.tilt * self.normal @ self.normal + self.laplace @ (2 * pull / (1 - pull**2))
        )

    @property
    def log_ceiling(self) -> float:
        """The log of the highest ratio of the true density to the tilted one, inside the event."""
        cumulant = self.tilt**2 * self.normal @ self.normal / 2
        cumulant -= np.log1p(-((self.tilt * self.laplace) ** 2)).sum()
        return float(cumulant - self.tilt * self.threshold)

    @property
    def rough_acceptance(self) -> float:
        """The saddlepoint approximation to the chance that `draw` keeps a draw."""
        pull = (self.tilt * self.laplace) ** 2
        variance = self.normal @ self.normal + self.laplace**2 @ (2 * (1 + pull) / (1 - pull) ** 2)
        return float(erfcx(self.tilt * math.sqrt(variance / 2)) / 2)

    def draw(self, rng: np.random.Generator, runs: int) -> tuple[np.ndarray, np.ndarray]:
        """The normal and the Laplace noise, by column, of those tilted draws that are kept.

        Guarantee: they are independent, with exactly the law of z given the event, and each draw
        is kept with probability P(event) / exp(log_ceiling).
        Assumes: tilt ≥ 0, and tilt·|slope| < 1 for each Laplace slope.
        Source: tilting as in Siegmund (1976). Inside the event the importance weight is at most
        the ceiling, so keeping a draw with probability weight / ceiling is rejection sampling.
        """
        normal = rng.standard_normal((self.normal.size, runs)) + self.tilt * self.normal[:, None]
        pull, shape = self.tilt * self.laplace[:, None], (self.laplace.size, runs)
        laplace = rng.standard_exponential(shape) / (1 - pull)
        laplace -= rng.standard_exponential(shape) / (1 + pull)
        total = np.einsum("i,ij->j", self.normal, normal) + np.einsum(
            "i,ij->j", self.laplace, laplace
        )
        excess = total - self.threshold
        kept = (excess > 0) & (self.tilt * excess < rng.standard_exponential(runs))
        return normal[:, kept], laplace[:, kept]

    def shift(self, gap: float) -> tuple[np.ndarray, np.ndarray]:
        """The least move of z, in squares, that lowers T by `gap`."""
        step = -gap / (self.normal @ self.normal + self.laplace @ self.laplace)
        return step * self.normal, step * self.laplace

    def log_weights(self, normal: np.ndarray, laplace: np.ndarray, gap: float) -> np.ndarray:
        """The log ratio of the density after that move to the density before."""
        on_normal, on_laplace = (part[:, None] for part in self.shift(gap))
        gaussian_part = -(on_normal * (normal + on_normal / 2)).sum(axis=0)
        return gaussian_part + (np.abs(laplace) - np.abs(laplace + on_laplace)).sum(axis=0)


# A step's number counts as the middle of its cell. The outer cells reach to infinity.
CELL, LOWEST, HIGHEST = 0.125, -8.0, 36.0
EDGES = np.arange(LOWEST, HIGHEST + CELL, CELL)
MIDDLES = EDGES[:-1] + CELL / 2

_LATTICE_POINTS = 4096
# Products of masses above this cannot underflow. It caps a bound on epsilon at about 320.
_LEAST_MASS = 1e-150
_HIGHEST_SCORE = 330.0
TILTS = np.geomspace(0.01, 1e4, 200)

_TAILS = ndtr(-np.abs(EDGES))


def cell_masses(edges: np.ndarray) -> np.ndarray:
    """Of a standard normal. No cell may hold 0 inside it."""
    return np.abs(np.diff(ndtr(-np.abs(edges))))


_LOG_CELL_MASSES = np.log(cell_masses(EDGES))


def log_ratios(rates: np.ndarray, shifts: np.ndarray, values: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.logaddexp(np.log1p(-rates), np.log(rates) + shifts * (values - shifts / 2))


@dataclass(frozen=True, eq=False)
class StepScores:
    """Each step's log ratio is rounded to a whole number of units, and these are summed."""

    rates: np.ndarray
    shifts: np.ndarray
    unit: float = 1e-6
    # The sums, in units, between which `log_tails` tells them apart.
    window: tuple[int, int] = (0, 1)

    @cached_property
    def kinds(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct rows (rate, shift), and the row of each step."""
        both = np.column_stack([self.rates, self.shifts])
        distinct, kind = np.unique(both, axis=0, return_inverse=True)
        return distinct, kind.ravel()

    @cached_property
    def _levels(self) -> np.ndarray:
        rates, shifts = self.kinds[0].T[..., None]
        return np.round(log_ratios(rates, shifts, MIDDLES) / self.unit)

    def total(self, values: np.ndarray) -> np.ndarray:
        """In units, given a row for each step. NaN where a value is not finite."""
        is_finite = np.isfinite(values)
        inside = np.where(is_finite, values, 0.0).clip(MIDDLES[0], MIDDLES[-1])
        cells = ((inside - LOWEST) / CELL).astype(int) + self.kinds[1][:, None] * MIDDLES.size
        return np.where(is_finite.all(axis=0), self._levels.take(cells).sum(axis=0), np.nan)

    @cached_property
    def modelled(self) -> tuple[np.ndarray, np.ndarray]:
        """On a, by kind, by whether the step moves, and by its noise's cell: log mass and score."""
        rates, shifts = self.kinds[0].T[..., None, None]
        moves = np.array([[0.0], [1.0]])
        with np.errstate(divide="ignore"):
            log_masses = np.log(np.where(moves, rates, 1 - rates)) + np.log(cell_masses(EDGES))
        return log_masses, log_ratios(rates, shifts, MIDDLES + moves * shifts)

    def cumulants(self, cap: float = math.inf) -> np.ndarray:
        """log E exp(tilt · score) under the model of a, by TILTS, with each step's score capped."""
        (log_masses, scores), counts = self.modelled, np.bincount(self.kinds[1])
        capped = np.minimum(scores, cap)
        return np.array([logsumexp(log_masses + t * capped, (1, 2)) @ counts for t in TILTS])

    def reaching(self, rarity: float) -> "StepScores":
        """With a lattice that covers the sums which a reaches with probability exp(−rarity)."""
        limits = (self.cumulants() + rarity) / TILTS
        top = min(limits.min(), _HIGHEST_SCORE)
        margin = (rarity + 10) / (TILTS[limits.argmin()] + 1)
        unit = float(top + 2 * margin) / _LATTICE_POINTS
        low = -math.ceil(margin / unit)
        return replace(self, unit=unit, window=(low, low + _LATTICE_POINTS))

    def log_tails(self) -> np.ndarray:
        """log P(total ≥ t) for each t in range(*window), if the values are standard normal.

        Guarantee: an upper bound, up to a relative rounding error of about 1e-9. Every sum is of
        positive terms, a partial total under the window is raised into it, and one over the window
        counts as infinite.
        Assumes: the steps' values are independent.
        """
        low, high = self.window
        masses = cell_masses(np.concatenate([[-np.inf], EDGES[1:-1], [np.inf]]))

        def added(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            sums = np.convolve(first[:-1], second[:-1])
            law = np.bincount((np.arange(sums.size) + low).clip(0, high - low), sums)
            law[-1] += first[-1] + second[-1]
            return np.clip(law, _LEAST_MASS, 1.0)

        def repeated(law: np.ndarray, times: int) -> np.ndarray:
            if times == 1:
                return law
            doubled = repeated(added(law, law), times // 2)
            return added(doubled, law) if times % 2 else doubled

        places = (self._levels.clip(low, high) - low).astype(int)
        laws = (
            repeated(np.bincount(row, masses, high - low + 1).clip(_LEAST_MASS), int(count))
            for row, count in zip(places, np.bincount(self.kinds[1]), strict=True)
        )
        return np.log(reduce(added, laws)[::-1].cumsum()[:0:-1].clip(max=1.0))


@dataclass(frozen=True, eq=False)
class StepTilt:
    """A proposal for each step's standard normal, and for its coin where that can be set."""

    scores: StepScores
    # By step. The coin of such a step shows 1 with exactly the step's rate.
    has_coin: np.ndarray
    tilt: float

    @classmethod
    def towards(
        cls, scores: StepScores, has_coin: np.ndarray, rarities: np.ndarray
    ) -> list["StepTilt"]:
        """Those that centre on sums of probability about exp(−rarity), by Chernoff's bound."""
        cumulants = scores.cumulants(_cap(scores))
        reached = TILTS[1:] * np.diff(cumulants) / np.diff(TILTS) - cumulants[1:]
        reached = np.maximum.accumulate(reached)
        tilts = np.interp(rarities, np.append(0.0, reached), np.append(0.0, TILTS[1:]))
        return [cls(scores, has_coin, float(tilt)) for tilt in np.unique(tilts)]

    def draw(
        self, rng: np.random.Generator, runs: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Normals and coins by step and run, and each run's log weight.

        Guarantee: for f ≥ 0, the mean of weight · f is at most that of f under independent
        standard normals and coins. It falls short only by the mass beyond the outer cells.
        Assumes: f reads no coin but those of `has_coin`.
        Source: exponential tilting (Siegmund 1976), cell by cell. A cell keeps its true shape.
        """
        (log_masses, scores), kinds = self.scores.modelled, self.scores.kinds[1]
        tilted = log_masses + self.tilt * np.minimum(scores, _cap(self.scores))
        tilted -= logsumexp(tilted, (1, 2), keepdims=True)
        outcomes, log_weights = np.empty((kinds.size, runs), int), np.zeros(runs)
        for kind, (truth, proposal) in enumerate(zip(log_masses, tilted, strict=True)):
            steps = np.flatnonzero(kinds == kind)
            drawn = rng.choice(proposal.size, (steps.size, runs), p=np.exp(proposal).ravel())
            with np.errstate(invalid="ignore"):
                with_coin = truth - proposal
            without = np.tile(_LOG_CELL_MASSES - np.logaddexp(*proposal), 2)
            has_coin = self.has_coin[steps]
            log_weights += with_coin.take(drawn[has_coin]).sum(0)
            log_weights += without.take(drawn[~has_coin]).sum(0)
            outcomes[steps] = drawn
        coins, cells = np.divmod(outcomes, MIDDLES.size)
        tails = _TAILS[cells] + rng.random(cells.shape) * np.diff(_TAILS)[cells]
        return np.copysign(ndtri(tails), MIDDLES[cells]), coins == 1, log_weights


def _cap(scores: StepScores) -> float:
    """One step that scores this much is enough, so a tilt gains nothing from more."""
    return sum(scores.window) * scores.unit
