"""Tests what a black box may return, and that the search finds the leaks in it."""

import dataclasses
import math
import string
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
from scipy import stats

from auditor import (
    ApproxDP,
    AuditError,
    Integer,
    OneOf,
    PureDP,
    Queries,
    Real,
    Records,
    black_box,
    check,
)
from auditor.backends.black_box import OutputReader
from auditor.core.counts import Counts
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Axis, Entry, Event

ONE = PureDP(1)
LETTERS = string.ascii_lowercase[:16]


def read(output):
    reader = OutputReader()
    return reader.read(output), reader.entries.tolist()


@dataclasses.dataclass
class Fitted:
    weights: list
    _size: float = 9.0
    _secret: float = 7.0

    @property
    def size(self):
        return self._size


@pytest.mark.parametrize(
    ("output", "text", "entries"),
    [
        (Decimal("1.5"), "a number", [1.5]),
        (10**400 + 7, "{value: a number, mod 2³²: a number}", [math.inf, 7]),
        ([1, 2.5, True], "an array of shape (3,)", [1, 2.5, 1]),
        ((x for x in (1, 2)), "an array of shape (2,)", [1, 2]),
        (
            {"b": 1, 2: None, "a": [3]},
            "{'a': an array of shape (1,), 'b': a number, 2: None}",
            [3, 1],
        ),
        ({np.str_("b"), "a"}, "{'a', 'b'}", []),
        ("mean of k2: -1.5e-3", "'mean of k2: #'", [-0.0015]),
        (np.array(["x", "y"]), "['x', 'y']", []),
        (Fitted([4.0]), "Fitted(size: a number, weights: an array of shape (1,))", [9, 4]),
    ],
)
def test_an_output_is_read_as_a_form_and_numbers(output, text, entries):
    structure, found = read(output)
    assert (structure.text, found, structure.rows) == (f"returns {text}", entries, 1 + len(entries))


def test_equal_outputs_have_one_form():
    assert read({"a": 1, "b": 2.0}) == read({"b": np.int32(2), np.str_("a"): 1.0})
    assert read({0.1 + 0.2: 1}) == read({0.3: 1})
    assert read({1: 1}) == read({1.0: 1})
    assert read({"a": 1})[0].code != read({"b": 1})[0].code


def test_floats_keep_every_bit_and_a_cycle_ends():
    values = [-0.0, 5e-324, math.nextafter(1, 2), float(np.float32(0.1))]
    cycle = [values[0], np.array(values[1:3]), np.float32(0.1)]
    cycle.append(cycle)
    assert np.array(read(cycle)[1]).tobytes() == np.array(values).tobytes()


def test_an_object_that_shows_nothing_is_no_pass():
    sealed = type("Sealed", (), {})()
    sealed._value = 1.0
    with pytest.raises(AuditError, match="a Sealed, which has no public attribute"):
        read([sealed])


def test_pandas_objects_are_read_by_their_labels():
    pandas = pytest.importorskip("pandas")
    assert read(pandas.Series([1.0, 2.0], ["a", "b"])) == read({"a": 1, "b": 2})
    table = pandas.DataFrame({"count": [1, 2], "label": ["x", "y"]})
    assert read(table) == read({"count": [1, 2], "label": ["x", "y"]})


def test_the_joint_bound_fails_no_more_often_than_it_says():
    # Every pair of counts is listed, so this is the exact chance of failing at one look.
    runs, p, q, rate = 12, 0.7, 0.3, 0.2
    event = Event((Axis(Entry(1), np.zeros(1)),), np.array([[2]]), np.ones(1))
    failing = 0.0
    for hits_a, hits_b in ((a, b) for a in range(runs + 1) for b in range(a) if a * q > b * p):
        counts = Counts(ONE, event, ErrorBudget(Counts.BOUNDS * rate), is_joint=True)
        counts.add(np.array([hits_a, runs - hits_a]), np.array([hits_b, runs - hits_b]))
        if counts.lower() > math.log(p / q):
            failing += stats.binom.pmf(hits_a, runs, p) * stats.binom.pmf(hits_b, runs, q)
    assert 0 < failing <= 2 * rate


