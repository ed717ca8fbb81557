import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import deterministic, factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import integrate, stats
from scipy.special import softmax
from support import GAUSSIAN_EPSILON_AT, GAUSSIAN_TV, UNIT, audit, audit_all

from auditor import (
    ZCDP,
    ApproxDP,
    AuditError,
    GaussianDP,
    Integer,
    KLPrivacy,
    OnAverageKL,
    Pairs,
    PureDP,
    Real,
    Records,
    TVPrivacy,
    check,
    mechanism,
)
from auditor.models.beta_bernoulli import coin_bias
from auditor.models.broken.beta_bernoulli import coin_bias as untruncated_coin_bias
from auditor.models.linear_regression import linear_regression, point_near_a_line

BITS = Records(Integer(0, 1), n=20)


def assert_tight(result, truth, share):
    assert (1 - share) * truth <= result.lower <= truth * (1 + 1e-8)
    assert result.verdict != "inconclusive"


def conjugate(data):
    """On five records in [0, 1], the mean moves by 1/6 and the variance is 1/6."""
    mean = sample("mean", dist.Normal(0.0, 1.0))
    sample("x", dist.Normal(mean, 1.0), obs=data)


def test_the_truncated_coin_has_its_closed_form_losses():
    claims = [PureDP(3.98898405), KLPrivacy(0.109562008), PureDP(3.98)]
    pure, kl, too_low = audit_all(coin_bias, claims, BITS)
    assert_tight(pure, 3.98898405, 1e-3)
    assert_tight(kl, 0.109562008, 1e-3)
    assert [r.verdict for r in (pure, kl, too_low)] == ["not_refuted", "not_refuted", "violated"]
    assert (pure.method, pure.guarantee) == ("posterior", "asymptotic")
    assert "unseen modes are not excluded" in pure.notes[-1]
    assert pure.curve[0].lower == pure.lower > pure.curve[-3].lower > 0


def test_the_untruncated_coin_has_no_finite_epsilon_but_a_small_kl():
    pure, kl = audit_all(untruncated_coin_bias, [PureDP(100), KLPrivacy(0.602007384)], BITS)
    assert (pure.verdict, pure.guarantee) == ("violated", "exact")
    assert math.isfinite(pure.lower)
    assert "keeps growing" in pure.notes[0]
    # The witness alone refutes the claim: the likelihoods differ by the odds of the bias.
    near, other = (pure.witness.event[name]["bias"] for name in ("near", "or_near"))
    assert abs(math.log(near / (1 - near)) - math.log(other / (1 - other))) / 2 > 100
    assert_tight(kl, 0.602007384, 1e-3)


def test_the_search_finds_the_regressions_worst_case_far_from_its_mass():
    domain = Records({"x": Real(-2, 2), "y": Real(-1, 1)}, n=100)
    claims = [PureDP(98), OnAverageKL(0.0036)]
    pure, average = audit_all(linear_regression, claims, domain, population=point_near_a_line)
    assert 88 <= pure.lower <= 98
    assert average.estimate == pytest.approx(0.00349852, rel=0.05)
    assert average.lower < 0.00349852 < average.upper


def test_six_draws_are_one_gaussian_mechanism():
    truths = {
        KLPrivacy(0.5): 1e-6,
        ZCDP(0.5): 1e-6,
        TVPrivacy(GAUSSIAN_TV): 0.01,
        ApproxDP(GAUSSIAN_EPSILON_AT[1e-5], 1e-5): 0.01,
    }
    for result, share in zip(
        audit_all(conjugate, [*truths], draws=6), truths.values(), strict=True
    ):
        assert_tight(result, result.claimed, share)


def tempered(data):
    mean = sample("mean", dist.Normal(0.0, 1.0))
    with plate("records", len(data)), handlers.scale(scale=4.0):
        sample("x", dist.Normal(mean, 2.0), obs=data)
    return 3 - mean[None]


def scanned(data):
    mean = sample("mean", dist.Normal(0.0, 1.0))
    scan(lambda _, x: (None, sample("x", dist.Normal(mean, 1.0), obs=x)), None, data)
    return mean


def constrained_and_masked(data):
    level = sample("level", dist.LogNormal(0.0, 1.0))
    with handlers.mask(mask=jnp.arange(6) < 5):
        sample("x", dist.Normal(jnp.log(level), 1.0), obs=jnp.append(data, jnp.nan))


def flat_prior_as_a_factor(data):
    mean = sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
    factor("fit", -(mean**2 + ((data - mean) ** 2).sum()) / 2)


@pytest.mark.parametrize(
    "model", [tempered, scanned, constrained_and_masked, flat_prior_as_a_factor]
)
def test_one_posterior_has_one_loss_however_it_is_written(model):
    (result,) = audit_all(model, KLPrivacy(1 / 12), Pairs(([0.0] * 5, [0.0] * 4 + [1.0])))
    assert_tight(result, 1 / 12, 1e-6)


