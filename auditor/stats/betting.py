"""Confidence bounds on a mean that hold at every sample size at once."""

import math
from functools import lru_cache

import numpy as np
from scipy.special import expit

# Shares of their wealth that the bettors stake. Rare events want tiny stakes, and nearly constant
# variables want nearly all.
_STAKES = expit(np.arange(-17.0, 6.0, 0.9))[:, None]


def mean_lower_bound(values: np.ndarray, counts: np.ndarray, *, error_rate: float) -> float:
    """Lower bound on the mean of a non-negative variable that took `values`, `counts` times each.

    Guarantee: the chance that it ever exceeds the true mean, however often it is computed as
    draws accumulate, is at most `error_rate`.
    Assumes: independent draws from one law, fixed before the first of them. No upper limit on
    the variable is needed.
    Source: Waudby-Smith and Ramdas (2024). Each bettor's wealth is a martingale at the true mean,
    so their average is too, and Ville's inequality bounds it.
    """
    seen = (np.asarray(each[counts > 0], float).tobytes() for each in (values, counts))
    return _lower_bound(*seen, error_rate)


@lru_cache(maxsize=64)  # The bounds of one look share most of their limits.
def _lower_bound(value_bytes: bytes, count_bytes: bytes, error_rate: float) -> float:
    values, counts = np.frombuffer(value_bytes), np.frombuffer(count_bytes)
    mean = float(values @ counts / counts.sum()) if counts.size else 0.0
    if mean < 1e-100:
        return 0.0
    relative, target = values / mean, margin_in_nats(error_rate)

    def is_refuted(log_share: float) -> bool:
        returns = relative * math.exp(-log_share) - 1
        return bool(np.logaddexp.reduce(np.log1p(_STAKES * returns) @ counts) >= target)

    # Bisection on log(-log(bound / mean)), which keeps to the refuted side and so rounds down.
    near, far = math.log(1e-12), math.log(200.0)
    if not is_refuted(-math.exp(far)):
        return 0.0
    for _ in range(20):
        middle = (near + far) / 2
        near, far = (near, middle) if is_refuted(-math.exp(middle)) else (middle, far)
    return mean * math.exp(-math.exp(far))


def mean_upper_bound(values: np.ndarray, counts: np.ndarray, *, error_rate: float) -> float:
    """Upper bound on the mean of a variable, as `mean_lower_bound` applied to its shortfall.

    Assumes also: `values` lists the largest value that the variable can take, seen or not.
    """
    largest = float(values.max())
    return largest - mean_lower_bound(largest - values, counts, error_rate=error_rate)


def margin_in_nats(error_rate: float) -> float:
    """The log wealth that the best bettor needs; n draws then give a width of √(2·this·var/n)."""
    return math.log(_STAKES.size / error_rate)


class Histogram:
    """Draws of a non-negative variable, kept in fixed memory for `mean_lower_bound`.

    Guarantee: that bound is no higher on `values` and `counts` than on the draws themselves.
    Assumes: it is not used for an upper bound, since draws past the grid are lowered to its end.
    Source: Jensen's inequality. Each draw is shared between the two grid points around it, in the
    shares that keep its mean, and log wealth is concave in a draw.
    """

    _STEPS_PER_DOUBLING = 128
    _LEAST, _MOST = -16, 64

    def __init__(self) -> None:
        steps = np.arange((self._MOST - self._LEAST) * self._STEPS_PER_DOUBLING + 1)
        self.values = np.concatenate([[0.0], 2 ** (self._LEAST + steps / self._STEPS_PER_DOUBLING)])
        self.counts = np.zeros(self.values.size)

    @property
    def mean(self) -> float:
        return float(self.values @ self.counts / max(self.counts.sum(), 1))

    def add(self, draws: np.ndarray) -> None:
        self.counts += self.tally(draws)

    def tally(self, draws: np.ndarray) -> np.ndarray:
        """What these draws add to `counts`. It changes nothing, so any thread may call it."""
        draws = np.minimum(draws, self.values[-1])
        with np.errstate(divide="ignore"):
            steps = np.floor((np.log2(draws) - self._LEAST) * self._STEPS_PER_DOUBLING)
        below = np.clip(steps + 1, 0, self.values.size - 2).astype(int)
        low, high = self.values[below], self.values[below + 1]
        upward = np.clip((draws - low) / (high - low), 0, 1)
        tally = np.bincount(below, 1 - upward, self.values.size).astype(float, copy=False)
        tally[1:] += np.bincount(below, upward, self.values.size - 1)
        return tally
