"""From verdict to fix: the sites that a violation names, and the noise that it asks for."""

import math
from collections import Counter

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from dp_accounting import gaussian_mechanism
from dp_accounting.pld import privacy_loss_distribution
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ONE_BIT, UNIT, audit, audit_all, coin, laplace, normal, two_sided_geometric

from auditor import ApproxDP, GaussianDP, Integer, KLPrivacy, Pairs, PureDP, Records, check
from auditor.explanation.moves import ShiftedLaws, covering_factor, shares_of
from auditor.models.broken.laplace import private_mean
from auditor.report.results import as_text

ZERO_OR_ONE = Pairs((np.zeros(1), np.ones(1)))


def test_a_violation_names_the_site_its_line_and_the_scale_that_it_needs():
    (result,) = check(private_mean, samples=100_000).results
    (site,) = result.sites
    with open(site.file, encoding="utf-8") as source:
        assert 'numpyro.sample("noise"' in source.readlines()[site.line - 1]
    # Ten records in [-1, 1] move a mean by 0.2.
    assert (site.scale, site.shift, site.needed_scale) == pytest.approx((0.1, 0.2, 0.2))
    sentence = f"`noise`, line {site.line}: scale 0.1, shift 0.2; ε = 1 needs at least 0.2"
    assert sentence in as_text(result, 0.99)
    assert result.samples <= 100_000


def test_a_claim_that_holds_blames_no_site():
    assert audit(lambda data: data.sum() + laplace(), data=ZERO_OR_ONE, samples=5000).sites == []


def test_laplace_sites_share_the_loss_by_their_own_epsilon():
    def model(data):
        harmless = laplace(name="harmless")
        return data.sum() + laplace(0.5, name="sum"), 2 * data.sum() + laplace(2.0), harmless

    result = audit(model, data=ZERO_OR_ONE, samples=50_000)
    assert [(site.name, site.needed_scale) for site in result.sites] == [("sum", 1.5), ("noise", 6)]
    assert [site.share for site in result.sites] == pytest.approx([2 / 3, 1 / 3], abs=1e-3)
    assert "67% of the loss" in as_text(result, 0.99)


def test_gaussian_sites_share_it_by_the_squares_of_their_moves():
    def model(data):
        located = numpyro.sample("located", dist.Normal(data.sum(), 1.0))
        return located, jnp.full(4, data.sum()) + normal(1.0, (4,))

    claims = [GaussianDP(1.0), ApproxDP(1.0, 1e-8), PureDP(1.0)]
    by_mu, by_delta, pure = audit_all(model, claims, ZERO_OR_ONE)
    assert [site.share for site in by_mu.sites] == pytest.approx([0.8, 0.2])
    assert [site.shift for site in by_mu.sites] == pytest.approx([2, 1])
    assert by_mu.sites[0].needed_scale == pytest.approx(math.sqrt(5), rel=1e-3)
    sigma = math.sqrt(5) * gaussian_mechanism.get_sigma_gaussian(1.0, 1e-8)
    assert by_delta.sites[0].needed_scale == pytest.approx(sigma, rel=1e-3)
    assert pure.sites[0].needed_scale == math.inf


def test_the_scale_that_is_asked_for_mends_a_noisy_max():
    def noisy_max(scale):
        return lambda data: jnp.argmax(jnp.array([data[0], -data[0]]) + laplace(scale, (2,)))

    (site,) = audit(noisy_max(0.3), data=ZERO_OR_ONE, samples=50_000).sites
    # The gap between the two moves by 2. Less noise than that would do, so none is called needed.
    assert site.needed_scale == 2
    assert "would give" in site.description
    assert audit(noisy_max(2.0), data=ZERO_OR_ONE, samples=50_000).verdict == "not_refuted"


def test_geometric_noise_has_the_scale_of_its_decay():
    result = audit(lambda bit: bit.sum() + two_sided_geometric(2.0), data=ONE_BIT, samples=50_000)
    assert [(x.scale, x.shift, x.needed_scale) for x in result.sites] == [
        pytest.approx((0.5, 1, 1))
    ]


