import itertools
import math

import numpy as np
import pytest
from domain_checks import domains
from hypothesis import given
from hypothesis import strategies as st

from auditor import AuditError, Ball, Integer, OneOf, Pairs, Queries, Real, Records
from auditor.spec.datasets import Pair, as_data


@given(domains, st.integers(0, 1000))
def test_every_pair_that_a_search_can_reach_is_a_pair_of_neighbours(case, seed):
    (domain, are_neighbours), rng, hints = case, np.random.default_rng(seed), [0.25, -3.0, 40.0]
    pairs = list(domain._seeds(hints))
    for _ in range(40):
        pairs.append(domain._mutated(rng, pairs[-1], hints))
    for pair in pairs:
        assert are_neighbours(*map(as_data, pair))
        assert domain._are_neighbours(pair)
        assert domain._difference(pair)


@pytest.mark.parametrize(
    ("domain", "a", "b"),
    [
        (Records(Real(0, 1), 2), [0.0, 0.0], [1.0, 1.0]),
        (Records(Real(0, 1), 2), [0.0, 0.0], [0.0, 1.5]),
        (Records(Real(0, 1), 2), [0.0, 0.0], [0.0, math.nan]),
        (Records(Integer(0, 3), 2), [0.0, 0.0], [0.0, 0.5]),
        (Records(OneOf(1, 3), 1), [1], [2]),
        (Records(Ball(1, 2), 1), [[0.0, 0.0]], [[0.8, 0.8]]),
        (Records(Real(0, 1), 3, "add_remove"), [0.0, 0.5], [1.0]),
        (Records(Real(0, 1), 3, "add_remove"), [0.0, 0.0, 0.0], [0.0]),
        (Records(Real(0, 1), 1, "add_remove"), [0.0, 0.0], [0.0]),
        (Queries(2, norm="l1"), [0.0, 0.0], [0.6, 0.6]),
        (Queries(2, low=0), [0.0, 0.0], [0.0, -0.5]),
        (Pairs(([0], [1]), ([1], [2])), [0], [2]),
    ],
)
def test_other_pairs_are_not_neighbours(domain, a, b):
    assert not domain._are_neighbours(Pair(np.array(a), np.array(b)))


def listed_pairs(domain, **options):
    listing = domain._listing(**options)
    return {tuple(tuple(listing.dataset(i).tolist()) for i in pair) for pair in listing.pairs}


def test_a_listing_holds_every_pair_of_neighbours():
    triples = list(itertools.product(range(3), repeat=3))
    replaced = {(a, b) for a in triples for b in triples if np.not_equal(a, b).sum() == 1}
    assert listed_pairs(Records(Integer(0, 2), 3)) == replaced

    datasets = [rows for size in (1, 2, 3) for rows in itertools.product(range(3), repeat=size)]
    removed = {(a, a[:i] + a[i + 1 :]) for a in datasets for i in range(len(a))}
    removed |= {pair[::-1] for pair in removed}
    assert listed_pairs(Records(Integer(0, 2), 3, "add_remove")) == removed

    for relation, pairs in (("replace", replaced), ("add_remove", removed)):
        multisets = {tuple(tuple(sorted(rows)) for rows in pair) for pair in pairs}
        assert listed_pairs(Records(Integer(0, 2), 3, relation), unordered=True) == multisets

    moved = {(a, b) for a in triples for b in triples if 0 < np.abs(np.subtract(a, b)).sum() <= 2}
    assert listed_pairs(Queries(3, 2, "l1", 0, 2, integer=True)) == moved


def test_the_spelling_of_a_listed_pair_does_not_change_its_type():
    first, second = Pairs(([0, 1], [0.5, 1]), ([], [[1, 2]]))._seeds(())
    assert first.a.dtype == first.b.dtype == float
    assert second.a.shape == (0, 2)
    assert second.a.dtype == second.b.dtype


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Real(1, 0), "reversed bounds"),
        (lambda: Integer(5, 2), "reversed bounds"),
        (lambda: Queries(3, low=1, high=0), "reversed bounds"),
        (lambda: Real(0, math.nan), "NaN"),
        (lambda: Integer(0, 1.5), "whole number"),
        (lambda: Ball(-1, 2), "positive"),
        (lambda: OneOf(), "one or more"),
        (lambda: OneOf([1, 2]), "one by one"),
        (lambda: OneOf(1, "a"), "one kind"),
        (lambda: Records(Real(0, 1), 0), "at least 1"),
        (lambda: Records(Real, 5), "a record must be"),
        (lambda: Records(Real(0, 1), 5, "swap"), "'replace', 'add_remove'"),
        (lambda: Records(Real(0, 1, (1000,)), 10**6), "limit is 10,000,000"),
        (lambda: Queries(10**8), "limit is 10,000,000"),
        (lambda: Queries(3, norm="l3"), "'linf', 'l1', 'l2'"),
        (lambda: Queries(3, 0.5, integer=True), "no neighbours"),
        (lambda: Pairs(), "one or more pairs"),
        (lambda: Pairs(([[1], [1, 2]], [1])), "ragged"),
        (lambda: Pairs(({"x": [1]}, [1])), "same columns"),
    ],
)
def test_a_meaningless_domain_is_refused(make, message):
    with pytest.raises(AuditError, match=message):
        make()
