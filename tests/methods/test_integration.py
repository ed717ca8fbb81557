import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from dp_accounting import get_epsilon_gaussian
from numpyro.contrib.control_flow import scan
from scipy import stats
from support import (
    GAUSSIAN_EPSILON_AT,
    GAUSSIAN_KL,
    GAUSSIAN_TV,
    LAPLACE_KL,
    LAPLACE_TV,
    audit,
    laplace,
    normal,
)

from auditor import ApproxDP, KLPrivacy, Pairs, PureDP, Queries, TVPrivacy

SHIFT = Pairs(([0.0], [1.0]))


@pytest.mark.parametrize(
    ("noise", "claim"),
    [
        (laplace, KLPrivacy(LAPLACE_KL)),
        (laplace, TVPrivacy(LAPLACE_TV)),
        (normal, KLPrivacy(GAUSSIAN_KL)),
        (normal, TVPrivacy(GAUSSIAN_TV)),
        *((normal, ApproxDP(epsilon, delta)) for delta, epsilon in GAUSSIAN_EPSILON_AT.items()),
    ],
)
def test_a_known_density_gives_the_true_loss_from_below(noise, claim):
    result = audit(lambda data: data.sum() + noise(), claim)
    assert (result.verdict, result.method) == ("not_refuted", "exact")
    assert 0.9999 * claim.epsilon < result.lower <= claim.epsilon


def noisy_descent(data):
    def step(weights, _):
        return weights - 0.1 * (data + normal(7.0, (3,))), None

    return scan(step, jnp.zeros(3), None, length=49)[0]


@pytest.mark.parametrize(
    ("model", "length", "sigma"),
    [
        (lambda data: numpyro.sample("x", dist.Normal(data, 3.0)), 50, 3.0),
        (lambda data: data + normal(3.0, name="first") + normal(4.0), 1, 5.0),
        (lambda data: jnp.cumsum(data + normal(2.0, (6,))), 6, 2.0),
        (
            lambda data: {"x": numpyro.sample("x", dist.MultivariateNormal(data, 4 * jnp.eye(2)))},
            2,
            2.0,
        ),
        (noisy_descent, 3, 1.0),
    ],
)
def test_any_affine_gaussian_release_matches_the_accountant(model, length, sigma):
    truth, domain = get_epsilon_gaussian(sigma, 1e-7), Queries(length, norm="l2")
    result = audit(model, ApproxDP(truth, 1e-7), domain, samples=2000)
    assert result.verdict == "not_refuted"
    assert 0.999 * truth < result.lower <= truth
    assert audit(model, ApproxDP(0.99 * truth, 1e-7), domain, samples=2000).verdict == "violated"


def test_the_witness_has_the_probabilities_that_it_states():
    witness = audit(lambda data: data.sum() + normal(), ApproxDP(1, 1e-3), SHIFT).witness
    (axis,), (cell,) = witness.event.axes, witness.event.cells
    tail = stats.norm.cdf if cell == [1] else stats.norm.sf
    assert tail(axis["edges"][0] - witness.a[0]) == pytest.approx(witness.probability_a)
    assert tail(axis["edges"][0] - witness.b[0]) == pytest.approx(witness.probability_b)


def test_gaussian_noise_never_gives_pure_dp():
    assert audit(lambda data: data + normal(100.0), PureDP(1), SHIFT).verdict == "violated"


def test_a_large_epsilon_is_still_told_from_a_larger_one():
    assert audit(lambda data: data + laplace(1 / 30), PureDP(30), SHIFT).verdict == "not_refuted"
    assert audit(lambda data: data + laplace(1 / 31), PureDP(30), SHIFT).verdict == "violated"


def test_a_change_of_scale_has_its_closed_form():
    truth = max(math.log(b / a) + a**2 / (2 * b**2) - 0.5 for a, b in ((1, 2), (2, 1)))
    result = audit(lambda data: (1 + data[0]) * normal(), KLPrivacy(truth), SHIFT)
    assert 0.999 * truth < result.lower <= truth


def test_a_leak_in_the_covariance_alone_is_left_to_sampling_and_found():
    def model(data):
        noise = normal(shape=(2,))
        return jnp.array([noise[0], noise[1] * (1 + 9 * data[0])])

    assert audit(model, ApproxDP(1, 1e-3), SHIFT).verdict == "violated"


def test_a_combination_with_no_noise_is_found():
    result = audit(
        lambda data: np.array([1.0, 2.0]) * data + normal(50.0), ApproxDP(1, 1e-5), SHIFT
    )
    assert result.lower > 1000


def test_post_processing_is_not_mistaken_for_the_density():
    result = audit(lambda data: (data + normal(0.1)) > 100, ApproxDP(1, 1e-5), SHIFT)
    assert (result.verdict, result.lower) == ("not_refuted", 0)
