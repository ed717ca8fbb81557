"""In every kind of audit, the bounds' error rates add up to no more than 1 − confidence."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from support import ONE, audit, coin, laplace, normal

from auditor import (
    ApproxDP,
    GaussianDP,
    Integer,
    KLPrivacy,
    OnAverageKL,
    Queries,
    RandomDP,
    Real,
    Records,
    black_box,
    check,
    compare,
    mechanism,
)
from auditor.core.error_budget import ErrorBudget
from auditor.engine.series import Audit
from auditor.options import Options
from auditor.regression.baseline import AgainstBaseline
from auditor.regression.replay import ReportReplay
from auditor.regression.stored import StoredReport
from auditor.spec.cases import expand
from auditor.spec.loading import load
from auditor.stats import betting

pytestmark = pytest.mark.usefixtures("unoptimised")
CONFIDENCE = 0.9
TWO = Records(Real(0, 1), n=2)
PEOPLE = {"data": TWO, "population": dist.Uniform(), "loss": lambda out, x: (out - x) ** 2}


class Ledger:
    """Keeps its own account of what is spent, and of the rates that the betting bound is given."""

    def __init__(self, monkeypatch):
        self.spent, self.used, self.purposes = [], set(), set()
        spend, take, bound = ErrorBudget.spend, ErrorBudget.take, betting._lower_bound

        def spending(budget, bounds=1):
            self.spent.append((spend(budget, bounds), bounds))
            self.purposes.update(budget.path)
            return self.spent[-1][0]

        def taking(budget, share, purpose):
            part = take(budget, share, purpose)
            part.path = (*getattr(budget, "path", ()), purpose)
            return part

        def bounding(values, counts, error_rate):
            self.used.add(error_rate)
            return bound(values, counts, error_rate)

        monkeypatch.setattr(ErrorBudget, "spend", spending)
        monkeypatch.setattr(ErrorBudget, "take", taking)
        monkeypatch.setattr(betting, "_lower_bound", bounding)

    def check(self, *purposes, is_joint=False):
        assert sum(rate * bounds for rate, bounds in self.spent) <= (1 - CONFIDENCE) * (1 + 1e-9)
        assert self.purposes >= set(purposes)
        # A joint bound tries many ways of sharing the rate of two.
        assert is_joint or self.used <= {rate for rate, _ in self.spent}


@pytest.fixture
def ledger(monkeypatch):
    return Ledger(monkeypatch)


def noisy_sum(data):
    return data.sum() + laplace()


def mixed_noise(data):
    return data.sum() + normal() + laplace(0.1, name="more")


def threshold(data):
    return (data.sum() > 0) & (data.sum() + laplace() > 12)


def training(data):
    def step(weight, _):
        gradient = (coin(0.3, data.shape) * jnp.clip(data + weight / 9, -1, 1)).sum()
        return (weight - 0.1 * (gradient + normal()),) * 2

    return scan(step, 0.0, None, length=2)[1]


def posterior(data):
    share = numpyro.sample("share", dist.Uniform())
    numpyro.factor("fit", share * data.sum())
    return share


def noisy_answers(data):
    return data + normal(1.0, data.shape)


CANARY = Records(Real(-1, 1), n=1, neighbours="add_remove")
AUDITS = {
    "two claims and floats": (
        (
            noisy_sum,
            [ONE, KLPrivacy(1)],
            TWO,
            {"samples": 20_000, "floats": True, "method": "trace"},
        ),
        ("counts", "trace", "the curve", "the low bits"),
    ),
    "a rare event": ((mixed_noise, ApproxDP(9, 1e-9), TWO, {"samples": 50_000}), ("tilted runs",)),
    "a threshold": (
        (threshold, ApproxDP(1, 1e-9), Records(Integer(0, 1), n=1), {"samples": 120_000}),
        ("ImpossibleOutputs",),
    ),
    "training": (
        (training, ApproxDP(9, 1e-5), CANARY, {"samples": 60_000}),
        ("GaussianNull", "a common event", "Sampling"),
    ),
    "a posterior": ((posterior, [ONE, KLPrivacy(1)], TWO, {}), ("the normalisers", "the nodes")),
    "one run": (
        (noisy_answers, GaussianDP(1), Queries(200, norm="l1"), {"method": "one-run"}),
        ("other numbers of guesses",),
    ),
}


@pytest.mark.parametrize(("stated", "purposes"), AUDITS.values(), ids=AUDITS)
def test_a_check_of_a_model(ledger, stated, purposes):
    model, claim, data, options = stated
    check(mechanism(claim=claim, data=data)(model), confidence=CONFIDENCE, **options)
    ledger.check(*purposes)


def test_an_exact_result_spends_nothing(ledger):
    assert audit(lambda data: data[0] ^ coin(0.4), data=Records(Integer(0, 1), n=1)).lower > 0
    assert ledger.spent == []


def test_a_black_box_with_its_short_audit_first(ledger):
    box = black_box(claim=ONE, data=TWO)(lambda data, rng: data.sum() + rng.laplace(0, 0.9))
    check(box, confidence=CONFIDENCE, jobs=1)
    ledger.check("QuickCounts", "an event", is_joint=True)


def test_claims_about_the_population(ledger):
    stated = mechanism(claim=[OnAverageKL(1), RandomDP(1, 0.2)], **PEOPLE)(noisy_sum)
    check(stated, confidence=CONFIDENCE, samples=8000, method="counts")
    ledger.check("some pairs", "the lower limit", "the quantile")


def test_a_comparison(ledger):
    compare(mechanism(**PEOPLE)(noisy_sum), confidence=CONFIDENCE, samples=8000)
    ledger.check("on_average_kl", "stability", "excess_empirical_risk", "risk")


@pytest.mark.parametrize("is_baseline", [False, True], ids=["replay", "baseline"])
def test_a_stored_report(write, tmp_path, monkeypatch, is_baseline):
    path = write("""
        @mechanism(claim=PureDP(1), data=Records(Real(0, 1), n=2))
        def total(data):
            return numpyro.sample("out", dist.Laplace(data.sum()))
    """)
    cases, options = expand(load(str(path)), {}), Options(0, CONFIDENCE, 20_000, None, "auto", 1)
    first = Audit(cases, options)
    first.run(keep_going=False)
    (tmp_path / "report.json").write_text(first.report().to_json(), encoding="utf-8")
    stored, ledger = StoredReport(str(tmp_path / "report.json")), Ledger(monkeypatch)
    if is_baseline:
        AgainstBaseline(lambda own: Audit(cases, own), stored, options).run(keep_going=False)
        ledger.check("the stored limits", "a stored witness", "its control", "the search")
    else:
        ReportReplay(stored, {}, options).run(keep_going=False)
        ledger.check("the stored event")
