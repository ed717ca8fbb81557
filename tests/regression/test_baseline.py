"""Bounds against a dataset whose release is exactly Gaussian."""

import itertools
import json
import math

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan
from scipy import stats
from support import audit, coin, laplace, normal
from training import AMONG_BLANKS, CANARY, RATE, STEPS, accounted, logistic_sgd, running_sums

from auditor import ApproxDP, Ball, Pairs, PureDP, Records, mechanism
from auditor.backends.compiled import CompiledRunner
from auditor.program.gaussian_part import gaussian_rows
from auditor.program.subsampling import Indicators
from auditor.spec.cases import expand
from auditor.spec.mechanism import mechanism_of
from auditor.stats.tilting import EDGES, MIDDLES, StepScores, StepTilt

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.mark.parametrize(("model", "delta"), [(logistic_sgd, 1e-5), (running_sums, 1e-10)])
def test_subsampled_training_comes_close_to_the_accountant_and_stays_under_it(model, delta):
    claim = accounted(1.0, delta)
    result = audit(model, claim, AMONG_BLANKS, samples=60_000)
    assert result.verdict == "not_refuted"
    assert 0.9 * claim.epsilon < result.lower < claim.epsilon


def test_a_tenth_too_little_noise_is_caught_with_no_pair_given():
    domain = Records(Ball(1, 2), 1, "add_remove")
    result = audit(lambda x: logistic_sgd(x, 0.9), accounted(1.0), domain, samples=None)
    assert result.verdict == "violated"
    assert result.lower < accounted(0.9).epsilon


def stepwise(axis, entries):
    """As the manual defines it, for one run in each row."""
    total = 0
    for rows, weights, centre, rate, shift in zip(
        *(axis[name] for name in ("entries", "weights", "centres", "rates", "shifts")), strict=True
    ):
        value = (np.floor(8 * np.clip(entries[:, rows] @ weights - centre, -8, 35.9)) + 0.5) / 8
        score = np.log(1 - rate + rate * np.exp(shift * value - shift**2 / 2))
        total += axis["unit"] * np.round(score / axis["unit"])
    return total


def test_the_witness_recounts_from_its_plain_data():
    witness = audit(running_sums, accounted(1.0, 0.01), AMONG_BLANKS, samples=40_000).witness
    (axis,) = json.loads(json.dumps(witness.event.axes))
    rng, runs = np.random.default_rng(0), 400_000
    for rate, probability in ((RATE, witness.probability_a), (0, witness.probability_b)):
        steps = (rng.random((runs, STEPS, 1)) < rate) * CANARY + rng.normal(size=(runs, STEPS, 2))
        hits = stepwise(axis, steps.cumsum(1).reshape(runs, -1)) > axis["edges"][0]
        assert hits.mean() == pytest.approx(probability, rel=0.1)


def test_a_rare_jump_that_both_datasets_make_is_not_overlooked():
    # On b the release is Gaussian except once in 20,000 runs, which no pilot would show. That puts
    # a floor under every tail, so the truth is far below the Gaussian's 4.38 at this delta.
    def jumps(x):
        return x.sum() + normal() + coin(5e-5) * normal(4.0, name="jump")

    grid = np.linspace(-40, 40, 400_001)
    p, q = (
        (1 - 5e-5) * stats.norm.pdf(grid, mean) + 5e-5 * stats.norm.pdf(grid, mean, 17**0.5)
        for mean in (1, 0)
    )
    assert np.maximum(p - math.exp(3.9) * q, 0).sum() * 2e-4 < 1e-5
    result = audit(jumps, ApproxDP(3.9, 1e-5), Pairs(([1.0], [0.0])), samples=40_000)
    assert result.verdict == "not_refuted"


def in_a_loop(update):
    def model(x):
        return scan(lambda w, _: (update(x, w) + normal(1.0, (2,)), None), 0 * x, None, 3)[0]

    return model


