import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

from auditor import ZCDP, ApproxDP, GaussianDP, KLPrivacy, PureDP, RenyiDP, TVPrivacy
from auditor.stats.one_run import Tally, binomial_p_value, breaks_curve, largest_loss_where


def is_refuted(claim, tally):
    return any(test(tally) for test in claim._guess_tests(claim._claimed).values())


def least_refuting(claim, canaries, guesses, error_rate):
    tallies = (Tally(canaries, guesses, right, error_rate) for right in range(guesses + 1))
    return next((tally.correct for tally in tallies if is_refuted(claim, tally)), guesses + 1)


@pytest.mark.parametrize(
    ("canaries", "guesses", "correct", "delta", "epsilon"),
    [
        (100, 100, 75, 0.0, 0.702213931),
        (100, 100, 75, 1e-4, 0.699466813),
        (1000, 100, 75, 1e-4, 0.672984664),
        (100_000, 1510, 1439, 1e-5, 2.67585101),
    ],
)
def test_the_binomial_test_gives_the_published_bounds(canaries, guesses, correct, delta, epsilon):
    tally = Tally(canaries, guesses, correct, 0.05)
    found = largest_loss_where(lambda loss: binomial_p_value(tally, loss, delta) <= 0.05, 1e-10)
    assert found == pytest.approx(epsilon, abs=1e-8)


@pytest.mark.parametrize(
    ("canaries", "guesses", "correct", "epsilon", "delta"),
    [
        (30, 30, 27, 1, 0.001),
        (200, 40, 36, 1, 0.001),
        (50, 20, 20, 1.5, 0.01),
        (40, 40, 30, 0.3, 0),
    ],
)
def test_the_recursion_solves_the_linear_programme(canaries, guesses, correct, epsilon, delta):
    # The most probability that any law of the count can put on `correct` or more.
    counts = np.arange(guesses + 1)
    right = (counts > counts[:, None]) * counts / canaries
    wrong = (counts >= counts[:, None]) * (guesses - counts) / canaries
    most = -optimize.linprog(
        -1.0 * (counts >= correct),
        A_ub=right - math.exp(epsilon) * wrong,
        b_ub=np.full(counts.size, delta),
        A_eq=np.ones((1, counts.size)),
        b_eq=[1],
    ).fun
    curve = ApproxDP(epsilon, delta)._trade_off(epsilon)
    assert not breaks_curve(Tally(canaries, guesses, correct, 0.999 * most), curve)
    assert breaks_curve(Tally(canaries, guesses, correct, 1.001 * most), curve)


@settings(max_examples=25)
@given(
    epsilon=st.floats(0.05, 3),
    guesses=st.integers(5, 150),
    unguessed=st.integers(0, 100),
    error_rate=st.floats(0.01, 0.5),
)
def test_no_claim_that_randomized_response_meets_is_refuted_too_often(
    epsilon, guesses, unguessed, error_rate
):
    p = special.expit(epsilon)
    claims = [
        PureDP(epsilon),
        ApproxDP(epsilon, 1e-9),
        GaussianDP(2 * special.ndtri(p)),
        TVPrivacy(2 * p - 1),
        KLPrivacy(epsilon * (2 * p - 1)),
        RenyiDP(2, math.log(p**2 / (1 - p) + (1 - p) ** 2 / p)),
        ZCDP(epsilon**2 / 2),
    ]
    too_likely = int(stats.binom.isf(error_rate * 1.000001, guesses, p))
    tally = Tally(guesses + unguessed, guesses, too_likely, error_rate)
    assert not [claim for claim in claims if is_refuted(claim, tally)]


def test_a_mechanism_that_reveals_all_with_probability_delta_is_not_refuted_too_often():
    epsilon, delta, guesses = 1.0, 0.02, 100
    least = least_refuting(ApproxDP(epsilon, delta), guesses, guesses, 0.05)
    by_chance = stats.binom.sf(least - 1, guesses, special.expit(epsilon))
    assert least <= guesses
    assert delta + (1 - delta) * by_chance <= 0.05


def test_a_leak_that_hides_among_unguessed_canaries_is_not_refuted_too_often():
    # Now and then it reveals a random tenth of the coins, and those are the ones guessed.
    epsilon, delta, canaries, guesses = 0.5, 0.004, 1000, 100
    least = least_refuting(ApproxDP(epsilon, delta), canaries, guesses, 0.05)
    revealing = delta * canaries / guesses
    by_chance = stats.binom.sf(least - 1, guesses, special.expit(epsilon))
    assert least <= guesses
    assert revealing + (1 - revealing) * by_chance <= 0.05


@pytest.mark.parametrize("claim", [GaussianDP(1), ZCDP(0.5), ApproxDP(1, 0.126936738)])
def test_false_alarms_on_simulated_gaussian_noise_stay_under_the_error_rate(claim):
    rng, canaries, guesses = np.random.default_rng(0), 40, 30
    # By symmetry every coin may be heads.
    scores = rng.normal(0.5, 1, (4000, canaries))
    surest = np.take_along_axis(scores, np.argsort(-np.abs(scores))[:, :guesses], axis=1)
    least = least_refuting(claim, canaries, guesses, 0.3)
    assert least <= guesses
    assert np.mean((surest > 0).sum(axis=1) >= least) <= 0.3


@pytest.mark.parametrize("p", [1e-6, 0.003, 0.4, 0.99])
def test_a_divergence_implies_a_curve_just_under_its_root(p):
    def excess(log_q):
        q = math.exp(log_q)
        return max(p**2 / q + (1 - p) ** 2 / (1 - q), q**2 / p + (1 - q) ** 2 / (1 - p)) - math.e

    root = math.exp(optimize.brentq(excess, -100, math.log(p)))
    assert 0.55 * root < RenyiDP(2, 1)._trade_off(1)(p) <= root
