"""One mechanism has one account, however it is spelled. Each loss here has a closed form."""

import math
import random
import secrets
import threading

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from accounted import accounting_of, of_box, of_model
from numpy.random import laplace as imported_laplace
from scipy import stats
from support import UNIT, UNIT_ADD_REMOVE, laplace, normal, two_sided_geometric

from auditor import (
    ZCDP,
    ApproxDP,
    GaussianDP,
    Integer,
    KLPrivacy,
    Noise,
    PureDP,
    Queries,
    Records,
    RenyiDP,
    TVPrivacy,
    mechanism,
)

KEPT = np.random.default_rng()
BITS = Records(Integer(0, 1), n=4)
L2 = Queries(3, norm="l2")


def in_place(data, rng):
    total = np.array([data.sum(), 0.0])
    total += rng.laplace(size=2)
    return total


def scaled_in_place(data, rng):
    noise = rng.laplace(0, 4, size=(1, 2)).astype(np.float64).reshape(2)
    noise *= 0.25
    return noise + np.array([data.sum(), 0])


def entry_by_entry(data, rng):
    totals = [data.sum() / 2, data.sum() / 2]
    for at in range(2):
        totals[at] += rng.laplace()
    return {"totals": totals, "sign": totals[0] > totals[1]}


def as_a_series(data, rng):
    return pd.Series({"sum": data.sum(), "none": 0.0}) + rng.laplace(size=2)


LAPLACE_BOXES = [
    lambda data, rng: data.sum() + rng.laplace(),
    lambda data, rng: math.exp(float(data.sum()) - rng.laplace(0, 1)),
    lambda data, rng: round(rng.laplace(data.sum(), 1.0)),
    lambda data, rng: f"{(2 * data.sum() + rng.laplace(scale=2)) / 7:.2f}",
    lambda data, rng: data.sum() + rng.exponential() - rng.exponential(),
    lambda data, rng: data.sum() + rng.spawn(1)[0].laplace(),
    lambda data, rng: data.sum() + stats.laplace.rvs(random_state=rng),
    lambda data: data.sum() + np.random.laplace(),
    lambda data: data.sum() + imported_laplace(),
    lambda data: data.sum() + np.random.default_rng().laplace(),
    lambda data: data.sum() + np.random.RandomState().laplace(),
    lambda data: data.sum() + KEPT.laplace(),
    in_place,
    scaled_in_place,
    entry_by_entry,
    as_a_series,
]


@pytest.mark.parametrize("box", LAPLACE_BOXES)
def test_laplace_noise_in_numpy(box):
    found = of_box(box)
    assert (found.status, found.loss) == ("covered", pytest.approx(1))


def test_a_short_scale_names_its_line_and_the_scale_that_covers_it():
    def box(data, rng):
        total = data.sum()
        return total + rng.laplace(0, 0.95)

    found = of_box(box)
    (step,) = found.steps
    assert (found.status, found.loss) == ("uncovered", pytest.approx(1 / 0.95))
    assert step.file.endswith("test_spellings.py")
    assert step.line == box.__code__.co_firstlineno + 2
    assert (step.scale, step.sensitivity, step["count"]) == pytest.approx((0.95, 1.0, 1))
    assert step.needed_scale == pytest.approx(1, rel=1e-5)
    assert abs(sum(found.pair.a) - sum(found.pair.b)) == 1


def test_the_users_generators_are_left_as_they_were():
    before = np.random.get_state()[1].copy(), np.random.laplace, np.random.default_rng
    lock = threading.Lock()  # It cannot be pickled, so the box runs in this process.

    def box(data, rng):
        with lock:
            return data.sum() + rng.laplace()

    assert of_box(box).status == "covered"
    assert np.array_equal(np.random.get_state()[1], before[0])
    assert (np.random.laplace, np.random.default_rng) == before[1:]


@pytest.mark.parametrize(
    "model",
    [
        lambda data, key: jnp.round(data + jax.random.normal(key, (3,))),
        lambda data, key: jax.nn.relu(data - jax.random.normal(key, (4,))[1:]),
        lambda data: numpyro.sample("noisy", dist.LogNormal(data, 1.0)),
        lambda data: numpyro.sample("noisy", dist.MultivariateNormal(data, jnp.eye(3))),
        lambda data: data + normal(0.6, (3,), "first") + normal(0.8, (3,), "second"),
        lambda data: jnp.cumsum(data) + jnp.cumsum(normal(1.0, (3,))),
        lambda data: jnp.tri(3) @ data + jnp.tri(3) @ normal(1.0, (3,)),
        lambda data: jnp.tile(data, (4, 1)) + normal(2.0, (4, 3)),
        lambda data, key: jax.lax.fori_loop(
            0,
            4,
            lambda k, x: x + data + 2 * jax.random.normal(jax.random.fold_in(key, k), (3,)),
            0 * data,
        ),
    ],
)
def test_gaussian_noise_in_jax(model):
    found = of_model(model, GaussianDP(1), L2)
    assert (found.status, found.loss) == ("covered", pytest.approx(1, rel=1e-5))


