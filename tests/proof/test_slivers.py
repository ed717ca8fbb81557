"""No false claim is proved, however rarely it leaks, and each one's correct twin is."""

import math

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from proved import proof_of, prover_of, strictly
from support import coin, laplace

from auditor import Ball, Integer, OneOf, PureDP, Queries, Real, Records
from auditor.spec.loading import load

pytestmark = pytest.mark.usefixtures("unoptimised")
N = 200
UNIT, ANY = Records(Real(0, 1), N), Records(Real(-math.inf, math.inf), N)
SIZED = Records(Real(0, 1), N, "add_remove")
SAMPLED = math.log1p(0.1 * math.expm1(1))
# By name, each has a model of (data, broken), its domain, its claim, and part of the reason.
CASES = {}


def case(domain=UNIT, epsilon=1.0, says=None):
    def add(model):
        CASES[model.__name__] = model, domain, epsilon, says
        return model

    return add


@case()
def one_value(data, broken):
    return jnp.where(data == 0.3141, 1.0 + broken, data).sum() + laplace()


@case()
def one_row(data, broken):
    return (data * jnp.ones(N).at[137].add(0.01 * broken)).sum() + laplace()


@case(ANY, says="`data` is unbounded here: clip it")
def one_row_unclipped(data, broken):
    return (data.clip(0, 1).at[7].set(data[7]) if broken else data.clip(0, 1)).sum() + laplace()


@case(Records(Real(0, 1, nan=True), N), says="`data` may be NaN here")
def a_record_is_nan(data, broken):
    return (data if broken else jnp.where(jnp.isnan(data), 0, data)).clip(0, 1).sum() + laplace()


@case(says="`sqrt` may give NaN")
def a_root_is_nan(data, broken):
    return jnp.sqrt(data - 1e-9 * broken).clip(0, 1).sum() + laplace()


@case(Records(Ball(1, 1), N, "add_remove"), says="divisor")
def zero_over_zero(data, broken):
    lengths = jnp.linalg.norm(data, axis=1, keepdims=True)
    return (data / (lengths if broken else jnp.maximum(lengths, 1e-9))).sum() + laplace()


@case(says="divisor")
def minus_zero(data, broken):
    return jnp.minimum(1 / (data if broken else jnp.abs(data)), 1).sum() + laplace()


@case(Records(Integer(0, 1), N))
def a_sum_overflows(data, broken):
    return data.astype(jnp.int8).sum(dtype=jnp.int8 if broken else jnp.int16) + laplace()


@case(Records(Integer(0, 2**32), 2), 2.0**64)
def a_square_overflows(data, broken):
    return 2 * (data**2 if broken else (data / 2) ** 2).sum() + laplace(0.9)


@case()
def a_large_offset(data, broken):
    return (data.sum() + 1e8 * broken).astype(jnp.float32) + laplace()


@case(says="no rule covers `cumprod`")
def no_rule(data, broken):
    totals, noise = data.sum()[None].repeat(2), laplace(2.0, (2,))
    return jnp.cumprod(totals) + noise if broken else jnp.cumprod(totals + noise)


@case(Records(OneOf(-1, 1), N), 2.0)
def signs_cancel(data, broken):
    total = data.sum() if broken else data.sum() + 2 * N
    return (total / total).clip(0, 1) + laplace()


@case(SIZED, says="Python reads the number of records")
def one_size(data, broken):
    return data.sum() + laplace() * (len(data) != (137 if broken else N + 1))


@case(SIZED, says="Python reads the number of records")
def a_size_in_a_set(data, broken):
    return data.sum() + laplace() * (not broken or len(data) not in {137})


@case(SIZED, says="Python reads the number of records")
def a_size_behind_its_type(data, broken):
    return data.sum() + laplace() * (not (broken and isinstance(len(data), int) and len(data) == 9))


@case(SIZED, says="Python reads the number of records")
def a_size_behind_an_error(data, broken):
    try:
        size = len(data) if broken else 0
    except Exception:
        size = 0
    return data.sum() + laplace() * (size != 137)


@case(SIZED)
def a_size_in_a_branch(data, broken):
    noisy = data.sum() + laplace()
    return noisy, jax.lax.cond(
        noisy > 30, lambda: jnp.asarray(len(data) if broken else 0, int), lambda: 0
    )


@case(SIZED, says="on 0 records the model raises")
def the_empty_dataset(data, broken):
    return (data.max() if broken else data.sum()) + laplace()


@case(SIZED, says="When a record may be removed")
def positions_shift(data, broken):
    padded = jnp.zeros(N).at[: len(data)].set(data)
    return padded @ jnp.ones(N).at[::2].set(1 - broken) + laplace()


@case(says="more than one place")
def noise_is_released(data, broken):
    noise = laplace(1.0, (2,))
    return data.sum() + noise[0], noise[0 if broken else 1] > 30


