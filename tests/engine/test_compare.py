import json
import math
import warnings

import numpy as np
import numpyro.distributions as dist
import pytest
from click.testing import CliRunner
from support import UNIT, laplace

from auditor import AuditError, Queries, black_box, compare, mechanism
from auditor.audits import tempering
from auditor.models.finite_gibbs import gibbs_choice
from auditor.models.normal_mean import normal_mean

# By enumeration, with δ = 0.01 and a failure probability of 0.05.
FINITE_GIBBS = {
    "pure_dp": 3.92623636,
    "approx_dp": 3.48728876,
    "personal_dp": 3.92623636,
    "kl": 1.21273879,
    "tv": 0.600773854,
    "random_dp": 3.14674008,
    "on_average_kl": 0.238731558,
    "risk": 0.399394071,
    "empirical_risk": 0.280028292,
    "gap": 0.119365779,
}


def test_the_finite_gibbs_posterior_is_exact_in_every_variant():
    (result,) = compare(gibbs_choice, delta=0.01).results
    found = result.variants | result.generalization
    assert found.keys() == FINITE_GIBBS.keys()
    for name, truth in FINITE_GIBBS.items():
        limits = [found[name][side] for side in ("lower", "estimate", "upper")]
        assert limits == pytest.approx([truth] * 3, abs=1e-6), name
        assert found[name].guarantee == "exact"
    people = {entry.record: entry.lower for entry in result.variants.personal_dp.records}
    assert people == pytest.approx({0: 3.92623636, 1: 1.99416344, 2: 3.92623636}, abs=1e-6)
    spread = result.per_instance.random_replacement
    assert [spread.percentile_95, spread.maximum] == pytest.approx([3.14674008, 3.92623636])


def test_the_normal_mean_meets_both_closed_forms_with_no_finite_epsilon():
    (result,) = compare(normal_mean, only=["pure_dp", "tv", "on_average_kl", "gap"]).results
    sides = result.variants.on_average_kl, result.generalization.gap
    for side, truth in zip(sides, (0.0799840032, 0.159968006), strict=True):
        assert side.estimate == pytest.approx(truth, rel=0.03)
        assert side.lower < truth < side.upper
    assert "keeps growing" in result.variants.pure_dp.notes[0]
    assert 0.99 < result.variants.tv.lower <= 1


def test_a_black_box_with_a_plain_python_loss_has_its_gap():
    @black_box(data=UNIT, population=dist.Uniform(0.0, 1.0), loss=lambda h, z: math.pow(h - z, 2))
    def box(data, rng):
        return data.mean() + rng.laplace(0, 0.02)

    gap = compare(box, samples=4000, confidence=0.99, only=["gap"]).results[0].generalization.gap
    # Twice the variance of the mean.
    assert 0.02 < gap.lower < 2 / 12 / 5 < gap.upper < 0.05


def test_what_cannot_be_computed_says_why():
    answers = mechanism(data=Queries(1))(lambda data: data + laplace())
    no_people = mechanism(data=UNIT)(lambda data: data.sum() + laplace())
    first, second = compare([answers, no_people], samples=2000).results
    assert first.variants.kl.lower == pytest.approx(0.367879441, rel=1e-4)
    assert "data=Records" in first.variants.personal_dp.unavailable
    assert "population=" in second.variants.on_average_kl.unavailable
    assert "dataset=" in second.per_instance.worst_replacement.unavailable
    assert second.samples <= 2000
    with pytest.raises(AuditError, match="delta must be a probability"):
        compare(answers, delta=1)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda h, z: h["mean"], "evaluating loss raised"),
        (lambda h, z: [h, z], "Return one number"),
    ],
)
def test_a_loss_that_cannot_be_evaluated_is_explained(loss, message):
    stated = mechanism(data=UNIT, population=dist.Uniform(0.0, 1.0), loss=loss)
    with pytest.raises(AuditError, match=message):
        compare(stated(lambda data: data.sum() + laplace()), samples=2000, only=["gap"])


OWN_DATA = """
PEOPLE = Table("people.csv", show_values={shows})
@mechanism(
    data=Records({{"score": Real(0, 1)}}, n=3),
    population=PEOPLE,
    dataset=PEOPLE,
    sweep={{"scale": [1, 2]}},
)
def total(score, scale=1):
    return score.sum() + numpyro.sample("noise", dist.Laplace(0.0, scale))
"""


def test_own_records_get_their_epsilon_by_row_and_stay_out_of_the_report(dpaudit, write, tmp_path):
    write(OWN_DATA.format(shows=False), "study/mechanism.py")
    saved = "My survey\n\nName; Score \nx;0,43219\n\ny;0,12345\nz;0,75319\n"
    (tmp_path / "study/people.csv").write_text(saved, encoding="utf-8-sig")
    done = dpaudit("compare", "study", "--samples", "4000", "--json", "report.json")
    assert done.returncode == 0
    assert all(line.startswith("note: after ") for line in done.stderr.splitlines())
    for part in ("scale=1", "scale=2", "95th percentile", "6, 7, 4", "it needs a loss", "overfits"):
        assert part in done.stdout
    text = (tmp_path / "report.json").read_text()
    rows = json.loads(text)["results"][1]["per_instance"]["worst_replacement"]["rows"]
    # Each record against the far end of the range.
    truths = {4: 0.56781 / 2, 6: 0.87655 / 2, 7: 0.75319 / 2}
    assert {row["row"]: row["lower"] for row in rows} == pytest.approx(truths)
    assert not any("record" in row for row in rows)
    assert "0.43219" not in text + done.stdout


def test_a_table_shows_its_values_if_asked_and_must_fit_the_domain(write, tmp_path):
    from auditor.spec.loading import load

    (tmp_path / "people.csv").write_text("score\n0.5\n0.25\n1\n")
    total = load(str(write(OWN_DATA.format(shows=True))))[0].function.__globals__["total"]
    (result,) = compare(
        total, params={"scale": 1}, samples=2000, only=["worst_replacement"]
    ).results
    assert result.per_instance.worst_replacement.rows[1].record == {"score": 0.25}
    (tmp_path / "people.csv").write_text("score\n0.5\n0.25\n")
    with pytest.raises(AuditError, match="holds 2 records, but the domain has n=3"):
        compare(total)


def test_saved_draws_open_in_arviz_and_follow_the_posterior(dpaudit, tmp_path):
    done = dpaudit(
        "check",
        "auditor.models.beta_bernoulli",
        "--set",
        "margin=0.001",
        "--inference-data",
        "a.nc",
        "--json",
        "-",
    )
    assert (done.returncode, done.stderr) == (0, "")
    witness = json.loads(done.stdout)["results"][0]["witness"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import arviz

        saved = arviz.from_netcdf(tmp_path / "a.nc")
    for group, bits in (("posterior", witness["a"]), ("posterior_b", witness["b"])):
        draws = saved[group]["bias"]
        assert draws.dims == ("chain", "draw")
        assert float(draws.mean()) == pytest.approx((np.sum(bits) + 1) / 22, abs=0.006)


def test_a_study_prints_its_table_and_draws_its_figure(tmp_path, monkeypatch):
    monkeypatch.setattr("auditor.audits.study.configure_process", lambda: None)
    study = tempering.Study("Finite", gibbs_choice, gibbs_choice, [2.0])
    figure = tmp_path / "figure.png"
    done = CliRunner().invoke(tempering.command("finite", lambda: study), ["--figure", str(figure)])
    assert done.output.count("0.2387") == 3  # Each row's KL, and γ times the first's gap.
    assert figure.read_bytes().startswith(b"\x89PNG")
