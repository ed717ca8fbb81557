"""Properties of the shadows, of the least shift and of composition, on random inputs."""

import math

import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from hypothesis import given, settings
from hypothesis import strategies as st

from auditor import ApproxDP, GaussianDP, PureDP
from auditor.accounting.accounts import Goal, account_of
from auditor.accounting.composition import FINEST_LEVELS, Charge, loss_of, needed_growth
from auditor.accounting.draws import Chance, Place, Register
from auditor.accounting.rules import Rules
from auditor.accounting.tape import Closing, Plan, Tape

SEEDS = st.integers(0, 2**32)


def replayed(law, mixing, centres):
    """Record `centres[0] + mixing @ noise`, and replay it on the other centre."""
    register, tape = Register(), None
    for centre in centres:
        tape = Tape(register, Chance(0), 1, Plan(Closing.LAST), tape)
        rules, noise = Rules(tape), tape.noise(Place("z"), None, law, 1.0, mixing.shape[1:], float)
        mixed = rules.matmul(mixing, noise, lambda noise=noise: mixing @ noise.value)
        rules.close(rules.add([mixed, centre], (1, 1), lambda x=mixed, y=centre: x.value + y))
    return tape


@settings(max_examples=30)
@given(SEEDS, st.integers(1, 5), st.integers(0, 3))
def test_mixed_gaussian_noise_costs_the_mahalanobis_distance(seed, size, spare):
    rng = np.random.default_rng(seed)
    mixing, centres = rng.normal(size=(size, size + spare)), rng.normal(size=(2, size))
    move = centres[0] - centres[1]
    mu = math.sqrt(move @ np.linalg.solve(mixing @ mixing.T, move))
    account = account_of(replayed("normal", mixing, centres), Goal(GaussianDP(1), -1))
    assert account.loss == pytest.approx(mu, rel=1e-6)


@settings(max_examples=30)
@given(SEEDS, st.integers(1, 5))
def test_invertibly_mixed_laplace_noise_costs_the_l1_norm_of_the_unmixed_move(seed, size):
    rng = np.random.default_rng(seed)
    mixing, centres = rng.normal(size=(size, size)), rng.normal(size=(2, size))
    epsilon = np.abs(np.linalg.solve(mixing, centres[0] - centres[1])).sum()
    account = account_of(replayed("laplace", mixing, centres), Goal(PureDP(1), -1))
    assert account.loss == pytest.approx(epsilon, rel=1e-5)


@settings(max_examples=8)
@given(st.floats(0.8, 4), st.floats(0.005, 0.6), st.integers(1, 300), st.floats(0.05, 1))
def test_sampled_gaussians_and_a_laplace_compose_as_the_accountant_does(sigma, rate, steps, other):
    grid = {"value_discretization_interval": 5e-4}
    theirs = pld.from_gaussian_mechanism(sigma, sampling_prob=rate, **grid).self_compose(steps)
    theirs = theirs.compose(pld.from_laplace_mechanism(1 / other, **grid))
    charges = [Charge("normal", 1 / sigma, rate, 1 / sigma)] * steps + [Charge("laplace", other)]
    ours = loss_of(charges, ApproxDP(1, 1e-6))
    assert ours == pytest.approx(theirs.get_epsilon_for_delta(1e-6), rel=2e-3)


def test_a_noise_schedule_is_rounded_up_and_by_little():
    sigmas, accountant = (
        np.linspace(1, 3, 20),
        dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3),
    )
    for sigma in sigmas:
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(sigma))
        )
    charges, claim = [Charge("normal", 1 / x, 0.1, 1 / x) for x in sigmas], ApproxDP(1, 1e-5)
    losses = [loss_of(charges, claim, levels=levels) for levels in (1, 8, FINEST_LEVELS)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3)


def test_a_tiny_delta_is_no_looser_than_the_renyi_accountant():
    event = dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(2.0))
    theirs = dp_accounting.rdp.RdpAccountant().compose(event, 50).get_epsilon(1e-14)
    ours = loss_of([Charge("normal", 0.5, 0.1, 0.5)] * 50, ApproxDP(1, 1e-14))
    assert ours == pytest.approx(theirs, rel=0.01)


@given(st.floats(0.1, 20))
@settings(max_examples=10)
def test_the_needed_noise_is_the_analytic_gaussians(mu):
    growth = needed_growth([Charge("normal", mu)], ApproxDP(0.3, 1e-8))
    assert growth / mu == pytest.approx(dp_accounting.get_sigma_gaussian(0.3, 1e-8), rel=1e-4)
