"""A notion, a domain and a record type that only this file knows go through the whole auditor."""

import itertools
import json
import math
from dataclasses import dataclass
from xml.etree import ElementTree

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from stored_reports import replayed
from support import ONE_BIT, audit, coin, normal, unseen

from auditor import AuditError, PureDP, Records, Table, check, compose, group, mechanism, subsample
from auditor.report.files import schema_error
from auditor.report.junit import to_junit
from auditor.report.results import as_text
from auditor.spec.claims import Claim
from auditor.spec.datasets import Pair
from auditor.spec.domain import Domain, Listing
from auditor.spec.record_types import RecordType

pytestmark = pytest.mark.usefixtures("unoptimised")


@dataclass(frozen=True)
class Hellinger(Claim):
    """1 − Σ√(P·Q) ≤ squared."""

    squared: float

    _notion = "hellinger"
    _symbol = "H²"
    _measured = "squared"

    def _loss(self, log_p, log_q):
        return np.maximum((np.exp(log_p) - np.exp((log_p + log_q) / 2)).sum(axis=-1), 0.0)


class Clock(Domain):
    """An hour from 0 to 3. Neighbours are one hour apart, and 0 follows 3."""

    _relation = "the hand moves by an hour"

    def _are_neighbours(self, pair):
        are_hours = all(side.shape == (1,) and side[0] in range(4) for side in pair)
        return are_hours and (pair.a[0] - pair.b[0]) % 2 == 1

    def _seeds(self, hints):
        return (Pair(np.array([hour]), np.array([(hour + 1) % 4])) for hour in range(4))

    def _count_pairs(self, *, unordered=False):
        return 8

    def _listing(self, *, unordered=False):
        pairs = [(a, b) for a, b in itertools.permutations(range(4), 2) if (a - b) % 2]
        return Listing([np.arange(4)[:, None]], np.array(pairs))


class Even(RecordType):
    """0, 2, 4 or 6."""

    _numbers = 1

    def _landmarks(self, hints):
        return np.array([0, 6])

    def _random(self, rng, count):
        return 2 * rng.integers(4, size=count)

    def _contains(self, records):
        return records.ndim == 1 and bool(np.isin(records, [0, 2, 4, 6]).all())


def of_gaussians(mu):
    return 1 - math.exp(-(mu**2) / 8)


# The worst pair is 3 against 0, where the noise is shifted by one standard deviation.
TRUTH = of_gaussians(1)


@mechanism(claim=Hellinger(0.05), data=Clock())
def noisy_hour(hour):
    return hour[0] / 3 + unseen(jax.random.normal)


@pytest.fixture(scope="module")
def sampled():
    return check(noisy_hour, samples=200_000)


def test_a_finite_case_is_verified_at_the_closed_form():
    result = audit(lambda hour: coin(0.2 + 0.2 * hour[0]), Hellinger(0.21), Clock())
    assert (result.verdict, result.scope) == ("verified", "domain")
    assert result.lower == pytest.approx(1 - 2 * math.sqrt(0.2 * 0.8))


def test_a_known_density_is_integrated():
    result = audit(lambda hour: hour[0] / 3 + normal(), Hellinger(TRUTH), Clock())
    assert (result.verdict, result.method) == ("not_refuted", "exact")
    assert 0.999 * TRUTH < result.lower <= TRUTH


def test_sampling_comes_close_to_the_best_single_event(sampled):
    # The best is a half-line, whose two cells are 0.07622 apart.
    (result,) = sampled.results
    assert (result.verdict, result.guarantee) == ("violated", "finite_sample")
    assert 0.06 < result.lower <= 0.07623


def test_a_trace_stays_under_the_truth():
    result = audit(
        lambda hour: hour[0] / 3 + normal(), Hellinger(TRUTH), Clock(), 200_000, method="trace"
    )
    assert result.verdict == "not_refuted"
    assert 0.05 < result.lower <= TRUTH


def test_the_text_and_the_junit_report_name_the_claim(sampled):
    text = as_text(sampled.results[0], sampled.confidence)
    assert "H² ≤ 0.05" in text
    assert "H² ≥ 0.0" in text
    (case,) = ElementTree.fromstring(to_junit(sampled)).iter("testcase")
    assert case.get("name") == "noisy_hour: H² ≤ 0.05"
    assert case.find("failure").get("type") == "violated"


def test_draws_are_not_taken_to_add():
    def bit(data):
        bit = coin(0.5)
        numpyro.sample("seen", dist.Bernoulli(0.2 + 0.6 * bit), obs=data[0])
        return bit

    truth = 1 - 0.8**3  # The affinity of one draw is 0.8, and affinities multiply.
    (result,) = check(mechanism(claim=Hellinger(truth), data=ONE_BIT, draws=3)(bit)).results
    assert result.verdict == "not_refuted"
    assert result.lower == pytest.approx(truth)


def test_the_default_distance_between_gaussians_is_the_closed_form():
    for mu in (0.1, 1, 5):
        assert Hellinger(0)._of_gaussian(mu) == pytest.approx(of_gaussians(mu), rel=1e-3)


@pytest.mark.parametrize(
    "combine", [lambda m: compose(m, m), lambda m: group(m, 2), lambda m: subsample(m, 0.5)]
)
def test_no_theorem_is_made_up(combine):
    part = mechanism(claim=Hellinger(0.1), data=Records(Even(), n=2))(lambda data: data[0])
    with pytest.raises(AuditError, match="no theorem"):
        check(combine(part))


def test_a_record_type_is_searched():
    result = audit(lambda data: data.sum() / 6 + normal(), Hellinger(0.1), Records(Even(), n=2))
    assert result.verdict == "violated"
    assert 0.999 * TRUTH < result.lower <= TRUTH


def test_a_record_type_is_read_from_a_table(tmp_path):
    (tmp_path / "even.csv").write_text("x\n2\n6\n0\n")
    assert Table("even.csv")._read(Even(), tmp_path).records.tolist() == [2, 6, 0]
    (tmp_path / "odd.csv").write_text("x\n2\n3\n0\n")
    with pytest.raises(AuditError, match="holds '3', which is outside"):
        Table("odd.csv")._read(Even(), tmp_path)


def test_two_notions_cannot_share_a_name():
    with pytest.raises(TypeError, match="PureDP already has"):
        type("Impostor", (PureDP,), {"_notion": "pure_dp"})


def test_the_text_gives_the_domains_own_words(sampled):
    assert "neighbours: the hand moves by an hour" in as_text(sampled.results[0], 0.99)


def test_the_json_fits_the_schema_and_replays(sampled, tmp_path):
    data = json.loads(sampled.to_json())
    assert schema_error(data) is None
    assert data["results"][0]["claim"] == {"notion": "hellinger", "squared": 0.05}
    (tmp_path / "report.json").write_text(sampled.to_json())
    (again,) = replayed(tmp_path / "report.json").results
    assert (again.verdict, again.pairs) == ("violated", 1)
    assert 0.05 < again.lower <= TRUTH


def test_a_stored_notion_of_a_later_release_is_refused_by_name(sampled, tmp_path):
    (tmp_path / "report.json").write_text(sampled.to_json().replace("hellinger", "wasserstein"))
    with pytest.raises(AuditError, match=r"report\.json: .* notion 'wasserstein'\. Upgrade"):
        replayed(tmp_path / "report.json")
