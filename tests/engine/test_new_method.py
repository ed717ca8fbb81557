"""A new method is one class, and one line in the pipeline's list."""

import math

import numpy as np
import pytest
from scipy.stats import beta
from support import ONE_BIT, audit, coin

from auditor import PureDP, compare, mechanism
from auditor.core.error_budget import Overspent
from auditor.engine import pipeline
from auditor.errors import NotApplicable
from auditor.job import Finding
from auditor.methods.base import Method
from auditor.spec.datasets import Pair
from auditor.testing import ClaimViolated, assert_private

pytestmark = pytest.mark.usefixtures("unoptimised")
RUNS = 20_000


class CountingOnes(Method):
    """Counts how often a released bit is 1, with Clopper and Pearson's limits."""

    chosen_by = ("auto",)

    def applies(self):
        if not isinstance(self.job.claim, PureDP):
            raise NotApplicable("it bounds only a pure ε")
        return True

    def search(self, error_rate):
        return [Pair(np.ones(1, int), np.zeros(1, int))]

    def confirm(self, witnesses, errors):
        job, (pair,), rate = self.job, witnesses, errors.spend(2)
        on_a, on_b = (job.runner.run(side, job.fresh_seed(), RUNS)[1].sum() for side in pair)
        job.spend(2 * RUNS)
        p, q = beta.ppf(rate, on_a, RUNS - on_a + 1), beta.isf(rate, on_b + 1, RUNS - on_b)
        evidence = {"event": {"description": "release = 1"}}
        limits = math.log(p / q), math.log(on_a / on_b), None
        yield Finding("ones", "finite_sample", *limits, pair, evidence, lambda: (0,) * 12)

    def reconfirm(self, retrial):
        return self.confirm([retrial.witness.pair], retrial.for_event)


def told(data):
    return data[0] ^ coin(0.25)


@pytest.fixture
def listed(monkeypatch):
    return lambda *methods: monkeypatch.setattr(pipeline, "METHODS", [*methods, *pipeline.METHODS])


@pytest.mark.parametrize(("epsilon", "verdict"), [(0.9, "violated"), (math.log(3), "not_refuted")])
def test_it_gives_a_verdict(listed, epsilon, verdict):
    listed(CountingOnes)
    result = audit(told, PureDP(epsilon), ONE_BIT)
    assert (result.method, result.verdict) == ("ones", verdict)
    assert 0.9 < result.lower < math.log(3)


def test_a_comparison_uses_it_where_it_applies(listed):
    listed(CountingOnes)
    # Side by side, the exact KL would give pure ε a better bound than this method's.
    for name, method in ("pure_dp", "ones"), ("kl", "exact"):
        (column,) = compare(mechanism(data=ONE_BIT)(told), only=name).results
        assert column.variants[name].method == method


def test_a_replay_uses_it_on_the_stored_pair(listed):
    listed(CountingOnes)
    private = mechanism(claim=PureDP(0.9), data=ONE_BIT)(told)
    stored = {"event": {"description": "release = 1"}}
    with pytest.raises(ClaimViolated, match=r"\(ones\)"):
        assert_private(private, witness=stored | {"a": [1], "b": [0]})


def test_it_cannot_spend_its_budget_twice(listed):
    class Greedy(CountingOnes):
        def confirm(self, witnesses, errors):
            for _ in range(2):
                yield from super().confirm(witnesses, errors)

    listed(Greedy)
    with pytest.raises(Overspent):
        audit(told, data=ONE_BIT)
