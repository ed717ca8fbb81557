"""A loss that grows without bound reads as that, while the JSON keeps its certified figure."""

import json
import math
import re

import numpyro
import numpyro.distributions as dist
import pytest
from support import ONE, UNIT, audit, laplace, normal

from auditor import ApproxDP, KLPrivacy, Real, Records, check, compare, mechanism
from auditor.models.normal_mean import normal_mean
from auditor.report.changes import details_of
from auditor.report.columns import describe_entry, sheet_of
from auditor.report.gallery import in_brief
from auditor.report.junit import to_junit
from auditor.report.losses import at_least
from auditor.report.model import Fields
from auditor.report.page import to_html
from auditor.report.results import as_text

pytestmark = pytest.mark.usefixtures("unoptimised")
VAST_FIGURE = re.compile(r"\d\.?\d*e\+\d")


def measured(result):
    return re.search(r"measured +(.*)", as_text(result, 0.9))[1]


def test_a_pure_claim_on_gaussian_noise_looks_unbounded():
    model = mechanism(claim=ONE, data=UNIT)(lambda data: data.sum() + normal(1e-3))
    report = check(model, samples=200)
    assert measured(report.results[0]).startswith("ε looks unbounded: still growing past a million")
    assert 1e6 < json.loads(report.to_json())["results"][0]["lower"] < math.inf
    assert "At δ = 0, ε looks unbounded" in to_html(report)
    assert not VAST_FIGURE.search(to_junit(report).decode())


@pytest.mark.parametrize(
    ("high", "clip", "shown"),
    [
        (math.inf, math.inf, "ε looks unbounded"),
        # Both have a true ε of 1e6 / 2e4, and a witness as far out.
        (1e6, math.inf, "ε ≥ 49.99"),
        (math.inf, 1e6, "ε ≥ 49.99"),
    ],
)
def test_only_a_loss_that_grows_with_unbounded_records_looks_unbounded(high, clip, shown):
    data, claim = Records(Real(0, high), n=2), ApproxDP(1, 1e-5)
    result = audit(lambda data: data.clip(0, clip).sum() + laplace(2e4), claim, data, samples=400)
    assert measured(result).startswith(shown)


def test_a_comparison_shows_no_vast_figure():
    only = ["pure_dp", "random_dp", "worst_replacement"]
    report = compare(normal_mean, only=only, params={"n": 4}, samples=200_000)
    assert report.results[0].variants.pure_dp.lower > 1e6
    for shown in in_brief(report), report._repr_html_(), to_html(report):
        assert "looks unbounded" in shown
        assert not VAST_FIGURE.search(shown)


def test_a_persons_worst_change_among_unbounded_records_looks_unbounded():
    stated = mechanism(data=Records(Real(0, math.inf), n=1), population=dist.Uniform())
    report = compare(stated(lambda data: data.sum() + laplace(30.0)), only=["worst_replacement"])
    assert sheet_of(report).grids[0].rows[0][1].startswith("looks unbounded for everyone")


def test_a_comparison_keeps_a_large_finite_loss():
    model = mechanism(data=UNIT, population=dist.Uniform())(lambda data: data.sum() + laplace(0.02))
    assert re.search("pure ε ≥ (49.99|50)", in_brief(compare(model, only=["pure_dp"], samples=400)))


def test_a_vast_risk_is_in_the_users_units_and_stays_a_number():
    limits = Fields(lower=3e7, estimate=4e7, upper=5e7)
    risk = Fields(limits, guarantee="asymptotic", scope="population", notes=[])
    assert describe_entry(risk) == "≈ 4e+07 (3e+07 to 5e+07)"


def test_a_vast_figure_is_called_no_more_than_vast():
    assert at_least(2.5e11) == "is over a million"
    assert at_least(2.5e11, claimed=1e12) == "≥ 2.5e+11"
    ranges = {"before": [1.0, 1.0], "now": [2.5e11, 3.5e155]}
    change = Fields(change="rose", claim=Fields(notion="pure_dp"), notes=[], **ranges)
    assert details_of(change)[-1] == "ε was 1, and is over a million"


@pytest.mark.parametrize(("clip", "is_growing"), [(math.inf, True), (30.0, False)])
def test_a_posterior_of_clipped_records_does_not_look_unbounded(clip, is_growing):
    def model(data):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("seen", dist.Normal(mean), obs=data.clip(0, clip))

    # The posterior is Normal(x / 2, 1 / 2), so a clipped record gives a KL of 30² / 4.
    result = audit(model, KLPrivacy(1.0), Records(Real(0, math.inf), n=1))
    assert ("looks unbounded" in measured(result)) == is_growing
    assert is_growing or result.lower == pytest.approx(225, rel=0.01)


@pytest.mark.parametrize(
    ("scope", "biased_low", "upper", "shown"),
    [
        ("population", False, 3.0, "≈ 2 (1 to 3)"),
        ("population", False, None, "≈ 2 (≥ 1)"),
        ("population", True, 3.0, "≥ 1, ≤ 3"),
        ("population", True, None, "≥ 1"),
        ("domain", True, 3.0, "≥ 1, ≤ 3"),
        # This upper limit is of one pair and event, and says nothing of the worst.
        ("witness", True, 3.0, "≥ 1"),
    ],
)
def test_only_a_figure_that_is_not_biased_low_is_called_an_estimate(
    scope, biased_low, upper, shown
):
    limits = Fields(lower=1.0, estimate=2.0, upper=upper, biased_low=biased_low)
    assert describe_entry(Fields(limits, guarantee="finite_sample", scope=scope, notes=[])) == shown
