"""Forecasts the limits on P_a and P_b that confirming an event would give.

They only rank events: no guarantee rests on them. `caution` is the number of standard errors
allowed for luck in the search's own runs.
"""

import math
from typing import NamedTuple

import numpy as np

from auditor.spec.claims import Claim


class ConfirmationPlan(NamedTuple):
    """The confirmation that an event is being chosen for."""

    claim: Claim
    runs: float
    margin_in_nats: float
    methods: tuple[str, ...]


def _limits(
    share: np.ndarray, runs: float | np.ndarray, errors: float
) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's interval for a probability."""
    pull = errors**2 / runs
    width = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    low, high = ((share + pull / 2 + sign * width) / (1 + pull) for sign in (-1, 1))
    return low.clip(0, 1), high.clip(0, 1)


def hunches(hits_a: np.ndarray, hits_b: np.ndarray, runs: int) -> np.ndarray:
    """Below any real promise: the clearest difference, and failing that a common event."""
    share = (hits_a + hits_b + 1) / (2 * runs + 2)
    spread = np.sqrt(share * (1 - share))
    return 1e-9 * (np.maximum(hits_a - hits_b, 0) / runs / spread + 1e-3 * spread)


def by_counts(
    hits_a: np.ndarray,
    hits_b: np.ndarray,
    hits_both: np.ndarray,
    runs: int,
    caution: float,
    plan: ConfirmationPlan,
) -> tuple[np.ndarray, np.ndarray]:
    """The runs share their noise, so a ratio is known better than either of its counts."""
    p, trials, only_b = _limits(hits_a / runs, runs, caution)[0], hits_a + 1e-9, hits_b - hits_both
    q = (
        p * _limits(hits_both / trials, trials, caution)[1]
        + (only_b + caution * only_b**0.5) / runs
    )
    errors = math.sqrt(2 * plan.margin_in_nats)
    return _limits(p, plan.runs, errors)[0], _limits(np.minimum(q, 1), plan.runs, errors)[1]


def by_trace(
    hits_b: np.ndarray,
    total: np.ndarray,
    squares: np.ndarray,
    overall: tuple[float, float],
    runs: int,
    caution: float,
    plan: ConfirmationPlan,
) -> tuple[np.ndarray, np.ndarray]:
    """A few weights can agree by luck, so all runs say how often they stray, and how far."""
    strays, variance = overall
    with np.errstate(all="ignore"):
        mean, later = total / hits_b, hits_b * plan.runs / runs
        spread = np.sqrt(
            np.maximum(squares / hits_b / mean**2 - 1, 0) + min(variance, 1) * caution / hits_b
        )
        errors = caution / np.sqrt(hits_b) + np.sqrt(2 * plan.margin_in_nats / later)
        unseen = min(1.0, 20 * strays) * caution / hits_b + plan.margin_in_nats / later
        q = _limits(hits_b / runs, runs, caution)[0]
        return q * mean * np.maximum(1 - spread * errors, 0) / (1 + unseen), q
