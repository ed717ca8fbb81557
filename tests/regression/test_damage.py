"""A stored witness that no audit can have written is refused, and no other is."""

import json
import shutil
from pathlib import Path

import pytest
from stored_reports import against_baseline, comparison_of, replayed, saved, summed

from auditor import AuditError
from auditor.regression.stored import StoredReport
from auditor.report.model import status_of

pytestmark = pytest.mark.usefixtures("unoptimised")

FORMAT_1 = Path(__file__).parents[1] / "data" / "format_1"
SAMPLED, EXACT = 0, 1


def damage(path, *steps, value):
    report = part = json.loads(path.read_text())
    for step in ("results", *steps[:-1]):
        part = part[step]
    part[steps[-1]] = value
    path.write_text(json.dumps(report))


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "project")
    (folder / "report.json").rename(folder / "stored.json")
    return folder / "stored.json"


@pytest.mark.parametrize("result", [SAMPLED, EXACT])
@pytest.mark.parametrize(
    ("steps", "value", "words"),
    [
        (["interval"], [2, 1], "interval are reversed: 2 is above 1"),
        (["interval"], ["inf", 1], "reversed"),
        (["interval"], [10**400, 1], "reversed"),
        (["interval"], [-1, 1], "0 or more"),
        (["interval"], [0, "nan"], "0 or more"),
        (["probability_a"], 1.5, "probability_a is 1.5"),
        (["probability_b"], "nan", "no probability"),
        (["order"], 0.5, "no order is below 1"),
        (["control_edge"], "nan", "not a number"),
        (["event", "cells"], [[99]], "out of range"),
        (["event", "cells"], [[1, 1]], "do not fit its axes"),
        (["event", "scores"], ["nan"], "event is impossible"),
        (["event", "axes", 0, "edges"], [1, 0], "edges do not rise"),
        (["event", "axes", 0, "entry"], -1, "out of range"),
        (["event", "axes", 0], {"kind": "quadratic", "edges": [0], "entries": [0.5]}, "of range"),
        (["control"], {"edges": [0], "counts": [[1, 2], [3, 4]]}, "control is impossible"),
        (["control"], {"edges": [0], "counts": [[1] * 5, [0] * 5]}, "each of the two datasets"),
    ],
)
def test_an_impossible_witness_is_refused_on_reading(stored, result, steps, value, words):
    damage(stored, result, "witness", *steps, value=value)
    with pytest.raises(AuditError, match=rf"damaged: at results\[{result}\].*{words}.*Restore"):
        StoredReport(str(stored))


@pytest.mark.parametrize(("key", "value"), [("lower", 9), ("lower", -1), ("upper", "nan")])
def test_impossible_limits_of_a_result_are_refused(stored, key, value):
    damage(stored, EXACT, key, value=value)
    with pytest.raises(AuditError, match=r"damaged.*lower and upper are"):
        StoredReport(str(stored))


def test_an_entry_past_the_release_exits_2(stored, dpaudit):
    for result in (SAMPLED, EXACT):
        damage(stored, result, "witness", "event", "axes", 0, "entry", value=7)
    code = stored.with_suffix(".py")
    for arguments in (["replay", stored], ["check", code, "--baseline", stored]):
        done = dpaudit(*map(str, arguments))
        assert (done.returncode, "Traceback" in done.stderr) == (2, False)
        for name in ("total", "flip"):
            assert f"{name} is damaged: it reads entry 7, but the release has only 1" in done.stderr


def test_a_comparison_is_checked_too(write):
    path = write(
        summed(1.0).replace("Real", "Integer").replace("Laplace(0.0, 1.0)", "Bernoulli(.3)")
    )
    saved(path, comparison_of)
    witness = 0, "variants", "tv", "witness"
    damage(path.with_suffix(".json"), *witness, "event", "axes", 0, "entry", value=1)
    for report in (replayed(path), against_baseline(path, comparison_of)):
        assert (status_of(report), "damaged" in report.errors[0].message) == (2, True)
    damage(path.with_suffix(".json"), *witness, "interval", value=[1, 0])
    with pytest.raises(AuditError, match=r"damaged: at results\[0\].variants.tv"):
        replayed(path)


def test_a_release_that_has_shrunk_is_no_damage(write):
    path = write(summed(0.5).replace("return", "return 7.0,"))
    assert saved(path, samples=20_000).results[0].witness.event.axes[0]["entry"] == 1
    write(summed(0.5))
    (result,) = replayed(path, samples=20_000).results
    assert (result.verdict, "another form" in result.notes[-1]) == ("violated", True)


def test_an_entry_that_only_some_outputs_have_is_no_damage(write):
    path = write("""
    @black_box(claim=PureDP(1), data=Pairs(([1.0], [0.0])))
    def ragged(x, rng):
        return [0.0, 9 * x[0] + rng.laplace()] if rng.random() < 0.02 else [0.0]
    """)
    (axis,) = saved(path, samples=30_000).results[0].witness.event.axes[-1:]
    assert axis["kind"] != "form"
    assert [each.verdict for each in replayed(path, samples=30_000).results] == ["violated"]
