"""Large mechanisms keep their verdicts on the paths that save time and memory."""

import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from support import ONE, UNIT, audit, laplace, normal

from auditor import GaussianDP, Integer, PureDP, Records, check, mechanism
from auditor.backends.budget import Budget

pytestmark = pytest.mark.usefixtures("unoptimised")


def test_a_posterior_with_the_most_hypotheses_is_listed():
    def model(data):
        choice = numpyro.sample("choice", dist.Categorical(logits=jnp.zeros(65_536)))
        numpyro.factor("fit", 0.5 * data.sum() * (choice % 2))

    result = audit(model, PureDP(0.1), Records(Integer(0, 1), n=3), samples=None)
    assert result.lower == pytest.approx(math.log((1 + math.exp(1.5)) / (1 + math.e)))


def test_much_gaussian_noise_is_integrated_exactly():
    size = 2_200_000
    result = audit(lambda data: data.sum() + normal(0.5, (size,)).sum() / size**0.5, GaussianDP(1))
    assert result.method == "exact"
    assert result.lower == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize(("scale", "verdict"), [(4.0, "violated"), (40.0, "not_refuted")])
def test_many_draws_of_a_release_in_two_parts_are_independent(scale, verdict):
    @mechanism(claim=ONE, data=UNIT, draws=40)
    def model(data):
        noisy = data.sum() + laplace(scale)
        return noisy, noisy > 0

    (result,) = check(model, samples=50_000).results
    assert result.verdict == verdict
    assert result.lower <= 40 / scale


def test_an_audit_that_is_cut_off_is_no_pass(monkeypatch):
    monkeypatch.setattr(Budget, "seconds_to_cutoff", -1.0)
    result = audit(lambda data: data.sum() + laplace(), time=10)
    assert result.verdict == "inconclusive"
    assert any("did not fit in the time: raise --time" in note for note in result.notes)
