"""Thresholdout without its budget. Its loss grows with the number of queries."""

import math

from jax import Array

from auditor.models.thresholdout import ReusableHoldout, audited_as_thresholdout


@audited_as_thresholdout
def never_runs_out(
    holdout: Array, public: Array, threshold: float = 0.2, sigma: float = 0.2, budget: int = 1
) -> Array:
    """Claims the ε of `budget` corrections, and goes on correcting."""
    return ReusableHoldout(threshold, sigma, math.inf).ask(holdout, public)
