"""Gives confidence limits for a mean, a quantile, and a statistic of independent replicates."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, ndtri, stdtrit

# This caps Student's quantile, which is huge for the few replicates of a resampled pair. That
# pair's bound is one of many in a quantile or a spread, which a rare miss does not move. A witness
# has enough replicates not to need the cap.
_MOST_ERRORS = 12.0


class Bounds(NamedTuple):
    """These hold an estimate and its limits, as numbers or arrays. An unknown limit is infinite."""

    lower: np.ndarray
    estimate: np.ndarray
    upper: np.ndarray

    @classmethod
    def of_each(cls, triples: Iterable[Sequence[float]]) -> "Bounds":
        """Stack triples of (lower, estimate, upper) into arrays."""
        return cls(*map(np.array, zip(*triples, strict=True)))


def mean_interval(values: np.ndarray, *, error_rate: float) -> tuple[float, float, float]:
    """Return the lower limit, the sample mean and the upper limit of Student's interval.

    Guarantee: asymptotic; each limit fails with probability `error_rate`.
    Assumes: a finite variance, which the values show.
    Source: Student (1908).
    """
    mean = float(values.mean())
    if values.size < 2 or not math.isfinite(mean):
        return -math.inf, mean, math.inf
    width = -stdtrit(values.size - 1, error_rate) * values.std(ddof=1) / math.sqrt(values.size)
    return mean - float(width), mean, mean + float(width)


def quantile_lower_bound(values: np.ndarray, level: float, *, error_rate: float) -> float:
    """Bound a quantile from below by an order statistic, or by −inf if there are too few values.

    Guarantee: exceeds the `level` quantile with probability at most `error_rate`.
    Assumes: independent values from one law, and a number of them that was fixed beforehand.
    Source: at least `level` of the law lies at or below its quantile, so the count is binomial.
    """
    below = bdtr(np.arange(values.size), values.size, level)
    rank = int(np.searchsorted(below, error_rate, "right"))
    return float(np.sort(values)[rank - 1]) if rank else -math.inf


def jackknife(whole: np.ndarray, left_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a statistic with its bias corrected, and its standard error.

    `left_out` holds the statistic without each replicate in turn, along the first axis.

    Guarantee: asymptotic. The error is infinite if some of the values are finite and others not.
    Assumes: independent replicates from one law, and a statistic that is smooth in them.
    Source: Quenouille (1956) and Tukey (1958).
    """
    count = len(left_out)
    is_finite = np.isfinite(left_out).all(axis=0) & np.isfinite(whole)
    finite = np.where(is_finite, left_out, 0.0)
    bias = (count - 1) * (finite.mean(axis=0) - np.where(is_finite, whole, 0.0))
    is_infinite = (left_out == np.inf).all(axis=0)
    error = np.where(is_finite | is_infinite, finite.std(axis=0) * math.sqrt(count - 1), np.inf)
    return whole - bias, error


def standard_errors(replicates: int, error_rate: float, *, are_draws: bool) -> float:
    """Return the number of standard errors between an estimate and its one-sided limit.

    Replicates are random draws, or shifts of a lattice. A lattice's error is bounded but skewed, so
    it always gets the widest margin.

    Guarantee: asymptotic. With few replicates, `_MOST_ERRORS` lets a limit fail more often than
    `error_rate`. The margin is never under the normal one.
    Source: Student (1908).
    """
    student = -float(stdtrit(max(replicates - 1, 1), error_rate)) if are_draws else math.inf
    return max(min(student, _MOST_ERRORS), -float(ndtri(error_rate)))
