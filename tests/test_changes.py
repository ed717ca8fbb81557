"""Baselines: unchanged code never trips one, and a change of noise does."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stored_reports import against_baseline, saved, summed

from auditor.report.status import status_of
from auditor.stats.changes import change_between

pytestmark = pytest.mark.usefixtures("unoptimised")

LOOSE = "PureDP(3)"
BITS = """
@mechanism(claim=PureDP(5), data=Records(Integer(0, 1), n=1), sweep={{"p": {}}})
def flip(data, p=0.25):
    return data[0] ^ numpyro.sample("flip", dist.Bernoulli(p))
"""


@pytest.mark.parametrize(
    ("scale", "change", "status"),
    [(0.85, "rose", 1), (1.1, "unchanged", 0), (2.0, "fell", 0)],
)
def test_a_change_within_the_claim_is_measured(write, scale, change, status):
    path = write(summed(1.0, LOOSE))
    saved(path, samples=200_000)
    write(summed(scale, LOOSE))
    report = against_baseline(path, samples=200_000, seed=1)
    (found,), (result,) = report.baseline, report.results
    assert (found.change, result.verdict, status_of(report)) == (change, "not_refuted", status)
    assert found.before[0] < 1 < found.before[1]
    assert found.now[0] < 1 / scale
    assert result.samples <= 200_000


def test_unchanged_code_trips_no_more_often_than_the_confidence_allows(write):
    """A short search against a long one, whose better event must not count as a rise."""
    path, changes = write(summed(1.0, LOOSE)), []
    for seed in range(5):
        saved(path, samples=1500, seed=seed, confidence=0.99, method="counts")
        report = against_baseline(path, samples=15_000, seed=seed, confidence=0.99)
        changes += [found.change for found in report.baseline]
    assert changes == ["unchanged"] * 5


def test_a_stored_witness_finds_what_the_search_misses(write):
    source = """
    @mechanism(claim=PureDP(1), data={})
    def needle(data):
        is_rare = jnp.abs(jnp.sin(data[0] * 1e3) - jnp.sin(371.9)) < 1e-9
        return is_rare * 3.0 + numpyro.sample("noise", dist.Laplace(0.0, 1.0))
    """
    path = write(source.format("Pairs(([0.3719], [0.0]))"))
    saved(path, samples=20_000)
    write(source.format("Records(Real(0, 1), n=1)"))
    (result,) = against_baseline(path, samples=20_000).results
    assert (result.verdict, result.notes[-1]) == ("violated", "the baseline's witness shows this")
    assert 1 < result.lower < 3


def test_new_and_gone_results_are_said(write):
    path = write(BITS.format([0.25, 0.4]))
    saved(path)
    write(BITS.format([0.1, 0.25]))
    report = against_baseline(path)
    assert [(each.change, each.params["p"]) for each in report.baseline] == [
        ("new", 0.1),
        ("unchanged", 0.25),
        ("gone", 0.4),
    ]
    assert report.baseline[1].now == pytest.approx([math.log(3)] * 2)
    assert status_of(report) == 0


def test_a_namesake_in_another_file_is_not_compared(write, tmp_path):
    first = write(BITS.format([0.25]), "code/first.py")
    second = write(BITS.format([0.25]).replace("(p)", "(p / 2)"), "code/second.py")
    report = json.loads(saved(first.parent).to_json())
    report["results"].reverse()
    (tmp_path / "code.json").write_text(json.dumps(report))
    assert [each.change for each in against_baseline(second.parent).baseline] == ["unchanged"] * 2


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [("n=3", "n=2", "no longer neighbours"), ("return data", "return 7.0, data", "another form")],
)
def test_a_witness_that_no_longer_applies_is_said_and_not_compared(write, old, new, note):
    path = write(summed(1.0))
    saved(path, samples=20_000)
    write(summed(1.0).replace(old, new))
    (found,) = against_baseline(path, samples=20_000).baseline
    assert found.change == "not_compared"
    assert note in found.notes[0]


SIZES = st.floats(0, math.inf)


@given(SIZES, st.lists(SIZES, min_size=4, max_size=4))
def test_two_intervals_around_one_loss_show_no_change(loss, ends):
    before, now = ([min(loss, low), max(loss, high)] for low, high in (ends[:2], ends[2:]))
    assert change_between(before, now) == "unchanged"


@pytest.mark.parametrize(
    ("before", "now", "change"),
    [
        ([0.85, 1.15], [0.3, 0.7], "fell"),
        ([0.85, 1.15], [0.1, 0.9], "unchanged"),
        ([0.99, 1.01], [0.89, 0.91], "unchanged"),
        ([5.0, math.inf], [4.0, 4.5], "unchanged"),
    ],
)
def test_a_fall_must_be_both_sure_and_large(before, now, change):
    assert change_between(before, now) == change
