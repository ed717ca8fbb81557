import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest

from auditor import OnAverageKL, Real, Records, mechanism
from auditor.average.generalization import measure_generalization
from auditor.backends.budget import Budget
from auditor.core.error_budget import ErrorBudget
from auditor.engine.runners import RunnerCache
from auditor.errors import Inconclusive
from auditor.options import Options
from auditor.spec.cases import expand
from auditor.spec.mechanism import mechanism_of


def choice(data, limit):
    guess = numpyro.sample("guess", dist.Bernoulli(0.5))
    numpyro.factor("fit", jnp.where(data.sum() > limit, -jnp.inf, 0.0))
    return guess


def generalization(limit, loss=lambda guess, record: jnp.abs(guess - record), budget=(512, None)):
    """Measure it without `compare`, whose search for the worst pair would meet the fault first."""
    stated = mechanism(
        claim=OnAverageKL(0),
        data=Records(Real(0, 1), n=2),
        population=dist.Uniform(0.0, 1.0),
        loss=loss,
    )
    (case,) = expand([mechanism_of(stated(choice))], {"limit": limit})
    bench = RunnerCache(Options.checked(0, 0.99, None, None, "auto", 1))
    return bench.run(
        case,
        lambda job: measure_generalization(job, bench.population(case.setting)),
        Budget(*budget),
        stream=(0,),
        errors=ErrorBudget(0.01),
        on_progress=lambda job: None,
    )


def test_a_resampled_dataset_with_no_posterior_is_inconclusive():
    assert generalization(limit=2)[0].estimate == pytest.approx(0.5)
    with pytest.raises(Inconclusive, match="a resampled dataset has no posterior"):
        generalization(limit=1.5)


def test_an_infinite_loss_is_inconclusive():
    with pytest.raises(Inconclusive, match="infinite or NaN"):
        generalization(2, lambda guess, record: jnp.where(record > 0.9, math.inf, guess))


def test_a_budget_of_time_alone_gives_the_risk():
    assert generalization(limit=2, budget=(None, 2.0))[0].estimate == pytest.approx(0.5)
