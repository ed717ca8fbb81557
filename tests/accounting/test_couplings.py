"""A black box's runs are coupled by shifting its noise and bending its uniforms."""

import copy
import math
import secrets
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import seed as imported_seed
from scipy.special import softmax
from support import ONE, UNIT

from auditor import Integer, Records, black_box, check
from auditor.backends.budget import Budget
from auditor.backends.shifted import NoiseShift, ShiftedGenerator

VOTES = Records(Integer(0, 1), n=20)


def audited(box, data=UNIT, samples=30_000, **options):
    (result,) = check(black_box(claim=ONE, data=data)(box), samples=samples, **options).results
    return result


def noisy_sum(data, rng, scale=1.0):
    return data.sum() + rng.laplace(0, scale)


def global_sum(data, scale=1.0):
    return data.sum() + scale * np.random.laplace()


@pytest.mark.parametrize("box", [noisy_sum, global_sum])
def test_shifted_noise_refutes_two_percent_and_stays_under_the_truth(box):
    result = audited(box, params={"scale": 0.98}, samples=100_000)
    assert (result.verdict, result.method) == ("violated", "trace")
    assert result.lower <= 1 / 0.98


def test_shifted_noise_does_not_accuse_a_correct_box():
    result = audited(noisy_sum, samples=40_000, confidence=0.99)
    assert (result.verdict, result.method) == ("not_refuted", "trace")
    assert 0.97 < result.lower <= 1


@pytest.mark.parametrize("is_imported", [False, True])
def test_a_box_that_seeds_the_global_generator_keeps_its_own_law(is_imported):
    def box(data, rng):
        (imported_seed if is_imported else np.random.seed)(0)
        is_usual = abs(np.random.normal() - 1.764052) < 1e-5
        return data.sum() * (1 if is_usual else 9) + rng.laplace()

    result = audited(box, samples=10_000)
    assert (result.verdict, result.method) == ("not_refuted", "counts")


def test_a_box_that_draws_the_same_noise_twice_is_not_charged_twice():
    def box(data, rng):
        state, first = rng.bit_generator.state, data.sum() + rng.laplace()
        rng.bit_generator.state = state
        return first, data.sum() + rng.laplace()

    result = audited(box, samples=20_000)
    assert result.verdict == "not_refuted"
    assert 0.5 < result.lower <= 1


def test_a_copied_generator_has_no_weight_and_a_spawned_one_works():
    rng = ShiftedGenerator(0)
    assert len({child.random() for child in rng.spawn(2)}) == 2
    assert rng.weight == 1
    assert copy.deepcopy(rng).random() == rng.random()
    assert rng.weight == 0


def _choices(rng, masses):
    def first_over(uniform):
        return int(np.argmax(uniform < masses.cumsum()))

    return (
        rng.choice(len(masses), p=masses),
        np.random.choice(len(masses), p=masses),
        first_over(np.random.rand()),
        first_over(rng.uniform()),
        first_over(secrets.SystemRandom().random()),
    )


@given(st.integers(0, 2**32 - 1), st.integers(2, 6))
def test_a_bent_uniform_picks_the_same_outcome_and_weighs_its_ratio(seed, outcomes):
    on_b, on_a = masses = np.random.default_rng(seed).dirichlet(np.ones(outcomes), 2)
    cuts = np.pad(masses.cumsum(axis=1), ((0, 0), (1, 0)))[:, None].repeat(5, axis=1)
    rng = ShiftedGenerator(seed)
    with rng.as_global(with_uniforms=True):
        picked = _choices(rng, on_b)
        rng.start(0, NoiseShift(None, np.zeros(0), cuts))
        assert _choices(rng, on_a) == picked
    assert rng.weight == pytest.approx(math.prod(on_a[k] / on_b[k] for k in picked))


def by_choice(votes, rng, epsilon=1.0):
    return rng.choice(2, p=softmax(epsilon * np.bincount(votes, minlength=2) / 2))


def by_coin(votes, epsilon=1.0):
    return np.random.random() > 1 / (1 + math.exp(epsilon * (10 - votes.sum())))


@pytest.mark.parametrize(
    ("box", "epsilon", "verdict"), [(by_choice, 1.0, "not_refuted"), (by_coin, 1.15, "violated")]
)
def test_an_exponential_mechanism_shows_nine_tenths_of_its_loss(box, epsilon, verdict):
    # Counting cannot: the loss nears ε only where the outcome's probability nears 0.
    result = audited(box, VOTES, 80_000, params={"epsilon": epsilon}, confidence=0.9999)
    assert (result.verdict, result.method) == (verdict, "trace")
    assert 0.9 * epsilon < result.lower <= epsilon


@pytest.mark.parametrize(("shifts", "calls"), [((), 4096), (["some"], 65_536)])
def test_a_box_that_is_a_little_slow_keeps_its_minute_if_it_is_coupled(shifts, calls, monkeypatch):
    monkeypatch.setattr(Budget, "_runs_per_second", lambda *_: 2000)
    runner = SimpleNamespace(default_runs=200_000, is_slow_to_compile=False, noise_shifts=shifts)
    budget = Budget(None, None)
    budget.plan(runner)
    budget.plan_after_accounting(is_brief=True)
    budget.plan_for_speed(runner)
    assert budget.planned == calls
