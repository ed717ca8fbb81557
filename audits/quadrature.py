"""The probability of a half-space of outputs, for NumPy mechanisms affine in Laplace noise.

It shares no code with the auditor, and so checks witnesses that are too rare to count.
"""

import math
from typing import Any, cast

import numpy as np
from numpy.random import Generator
from scipy import integrate, optimize

from auditor.audits.numpy_baseline import Sampler, statistic

# The path of integration leans to the right, so that the integrand dies out instead of oscillating.
_DIRECTION = np.exp(0.4j * np.pi)


def log_laplace_tail(slopes: np.ndarray, threshold: float) -> float:
    """log P(slopes·z > threshold), for independent standard Laplace z, however small it is.

    Source: the inversion integral of the moment generating function, ∏ 1 / (1 − s²·slope²), on a
    path through its saddlepoint. All poles are real, so the path may leave it in any direction.
    """
    if threshold < 0:
        return math.log1p(-math.exp(log_laplace_tail(slopes, -threshold)))
    largest = np.abs(slopes).max()
    slopes, threshold = slopes / largest, threshold / largest

    def log_integrand(s: complex) -> Any:
        return -np.log(1 - (s * slopes) ** 2).sum() - s * threshold - np.log(s)

    saddle = optimize.minimize_scalar(log_integrand, bounds=(0, 1), options={"xatol": 1e-9}).x
    peak, step = log_integrand(saddle), min(saddle, 1 - saddle) * _DIRECTION

    def along_path(distance: float) -> float:
        return float((np.exp(log_integrand(saddle + distance * step) - peak) * step).imag)

    area = integrate.quad(along_path, 0, np.inf, epsabs=0, epsrel=1e-10, limit=200)[0]
    return float(peak + math.log(area / math.pi))


class _UnitDraws:
    """Stands in for a generator: the first run has no noise, and run k has one unit in draw k."""

    def laplace(self, centre: float, scale: float, shape: tuple[int, int]) -> np.ndarray:
        self.draws = shape[1]
        return centre + scale * np.eye(*shape, k=-1)


def log_probability(sampler: Sampler, x: np.ndarray, event: dict[str, Any]) -> float:
    """Of one side of one edge, as a report gives it. The sampler must draw once, from Laplace."""
    (axis,), ((side,),) = event["axes"], event["cells"]
    (edge,), units = axis["edges"], _UnitDraws()
    (centre,) = statistic(axis, sampler(x, cast(Generator, units), 1))
    slopes = statistic(axis, sampler(x, cast(Generator, units), 1 + units.draws))[1:] - centre
    return log_laplace_tail(slopes, {1: centre - edge, 2: edge - centre}[side])
