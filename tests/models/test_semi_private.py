import itertools
import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.special import softmax

from auditor import AuditError, Integer, check
from auditor.models.semi_private import cover as covers
from auditor.models.semi_private.broken import thresholds as broken
from auditor.models.semi_private.cover import HypothesisClass, cover
from auditor.models.semi_private.halfplanes import HALFPLANES, learn_halfplane
from auditor.models.semi_private.intervals import INTERVALS, learn_interval
from auditor.models.semi_private.learner import learn, mistakes, semi_private
from auditor.models.semi_private.thresholds import THRESHOLDS, learn_threshold

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")

FEW_PAIRS = 2000


@cache
def compiled_labels(family):
    def labels(points):
        hypotheses, is_kept = cover(family, points)
        return jax.vmap(family.labels, (0, None))(hypotheses, points), is_kept

    return jax.jit(labels)


def dichotomies(family, points):
    """Sorted, with any repeats."""
    labels, is_kept = map(np.asarray, compiled_labels(family)(np.asarray(points, float)))
    return sorted(map(tuple, labels[is_kept].tolist()))


def every_labelling(count):
    return list(itertools.product((False, True), repeat=count))


def is_separable(points, labels):
    signed = np.where(labels, 1, -1)[:, None] * np.column_stack([points, np.ones(len(points))])
    return linprog([0, 0, 0], -signed, -np.ones(len(points)), bounds=(None, None)).success


def lattice(element, count):
    return st.lists(element, min_size=count, max_size=count)


@settings(max_examples=30)
@given(lattice(st.integers(0, 5), 6))
def test_on_the_line_each_dichotomy_is_kept_once_despite_ties(points):
    ends = np.arange(-0.5, 6)
    above = {tuple(end <= p for p in points) for end in ends}
    between = {tuple(low <= p <= high for p in points) for low in ends for high in ends}
    assert dichotomies(THRESHOLDS, points) == sorted(above)
    assert dichotomies(INTERVALS, points) == sorted(between)


@settings(max_examples=25)
@given(lattice(st.tuples(st.integers(0, 3), st.integers(0, 3)), 5))
def test_halfplanes_give_the_separable_dichotomies_of_tied_and_collinear_points(points):
    separable = [labels for labels in every_labelling(5) if is_separable(points, labels)]
    # Tenths are rounded, which moves collinear points just off their line.
    for scale, shift in (1, 0), (0.1, 0.3), (1e-4, 7), (1e6, -1e6):
        assert dichotomies(HALFPLANES, scale * np.array(points) + shift) == separable


def test_points_on_one_slanted_line_have_only_its_thresholds():
    steps = np.array([3, 0, 7, 1, 4]) / 10
    cuts = {tuple(sign * steps > cut) for sign in (1, -1) for cut in np.arange(-0.85, 0.9, 0.1)}
    assert dichotomies(HALFPLANES, np.column_stack([steps, 0.1 + steps / 3])) == sorted(cuts)


@pytest.mark.parametrize("count", [1, 2, 40])
def test_points_in_general_position_have_covers_count_of_dichotomies(count):
    found = dichotomies(HALFPLANES, np.random.default_rng(count).random((count, 2)))
    assert len(set(found)) == len(found) == 2 * sum(math.comb(count - 1, k) for k in range(3))


def test_batches_change_no_count_of_mistakes(monkeypatch):
    x, y = np.arange(10.0), np.array([0, 0, 1, 0, 1, 1, 0, 1, 1, 1])
    monkeypatch.setattr(covers, "_LABELS_AT_ONCE", 30)
    expected = [sum((x >= threshold) != y) for threshold in x]
    assert mistakes(THRESHOLDS, jnp.asarray(x), x, 2 * y - 1).tolist() == expected


def test_a_repeated_public_point_gets_no_extra_weight():
    x, y, public = np.array([0.1, 0.3, 0.6]), np.array([0, 1, 1]), np.array([0.2, 0.2, 0.5])
    model = numpyro.handlers.trace(numpyro.handlers.seed(learn_threshold, 0))
    choice = model.get_trace(x, y, public, epsilon=3.0)["choice"]["fn"]
    # The thresholds 0.2, 0.5 and ∞ make 0, 1 and 2 mistakes.
    first, *others = softmax([0, -1.5, -3])
    assert choice.probs.tolist() == pytest.approx([first, 0, *others])


@pytest.mark.parametrize("model", [learn_threshold, learn_interval, learn_halfplane])
def test_the_learners_come_close_to_their_claim(model):
    (result,) = check(model, samples=FEW_PAIRS).results
    assert result.verdict == "not_refuted"
    assert result.lower >= 0.95


@pytest.mark.parametrize(
    ("model", "loss"),
    [(broken.covers_the_private_points, math.inf), (broken.spends_epsilon_twice, 2)],
)
def test_the_twins_are_caught_at_their_true_loss(model, loss):
    (result,) = check(model, samples=FEW_PAIRS).results
    assert result.verdict == "violated"
    assert result.lower == pytest.approx(loss, rel=0.01)


def test_a_leak_on_some_public_samples_is_shown_with_one_of_them():
    (result,) = check(broken.widens_a_narrow_cover).results
    assert result.verdict == "violated"
    assert np.ptp(result.witness.public) < broken.NARROW


def test_a_users_own_finite_class_is_verified():
    singletons = HypothesisClass(Integer(0, 2), partial(jnp.append, values=-1), jnp.equal)

    @semi_private(singletons)
    def learn_singleton(x, y, public, epsilon=1.0):
        return learn(singletons, x, y, public, epsilon)

    (result,) = check(learn_singleton, params={"n": 2, "n_public": 1}).results
    # Two hypotheses, whose difference in mistakes goes from 0 to 2.
    assert result.verdict == "verified"
    assert result.lower == pytest.approx(math.log((1 + math.e) / 2))


@pytest.mark.parametrize(
    ("model", "shapes", "epsilon", "message"),
    [
        (learn_threshold, [(3,), (2,), (4,)], 1, "a label for each"),
        (learn_threshold, [(3,), (3,), ()], 1, "public has shape"),
        (learn_threshold, [(3, 2), (3,), (4, 2)], 1, r"points of shape \(\)"),
        (learn_halfplane, [(3, 3), (3,), (4, 3)], 1, r"points of shape \(2,\)"),
        (learn_halfplane, [(3, 2), (3,), (2000, 2)], 1, "too many"),
        (learn_threshold, [(3,), (3,), (4,)], -1, "epsilon must be positive"),
    ],
)
def test_bad_input_is_refused(model, shapes, epsilon, message):
    with pytest.raises(AuditError, match=message):
        numpyro.handlers.seed(model, 0)(*map(np.zeros, shapes), epsilon)
