"""One order of the records may stand for all only where every order gives the same release."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_expit
from support import audit, coin, runner_of

from auditor import Integer, OneOf, PureDP, Records
from auditor.program.symmetry import symmetry_of

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")
CODES = Records(Integer(0, 2), n=3)


def one_hot(data, size=3):
    return jax.vmap(lambda value: jnp.zeros(size, int).at[value].add(1))(data)


def ignores_order(statistic):
    program = runner_of(lambda data: statistic(data), CODES).typical_program
    return symmetry_of(program, CODES._typical()).obstacle is None


@pytest.mark.parametrize(
    ("statistic", "is_symmetric"),
    [
        (jnp.sum, True),
        (lambda data: jnp.clip(data, 0, 1).mean(), True),
        (lambda data: jnp.sort(data)[1], True),
        (lambda data: jnp.bincount(data, length=3), True),
        (lambda data: (data[:, None] > jnp.arange(3)).sum(0), True),
        (lambda data: one_hot(data).sum(0), True),
        (lambda data: data, False),
        (lambda data: data[0], False),
        (lambda data: (data * jnp.arange(3)).sum(), False),
        (lambda data: (data[:, None] > jnp.arange(3)).sum(1), False),
        (lambda data: (data[:, None] * data).sum(0), False),
        (lambda data: jnp.bincount(data, jnp.arange(3.0), length=3), False),
        (lambda data: jnp.zeros(3).at[jnp.arange(3)].add(data), False),
        (lambda data: jnp.cumsum(data).sum(), False),
        (one_hot, False),
        (lambda data: jax.vmap(lambda row, k: row[k])(jnp.eye(3), data).sum(), False),
        (jnp.argmax, False),
        (jnp.argsort, False),
        (lambda data: jax.lax.scan(lambda total, x: (2 * total + x, None), 0, data)[0], False),
    ],
)
def test_order_is_ignored_only_where_it_cannot_matter(statistic, is_symmetric):
    assert ignores_order(statistic) == is_symmetric


# The table is square, so a rule that mistakes an axis still gets shapes that fit.
TABLE = np.array([[0, 2, 1], [1, 1, 0], [2, 0, 2]])
WIDENINGS = [
    one_hot,
    lambda v: jnp.asarray(TABLE)[v],
    lambda v: jnp.asarray(TABLE)[:, v],
    lambda v: v[:, None] * TABLE[0],
    lambda v: jax.vmap(lambda row, k: row.at[k].set(2))(TABLE, v),
    lambda v: jax.vmap(lambda k: jnp.zeros(3, int).at[k].max(k), out_axes=1)(v),
]
MIDDLES = [
    lambda m: m,
    jnp.transpose,
    lambda m: m @ TABLE,
    lambda m: m.T @ m,
    lambda m: jnp.sort(m, 0),
    lambda m: jnp.take_along_axis(m, m % 3, 1),
    lambda m: jnp.take_along_axis(m, m % 3, 0),
]
ENDINGS = [
    lambda m: m.sum(0),
    lambda m: m.max(1),
    lambda m: m.argmax(1).sum(),
    lambda m: m.argmax(0).sum(),
    lambda m: jnp.zeros(3, int).at[m[:, 0] % 3].add(m.sum(1)),
]


@settings(max_examples=120)
@given(*(st.sampled_from(steps) for steps in (WIDENINGS, MIDDLES, ENDINGS)))
def test_a_proof_of_symmetry_holds_in_every_order(widening, middle, ending):
    def statistic(data):
        return ending(middle(widening(data)))

    if ignores_order(statistic):
        datasets = np.array(list(itertools.product(range(3), repeat=3)))
        releases = jax.vmap(statistic)(np.concatenate([datasets, np.sort(datasets)]))
        np.testing.assert_array_equal(*np.split(releases, 2))


def test_unary_encoding_under_vmap_is_not_accused():
    def model(data):
        return one_hot(data) ^ coin(0.25, (2, 3))

    result = audit(model, PureDP(2 * math.log(3)), Records(Integer(0, 2), n=2))
    assert result.verdict == "verified"
    assert result.lower == pytest.approx(2 * math.log(3))


def test_records_that_are_picked_out_after_a_vmap_are_a_leak():
    def model(data):
        return one_hot(data, 2)[0, 1] * one_hot(data, 2)[1, 0]

    result = audit(model, data=Records(Integer(0, 1), n=3))
    assert (result.verdict, result.lower) == ("violated", math.inf)


@pytest.mark.parametrize(
    ("values", "verdict"), [((0.1, 0.2), "violated"), ((0.125, 0.1875), "verified")]
)
def test_the_floor_of_a_float_sum_is_audited_in_each_order_that_rounds_otherwise(values, verdict):
    def logit(data):
        return jnp.floor(data.sum() * 10) - 9

    def model(data):
        return numpyro.sample("out", dist.Bernoulli(logits=logit(data)))

    datasets = itertools.product(values, repeat=5)
    logits = {records: float(logit(jnp.array(records))) for records in datasets}
    truth = max(
        log_expit(sign * logits[a]) - log_expit(sign * logits[b])
        for a, b in itertools.product(logits, repeat=2)
        for sign in (1, -1)
        if np.not_equal(a, b).sum() == 1
    )
    result = audit(model, data=Records(OneOf(*values), n=5))
    assert result.verdict == verdict
    assert result.lower == pytest.approx(truth)
