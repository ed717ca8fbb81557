"""Mechanisms as a newcomer first writes them."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from support import ONE, UNIT, audit

from auditor import AuditError, Real, Records, check, mechanism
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
def test_a_median_is_audited_at_a_narrow_gap(divisor, verdict):
    result = audit(median(divisor), data=Records(Real(0, 1), n=14), samples=1_500_000)
    assert result.verdict == verdict
    # Datasets with wide gaps show about two thirds of it.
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
