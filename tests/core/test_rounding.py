"""Values are merged only where the arithmetic that made them could have rounded them apart."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from auditor.core.rounding import GuessedRounding, MeasuredRounding, Tolerance, clusters

SPACING = 2.0**-52


def cluster_sizes(values):
    values = np.array(values, float)
    return clusters(values, GuessedRounding(SPACING, 1.0).of(values)).counts.tolist()


@given(st.lists(st.floats(0.01, 1), min_size=2, max_size=200))
def test_the_order_of_a_sum_does_not_make_a_new_output(terms):
    sums = [np.cumsum(terms)[-1], np.cumsum(terms[::-1])[-1], math.fsum(terms)]
    assert cluster_sizes(sums) == [3]


def test_values_that_differ_by_more_than_rounding_stay_apart():
    assert cluster_sizes([0.1 + 0.2, 0.3, 0.300001, np.nan, np.inf]) == [2, 1]


def test_large_whole_numbers_stay_apart():
    assert cluster_sizes([2**45, 2**45 + 1]) == [1, 1]


def test_a_sentinel_does_not_merge_the_values_beside_it():
    assert cluster_sizes([0.1, 0.2, *[1e20] * 8]) == [1, 1, 8]


def test_a_cluster_is_a_chain_of_values_within_three_tolerances():
    found = clusters(np.array([9.0, 0.0, 2.0, 5.0]), Tolerance(relative=0.0, absolute=1.0))
    assert [part.tolist() for part in found] == [[0, 9], [5, 9], [3, 1]]


@pytest.mark.parametrize("seed", range(5))
def test_measured_errors_cover_the_runs_that_they_were_fitted_to(seed):
    rng = np.random.default_rng(seed)
    values = rng.lognormal(0, 5, (3, 100))
    errors = SPACING * (values * rng.uniform(0, 10, values.shape) + rng.random(values.shape))
    assert np.all(MeasuredRounding([(values, errors)], SPACING).errors(values) >= errors)
