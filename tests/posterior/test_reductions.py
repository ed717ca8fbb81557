"""Tests what is taken out of a posterior before it is integrated, against closed forms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import deterministic, plate, sample
from scipy import integrate, stats
from support import GAUSSIAN_EPSILON_AT, audit_all

from auditor import (
    ApproxDP,
    AuditError,
    Integer,
    KLPrivacy,
    OnAverageKL,
    Pairs,
    Real,
    Records,
    check,
    mechanism,
    postprocess,
)
from auditor.audits.bayesian import published, real_data
from auditor.posterior import summaries
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.cases import settings_of
from auditor.spec.mechanism import mechanism_of

# On these, the mean of `normal_mean` moves by 1/6 and has the variance 1/6.
ONE_MORE = Pairs(([0.0] * 5, [0.0] * 4 + [1.0]))


def runner_of(function):
    return PosteriorRunner(settings_of([mechanism_of(function)], {})[0])


def density_of(model, data, **stated):
    runner = runner_of(mechanism(data=data, **stated)(model))
    return runner.density(runner.setting.domain._typical())


def normal_mean(data):
    mean = sample("mean", dist.Normal())
    sample("x", dist.Normal(mean), obs=data)
    return mean


@pytest.mark.usefixtures("float64", "unoptimised")
@pytest.mark.parametrize(
    ("grouped", "by_hand", "points"),
    [
        ("centred_schools", "schools_by_hand", [[4, 3], [-20, 1e-4], [100, 500]]),
        ("non_centred_schools", "schools_by_hand", [[4, 3], [-20, 1e-4], [100, 500]]),
        ("baseball", "baseball_by_hand", [[0.26, 50], [0.6, 1.5], [0.1, 1e6]]),
    ],
)
def test_each_records_latent_is_integrated_as_by_hand(grouped, by_hand, points):
    found = []
    for name in (grouped, by_hand):
        runner = runner_of(getattr(real_data, name))
        dataset = runner.setting.dataset.records
        density = runner.density(dataset)
        assert (density.dimension, density.is_one_to_one) == (2, True)
        at_points = jax.jit(jax.vmap(density.log_density, (0, None)))
        found.append(at_points(np.array(points, float), dataset))
    assert found[0] == pytest.approx(np.array(found[1]), abs=2e-3)


def test_a_hierarchy_has_the_average_loss_of_its_marginal_model():
    def model(data):
        top = sample("top", dist.Normal())
        with plate("records", len(data)):
            sample("x", dist.Normal(sample("own", dist.Normal(top))), obs=data)

    # Each record has the variance 2 given `top`, whose precision is then 4.
    stated = mechanism(
        claim=OnAverageKL(1),
        data=Records(Real(-1, 1), n=6),
        population=dist.Uniform(-1, 1),
        release="top",
    )
    (result,) = check(stated(model), samples=40_000).results
    assert result.lower < 1 / 48 < result.upper
    assert result.estimate == pytest.approx(1 / 48, rel=0.15)


@pytest.mark.usefixtures("float64", "unoptimised")
def test_latents_that_several_records_share_are_not_integrated_one_by_one():
    def model(group, y=None):
        top = sample("top", dist.Normal())
        sample("y", dist.Normal(sample("own", dist.Normal(top).expand([4]))[group]), obs=y)

    records = Records({"group": Integer(0, 3), "y": Real(0, 1)}, n=4)
    assert density_of(model, records, release="top").dimension == 5


def shrunk(data, peeks=False):
    scale = sample("scale", dist.HalfNormal(1 + data[0] if peeks else 1.0))
    weight = deterministic("weight", scale * sample("z", dist.Normal()))
    noise = sample("noise", dist.HalfNormal())
    sample("x", dist.Normal(weight, noise), obs=data)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("release", "peeks", "is_sufficient"),
    [
        (["weight", "noise"], False, True),
        ("weight", False, False),
        (["weight", "noise"], True, False),
    ],
)
def test_a_release_is_sufficient_if_the_data_bear_on_nothing_else(release, peeks, is_sufficient):
    density = density_of(lambda data: shrunk(data, peeks), ONE_MORE, release=release)
    assert density.is_one_to_one == is_sufficient


@pytest.mark.usefixtures("float64")
def test_a_hidden_prior_that_changes_with_the_size_keeps_two_posteriors_apart():
    def model(data):
        sample("hidden", dist.Normal(len(data)))
        sample("x", dist.Normal(deterministic("shown", sample("mean", dist.Normal()))), obs=data)
        sample("y", dist.Normal(sample("other", dist.Normal(len(data)))), obs=0.0)

    domain = Records(Real(0, 1), n=3, neighbours="add_remove")
    runner = runner_of(mechanism(data=domain, release="shown")(model))
    pair = next(pair for pair in domain._seeds(()) if min(map(len, pair)) > 1)
    assert runner.density(pair.a).dimension == 2
    assert not runner.shares_values(pair)


def of_draws(function, k, claims, data=ONE_MORE):
    drawn = mechanism(data=data, draws=k)(lambda data: normal_mean(data))
    return check(postprocess(drawn, function, claim=claims)).results


def test_the_mean_of_six_draws_is_one_gaussian_mechanism():
    claims = [KLPrivacy(0.5), ApproxDP(GAUSSIAN_EPSILON_AT[1e-5], 1e-5)]
    for result in of_draws(lambda drawn: sum(drawn) / 6, 6, claims):
        assert result.verdict == "not_refuted"
        assert result.lower > 0.98 * result.claimed


def test_an_order_statistic_has_the_loss_of_its_own_density():
    def log_density(x, mean):
        law = stats.norm(mean, 6**-0.5)
        return stats.beta.logpdf(law.cdf(x), 20, 6) + law.logpdf(x)

    def kl(a, b):
        def term(x):
            return math.exp(log_density(x, a)) * (log_density(x, a) - log_density(x, b))

        return integrate.quad(term, -0.7, 1.5)[0]

    truth = max(kl(0, 1 / 6), kl(1 / 6, 0))
    (result,) = of_draws(lambda drawn: np.sort(drawn)[19], 25, KLPrivacy(truth))
    assert 0.97 * truth < result.lower <= truth


@pytest.mark.parametrize("name", published.ON_AVERAGE_KL)
def test_what_is_published_has_its_closed_form_on_average(name):
    truth = published.ON_AVERAGE_KL[name]
    stated = postprocess(getattr(published, name), lambda x: x, claim=OnAverageKL(truth))
    (result,) = check(stated, samples=100_000).results
    assert result.lower < truth < result.upper
    assert result.estimate == pytest.approx(truth, rel=0.1)
    assert not result.biased_low


def test_predictive_counts_have_the_loss_of_a_negative_binomial():
    def model(data):
        rate = sample("rate", dist.Gamma(2.0, 1.0))
        sample("x", dist.Poisson(rate), obs=data)
        return sample("new", dist.Poisson(rate).expand([4]))

    # Their total is sufficient, and has a negative binomial law.
    p, q = (stats.nbinom(2 + total, 3 / 7).pmf(np.arange(200)) for total in (3, 6))
    truth = max(stats.entropy(p, q), stats.entropy(q, p))
    (result,) = audit_all(model, KLPrivacy(truth), Pairs(([1, 2], [1, 5])))
    assert 0.75 * truth < result.lower <= truth <= result.upper


@pytest.mark.parametrize(
    "function",
    [
        lambda drawn: np.clip(np.mean(drawn), -5, 5),
        lambda drawn: np.round(np.mean(drawn), 4),
        lambda drawn: np.mean(drawn[1:]),
        lambda drawn: np.std(drawn),
        lambda drawn: jnp.array(drawn).mean() + sample("noise", dist.Normal()),
    ],
    ids=["clipped", "rounded", "partial", "spread", "noisy"],
)
def test_any_other_function_of_many_draws_is_refused_and_not_misread(function):
    with pytest.raises(AuditError, match="only if it gives a mean or a quantile"):
        of_draws(function, 2000, KLPrivacy(1))


def test_a_mean_that_is_hidden_just_where_the_posterior_lies_is_not_accused():
    def hiding(drawn):
        return np.where(abs(np.mean(drawn) - 3.4) < 0.3, 3.4, np.mean(drawn))

    (result,) = of_draws(hiding, 400, KLPrivacy(0.1), Pairs(([4.0] * 5, [4.0] * 4 + [5.0])))
    assert result.verdict == "inconclusive"
    assert "not of this posterior's" in result.notes[0]


@settings(max_examples=25)
@given(st.lists(st.floats(0.05, 1), min_size=8, max_size=8), st.integers(2, 6))
def test_the_law_of_a_mean_never_shows_more_than_enumeration(numbers, k):
    p, q = (np.array(side) / sum(side) for side in (numbers[:4], numbers[4:]))
    sums = [np.polynomial.polynomial.polypow(side, k) for side in (p, q)]
    found = summaries._law_of_means(np.arange(4.0)[:, None], p, q, k, 1 / 12)
    assert KLPrivacy(0)._loss(*found) <= stats.entropy(*sums) + 1e-9
