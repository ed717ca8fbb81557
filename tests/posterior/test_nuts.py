"""Tests posteriors of more than three dimensions, on one shared model that compiles once."""

import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, sample
from support import audit_all

from auditor import KLPrivacy, OnAverageKL, Pairs, Real, Records, Table, check, compare, mechanism
from auditor.posterior.chains import Chains, Limits, bridge_log_ratio, diagnose

N, WIDTH = 5, 4
VECTORS = Records(Real(-1, 1, WIDTH), n=N)


def means(data):
    """The posterior is Gaussian with variance 1/6 on the domain, and bimodal on larger records."""
    mean = sample("mean", dist.Normal(0.0, 1.0).expand([WIDTH]))
    centre = jnp.where(jnp.abs(data).max() > 1, jnp.abs(mean), mean)
    factor("fit", -((data - centre) ** 2).sum() / 2)
    return mean


def test_nuts_finds_the_closed_forms_and_both_sides_of_the_theorem():
    stated = mechanism(
        data=VECTORS,
        population=dist.Uniform(-1.0, 1.0).expand([WIDTH]),
        loss=lambda mean, record: ((record - mean) ** 2).sum() / 2,
    )
    (result,) = compare(stated(means), samples=500_000).results
    worst, average, gap = (
        result.variants.kl,
        result.variants.on_average_kl,
        result.generalization.gap,
    )
    assert 0.7 * WIDTH / 3 < worst.lower <= WIDTH / 3 <= worst.upper
    assert worst.diagnostics.integrator == "nuts"
    assert worst.diagnostics.r_hat < 1.05
    # Two records differ by 2/3 in mean square, and the KL is that over 12.
    for side in (average, gap):
        assert side.lower < WIDTH / 18 < side.upper
        assert side.upper - side.lower < WIDTH / 9
    assert result.samples <= 500_000

    a = np.full((N, WIDTH), 6.0)
    (two_modes,) = audit_all(means, KLPrivacy(10), Pairs((a, a + np.eye(N, WIDTH))))
    assert two_modes.verdict == "inconclusive"
    assert "chains that started far apart disagree" in two_modes.notes[0]
    assert f"estimate of {two_modes.estimate:.3g} is unreliable" in two_modes.notes[0]
    assert "non-centred" not in two_modes.notes[0]


def test_diagnostics_name_divergences_and_slow_chains():
    noise = np.random.default_rng(0).normal(size=(4, 200, 3))
    calm = np.zeros((4, 200), bool)
    assert diagnose(Chains(noise, noise[..., 0], calm)).fault(Limits()) is None
    assert "1 divergent" in diagnose(Chains(noise, noise[..., 0], np.eye(4, 200, 199) > 0)).fault(
        Limits()
    )
    wandering = noise.copy()
    wandering[..., 2] = noise[..., 2].cumsum(axis=1)
    assert "R-hat" in diagnose(Chains(wandering, noise[..., 0], calm)).fault(Limits())


@pytest.mark.parametrize("shift", [0.1, 3.0])
def test_the_bridge_and_its_error_match_two_known_normalisers(shift):
    def ratio(x):  # This is the log ratio of 7·N(shift, 1) to N(0, 1).
        return np.log(7) + shift * x - shift**2 / 2

    rng = np.random.default_rng(0)
    found = [
        bridge_log_ratio(ratio(rng.normal(shift, 1, (4, 250))), ratio(rng.normal(0, 1, (4, 250))))
        for _ in range(60)
    ]
    values, errors = np.transpose(found)
    assert np.sqrt(np.mean(((values - np.log(7)) / errors) ** 2)) == pytest.approx(1, abs=0.3)


def test_a_bridge_with_no_overlap_has_no_finite_error():
    noise = np.random.default_rng(0).normal(size=(2, 4, 100))
    assert bridge_log_ratio(200 + 20 * noise[0], -200 + 20 * noise[1])[1] == np.inf


def test_diagnostics_need_no_writable_home(tmp_path):
    (tmp_path / "home").touch()  # Not even root can make folders under a file.
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), str(tmp_path / "home"))
    code = "from auditor.posterior.chains import _arviz; _arviz().rhat"
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", code], env=os.environ | places, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def two_clusters(data):
    means = sample("means", dist.Normal(0, 5).expand([2]))
    sample(
        "x", dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), dist.Normal(means)), obs=data
    )
    return means


def test_switched_labels_are_no_obstacle_to_an_average_and_a_small_budget_names_enough():
    # The clusters are far apart, so each mean is that of its own records.
    population = Table({"x": [-7.0, -5.0, 5.0, 7.0]})
    stated = mechanism(claim=OnAverageKL(1), data=Records(Real(-8, 8), n=40), population=population)
    stated = stated(two_clusters)
    (short,) = check(stated, samples=9000).results
    assert (short.verdict, short.samples) == ("inconclusive", 0)
    enough = int(short.notes[0].rpartition("raise --samples to ")[2].replace(",", ""))
    assert enough == 13_000  # It takes 16 grids of 800 nodes, and 4 neighbours of each.

    (result,) = check(stated, samples=60_000).results
    assert result.verdict == "not_refuted"
    assert any("as when labels switch" in note for note in result.notes)
    # Each of two means has a variance of 1/20 around the truth, and the posterior as much again.
    assert result.lower < 2 / 40 < result.upper


def test_a_funnel_is_sampled_in_its_other_form():
    def funnel(data):
        scale = sample("scale", dist.LogNormal(0, 2))
        sample("wide", dist.Normal(0, scale).expand([3]))
        sample("x", dist.Normal(sample("mean", dist.Normal())), obs=data)

    (result,) = audit_all(funnel, KLPrivacy(1 / 12), Pairs(([0.0] * 5, [0.0] * 4 + [1.0])))
    assert result.verdict == "not_refuted"
    assert 0.7 / 12 < result.lower <= 1 / 12 <= result.upper
    assert result.diagnostics.divergences == 0
