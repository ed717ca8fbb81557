"""A stored witness refutes the code that it was found on, and not the mended code."""

import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stored_reports import against_baseline, comparison_of, replayed, saved, summed

from auditor import AuditError, Ball, Integer, OneOf, Pairs, Queries, Real, Records, Users
from auditor.core.events import Additive, Axis, Entry, Event, Linear
from auditor.regression.replay import pair_of
from auditor.report.model import status_of, to_jsonable
from auditor.search.event_data import event_of
from auditor.spec.datasets import fingerprint, pair_as_data
from auditor.spec.public import WithPublic

pytestmark = pytest.mark.usefixtures("unoptimised")

# Each has a parameter that sets its noise. The claims are true at the second value only.
FLIP = """
@mechanism(claim=PureDP(1.1), data=Records(Integer(0, 1), n=1))
def flip(data, p={}):
    return data[0] ^ numpyro.sample("flip", dist.Bernoulli(p))
"""
GAUSSIAN = """
@mechanism(claim=ApproxDP(6.55, 1e-10), data=Pairs(([0.0], [1.0])))
def noisy(data, sigma={}):
    return data[0] + sigma * numpyro.sample("z", dist.Normal())
"""
# Further noise is post-processing, and this little of it changes the loss by under 0.1%.
MIXED = GAUSSIAN.rstrip() + ' + numpyro.sample("more", dist.Laplace(0.0, 0.01))\n'
# The first map can be undone, and the second keeps the upper tail.
CURVED, FLOORED = (
    GAUSSIAN.replace("return data", f"return {name}(data").rstrip() + f"{rest})\n"
    for name, rest in (("jnp.exp", ""), ("jnp.maximum", ", 0"))
)
# One more 1 changes the log density by log(b / (1 − b)), whose range is 2·log((1 − m) / m).
COIN = """
@mechanism(claim=PureDP(2.2), data=Pairs(([0, 1], [1, 1])))
def bias(bits, margin={}):
    bias = numpyro.sample("bias", dist.Uniform(margin, 1 - margin))
    numpyro.sample("bits", dist.Bernoulli(bias), obs=bits)
    return bias
"""
# Four steps are Gaussian DP with mu = 2 / sigma. The batch, which is always full, is not affine.
TRAINING = """
@mechanism(claim=ApproxDP(4.38, 1e-5), data=Pairs(([1.0], [0.0])))
def steps(x, sigma={}):
    noise = numpyro.sample("noise", dist.Normal(), sample_shape=(4,))
    return jnp.cumsum(x[0] * (numpyro.sample("u", dist.Uniform()) < 2) + sigma * noise)
"""


@pytest.mark.parametrize(
    ("source", "broken", "mended", "method", "mark"),
    [
        (FLIP, 0.1, 0.25, "exact", "probability_a"),
        (GAUSSIAN, 0.7, 1.0, "exact", "probability_a"),
        (CURVED, 0.7, 1.0, "exact", "probability_a"),
        (FLOORED, 0.7, 1.0, "trace", "tilt"),
        (summed("{}"), 0.5, 1.0, "trace", "shift"),
        (summed("{}", "KLPrivacy(0.368)"), 0.5, 1.0, "counts", "interval"),
        (MIXED, 0.5, 1.0, "trace", "tilt"),
        (TRAINING, 1.0, 2.0, "trace", "control_edge"),
        (COIN, 0.05, 0.25, "posterior", "interval"),
    ],
    ids=[
        "listed",
        "integrated",
        "recovered",
        "enclosed",
        "traced",
        "scored",
        "tilted",
        "training",
        "posterior",
    ],
)
def test_each_method_replays_and_is_compared(write, source, broken, mended, method, mark):
    how = {"samples": 150_000, "method": "counts" if method == "counts" else "auto"}
    path = write(source.format(broken))
    (found,) = saved(path, **how).results
    assert (found.verdict, found.method, mark in found.witness) == ("violated", method, True)
    (again,) = replayed(path).results
    assert (again.verdict, again.method, again.pairs) == ("violated", method, 1)
    assert {str(again.witness.a), str(again.witness.b)} == {str(found.witness[s]) for s in "ab"}
    assert not any("searched" in note for note in again.notes)

    write(source.format(mended))
    assert [result.verdict for result in replayed(path).results] == ["not_refuted"]
    (kept,) = saved(path, **how).results
    write(source.format(broken))
    (change,) = against_baseline(path, **how).baseline
    assert (kept.verdict in ("not_refuted", "verified"), change.change) == (True, "rose")


