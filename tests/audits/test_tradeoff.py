"""Tests the study that sets five learners' privacy against their test error."""

import json
import math

import dp_accounting
import numpy as np
import pytest
from click.testing import CliRunner
from numpyro import handlers
from numpyro.infer.util import log_density

from auditor.audits import patients, tradeoff

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")


def test_the_patients_lie_in_the_disc_and_the_first_component_tells_them_apart():
    pytest.importorskip("sklearn")
    x, y = patients.patients()
    assert x.shape == (569 - 72, 2)
    assert np.linalg.norm(x, axis=1).max() < 1
    # Large and irregular nuclei are malignant, which is the label -1.
    assert np.mean(y * x[:, 0] < 0) > 0.85


def test_a_record_moves_the_posteriors_log_density_within_a_range_of_half_epsilon():
    corner, x = np.full(2, (1 - 1e-9) * patients.LARGEST_WEIGHT), np.full((1, 2), math.sqrt(0.5))
    most, least = (
        log_density(patients.tempered_posterior, (x, np.array([y]), 3.0), {}, {"weights": corner})[
            0
        ]
        for y in (1, -1)
    )
    assert most - least == pytest.approx(1.5)


def test_dp_sgd_keeps_its_promise_under_replacement():
    model = handlers.trace(handlers.seed(patients.private_sgd, 0))
    noise = model.get_trace(np.zeros((5, 2)), np.ones(5), 3.0)["noise"]["fn"]
    multiplier = math.sqrt(np.min(noise.variance)) / 0.1
    step = dp_accounting.PoissonSampledDpEvent(0.2, dp_accounting.GaussianDpEvent(multiplier))
    accountant = dp_accounting.pld.PLDAccountant(
        dp_accounting.NeighboringRelation.REPLACE_ONE, 1e-3
    )
    assert 2 < accountant.compose(step, 20).get_epsilon(patients.DELTA) <= 3


def test_lines_through_the_origin_split_m_points_in_2m_ways():
    points = np.random.default_rng(0).uniform(-1, 1, (7, 2))
    labels = np.asarray(patients.LINES.candidates(points)) @ points.T > 0
    assert len(np.unique(labels, axis=0)) == 14


def test_saved_numbers_are_redrawn_whatever_is_missing(tmp_path, monkeypatch):
    def entry(lower, estimate, upper, scope="population"):
        limits = {"lower": lower, "estimate": estimate, "upper": upper}
        return limits | {"scope": scope, "notes": [], "guarantee": "asymptotic"}

    measured = {"learner": "DP-SGD", "epsilon": 1, "n": 100, "risk": entry(0.09, 0.1, 0.11)}
    measured |= {"gap": entry(0.01, 0.02, 0.03), "on_average_kl": entry(0.25, 0.3, 0.5)}
    measured["approx_dp"] = entry(0.75, 0.8, "inf", "witness")
    proof = {"loss": 1.0, "scope": "domain", "guarantee": "proved", "assumptions": []}
    proved = measured | {"approx_dp": entry(0.5, 0.6, None, "witness") | {"accounted": proof}}
    missing = {"unavailable": "too few runs", "inconclusive": True}
    failed = measured | dict.fromkeys(("risk", "gap", "on_average_kl", "approx_dp"), missing)
    monkeypatch.setattr("auditor.audits.study.configure_process", lambda: None)
    monkeypatch.chdir(tmp_path)
    assert "without --redraw" in CliRunner().invoke(tradeoff.main, ["--redraw"]).stderr
    (tmp_path / "tradeoff.json").write_text(json.dumps([measured, proved, failed]))
    table = " ".join(CliRunner().invoke(tradeoff.main, ["--redraw"]).stdout.split())
    assert "| DP-SGD | 1 | ≥ 0.75 | 0.25 to 0.5 | 2 ± 1 | 10 ± 1 |" in table
    assert "| DP-SGD | 1 | 0.5 to 1 | 0.25 to 0.5 |" in table
    assert table.count("inconclusive") == 4
    assert (tmp_path / "tradeoff.png").read_bytes().startswith(b"\x89PNG")
