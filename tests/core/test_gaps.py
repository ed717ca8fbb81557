import math

import numpy as np
import pytest
from scipy import stats
from support import GAUSSIAN_KL, LAPLACE_KL, ONE_BIT, audit, laplace, normal

from auditor import ZCDP, KLPrivacy, RenyiDP
from auditor.core.error_budget import ErrorBudget
from auditor.core.gaps import Gaps

P, Q = np.array([0.2, 0.3, 0.5]), np.array([0.5, 0.3, 0.2])
TRUTHS = [
    (KLPrivacy(0), stats.entropy(P, Q)),
    (RenyiDP(2, 0), math.log(np.sum(P**2 / Q))),
    (RenyiDP(4, 0), math.log(np.sum(P**4 / Q**3)) / 3),
]


def lower(claim, scores, on_a, on_b):
    gaps = Gaps(claim, scores, ErrorBudget(0.1))
    gaps.add(gaps.tally(np.searchsorted(P.cumsum(), on_a), np.searchsorted(Q.cumsum(), on_b)))
    return gaps.lower()


@pytest.mark.parametrize(("claim", "truth"), TRUTHS)
def test_the_true_log_ratios_reach_the_divergence_and_no_scores_pass_it(claim, truth):
    evenly = (np.arange(400_000) + 0.5) / 400_000
    assert 0.97 * truth < lower(claim, np.log(P / Q), evenly, evenly) < truth
    for scores in np.random.default_rng(0).normal(size=(10, 3)):
        assert lower(claim, scores, evenly, evenly) < truth


def test_a_vast_order_does_not_overflow():
    evenly = (np.arange(1000) + 0.5) / 1000
    assert 0 <= lower(RenyiDP(1e4, 0), np.log(P / Q), evenly, evenly) < math.log(2.5)


@pytest.mark.parametrize("pairing", [lambda u: u, lambda u: 1 - u], ids=["common", "opposed"])
def test_it_holds_however_the_two_runs_depend_on_each_other(pairing):
    claim, truth = TRUTHS[0]
    noise = np.random.default_rng(0).random((200, 500))
    assert np.mean([lower(claim, np.log(P / Q), u, pairing(u)) > truth for u in noise]) <= 0.1


@pytest.mark.parametrize(
    ("noise", "claim"),
    [
        (laplace, KLPrivacy(LAPLACE_KL)),
        (laplace, RenyiDP(2, math.log(2 / 3 * math.e + math.exp(-2) / 3))),
        (normal, ZCDP(GAUSSIAN_KL)),
    ],
)
def test_an_audit_by_runs_reaches_nine_tenths_of_the_truth(noise, claim):
    result = audit(lambda bits: bits.sum() + noise(), claim, ONE_BIT, 200_000, method="counts")
    assert result.verdict == "not_refuted"
    assert result.lower > 0.9 * result.claimed
