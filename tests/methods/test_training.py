"""Loops, canaries and wide releases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.contrib.control_flow import scan
from support import audit, coin, laplace, normal, runner_of
from training import AMONG_BLANKS, RATE, STEPS, accounted, clipped

from auditor import ApproxDP, Ball, GaussianDP, Pairs, Records
from auditor.spec.datasets import Pair

ONE_MORE = Pair(np.array([0.3, 0.9, 0.1, 0.5, 1.0]), np.array([0.3, 0.9, 0.1, 0.5]))


def test_full_batch_descent_on_a_linear_loss_is_the_gaussian_mechanism():
    def descent(x):
        def step(weights, _):
            total = jax.grad(lambda w: (x @ w).sum())(weights)
            return weights - 0.1 * (total + normal(50**0.5, (100,))), None

        return scan(step, jnp.zeros(100), None, length=50)[0]

    domain = Records(Ball(1, 100), 1, "add_remove")
    result = audit(descent, ApproxDP(4.38, 1e-5), domain, samples=5000)
    assert 0.999 * 4.3771781 < result.lower <= 4.3771781


def chaotic(x):
    """What a record adds depends on all earlier noise."""

    def step(state, _):
        state += coin(0.5, x.shape) @ jnp.sin(3 * state + x) + laplace(4.0)
        return state, state

    return scan(step, 0.0, None, length=4)[1]


@pytest.mark.usefixtures("float64")
def test_a_loop_is_aligned_step_by_step_with_weights_of_mean_one():
    coupled = runner_of(chaotic).couple(ONE_MORE, 0, 50_000)
    assert np.allclose(coupled.replayed, coupled.on_b, atol=1e-6)
    # The shared records are in the same batches, so each step moves by at most 1.
    assert np.abs(np.log(coupled.weights)).max() <= 4 / 4.0 + 1e-6
    assert coupled.weights.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.usefixtures("float64")
def test_a_shift_never_sees_the_draw_that_it_moves():
    # A shift fitted to its own draw would have a Jacobian, and so biased weights.
    def scaled(x):
        def step(state, _):
            state = jnp.tanh(state * x.sum()) + x.mean() + (1 + x[-1]) * normal()
            return state, state

        return scan(step, 0.0, None, length=2)[1]

    runner, pair = runner_of(scaled), Pair(np.full(5, 0.2), np.array([0.2] * 4 + [0.6]))
    coupled, on_a = runner.couple(pair, 0, 200_000), runner.run(pair.a, 1, 200_000)
    weighed = (coupled.weights * (coupled.replayed[2] > 1)).mean()
    assert weighed == pytest.approx((on_a[2] > 1).mean(), abs=0.01)


@pytest.mark.parametrize(("mu", "verdict"), [(1.8, "violated"), (2.0, "not_refuted")])
def test_a_canary_is_found_by_gradient_through_the_run(mu, verdict):
    # No corner of the ball has more than a fifth of its length along this direction.
    direction = np.sin(np.arange(300.0) ** 2)
    direction /= np.linalg.norm(direction)

    def training(x):
        def step(weight, _):
            return weight + clipped(x, 1.0).sum(axis=0) @ direction + normal(3.0), None

        return scan(step, 0.0, None, length=9)[0]

    result = audit(training, GaussianDP(mu), Records(Ball(1, 300), 2), samples=30_000)
    assert (result.verdict, result.lower) == (verdict, pytest.approx(2, rel=0.01))


@pytest.mark.parametrize(("loop", "verdict"), [(jax.lax.scan, "violated"), (scan, "not_refuted")])
def test_noise_that_repeats_in_every_step_is_caught(loop, verdict):
    def training(x):
        batches = coin(RATE, (STEPS, len(x)))

        def step(weights, batch):
            weights -= batch @ x + normal(1.0, (2,))
            return weights, weights

        return loop(step, jnp.zeros(2), batches)[1]

    claim = accounted(1.0)
    assert audit(training, claim, AMONG_BLANKS, method="counts").verdict == verdict


def test_evidence_adds_up_over_the_steps_of_a_wide_release():
    # The last iterate alone shows a sixth of the loss.
    signs = (-1.0) ** np.arange(40) + 0.17

    def walk(x):
        noise = normal(1.0, (40, 50))
        return jnp.cumsum(noise.at[:, 0].add(x[0] * signs / np.linalg.norm(signs)), axis=0)

    result = audit(walk, GaussianDP(2), Pairs(([2.0], [0.0])), samples=40_000, method="counts")
    assert 1.6 < result.lower < 2


@pytest.mark.parametrize(("sigma", "verdict"), [(0.1, "violated"), (1.0, "not_refuted")])
def test_a_gradient_with_no_mean_direction_shows_by_its_size(sigma, verdict):
    def training(x):
        def step(weights, _):
            gradient = coin(RATE, (len(x),)) @ x[:, 0] / 0.6 * clipped(1e6 * weights[::-1], 1.0)
            weights += gradient + normal(sigma, (6,))
            return weights, weights

        return scan(step, normal(100.0, (6,), "start"), None, length=STEPS)[1]

    result = audit(training, accounted(1.0), AMONG_BLANKS, samples=150_000, method="counts")
    assert result.verdict == verdict