def hierarchy(data):
    """On five records in [0, 1], `top` moves by 1/11 and has variance 6/11."""
    top = sample("top", dist.Normal(0.0, 1.0))
    group = top + sample("offset", dist.Normal(0.0, 1.0))
    sample("x", dist.Normal(deterministic("group", group), 1.0), obs=data)


def test_the_bound_is_on_the_released_latent_alone():
    kl, pure = audit_all(hierarchy, [KLPrivacy(1 / 132), PureDP(100)], release="top")
    assert_tight(kl, 1 / 132, 0.08)
    assert kl.upper is None
    assert pure.verdict == "violated"
    assert set(pure.witness.event.near) == {"top"}


@pytest.mark.parametrize(("entry", "verdict"), [(0, "violated"), (1, "not_refuted")])
def test_a_hidden_latent_that_leaks_is_no_violation(entry, verdict):
    def model(data):
        both = sample("both", dist.Uniform(0.0, 1.0).expand([2]))
        factor("fit", -jnp.abs(both[0] - data).sum())
        return both[entry]

    (result,) = audit_all(model, PureDP(0.001), Pairs(([0.0], [1.0])))
    assert result.verdict == verdict
    # The density is e^-x against e^(x - 1), and the normalisers are equal.
    assert result.lower == pytest.approx(1 - entry, abs=1e-3)


def laplace_likelihood(data):
    centre = sample("centre", dist.Normal(0.0, 1e6))
    sample("x", dist.Laplace(centre, 2.0), obs=data)


def probability_that_rounds_to_one(data):
    odds = sample("odds", dist.Normal(0.0, 30.0))
    factor("fit", jnp.log(1 - jax.nn.sigmoid(odds + data / 2)).sum())


def terms_that_cancel(data):
    centre = sample("centre", dist.Normal(0.0, 1e3))
    factor("fit", ((centre**4 + data * jnp.tanh(centre) / 4) - centre**4).sum())


@pytest.mark.parametrize(
    "model", [laplace_likelihood, probability_that_rounds_to_one, terms_that_cancel]
)
def test_rounding_in_the_tails_is_no_loss(model):
    # One record moves each log likelihood by a function whose range is at most 1.
    (honest, boastful) = audit_all(model, [PureDP(1), PureDP(0.1)])
    assert honest.verdict != "violated"
    assert boastful.verdict == "violated"


@pytest.mark.parametrize(("peeks", "verdict"), [(True, "violated"), (False, "not_refuted")])
def test_a_prior_that_is_read_from_the_data_has_infinite_loss(peeks, verdict):
    def model(data):
        centre = sample("centre", dist.Uniform(-0.1, data.max() + 0.1 if peeks else 1.1))
        sample("x", dist.Laplace(centre, 1.0), obs=data)

    for result in audit_all(model, [PureDP(2), KLPrivacy(2)]):
        assert result.verdict == verdict
        assert (result.lower == math.inf) == peeks


@pytest.mark.parametrize(("share", "verdict"), [(1.0, "violated"), (0.0, "not_refuted")])
def test_data_released_beside_the_draw_is_caught(share, verdict):
    def model(data):
        centre = sample("centre", dist.Uniform(0.0, 1.0))
        factor("fit", -0.1 * jnp.abs(centre - data).sum())
        return centre, centre + share * data.mean()

    tight, vast = audit_all(model, [PureDP(0.2), PureDP(50)], Pairs(([0.0], [1.0])))
    assert tight.verdict == verdict
    assert vast.verdict == verdict.replace("violated", "inconclusive")


def test_each_records_discrete_latent_is_summed_out():
    def model(data):
        share = sample("share", dist.Uniform(0.0, 1.0))
        with plate("records", len(data)):
            sample("x", dist.Normal(2.0 * sample("kind", dist.Bernoulli(share)), 1.0), obs=data)
        return share

    a, b = [0.0, 1.0, 2.0] * 4, [0.0, 1.0, 2.0] * 3 + [0.0, 1.0, -1.0]

    def density(data):
        def height(share):
            return ((1 - share) * stats.norm.pdf(data) + share * stats.norm.pdf(data, 2)).prod()

        total = integrate.quad(height, 0, 1, epsabs=0)[0]
        return lambda share: height(share) / total

    p, q = density(a), density(b)
    truth = max(
        integrate.quad(lambda s, f=f, g=g: f(s) * math.log(f(s) / g(s)), 0, 1)[0]
        for f, g in ((p, q), (q, p))
    )
    assert_tight(audit_all(model, KLPrivacy(1), Pairs((a, b)))[0], truth, 1e-4)


def test_a_released_discrete_latent_beside_a_continuous_one():
    def model(data):
        side = sample("side", dist.Bernoulli(0.5))
        sample("other", dist.Normal(side, 1.0))
        factor("fit", 2.0 * side * data.sum())

    pure, kl = audit_all(model, [PureDP(2), KLPrivacy(1)], Pairs(([0.0], [1.0])))
    chance = 1 / (1 + math.exp(2))
    assert_tight(pure, math.log(0.5 / chance), 1e-6)
    assert_tight(kl, stats.entropy([0.5, 0.5], [chance, 1 - chance]), 1e-6)


