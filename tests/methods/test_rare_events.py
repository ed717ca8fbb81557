import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize
from support import ONE_BIT, audit, laplace, normal

from auditor import ApproxDP, PureDP, Queries
from auditor.stats.tilting import Tail


def mixed_tail(threshold, sigma, scale):
    """P(sigma * N + scale * L > threshold), by quadrature."""

    def integrand(z):
        t = (threshold - sigma * z) / scale
        laplace_tail = math.exp(-t) / 2 if t > 0 else 1 - math.exp(t) / 2
        return laplace_tail * math.exp(-z * z / 2) / math.sqrt(2 * math.pi)

    return integrate.quad(integrand, -20, 20, points=[0, sigma / scale], epsabs=0, limit=200)[0]


@pytest.mark.parametrize("tilt", [0.3, 1.0, 1.9])
def test_tilted_draws_give_the_tail_probability_and_the_ratio_after_a_shift(tilt):
    tail = Tail(np.array([2.0]), np.array([-0.5]), tilt)
    kept = tail.draw(np.random.default_rng(0), 400_000)
    truth = mixed_tail(tail.threshold, 2, 0.5)
    assert kept[0].shape[1] / 400_000 * math.exp(tail.log_ceiling) == pytest.approx(truth, rel=0.04)
    ratio = mixed_tail(tail.threshold - 0.7, 2, 0.5) / truth
    assert np.exp(tail.log_weights(*kept, 0.7)).mean() == pytest.approx(ratio, rel=0.01)


@pytest.mark.parametrize(("length", "parts"), [(1, 1), (50, 1), (1, 2)])
@pytest.mark.parametrize(("share", "truth"), [(1.0, 1.0), (0.95, 1.05490295)])
@pytest.mark.parametrize("method", ["auto", "trace"])
def test_five_percent_too_little_gaussian_noise_is_caught_at_a_tiny_delta(
    length, parts, share, truth, method
):
    def model(data):
        sigma = share * 5.86777775 / math.sqrt(parts)
        return data + sum(normal(sigma, data.shape, f"part {part}") for part in range(parts))

    result = audit(model, ApproxDP(1, 1e-10), Queries(length, norm="l2"), 200_000, method=method)
    assert result.verdict == ("violated" if share < 1 else "not_refuted")
    assert 0.97 * truth < result.lower <= truth


def test_gaussian_plus_laplace_noise_matches_quadrature():
    def negated_loss(t):
        return -math.log(max(mixed_tail(t - 1, 3, 0.3) - 1e-10, 1e-300) / mixed_tail(t, 3, 0.3))

    truth = -optimize.minimize_scalar(negated_loss, bounds=(10, 20), method="bounded").fun
    result = audit(
        lambda x: x[0] + normal(3.0, name="n") + laplace(0.3), ApproxDP(truth, 1e-10), ONE_BIT
    )
    assert (result.verdict, result.method) == ("not_refuted", "trace")
    assert 0.97 * truth < result.lower <= truth
    edge = result.witness.event.axes[0]["edges"][0]
    distance = (
        edge - result.witness.b[0]
        if result.witness.a > result.witness.b
        else result.witness.b[0] - edge
    )
    assert result.witness.probability_b == pytest.approx(mixed_tail(distance, 3, 0.3), rel=0.1)


@pytest.mark.parametrize(("scale", "verdict"), [(30.0, "not_refuted"), (25.0, "violated")])
def test_a_loss_spread_over_many_laplace_draws_is_found(scale, verdict):
    result = audit(
        lambda x: jnp.cumsum(x + laplace(scale, x.shape)), PureDP(1), Queries(30), 1_000_000
    )
    assert result.verdict == verdict
    assert 0.85 * 30 / scale < result.lower <= 30 / scale
