import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr

from auditor import ApproxDP, AuditError, KLPrivacy, PureDP, TVPrivacy

laws = st.lists(st.integers(1, 50), min_size=4, max_size=4).map(lambda w: np.array(w) / sum(w))


@given(laws, laws, st.sampled_from([0.0, 0.01, 0.2]))
def test_losses_match_their_definitions_over_all_events(p, q, delta):
    events = [np.array(bits, bool) for bits in itertools.product([0, 1], repeat=4)][1:]
    masses = [(p[event].sum(), q[event].sum()) for event in events]
    logs = np.log(p), np.log(q)
    assert PureDP(1)._loss(*logs) == pytest.approx(
        max(math.log(a / b) for a, b in masses), abs=1e-12
    )
    assert TVPrivacy(0.5)._loss(*logs) == pytest.approx(max(a - b for a, b in masses), abs=1e-12)
    assert KLPrivacy(1)._loss(*logs) == pytest.approx(rel_entr(p, q).sum(), abs=1e-12)
    epsilon = math.log(max(1, *((a - delta) / b for a, b in masses)))
    assert epsilon - 1e-4 <= ApproxDP(1, delta)._loss(*logs) <= epsilon + 1e-12


def test_a_claim_has_slack_of_one_in_a_million():
    assert not PureDP(1)._is_refuted_by(1 + 1e-6)
    assert PureDP(1)._is_refuted_by(1 + 1.01e-6)
    assert not PureDP(0)._is_refuted_by(1e-9)
    assert PureDP(0)._is_refuted_by(2e-9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PureDP(-1), "is -1. Claim a finite value of 0 or more"),
        (lambda: PureDP(math.nan), "is NaN"),
        (lambda: KLPrivacy(math.inf), "finite"),
        (lambda: PureDP("1"), "must be a number"),
        (lambda: ApproxDP(1, 1), "probability"),
        (lambda: ApproxDP(1, -1e-5), "probability"),
        (lambda: TVPrivacy(1), "below 1"),
    ],
)
def test_a_meaningless_claim_is_refused(make, message):
    with pytest.raises(AuditError, match=message):
        make()
