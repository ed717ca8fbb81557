"""Tests whether a loss has changed, from two intervals or from two samples in the same bins.

A table has one row of counts for dataset a and one for b.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import betaln, logsumexp, ndtr, ndtri, xlogy

# A fall is reported only if the loss is estimated at under this share of what it was.
FALL = 0.75
# A loss is called unchanged only if a rise by this share of it would have shown.
RISE = 0.25
# Exact results differ this much between processors, if the model computes in float32.
_RELATIVE_SLACK, _ABSOLUTE_SLACK = 1e-4, 1e-9

# A cut with fewer runs on one of its sides shows too low a μ. If all do, the laws may not overlap.
_LEAST_OVERLAP = 10


def change_between(before: Sequence[float], now: Sequence[float]) -> str:
    """Compare two intervals, and return "rose", "fell", "unchanged" or "not_compared".

    Guarantee: unless an interval misses its loss, a loss that is the same neither "rose" nor
    "fell", and one that rose by the share `RISE` or more is not "unchanged".
    Assumes: both are of one quantity, such as the loss of one frozen pair and event.
    Source: a union bound, so the two may depend on each other in any way.
    """
    if now[0] > before[1] * (1 + _RELATIVE_SLACK) + _ABSOLUTE_SLACK:
        return "rose"
    # An interval with no upper end has no middle.
    was = before[0] if math.isinf(before[1]) else (before[0] + before[1]) / 2
    is_lower = now[1] + _ABSOLUTE_SLACK < before[0]
    if is_lower and (now[0] + now[1]) / 2 < FALL * was:
        return "fell"
    if before[0] == now[0] == math.inf:  # Both are known exactly, and no loss is higher.
        return "unchanged"
    # The slack lets an exact 0 be unchanged, since any rise would have lifted it.
    room = RISE * was + _ABSOLUTE_SLACK
    would_show = (before[1] - before[0]) / 2 + (now[1] - now[0]) / 2 < room
    is_ruled_out = now[1] < (1 + RISE) * before[0] + _ABSOLUTE_SLACK
    return "unchanged" if would_show and is_ruled_out else "not_compared"


class Separation(NamedTuple):
    """A separation is an estimate of the μ of Gaussian DP between the releases on a and on b."""

    # It is positive if the higher bins are likelier on a.
    mu: float
    standard_error: float
    # The two samples barely overlap, so the true μ may be any amount larger.
    is_saturated: bool


def separation(table: np.ndarray, fewest_runs: float = math.inf) -> Separation:
    """Estimate how many standard deviations of the noise lie between the releases on a and b.

    Each cut shows a μ of Gaussian DP, Φ⁻¹(P_a(above)) − Φ⁻¹(P_b(above)). This is their mean,
    weighted by their precision and by the runs beside them. Under Gaussian noise every cut shows
    the same μ, so clipping, rounding, moving or scaling the release leaves it as it is.
    Two tables that are to be compared take the `fewest_runs` of their rows, so that both read
    equally far into the tails.

    Guarantee: asymptotic, and exactly so only if all cuts show the same μ.
    Assumes: independent runs, and bins that were fixed before them.
    Source: the binormal model of a ROC curve, and the delta method.
    """
    runs = table.sum(axis=1, keepdims=True) + 1.0
    below, above = _sides_of_cuts(table)
    chances = (above + 0.5) / runs
    quantiles = ndtri(chances)
    slopes = math.sqrt(2 * math.pi) * np.exp(quantiles**2 / 2)
    variances = slopes**2 * chances * (1 - chances)
    shares = (table + 1 / table.shape[1]) / runs
    weights = (shares[:, 1:] + shares[:, :-1]).sum(axis=0) / np.sqrt(variances.sum(axis=0))
    overlaps = (np.minimum(below, above) / runs).min(axis=0)
    is_crossed = overlaps * min(fewest_runs, runs.min()) >= _LEAST_OVERLAP
    if is_crossed.any():
        weights[~is_crossed] = 0.0
    weights /= weights.sum()
    # The influence function says what one run in each bin adds to the mean.
    influence = np.pad((weights * slopes).cumsum(axis=1), ((0, 0), (1, 0)))
    influence -= (shares * influence).sum(axis=1, keepdims=True)
    return Separation(
        float(weights @ (quantiles[0] - quantiles[1])),
        math.sqrt((shares * influence**2 / runs).sum()),
        not is_crossed.any(),
    )


def moved_apart(table: np.ndarray, mu: float) -> np.ndarray:
    """Return the expected counts if the separation grew by `mu`, with each law moving halfway."""
    runs = table.sum(axis=1, keepdims=True)
    below, above = _sides_of_cuts(table)
    above = runs * ndtr(ndtri(above / (below + above)) + np.array([[mu], [-mu]]) / 2)
    return np.maximum(-np.diff(np.hstack([runs, above, 0 * runs]), axis=1), 0.0)


def laws_differ(before: np.ndarray, now: np.ndarray, *, error_rate: float) -> bool:
    """Test whether two tables come from different laws, on a or on b.

    Guarantee: if the laws are the same, it says so with probability at most `error_rate`, whatever
    rule ended either sample.
    Assumes: all runs are independent, and the bins were fixed before them.
    Source: for one cut, a sample's Jeffreys mixture over its true likelihood is a martingale
    (Robbins 1970), so the two samples' product has a mean of at most 1. The likeliest common chance
    in place of the true one only lowers it (Wasserman, Ramdas and Balakrishnan 2020). Products over
    the datasets and means over the cuts keep that mean, and Markov's inequality does the rest.
    """
    samples = _sides_of_cuts(before), _sides_of_cuts(now)
    mixtures = sum(betaln(below + 0.5, above + 0.5) - betaln(0.5, 0.5) for below, above in samples)
    pooled = np.sum(samples, axis=0)
    likeliest = xlogy(pooled, pooled / np.maximum(pooled.sum(axis=0), 1)).sum(axis=0)
    by_dataset = logsumexp(mixtures - likeliest, axis=1) - math.log(likeliest.shape[1])
    evidence = logsumexp([*by_dataset, by_dataset.sum()]) - math.log(3)
    return bool(evidence >= -math.log(error_rate))


def _sides_of_cuts(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count the runs below and above each cut between two bins."""
    return table.cumsum(axis=1)[:, :-1], table[:, ::-1].cumsum(axis=1)[:, -2::-1]
