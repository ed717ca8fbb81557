"""Rényi DP, zCDP, Gaussian DP and the curve of epsilon against delta."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dp_accounting import get_epsilon_gaussian
from scipy.special import ndtri
from support import ONE_BIT, audit, coin, laplace, normal, unseen

from auditor import ZCDP, AuditError, GaussianDP, KLPrivacy, PureDP, RenyiDP

# Each is the loss of unit Gaussian noise at sensitivity 1.
GAUSSIAN_CLAIMS = [RenyiDP(2, 1.0), ZCDP(0.5), GaussianDP(1.0)]


@pytest.mark.parametrize("claim", [*GAUSSIAN_CLAIMS, RenyiDP(32, 16.0)])
def test_the_gaussian_is_exact_and_one_percent_less_noise_is_caught(claim):
    result = audit(lambda data: data.sum() + normal(), claim, ONE_BIT)
    assert 0.999 * result.claimed < result.lower <= result.claimed
    assert audit(lambda data: data.sum() + normal(0.99), claim, ONE_BIT).verdict == "violated"


@pytest.mark.parametrize("claim", GAUSSIAN_CLAIMS)
def test_an_invertible_map_after_a_gaussian_leaves_it_exact(claim):
    result = audit(lambda data: jnp.exp(data.sum() + normal()), claim, ONE_BIT)
    assert result.guarantee == "exact"
    assert 0.999 * result.claimed < result.lower <= result.claimed


@pytest.mark.parametrize("claim", GAUSSIAN_CLAIMS)
def test_a_gaussian_of_unknown_law_is_bounded_within_five_percent_by_sampling(claim):
    result = audit(
        lambda data: data.sum() + unseen(jax.random.normal), claim, ONE_BIT, samples=None
    )
    assert result.guarantee == "finite_sample"
    assert 0.95 * result.claimed < result.lower <= result.claimed


def test_laplace_has_its_renyi_divergence():
    result = audit(lambda data: data.sum() + laplace(), RenyiDP(2, 0.61912363), ONE_BIT)
    assert 0.6191 < result.lower <= 0.61912363


@pytest.mark.parametrize(
    ("claim", "truth"),
    [
        (RenyiDP(3, 9), math.log(0.75 * 9 + 0.25 / 9) / 2),
        (GaussianDP(9), 2 * ndtri(0.75)),
        (ZCDP(9), math.log(3) / 2),
    ],
)
def test_randomized_response_is_verified_under_each(claim, truth):
    result = audit(lambda data: data[0] ^ coin(0.25), claim, ONE_BIT)
    assert result.verdict == "verified"
    assert truth - 1e-6 < result.lower <= truth


def test_zcdp_takes_its_worst_order():
    p, q, orders = np.array([0.01, 0.99]), np.array([1e-5, 1 - 1e-5]), np.linspace(1.001, 10, 10**5)
    divergences = np.log((p * (p / q) ** (orders[:, None] - 1)).sum(axis=1)) / (orders - 1)
    result = audit(lambda data: coin(jnp.where(data[0], 0.01, 1e-5)), ZCDP(1), ONE_BIT)
    assert result.verdict == "violated"
    assert result.lower == pytest.approx((divergences / orders).max(), rel=1e-5)


@pytest.mark.parametrize("order", [1, 0.5, math.inf])
def test_a_renyi_order_out_of_range_is_refused(order):
    with pytest.raises(AuditError, match="finite order above 1"):
        RenyiDP(order, 1)


def test_the_exact_curve_is_the_accountants():
    for point in audit(lambda data: data.sum() + normal(), GaussianDP(1), ONE_BIT).curve[1:]:
        truth = get_epsilon_gaussian(1.0, point.delta)
        assert 0.999 * truth < point.lower <= truth


@pytest.mark.parametrize("claim", [PureDP(1), KLPrivacy(1)])
def test_a_sampled_curve_lies_close_under_the_true_one(claim):
    result = audit(lambda data: jnp.exp(data.sum() + laplace()), claim, ONE_BIT, samples=2_000_000)
    for point in result.curve:
        truth = 1 + 2 * math.log1p(-point.delta)
        assert truth - 0.1 < point.lower <= truth
