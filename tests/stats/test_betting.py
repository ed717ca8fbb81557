import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from auditor.stats.betting import (
    Histogram,
    log_ratio_lower_bound,
    mean_lower_bound,
    mean_upper_bound,
)

BIT = np.array([1.0, 0.0])


@pytest.mark.parametrize("runs", [100, 10_000, 10**8])
def test_a_constant_is_bounded_almost_as_well_as_is_possible(runs):
    # A variable that is 0 with probability 1 - best gives these draws with probability 0.01.
    best = 0.01 ** (1 / runs)
    bound = mean_lower_bound(np.array([1.0]), np.array([runs]), error_rate=0.01)
    assert 1 - 2 * (1 - best) < bound <= best


@pytest.mark.parametrize(("hits", "runs"), [(40, 100), (300, 10**6), (10**6, 2 * 10**6)])
def test_a_count_is_bounded_no_tighter_than_clopper_pearson_and_not_much_wider(hits, runs):
    counts, share = np.array([hits, runs - hits]), hits / runs
    low, high = (
        stats.beta.ppf(1e-6, hits, runs - hits + 1),
        stats.beta.isf(1e-6, hits + 1, runs - hits),
    )
    assert share - 1.35 * (share - low) < mean_lower_bound(BIT, counts, error_rate=1e-6) < low
    assert high < mean_upper_bound(BIT, counts, error_rate=1e-6) < share + 1.35 * (high - share)


def test_no_draws_say_nothing():
    assert mean_lower_bound(BIT, np.zeros(2), error_rate=0.1) == 0
    assert mean_upper_bound(BIT, np.zeros(2), error_rate=0.1) == 1


def test_the_error_rate_holds_over_many_looks_at_a_heavy_tail():
    rng, truth, failures = np.random.default_rng(0), math.exp(0.5), 0
    for _ in range(100):
        histogram, bounds = Histogram(), []
        for size in (5, 10, 20, 40, 80, 160):
            histogram.add(rng.lognormal(size=size))
            bounds.append(mean_lower_bound(histogram.values, histogram.counts, error_rate=0.2))
        failures += max(bounds) > truth
        assert bounds[-1] > truth / 2
    assert failures <= 20


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=50))
def test_the_histogram_keeps_the_mean_and_never_raises_the_bound(draws):
    draws, histogram = np.repeat(draws, 20), Histogram()
    histogram.add(draws)
    assert histogram.values @ histogram.counts == pytest.approx(draws.sum(), rel=1e-9, abs=1e-12)
    direct = mean_lower_bound(draws, np.ones(draws.size), error_rate=0.05)
    assert mean_lower_bound(histogram.values, histogram.counts, error_rate=0.05) <= direct * 1.0001


@pytest.mark.parametrize("delta", [0.0, 0.1])
def test_a_ratio_of_paired_means_is_seldom_overstated_and_nearly_reached(delta):
    # The events u < 0.6 and u < 0.4 share their noise.
    truth, rng = np.log((0.6 - delta) / 0.4), np.random.default_rng(0)
    bounds = np.array(
        [
            log_ratio_lower_bound(1.0 * (u < 0.6), 1.0 * (u < 0.4), delta=delta, error_rate=0.1)
            for u in rng.random((300, 2000))
        ]
    )
    assert np.mean(bounds > truth) <= 0.1
    assert np.median(bounds) > 0.65 * truth
