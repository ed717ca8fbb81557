"""A call of `jax.random` is a site if its key is fresh, and then has the law that JAX gives it."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from jax import lax, random
from scipy import stats
from support import ONE_BIT, audit, laplace, runner_of

from auditor import ApproxDP, Pairs, Real, Records

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")

DATA = np.array([0.0, 0.5, 0.25, 1.0])
LOGITS = np.log([[0.1, 0.6], [0.2, 0.3], [0.7, 0.1]])


def runner_for(model):
    return runner_of(lambda data: model(numpyro.prng_key(), data), Records(Real(0, 1), n=4))


def names_of(program):
    return [site.label.removeprefix("jax.random.") for site in program.sites]


def renewed(key, _):
    key, own = random.split(key)
    return key, random.normal(own)


def total(passes, noise):
    return lax.fori_loop(0, passes, lambda i, x: x + noise(i), 0.0)


def each(key, draw, count=3):
    return jax.vmap(draw)(random.split(key, count))


def folded(key, salt):
    return random.normal(random.fold_in(key, salt))


def picked(keys, index):
    return total(3, lambda i: random.normal(keys[index(i)]))


def carried_and_folded(key, data):
    return lax.scan(lambda key, i: (key, folded(key, i)), key, jnp.arange(3))[1]


def columns_of_keys(key, data):
    keys = each(key, random.split)
    return jax.vmap(random.normal)(keys[:, 0]) + jax.vmap(random.laplace)(keys[:, 1])


def raw_and_folded(key, data):
    raw = random.key_data(key)
    return folded(raw, 7) + total(3, lambda i: folded(raw, i))


FRESH = {
    "split": (lambda k, x: sum(map(random.normal, random.split(k))), ["normal", "normal#2"]),
    "carried": (lambda k, x: lax.scan(renewed, k, x)[1], ["normal"]),
    "carried raw": (lambda k, x: lax.scan(renewed, random.key_data(k), x)[1], ["normal"]),
    "left by a loop": (lambda k, x: random.laplace(lax.scan(renewed, k, x)[0]), ["laplace"]),
    "scanned": (lambda k, x: lax.map(random.normal, random.split(k, 3)), ["normal"]),
    "vmapped": (lambda k, x: each(k, lambda k: each(k, random.normal, 2)), ["normal"]),
    "columns": (columns_of_keys, ["normal", "laplace"]),
    "constants": (lambda k, x: folded(k, 0) + folded(k, 1), ["normal", "normal#2"]),
    "counter": (lambda k, x: total(3, lambda i: folded(k, i)), ["normal"]),
    "counter and carry": (carried_and_folded, ["normal"]),
    "counter raw": (raw_and_folded, ["normal", "normal#2"]),
    "counters": (
        lambda k, x: total(2, lambda i: total(3, lambda j: folded(k, 3 * i + j))),
        ["normal"],
    ),
    "vmapped fold": (lambda k, x: jax.vmap(lambda i: folded(k, i))(jnp.arange(3)), ["normal"]),
    "indexed": (lambda k, x: picked(random.split(k, 3), lambda i: i), ["normal"]),
    "branches": (
        lambda k, x: lax.cond(x[1] > 0, random.normal, random.laplace, k),
        ["laplace", "normal"],
    ),
    "jitted": (lambda k, x: jax.jit(lambda k: random.normal(k) + 1)(k), ["normal"]),
    "gradient": (lambda k, x: jax.grad(lambda w: w @ random.normal(k, (4,)))(x), ["normal"]),
}


@pytest.mark.parametrize("name", FRESH)
def test_a_draw_on_a_fresh_key_is_a_site(name):
    model, names = FRESH[name]
    program = runner_for(model).typical_program
    assert (names_of(program), program.has_other_randomness) == (names, False)


def in_every_pass(key, data):
    return total(3, lambda i: random.normal(key))


def drawn_and_carried(key, i):
    key = random.fold_in(key, i)
    return key, random.normal(key)


NOT_FRESH = {
    "reused": lambda k, x: random.normal(k) - random.laplace(k),
    "reused raw": lambda k, x: random.normal(k) - random.normal(random.key_data(k)),
    "wrapped twice": lambda k, x: [random.normal(raw) for raw in [random.key_data(k)] * 2],
    "constant": lambda k, x: x + random.normal(random.key(0), (4,)),
    "constant raw": lambda k, x: x + random.normal(random.PRNGKey(0), (4,)),
    "released": lambda k, x: (x + random.normal(k, (4,)), random.key_data(k)),
    "parent released": lambda k, x: (folded(k, 1), random.key_data(k)),
    "also split": lambda k, x: random.normal(k) + random.normal(random.split(k)[1]),
    "split and folded": lambda k, x: folded(k, 1) - random.normal(random.split(k)[1]),
    "every pass": in_every_pass,
    "every pass raw": lambda k, x: in_every_pass(random.key_data(k), x),
    "split in every pass": lambda k, x: total(3, lambda i: random.normal(random.split(k)[0])),
    "one salt in every pass": lambda k, x: total(3, lambda i: folded(k, 1)),
    "salts repeat": lambda k, x: total(3, lambda i: folded(k, i // 2)),
    "salts wrap": lambda k, x: total(2, lambda i: folded(k, i * 2**32)),
    "salts collide": lambda k, x: folded(k, 2) + total(3, lambda i: folded(k, i)),
    "inner counter": lambda k, x: total(2, lambda i: total(3, lambda j: folded(k, j))),
    "outer counter": lambda k, x: total(2, lambda i: total(3, lambda j: folded(k, i))),
    "salt from data": lambda k, x: folded(k, x[0].astype(int)),
    "index clamped": lambda k, x: picked(random.split(k, 2), lambda i: i),
    "index from data": lambda k, x: picked(random.split(k, 9), lambda i: x[i].astype(int)),
    "broadcast": lambda k, x: jax.vmap(random.normal)(jnp.broadcast_to(k, (3,))),
    "stacked twice": lambda k, x: jax.vmap(random.normal)(jnp.stack([k, k])),
    "drawn and carried": lambda k, x: lax.scan(drawn_and_carried, k, jnp.arange(3))[1],
}


@pytest.mark.parametrize("name", NOT_FRESH)
def test_a_draw_on_any_other_key_is_not(name):
    assert not runner_for(NOT_FRESH[name]).typical_program.sites


@pytest.mark.parametrize(
    "draw", [random.normal, random.bernoulli, lambda k: random.randint(k, (), 0, 99)]
)
def test_a_draw_from_a_constant_key_keeps_its_value(draw):
    runs = runner_for(lambda _, data: data[1] + draw(random.key(3))).run(DATA, 0, 4)[1]
    np.testing.assert_allclose(runs, 0.5 + draw(random.key(3)))


@pytest.mark.parametrize(
    "draw",
    [
        lambda k, x: random.normal(k, dtype=jnp.float16),
        lambda k, x: random.bernoulli(k, x[1].astype(jnp.bfloat16)),
        lambda k, x: random.randint(k, (), 0, 2 + x[0].astype(int)),
        lambda k, x: random.randint(k, (), 0, 2**40),
        lambda k, x: random.randint(k, (), 0, 3 * 2**22, jnp.int32),
        lambda k, x: random.loggamma(k, 2.0),
    ],
)
def test_a_draw_that_no_family_describes_is_not_a_site(draw):
    program = runner_for(draw).typical_program
    assert (program.has_other_randomness, program.sites) == (True, [])


@jax.jit
def _normal(key):
    return random.uniform(key) ** 2


def twice(key, data):
    noise = random.normal(key)
    return 3 * noise - noise


def gumbel_and_its_argmax(key, data):
    noise = random.gumbel(key, (2,))
    return (jnp.argmax(noise + jnp.zeros(2)) == 0) == (noise[0] > noise[1])


LAWS = {
    "normal": (lambda k, x: x[1] + jnp.sqrt(2.0) * random.normal(k) / 3, "normal"),
    "float32": (lambda k, x: 2 * random.normal(k, (2,), jnp.float32), "normal"),
    "negated": (lambda k, x: -2 * random.gumbel(k, mode="high"), "gumbel"),
    "no noise": (lambda k, x: x[1] + 0.0 * random.normal(k), "normal"),
    "used twice": (twice, "normal"),
    "spread": (lambda k, x: jnp.diff(jnp.ones(2) * random.normal(k)), "normal"),
    "laplace": (lambda k, x: np.array([1.0, 3.0]) * random.laplace(k, (2,)), "laplace"),
    "logistic": (lambda k, x: random.logistic(k), "logistic"),
    "cauchy": (lambda k, x: random.cauchy(k), "cauchy"),
    "exponential": (lambda k, x: 3 * random.exponential(k), "exponential"),
    "gamma": (lambda k, x: random.gamma(k, 1 + x[1]) / 4, "gamma"),
    "uniform": (lambda k, x: random.uniform(k, (4,), jnp.float32, x, 0.5), "uniform"),
    "bernoulli": (lambda k, x: random.bernoulli(k, 2 * x - 0.25), "bernoulli"),
    "vmapped": (
        lambda k, x: jax.vmap(lambda k, p: random.bernoulli(k, p, (4,)))(random.split(k, 4), x),
        "bernoulli",
    ),
    "one key for all": (
        lambda k, x: jnp.diff(1 * jax.vmap(lambda p: random.bernoulli(k, p))(x)),
        "uniform",
    ),
    "randint": (lambda k, x: random.randint(k, (3,), -1, jnp.array([3, 0, -4]), "int8"), "randint"),
    "categorical": (
        lambda k, x: random.categorical(k, x.astype("float32"), shape=(2,)),
        "categorical",
    ),
    "by column": (lambda k, x: random.categorical(k, LOGITS, axis=0), "categorical"),
    "no replacement": (lambda k, x: random.categorical(k, x, shape=(2,), replace=False), "gumbel"),
    "scaled gumbel": (lambda k, x: jnp.argmax(x + random.gumbel(k, (4,)) / 5), "gumbel"),
    "gumbel shown": (gumbel_and_its_argmax, "gumbel"),
    "same name": (lambda k, x: _normal(k), "uniform"),
}


@pytest.mark.parametrize("name", LAWS)
def test_the_program_has_the_law_of_plain_jax(name):
    (model, site), runs = LAWS[name], 4000
    runner = runner_for(model)
    assert names_of(runner.typical_program) == [site]
    plain = jax.jit(jax.vmap(lambda key: model(key, jnp.asarray(DATA))))
    expected = np.asarray(plain(random.split(random.key(0), runs)), float).reshape(runs, -1)
    for ours, theirs in zip(runner.run(DATA, 0, runs)[1:], expected.T, strict=True):
        assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-7
    assert not any("invalid" in note for note in runner.notes)


def test_a_direct_site_takes_no_name_from_the_model():
    def model(key, data):
        return random.normal(key) + laplace(name="jax.random.normal")

    assert names_of(runner_for(model).typical_program) == ["normal#2", "normal"]


@pytest.mark.parametrize(("share", "verdict"), [(0.8, "violated"), (1.0, "not_refuted")])
def test_gaussian_noise_is_integrated_and_blamed_at_its_own_scale(share, verdict):
    sigma = share * 5.86777775  # Balle and Wang's calibration for ε = 1 and δ = 1e-10.

    def model(data):
        return data + sigma * random.normal(numpyro.prng_key(), (3,))

    result = audit(model, ApproxDP(1.0, 1e-10), Pairs(([0.0, 0.6, 0.8], [0.0, 0.0, 0.0])))
    assert result.verdict == verdict
    assert result.lower == pytest.approx(1.2621 if share < 1 else 1.0, rel=1e-3)
    if share < 1:
        (site,) = result.sites
        assert (site.name, site.scale) == ("jax.random.normal", pytest.approx(sigma))
        assert site.line == model.__code__.co_firstlineno + 1


@pytest.mark.parametrize(("share", "verdict"), [(0.7, "violated"), (1.0, "not_refuted")])
def test_the_noise_of_optax_is_integrated(share, verdict):
    def model(data):
        scale = share * 2 * 3.7307  # This is the calibration for ε = 1 and δ = 1e-5.
        private = optax.contrib.differentially_private_aggregate(1.0, scale, numpyro.prng_key())
        return private.update(data, private.init(data[0]))[0]

    result = audit(model, ApproxDP(1.0, 1e-5), Pairs(([[3.0, 4.0]], [[-3.0, -4.0]])))
    assert result.verdict == verdict
    assert result.lower == pytest.approx(1.48 if share < 1 else 1.0, rel=0.01)


@pytest.mark.parametrize(("epsilon", "verdict"), [(1.5, "violated"), (1.0, "verified")])
@pytest.mark.parametrize(
    "respond",
    [
        lambda key, bit, e: bit ^ random.bernoulli(key, 1 / (1 + math.exp(e))),
        lambda key, bit, e: random.categorical(key, e * (jnp.arange(2) == bit)),
    ],
)
def test_randomized_response_is_enumerated(respond, epsilon, verdict):
    result = audit(lambda data: respond(numpyro.prng_key(), data[0], epsilon), data=ONE_BIT)
    assert (result.verdict, result.method) == (verdict, "exact")
    assert result.lower == pytest.approx(epsilon)
