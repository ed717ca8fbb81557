"""The public-data reduction (Alon, Bassily and Moran 2019), on the learner of thresholds.

A real record is uniform on [0, 1]. The diluted population gives one with probability p, and else
a dummy, so that a public sample of dummies alone is nearly always the right one.
"""

from typing import NamedTuple

import numpy as np

from auditor.audits.study import Interval, mean_of, repeated, share_of
from auditor.models.semi_private.thresholds import TARGET, learn_threshold

# It is labelled 0 by the target, and by every threshold above it.
DUMMY = 0.0
_REAL_RECORDS = 50


class Reduction(NamedTuple):
    p: float
    n: int
    only_dummies: Interval
    # Excess errors: of the learner on the diluted population, and of the reduced learner, which
    # has no public data, on the real one.
    diluted: Interval
    reduced: Interval
    # The learner with the same number of real records, undiluted.
    undiluted: Interval


def reduce(n_public: int, trials: int, seed: int = 0) -> Reduction:
    rng, p = np.random.default_rng([seed, n_public]), 1 / (100 * n_public)
    n, learn = round(_REAL_RECORDS / p), repeated(learn_threshold, seed)

    def diluted(count: int) -> np.ndarray:
        draws = rng.random((trials, count))
        return np.where(draws < p, draws / p, DUMMY)

    def real_errors(x: np.ndarray, public: np.ndarray) -> np.ndarray:
        return np.abs(learn(x, x >= TARGET, public).clip(0, 1) - TARGET)

    x, public = diluted(n), diluted(n_public)
    undiluted = rng.random((trials, _REAL_RECORDS)), rng.random(public.shape)
    return Reduction(
        p,
        n,
        share_of(np.all(public == DUMMY, axis=1)),
        mean_of(p * real_errors(x, public)),
        mean_of(real_errors(x, np.full_like(public, DUMMY))),
        mean_of(real_errors(*undiluted)),
    )
