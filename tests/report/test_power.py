"""A pass names a loss only if a mechanism with that loss is caught, and otherwise says why not."""

import math

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from dp_accounting import get_epsilon_gaussian, get_sigma_gaussian
from support import ONE, ONE_BIT, UNIT, audit, laplace, normal, unseen_key

from auditor import ApproxDP, Integer, KLPrivacy, Records, black_box, check, mechanism
from auditor.audits.unproved import without_proof
from auditor.report.results import as_text

pytestmark = pytest.mark.usefixtures("unoptimised")
CLAIM = ApproxDP(1, 1e-5)


def why_it_shows_little(result):
    assert (result.verdict, result.detectable) == ("not_refuted", None)
    text = as_text(result, 0.9)
    assert "would have been caught" not in text
    (line,) = (line for line in text.splitlines() if "this pass shows little: " in line)
    assert line.split()[0] == "power"
    return line


def drawn(sampler, shape=()):
    return sampler(unseen_key(), shape)


def test_gaussian_noise_that_passes_above_its_claim_names_no_loss():
    sigma = get_sigma_gaussian(1.48, 1e-5)
    result = audit(lambda data: data.sum() + sigma * drawn(jax.random.normal), CLAIM, samples=10**5)
    assert "too rare" in why_it_shows_little(result)


def test_gaussian_noise_under_a_pure_claim_names_no_loss():
    # Its true ε is infinite, so any figure would be below it.
    @black_box(claim=ONE, data=UNIT)
    def box(data, rng):
        return data.sum() + rng.normal(0, 2.5)

    assert "too rare" in why_it_shows_little(check(box, samples=50_000, jobs=1).results[0])


@pytest.mark.parametrize("sigma", [get_sigma_gaussian(2.337, 1e-5), 0.0])
def test_one_run_names_no_loss_since_it_can_pass_with_no_noise(sigma):
    @black_box(claim=ApproxDP(2.337, 1e-5), data=Records(Integer(0, 1), n=1000))
    def shuffled(data, rng):
        return rng.permutation(data) + sigma * rng.normal(size=len(data))

    (result,) = check(shuffled, method="one-run", confidence=0.99, jobs=1).results
    assert "no noise" in why_it_shows_little(result)


def test_a_laplace_black_box_is_caught_at_the_loss_that_it_names():
    @black_box(claim=ONE, data=UNIT)
    def box(data, rng, epsilon=1.0):
        return data.sum() + rng.laplace(0, 1 / epsilon)

    how = {"samples": 50_000, "jobs": 1}
    named = check(box, **how).results[0].detectable
    assert 1 < named < 1.5
    leaky = [check(box, params={"epsilon": named}, seed=seed, **how) for seed in (1, 2, 3)]
    assert [report.results[0].verdict for report in leaky] == ["violated"] * 3


def test_traced_laplace_noise_is_caught_at_a_loss_near_its_claim():
    named = audit(lambda data: data.sum() + laplace(), samples=50_000).detectable
    assert 1 < named < 1.1
    assert audit(lambda data: data.sum() + laplace(1 / named), samples=50_000).verdict == "violated"


def test_an_exact_result_is_caught_at_a_loss_near_its_claim():
    def at(epsilon):
        sigma = get_sigma_gaussian(epsilon, 1e-5)
        assert get_epsilon_gaussian(sigma, 1e-5) == pytest.approx(epsilon)
        return audit(lambda data: data.sum() + normal(sigma), CLAIM, samples=200)

    named = at(1).detectable
    assert 1 < named < 1.03
    assert at(named).verdict == "violated"


@pytest.mark.parametrize("method", ["exact", "auto"])
def test_a_projection_that_is_only_a_bound_names_no_loss(method):
    # The means give a KL of 1/18, and the second entry's scale adds about 0.01.
    def model(data):
        return jnp.array([data[0], 0.0]) + normal(jnp.array([3.0, 1 + 0.1 * data[0]]))

    result = audit(model, KLPrivacy(0.06), ONE_BIT, samples=20_000, method=method)
    assert "only a lower bound" in why_it_shows_little(result)


def test_an_exact_result_whose_upper_limit_is_above_the_claim_names_no_loss():
    # The outputs differ by less than rounding error, though the true ε is infinite.
    def model(data):
        return 1.0 + numpyro.sample("coin", dist.Bernoulli(0.5)) + 1e-15 * data[0]

    result = audit(model, data=ONE_BIT)
    assert result.upper == math.inf
    assert "rounding error" in why_it_shows_little(result)


def test_a_loss_spread_thinly_over_a_vector_names_no_loss():
    # Its true ε is 1/1.2 + 3/10, and the first entry alone looks like a correct mechanism.
    def model(data):
        return data.sum() + jnp.array([1.2, 10, 10, 10]) * drawn(jax.random.laplace, (4,))

    assert "4 numbers" in why_it_shows_little(audit(model, samples=50_000))


def test_a_pass_that_saw_a_small_part_of_the_claim_says_so():
    with without_proof():
        result = audit(lambda data: data.sum() + laplace(4.0), samples=50_000)
    assert "saw only 2" in why_it_shows_little(result)


def test_a_posterior_with_a_hidden_latent_names_no_loss():
    @mechanism(claim=KLPrivacy(1 / 30), data=Records(Integer(0, 1), n=2), release="top")
    def model(data):
        top = numpyro.sample("top", dist.Normal(0.0, 1.0))
        group = numpyro.sample("group", dist.Normal(top, 1.0))
        numpyro.sample("data", dist.Normal(group, 1.0), obs=data)

    assert "hidden latent" in why_it_shows_little(check(model, samples=20_000).results[0])
