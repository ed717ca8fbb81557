"""Only draws on fresh keys are trusted, and a coupled run is weighed correctly."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import cond, scan
from support import coin, laplace, runner_of, two_sided_geometric, unseen_key

from auditor.spec.datasets import Pair

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")


def shared_key(data):
    key = numpyro.prng_key()
    return laplace(name="a", rng_key=key) + laplace(name="b", rng_key=key) + laplace(name="c")


def split_key(data):
    first, second = jax.random.split(numpyro.prng_key())
    return laplace(name="a", rng_key=first) + laplace(name="b", rng_key=second)


def key_and_its_child(data):
    key = numpyro.prng_key()
    return laplace(name="a", rng_key=key) + laplace(name="b", rng_key=jax.random.split(key)[0])


def same_part_twice(data):
    keys = jax.random.split(numpyro.prng_key())
    return laplace(name="a", rng_key=keys[0]) + laplace(name="b", rng_key=keys[0])


def same_salt_twice(data):
    key = numpyro.prng_key()
    return sum(laplace(name=name, rng_key=jax.random.fold_in(key, 1)) for name in "ab")


def key_also_used_outside_a_site(data):
    key = numpyro.prng_key()
    return laplace(rng_key=key) - jax.random.laplace(key) / 2


def key_carried_unchanged(data):
    return jax.lax.scan(lambda key, x: (key, laplace(rng_key=key)), numpyro.prng_key(), data)[1]


def key_for_each_pass(data):
    keys = jax.random.split(numpyro.prng_key(), 3)
    return jax.lax.scan(lambda _, key: (0, laplace(rng_key=key)), 0, keys)[1]


def key_renewed_on_each_pass(data):
    def step(key, _):
        key, own = jax.random.split(key)
        return key, laplace(rng_key=own)

    return jax.lax.scan(step, numpyro.prng_key(), data)[1]


def outer_key_handed_to_every_pass(data):
    outer = numpyro.prng_key()
    return jax.lax.scan(lambda key, _: (outer, laplace(rng_key=key)), numpyro.prng_key(), data)[1]


def jitted_helper_called_twice(data):
    helper = jax.jit(lambda x: x + laplace())
    return helper(data[0]), helper(data[1])


def inner_seed(data):
    with numpyro.handlers.seed(rng_seed=0):
        return laplace()


def nested_scans(data):
    def row(_, x):
        return 0, scan(lambda _, y: (0, x + laplace()), 0, data)[1]

    return scan(row, 0, data)[1]


@pytest.mark.parametrize(
    ("model", "trusted"),
    [
        (shared_key, ["c"]),
        (split_key, ["a", "b"]),
        (key_and_its_child, []),
        (same_part_twice, []),
        (same_salt_twice, []),
        (key_also_used_outside_a_site, []),
        (key_carried_unchanged, []),
        (key_for_each_pass, ["noise"]),
        (key_renewed_on_each_pass, ["noise"]),
        (outer_key_handed_to_every_pass, []),
        (jitted_helper_called_twice, []),
        (inner_seed, []),
        (nested_scans, ["noise"]),
        (lambda data: laplace(rng_key=jax.random.key(0)), []),
        (lambda data: jax.lax.scan(lambda _, x: (0, x + laplace()), 0, data)[1], []),
        (lambda data: jax.lax.fori_loop(0, 3, lambda _, x: x + laplace(), 0.0), []),
        (lambda data: jax.vmap(lambda x: numpyro.sample("x", dist.Laplace(x, 1)))(data), []),
        (
            lambda data: cond(data[0] > 0, lambda _: laplace(), lambda _: laplace(2.0), 0),
            ["noise", "noise#2"],
        ),
    ],
)
def test_only_draws_on_keys_of_their_own_are_trusted(model, trusted):
    assert [site.label for site in runner_of(model).typical_program.sites] == trusted


def adaptive(data):
    def step(total, x):
        total = numpyro.sample("total", dist.Normal(jnp.tanh(total) + x, 2.0))
        return total, None

    return scan(step, 0.0, data)[0] + laplace()


def branching(data):
    taken = coin(0.3 + 0.4 * data.mean())
    return cond(taken > 0, lambda _: data.sum() + laplace(2.0), lambda _: laplace(3.0), 0)


def per_record(data):
    return (data * coin(0.5, data.shape) + laplace(shape=data.shape, name="each")).sum() + laplace()


def subsampled(data):
    with numpyro.plate("records", len(data), subsample_size=2) as chosen:
        return (data[chosen] + laplace(2.0)).sum()


@pytest.mark.parametrize(
    "model",
    [
        adaptive,
        branching,
        per_record,
        subsampled,
        lambda data: data.sum() + laplace() + jax.random.normal(unseen_key()),
        lambda data: jnp.max(data + laplace(2.0, data.shape)),
        lambda data: numpyro.sample("x", dist.Laplace(0.0, 2 - data.mean())),
    ],
)
@pytest.mark.parametrize("b", [[0.0, 0.5, 0.0], [0.0, 0.5, 0.0, 0.0]])
def test_weighed_replays_have_the_law_of_plain_runs_on_a(model, b):
    runner, runs = runner_of(model), 200_000
    pair = Pair(np.array([0.0, 0.5, 0.0, 1.0]), np.array(b))
    plain = runner.run(pair.a, 0, runs)[1]
    if not runner.can_couple(pair):
        assert not set(runner.program(pair.a).sites) & set(runner.program(pair.b).sites)
        return
    coupled = runner.couple(pair, 1, runs)
    np.testing.assert_allclose(coupled.on_b, runner.run(pair.b, 1, runs), atol=1e-9)
    for cut in np.quantile(plain, [0.2, 0.5, 0.8]):
        weighed = coupled.weights * (coupled.replayed[1] > cut)
        error = np.sqrt((weighed.var() + 0.25) / runs)
        assert weighed.mean() == pytest.approx((plain > cut).mean(), abs=5 * error)


def test_a_discrete_site_moves_by_whole_numbers_only():
    runner = runner_of(lambda data: data.sum() + two_sided_geometric(1.0))
    coupled = runner.couple(Pair(np.full(5, 0.26), np.zeros(5)), 0, 1000)
    assert {label: float(shift) for label, shift in coupled.shift.items()} == {"up": -1, "down": 0}
    np.testing.assert_allclose(coupled.replayed[1] - coupled.on_b[1], 0.3)
