"""Bounds a mean by betting. Each bound is a confidence sequence, valid at all sample sizes."""

import math
from functools import lru_cache

import numpy as np
from scipy.special import expit

# Each bettor stakes one of these shares of its wealth. Tiny stakes suit rare events, and stakes
# near 1 suit nearly constant variables.
_STAKES = expit(np.arange(-17.0, 6.0, 0.9))[:, None]
# A ratio is bounded for hundreds of pairs, so it has fewer bettors.
_RATIO_STAKES = np.array([0.02, 0.08, 0.25, 0.6, 0.95])[:, None]


def mean_lower_bound(values: np.ndarray, counts: np.ndarray, *, error_rate: float) -> float:
    """Bound from below the mean of a non-negative variable that took `values`, `counts` times.

    Guarantee: the chance that it ever exceeds the true mean, however often it is computed as
    draws accumulate, is at most `error_rate`.
    Assumes: independent draws from one law, fixed before the first of them. No upper limit on
    the variable is needed.
    Source: Waudby-Smith and Ramdas (2024). Each bettor's wealth is a martingale at the true mean,
    so their average is too, and Ville's inequality bounds it.
    """
    seen = (np.asarray(each[counts > 0], float).tobytes() for each in (values, counts))
    return _lower_bound(*seen, error_rate)


@lru_cache(maxsize=64)  # The bounds at one sample size share most of their limits.
def _lower_bound(value_bytes: bytes, count_bytes: bytes, error_rate: float) -> float:
    values, counts = np.frombuffer(value_bytes), np.frombuffer(count_bytes)
    mean = float(values @ counts / counts.sum()) if counts.size else 0.0
    if mean < 1e-100:
        return 0.0
    relative, target = values / mean, margin_in_nats(error_rate)

    def is_refuted(log_share: float) -> bool:
        returns = relative * math.exp(-log_share) - 1
        return bool(np.logaddexp.reduce(np.log1p(_STAKES * returns) @ counts) >= target)

    # Bisect on log(-log(bound / mean)). The result stays on the refuted side, so it rounds down.
    near, far = math.log(1e-12), math.log(200.0)
    if not is_refuted(-math.exp(far)):
        return 0.0
    for _ in range(20):
        middle = (near + far) / 2
        near, far = (near, middle) if is_refuted(-math.exp(middle)) else (middle, far)
    return mean * math.exp(-math.exp(far))


def mean_upper_bound(values: np.ndarray, counts: np.ndarray, *, error_rate: float) -> float:
    """Bound a mean from above, by applying `mean_lower_bound` to the gap below the largest value.

    Guarantee: it ever falls below the true mean with probability at most `error_rate`.
    Assumes: independent draws from one law, and that `values` lists the largest value that the
    variable can take, seen or not.
    """
    largest = float(values.max())
    return largest - mean_lower_bound(largest - values, counts, error_rate=error_rate)


def log_ratio_lower_bound(
    on_a: np.ndarray, on_b: np.ndarray, *, delta: float, error_rate: float
) -> float:
    """Bound log((E on_a − delta) / E on_b) from below, or return 0 if it may be no higher.

    The two values of a draw may depend on each other. The closer they are, the tighter the bound.

    Guarantee: it exceeds both 0 and the true value with probability at most `error_rate`.
    Assumes: independent draws of the two values from one law, and that both lie in [0, 1].
    Source: Waudby-Smith and Ramdas (2024), with a union bound over the bettors. At the true ratio
    r, the return (on_a − r·on_b − delta) / (r + delta) has mean 0 and is at least −1. Log wealth is
    concave in 1 / (r + delta), so a bettor that refutes two ratios refutes all between them.
    """
    target = math.log(_RATIO_STAKES.size / error_rate)

    def refutes(stakes: np.ndarray, log_ratio: float) -> np.ndarray:
        ratio = math.exp(log_ratio)
        returns = (on_a - ratio * on_b - delta) / (ratio + delta)
        return np.log1p(stakes * returns).sum(axis=1) >= target

    stakes = _RATIO_STAKES[refutes(_RATIO_STAKES, 0.0)]
    if not stakes.size:
        return 0.0
    # The result stays on the refuted side, so it rounds down.
    low, high = 0.0, math.log(on_a.sum() / max(on_b.sum(), 1.0))
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if refutes(stakes, middle).any() else (low, middle)
    return low


def margin_in_nats(error_rate: float) -> float:
    """Return the log wealth at which a single bettor refutes a mean.

    After n draws, a limit lies about √(2·margin·variance/n) from the sample mean.
    """
    return math.log(_STAKES.size / error_rate)


class Histogram:
    """A histogram keeps draws of a non-negative variable in fixed memory, for `mean_lower_bound`.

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
        """Return what these draws add to `counts`. No state changes, so any thread may call it."""
        draws = np.minimum(draws, self.values[-1])
        with np.errstate(divide="ignore"):
            steps = np.floor((np.log2(draws) - self._LEAST) * self._STEPS_PER_DOUBLING)
        below = np.clip(steps + 1, 0, self.values.size - 2).astype(int)
        low, high = self.values[below], self.values[below + 1]
        upward = np.clip((draws - low) / (high - low), 0, 1)
        tally = np.bincount(below, 1 - upward, self.values.size).astype(float, copy=False)
        tally[1:] += np.bincount(below, upward, self.values.size - 1)
        return tally