@pytest.mark.parametrize(
    ("model", "gaussian"),
    [
        (in_a_loop(lambda x, w: w + x * jnp.tanh(w.sum())), [0]),
        (in_a_loop(lambda x, w: w[::-1] + x * jnp.tanh(w.sum())), []),
        (in_a_loop(lambda x, w: jnp.clip(w, -50, 50)), []),
        (lambda x: normal(1.0, (2,)) * (1 + x * normal(name="gain")), [0]),
        (lambda x: normal(1.0, (2,)) / (1 + x * coin(0.5)), [0]),
        (lambda x: normal(1.0, (2,)) + x * laplace(name="other"), [0]),
        (lambda x: normal(1.0 + coin(1e-9), (2,)), []),
        (lambda x: normal(1.0, (2,)) + jnp.where(coin(1e-9), x, 0), [0]),
        (lambda x: normal(1.0, (2,)) + x[coin(1e-9)], []),
        (lambda x: normal(1.0, (2,))[jnp.array([0, 0]) + coin(1e-9)], []),
        (lambda x: jnp.stack([x[1], normal().astype(int), normal(name="plain")]), [2]),
        (lambda x: jnp.outer(x, x) @ normal(1.0, (2,)), [1]),
    ],
)
@pytest.mark.usefixtures("float64")
def test_only_entries_that_are_gaussian_in_every_run_are_taken_to_be(model, gaussian):
    data = np.array([0.0, 1.0])
    stated = mechanism(claim=PureDP(1), data=Pairs((data, data)))(model)
    (case,) = expand([mechanism_of(stated)], {})
    assert (
        gaussian_rows(CompiledRunner(case.setting).typical_program, data) - 1
    ).tolist() == gaussian


STEP = st.tuples(st.sampled_from([0.01, 0.3, 1.0]), st.floats(0.05, 6))


@settings(max_examples=15)
@given(first=STEP, second=STEP, is_repeated=st.booleans())
def test_tails_are_never_under_those_of_all_cells_listed(first, second, is_repeated):
    scores = StepScores(*np.transpose([first, first if is_repeated else second])).with_lattice(14)
    masses = np.maximum(-np.diff(stats.norm.sf(EDGES)), 0)
    masses[0] = stats.norm.cdf(EDGES[1])
    totals = scores.total(np.array(list(itertools.product(MIDDLES, repeat=2))).T)
    chances, log_tails = np.outer(masses, masses).ravel(), scores.log_tails()
    for place in range(0, log_tails.size, 97):
        truth, bound = chances[totals >= scores.window[0] + place].sum(), np.exp(log_tails[place])
        assert bound >= truth * (1 - 1e-9)
        if 0 < scores.window[0] + place < sum(scores.window) / 2:
            assert bound <= 1.01 * truth


def test_a_tilt_weighs_back_to_the_true_probabilities():
    scores = StepScores(np.array([0.1, 0.1, 1.0]), np.array([1.0, 1.0, 0.5]))
    tilt = StepTilt(scores.with_lattice(14), np.array([True, False, False]), 2.0)
    normals, coins, log_weights = tilt.draw(np.random.default_rng(0), 400_000)
    inside = coins[0] & (normals.sum(axis=0) > 5)
    truth = 0.1 * stats.norm.sf(5 / math.sqrt(3))
    assert (np.exp(log_weights) * inside).mean() == pytest.approx(truth, rel=0.02)


def test_setting_a_coin_at_its_own_rate_leaves_its_uniform_uniform():
    rng = np.random.default_rng(0)
    uniforms, heads = rng.random((1, 50_000)), rng.random((1, 50_000)) < 0.3
    Indicators(np.array([0]), np.array([0]), np.array([0.2]), np.array([0.5])).set(uniforms, heads)
    assert np.array_equal((uniforms >= 0.2) & (uniforms < 0.5), heads)
    assert stats.kstest(uniforms[0], "uniform").pvalue > 1e-4


def test_entries_that_are_not_finite_do_not_disturb_the_gaussian_ones():
    def with_junk(x):
        return running_sums(x), jnp.array([jnp.inf, jnp.log(normal(name="junk"))])

    claim = accounted(1.0)
    assert 0.8 * claim.epsilon < audit(with_junk, claim, AMONG_BLANKS, 30_000).lower < claim.epsilon
