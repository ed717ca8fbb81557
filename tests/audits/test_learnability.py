import itertools
import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from support import UNIT, coin, laplace

from auditor import AuditError, Integer, Real, Records, black_box, compare, group, mechanism

pytestmark = pytest.mark.usefixtures("unoptimised")

BIT = Integer(0, 1)


def measured(model, *only, samples=None):
    return compare(model, only=only, samples=samples, confidence=0.999).results[0]


def squared(release, record):
    return (release - record) ** 2


def exponential_mechanism(table, chances, n, gamma):
    @mechanism(
        data=Records(Integer(0, 2), n),
        population=dist.Categorical(jnp.array(chances)),
        loss=lambda h, z: jnp.asarray(table)[h, z],
    )
    def learner(data):
        scores = jnp.asarray(table)[:, data].sum(axis=1)
        return numpyro.sample("h", dist.Categorical(logits=-gamma * scores))

    return learner


@settings(max_examples=3, derandomize=True, deadline=None)
@given(st.integers(0, 1000))
def test_a_finite_learner_is_measured_exactly(seed):
    rng, n, gamma = np.random.default_rng(seed), 3, 1.5
    table, chances = rng.random((4, 3)), rng.dirichlet(np.ones(3))
    datasets = np.array(list(itertools.product(range(3), repeat=n)))
    weights, fits = chances[datasets].prod(axis=1), table[:, datasets].mean(axis=2).T
    laws = softmax(-gamma * n * fits, axis=1)
    expected, ratios = laws @ table, np.log(laws / (weights @ laws))
    are_near = (datasets[:, None] != datasets).sum(axis=2) == 1

    found = measured(exponential_mechanism(table, chances, n, gamma), "learning", "information")
    truths = {
        "stability": (expected[:, None] - expected)[are_near].max(),
        "excess_empirical_risk": weights @ ((laws * fits).sum(axis=1) - fits.min(axis=1)),
        "mutual_information": weights @ (laws * ratios).sum(axis=1),
        "max_information": ratios.max(),
    }
    for name, truth in truths.items():
        entry = found._entries[name]
        assert (entry.lower, entry.upper) == pytest.approx((truth, truth)), name
    assert found.learning.stability.scope == "domain"
    assert "unavailable" in found.variants.pure_dp


def assert_just_under(entry, truth, share):
    assert share * truth < entry.lower <= truth
    assert entry.estimate == pytest.approx(truth, rel=1 - share)


def test_a_noisy_mean_has_its_closed_forms():
    stated = {"data": UNIT, "population": dist.Uniform(0, 1), "loss": squared}

    def model(data):
        return data.mean() + laplace(0.1)

    found = measured(mechanism(**stated)(model), "learning", "information")
    # The mean moves from 0.8 to 1, seen from the record 0; the excess is the noise's variance.
    assert_just_under(found.learning.stability, 1 - 0.8**2, 0.99)
    assert (
        abs(found.learning.stability.witness.record - np.mean(found.learning.stability.witness.a))
        == 1
    )
    assert_just_under(found.learning.excess_empirical_risk, 0.02, 0.8)
    assert found.learning.excess_empirical_risk.upper is None
    assert "can be listed" in found.information.mutual_information.unavailable


def test_only_erm_shows_the_excess_of_a_learner_that_ignores_the_data():
    stated = {"data": UNIT, "population": dist.Uniform(0, 1), "loss": squared}

    def model(data):
        return 0 * data.mean()

    alone, against = (
        measured(mechanism(erm=erm, **stated)(model), "learning").learning
        for erm in (None, np.mean)
    )
    assert alone.stability.estimate == alone.excess_empirical_risk.estimate == 0
    assert "Give erm=" in alone.excess_empirical_risk.notes[0]
    # The mean square of the mean of five uniform numbers.
    assert (
        against.excess_empirical_risk.lower < 1 / 4 + 1 / 60 < against.excess_empirical_risk.upper
    )
    with pytest.raises(AuditError, match="in the form of the release"):
        measured(mechanism(erm=lambda data: data, **stated)(model), "excess_empirical_risk")


def test_a_posterior_has_its_closed_forms():
    @mechanism(data=UNIT, population=dist.Uniform(0, 1), loss=squared, erm=lambda data: data.mean())
    def model(data):
        mean = numpyro.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.factor("fit", -2 * squared(mean, data).sum())
        return mean

    found = measured(model, "learning").learning
    assert found.stability.estimate == pytest.approx(1 - 0.8**2, rel=0.01)
    assert found.excess_empirical_risk.estimate == pytest.approx(1 / 20, rel=0.02)


def test_a_black_box_with_a_plain_loss_is_measured():
    @black_box(
        data=Records(Real(0, 1), 4), loss=lambda release, record: math.fabs(release - record)
    )
    def box(data, rng):
        return data.mean() + rng.uniform(0, 0.1)

    found = measured(box, "learning", samples=3000).learning
    assert found.stability.estimate == pytest.approx(0.25, rel=0.01)
    assert "needs a population" in found.excess_empirical_risk.unavailable


def test_information_is_given_the_public_sample():
    @mechanism(data=Records(BIT, 1), public=Records(BIT, 1), population=dist.Bernoulli(0.5))
    def padded(data, public):
        return data[0] ^ public[0] ^ coin(0.25)

    found = measured(padded).information
    entropy = -0.25 * math.log(0.25) - 0.75 * math.log(0.75)
    assert found.mutual_information.estimate == pytest.approx(math.log(2) - entropy)
    assert found.max_information.estimate == pytest.approx(math.log(1.5))


def test_a_group_has_no_entries_about_one_person():
    learner = exponential_mechanism(np.eye(3), [0.5, 0.25, 0.25], 2, 1.0)
    found = measured(group(learner, 2), "personal_dp", "per_instance", "random_dp")
    for entry in (found.variants.personal_dp, *found.per_instance.values()):
        assert "about one person" in entry.unavailable
    assert found.variants.random_dp.guarantee == "exact"


def test_an_unknown_entry_is_refused():
    with pytest.raises(AuditError, match="Did you mean stability"):
        measured(exponential_mechanism(np.eye(3), [0.5, 0.25, 0.25], 2, 1.0), "stable")
