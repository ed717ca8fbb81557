"""A proof in a report: its heading, its fields, and how it is held against the search."""

import json
import math
from dataclasses import replace

import jax.numpy as jnp
import pytest
from jsonschema import validate
from support import LAPLACE_KL, LAPLACE_TV, UNIT, audit, laplace

from auditor import AuditError, PureDP, Real, Records, black_box, check, compare, mechanism
from auditor.engine import series
from auditor.engine.runners import RunnerCache
from auditor.proof.prover import FINITE_STATE, Proof
from auditor.report.columns import describe_entry
from auditor.report.files import schema
from auditor.report.results import as_text
from auditor.testing import assert_private

pytestmark = pytest.mark.usefixtures("unoptimised")
FEW = 40_000


def noisy_sum(data):
    return data.sum() + laplace()


def test_a_proved_claim_keeps_its_verdict_and_gets_a_short_search():
    report = check(mechanism(claim=PureDP(1), data=UNIT)(noisy_sum))
    (result,) = report.results
    found, text = result.accounting, as_text(result, report.confidence)
    assert (result.verdict, found.status, found.scope) == ("not_refuted", "proved", "domain")
    assert 0.99 < result.lower <= found.loss == pytest.approx(1)
    assert result.samples < 1_200_000
    (step,) = found.steps
    assert (step.name, step.distribution, step.scale, step.sensitivity) == (
        "noise",
        "Laplace",
        1,
        1,
    )
    assert text.startswith("PROVED")
    assert "real arithmetic, ideal samplers and the declared domain" in text
    assert "not a proof" not in text
    validate(json.loads(report.to_json()), schema())


def test_a_short_search_that_is_cut_off_leaves_the_claim_proved(monkeypatch):
    monkeypatch.setattr("auditor.backends.budget._SHORT_SECONDS", -5.0)
    result = audit(noisy_sum, samples=None)
    assert (result.verdict, result.accounting.status) == ("not_refuted", "proved")
    assert "confirmed no bound" in as_text(result, 0.99)


def test_a_bound_above_the_claim_is_shown_and_searched_where_it_is_attained():
    def model(data):
        return jnp.where(jnp.abs(data * 7 - 2.2) < 1e-4, 3.0, data).sum() + laplace()

    result = audit(model, samples=FEW)
    assert result.verdict == "violated"
    assert 2 < result.lower <= result.accounting.proved_loss == pytest.approx(3)
    assert "ε ≤ 3 on the whole domain" in as_text(result, 0.99)


def test_requiring_a_proof_fails_with_the_reason_that_there_is_none():
    assert_private(mechanism(claim=PureDP(1), data=UNIT)(noisy_sum), samples=FEW, require="proved")
    boxed = black_box(claim=PureDP(1), data=UNIT)(lambda data, rng: data.sum() + rng.laplace())
    with pytest.raises(AssertionError, match="a black box shows no program"):
        assert_private(boxed, samples=2000, require="proved")


def test_a_lower_bound_that_persists_above_the_proof_is_an_internal_error(monkeypatch):
    monkeypatch.setattr(RunnerCache, "proof", lambda *_: Proof(0.5))
    with pytest.raises(
        AuditError, match=r"internal error: .* ε ≤ 0\.5, but fresh runs show ε ≥ (0\.99|1 )"
    ):
        audit(noisy_sum, samples=FEW)
    with pytest.raises(AuditError, match="internal error"):
        compare(mechanism(data=UNIT)(noisy_sum), only="pure_dp", samples=FEW)


def test_a_violation_withdraws_a_proof_that_rested_on_an_assumption(monkeypatch):
    monkeypatch.setattr(RunnerCache, "proof", lambda *_: Proof(0.5, assumptions=(FINITE_STATE,)))
    result = audit(noisy_sum, PureDP(0.5), samples=FEW)
    assert result.verdict == "violated"
    assert FINITE_STATE in result.accounting.proof_reason


def test_a_lower_bound_that_was_above_the_proof_by_chance_accuses_nobody(monkeypatch):
    right = series.bound_loss

    def lucky(job, errors):
        right(job, errors)
        job.best = replace(job.best, lower=1.2)

    monkeypatch.setattr(series, "bound_loss", lucky)
    result = audit(noisy_sum, samples=FEW, confidence=0.5)
    assert (result.verdict, result.accounting.status) == ("not_refuted", "proved")
    assert 0.99 < result.lower <= 1


def test_a_comparison_shows_both_sides():
    report = compare(mechanism(data=UNIT)(noisy_sum), only=["pure_dp", "kl", "tv"], samples=3 * FEW)
    variants = report.results[0].variants
    for name, truth in {"pure_dp": 1, "kl": LAPLACE_KL, "tv": LAPLACE_TV}.items():
        entry = variants[name]
        assert entry.lower <= entry.accounted.loss == pytest.approx(truth, rel=1e-6)
        assert (entry.accounted.scope, entry.accounted.guarantee) == ("domain", "proved")
    assert describe_entry(variants.pure_dp).endswith(", ≤ 1 proved")
    validate(json.loads(report.to_json()), schema())


def test_a_comparison_proves_nothing_of_an_unbounded_loss():
    unbounded = mechanism(data=Records(Real(0, math.inf), 3))(noisy_sum)
    assert (
        "accounted"
        not in compare(unbounded, only="pure_dp", samples=FEW).results[0].variants.pure_dp
    )


def test_a_baseline_rises_with_less_noise_and_not_with_a_looser_proof(write, dpaudit):
    source = """
        @mechanism(claim=PureDP(5), data=Records(Real(0, 1), 5))
        def total(data):
            return {} + numpyro.sample("noise", dist.Laplace(0.0, {}))
    """
    budget = "--samples", "20000"
    write(source.format("data.sum()", 1))
    assert dpaudit("check", "mechanism.py", *budget, "--json", "old.json").returncode == 0
    for statistic, scale, status in ("jnp.sort(data).sum()", 1, 0), ("data.sum()", 0.98, 1):
        write(source.format(statistic, scale))
        run = dpaudit("check", "mechanism.py", *budget, "--baseline", "old.json")
        assert run.returncode == status, run.stdout