def test_noise_with_a_covariance_costs_the_mahalanobis_distance():
    covariance = np.array([[2.0, 1.0], [1.0, 2.0]])
    found = of_box(
        lambda data, rng: rng.multivariate_normal(data.sum() * np.array([1, -1]), covariance),
        GaussianDP(1),
    )
    assert (found.status, found.loss) == ("uncovered", pytest.approx(math.sqrt(2)))


def test_two_laplace_draws_on_one_value_give_the_epsilon_of_one():
    found = of_model(lambda data: data.sum() + laplace(0.5, name="a") + laplace(0.8, name="b"))
    assert (found.status, found.loss) == ("uncovered", pytest.approx(1 / 0.8))


def test_a_geometric_draw_covers_only_whole_moves():
    assert of_model(
        lambda bits: bits.sum() + two_sided_geometric(1.0), data=BITS
    ).loss == pytest.approx(1)
    assert of_model(lambda data: data.sum() + two_sided_geometric(1.0)).loss == math.inf


@pytest.mark.parametrize(
    ("claim", "loss"),
    [
        (KLPrivacy(9), 2 * math.exp(-1)),
        (RenyiDP(2, 9), 2 * math.log(2 / 3 * math.e + math.exp(-2) / 3)),
        (ZCDP(9), 2 * math.exp(-1)),
        (TVPrivacy(0.9), 1 - math.exp(-1)),
        (ApproxDP(9, 0), 2),
    ],
)
def test_two_laplace_steps_compose_in_each_notion(claim, loss):
    found = of_model(lambda x: [x.sum() + laplace(name=name) for name in "ab"], claim)
    assert loss * (1 - 1e-5) <= found.loss <= loss * 1.01


@pytest.fixture
def usual_search(monkeypatch):
    """The dearest path needs a pair whose answers move both ways, which is not among the first."""
    monkeypatch.setattr("accounted.SEEDS", math.inf)
    monkeypatch.setattr("accounted.MUTATIONS", math.inf)


def sparse_vector(answers, rng, scale=4):
    threshold = rng.laplace(0, 2)
    for number, answer in enumerate(answers):
        if answer + rng.laplace(0, scale) >= threshold:
            return number
    return None


SELECTIONS = [
    lambda x, rng: np.argmax(x + rng.laplace(0, 2, len(x))),
    lambda x, rng: (x - rng.gumbel(0, 2, len(x)) * -1).argmax(),
    lambda x, rng: np.argmax([each + rng.exponential(2) for each in x]),
    lambda x, rng: np.argmin(np.array([each + rng.laplace(0, 2) for each in x])),
    lambda x, rng: max(range(len(x)), key=lambda k: x[k] + rng.laplace(0, 2)),
    sparse_vector,
]


@pytest.mark.parametrize("box", SELECTIONS)
@pytest.mark.usefixtures("usual_search")
def test_a_selection_is_covered_by_an_alignment(box):
    found = of_box(box, data=Queries(6))
    assert (found.status, found.loss) == ("covered", pytest.approx(1))


@pytest.mark.usefixtures("usual_search")
def test_a_sparse_vector_with_too_little_noise_is_uncovered():
    found = of_box(lambda x, rng: sparse_vector(x, rng, scale=2), data=Queries(6))
    assert (found.status, found.loss) == ("uncovered", pytest.approx(1 / 2 + 2 / 2))


def test_a_coin_whose_chance_reads_the_data_is_a_step():
    found = of_box(lambda bits, rng: rng.random() < (0.75 if bits[0] else 0.25), data=BITS)
    assert (found.status, found.loss) == ("uncovered", pytest.approx(math.log(3)))


def test_a_coin_for_each_record_whose_chance_reads_it_is_no_batch():
    found = of_box(lambda bits, rng: rng.random(4) < np.where(bits, 0.7, 0.3), data=BITS)
    assert (found.status, found.loss) == ("covered", pytest.approx(math.log(7 / 3)))


def test_a_uniform_that_decides_a_coin_and_is_released_concludes_nothing():
    found = of_box(lambda bits, rng: ((u := rng.random()) < 0.4 + 0.2 * bits[0], u), data=BITS)
    assert found.status == "unavailable"


def test_a_rejection_sampler_does_not_hang_on_a_forced_path():
    def box(data, rng):
        while not -9 <= (noisy := data.sum() + rng.laplace()) <= 14:
            pass
        return noisy

    assert of_box(box, PureDP(9)).status == "covered"


