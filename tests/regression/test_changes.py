"""Baselines: unchanged code never trips one, and a change of noise does."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from stored_reports import against_baseline, saved, summed

from auditor.report.model import status_of
from auditor.stats.changes import change_between, laws_differ, moved_apart, separation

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
    assert changes == ["not_compared"] * 5  # So short a search cannot show a rise of 25%.


# Each takes a factor on its noise, and its claim. The noise is twice the sensitivity.
BOX = """
@black_box(claim={1}, data=Pairs(([1.0], [0.0])))
def noisy(x, rng):
    return x[0] + rng.normal(0, 2 * {0})
"""
MODEL = """
@mechanism(claim={{1}}, data=Pairs(([1.0], [0.0])))
def noisy(x, scale=2 * {{0}}):
    return {}
"""
# The audit sees no site in noise whose key comes from a random seed.
SEEDED = "jax.random.key(jax.random.bits(numpyro.prng_key()))"
KEYED = MODEL.format(f"x[0] + scale * jax.random.normal({SEEDED})")
ROUNDED = MODEL.format('jnp.round(x[0] + numpyro.sample("z", dist.Normal(0, scale)))')
VECTOR = MODEL.format('x[0] + numpyro.sample("z", dist.Laplace(jnp.zeros(3), scale))')
APPROXIMATE = "ApproxDP(5, 1e-3)"


def noisy(source, factor, claim=APPROXIMATE):
    return "import jax\n" + source.format(factor, claim)


@pytest.mark.parametrize(
    ("source", "claim"),
    [(BOX, APPROXIMATE), (ROUNDED, APPROXIMATE), (KEYED, "RenyiDP(8, 5)"), (VECTOR, LOOSE)],
    ids=["box", "rounded", "scored", "vector"],
)
def test_a_fifth_less_noise_is_a_rise(write, source, claim):
    path = write(noisy(source, 1.0, claim))
    saved(path, samples=80_000)
    write(noisy(source, 0.8, claim))
    report = against_baseline(path, samples=80_000)
    (found,) = report.baseline
    assert (found.change, report.results[0].verdict, status_of(report)) == (
        "rose",
        "not_refuted",
        1,
    )
    if source is not VECTOR:  # Gaussian noise has μ = sensitivity / σ.
        assert found.quantity == "separation"
        assert [np.mean(found.before), np.mean(found.now)] == pytest.approx([0.5, 0.625], abs=0.06)


def test_a_release_that_is_only_moved_is_unchanged(write):
    path = write(noisy(KEYED, 1.0, "KLPrivacy(1)"))
    saved(path, samples=600_000)
    write(noisy(KEYED, 1.0, "KLPrivacy(1)").replace("return", "return 0.2 +"))
    assert [each.change for each in against_baseline(path, samples=600_000).baseline] == [
        "unchanged"
    ]


def test_a_baseline_with_one_event_never_passes_a_cut(write):
    """With δ this large, the stored tail's own loss stays and then falls as the noise is cut."""
    claim = "ApproxDP(5, 0.01)"
    path = write(noisy(KEYED, 1.0, claim))
    report = json.loads(saved(path, samples=3_000_000).to_json())
    witness = report["results"][0]["witness"]
    del witness["control"]
    path.with_suffix(".json").write_text(json.dumps(report))
    (same,) = against_baseline(path, samples=3_000_000).baseline
    assert same.change == "unchanged"

    def loss(factor):
        p, q = stats.norm.sf(stats.norm.isf([witness[f"probability_{x}"] for x in "ab"]) / factor)
        return math.log(max(p - 0.01, 1e-9) / q)

    # The smallest factor at which the event shows as much as it did.
    level = min(factor for factor in np.arange(0.3, 0.9, 0.002) if loss(factor) >= loss(1.0))
    for factor in (level, 0.9 * level):
        write(noisy(KEYED, float(factor), claim))
        (cut,) = against_baseline(path, samples=3_000_000).baseline
        assert cut.change == "not_compared"
        assert "write the baseline again" in cut.notes[0]


EDGES = np.linspace(-4, 4, 33)


