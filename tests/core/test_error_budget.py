"""Every bound spends from one error budget, which cannot be overspent."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from auditor.core.error_budget import ErrorBudget, Overspent


def test_shares_are_of_the_whole_rate_and_bounds_divide_a_share_equally():
    budget = ErrorBudget(0.12)
    assert budget.take(1 / 4, "first").spend(3) == pytest.approx(0.01)
    assert [part.spend() for part in budget.split(3, "others")] == pytest.approx([0.03] * 3)
    assert budget.spent == pytest.approx(0.12)


@pytest.mark.parametrize(
    "second_use",
    [lambda budget: budget.spend(), lambda budget: budget.take(0.5, "more")],
    ids=["spending", "taking"],
)
@pytest.mark.parametrize(
    "first_use",
    [lambda budget: budget.spend(), lambda budget: budget.take(0.6, "most")],
    ids=["spent", "taken"],
)
def test_the_same_share_cannot_be_used_twice(first_use, second_use):
    budget = ErrorBudget(0.1)
    first_use(budget)
    with pytest.raises(Overspent):
        second_use(budget)


def test_a_new_attempt_gets_only_what_the_last_one_did_not_spend():
    budget = ErrorBudget(0.1)
    used, unused = budget.reclaim("an attempt").split(2, "a witness")
    used.spend()
    assert budget.reclaim("another attempt").spend() == pytest.approx(0.05)
    with pytest.raises(Overspent):
        unused.spend()


ACTIONS = st.tuples(st.sampled_from(["take", "spend", "reclaim"]), st.integers(0), st.floats(0, 1))


@given(st.lists(ACTIONS, max_size=40))
def test_no_sequence_of_calls_spends_more_than_the_rate(actions):
    budgets, total = [ErrorBudget(0.1)], 0.0
    for action, place, share in actions:
        budget = budgets[place % len(budgets)]
        with contextlib.suppress(Overspent):
            if action == "spend":
                total += 3 * budget.spend(3)
            else:
                budgets.append(budget.take(share, "") if action == "take" else budget.reclaim(""))
    assert total <= 0.1 * (1 + 1e-12)
    assert budgets[0].spent == pytest.approx(total)


def test_the_tree_shows_the_parts_that_were_spent():
    budget = ErrorBudget(0.1)
    budget.take(0.5, "a result").take(0.4, "counts").spend(4)
    budget.take(0.5, "an exact result")
    assert budget.tree() == "the run: 0.1\n  a result: 0.05\n    counts: 0.02, on 4 bounds"