def labels_from_data(data, rng, broken):
    labels = set(data.tolist()) if broken else "abc"
    return {label: np.sum(data == label) + rng.laplace() for label in labels}


def raises_on_one_record(data, rng, broken):
    if broken and len(data) == 1:
        raise ValueError("too few records")
    return data.sum() + rng.laplace()


def nan_on_no_records(data, rng, broken):
    return math.nan if broken and not len(data) else data.sum() + rng.laplace()


def fixed_seed(data, rng, broken):
    return data.sum() + (np.random.default_rng(0) if broken else rng).laplace()


def private_size(data, rng, broken):
    return (data.sum() + rng.laplace()) / (max(len(data), 1) if broken else 10)


def sentence(data, rng, broken):
    data += rng.laplace(0, 1 / (1 + broken)) / 10  # Nor may this reach the next call.
    return f"The sum is {data.sum():.3f}."


def popular(data, rng, broken):
    """Release one of some 60,000 sets, none of which is common."""
    counts = np.bincount(data, minlength=len(LETTERS))
    return np.flatnonzero(counts + rng.laplace(0, 1 / (1 + broken), len(LETTERS)) > 0)


def popular_letters(data, rng, broken):
    return {LETTERS[place] for place in popular(data, rng, broken)}


def noisy_among_passing_keys(data, rng, broken):
    passing = {letter: rng.normal() for letter in LETTERS if rng.random() < 0.5}
    return passing | {"h": data.sum() + rng.laplace(0, 1 / (1 + broken))}


def added(record, n=10):
    return Records(record, n, "add_remove")


@pytest.mark.parametrize(
    ("function", "data", "event"),
    [
        (labels_from_data, added(OneOf("a", "b", "c")), "release has '"),
        (raises_on_one_record, added(Real(0, 1)), ""),
        (nan_on_no_records, added(Real(0, 1)), ""),
        (fixed_seed, added(Real(0, 1)), "release"),
        (private_size, added(Real(0, 1)), "release"),
        (sentence, Records(Real(0, 1), 10), "numbers(release)"),
        (popular, added(Integer(0, 15)), ""),
        (popular_letters, added(Integer(0, 15)), "release has '"),
        (noisy_among_passing_keys, added(Real(0, 1)), "release['h']"),
    ],
)
def test_a_leak_in_the_output_is_found_and_its_twin_passes(function, data, event):
    boxed = black_box(claim=ONE, data=data, sweep={"broken": [False]})(function)
    (twin,) = check(boxed, samples=3000).results
    (broken,) = check(boxed, params={"broken": True}).results
    assert (twin.verdict, broken.verdict) == ("not_refuted", "violated")
    assert event in broken.witness.event.description


def test_a_key_threshold_that_is_off_by_one_is_found():
    # A lone record's key passes if its noise is at least threshold - 1.
    @black_box(claim=ApproxDP(1, math.exp(-4) / 2), data=added(OneOf("a", "b")))
    def counts(data, rng, threshold=5):
        noisy = {key: count + rng.laplace() for key, count in Counter(data.tolist()).items()}
        return {key: count for key, count in noisy.items() if count >= threshold}

    assert check(counts, samples=30_000).results[0].verdict == "not_refuted"
    assert check(counts, params={"threshold": 4}).results[0].verdict == "violated"


@pytest.mark.parametrize(("epsilon", "most_calls"), [(2, 5000), (1.1, 150_000)])
def test_the_default_budget_refutes_laplace_in_few_calls(epsilon, most_calls):
    @black_box(claim=ONE, data=Queries(1))
    def answer(data, rng):
        return data[0] + rng.laplace(0, 1 / epsilon)

    (result,) = check(answer).results
    assert result.verdict == "violated"
    assert result.lower <= epsilon
    assert result.samples <= most_calls
