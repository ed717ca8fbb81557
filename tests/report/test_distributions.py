"""Tests the data behind a result's figures against distributions known in closed form."""

import math

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from dp_accounting.gaussian_mechanism import get_epsilon_gaussian
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import ONE_BIT, audit, coin, laplace, normal

from auditor import (
    ZCDP,
    ApproxDP,
    GaussianDP,
    KLPrivacy,
    Pairs,
    PureDP,
    Queries,
    Real,
    Records,
    RenyiDP,
    TVPrivacy,
    black_box,
    check,
)
from auditor.core.rounding import Tolerance
from auditor.methods.histograms import Masses, of_numbers
from auditor.report.bound_charts import implied_epsilons
from auditor.report.files import schema_error
from auditor.report.model import to_jsonable

pytestmark = pytest.mark.usefixtures("unoptimised")
ZERO_OR_ONE = Pairs(([0.0], [1.0]))


def masses(parts):
    return np.array([[each.a, each.b] for each in parts])


def in_event(found):
    return masses([each for each in found.bins + found.outcomes if each.in_event]).sum(axis=0)


def expected(result, law_of):
    """Return each bin's masses, computed from the tail that has more digits there."""
    low, high = np.array([[each.low, each.high] for each in result.distributions.bins]).T
    laws = (law_of(result.witness[side]) for side in "ab")
    return np.column_stack(
        [
            np.where(x.cdf(high) < 0.5, x.cdf(high) - x.cdf(low), x.sf(low) - x.sf(high))
            for x in laws
        ]
    )


def of_witness(result):
    return [result.witness.probability_a, result.witness.probability_b]


def test_counted_bins_follow_the_laplace_law_and_the_shade_is_the_witness():
    def model(data):
        return data[0] + laplace(0.5)

    result, again = (audit(model, data=ZERO_OR_ONE, samples=200_000, jobs=n) for n in (1, 2))
    found = result.distributions
    assert (found.source, found.axis, found.outcomes) == ("counted", "release", [])
    truth = expected(result, lambda data: stats.laplace(data[0], 0.5))
    # This allows five standard errors, since the smaller side has at least 10,000 runs.
    assert np.all(np.abs(masses(found.bins) - truth) < 5 * np.sqrt(truth / 10_000))
    assert in_event(found) == pytest.approx(of_witness(result), rel=1e-5)
    (edge,) = result.witness.event.axes[0]["edges"]
    assert edge in [each.high for each in found.bins]

    runs = [look.samples for look in result.progress]
    assert len(runs) > 3
    assert runs == sorted(set(runs))
    assert runs[0] < 100 < runs[-1] <= result.samples
    lowers = [look.lower for look in result.progress]
    assert 0 == lowers[0] <= max(lowers) <= 2
    assert lowers[-1] == result.lower
    assert (again.distributions, again.progress) == (found, result.progress)
    assert schema_error(to_jsonable(result), "result") is None


def test_integrated_bins_follow_the_gaussian_law_far_into_the_tail():
    result = audit(lambda data: data[0] + normal(), ApproxDP(1, 1e-10), ZERO_OR_ONE)
    found = result.distributions
    truth = expected(result, lambda data: stats.norm(data[0]))
    assert masses(found.bins) == pytest.approx(truth, rel=1e-4, abs=0)
    assert in_event(found) == pytest.approx(of_witness(result), rel=1e-5, abs=0)
    assert sum(each.in_event and math.isfinite(each.high - each.low) for each in found.bins) > 2
    assert result.progress == []


def test_a_tilted_event_is_drawn_from_the_law_of_its_sum():
    class TwoLaplaces(stats.rv_continuous):
        def _sf(self, x):
            tail = (2 + np.abs(x)) * np.exp(-np.abs(x)) / 4
            return np.where(x > 0, tail, 1 - tail)

        def _cdf(self, x):
            return self._sf(-x)

    def model(data):
        return data[0] + laplace(shape=(2,)).sum()

    result = audit(model, ApproxDP(0.5, 1e-9), ZERO_OR_ONE, samples=40_000)
    assert "tilt" in result.witness
    truth = expected(result, lambda data: TwoLaplaces()(data[0]))
    assert masses(result.distributions.bins) == pytest.approx(truth, rel=0.01, abs=0)
    assert in_event(result.distributions) == pytest.approx(of_witness(result), rel=0.1, abs=0)


def test_a_gaussian_baseline_is_drawn_along_its_log_likelihood_ratio():
    def model(data):
        return coin(0.5) * data[0] + normal()

    result = audit(model, ApproxDP(1, 1e-6), Records(Real(0, 1), n=1), samples=40_000)
    found = result.distributions
    assert found.source == "weighted"
    assert in_event(found) == pytest.approx(of_witness(result), rel=0.01, abs=0)
    seen = [each for each in found.bins[1:-1] if each.a > 0.05 or (each.in_event and each.b > 1e-8)]
    assert len(seen) > 3
    # On such an axis, a's mass is b's times the exponential of the place.
    assert all(each.low - 0.5 < math.log(each.a / each.b) < each.high + 0.5 for each in seen)


def test_listed_outcomes_are_named_and_the_rest_are_summed():
    def model(data):
        return data[0] ^ coin(0.25, (4,))

    result = audit(model, PureDP(5), ONE_BIT)
    outcomes, bit = result.distributions.outcomes, result.witness.a[0]
    assert outcomes[0] == {
        "label": f"release = {[bit] * 4}",
        "a": pytest.approx(0.75**4, rel=1e-5),
        "b": pytest.approx(0.25**4, rel=1e-5),
        "in_event": True,
    }
    assert (len(outcomes), outcomes[-1].label) == (8, "all other outputs")
    assert masses(outcomes).sum(axis=0) == pytest.approx(1, abs=1e-5)