def test_noise_of_one_sign_is_not_mended_by_more_of_it():
    def model(data):
        return data.sum() + numpyro.sample("noise", dist.Exponential(1.0))

    (site,) = audit(model, data=ZERO_OR_ONE, samples=20_000).sites
    assert site.needed_scale == math.inf


def test_gaussian_noise_beside_laplace_noise_is_not_called_hopeless():
    result = audit(lambda x: x.sum() + normal(0.3) + laplace(0.3, name="other"), data=ZERO_OR_ONE)
    assert result.verdict == "violated"
    assert math.inf not in [site.needed_scale for site in result.sites]


def test_a_subsampled_site_is_covered_in_the_runs_that_hold_the_record():
    def model(data):
        return coin(0.5) * data.sum() + laplace()

    (site,) = audit(model, PureDP(0.25), ZERO_OR_ONE, samples=50_000).sites
    assert (site.shift, site.needed_scale) == pytest.approx((1, 4))
    assert "up to 1" in site.description


def test_a_scale_that_reads_the_data_is_named_as_such():
    def model(data):
        return numpyro.sample("noise", dist.Laplace(0.0, 1 + 3 * data.sum()))

    (site,) = audit(model, data=ZERO_OR_ONE, samples=20_000).sites
    assert "4 on a, 1 on b" in site.description
    assert site.needed_scale is None


def test_no_site_is_blamed_for_a_release_without_noise():
    result = audit(lambda data: (data.sum() + laplace(0.5), data[0]), data=UNIT, samples=20_000)
    assert (result.verdict, result.sites) == ("violated", [])


def test_an_exponential_mechanism_is_told_how_much_to_soften():
    def model(data):
        return numpyro.sample("choice", dist.Categorical(logits=3.0 * jnp.bincount(data, length=2)))

    # One vote gives its candidate odds of e³, and the other the same odds against.
    (site,) = audit(model, data=ONE_BIT).sites
    assert (site.shift, site.needed_scale) == pytest.approx((6, 3))


def test_randomized_response_is_told_the_chance_of_a_flip():
    (site,) = audit(lambda bits: bits ^ coin(0.1, (2,)), data=Records(Integer(0, 1), 2)).sites
    assert f"needs at least {math.ceil(1e4 / (1 + math.e)) / 1e4}" in site.description


def test_draws_of_several_kinds_compose_as_the_accountant_has_it():
    draws = Counter({ShiftedLaws("laplace", 1.0): 3, ShiftedLaws("normal", 0.5): 1})
    factor = covering_factor(ApproxDP(1.0, 1e-3), draws)
    laplaces = privacy_loss_distribution.from_laplace_mechanism(factor).self_compose(3)
    both = laplaces.compose(privacy_loss_distribution.from_gaussian_mechanism(2 * factor))
    assert both.get_epsilon_for_delta(1e-3) == pytest.approx(1.0, rel=0.005)


@settings(max_examples=15)
@given(st.lists(st.floats(0.2, 5), min_size=1, max_size=4), st.floats(0.01, 0.15))
def test_laplace_moves_add_up_under_a_pure_epsilon(moves, epsilon):
    sites = [Counter([ShiftedLaws("laplace", move)]) for move in moves]
    factor = covering_factor(PureDP(epsilon), sum(sites, Counter()))
    assert factor == pytest.approx(sum(moves) / epsilon, rel=1e-6)
    assert shares_of(sites, sum(moves)) == pytest.approx(np.divide(moves, sum(moves)), abs=1e-4)


def test_no_factor_is_made_up_for_one_sided_noise_under_gaussian_dp():
    assert covering_factor(GaussianDP(0.5), Counter([ShiftedLaws("memoryless", 2.0)])) is None


def test_the_factor_for_a_kl_claim_solves_the_closed_form():
    move = 2 / covering_factor(KLPrivacy(0.1), Counter([ShiftedLaws("laplace", 2.0)]))
    assert move + math.exp(-move) - 1 == pytest.approx(0.1, rel=1e-3)