def keys_over(threshold):
    def box(data, rng):
        keys, counts = np.unique(data, return_counts=True)
        noisy = counts + rng.laplace(size=len(keys))
        return {int(key): n for key, n in zip(keys, noisy, strict=True) if n > threshold}

    return box


@pytest.mark.parametrize("delta", [1e-3, 1e-15])
def test_a_key_that_one_dataset_has_costs_the_tail_of_its_noise(delta):
    claim, data = ApproxDP(1, delta), Records(Integer(0, 4), n=6, neighbours="add_remove")
    threshold = 1 - math.log(2 * delta)
    assert of_box(keys_over(threshold), claim, data).status == "covered"
    found = of_box(keys_over(threshold - 0.5), claim, data)
    assert (found.status, found.loss) == ("uncovered", math.inf)
    assert f"with probability {delta * math.exp(0.5):.3g}" in found.reason


def test_a_scale_from_the_size_is_named_and_the_rest_is_accounted():
    found = of_model(lambda x: (x.sum() + laplace()) / max(len(x), 1), data=UNIT_ADD_REMOVE)
    assert (found.status, found.loss) == ("uncovered", pytest.approx(1))
    assert "depends on the number of records" in found.reason


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda x: (x.sum() + (z := laplace()), z), "is released"),
        (lambda x: (x[0] + (z := laplace(2)), x[1] + z), "used more than once"),
        (lambda x, key: (x.sum() + jax.random.laplace(key), jax.random.key_data(key)), "released"),
        (lambda x: x.sum() + jax.random.laplace(jax.random.key(0)), "is a constant"),
        (lambda x: (x.sum() + laplace(), x.max()), "`release[1]` with no noise"),
        (lambda x: x.sum() + laplace(1 + x.max()), "taken from the data"),
        (lambda x: x.sum() + numpyro.sample("up", dist.Exponential()), "one-sided"),
        (lambda x: x.sum() + normal(9), "Claim a δ"),
    ],
)
def test_a_leak_past_the_noise_is_infinite_and_has_its_cause(model, cause):
    found = of_model(model)
    assert (found.status, found.loss) == ("uncovered", math.inf)
    assert cause in found.reason


def own_laplace(value, spread):
    return value + spread * (random.expovariate(1) - random.expovariate(1))


@pytest.mark.parametrize(
    ("box", "obstacle"),
    [
        (lambda data: own_laplace(data.sum(), 1), "noise="),
        (lambda data, rng: data.sum() + rng.choice([-1, 1]) * rng.exponential(), "itself random"),
        (
            lambda data, rng: data[rng.choice(5, p=[0.2] * 5)] + rng.laplace(0, 0.5),
            "record is used",
        ),
        (lambda data: (data[0] > 0.5) ^ (random.random() < 0.001), "noise="),
        (lambda data: (data[0] > 0.5) ^ (secrets.randbelow(1000) == 0), "noise="),
        (lambda data, rng: data.sum() + rng.standard_t(3) > 99, "no replay showed"),
        (lambda data, rng: data.sum() + rng.standard_t(3), "no rule"),
        (lambda data, rng: data.sum() + np.sinh(rng.normal()), "could not follow"),
        (lambda data, rng: data.sum() + rng.normal(0, rng.rayleigh()), "itself random"),
        (lambda data, rng: (data[0] > 0.5) ^ (rng.random() < 0.001), "no rule"),
        (lambda data, rng: np.argsort(data + rng.gumbel(0, 9, 5))[:2], "put in order"),
        (lambda data: data.sum() + stats.laplace.rvs(), "global generator"),
    ],
)
def test_noise_that_has_no_rule_concludes_nothing(box, obstacle):
    found = of_box(box)
    assert (found.status, found.loss) == ("unavailable", None)
    assert obstacle in found.reason


@pytest.mark.parametrize(("spread", "status"), [(1.0, "covered"), (0.9, "uncovered")])
def test_a_sampler_of_ones_own_can_be_declared(spread, status):
    noise = Noise(own_laplace, "laplace", scale="spread")
    found = of_box(lambda data: own_laplace(data.sum(), spread=spread), noise=noise)
    assert (found.status, found.loss) == (status, pytest.approx(1 / spread))
    assert found.steps[0].name == "own_laplace"


def test_a_leak_in_the_low_bits_of_a_huge_integer_shows():
    assert of_model(lambda bits: bits.sum() + 2**60, data=BITS).loss == math.inf


def test_several_draws_compose():
    stated = mechanism(claim=PureDP(1), data=UNIT, draws=3)
    found = accounting_of(stated(lambda data: ((noisy := data.sum() + laplace(3)), noisy > 0)))
    assert (found.status, found.loss) == ("covered", pytest.approx(1))


def test_a_pure_claim_is_never_covered_by_a_gaussian():
    assert of_model(lambda x: x + normal(1e6, (3,)), PureDP(1), L2).status == "uncovered"
