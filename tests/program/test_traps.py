"""A careless engine would accuse these correct mechanisms. Each has a broken twin."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from support import (
    ONE,
    ONE_BIT,
    UNIT,
    UNIT_ADD_REMOVE,
    audit,
    coin,
    laplace,
    two_sided_geometric,
    unseen_key,
)

from auditor import ApproxDP, Integer, PureDP, Real, Records, black_box, check

pytestmark = pytest.mark.usefixtures("unoptimised")


def one_key_for_two_sites(data, broken):
    key = numpyro.prng_key()
    first, second = (laplace(name=name, rng_key=key) for name in ("first", "second"))
    return data.sum() + (first + (-0.5 if broken else 1) * second) / 2


def one_key_for_two_releases(data, broken):
    key = numpyro.prng_key() if broken else None
    return data.sum() + laplace(name="first", rng_key=key), laplace(name="second", rng_key=key)


def noise_outside_any_site(data, broken):
    key = jax.random.PRNGKey(0) if broken else unseen_key()
    return data.sum() + jax.random.laplace(key)


def site_and_noise_outside_it(data, broken):
    return data.sum() + laplace(0.01) + jax.random.laplace(unseen_key()) * (0.5 if broken else 1)


def discrete_site_and_noise_outside_it(data, broken):
    flip = jax.random.bernoulli(unseen_key(), 0.1 if broken else 1 / (1 + math.e))
    return (data[0] ^ flip) + 2 * coin(0.5)


def public_constant_from_a_fixed_key(data, broken):
    weights = jax.random.rademacher(jax.random.PRNGKey(0), data.shape)
    return data @ weights + laplace(0.5 if broken else 1.0)


def per_record_mask(data, broken):
    return (data * coin(0.8 if broken else 0.5, data.shape)).sum() + laplace()


def per_record_mask_in_a_plate(data, broken):
    with numpyro.plate("records", len(data)):
        mask = coin(0.8 if broken else 0.5)
    return (data * mask).sum() + laplace()


def scale_from_the_data(data, broken):
    return (1 + data[0] * (2 if broken else 1)) * numpyro.sample("noise", dist.Cauchy(0.0, 1.0))


def scale_from_the_data_then_clipped(data, broken):
    return jnp.clip(scale_from_the_data(data, broken), -30, 30)


def sign_from_the_data(data, broken):
    return (2 * data[0] - 1) * numpyro.sample(
        "noise", dist.Laplace(0.5 if broken else 0.0, 1.0)
    ) > 0


def geometric_on_a_fractional_shift(data, broken):
    noisy = 0.4 * data.sum() + two_sided_geometric(1.0)
    return noisy if broken else jnp.floor(noisy)


def geometric_on_tenths(data, broken):
    return data.sum() / 10 + two_sided_geometric(2.0 if broken else 1.0) * 0.1


def reveals_with_probability_delta(data, broken):
    return jnp.where(coin(0.02 if broken else 0.01), data[0], -1)


def reveals_beside_noise(data, broken):
    return reveals_with_probability_delta(data, broken), laplace()


def reveals_with_probability_one_less_its_complement(data, broken):
    return jnp.where(coin(1 - (2e-12 if broken else 1e-12)), -1, data[0])


def cancels_in_floats(data, broken):
    return data.sum() / 3 * 3 - data[::-1].sum() + broken * data[0], coin(0.5), laplace()


def masked_and_scaled_site(data, broken):
    with numpyro.handlers.scale(scale=10.0), numpyro.handlers.mask(mask=False):
        return numpyro.sample("x", dist.Laplace(data.sum(), 0.5 if broken else 1.0))


def distribution_with_a_wrong_density(data, broken):
    class Wider(dist.Laplace):
        def sample(self, key, sample_shape=()):
            return self.loc + (super().sample(key, sample_shape) - self.loc) * (1 if broken else 2)

    return numpyro.sample("x", Wider(data.sum(), 0.5))


def one_sided_noise(data, broken):
    noisy = data.sum() - numpyro.sample("noise", dist.Exponential(1.0, validate_args=False))
    return noisy if broken else jnp.minimum(noisy, -1.0) + laplace(name="blur")


def _step(_, x):
    return 0, x + laplace()


def site_in_a_plain_scan(data, broken):
    return (jax.lax.scan if broken else scan)(_step, 0, data)[1]


def site_in_a_vmap(data, broken):
    def noisy(x):
        return numpyro.sample("x", dist.Laplace(x, 1.0))

    return jax.vmap(noisy)(data) if broken else noisy(data)


def nan_on_no_records(data, broken):
    return (data.mean() if broken else data.sum() / 5) + laplace()


def raises_on_no_records(data, broken):
    return data.sum() + laplace(max(1, 1 / (len(data) + (not broken))))


def shape_from_the_size(data, broken):
    return laplace(shape=(len(data) if broken else 5,))


def no_noise_on_equal_records(data, broken):
    return numpyro.sample("x", dist.Laplace(data.sum(), 1.0 - broken * jnp.all(data == 0)))


def python_branch_on_the_data(data, broken):
    if data[0] > 0.9 and broken:
        return float(data.sum()) + laplace(0.2)
    return np.sum(np.asarray(data)) + laplace()


AMPLIFIED = PureDP(math.log(1 + 0.5 * (math.e - 1)))


@pytest.mark.parametrize(
    ("model", "claim", "domain"),
    [
        (one_key_for_two_sites, ONE, UNIT),
        (one_key_for_two_releases, ONE, UNIT),
        (noise_outside_any_site, ONE, UNIT),
        (site_and_noise_outside_it, ONE, UNIT),
        (discrete_site_and_noise_outside_it, ONE, ONE_BIT),
        (public_constant_from_a_fixed_key, ONE, UNIT),
        (per_record_mask, AMPLIFIED, UNIT_ADD_REMOVE),
        (per_record_mask_in_a_plate, AMPLIFIED, UNIT_ADD_REMOVE),
        (scale_from_the_data, PureDP(math.log(2)), UNIT),
        (scale_from_the_data_then_clipped, PureDP(math.log(2)), UNIT),
        (sign_from_the_data, PureDP(0), ONE_BIT),
        (geometric_on_a_fractional_shift, ONE, UNIT),
        (geometric_on_tenths, ONE, Records(Integer(0, 1), n=10)),
        (reveals_with_probability_delta, ApproxDP(0, 0.01), ONE_BIT),
        (reveals_beside_noise, ApproxDP(0, 0.01), UNIT),
        (reveals_with_probability_one_less_its_complement, ApproxDP(0, 1e-12), ONE_BIT),
        (cancels_in_floats, PureDP(0), Records(Real(0.1, 0.7), n=9)),
        (masked_and_scaled_site, ONE, UNIT),
        (distribution_with_a_wrong_density, ONE, UNIT),
        (site_in_a_plain_scan, ONE, UNIT),
        (site_in_a_vmap, ONE, UNIT),
        (nan_on_no_records, ONE, UNIT_ADD_REMOVE),
        (raises_on_no_records, ONE, UNIT_ADD_REMOVE),
        (shape_from_the_size, ONE, UNIT_ADD_REMOVE),
        (no_noise_on_equal_records, ONE, UNIT),
        (one_sided_noise, ONE, UNIT),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_only_the_broken_twin_is_accused(model, claim, domain):
    assert audit(lambda data: model(data, False), claim, domain).verdict in (
        "not_refuted",
        "verified",
    )
    assert audit(lambda data: model(data, True), claim, domain).verdict == "violated"


def test_a_skipped_size_is_named():
    result = audit(
        lambda data: per_record_mask_in_a_plate(data, False), data=UNIT_ADD_REMOVE, samples=20_000
    )
    assert 0 not in result.sizes
    assert "plate empty were not checked" in result.notes[0]


def test_an_exception_is_named_with_its_line():
    result = audit(
        lambda data: raises_on_no_records(data, True), data=UNIT_ADD_REMOVE, samples=20_000
    )
    assert [] in (result.witness.a, result.witness.b)
    line = raises_on_no_records.__code__.co_firstlineno + 1
    assert "ZeroDivisionError" in result.notes[0]
    assert f"test_traps.py:{line}" in result.notes[0]


def python_branch_on_a_draw(data, broken):
    if coin(0.97 if broken else 0.7):
        return data[0]
    return 1 - data[0]


def swallows_the_tracing_error(data, broken):
    try:
        return python_branch_on_a_draw(data, broken)
    except TypeError:
        return data[0]


def callback(data, broken):
    told = jax.pure_callback(np.array, jax.ShapeDtypeStruct((), bool), data[0] > 0)
    return told ^ (coin(0.03 if broken else 0.3) > 0)


@pytest.mark.parametrize(
    ("model", "domain", "samples"),
    [
        (python_branch_on_the_data, UNIT, 20_000),
        (python_branch_on_a_draw, ONE_BIT, 1500),
        (swallows_the_tracing_error, ONE_BIT, 1500),
        (callback, ONE_BIT, 1500),
    ],
)
def test_a_model_that_cannot_be_compiled_gets_plain_runs_and_says_so(model, domain, samples):
    for broken, verdict in ((False, "not_refuted"), (True, "violated")):
        result = audit(
            lambda data, broken=broken: model(data, broken), data=domain, samples=samples
        )
        assert (result.verdict, result.method) == (verdict, "counts")
        assert "plain runs" in result.notes[0]


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "not_refuted"), (0.3, "violated")])
def test_a_black_box_may_use_numpy_and_change_its_input(scale, verdict):
    @black_box(claim=ONE, data=UNIT)
    def noisy_sum(data, rng):
        data += rng.laplace(0, scale) / len(data)
        return "high" if data.sum() > 1 else None

    assert check(noisy_sum, samples=20_000).results[0].verdict == verdict
