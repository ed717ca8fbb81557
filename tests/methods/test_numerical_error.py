"""Numerical error in an audit neither hides a leak, nor accuses or verifies a claim wrongly."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp
from support import ONE, UNIT, audit, coin, laplace, runner_of

from auditor import ZCDP, Integer, OneOf, Real, Records, black_box, check, mechanism

pytestmark = pytest.mark.usefixtures("unoptimised")
BITS = Records(Integer(0, 1), n=3)
ONE_REAL = Records(Real(0, 1), n=1)


def told(data):
    """Randomized response on the first record, with ε = log 2."""
    return data[0] ^ coin(1 / 3, name="flip")


# Each releases what `statistic` gives, or a code in its place.
def sentinel(statistic):
    return jnp.where(coin(0.5), 1e20, statistic / 3)


def sentinel_in_float32(statistic):
    return jnp.where(coin(0.5), -9999.0, statistic / 30).astype(jnp.float32)


def half_precision_coin(statistic):
    return 100.0 + statistic / 3 + coin(0.5).astype(jnp.float16)


def large_integer_beside_a_float(statistic):
    return coin(0.5) - 0.5, 2**60 + statistic


HIDING_PLACES = sentinel, sentinel_in_float32, half_precision_coin, large_integer_beside_a_float


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_record_beside_large_or_coarse_numbers_is_a_leak(place):
    result = audit(lambda data: place(data[0]), data=BITS)
    assert (result.verdict, result.lower) == ("violated", math.inf)


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_private_answer_in_the_same_place_is_verified(place):
    result = audit(lambda data: place(told(data)), data=BITS)
    assert result.verdict == "verified"
    assert result.lower == pytest.approx(math.log(2))


def test_a_mean_of_real_records_beside_a_float32_sentinel_is_a_leak():
    result = audit(lambda data: jnp.where(coin(0.5), -9999.0, data.mean()).astype(jnp.float32))
    assert (result.verdict, result.lower) == ("violated", math.inf)


@pytest.mark.parametrize(("is_noisy", "verdict"), [(False, "violated"), (True, "not_refuted")])
def test_an_entry_in_small_units_is_read_in_them(is_noisy, verdict):
    def model(data):
        noisy = data.sum() + laplace()
        return noisy, 1e-12 * (noisy if is_noisy else data[0])

    assert audit(model, samples=40_000).verdict == verdict


@pytest.mark.parametrize("large", [1.0, 1e9])
def test_a_claim_that_holds_only_by_merging_is_neither_accused_nor_verified(large):
    def model(data):
        return coin(0.5), (data[0] + large) - large - data[0]

    result = audit(model, data=Records(OneOf(0.1, 0.3, 0.7), n=1))
    assert (result.verdict, result.lower) == ("not_refuted", 0)
    assert any("less than rounding error" in note for note in result.notes)


def boxed(function, data=UNIT):
    (result,) = check(black_box(claim=ONE, data=data)(function), samples=5000, jobs=1).results
    return result


@pytest.mark.parametrize(("scale", "verdict"), [(0.1, "violated"), (1.0, "not_refuted")])
@pytest.mark.parametrize(
    "written",
    [
        lambda noisy, rng: 1e-15 * noisy,
        lambda noisy, rng: np.float32(-9999 if rng.random() < 0.5 else noisy / 100),
        lambda noisy, rng: (0.5, 2**60 + round(noisy)),
    ],
    ids=["small units", "sentinel", "large integer"],
)
def test_a_black_box_is_read_at_the_scale_of_its_values(written, scale, verdict):
    result = boxed(lambda data, rng: written(data.sum() + rng.laplace(0, scale), rng))
    assert result.verdict == verdict


def test_what_rounding_leaves_in_a_black_box_is_not_accused():
    result = boxed(lambda data, rng: (rng.random(), (data[0] + 0.7) - 0.7 - data[0]))
    assert (result.verdict, result.lower) == ("not_refuted", 0)


def test_a_black_box_whose_few_values_may_be_rounding_errors_says_so():
    result = boxed(lambda data, rng: 1e-15 * data[0] * rng.integers(2), BITS)
    assert result.verdict == "not_refuted"
    assert any("release it in larger units" in note for note in result.notes)


def test_a_leak_in_an_integers_low_bits_replays(dpaudit, write):
    source = """
    @mechanism(claim=PureDP(1), data=Records(Integer(0, 1), n=1))
    def stamped(data):
        return 2**60 + (data[0] ^ numpyro.sample("flip", dist.Bernoulli({flip})))
    """
    write(source.format(flip=0.1))
    assert dpaudit("check", "mechanism.py", "--json", "report.json").returncode == 1
    assert dpaudit("replay", "report.json").returncode == 1
    write(source.format(flip=0.3) + "# mended")
    assert dpaudit("replay", "report.json").returncode == 0


def test_a_zcdp_claim_just_under_the_truth_is_not_verified():
    # The divergence over its order peaks between the orders that a grid would try.
    log_p, log_q = np.log([0.99, 0.01]), np.log([1 - 1e-6, 1e-6])
    orders = np.linspace(1.01, 5, 400_000)[:, None]
    rho = (
        logsumexp(orders * log_p + (1 - orders) * log_q, axis=1) / (orders * (orders - 1))[:, 0]
    ).max()
    claims = [ZCDP(rho * (1 - 3e-6)), ZCDP(rho * 1.001)]
    stated = mechanism(claim=claims, data=Records(Integer(0, 1), n=1))
    under, over = check(stated(lambda bits: coin(1e-6 + bits[0] * (0.01 - 1e-6)))).results
    assert under.verdict != "verified"
    assert over.verdict == "verified"


def costly(leak):
    """One run in 20 gives only the residue of a cancellation, after a thousand draws."""

    def model(data):
        residue = (data[0] + 1000.1) - 1000.1 - data[0] * (1 - leak)
        return residue + (laplace(1.0, (1000,)).sum() > -73.6)

    return model


@pytest.mark.usefixtures("float64")
def test_a_costly_model_has_its_rounding_measured_on_few_runs():
    values, _ = runner_of(costly(0.0), ONE_REAL).rounding_errors(np.ones(1))
    assert values.shape[1] < 32


@pytest.mark.parametrize(("leak", "verdict"), [(0.0, "not_refuted"), (1e-6, "violated")])
def test_few_measured_runs_still_tell_a_residue_from_a_leak(leak, verdict):
    assert audit(costly(leak), data=ONE_REAL, samples=20_000, method="counts").verdict == verdict
