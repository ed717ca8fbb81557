import math

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate
from support import coin, laplace, normal

from auditor import (
    Integer,
    OnAverageKL,
    RandomDP,
    Real,
    Records,
    Table,
    black_box,
    check,
    compare,
    mechanism,
)

PEOPLE = {"data": Records(Real(0, 1), n=10), "population": dist.Uniform(0.0, 1.0)}
BITS = {"data": Records(Integer(0, 1), n=1), "population": dist.Bernoulli(0.5)}
# Two records are d apart with density 2(1 − d), and so their mean squared distance is 1/6.
GAUSSIAN_KL = 1 / 12
LAPLACE_KL = integrate.quad(lambda d: 2 * (1 - d) * (d + math.expm1(-d)), 0, 1)[0]


def measured(function, claim, samples, decorator=mechanism, people=PEOPLE):
    stated = decorator(claim=claim, **people)(function)
    return check(stated, samples=samples, method="counts", jobs=1).results[0]


def exponentiated(data):
    return jnp.exp(data.mean() + normal(0.1))


@pytest.mark.parametrize(("share", "verdict"), [(1.0, "not_refuted"), (0.8, "violated")])
def test_a_monotone_map_after_the_noise_hides_no_loss(share, verdict):
    result = measured(exponentiated, OnAverageKL(share * GAUSSIAN_KL), 200_000)
    assert result.verdict == verdict
    assert result.samples <= 200_000


def test_a_black_box_that_clips_shows_most_of_its_loss():
    def box(data, rng):
        return min(max(data.mean() + rng.laplace(0, 0.1), 0.0), 1.0)

    # Beyond both means the ratio is constant, so clipping there hides nothing.
    result = measured(box, OnAverageKL(LAPLACE_KL), 60_000, black_box)
    assert 0.6 * LAPLACE_KL < result.lower < LAPLACE_KL


def test_a_small_loss_in_several_dimensions_is_seen():
    def walk(data):
        return jnp.cumsum(data.sum() + normal(20.0, (4,)))

    truth = 4 * GAUSSIAN_KL / 20**2
    assert 0.7 * truth < measured(walk, OnAverageKL(truth), 300_000).lower < truth


def scaled(bits):
    return (1 + bits[0]) * normal()


def parity(bits):
    mask = coin(0.5, name="mask")
    return jnp.array([mask, mask ^ bits[0] ^ coin(0.25)])


def sometimes_nan(bits):
    return jnp.where(bits[0] ^ coin(0.25), jnp.nan, normal())


# The records differ half of the time. Both directions of N(0, 1) against N(0, 4) add up to 9/8.
@pytest.mark.parametrize(
    ("model", "truth"),
    [(scaled, 9 / 32), (parity, math.log(3) / 4), (sometimes_nan, math.log(3) / 4)],
)
def test_a_leak_that_moves_no_mean_is_seen(model, truth):
    result = measured(model, OnAverageKL(truth), 300_000, people=BITS)
    assert 0.3 * truth < result.lower < truth


@pytest.mark.parametrize("claim", [OnAverageKL(0), RandomDP(0, 0.1)])
def test_outputs_that_differ_only_by_rounding_show_no_loss(claim):
    def cancelling(data):
        total = data.sum()
        return jnp.array([(0.1 + total) - total, (coin(0.5) / 3 + total) - total, normal()])

    result = measured(cancelling, claim, 50_000)
    assert (result.verdict, result.lower) == ("not_refuted", 0)


@pytest.mark.parametrize(("least", "verdict"), [(1, "not_refuted"), (0, "violated")])
def test_a_dataset_that_is_refused_counts_as_an_output(least, verdict):
    def model(bits):
        return numpyro.sample("noise", dist.Normal(0.0, jnp.maximum(bits[0], least) * 1.0))

    assert measured(model, OnAverageKL(0.5), 30_000, people=BITS).verdict == verdict


def squashed(data):
    return jnp.tanh((data.sum() + laplace(10.0)) / 50)


def test_a_small_random_epsilon_is_seen():
    truth = (1 - math.sqrt(0.1)) / 10
    assert 0.4 * truth < measured(squashed, RandomDP(truth, 0.1), 2_000_000).lower < truth


def test_each_person_is_measured_against_their_worst_replacement(tmp_path):
    scores = [0.0, 0.2, 0.5, 0.9]
    (tmp_path / "people.csv").write_text("x\n" + "\n".join(map(str, scores)))
    stated = mechanism(
        claim=OnAverageKL(1),
        data=Records({"x": Real(0, 1)}, n=4),
        population=Table(tmp_path / "people.csv"),
        dataset=Table(tmp_path / "people.csv"),
    )
    options = {"only": ["worst_replacement"], "samples": 400_000, "method": "counts", "jobs": 1}
    (result,) = compare(stated(lambda x: squashed(x)), **options).results
    for row, score in zip(result.per_instance.worst_replacement.rows, scores, strict=True):
        truth = max(score, 1 - score) / 10
        assert 0.75 * truth < row.lower < truth
