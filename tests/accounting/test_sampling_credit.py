"""Credit for sampled batches, against `dp-accounting`, and the faults that forfeit it."""

import math

import dp_accounting
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accounted import accounting_of, of_box, of_model
from dp_accounting import GaussianDpEvent, NeighboringRelation, PoissonSampledDpEvent
from support import laplace

from auditor import ApproxDP, PureDP, Real, Records, RenyiDP, mechanism, subsample
from auditor.audits.shipped.faults import numpy_dp_sgd

RATE, SIGMA, STEPS = 0.1, 1.5, 4
ADDED = Records(Real(-1, 1), n=6, neighbours="add_remove")
REPLACED = Records(Real(-1, 1), n=6)
EVENT = PoissonSampledDpEvent(RATE, GaussianDpEvent(SIGMA))


def epsilon(relation=NeighboringRelation.ADD_OR_REMOVE_ONE):
    accountant = dp_accounting.pld.PLDAccountant(relation, value_discretization_interval=1e-3)
    return accountant.compose(EVENT, STEPS).get_epsilon(1e-5)


def with_batches(batch):
    return lambda x, rng: [batch(x, rng) + rng.normal(0, SIGMA) for _ in range(STEPS)]


@pytest.mark.parametrize(
    "box",
    [
        with_batches(lambda x, rng: x[rng.random(len(x)) < RATE].sum()),
        with_batches(lambda x, rng: x[rng.uniform(size=len(x)) > 1 - RATE].sum()),
        with_batches(lambda x, rng: rng.binomial(1, RATE, len(x)) @ x),
        with_batches(lambda x, rng: sum(each for each in x if rng.random() < RATE)),
        lambda x, rng: (rng.random((STEPS, len(x))) < RATE) @ x + rng.normal(0, SIGMA, STEPS),
    ],
)
def test_poisson_batches_get_the_accountants_epsilon(box):
    found = of_box(box, ApproxDP(epsilon(), 1e-5), ADDED)
    assert (found.status, found.loss) == ("covered", pytest.approx(epsilon(), rel=1e-3))
    assert (found.steps[0]["count"], found.steps[0].sampling_rate) == (STEPS, pytest.approx(RATE))


def scanned(x, key):
    def step(total, own):
        for_batch, for_noise = jax.random.split(own)
        batch = jax.random.uniform(for_batch, x.shape) < RATE
        return jnp.tanh(total + batch @ x + SIGMA * jax.random.normal(for_noise)), None

    return jax.lax.scan(step, 0.0, jax.random.split(key, STEPS))[0]


def test_under_replacement_both_records_count():
    found = of_model(scanned, ApproxDP(9, 1e-5), REPLACED)
    assert found.loss == pytest.approx(epsilon(NeighboringRelation.REPLACE_ONE), rel=1e-3)


def test_renyi_dp_is_that_of_the_accountant():
    accountant = dp_accounting.rdp.RdpAccountant([8]).compose(EVENT, STEPS)
    found = of_model(scanned, RenyiDP(8, 9), ADDED)
    assert found.loss == pytest.approx(accountant.rdp[0], rel=1e-3)


def jax_sample(x, key):
    for_batch, for_noise = jax.random.split(key)
    batch = jax.random.choice(for_batch, x, (2,), replace=False)
    return batch.sum() + 2 * jax.random.laplace(for_noise)


@pytest.mark.parametrize(
    ("account", "sampled", "rate"),
    [
        (of_box, lambda x, rng: rng.choice(x, 2, replace=False).sum() + rng.laplace(0, 2), 2 / 6),
        (of_box, lambda x, rng: x[rng.permutation(6)[:3]].sum() + rng.laplace(0, 2), 3 / 6),
        (of_box, lambda x, rng: x[rng.integers(6)] + rng.laplace(0, 2), 1 / 6),
        (of_model, jax_sample, 2 / 6),
    ],
)
def test_a_uniform_sample_amplifies_by_its_share(account, sampled, rate):
    found = account(sampled, PureDP(1), REPLACED)
    assert found.loss == pytest.approx(math.log1p(rate * math.expm1(1)))


def test_a_model_that_is_compiled_for_each_size_of_batch_concludes_nothing():
    model = mechanism(claim=PureDP(1), data=Records(Real(0, 1), 3, "add_remove"))(
        lambda x: x.sum() + laplace()
    )
    found = accounting_of(subsample(model, 0.3))
    assert found.status == "unavailable"


def test_one_batch_for_all_steps_is_one_selection():
    def box(x, rng):
        total = x[rng.random(len(x)) < RATE].sum()
        return [total + rng.laplace(0, 2) for _ in range(STEPS)]

    assert of_box(box, PureDP(1), ADDED).loss == pytest.approx(math.log1p(RATE * math.expm1(2)))


def test_coins_that_repeat_earn_no_credit():
    def model(x, key):
        for_batch, for_noise = jax.random.split(key)
        totals = jnp.stack(
            [jax.random.bernoulli(for_batch, RATE, x.shape) @ x for _ in range(STEPS)]
        )
        return totals + SIGMA * jax.random.normal(for_noise, (STEPS,))

    found = of_model(model, ApproxDP(epsilon(), 1e-5), ADDED)
    assert found.status == "uncovered"
    assert "repeat from step to step" in found.reason


def test_coins_from_a_constant_seed_earn_no_credit():
    def box(x, rng):
        batches = np.random.default_rng(0).random((STEPS, len(x))) < 0.5
        return batches @ x + rng.normal(0, SIGMA, STEPS)

    found = of_box(box, ApproxDP(epsilon(), 1e-5), ADDED)
    assert found.status == "uncovered"
    assert "is a constant" in found.reason


def test_a_rate_from_the_size_is_a_finding():
    found = of_box(
        with_batches(lambda x, rng: x[rng.random(len(x)) < 1 / (9 + len(x))].sum()),
        ApproxDP(9, 1e-5),
        ADDED,
    )
    assert found.status == "uncovered"
    assert "sampling rate" in found.reason
    assert "depends on the number of records" in found.reason


def test_dp_sgd_with_random_initial_weights_is_covered():
    found = accounting_of(numpy_dp_sgd, fault=None)
    assert (found.status, found.loss) == ("covered", pytest.approx(1, rel=1e-3))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("clips_each_layer", "each layer is clipped by itself"),
        ("clips_the_mean", "mean or sum is clipped"),
        ("shuffles", "come from a shuffle"),
        ("reuses_noise", "used more than once"),
        ("releases_noise", "is released"),
        ("constant_seed", "is a constant"),
        ("releases_coins", "sampling coins"),
        ("clip_from_data", "taken from the data"),
        ("batch_size_from_data", "depends on the batch that was drawn"),
        ("bare_bias", "with no noise"),
    ],
)
def test_each_fault_of_training_is_uncovered_with_its_cause(fault, cause):
    found = accounting_of(numpy_dp_sgd, fault=fault)
    assert found.status == "uncovered"
    assert cause in found.reason
