import math

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from scipy import integrate, stats

from auditor import AuditError, check
from auditor.audits.study import repeated
from auditor.models.broken.thresholdout import never_runs_out
from auditor.models.thresholdout import ReusableHoldout, epsilon_of, thresholdout

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")


def chance_of_a_late_correction(early_gap, last_gap, queries, threshold=0.2, sigma=0.2):
    """That only the last of the queries is found to overfit."""

    def density(noise):
        test = stats.laplace(threshold + noise, 4 * sigma)
        passes = test.sf(early_gap) ** (queries - 1)
        return stats.laplace.pdf(noise, scale=2 * sigma) * passes * test.cdf(last_gap)

    noises = np.linspace(-60 * sigma, 60 * sigma, 24_001)
    return integrate.trapezoid(density(noises), noises)


def test_the_answers_follow_the_stated_noise():
    runs, holdout, training = 30_000, np.array([[0.9, 0.9, 0.3]]), np.zeros((1, 3))
    answers = repeated(lambda _: thresholdout(holdout, training))(np.zeros(runs))
    is_late = np.all(answers[:, :2] == 0, axis=1) & (answers[:, 2] != 0)
    assert (
        stats.binomtest(is_late.sum(), runs, chance_of_a_late_correction(0.9, 0.3, 3)).pvalue > 1e-4
    )
    assert stats.kstest(answers[is_late, 2], stats.laplace(0.3, 0.2).cdf).pvalue > 1e-4


@pytest.mark.parametrize(("queries", "share"), [(6, 0.99), (20, 0.9999)])
def test_the_claim_is_all_but_attained(queries, share):
    # One of 10 records lowers the early gaps and raises the last. The last answer is then high.
    on_a = chance_of_a_late_correction(0.9, 0.1, queries)
    on_b = chance_of_a_late_correction(1.0, 0.0, queries)
    loss = math.log(on_a / on_b) + 0.1 / 0.2
    assert share < loss / epsilon_of(budget=1, sigma=0.2, n=10) < 1 + 1e-6


@pytest.mark.parametrize(
    ("model", "verdict"), [(thresholdout, "not_refuted"), (never_runs_out, "violated")]
)
def test_only_the_twin_without_a_budget_is_caught(model, verdict):
    (result,) = check(model, samples=200_000, method="counts").results
    assert result.verdict == verdict


def test_rounds_share_one_budget_and_values_are_held_to_their_range():
    def two_rounds(values):
        holdout = ReusableHoldout(threshold=0.1, sigma=1e-6, budget=3)
        return jnp.stack([holdout.ask(values, np.zeros((2, 3))) for _ in range(2)])

    (answers,) = repeated(two_rounds)(np.array([[[9.0, 0.1, np.nan], [0.0, 0.0, 0.6]]]))
    np.testing.assert_allclose(answers, [[0.5, 0, 0.3], [0.5, np.nan, np.nan]], atol=1e-4)


@pytest.mark.parametrize(
    ("shape", "params", "message"),
    [
        ((4, 2), {}, "a column for each query"),
        ((0, 3), {}, "a row for each record"),
        ((4, 3), {"sigma": 0}, "sigma must be positive"),
        ((4, 3), {"budget": 0.5}, "budget must be a whole number"),
    ],
)
def test_bad_input_is_refused(shape, params, message):
    with pytest.raises(AuditError, match=message):
        numpyro.handlers.seed(thresholdout, 0)(np.zeros(shape), np.zeros((4, 3)), **params)
