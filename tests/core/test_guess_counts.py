"""The plan of a one-run audit keeps to its error rate, and says when it cannot succeed."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from auditor import ApproxDP, PureDP
from auditor.core.error_budget import ErrorBudget
from auditor.core.guess_counts import planned_tallies, shortfall


@settings(max_examples=25)
@given(st.integers(1, 10_000), st.floats(1e-6, 0.5))
def test_the_planned_tests_keep_to_the_canaries_and_the_error_rate(canaries, error_rate):
    plan = planned_tallies(PureDP(1), canaries, ErrorBudget(error_rate))
    assert sum(tally.error_rate for tally in plan) <= error_rate * (1 + 1e-12)
    assert all(1 <= tally.correct == tally.guesses <= canaries for tally in plan)


def test_the_plan_shares_out_the_error_rate_and_forecasts_the_published_guesses():
    plan = planned_tallies(ApproxDP(4.3771781, 1e-5), 100_000, ErrorBudget(0.05))
    assert sum(tally.error_rate for tally in plan) == pytest.approx(0.05)
    assert plan[0].guesses == pytest.approx(1510, rel=0.15)


@pytest.mark.parametrize("epsilon", [0.5, 1, 3])
def test_canaries_are_too_few_while_randomized_response_often_gets_all_right(epsilon):
    # The main test has nine tenths of the error rate.
    enough = math.ceil(math.log(0.9 * 0.01) / math.log(expit(epsilon)))
    assert shortfall(PureDP(epsilon), enough, ErrorBudget(0.01)) is None
    reason = shortfall(PureDP(epsilon), enough - 1, ErrorBudget(0.01))
    assert f"room for {enough - 1} canaries" in reason
    assert "--confidence 0.95 would work" in reason


def test_a_delta_above_the_error_rate_is_named_as_the_cause():
    assert "δ = 0.1 alone uses up" in shortfall(ApproxDP(1, 0.1), 1000, ErrorBudget(0.01))
