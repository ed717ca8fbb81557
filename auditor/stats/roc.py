"""Tests a trade-off curve at one point of the ROC curve of two independent samples."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, betaincinv, ndtr

from auditor.stats.one_run import Curve

# The integral is summed between these quantiles, which overstates it by a few percent.
_LEVELS = np.concatenate([[0.0], ndtr(np.arange(-9, 3, 0.025))])
_MASSES = np.diff(_LEVELS, append=1.0)


class Cut(NamedTuple):
    """Above a cut lie `hits` of the `positives` from P, and `false` of the `negatives` from Q."""

    positives: int
    negatives: int
    hits: int
    false: int


def cut_p_value(cut: Cut, curve: Curve) -> float:
    """Bound from above the chance that so many hits come before more false ones.

    The share of P above the last hit is an order statistic of uniform draws. Given that share, the
    curve bounds the share of Q from below, and the count of false ones is binomial.

    Guarantee: finite-sample, and it is attained by laws that lie on the curve.
    Assumes: independent draws, no ties, and that `false` or `hits + false` was fixed beforehand.
    Source: the law of order statistics, as in precedence tests (Nelson 1963).
    """
    if cut.hits == 0 or cut.false >= cut.negatives:
        return 1.0
    least = np.clip(list(map(curve, _shares(cut.hits, cut.positives))), 0, 1)
    return float(_MASSES @ bdtr(cut.false, cut.negatives, least))


@lru_cache(maxsize=512)
def _shares(hits: int, positives: int) -> list[float]:
    shares = betaincinv(hits, positives - hits + 1, _LEVELS)
    return np.nan_to_num(shares).clip(1e-300, 1 - 1e-12).tolist()
