"""Where a tight method did not apply, the result names it, the cause and the line."""

import inspect
import re

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from support import ONE, UNIT, audit

from auditor import ApproxDP, Integer, PureDP, Real, Records, check, mechanism, subsample

pytestmark = pytest.mark.usefixtures("unoptimised")


def by_key(data):
    key = numpyro.prng_key()
    noise = 9 * jax.random.normal(key) + jax.random.normal(key)  # here
    return data.sum() + noise


def rounded(data):
    noisy = data.sum() + numpyro.sample("noise", dist.Normal(0.0, 9.0))
    return jnp.round(noisy)  # here


def untrusted(data):
    return numpyro.sample("out", dist.SoftLaplace(data.sum(), 9.0))  # here


def many_coins(data):
    coins = numpyro.sample("coins", dist.Bernoulli(0.5).expand([400]))  # here
    return coins.sum() + data.sum().round()


def branching(data):
    scale = 9.0
    if data.sum() > 99:  # here
        scale = 10.0
    return numpyro.sample("out", dist.Laplace(data.sum(), scale))


def marked_place(model):
    lines, first = inspect.getsourcelines(model)
    line = first + next(k for k, text in enumerate(lines) if "# here" in text)
    return rf"test_obstacles\.py:{line}\b"


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (by_key, "neither the exact nor the trace method applied.* has no key of its own"),
        (rounded, "the exact method did not apply.*`round`.* not linear in the noise"),
        (untrusted, "the exact method did not apply.* SoftLaplace has no trusted density"),
        (many_coins, "the exact method did not apply.* over 65,536 outcomes.* 'coins'"),
        (branching, "Python control flow.* fell back to plain runs"),
    ],
)
def test_the_note_names_the_method_the_cause_and_the_line(model, words):
    result = audit(model, ApproxDP(1.0, 1e-3), UNIT, samples=5000)
    (note,) = (note for note in result.notes if re.search(words, note))
    assert re.search(marked_place(model), note)


def test_a_finite_domain_that_is_not_verified_says_what_reads_the_order():
    def model(data):
        total = jnp.cumsum(data)[-1]  # here
        return numpyro.sample("out", dist.Bernoulli(logits=total / 2))

    result = audit(model, data=Records(Integer(0, 1), n=40))
    (note,) = (note for note in result.notes if "not every pair was computed" in note)
    assert re.search(marked_place(model), note)


def test_a_large_poisson_subsample_gives_its_size_as_the_cause():
    @mechanism(claim=ONE, data=Records(Real(0, 1), n=25, neighbours="add_remove"))
    def total(data):
        return numpyro.sample("out", dist.Laplace(data.sum()))

    (result,) = check(subsample(total, 0.999, claim=PureDP(1.0)), samples=200).results
    assert any("Poisson subsample of over 24 records" in note for note in result.notes)