def test_a_chain_of_discrete_latents_is_refused_rather_than_misread():
    def model(data):
        level = sample("level", dist.Normal(0.0, 1.0))
        states = sample("states", dist.Bernoulli(0.5).expand([10]))
        factor("fit", level * data.sum() + states * jnp.roll(states, 1))

    with pytest.raises(AuditError, match=r"discrete latents \(states\) cannot be summed out"):
        audit_all(model, PureDP(1))


def test_a_finite_posterior_that_can_rule_out_a_value_is_never_verified():
    def model(bits, edge=0.0):
        bias = jnp.array([edge, 0.5, 1 - edge])[sample("which", dist.DiscreteUniform(0, 2))]
        with handlers.scale(scale=0.01):
            sample("bits", dist.Bernoulli(bias), obs=bits)

    domain = Records(Integer(0, 1), n=2)
    result = audit(model, PureDP(5), domain)
    assert result.upper == math.inf
    assert any("0 and 1 were audited as exact" in note for note in result.notes)
    assert audit(model, PureDP(5), domain, params={"edge": 0.1}).verdict == "verified"


def test_two_modes_under_quadrature_are_inconclusive():
    def model(data):
        sample("x", dist.Normal(jnp.abs(sample("centre", dist.Normal(0.0, 10.0))), 0.1), obs=data)

    (result,) = audit_all(model, KLPrivacy(100), Records(Real(4, 6), n=10))
    assert result.verdict == "inconclusive"
    assert "several modes" in result.notes[0]


def test_a_budget_is_a_cap_and_too_small_a_one_passes_nothing():
    result = audit(conjugate, KLPrivacy(1), samples=200)
    assert (result.verdict, result.lower) == ("inconclusive", 0)
    assert result.samples <= 200
    assert "raise --samples" in result.notes[0]


def test_a_method_that_does_not_apply_is_an_error():
    with pytest.raises(AuditError, match=r"counts method cannot audit.*posterior sampler"):
        check(coin_bias, method="counts")
    with pytest.raises(AuditError, match=r"posterior method cannot audit.*observes nothing"):
        audit(lambda data: data.sum(), data=UNIT, method="posterior")


def test_a_density_with_steps_is_bounded_and_averaged():
    def model(data):
        cut = sample("cut", dist.Uniform(0.0, 1.0))
        factor("fit", -2.0 * (cut < data).sum())

    def kl(x, y):
        edges = np.array([0, min(x, y), max(x, y), 1])
        p, q = (np.diff(edges) * np.exp(-2.0 * (edges[:-1] < z)) for z in (x, y))
        return stats.entropy(p, q)

    claims = [PureDP(2), OnAverageKL(1)]
    pure, average = audit_all(
        model, claims, Records(Real(0, 1), n=1), population=dist.Uniform(0, 1)
    )
    assert_tight(pure, 2, 0.02)
    grid = (np.arange(60) + 0.5) / 60
    assert average.lower < np.mean([kl(x, y) for x in grid for y in grid]) < average.upper


@settings(max_examples=6)
@given(st.lists(st.floats(-3, 3), min_size=9, max_size=9))
def test_any_small_gibbs_posterior_matches_its_own_table(numbers):
    prior, *fit = np.reshape(numbers, (3, 3))

    def model(bits):
        choice = sample("choice", dist.Categorical(logits=jnp.array(prior)))
        factor("fit", jnp.array(fit)[bits, choice])
        return choice > 0

    posteriors = [softmax(prior + (2 - ones) * fit[0] + ones * fit[1]) for ones in range(3)]
    laws = np.array([[each[0], 1 - each[0]] for each in posteriors])
    (result,) = audit_all(model, PureDP(50), Records(Integer(0, 1), n=2))
    assert result.verdict == "verified"
    assert result.lower == pytest.approx(np.abs(np.diff(np.log(laws), axis=0)).max(), abs=1e-6)


@pytest.mark.parametrize(("low", "verdict"), [(-1.0, "not_refuted"), (0.0, "violated")])
def test_a_logarithm_reveals_only_a_positive_latent(low, verdict):
    def model(data):
        level = sample("level", dist.Uniform(low, low + 2))
        # The data only move mass about in the lower half, and keep its total.
        factor("fit", jnp.where(level < low + 1, (2 * data - 1) * (level - low - 0.5), 0.0))
        return jnp.log(level)

    assert audit_all(model, PureDP(0.01), Pairs(([0.0], [1.0])))[0].verdict == verdict


def test_the_best_of_many_events_on_a_coarse_grid_is_not_taken_for_the_truth():
    # Every threshold shows this μ, so any luck in choosing one would exceed it.
    tight = mechanism(claim=GaussianDP(6**-0.5), data=Pairs(([0.0] * 5, [0.0] * 4 + [1.0])))
    reports = (check(tight(conjugate), seed=seed, samples=3000) for seed in range(20))
    assert all(0.3 < report.results[0].lower <= 6**-0.5 for report in reports)
