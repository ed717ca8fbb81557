"""What a user sees of the accounting, and what `--require`, baselines and `min_n` do with it."""

import json
import math
from xml.etree import ElementTree

import numpy as np
import numpyro.distributions as dist
import pytest
import warm
from accounted import accounting_of
from support import ONE, ONE_BIT, UNIT, audit, coin, laplace

from auditor import (
    AuditError,
    Integer,
    Noise,
    OnAverageKL,
    Real,
    Records,
    Users,
    black_box,
    check,
    mechanism,
)
from auditor.report.files import schema_error
from auditor.report.page import to_html
from auditor.spec.datasets import length
from auditor.spec.loading import load
from auditor.spec.mechanism import marked
from auditor.testing import ClaimViolated, assert_private

SHORT = """
    @black_box(claim=ApproxDP(1.0, 1e-10), data=Queries(1))
    def short(answers, rng, scale=5.574):
        return answers + rng.normal(0, scale)
"""


def test_uncovered_passes_unless_coverage_is_required(dpaudit, write, tmp_path):
    write(SHORT)
    audit = "check", "mechanism.py", "--samples", "2000"
    done = dpaudit(*audit, "--json", "r.json")
    assert (done.returncode, done.stdout.split()[0]) == (0, "UNCOVERED")
    assert "`rng.normal`, line 5: Normal noise of scale 5.574" in done.stdout
    assert "a scale of 5.868 would cover it" in done.stdout
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (result["verdict"], result["accounting"]["status"]) == ("not_refuted", "uncovered")
    assert result["samples"] <= 2000
    assert schema_error(result["accounting"], "accounting") is None

    done = dpaudit(*audit, "--require", "covered", "--junit", "r.xml")
    assert done.returncode == 3
    assert "short is uncovered, and covered is required" in done.stderr
    assert ElementTree.parse(tmp_path / "r.xml").find(".//error").get("type") == "short_of_required"
    assert dpaudit(*audit, "--require", "covered", "--set", "scale=5.868").returncode == 0
    (tmp_path / "pyproject.toml").write_text('[tool.dpaudit]\nrequire = "proved"')
    assert dpaudit(*audit, "--set", "scale=5.868").returncode == 3
    (tmp_path / "pyproject.toml").write_text('[tool.dpaudit]\nrequire = "yes"')
    assert "covered" in dpaudit(*audit).stderr


def test_a_two_percent_cut_is_a_rise_and_unchanged_code_is_not(dpaudit, write):
    write(SHORT.replace("5.574", "7.0"))
    audit = "check", "mechanism.py", "--samples", "1000"
    assert dpaudit(*audit, "--json", "base.json").returncode == 0
    assert dpaudit(*audit, "--baseline", "base.json", "--seed", "5").returncode == 0
    write("\n    # The lines move too." + SHORT.replace("5.574", "6.86"))
    done = dpaudit(*audit, "--baseline", "base.json", "--json", "-")
    (change,) = json.loads(done.stdout)["baseline"]
    assert (done.returncode, change["change"], change["quantity"]) == (1, "rose", "accounted_loss")