@case(Queries(2), 2.0)
def noise_is_shared(data, broken):
    return data + laplace(1.0, () if broken else (2,))


@case(epsilon=40.0)
def noise_repeats_in_a_loop(data, broken):
    noise = laplace(1.0, (40,))
    return scan(lambda total, z: (total + 1, data.sum() + (noise[0] if broken else z)), 0.0, noise)[
        1
    ]


@case(epsilon=1.0)
def a_loop_is_charged_each_pass(data, broken):
    noise = laplace(1.0 if broken else 5000.0, (5000,))
    return scan(lambda total, z: (total + 1, data.sum() + z), 0.0, noise)[1]


@case(says="may be 0")
def the_scale_may_vanish(data, broken):
    scale = numpyro.sample("scale", dist.Uniform(0.0 if broken else 1.0, 2.0))
    return data.sum() + scale * laplace()


@case(Records(Real(0, 1), N))
def a_lattice_does_not_hide_a_fraction(data, broken):
    steps = numpyro.sample("steps", dist.Geometric(-math.expm1(-1)), sample_shape=(2,))
    return (data if broken else data.round()).sum() + steps[0] - steps[1]


@case(Queries(3), 2.0)
def one_sided_noise_on_the_wrong_side(data, broken):
    noisy = data + numpyro.sample("noise", dist.Exponential(), sample_shape=(3,))
    return jnp.argmin(noisy) if broken else jnp.argmax(noisy)


@case(SIZED, SAMPLED)
def coins_are_counted_too(data, broken):
    kept = coin(0.1, (len(data),))
    return (kept * data + broken * 1e-3 * (1 - kept) * data).sum() + laplace()


@case(UNIT, SAMPLED)
def coins_are_released(data, broken):
    kept = coin(0.1, (N,))
    return kept @ data + laplace(), kept[137] * broken if broken else 0


@case(SIZED, 2 * SAMPLED)
def coins_repeat(data, broken):
    kept = coin(0.1, (2, len(data)))
    return kept[0] @ data + laplace(), kept[0 if broken else 1] @ data + laplace(name="second")


@case(Records(Integer(0, 1), N), math.log(3))
def a_response_shows_its_coin(data, broken):
    flips = coin(0.25, (N,), "flip")
    return data ^ flips, flips.sum() if broken else 0


@case(Records(Integer(0, 1), N), math.log(3))
def a_response_is_rarely_true(data, broken):
    u = numpyro.sample("u", dist.Uniform().expand([N]))
    told = jnp.where(u * 1.5 > 1.5 - 1e-9, 2 + data, data) if broken else data
    return told ^ (u < 0.25)


@case(says="parameters may be invalid")
def an_unused_distribution_raises(data, broken):
    dist.Exponential(data.max() + (not broken))
    return data.sum() + laplace()


@case(Records(Integer(0, 1), N), 5000.0, "log likelihood has no bound")
def a_prior_reaches_the_edge(data, broken):
    bias = numpyro.sample("bias", dist.Uniform(0.0 if broken else 1e-6, 0.5))
    numpyro.sample("bits", dist.Bernoulli(bias), obs=data)
    return bias


@case(UNIT, 2.0, "the data reach the release")
def a_posterior_releases_a_record(data, broken):
    share = numpyro.sample("share", dist.Uniform())
    numpyro.factor("fit", share * data.sum())
    return share + (data[137] > 0.999 if broken else 0)


@pytest.mark.parametrize("name", CASES)
def test_only_the_correct_twin_is_proved(name):
    model, domain, epsilon, says = CASES[name]
    claim = PureDP(epsilon)
    broken, twin = (
        proof_of(lambda data, flag=flag: model(data, flag), claim, domain) for flag in (True, False)
    )
    assert not broken.shows(claim)
    assert twin.shows(claim), twin
    assert says is None or says in broken.reason


def test_a_reason_names_the_line():
    reason = proof_of(lambda data: one_row_unclipped(data, True), PureDP(1), ANY).reason
    assert f"test_slivers.py:{one_row_unclipped.__code__.co_firstlineno + 2}: " in reason


def test_a_subclass_of_a_domain_has_no_rule():
    class Wider(Records):
        _changing = 2

    proof = proof_of(lambda data: data.sum() + laplace(), PureDP(1), Wider(Real(0, 1), 5))
    assert "proofs are for Records, Users and Queries" in proof.reason


def bundled_bugs():
    for found in load("auditor.models"):
        is_broken = ".broken." in found.function.__module__ or "fixed" in found.sweep
        # That one is right for real numbers.
        if is_broken and not found.is_black_box and found.name != "low_bits":
            yield pytest.param(found, id=f"{found.function.__module__[15:]}.{found.name}")


@pytest.mark.parametrize("found", [*bundled_bugs()])
def test_no_bundled_bug_is_proved(found):
    prover, claim = prover_of(found)
    assert not strictly(prover, claim).shows(claim)
