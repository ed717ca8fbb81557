"""Draws rare events by importance sampling, with exponentially tilted proposals.

`Tail` samples the far tail of a weighted sum of noise. `StepScores` is the log likelihood ratio of
a release that comes in steps, such as a training run, and `StepTilt` samples its far tail.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy.special import erfcx, logsumexp, ndtr, ndtri

# A step's value is rounded to the middle of its cell. The outer cells reach to infinity.
CELL, LOWEST, HIGHEST = 0.125, -8.0, 36.0
EDGES = np.arange(LOWEST, HIGHEST + CELL, CELL)
MIDDLES = EDGES[:-1] + CELL / 2

_LATTICE_POINTS = 4096
# Products of masses above this cannot underflow. It caps a bound on epsilon at about 320.
_LEAST_MASS = 1e-150
_HIGHEST_SCORE = 330.0
TILTS = np.geomspace(0.01, 1e4, 200)

_TAILS = ndtr(-np.abs(EDGES))
_LOG_CELL_MASSES = np.log(np.abs(np.diff(_TAILS)))


class Tail(NamedTuple):
    """A tail is the event T > threshold, with the tilt that makes it common.

    T is the sum slopes·z, for independent z that are each standard normal or standard Laplace.
    `normal` and `laplace` hold the slopes of the two kinds.
    """

    normal: np.ndarray
    laplace: np.ndarray
    tilt: float

    @property
    def threshold(self) -> float:
        """The threshold is the mean of T under the tilt."""
        pull = self.tilt * self.laplace
        return float(
            self.tilt * self.normal @ self.normal + self.laplace @ (2 * pull / (1 - pull**2))
        )

    @property
    def log_ceiling(self) -> float:
        """The ceiling is the highest importance weight that a draw inside the event can have."""
        cumulant = self.tilt**2 * self.normal @ self.normal / 2
        cumulant -= np.log1p(-((self.tilt * self.laplace) ** 2)).sum()
        return float(cumulant - self.tilt * self.threshold)

    @property
    def rough_acceptance(self) -> float:
        """This is the saddlepoint approximation to the chance that `draw` keeps a draw."""
        pull = (self.tilt * self.laplace) ** 2
        variance = self.normal @ self.normal + self.laplace**2 @ (2 * (1 + pull) / (1 - pull) ** 2)
        return float(erfcx(self.tilt * math.sqrt(variance / 2)) / 2)

    def draw(self, rng: np.random.Generator, runs: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw tilted noise, and return the normal and Laplace parts of the columns that are kept.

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
        total = np.einsum("i,ij->j", self.normal, normal)
        total += np.einsum("i,ij->j", self.laplace, laplace)
        excess = total - self.threshold
        kept = (excess > 0) & (self.tilt * excess < rng.standard_exponential(runs))
        return normal[:, kept], laplace[:, kept]

    def shift(self, gap: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the move of z, of least Euclidean norm, that lowers T by `gap`."""
        step = -gap / (self.normal @ self.normal + self.laplace @ self.laplace)
        return step * self.normal, step * self.laplace

    def log_weights(self, normal: np.ndarray, laplace: np.ndarray, gap: float) -> np.ndarray:
        """Return the log ratio of the noise's density after `shift(gap)` to its density before."""
        on_normal, on_laplace = (part[:, None] for part in self.shift(gap))
        gaussian_part = -(on_normal * (normal + on_normal / 2)).sum(axis=0)
        return gaussian_part + (np.abs(laplace) - np.abs(laplace + on_laplace)).sum(axis=0)


