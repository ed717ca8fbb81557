"""Draws noise from far in the tail of a weighted sum, by exponential tilting.

The sum is T = slopes·z, for independent z that are each standard normal or standard Laplace.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import erfcx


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
