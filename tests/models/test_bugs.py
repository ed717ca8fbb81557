"""Each kind of bug, in other sizes, bounds and spellings than those of the bundled models."""

import math

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import ONE, laplace, normal

from auditor import (
    ApproxDP,
    Ball,
    Integer,
    PureDP,
    Real,
    Records,
    Users,
    black_box,
    check,
    mechanism,
)
from auditor.models.bugs import randomness, sensitivity, side_channels

pytestmark = pytest.mark.usefixtures("unoptimised")

BUNDLED = [
    (sensitivity.budget_spent_twice, {"n": 3}, 2),
    (sensitivity.wrong_end_of_bounds, {"low": -2.0, "high": 3.0}, 9 / 4),
    (sensitivity.selection_sensitivity_halved, {"choices": 2, "n": 12}, 2),
    (sensitivity.l2_sensitivity_under_laplace, {"width": 2}, math.sqrt(2)),
    (sensitivity.sensitivity_of_a_mean, {"n": 3}, 3),
    (sensitivity.clipped_copy_unused, {"bound": 5e4}, math.inf),
    (sensitivity.records_counted_as_users, {"most": 2, "n": 1}, 2),
    (side_channels.private_size_used, {"n": 2}, math.inf),
    (side_channels.key_threshold_off_by_one, {"threshold": 4, "keys": 2, "n": 1}, math.inf),
    (side_channels.nan_passes_clipping, {"n": 4}, math.inf),
    (randomness.key_reuse, {"n": 2}, math.inf),
]
BUNDLED_BOXES = [
    side_channels.labels_from_the_data,
    side_channels.exception_as_side_channel,
    randomness.fixed_seed,
]


def assert_only_the_bug_is_caught(model, truth=math.inf, **options):
    broken, twin = check(model, **{"samples": 200_000} | options).results
    assert broken.verdict == "violated"
    assert broken.lower <= truth
    assert twin.verdict in ("not_refuted", "verified")


def twins(claim, data):
    return mechanism(claim=claim, data=data, sweep={"fixed": [False, True]})


@pytest.mark.parametrize(
    ("model", "params", "truth"), BUNDLED, ids=lambda x: getattr(x, "__name__", "")
)
def test_a_bundled_bug_is_caught_at_another_size(model, params, truth):
    assert_only_the_bug_is_caught(model, truth, params=params)


@pytest.mark.parametrize("box", BUNDLED_BOXES, ids=lambda box: box.__name__)
def test_a_bundled_black_box_is_caught(box):
    assert_only_the_bug_is_caught(box, samples=6000, params={"n": 3})


def test_nan_reaches_the_location_of_a_site():
    @twins(ApproxDP(1, 1e-5), Records(Real(-1, 1, (2,), nan=True), 2))
    def model(data, fixed=False):
        rows = jnp.nan_to_num(data) if fixed else data
        rows /= jnp.maximum(1, jnp.linalg.norm(rows, axis=1, keepdims=True))
        return numpyro.sample("sum", dist.Normal(rows.sum(axis=0), 7.5))

    assert_only_the_bug_is_caught(model)


def test_a_bound_in_the_billions_is_reached():
    @twins(ONE, Records(Real(0, math.inf), 3))
    def model(data, fixed=False):
        return data.clip(0, 3e9).sum() + laplace(3e9 if fixed else 2e9)

    assert_only_the_bug_is_caught(model, 1.5)


def test_a_black_box_is_given_very_large_values():
    @black_box(claim=ONE, data=Records(Real(0, math.inf), 3), sweep={"fixed": [False, True]})
    def box(data, rng, fixed=False):
        return data.clip(0, 1e11).sum() + rng.laplace(0, 1e11 if fixed else 3e10)

    assert_only_the_bug_is_caught(box, 10 / 3, samples=5000)


def test_clipping_after_the_sum():
    # 3.73063 is the least noise for a sensitivity of 1.
    @twins(ApproxDP(1, 1e-5), Records(Ball(5, 2), 2, "add_remove"))
    def model(data, fixed=False):
        def clipped(rows):
            return rows / jnp.maximum(1, jnp.linalg.norm(rows, axis=-1, keepdims=True))

        total = clipped(data).sum(axis=0) if fixed else clipped(data.sum(axis=0))
        return total + normal(3.731, (2,))

    assert_only_the_bug_is_caught(model)


def test_a_user_is_bounded_under_each_key_but_not_across_them():
    @twins(PureDP(0.5), Users({"key": Integer(0, 4), "amount": Real(0, 2)}, n=1, max_records=2))
    def model(key, amount, user, fixed=False):
        totals = jnp.zeros(5).at[key].add(amount).clip(0, 2)
        return totals * (2 / jnp.maximum(totals.sum(), 2) if fixed else 1) + laplace(4.0, (5,))

    assert_only_the_bug_is_caught(model, 1)


def test_a_users_rows_are_taken_to_be_together():
    @twins(ONE, Users(Real(0, 1), n=2, max_records=2))
    def model(data, fixed=False):
        same = data["user"][:, None] == data["user"]
        earlier = jnp.tril(same, -1) if fixed else same & jnp.eye(len(same), k=-1, dtype=bool)
        return data["value"] @ ~earlier.any(axis=1) + laplace()

    assert_only_the_bug_is_caught(model, 2, samples=1_000_000)


def laplace_keys(counts, delta, slip):
    return (counts > 0) & (counts + laplace(1.0, (4,)) > 1 - math.log(2 * delta) - slip)


def gaussian_keys(counts, delta, slip):
    noisy = jnp.where(counts == 0, -jnp.inf, counts + normal(8.0, (4,)))
    return jnp.where(noisy > 1 + 8 * stats.norm.isf(delta) - slip, noisy, jnp.nan)


def geometric_keys(counts, delta, slip):
    up, down = numpyro.sample("noise", dist.Geometric(1 - 1 / math.e), sample_shape=(2, 4))
    # The noise reaches k with probability exp(-k) / (1 + 1/e).
    least = math.ceil(-math.log(delta * (1 + 1 / math.e)))
    return (counts + up - down >= 1 + least - slip) * (counts > 0) * (counts + up - down)


@pytest.mark.parametrize(
    ("keys", "delta"), [(laplace_keys, 1e-6), (gaussian_keys, 1e-9), (geometric_keys, 1e-12)]
)
def test_a_threshold_is_off_by_one_at_a_delta_too_small_to_count(keys, delta):
    @twins(ApproxDP(1, delta), Records(Integer(0, 3), 1, "add_remove"))
    def model(data, fixed=False):
        return keys(jnp.bincount(data, length=4), delta, 0 if fixed else 1)

    assert_only_the_bug_is_caught(model, samples=500_000)


def test_zero_times_nan_does_not_make_an_output_impossible():
    # Passing the threshold is a 1-DP event, and gives 0 on both sides.
    @mechanism(claim=ONE, data=Records(Integer(0, 1), 1))
    def model(data):
        noisy = data[0] + laplace()
        return (data[0] > 0) * jnp.where(noisy > 12, jnp.minimum(noisy, 12) - 12, jnp.nan)

    assert check(model, samples=200_000).results[0].verdict == "not_refuted"


def test_a_site_is_given_a_fixed_key():
    @twins(ONE, Records(Real(0, 1), 2))
    def model(data, fixed=False):
        return data.sum() + laplace(rng_key=None if fixed else jax.random.key(0))

    assert_only_the_bug_is_caught(model)