def masses(centres, scale=1.0):
    below = stats.norm.cdf(EDGES, np.array(centres)[:, None], scale)
    return np.diff(below, prepend=0.0, append=1.0)


@pytest.mark.parametrize(("mu", "scale"), [(0.2, 1.0), (1.0, 0.3), (1.0, 3.0), (5.0, 0.7)])
def test_the_separation_of_gaussians_is_their_mu_with_an_honest_error(mu, scale):
    laws, rng = (
        masses([0.3 + mu * scale / 2, 0.3 - mu * scale / 2], scale),
        np.random.default_rng(0),
    )
    assert separation(1e9 * laws).mu == pytest.approx(mu, rel=1e-4)
    drawn = [separation(rng.multinomial([20_000, 80_000], laws)) for _ in range(400)]
    errors = [(each.mu - mu) / each.standard_error for each in drawn]
    assert np.std(errors) == pytest.approx(1, abs=0.2)
    # Its bias is well under the 2.5% by which a comparison widens it.
    assert np.mean([each.mu for each in drawn]) == pytest.approx(mu, rel=0.01)
    assert separation(moved_apart(1e9 * laws, 0.1)).mu == pytest.approx(mu + 0.1, rel=1e-3)


def test_samples_of_two_sizes_give_one_separation_under_laplace_noise():
    laws = np.diff(stats.laplace.cdf(2 * EDGES, [[2.5], [-2.5]]), prepend=0.0, append=1.0)
    small, large = (separation(runs * laws, fewest_runs=2000).mu for runs in (2000, 400_000))
    assert small == pytest.approx(large, rel=0.01)


def test_laws_that_do_not_overlap_have_no_upper_limit():
    assert separation(np.round(1e5 * masses([3, -3], 0.3))).is_saturated


def test_one_law_is_not_told_from_itself_however_often_it_is_tried():
    rng, laws, alarms = np.random.default_rng(0), masses([0.5, 0.0]), 0
    for _ in range(100):
        before = rng.multinomial(rng.integers(1, 5000), laws)
        growing = rng.multinomial(200, laws, size=(20, 2)).cumsum(axis=0)
        alarms += any(laws_differ(before, now, error_rate=0.05) for now in growing)
    assert alarms <= 5
    before, cut = (rng.multinomial(10_000, masses([0.5, 0.0], scale)) for scale in (1.0, 0.8))
    assert laws_differ(before, cut, error_rate=1e-12)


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
    assert change_between(before, now) in ("unchanged", "not_compared")


@given(st.floats(1e-6, 1e6), st.floats(1.26, 10), st.lists(SIZES, min_size=4, max_size=4))
def test_a_loss_that_rose_by_a_quarter_is_never_unchanged(loss, factor, ends):
    before = [min(loss, ends[0]), max(loss, ends[1])]
    now = [min(factor * loss, ends[2]), max(factor * loss, ends[3])]
    assert change_between(before, now) in ("rose", "not_compared")


@pytest.mark.parametrize(
    ("before", "now", "change"),
    [
        ([0.85, 1.15], [0.3, 0.7], "fell"),
        ([0.85, 1.15], [0.1, 0.9], "not_compared"),
        ([0.99, 1.01], [0.89, 0.91], "unchanged"),
        ([5.0, math.inf], [4.0, 4.5], "not_compared"),
        ([0.95, 1.05], [0.9, 1.1], "unchanged"),
        ([0.95, 1.05], [1.04, 1.2], "not_compared"),
        ([0.99, 1.01], [0.5, 1.0], "not_compared"),
        ([0.0, 0.0], [0.0, 0.0], "unchanged"),
        ([0.0, 0.01], [0.0, 0.01], "not_compared"),
        ([math.inf] * 2, [math.inf] * 2, "unchanged"),
        ([math.inf] * 2, [9.0, math.inf], "not_compared"),
        ([5.0, math.inf], [math.inf] * 2, "not_compared"),
    ],
)
def test_a_fall_must_be_large_and_no_change_needs_narrow_intervals(before, now, change):
    assert change_between(before, now) == change
