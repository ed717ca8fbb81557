"""The law of the noise steps bounds on-average KL from both sides, and each pair's ε from below."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats
from support import coin, laplace, normal, runner_of

from auditor import Integer, OnAverageKL, RandomDP, Records, check, mechanism
from auditor.program.steps import noise_steps

pytestmark = pytest.mark.usefixtures("unoptimised")
# Half of all pairs are 0 against 1 or 1 against 0, and the others are equal.
BIT = {"data": Records(Integer(0, 1), n=1), "population": dist.Bernoulli(0.5)}


def measured(model, claim, samples=150_000):
    return check(mechanism(claim=claim, **BIT)(model), samples=samples).results[0]


def mean_kl(on_zero, on_one, low=-30, high=30):
    def both_ways(x):
        p, q = on_zero(x), on_one(x)
        return (p - q) * math.log(p / q)

    return integrate.quad(both_ways, low, high, points=[0, 1])[0] / 4


def clipped(bits):
    return jnp.clip(bits[0] + laplace(), 0, 1)


def subsampled(bits):
    def step(weights, drawn):
        weights = 0.9 * weights + drawn[0] * bits[0] + drawn[1]
        return weights, weights

    return jax.lax.scan(step, 0.0, (coin(0.3, (3,)), normal(1.0, (3,))))[1]


def random_scale(bits):
    """Gaussian noise whose variance is exponential is Laplace noise."""
    spread = jnp.linalg.norm(normal(1.0, (2,), "spread"))
    return bits[0] + spread * normal()


def minimiser(bits):
    """It solves w + (1 + bit)·tanh(w) / 2 = z."""
    tilt = normal()
    return jax.lax.fori_loop(
        0, 30, lambda _, w: (w + tilt - (1 + bits[0]) * jnp.tanh(w) / 2) / 2, 0.0
    )


def solved_density(weight):
    return lambda w: stats.norm.pdf(w + weight * math.tanh(w)) * (1 + weight / math.cosh(w) ** 2)


MIXTURE = mean_kl(stats.norm.pdf, lambda x: 0.7 * stats.norm.pdf(x) + 0.3 * stats.norm.pdf(x - 1))


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (clipped, math.exp(-1) / 2),
        (subsampled, 3 * MIXTURE),
        (random_scale, math.exp(-1) / 2),
        (minimiser, mean_kl(solved_density(0.5), solved_density(1.0))),
    ],
)
def test_both_limits_close_in_where_the_release_gives_the_noise_away(model, truth):
    result = measured(model, OnAverageKL(truth))
    assert (result.verdict, result.biased_low) == ("not_refuted", False)
    assert 0.8 * truth < result.lower < truth < result.upper < 1.2 * truth
    assert result.estimate == pytest.approx(truth, rel=0.05)


def test_final_weights_get_the_loss_of_all_steps_as_an_upper_limit():
    def last(bits):
        return jax.lax.scan(
            lambda w, z: (w / 2 + jnp.tanh(w) * 0 + bits[0] + z, None), 0.0, normal(1.0, (3,))
        )[0]

    truth = 1.75**2 / (2 * 1.3125) / 2
    result = measured(last, OnAverageKL(truth))
    assert result.biased_low
    assert 0.7 * truth < result.lower < truth
    assert result.upper == pytest.approx(3 / 4, rel=0.1)


@pytest.mark.parametrize(
    "model",
    [
        lambda data: (data.sum() + (z := normal()), z),
        lambda data: data + normal(),
        lambda data: data.sum() + jax.random.normal(jax.random.key(0)),
        lambda data: (data.sum() + normal()) ** 2 * data[0],
        lambda data: jnp.where(coin(0.5), data.sum() + normal(), data[0]),
        lambda data: jax.lax.scan(lambda z, x: (z, x + z), normal(), data)[1],
    ],
    ids=["released", "broadcast", "constant key", "read after", "skipped", "reused in a loop"],
)
@pytest.mark.usefixtures("float64")
def test_data_that_get_past_the_noise_leave_no_steps(model):
    assert noise_steps(runner_of(model).typical_program) is None


@pytest.mark.usefixtures("float64")
def test_a_draw_that_is_released_is_not_summed_out():
    def model(data, shows):
        batch = coin(0.5, (5,))
        return batch @ data + normal(), batch[: 5 * shows] if shows else 0

    hidden, shown = (
        noise_steps(runner_of(lambda data, s=s: model(data, s)).typical_program) for s in (0, 1)
    )
    assert (len(hidden.hidden), len(shown.hidden), len(shown.shared)) == (1, 0, 1)


@pytest.mark.parametrize(
    ("scale", "verdict"), [(lambda bit: 0 * bit, "not_refuted"), (abs, "violated")]
)
def test_noise_that_is_switched_off_leaks_only_if_the_data_switch_it(scale, verdict):
    def model(bits):
        offset = (0.1 + bits[0]) - bits[0]  # It is 0.1, but for rounding.
        return jnp.arcsinh(offset + scale(bits[0] * 1.0) * normal()), coin(0.5) + normal(
            name="more"
        )

    result = measured(model, OnAverageKL(0.01), 30_000)
    assert result.verdict == verdict
    assert (result.upper is None) == (verdict == "violated")


@pytest.mark.parametrize(("share", "verdict"), [(1.0, "not_refuted"), (0.8, "violated")])
def test_each_pairs_epsilon_comes_from_the_ratio_of_its_densities(share, verdict):
    def radial(bits):
        spread = jnp.linalg.norm(normal(2.0, (3,), "spread"))
        return jnp.exp(
            numpyro.sample("noisy", dist.Normal(bits[0] * np.array([0.6, 0.8]), spread)) / 9
        )

    result = measured(radial, RandomDP(share * 0.5, 0.1), 20_000)
    assert (result.verdict, result.method) == (verdict, "trace")
    assert result.estimate == pytest.approx(0.5, rel=0.05)
