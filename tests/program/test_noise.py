"""However a batch's noise is made or kept, its runs must have the mechanism's law."""

import numpy as np
import pytest
from scipy import stats
from support import coin, laplace, runner_of

from auditor.program.noise import uniforms_from
from auditor.spec.datasets import Pair

pytestmark = pytest.mark.usefixtures("float64")

ZEROS = np.zeros(5)


def test_a_seed_expands_as_in_the_reference_splitmix64():
    words = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431]
    uniforms = uniforms_from(np.array([[1234567]], np.uint64), (4,))
    assert uniforms[:, 0].tolist() == [(word >> 12) / 2**52 for word in words]


def test_coins_from_seeds_are_independent_within_and_between_sites_and_runs():
    runner = runner_of(lambda x: (coin(0.5, (8,), "first"), laplace() > 0, coin(0.5, (8,), "last")))
    bits = runner.run(ZEROS, 0, 200_000)[1:].astype(int)
    successive = np.vstack([bits[:4, ::2], bits[:4, 1::2]])
    for group in (bits[:8], bits[4:13], bits[[0, 1, 2, 9, 10, 11]], successive):
        patterns = np.bincount(2 ** np.arange(len(group)) @ group, minlength=2 ** len(group))
        assert stats.chisquare(patterns).pvalue > 1e-6


def test_long_batches_give_fresh_runs_with_the_right_weights():
    runner = runner_of(lambda x: x.sum() + laplace()).in_long_batches(40_000)
    assert 20_000 < runner.batch_size <= 40_000
    coupled = runner.couple(Pair(np.eye(5)[0], ZEROS), 0, 100_000)
    releases = coupled.on_b[1]
    assert np.unique(releases).size == releases.size
    assert stats.kstest(releases, stats.laplace.cdf).pvalue > 1e-6
    ratios = stats.laplace.pdf(releases, 1) / stats.laplace.pdf(releases)
    np.testing.assert_allclose(coupled.weights, ratios)


def test_keeping_a_seeds_noise_changes_no_run():
    runner = runner_of(lambda x: x.sum() + laplace())
    expected = [runner.run(ZEROS, seed, 40_000) for seed in (1, 2, 1)]
    with runner.repeating(1):
        np.testing.assert_array_equal([runner.run(ZEROS, s, 40_000) for s in (1, 2, 1)], expected)