@dataclass(frozen=True, eq=False)
class StepScores:
    """This score sums the steps' log likelihood ratios, each rounded to a whole number of units.

    Each step gives a value that is standard normal on b. On a it is modelled as moving by the
    step's shift with the step's rate, as when a record is sampled into a batch. That model only
    shapes the score and the proposals: no bound assumes it.
    """

    rates: np.ndarray
    shifts: np.ndarray
    unit: float = 1e-6
    # `log_tails` resolves the totals in this range, which is given in units.
    window: tuple[int, int] = (0, 1)

    @cached_property
    def kinds(self) -> tuple[np.ndarray, np.ndarray]:
        """These are the distinct rows (rate, shift), and the index of each step's row."""
        both = np.column_stack([self.rates, self.shifts])
        distinct, kind = np.unique(both, axis=0, return_inverse=True)
        return distinct, kind.ravel()

    @cached_property
    def _levels(self) -> np.ndarray:
        rates, shifts = self.kinds[0].T[..., None]
        return np.round(_log_ratios(rates, shifts, MIDDLES) / self.unit)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Return each run's score in units, or NaN if a value is not finite. Rows are steps."""
        is_finite = np.isfinite(values)
        inside = np.where(is_finite, values, 0.0).clip(MIDDLES[0], MIDDLES[-1])
        cells = ((inside - LOWEST) / CELL).astype(int) + self.kinds[1][:, None] * MIDDLES.size
        return np.where(is_finite.all(axis=0), self._levels.take(cells).sum(axis=0), np.nan)

    @cached_property
    def modelled(self) -> tuple[np.ndarray, np.ndarray]:
        """These are the log masses and the scores under the model of a.

        Their axes are the kind of step, whether it moves, and the cell of its noise.
        """
        rates, shifts = self.kinds[0].T[..., None, None]
        moves = np.array([[0.0], [1.0]])
        with np.errstate(divide="ignore"):
            log_masses = np.log(np.where(moves, rates, 1 - rates)) + _LOG_CELL_MASSES
        return log_masses, _log_ratios(rates, shifts, MIDDLES + moves * shifts)

    def cumulants(self, cap: float = math.inf) -> np.ndarray:
        """Return log E exp(tilt·score) on a at each of `TILTS`, with each step's score capped."""
        (log_masses, scores), counts = self.modelled, np.bincount(self.kinds[1])
        capped = np.minimum(scores, cap)
        return np.array([logsumexp(log_masses + t * capped, (1, 2)) @ counts for t in TILTS])

    def with_lattice(self, rarity: float) -> "StepScores":
        """Return a copy whose lattice covers the totals that a reaches with chance exp(−rarity)."""
        limits = (self.cumulants() + rarity) / TILTS
        top = min(limits.min(), _HIGHEST_SCORE)
        margin = (rarity + 10) / (TILTS[limits.argmin()] + 1)
        unit = float(top + 2 * margin) / _LATTICE_POINTS
        low = -math.ceil(margin / unit)
        return replace(self, unit=unit, window=(low, low + _LATTICE_POINTS))

    def log_tails(self) -> np.ndarray:
        """Return log P(total ≥ t) for each t in range(*window), for standard normal values.

        Guarantee: an upper bound, up to a relative rounding error of about 1e-9. Every sum is of
        positive terms, a partial total under the window is raised into it, and one over the window
        counts as infinite.
        Assumes: the steps' values are independent.
        """
        low, high = self.window
        masses = _cell_masses(np.concatenate([[-np.inf], EDGES[1:-1], [np.inf]]))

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
    """This importance sampler tilts each step's standard normal, and its coin if it has one."""

    scores: StepScores
    # This marks the steps that have a coin, which shows 1 with exactly the step's rate.
    has_coin: np.ndarray
    tilt: float

    @classmethod
    def towards(
        cls, scores: StepScores, has_coin: np.ndarray, rarities: np.ndarray
    ) -> list["StepTilt"]:
        """Return tilts that centre on totals of probability exp(−rarity), by Chernoff's bound."""
        cumulants = scores.cumulants(_score_cap(scores))
        reached = TILTS[1:] * np.diff(cumulants) / np.diff(TILTS) - cumulants[1:]
        reached = np.maximum.accumulate(reached)
        tilts = np.interp(rarities, np.append(0.0, reached), np.append(0.0, TILTS[1:]))
        return [cls(scores, has_coin, float(tilt)) for tilt in np.unique(tilts)]

    def draw(
        self, rng: np.random.Generator, runs: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draw normals and coins, by step and run, and return them with each run's log weight.

        Guarantee: for f ≥ 0, the mean of weight · f is at most that of f under independent
        standard normals and coins. It falls short only by the mass beyond the outer cells.
        Assumes: f reads no coin but those of `has_coin`.
        Source: exponential tilting (Siegmund 1976), cell by cell. A cell keeps its true shape.
        """
        (log_masses, scores), kinds = self.scores.modelled, self.scores.kinds[1]
        tilted = log_masses + self.tilt * np.minimum(scores, _score_cap(self.scores))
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


def _score_cap(scores: StepScores) -> float:
    """Return the score at which one step suffices, so that tilting towards more gains nothing."""
    return sum(scores.window) * scores.unit


def _log_ratios(rates: np.ndarray, shifts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the log density ratio of (1 − rate)·N(0, 1) + rate·N(shift, 1) to N(0, 1)."""
    with np.errstate(divide="ignore"):
        return np.logaddexp(np.log1p(-rates), np.log(rates) + shifts * (values - shifts / 2))


def _cell_masses(edges: np.ndarray) -> np.ndarray:
    """Return the standard normal's mass between the edges. No cell may hold 0 inside it."""
    return np.abs(np.diff(ndtr(-np.abs(edges))))
