"""An event is a fixed function of one run's release."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from auditor.core.events import Additive, Axis, Entry, Event, Feature, Linear
from auditor.core.releases import Structure, register
from auditor.core.rounding import Tolerance


def releases(*entries):
    return np.array([np.zeros(len(entries[0])), *entries], float)


@pytest.mark.parametrize("edge_count", [0, 3, 100, 101, 300])
def test_a_finite_value_falls_in_the_interval_that_ends_at_or_above_it(edge_count):
    edges = np.arange(edge_count, dtype=float)
    values = np.arange(-1, edge_count + 1, 0.5)
    expected = [1 + np.sum(edges < value) for value in values]
    assert Axis(Entry(1), edges).bins(releases(values)).tolist() == expected


@pytest.mark.parametrize("edge_count", [3, 300])
def test_infinities_and_nan_have_bins_of_their_own(edge_count):
    axis = Axis(Entry(1), np.arange(edge_count, dtype=float))
    bins = axis.bins(releases([-np.inf, np.inf, np.nan]))
    assert bins.tolist() == [0, edge_count + 2, edge_count + 3]


def test_an_atom_shares_its_bin_only_with_its_roundings():
    axis = Axis.around(Entry(1), Tolerance(1e-12, 0.0), np.array([0.3]), np.array([0.3]))
    assert axis.bins(releases([0.2999, 0.3, 0.1 + 0.2, 0.3001])).tolist() == [1, 2, 2, 3]


def test_statistics_follow_their_formulas():
    runs, rows = releases([1, 2], [0.5, np.nan]), np.array([1, 2])
    ramps = Additive(rows, [np.array([0, 4]), np.array([0, 1])], [np.array([0, 8])] * 2)
    np.testing.assert_array_equal(Linear(rows, np.array([3, -2]))(runs), [2, np.nan])
    np.testing.assert_array_equal(ramps(runs), [2 + 4, 4])


@pytest.mark.parametrize("statistic", [Entry(2), Linear(np.array([1, 2]), np.ones(2))])
def test_an_entry_that_the_release_lacks_reads_as_nan(statistic):
    np.testing.assert_array_equal(statistic(releases([1, 2])), [np.nan, np.nan])


def test_a_feature_finds_a_named_entry_wherever_it_is():
    both = register(Structure("has x and y", (("x", ()), ("y", ())), facts=("has x",)))
    only_y = register(Structure("has y", (("y", ()),)))
    runs = np.array([[both.code, only_y.code], [1, 7], [2, np.nan]])
    np.testing.assert_array_equal(Feature("named", "y")(runs), [2, 7])
    np.testing.assert_array_equal(Feature("named", "x")(runs), [1, np.nan])
    np.testing.assert_array_equal(Feature("fact", "has x")(runs), [1, 0])
    np.testing.assert_array_equal(Feature("among", number=7)(runs), [0, 1])


@given(st.integers(1, 3), st.integers(0, 1000))
def test_a_run_gets_the_score_of_its_cell_with_or_without_needless_edges(axis_count, seed):
    rng = np.random.default_rng(seed)
    # The value k falls in bin k.
    axes = tuple(Axis(Entry(row + 1), np.arange(1.5, 4)) for row in range(axis_count))
    values = rng.integers(1, 5, (axis_count, 50))
    scores = {tuple(cell): rng.integers(1, 3) for cell in rng.integers(1, 5, (4, axis_count))}
    event = Event(axes, np.array(list(scores)), np.array(list(scores.values()), float))
    expected = [scores.get(tuple(run), 0) for run in values.T]
    for each in (event, event.simplified()):
        assert each.all_scores[each.cell_of(releases(*values))].tolist() == expected
