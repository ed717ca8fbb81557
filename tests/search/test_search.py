import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from domain_checks import query_domains, record_domains
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ONE_BIT, audit, coin, laplace, runner_of

from auditor import ApproxDP, Integer, KLPrivacy, PureDP, Queries, Records, RenyiDP, TVPrivacy
from auditor.spec.datasets import Pair, as_data, map_columns


@pytest.mark.usefixtures("float64")
def test_scores_are_gradients_of_log_probability():
    # P(release) = exp(sum(data) - 4) / 2, whichever way the noise is written.
    for model in (
        lambda x: x.sum() + laplace() > 4,
        lambda x: numpyro.sample("x", dist.Laplace(x.sum())) > 4,
    ):
        runner, data = runner_of(model), np.full(5, 0.5)
        releases, scores = runner.scores(data, 0, 50_000)
        inside = releases[1] == 1
        np.testing.assert_allclose(scores[:, inside].mean(axis=1), 1)
        np.testing.assert_allclose(runner.gradient(data, 0, inside), 1)


@pytest.mark.usefixtures("float64")
def test_the_shift_for_a_selection_is_the_one_in_its_privacy_proof():
    pair = Pair(np.array([-1.0, -1, -1, -1, 1]), np.zeros(5))
    shift = runner_of(lambda x: jnp.argmax(x + laplace(2.0, (5,)))).couple(pair, 0, 10).shift
    np.testing.assert_allclose(shift["noise"], [0, 0, 0, 0, -2], atol=1e-3)
    shift = (
        runner_of(lambda x: x + laplace(4.0, (5,)) > laplace(2.0, name="rho"))
        .couple(pair, 0, 10)
        .shift
    )
    np.testing.assert_allclose([*shift["noise"], shift["rho"]], [0, 0, 0, 0, -2, -1], atol=1e-3)


def test_an_irregular_worst_direction_is_read_from_the_gradient():
    signs = np.random.default_rng(0).choice([-1.0, 1.0], 40)
    result = audit(lambda x: x @ signs + laplace(40.0) > 60, data=Queries(40))
    assert 0.97 < result.lower <= 1


@given(st.one_of(record_domains(), query_domains()), st.integers(0, 1000))
def test_a_gradient_step_stays_among_neighbours(case, seed):
    (domain, are_neighbours), rng = case, np.random.default_rng(seed)
    pair = domain._mutated(rng, next(domain._seeds(())), ())
    for start in (pair, pair.reversed()):
        gradients = Pair(*(map_columns(lambda x: rng.normal(size=x.shape), side) for side in start))
        assert are_neighbours(*map(as_data, domain._ascended(start, gradients)))


def test_a_model_with_no_derivative_is_still_audited():
    def model(x):
        halved = jax.lax.while_loop(lambda v: jnp.abs(v).max() > 5, lambda v: v / 2, x)
        return jnp.argmax(halved + laplace(0.2, (3,)))

    assert audit(model, data=Queries(3), samples=1_000_000).verdict == "violated"


@pytest.mark.parametrize("samples", [2_000_000, 20_000_000], ids=["short", "in long batches"])
def test_threads_do_not_change_the_numbers(samples):
    def model(x):
        return jnp.argmax(x + laplace(2.0, (3,)))

    one, three = (audit(model, data=Queries(3), samples=samples, jobs=jobs) for jobs in (1, 3))
    assert one.verdict == "not_refuted"
    assert (one.lower, one.upper, one.witness, one.curve) == (
        three.lower,
        three.upper,
        three.witness,
        three.curve,
    )


def numbers(*shape, high):
    size = int(np.prod(shape))
    return st.lists(st.integers(0, high), min_size=size, max_size=size).map(
        lambda x: np.reshape(x, shape)
    )


@settings(max_examples=5)
@given(
    numbers(3, 3, high=4),
    numbers(3, 3, high=4),
    numbers(3, 3, 2, high=3),
    st.sampled_from([PureDP(1), ApproxDP(1, 0.05), TVPrivacy(0.5), KLPrivacy(1), RenyiDP(2, 1)]),
)
def test_trace_and_counts_stay_under_the_exact_loss_of_a_random_mechanism(
    logits, odds, outputs, claim
):
    def model(data):
        first = numpyro.sample("first", dist.Categorical(logits=jnp.asarray(logits / 2)[data[0]]))
        second = coin((jnp.asarray(odds)[data[0], first] + 1) / 6)
        return jnp.asarray(outputs)[data[0], first, second]

    domain = Records(Integer(0, 2), n=1)
    truth = audit(model, claim, domain).upper
    traced, counted = (
        audit(model, claim, domain, method=name).lower for name in ("trace", "counts")
    )
    assert traced <= truth
    assert 0.6 * min(truth, 2) - 0.02 <= counted <= truth


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_infinite_leak_is_not_crowded_out_by_a_common_finite_loss(seed):
    def model(x):
        return x >= laplace(20.0)

    assert audit(model, PureDP(0.1), Queries(6), samples=500_000, seed=seed).lower > 1


@pytest.mark.parametrize(("first", "second"), [(0.625, 0.55), (0.55, 0.95)])
def test_two_stages_of_noise_are_coupled_at_the_noisier_one(first, second):
    def model(data):
        kept = coin(jnp.where(data[0], first, 1 - first), (4,), "kept")
        return coin(jnp.where(kept, second, 1 - second), name="sent")

    truthful = first * second + (1 - first) * (1 - second)
    truth = 4 * np.log(truthful / (1 - truthful))
    result = audit(model, data=Records(Integer(0, 1), n=1), samples=1_000_000, method="trace")
    assert 0.93 * truth < result.lower <= truth


@pytest.mark.parametrize("seed", range(4))
def test_noisy_weights_do_not_cut_a_tail_into_lucky_slices(seed):
    def model(x):
        return coin(0.25) * x[0] + laplace(2.0)

    truth = np.log1p(0.25 * np.expm1(0.5))
    result = audit(model, PureDP(truth), ONE_BIT, samples=1_000_000, seed=seed)
    assert len(result.witness.event.cells) == 1
    assert 0.9 * truth < result.lower <= truth


def test_a_leak_in_stripes_still_gets_an_event_of_several():
    def model(x):
        stripe = numpyro.sample("stripe", dist.DiscreteUniform(0, 2))
        told = coin(jnp.where(x[0], 0.75, 0.25))
        return 2 * stripe + told + numpyro.sample("blur", dist.Uniform())

    # Each of the three stripes holds a third of the total variation.
    result = audit(model, TVPrivacy(0.5), ONE_BIT)
    assert 2 / 3 * 0.5 < result.lower <= 0.5
