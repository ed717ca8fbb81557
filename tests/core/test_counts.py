"""Counts of a frozen event bound its loss, at the error rate that they were given."""

import math

import numpy as np
import pytest
from scipy import stats

from auditor import KLPrivacy, PureDP
from auditor.core.counts import DELTAS, Counts, NestedEvents, curve_of
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Axis, Entry, Event

# Bins 1, 2 and 3 hold the releases 0, 1 and 2.
AXIS = Axis(Entry(1), np.array([0.5, 1.5]))
IS_ONE = Event((AXIS,), np.array([[2]]), np.ones(1))


def counted(hits_a, hits_b, runs, error_rate=0.04, **options):
    counts = Counts(PureDP(1), IS_ONE, ErrorBudget(error_rate), **options)
    counts.add(np.array([hits_a, runs - hits_a]), np.array([hits_b, runs - hits_b]))
    return counts


def test_the_bounds_lie_a_little_outside_those_of_clopper_and_pearson():
    counts = counted(6000, 2000, 10_000)
    # Each of the four limits has a quarter of the error rate.
    lower = math.log(stats.beta.ppf(0.01, 6000, 4001) / stats.beta.isf(0.01, 2001, 8000))
    upper = math.log(stats.beta.isf(0.01, 6001, 4000) / stats.beta.ppf(0.01, 2000, 8001))
    assert counts.estimate() == pytest.approx(math.log(3))
    assert lower - 0.06 < counts.lower() < lower
    assert upper < counts.upper() < upper + 0.06


@pytest.mark.parametrize("is_joint", [False, True])
def test_the_error_rate_holds_over_many_looks(is_joint):
    rng, failures = np.random.default_rng(0), 0
    for _ in range(30):
        counts, bounds = counted(0, 0, 0, error_rate=0.4, is_joint=is_joint), []
        for runs in (30, 300, 3000):
            counts.add(rng.multinomial(runs, [0.6, 0.4]), rng.multinomial(runs, [0.2, 0.8]))
            bounds.append(counts.lower())
        failures += max(bounds) > math.log(3)
        assert bounds[-1] > 0.8 * math.log(3)
    assert failures <= 0.2 * 30


def test_a_joint_region_is_tighter_than_two_separate_limits():
    separate, joint = (counted(600, 200, 1000, 1e-4, is_joint=each) for each in (False, True))
    assert separate.lower() < joint.lower() < math.log(3)


def test_the_detectable_loss_is_near_the_limit_for_perfect_separation():
    # With all hits on a and none on b, the exact limits solve p**runs = (1 - q)**runs = 0.01.
    p = 0.01 ** (1 / 1000)
    best = math.log(p / (1 - p))
    assert best - math.log(2) < counted(500, 500, 1000).detectable_loss() < best


def test_the_log_likelihood_ratio_as_a_score_estimates_the_kl_divergence():
    p, q = np.array([0.5, 0.3, 0.2]), np.array([0.2, 0.6, 0.2])
    score = Event((AXIS,), np.array([[1], [2]]), np.log(p / q)[:2])
    counts = Counts(KLPrivacy(1), score, ErrorBudget(0.01))
    counts.add(1e6 * p, 1e6 * q)
    assert counts.estimate() == pytest.approx(stats.entropy(p, q))
    assert 0.95 * stats.entropy(p, q) < counts.lower() < stats.entropy(p, q)
    assert counts.upper() is None


def test_nested_events_bracket_the_probability_of_each_tail():
    nested = NestedEvents(Event((AXIS,), np.array([[2], [3]]), np.array([1, 2])), ErrorBudget(0.01))
    a, b = (np.repeat([0.0, 1, 2], n) for n in ([2000, 3000, 5000], [7000, 2000, 1000]))
    nested.add(nested.cells(np.array([0 * a, a]), np.array([0 * b, b])))
    for [(low, high)], p, q in zip(nested.limits(), (0.8, 0.5), (0.3, 0.1), strict=True):
        assert p - 0.03 < low < p
        assert q < high < q + 0.03


def test_the_curve_takes_the_best_event_at_each_delta():
    corners = [(0.8, 0.3), (0.02, 0.001)]
    expected = [math.log(max((p - delta) / q for p, q in corners)) for delta in DELTAS]
    # A claim gives its δ a relative slack of a millionth.
    assert curve_of([[corner] for corner in corners]) == pytest.approx(expected, rel=1e-5)


def test_the_curve_takes_the_worst_corner_of_an_event():
    assert curve_of([[(0.8, 0.2), (0.6, 0.2)]])[0] == pytest.approx(math.log(3))