def test_a_black_box_shows_its_atoms_and_nan_beside_its_density():
    @black_box(claim=PureDP(1), data=ZERO_OR_ONE)
    def box(data, rng):
        value = data[0] + rng.logistic()
        return math.nan if value > 3 else max(value, 0.0)

    (result,) = check(box, samples=8000, jobs=1).results
    assert result.samples <= 8000
    outcomes = {each.label: [each.a, each.b] for each in result.distributions.outcomes}
    laws = [stats.logistic(result.witness[side][0]) for side in "ab"]
    assert outcomes == {
        "release = 0": pytest.approx([law.cdf(0) for law in laws], abs=0.05),
        "release is NaN or missing": pytest.approx([law.sf(3) for law in laws], abs=0.05),
    }
    assert 0 <= result.distributions.bins[0].low < result.distributions.bins[-1].high <= 3


def test_a_posterior_is_drawn_along_its_latent():
    def model(data):
        p = numpyro.sample("p", dist.Beta(4.0, 4.0))
        numpyro.sample("x", dist.Bernoulli(p), obs=data)

    result = audit(model, TVPrivacy(0.1), Pairs(([0, 0], [0, 1])))
    truth = expected(result, lambda data: stats.beta(4 + sum(data), 6 - sum(data)))
    assert result.distributions.axis == "p"
    assert masses(result.distributions.bins) == pytest.approx(truth, abs=0.003)
    assert in_event(result.distributions) == pytest.approx(of_witness(result), abs=0.003)


def test_one_run_shows_the_guesses_that_were_counted():
    def model(data):
        return data + normal(0.5, (1000,))

    data = Queries(1000, low=0, high=1, norm="l1")
    result = audit(model, GaussianDP(1), data, method="one-run", confidence=0.9)
    guessed = [each for each in result.distributions.bins if each.in_event]
    right = sum(each.a if each.low > 0 else each.b for each in guessed)
    # Heads and tails are each about half of the canaries.
    assert right / masses(guessed).sum() == pytest.approx(
        result.witness.correct / result.witness.guesses, abs=0.01
    )
    assert masses(guessed).sum() / 2 == pytest.approx(result.witness.guesses / 1000, rel=0.05)


def test_a_wide_lattice_gives_even_bars():
    values = np.arange(1000) / 10
    flat = np.full(values.size, 1 / values.size)
    found = of_numbers(
        "x", values, Masses(flat, flat, values > 71), Tolerance(0, 0), is_listed=True
    )
    densities = [each.a / (each.high - each.low) for each in found.bins[1:-1]]
    assert densities == pytest.approx([0.01] * len(densities))
    assert min(each.low for each in found.bins if each.in_event) == pytest.approx(71.05)


@settings(max_examples=80)
@given(
    st.lists(st.floats(), min_size=1, max_size=80), st.floats(), st.integers(1, 5), st.booleans()
)
def test_any_numbers_keep_their_mass_in_a_few_bins(numbers, cut, repeats, is_listed):
    values = np.repeat(numbers, repeats)
    even = np.full(values.size, 1 / values.size)
    given = Masses(even, np.eye(1, values.size)[0], values > cut)
    found = of_numbers("x", values, given, Tolerance(1e-11, 1e-300), is_listed=is_listed)
    assert masses(found.bins + found.outcomes).sum(axis=0) == pytest.approx(1, abs=1e-4)
    inside = sum(each.a for each in found.bins + found.outcomes if each.in_event)
    assert inside == pytest.approx(np.mean(values > cut), abs=1e-4)
    assert len(found.bins) < 100
    assert len(found.outcomes) <= 8


DELTAS = [1e-12, 1e-8, 1e-5, 1e-3, 0.1]


def test_a_gaussian_claim_implies_the_gaussian_curve():
    truth = [get_epsilon_gaussian(1.0, delta) for delta in DELTAS]
    assert implied_epsilons(GaussianDP(1), [0, *DELTAS]) == pytest.approx([math.inf, *truth], 1e-3)


def test_a_pure_claim_implies_the_curve_of_randomized_response():
    truth = [math.log(math.e - delta * (1 + math.e)) for delta in [0, *DELTAS]]
    assert implied_epsilons(PureDP(1), [0, *DELTAS]) == pytest.approx(truth, rel=0.005)


def test_a_claim_sets_no_limit_below_its_delta():
    assert implied_epsilons(ApproxDP(2, 1e-5), [0, 9e-6, 1e-5]) == pytest.approx(
        [math.inf] * 2 + [2]
    )
    assert implied_epsilons(TVPrivacy(0.05), [0.04, 0.05]) == pytest.approx([math.inf, 0], abs=1e-6)


@pytest.mark.parametrize("claim", [ZCDP(0.5), RenyiDP(4, 2), KLPrivacy(0.5)], ids=repr)
def test_a_divergence_allows_the_gaussian_that_meets_it(claim):
    found = implied_epsilons(claim, DELTAS)
    assert np.all(found >= [get_epsilon_gaussian(1.0, delta) for delta in DELTAS])
    if isinstance(claim, ZCDP):  # Bun and Steinke's conversion is looser than the best one.
        assert np.all(found < 0.5 + np.sqrt(-2 * np.log(DELTAS)))