def test_a_replay_takes_fresh_randomness_and_repeats_for_one_seed(write):
    path = write(summed(0.5))
    (found,) = saved(path, samples=50_000).results
    first, same, other = (replayed(path, seed=seed).results[0] for seed in (0, 0, 1))
    assert first.witness.event == found.witness.event
    assert first.lower == same.lower
    assert len({each.witness.probability_b for each in (found, first, other)}) == 3
    assert first.lower < 2 < first.upper


def test_too_few_runs_do_not_make_a_leak_look_mended(write):
    path = write(summed(0.9))
    saved(path, samples=200_000, method="counts")
    report = replayed(path, samples=500)
    assert (report.results[0].verdict, status_of(report)) == ("inconclusive", 3)


@pytest.mark.parametrize(("scale", "verdict"), [(0.5, "violated"), (1.0, "not_refuted")])
@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("return data", "return 7.0, data", "another form"),
        ("return data", "return 1000 + data", "shows no loss"),
        ("n=3", "n=2", "no longer neighbours"),
    ],
)
def test_a_leak_cannot_hide_behind_another_change(write, scale, verdict, old, new, note):
    path = write(summed(0.5))
    saved(path, samples=20_000)
    write(summed(scale).replace(old, new))
    (result,) = replayed(path, samples=None if "loss" in note else 40_000).results
    assert result.verdict == verdict
    assert any(note in each for each in result.notes)


def test_a_claim_with_no_pair_is_audited_again(write):
    # Half of all pairs differ, and have a KL of log(3) / 2.
    typical = FLIP.replace("PureDP(1.1),", "OnAverageKL(0.3), population=dist.Bernoulli(0.5),")
    path = write(typical.format(0.25))
    assert saved(path).results[0].verdict == "verified"
    write(typical.format(0.1))
    (result,) = replayed(path).results
    assert result.verdict == "violated"
    assert "holds no pair, so the mechanism was audited again" in result.notes[0]


def test_set_and_swept_parameters_are_kept_and_defaults_are_todays(write):
    source = """
    @mechanism(claim=PureDP(1.1), data=Records(Integer(0, 1), n=1), sweep={{"f": [abs, jnp.sign]}})
    def flip(data, f=abs, shape=(1,), cap=1.0, p={}):
        assert isinstance(shape, tuple) and cap > 0
        return f(data[0] ^ numpyro.sample("flip", dist.Bernoulli(p)))
    """
    path = write(source.format(0.25))
    saved(path, overrides={"shape": (2, 3), "cap": math.inf})
    write(source.format(0.1))
    results = replayed(path).results
    assert [result.lower for result in results] == pytest.approx([math.log(9)] * 2)
    assert [to_jsonable(result.params) for result in results] == [
        {"f": name, "shape": [2, 3], "cap": "inf", "p": 0.1} for name in ("abs", "sign")
    ]
    assert status_of(replayed(path, overrides={"p": 0.3})) == 0


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("def flip", "def flop", "no mechanism is named"), ("PureDP", "KLPrivacy", "no longer makes")],
)
def test_what_is_gone_is_an_error_and_no_pass(write, old, new, message):
    path = write(FLIP.format(0.1))
    saved(path)
    write(FLIP.format(0.1).replace(old, new))
    report = replayed(path)
    assert (status_of(report), report.results) == (2, [])
    assert message in report.errors[0].message


