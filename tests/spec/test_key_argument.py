"""An argument named `key` or `rng_key` gets a JAX key, wherever it would get nothing else."""

import math

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import ONE, ONE_BIT, UNIT

from auditor import Real, Records, black_box, check, compose, mechanism
from auditor.backends.plain import LoopedRunner
from auditor.errors import AuditError
from auditor.spec.cases import settings_of
from auditor.spec.mechanism import mechanism_of

pytestmark = pytest.mark.usefixtures("unoptimised")

COLUMNS = Records({"x": Real(0, 1), "key": Real(0, 1)}, n=2)


def setting_of(function, overrides=None, decorator=mechanism, **stated):
    marked = decorator(**{"claim": ONE, "data": UNIT} | stated)(function)
    (setting,) = settings_of([mechanism_of(marked)], overrides or {})
    return setting


def kind_of(value):
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return "key"
    return "data" if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize(
    ("function", "stated", "expected"),
    [
        (lambda data, key: (data, key), {}, ["data", "key"]),
        (lambda rng_key, data, scale=2: (rng_key, data, scale), {}, ["key", "data", 2]),
        (lambda data, scale=2, *, key: (data, scale, key), {}, ["data", 2, "key"]),
        (lambda key: (key,), {}, ["data"]),
        (lambda key, scale=2: (key, scale), {}, ["data", 2]),
        (lambda key, scale: (key, scale), {"sweep": {"scale": [3]}}, ["data", 3]),
        (lambda key, rng_key: (key, rng_key), {}, ["data", "key"]),
        (lambda data, key=None: (data, key), {}, ["data", None]),
        (lambda data, key: (data, key), {"sweep": {"key": [3]}}, ["data", 3]),
        (lambda data, key: (data, key), {"overrides": {"key": 4}}, ["data", 4]),
        (lambda rng_key, x, key: (rng_key, x, key), {"data": COLUMNS}, ["key", "data", "data"]),
    ],
)
def test_each_argument_gets_what_the_manual_says(function, stated, expected):
    setting = setting_of(function, **stated)
    with numpyro.handlers.seed(rng_seed=0):
        assert list(map(kind_of, setting.call(setting.domain._typical()))) == expected


def test_a_black_box_gets_no_key():
    with pytest.raises(AuditError, match="key has no value"):
        setting_of(lambda data, key: 0, decorator=black_box)


def test_a_posterior_is_told_to_take_no_key():
    @mechanism(claim=ONE, data=UNIT)
    def model(data, key):
        numpyro.sample("x", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=data)

    with pytest.raises(AuditError, match="key argument"):
        check(model, jobs=1)


def test_plain_runs_give_each_run_and_each_draw_its_own_key():
    setting = setting_of(lambda key, data: jax.random.uniform(key), draws=2)
    assert np.unique(LoopedRunner(setting).run(np.zeros(3), 0, 5)[1:]).size == 10


@pytest.mark.parametrize(("epsilon", "verdict"), [(1.25, "violated"), (1.0, "verified")])
def test_each_part_of_a_composition_has_its_own_key(epsilon, verdict):
    @mechanism(claim=ONE, data=ONE_BIT)
    def respond(key, data):
        return data[0] ^ jax.random.bernoulli(key, 1 / (1 + math.exp(epsilon)))

    (result,) = check(compose(respond, respond), jobs=1).results
    assert (result.verdict, result.lower) == (verdict, pytest.approx(2 * epsilon))
