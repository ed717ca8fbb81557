"""Mechanisms as a newcomer first writes them."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from support import ONE, UNIT, audit

from auditor import AuditError, Real, Records, check, compare, mechanism
from auditor.job import Finding
from auditor.methods.posterior import _doubting_a_noisy_pass
from auditor.spec.loading import load


def median(divisor):
    """Smith's (2011). Ranks have sensitivity 1, so its ε is 2 / divisor."""

    def model(data):
        edges = jnp.concatenate([jnp.zeros(1), jnp.sort(data), jnp.ones(1)])
        distances = jnp.abs(jnp.arange(len(data) + 1) - len(data) / 2)
        logits = jnp.log(jnp.diff(edges)) - distances / divisor
        gap = numpyro.sample("gap", dist.Categorical(logits=logits))
        return numpyro.sample("point", dist.Uniform(edges[gap], edges[gap + 1]))

    return model


@pytest.mark.parametrize(("divisor", "verdict"), [(2.0, "not_refuted"), (1.4, "violated")])
def test_a_median_is_audited_away_from_the_corners(divisor, verdict):
    result = audit(median(divisor), data=Records(Real(0, 1), n=14), samples=1_500_000)
    assert result.verdict == verdict
    # The corners show about two thirds of it.
    assert 0.75 * 2 / divisor < result.lower <= 2 / divisor
    assert "point" not in [site.name for site in result.sites]


@pytest.mark.parametrize(
    "model", [lambda J, sigma, y=None: None, lambda J=8, sigma=1.0, y=None: None]
)
def test_a_model_whose_data_come_last_is_told_how_to_get_them(model):
    with pytest.raises(AuditError, match=r'first argument, J\. .*Records\({"y"'):
        check(mechanism(claim=ONE, data=UNIT)(model))


def test_a_name_that_the_package_lacks_gets_the_list(write):
    with pytest.raises(AuditError, match=r"Categorical.*It has: .*OneOf"):
        load(str(write("from auditor import Categorical")))


def test_compare_refuses_a_stray_population_before_it_searches(monkeypatch):
    monkeypatch.setattr("auditor.engine.runners.RunnerCache.run", None)
    stray = mechanism(data=UNIT, population=dist.Normal(0.5, 0.2))(median(2.0))
    with pytest.raises(AuditError, match="not in the domain"):
        compare(stray)


def test_a_gap_asks_for_the_population_and_the_loss_at_once():
    (column,) = compare(mechanism(data=UNIT)(median(2.0)), only="gap").results
    assert "population=" in column.generalization.gap.unavailable
    assert "loss=" in column.generalization.gap.unavailable


@pytest.mark.parametrize(("estimate", "can_pass"), [(1.1, True), (3.5, False)])
def test_chains_that_point_far_past_the_claim_give_no_pass(estimate, can_pass):
    noisy = Finding("posterior", "asymptotic", 0.0, estimate, None, None, {}, tuple)
    assert _doubting_a_noisy_pass(ONE, noisy).could_refute == can_pass
