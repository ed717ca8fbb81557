"""Scores from a job run elsewhere give a valid bound, in an ordinary report."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import validate
from scipy import stats

from auditor import ApproxDP, AuditError, GaussianDP, KLPrivacy, OnAverageKL, PureDP, check_scores
from auditor.core.error_budget import ErrorBudget
from auditor.engine.scores import read_scores
from auditor.methods.scores import attacks_on
from auditor.report.files import schema
from auditor.stats.roc import Cut, cut_p_value

modes = pytest.mark.parametrize("one_run", [False, True])


def simulated(noise, rows, seed=0, shift=1.0):
    rng = np.random.default_rng(seed)
    is_member = rng.random(rows) < 0.5
    scores = getattr(rng, noise)(shift * is_member)
    return scores[is_member], scores[~is_member]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300), st.floats(0, 1), st.floats(0, 1))
def test_with_no_loss_the_p_value_is_that_of_a_random_order(positives, negatives, hits, false):
    cut = Cut(positives, negatives, max(1, round(hits * positives)), int(false * (negatives - 1)))
    rows = cut.hits + cut.false
    truth = stats.hypergeom.sf(cut.hits - 1, positives + negatives, positives, rows)
    found = cut_p_value(cut, lambda p: p)
    assert truth * (1 - 1e-9) <= found <= 1.2 * truth + 1e-15


@modes
@pytest.mark.parametrize(("noise", "claim"), [("laplace", PureDP(1)), ("normal", GaussianDP(1))])
def test_a_tight_claim_is_accused_no_more_often_than_allowed(noise, claim, one_run):
    accused = 0
    for seed in range(60):
        members, others = simulated(noise, 200, seed)
        ranked = np.argsort(-np.concatenate([members, others])) < members.size
        attacks = attacks_on(ranked, ErrorBudget(0.3), is_one_run=one_run)
        accused += any(attack.exceeds(claim, 1.0) for attack in attacks)
    assert accused <= 0.3 * 60


@modes
@pytest.mark.parametrize(("shift", "verdict"), [(1.0, "not_refuted"), (1.25, "violated")])
def test_too_little_noise_is_caught_and_its_twin_passes(shift, verdict, one_run):
    sides = simulated("laplace", 20_000, shift=shift)
    report = check_scores(*sides, claim=PureDP(1), one_run=one_run)
    (result,) = report.results
    assert result.verdict == verdict
    assert 0.8 * shift < result.lower <= shift
    validate(json.loads(report.to_json()), schema())


@modes
def test_ties_and_the_order_of_rows_leak_nothing(one_run):
    members, others = (np.round(side / 3) for side in simulated("normal", 4000, shift=0.0))
    assert check_scores(members, others, claim=PureDP(0), one_run=one_run).results[0].lower == 0
    (equal,) = check_scores([1] * 500, [1] * 500, claim=PureDP(1), one_run=one_run).results
    assert (equal.verdict, equal.lower) == ("inconclusive", 0)


@modes
def test_losses_do_nearly_as_well_as_their_negatives(one_run):
    sides = simulated("laplace", 20_000)
    usual, reverse = (
        check_scores(*(sign * x for x in sides), claim=PureDP(1), one_run=one_run).results[0]
        for sign in (1, -1)
    )
    assert 0.95 * usual.lower < reverse.lower < usual.lower


@pytest.mark.parametrize(("claim", "truth"), [(GaussianDP(1), 1.0), (KLPrivacy(0.5), 0.5)])
def test_other_notions_and_unequal_counts(claim, truth):
    rng = np.random.default_rng(0)
    (result,) = check_scores(rng.normal(1, 1, 2000), rng.normal(0, 1, 9000), claim=claim).results
    assert 0.4 * truth < result.lower < truth


def test_too_few_rows_are_inconclusive_and_the_advice_works():
    sides = np.arange(100) + 100, np.arange(100)
    (result,) = check_scores(*sides, claim=ApproxDP(2, 1e-5), one_run=True).results
    assert result.verdict == "inconclusive"
    assert "--confidence 0.99 would do" in result.notes[0]
    again = check_scores(*sides, claim=ApproxDP(2, 1e-5), one_run=True, confidence=0.99)
    assert again.results[0].verdict == "violated"


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ([], {}, "there are no members"),
        ([1, math.nan], {}, r"members\[1\] is NaN"),
        ([[1, 2]], {}, "one score for each row"),
        (["high"], {}, "array of numbers"),
        ([1] * 100, {"one_run": True}, "fair coins would not give 100 members and 2 others"),
        ([1], {"claim": OnAverageKL(1)}, "about all neighbours"),
    ],
)
def test_bad_arguments_are_named(members, options, message):
    with pytest.raises(AuditError, match=message):
        check_scores(members, [0, 1], **{"claim": PureDP(1)} | options)


def test_a_spreadsheet_export_is_read_and_a_wrong_header_gets_advice_that_applies(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("id;Score;Member\r\na;0,25;True\r\nb;-1,5;False\r\n", "utf-16")
    assert [side.tolist() for side in read_scores(str(path))] == [[0.25], [-1.5]]
    path.write_text("in,score\n1,2\n")
    with pytest.raises(AuditError, match=r"no column 'member'.*'score'\. Give a CSV file with"):
        read_scores(str(path))


def test_the_command_writes_an_ordinary_report_with_a_roc_curve(dpaudit, tmp_path):
    members, others = simulated("normal", 2000, shift=3.0)
    rows = [f"{at},{x}" for at, side in enumerate([others, members]) for x in side]
    (tmp_path / "<b>.csv").write_text("\n".join(["member,score", *rows]))
    done = dpaudit("scores", "<b>.csv", "--epsilon", "1", "--html", "a.html", "--json", "a.json")
    assert done.returncode == 1
    assert "a run of its own" in done.stdout
    page = (tmp_path / "a.html").read_text()
    assert "The ROC curve against the claim" in page
    assert "&lt;b&gt;.csv" in page
    assert "assert_private" not in page + done.stdout
    replayed = dpaudit("replay", "a.json")
    assert replayed.returncode == 2
    assert "has no mechanism to run" in replayed.stderr
