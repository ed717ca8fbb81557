import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

from auditor import ApproxDP, TVPrivacy
from auditor.stats.divergences import rho_limits
from auditor.stats.intervals import jackknife, mean_interval, quantile_lower_bound

laws = st.lists(st.floats(-12, 0), min_size=3, max_size=3).map(lambda x: np.array(x) - logsumexp(x))


@given(laws, laws)
def test_rho_lies_between_its_limits_at_every_order(log_p, log_q):
    orders = 1 + np.geomspace(1e-4, 1e6, 20_000)[:, None]
    moments = logsumexp(orders * log_p + (1 - orders) * log_q, axis=1, keepdims=True)
    densely = max(
        (moments / (orders * (orders - 1))).max(), stats.entropy(np.exp(log_p), np.exp(log_q))
    )
    lower, upper = rho_limits(log_p, log_q)
    assert lower <= densely * (1 + 1e-5) + 1e-9
    assert densely - 1e-8 <= upper <= densely * 1.01 + 1e-6


@given(laws, laws, st.integers(2, 5), st.sampled_from([ApproxDP(1, 0.01), TVPrivacy(0.5)]))
def test_repeated_draws_never_overstate_the_listed_product(log_p, log_q, draws, claim):
    outcomes = np.array(list(itertools.product(range(3), repeat=draws)))
    truth = claim._loss(log_p[outcomes].sum(axis=1), log_q[outcomes].sum(axis=1))
    assert 0.95 * truth - 0.05 <= claim._loss_of_draws(log_p, log_q, draws) <= truth + 1e-9


def test_the_mean_interval_is_students():
    values = np.random.default_rng(0).normal(size=9)
    expected = stats.t.interval(0.9, 8, values.mean(), stats.sem(values))
    assert mean_interval(values, error_rate=0.05)[::2] == pytest.approx(expected)


@given(st.integers(1, 400), st.floats(0.05, 0.99), st.sampled_from([0.1, 1e-7]))
def test_the_quantile_bound_takes_the_highest_rank_that_is_safe(count, level, error_rate):
    bound = quantile_lower_bound(np.arange(1.0, count + 1), level, error_rate=error_rate)
    rank = 0 if bound == -math.inf else int(bound)
    # The k-th smallest of uniform values has a beta law.
    exceeds = [
        stats.beta.sf(level, k, count - k + 1) if 0 < k <= count else k > 0
        for k in (rank, rank + 1)
    ]
    assert exceeds[0] <= error_rate * (1 + 1e-9)
    assert exceeds[1] > error_rate * (1 - 1e-9)


def test_the_jackknife_gives_the_unbiased_variance_and_a_means_error():
    values = np.random.default_rng(0).normal(size=12)
    others = np.array([np.delete(values, k) for k in range(12)])
    assert jackknife(values.var(), others.var(axis=1))[0] == pytest.approx(values.var(ddof=1))
    assert jackknife(values.mean(), others.mean(axis=1))[1] == pytest.approx(stats.sem(values))