def test_a_comparison_is_replayed_and_compared_by_variant(write):
    path = write(FLIP.format(0.25))
    saved(path, comparison_of)
    assert {each.change for each in against_baseline(path, comparison_of).baseline} == {"unchanged"}
    write(FLIP.format(0.1))
    (column,) = replayed(path).results
    assert column.variants.pure_dp.lower == pytest.approx(math.log(9))
    assert column.variants.tv.lower == pytest.approx(0.8)
    assert "not replayed" in column.variants.random_dp.unavailable
    report = against_baseline(path, comparison_of)
    assert ([each.change for each in report.baseline], status_of(report)) == (["rose"] * 5, 1)
    with pytest.raises(AuditError, match="a report of `dpaudit compare`"):
        against_baseline(path)


DOMAINS = [
    Records({"x": Ball(1, 2), "y": OneOf("a", "nan", "long")}, 3, "add_remove"),
    Records(Real(-math.inf, math.inf, (2, 2)), 2, "add_remove"),
    Records(OneOf(True, False), 2),
    Records(Real(0, 1, nan=True), 2),
    Users({"x": Integer(0, 2)}, 2, 2),
    Queries(3, integer=True),
    Pairs(([], [1]), ([[0.5, math.nan]], [[math.inf, 1]]), ({"k": ["x"]}, {"k": []})),
    WithPublic(Records(Integer(0, 3), 2, "add_remove"), Records(Ball(1, 2), 2, "add_remove")),
]


@pytest.mark.parametrize("domain", DOMAINS, ids=repr)
def test_every_pair_comes_back_from_json_bit_for_bit(domain):
    for _, pair in zip(range(150), domain._seeds(()), strict=False):
        data = json.loads(json.dumps(to_jsonable(pair_as_data(pair))))
        assert [*map(fingerprint, pair_of(data, domain))] == [*map(fingerprint, pair)]


JSON = st.recursive(
    st.none() | st.integers(-2, 2) | st.floats(-2, 2) | st.sampled_from(["nan", "x", 10**400]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=6,
)


@given(st.sampled_from(DOMAINS), JSON, JSON)
def test_any_other_data_is_no_pair_or_a_true_one(domain, a, b):
    pair = pair_of({"a": a, "b": b}, domain)
    assert pair is None or domain._are_neighbours(pair)


def test_a_value_is_not_rounded_into_the_domain():
    assert pair_of({"a": [0.5], "b": [1]}, Records(Integer(0, 1), 1)) is None
    assert pair_of({"a": ["ab"], "b": ["b"]}, Records(OneOf("a", "b"), 1)) is None


EVENT = Event(
    (
        Axis(Entry(2), np.array([0.0])),
        Axis(Linear(np.array([1, 2]), np.array([1.0, -2.0])), np.array([-1.0, 1.0])),
        Axis(Additive(np.array([1]), [np.array([0.0, 1.0])], [np.array([0.0, 3.0])]), np.ones(1)),
    ),
    np.array([[1, 3, 2], [2, 1, 1]]),
    np.array([0.5, -1.0]),
)
AS_DATA = {
    "axes": [axis.statistic.as_data() | {"edges": axis.edges.tolist()} for axis in EVENT.axes],
    "cells": EVENT.cells.tolist(),
    "scores": EVENT.scores.tolist(),
}
RELEASES = np.random.default_rng(0).normal(size=(3, 200))


def test_an_event_comes_back_from_its_data():
    assert set(EVENT.cell_of(RELEASES)) == {0, 1, 2}
    assert np.array_equal(event_of(AS_DATA).cell_of(RELEASES), EVENT.cell_of(RELEASES))


@settings(max_examples=200)
@given(st.data(), JSON)
def test_an_edited_event_runs_or_is_refused(data, value):
    event = json.loads(json.dumps(AS_DATA))
    part = data.draw(st.sampled_from([event, *event["axes"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    try:
        rebuilt = event_of(event)
    except AuditError:
        return
    assert rebuilt is None or rebuilt.cell_of(RELEASES).shape == (200,)
