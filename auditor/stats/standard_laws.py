"""Computes cell probabilities under standard noise distributions, far into the tails."""

import math
from collections.abc import Callable

import numpy as np
from scipy.special import log_expit, log_ndtr

LogTail = Callable[[np.ndarray], np.ndarray]

_ROUNDING = 2e-15


def log_cell_masses(
    law: str, location: float, scale: float, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bracket the log probability of `location + scale * Z` in each cell between rising `edges`.

    Guarantee: the first array is rounded down and the second up. The outer cells are unbounded.
    Assumes: `scale` is not zero; it may be negative.
    """
    if scale < 0:
        low, high = log_cell_masses(law, -location, -scale, -edges[::-1])
        return low[::-1], high[::-1]
    z = (edges - location) / scale
    with np.errstate(all="ignore"):
        below = np.concatenate([[-np.inf], _LOG_TAILS[law][0](z), [0.0]])
        above = np.concatenate([[0.0], _LOG_TAILS[law][1](z), [-np.inf]])
        # Each cell is a difference of two tails, taken on the side where they are small.
        is_left = below[1:] < above[:-1]
        outer = np.where(is_left, below[1:], above[:-1])
        inner = np.where(is_left, below[:-1], above[1:])
        error = _ROUNDING * (1 + np.abs(outer))
        low, high = (
            outer
            + sign * error
            + _log_one_minus_exp(np.minimum(inner - outer - 2 * sign * error, 0))
            for sign in (-1, 1)
        )
    return low, high


def _log_one_minus_exp(x: np.ndarray) -> np.ndarray:
    return np.where(x > -math.log(2), np.log(-np.expm1(x)), np.log1p(-np.exp(x)))


def _laplace(z: np.ndarray) -> np.ndarray:
    return np.where(z < 0, z - math.log(2), np.log1p(-np.exp(-np.abs(z)) / 2))


def _gumbel_above(z: np.ndarray) -> np.ndarray:
    return np.where(z > 40, -z, _log_one_minus_exp(-np.exp(-z)))


def _symmetric(below: LogTail) -> tuple[LogTail, LogTail]:
    return below, lambda z: below(-z)


# Each law has log P(Z ≤ z) and log P(Z > z). For most of them, SciPy's own versions underflow
# before they take the logarithm.
_LOG_TAILS = {
    "normal": _symmetric(log_ndtr),
    "laplace": _symmetric(_laplace),
    "logistic": _symmetric(log_expit),
    "cauchy": _symmetric(lambda z: np.log(np.arctan2(1.0, -z) / np.pi)),
    "gumbel": (lambda z: np.maximum(-np.exp(-z), -1e300), _gumbel_above),
}
