"""A fault planted in the engine ends in an internal error, and never in a verdict."""

import itertools
import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from support import ONE, ONE_BIT, UNIT, audit, coin, laplace

from auditor import AuditError, Integer, KLPrivacy, Records, black_box, check
from auditor.methods import enumerators
from auditor.posterior.density import Density
from auditor.program import families
from auditor.program.symmetry import Symmetry

pytestmark = pytest.mark.usefixtures("unoptimised")


def is_refused():
    return pytest.raises(AuditError, match=r"internal error: .* there is no verdict")


def test_a_wrong_density_does_not_accuse(monkeypatch):
    def log_mass(self, params, value, rounding):
        return jnp.log(jnp.where(value == 1, params[0] / 4, 1 - params[0] / 4))

    monkeypatch.setattr(families._Bernoulli, "log_mass", log_mass)
    with is_refused():
        audit(lambda data: data[0] ^ coin(0.4321), data=ONE_BIT)


def test_a_wrong_proof_of_symmetry_does_not_verify(monkeypatch):
    # On records in rising order this is a coin, and in any other order it is not.
    def model(data):
        return jnp.where(jnp.all(data == jnp.sort(data)), coin(0.5), 2)

    codes = Records(Integer(0, 3), n=5)
    assert audit(model, data=codes).verdict == "violated"
    monkeypatch.setattr(enumerators, "symmetry_of", lambda program, dataset: Symmetry())
    with is_refused():
        audit(model, data=codes)


@pytest.mark.parametrize("claim", [ONE, KLPrivacy(0.5)], ids=["an event", "scores"])
def test_a_wrong_sampler_does_not_accuse(monkeypatch, claim):
    def sample(self, params, noise, shape):
        return params[0] + params[1] * noise / 4

    monkeypatch.setattr(families.LocationScale, "sample", sample)
    with is_refused():
        audit(lambda data: data.sum() + laplace(1.04321), claim, samples=100_000, method="counts")


def test_a_wrong_posterior_density_does_not_accuse(monkeypatch):
    def model(data):
        mean = numpyro.sample("mean", dist.Normal(0.0, 1.04321))
        numpyro.sample("seen", dist.Normal(mean), obs=data)

    right = Density.free_log_density
    monkeypatch.setattr(Density, "free_log_density", lambda *given: 4 * right(*given))
    with is_refused():
        audit(model, KLPrivacy(0.5), ONE_BIT)


def test_a_black_box_that_changes_its_law_as_it_is_called_gets_no_verdict():
    calls = itertools.count()

    @black_box(claim=ONE, data=UNIT)
    def runs_down(data, rng):
        return data.sum() + rng.laplace() if next(calls) < 39_000 else math.nan

    with pytest.raises(AuditError, match="If its calls share state"):
        check(runs_down, samples=40_000, jobs=1)
