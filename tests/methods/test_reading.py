"""A step after the noise that hides nothing changes no bound, however it is spelled."""

import math

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan
from support import GAUSSIAN_EPSILON_AT, GAUSSIAN_KL, GAUSSIAN_TV, audit, coin, laplace, normal
from training import accounted

from auditor import ApproxDP, KLPrivacy, Pairs, PureDP, Real, Records, TVPrivacy

pytestmark = pytest.mark.usefixtures("unoptimised")

APART = Pairs(([0.6, 0.8], [0.0, 0.0]))
RARE = GAUSSIAN_EPSILON_AT[1e-10]
SPELLINGS = [
    lambda data, key: data + normal(1.0, (2,)),
    lambda data, key: data + jax.random.normal(key, (2,)),
    lambda data, key: jnp.log(numpyro.sample("noisy", dist.LogNormal(data, 1.0))),
]
ONE_TO_ONE = [
    lambda x: jnp.exp(x / 4),
    lambda x: 3 - 2 * x[::-1],
    jnp.cumsum,
    jnp.arcsinh,
    jax.nn.leaky_relu,
    jax.nn.soft_sign,
    lambda x: x / (2 + jnp.linalg.norm(x)),
]
TRUTHS = [
    (lambda loss: ApproxDP(loss, 1e-10), RARE),
    (KLPrivacy, GAUSSIAN_KL),
    (TVPrivacy, GAUSSIAN_TV),
]


@settings(max_examples=8)
@given(
    st.sampled_from(SPELLINGS),
    st.lists(st.sampled_from(ONE_TO_ONE), min_size=1, max_size=2),
    st.sampled_from(TRUTHS),
)
def test_spelling_does_not_matter(noisy, maps, known):
    def model(data, key):
        value = noisy(data, key)
        for each in maps:
            value = each(value)
        return value

    claim, truth = known
    result = audit(model, claim(truth * 1.0001), APART, samples=20_000)
    assert result.verdict == "not_refuted"
    assert result.lower > 0.95 * truth


def test_laplace_noise_keeps_its_bound_behind_a_map_that_mixes_entries():
    def model(data):
        return jnp.arcsinh(jnp.cumsum(data + laplace(1.0, (2,))))

    result = audit(model, PureDP(1.4), APART, samples=100_000)
    assert (result.verdict, result.witness.event.reads) == ("not_refuted", "recovered")
    assert result.lower > 0.95 * 1.4


@pytest.mark.parametrize("step", [lambda x: jnp.round(4 * x), jax.nn.relu])
@pytest.mark.parametrize(("sigma", "verdict"), [(1.0, "not_refuted"), (0.8, "violated")])
def test_a_rare_event_is_pulled_back_through_a_monotone_step(step, sigma, verdict):
    result = audit(lambda data: step(data + normal(sigma, (2,))), ApproxDP(6.55, 1e-10), APART)
    assert (result.verdict, result.witness.event.reads) == (verdict, "enclosed")
    assert result.lower > 0.9 * RARE / sigma


@pytest.mark.parametrize(
    "step",
    [
        lambda x: jnp.clip(x, -1, 1),
        lambda x: jnp.floor(x / 100),
        lambda x: jnp.tanh(50 * x) * 1.0,
    ],
)
def test_a_step_that_hides_the_tails_is_not_blamed_for_them(step):
    # Each entry shows no more than its clipped value, whose ends have these log ratios at most.
    ends = [math.erfc((1 - shift) / 2**0.5) / math.erfc(1 / 2**0.5) for shift in (-0.6, -0.8)]
    claim = ApproxDP(-math.log(math.prod(ends)), 1e-10)
    result = audit(lambda data: step(data + normal(1.0, (2,))), claim, APART, samples=100_000)
    assert claim.epsilon < 0.5 * RARE
    assert result.verdict == "not_refuted"


@pytest.mark.parametrize(("room", "is_read"), [(100, True), (20, False)])
def test_a_large_run_is_decoded_in_small_batches_or_not_at_all(monkeypatch, room, is_read):
    monkeypatch.setattr("auditor.backends.decoded.NUMBERS_IN_MEMORY", room)
    monkeypatch.setattr("auditor.program.peeling.NUMBERS_IN_MEMORY", room)

    def model(data):
        return jnp.exp((data + normal(1.0, (2,))) / room)

    result = audit(model, KLPrivacy(GAUSSIAN_KL), APART, samples=20_000)
    assert result.verdict == "not_refuted"
    assert (result.lower == pytest.approx(GAUSSIAN_KL, rel=1e-3)) == is_read


@pytest.mark.parametrize(("power", "verdict"), [(0, "not_refuted"), (1, "violated")])
def test_a_map_that_reads_the_number_of_records_is_not_undone(power, verdict):
    def model(data):
        return jnp.exp((data.sum() + laplace(1.0, (2,))) * (1 + len(data)) ** power)

    domain = Records(Real(0, 1), n=1, neighbours="add_remove")
    assert audit(model, PureDP(2.0), domain, samples=200_000).verdict == verdict


@pytest.mark.parametrize(("share", "verdict"), [(1.0, "not_refuted"), (0.6, "violated")])
def test_projected_training_is_measured_inside_its_ball(share, verdict):
    def model(data):
        def step(weights, _):
            weights -= 0.1 * (coin(0.5) * data + normal(share * 2.0, (2,)))
            weights = optax.projections.projection_l2_ball(weights, 5.0)
            return weights, weights

        return scan(step, jnp.zeros(2), None, length=4)[1]

    claim = accounted(2.0, rate=0.5, steps=4)
    result = audit(model, claim, APART, samples=60_000)
    assert (result.verdict, result.witness.event.reads) == (verdict, "enclosed")
    assert result.lower > 0.85 * accounted(share * 2.0, rate=0.5, steps=4).epsilon
