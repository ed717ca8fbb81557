"""The mean weight of coupled runs bounds a ratio of probabilities from below."""

import math

import numpy as np
import pytest
from scipy import stats

from auditor import PureDP
from auditor.core.counts import Counts
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Axis, Entry, Event
from auditor.core.trace import Trace

ABOVE_ONE = Event((Axis(Entry(1), np.ones(1)),), np.array([[2]]), np.ones(1))


def cells(values):
    return ABOVE_ONE.cell_of(np.array([0 * values, values]))


def traced(on_b, replayed, weights, error_rate=0.01):
    counts = Counts(PureDP(1), ABOVE_ONE, ErrorBudget(error_rate))
    trace = Trace(counts, ErrorBudget(error_rate))
    counts.add(np.zeros(2), counts.tally(cells(on_b)))
    trace.add(trace.tally(cells(on_b), cells(replayed), weights))
    return trace


def shifted_by_one(law, runs, seed=0, **options):
    """Couple noise on b with the same noise plus 1 on a, so that both give the same release."""
    on_b = law.rvs(size=runs, random_state=seed)
    return traced(on_b, on_b, law.pdf(on_b - 1) / law.pdf(on_b), **options)


def test_the_constant_ratio_in_a_laplace_tail_is_bounded_tightly():
    trace = shifted_by_one(stats.laplace, 10_000)
    assert trace.estimate() == pytest.approx(1)
    assert 0.99 < trace.lower() <= 1


def test_the_error_rate_holds_for_the_varying_ratio_in_a_gaussian_tail():
    truth = math.log(stats.norm.sf(0) / stats.norm.sf(1))
    bounds = [shifted_by_one(stats.norm, 2000, seed, error_rate=0.1).lower() for seed in range(50)]
    assert np.mean(np.array(bounds) > truth) <= 0.1
    assert min(bounds) > 0.7 * truth


def test_a_replay_that_leaves_the_event_counts_for_nothing():
    # Half of the replays stay, each with weight 6, so the ratio is 3.
    on_b, replayed = np.tile([2.0, 2, 0, 0, 0, 0, 0, 0], 500), np.tile([2.0, 0], 2000)
    trace = traced(on_b, replayed, np.full(4000, 6.0))
    assert trace.estimate() == pytest.approx(math.log(3))
    assert trace.lower() < math.log(3)


def test_an_event_that_never_occurs_on_b_shows_no_loss():
    assert traced(np.zeros(100), np.full(100, 2.0), np.full(100, 6.0)).lower() == 0
