"""Tests the true loss that the benchmark gives for DP-SGD's final weights."""

import math

import numpy as np
import pytest
from scipy import optimize, stats

from auditor.audits.training import final_epsilon


def test_the_final_weights_lose_what_the_best_threshold_shows():
    # The likelihood ratio rises with the weight, so the best event is a threshold on it.
    counts, spread = np.arange(51), math.sqrt(50)

    def shown(threshold):
        with_record = stats.binom.pmf(counts, 50, 0.1) @ stats.norm.sf(threshold, counts, spread)
        return math.log((with_record - 1e-5) / stats.norm.sf(threshold, 0, spread))

    best = -optimize.minimize_scalar(lambda at: -shown(at), bounds=(0, 36)).fun
    assert best == pytest.approx(3.8825, abs=5e-5)
    assert final_epsilon(0.1, 1.0, 50) == pytest.approx(best, abs=2e-4)


def test_with_full_batches_they_are_one_gaussian_mechanism():
    # A Gaussian mechanism with μ = 1/3.7306 has ε = 1 at this δ.
    assert final_epsilon(1.0, 3 * 3.7306, 9) == pytest.approx(1, abs=1e-3)
