"""JAX caches a jitted helper with the key of the trace that first called it."""

import jax
import numpyro
import numpyro.distributions as dist
import pytest
from support import audit, normal

from auditor import GaussianDP, Real, Records, compare, mechanism

pytestmark = pytest.mark.usefixtures("unoptimised")


def test_risk_is_measured_when_the_model_and_the_population_draw_in_jitted_helpers():
    noisy = jax.jit(lambda x: x + normal())
    uniform = jax.jit(lambda high: high * numpyro.sample("u", dist.Uniform()))

    @mechanism(
        data=Records(Real(0, 1), n=4),
        population=lambda: uniform(1.0),
        loss=lambda release, record: (release - record) ** 2,
    )
    def mean(data):
        return noisy(data.mean())

    risk = compare(mean, only="risk", samples=100_000).results[0].generalization.risk
    # The variances of the noise, of the mean, and of a fresh record.
    assert 1 < risk.lower <= 1 + 1 / 48 + 1 / 12 <= risk.upper < 1.2


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
def test_a_pass_says_that_a_jitted_draw_repeats_outside_the_audit(wrap):
    noisy = wrap(lambda x: x + normal(10.0))
    result = audit(lambda data: noisy(data.sum()), GaussianDP(1.0), samples=200)
    assert result.verdict == "not_refuted"
    assert any("jitted" in note for note in result.notes) == (wrap is jax.jit)