def test_pytest_lists_an_uncovered_claim_and_raises_no_warning(write, tmp_path):
    test = """
    from auditor.testing import assert_private
    def test_short():
        assert_private(short, samples=2000)
    """
    write(SHORT + test, "test_short.py")
    done = warm.python("-m", "pytest", "test_short.py", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    assert "test_short.py:" not in done.stdout.replace("::", "")  # A warning would name its line.
    assert "claims that their noise does not cover" in done.stdout
    assert "test_short.py::test_short: short(scale=5.574)" in done.stdout


@black_box(claim=ONE, data=UNIT)
def noisy_sum(data, rng, scale=1.0):
    return data.sum() + rng.laplace(0, scale)


def test_require_raises_a_plain_assertion_error():
    assert_private(noisy_sum, samples=1000, require="covered")
    with pytest.raises(AssertionError, match="is uncovered") as raised:
        assert_private(noisy_sum, params={"scale": 0.98}, samples=1000, require="covered")
    assert not isinstance(raised.value, ClaimViolated)
    with pytest.raises(AuditError, match="require"):
        assert_private(noisy_sum, require="cover")


def test_the_page_heads_an_uncovered_pass_as_such():
    page = to_html(check(noisy_sum, params={"scale": 0.98}, samples=1000))
    assert 'class="badge uncovered"' in page
    assert "a scale of 1 would cover it" in page


def global_sum(data, scale=1.0):
    return data.sum() + scale * np.random.laplace()


def test_a_verified_claim_is_proved_and_one_about_the_population_has_no_accounting():
    found = audit(lambda bit: bit ^ coin(0.3), data=ONE_BIT).accounting
    assert (found.status, found.scope) == ("proved", "domain")
    assert found.loss == pytest.approx(math.log(7 / 3))
    uniform = dist.Uniform()
    stated = mechanism(claim=OnAverageKL(1), data=UNIT, population=uniform)
    assert check(stated(lambda x: x.sum() + laplace()), samples=5000).results[0].accounting is None


def test_a_budget_too_small_for_one_pair_says_so():
    (result,) = check(noisy_sum, samples=8).results
    assert result.samples <= 8
    assert "Raise --samples" in result.accounting.reason


@pytest.mark.parametrize(
    "domain",
    [Records(Integer(0, 1), 5, "add_remove", min_n=3), Users(Integer(0, 1), 5, 1, min_n=3)],
    ids=repr,
)
def test_no_dataset_is_smaller_than_min_n(domain):
    rng, pairs = np.random.default_rng(0), [*domain._seeds(()), *domain._isolated_seeds(())]
    pairs += [domain._mutated(rng, pair, ()) for pair in pairs * 3]
    assert all(map(domain._are_neighbours, pairs))
    assert {length(dataset) for pair in pairs for dataset in pair} == {3, 4, 5}
    assert not domain._are_neighbours(min(pairs, key=lambda x: length(x.a)).take(slice(1, None)))


def test_a_listed_domain_starts_at_min_n():
    data = Records(Integer(0, 1), 3, "add_remove", min_n=2)
    result = audit(lambda bits: (bits.sum() > 0) ^ coin(0.3 if len(bits) > 1 else 0.0), data=data)
    assert (result.verdict, result.sizes) == ("verified", [2, 3])


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: Records(Real(0, 1), 3, "add_remove", min_n=3), "at most 2"),
        (lambda: Users(Real(0, 1), 3, 1, min_n=-1), "min_n"),
        (lambda: Noise(global_sum, "laplace", scale="scales"), "Did you mean scale"),
        (lambda: Noise(global_sum, "gauss", scale=1), "normal"),
        (lambda: Noise("no_library.add", "normal", scale=1), "cannot find"),
        (lambda: black_box(claim=ONE, data=UNIT, noise=global_sum), "noise must describe"),
    ],
)
def test_a_mistake_gets_its_advice(mistake, advice):
    with pytest.raises(AuditError, match=advice):
        mistake()


@pytest.mark.parametrize(
    "name",
    [
        *("laplace", "gaussian", "geometric", "histogram", "exponential", "noisy_max"),
        *("sparse_vector", "thresholdout", "semi_private.thresholds", "learners.langevin"),
    ],
)
def test_a_bundled_mechanism_is_covered_and_its_broken_twin_is_not(name):
    (found,) = load(f"auditor.models.{name}")
    assert accounting_of(marked(found)).status == "covered"
    package, _, last = f"auditor.models.{name}".rpartition(".")
    assert accounting_of(marked(load(f"{package}.broken.{last}")[0])).status == "uncovered"


@pytest.mark.parametrize(("size", "status"), [(10, "uncovered"), (1000, "unavailable")])
def test_a_model_that_is_too_large_to_replay_still_gets_its_verdict(monkeypatch, size, status):
    monkeypatch.setattr("auditor.accounting.accountant._MOST_HELD", 500)
    result = audit(lambda data: data.sum() + laplace(0.1 / size, (size,)).sum(), samples=20_000)
    assert (result.verdict, result.accounting.status) == ("violated", status)
    assert ("smaller instance" in (result.accounting.reason or "")) == (status == "unavailable")
