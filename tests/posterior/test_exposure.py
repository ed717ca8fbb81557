"""Tests each person's KL and ε, and the tails of a pair, against closed forms."""

import math

import gaussians
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray
from numpyro import factor, plate, sample
from scipy import integrate, stats
from scipy.special import softmax
from support import LAPLACE_KL, laplace, unseen

from auditor import (
    ApproxDP,
    AuditError,
    Real,
    Records,
    Table,
    black_box,
    check,
    compare,
    mechanism,
)

RNG = np.random.default_rng(1)
X = RNG.uniform(-1, 1, (30, 5))
Y = (X @ RNG.normal(size=5) * 0.4 + RNG.normal(size=30) * 0.7).clip(-2, 2)
X[7], Y[7] = 1.0, 12.0
POINTS = Records({"x": Real(-1, 1, 5), "y": Real(-12, 12)}, n=30)
WHOLE, WITHOUT = gaussians.regression_posterior(X, Y), gaussians.left_out(X, Y)
TRUTHS = np.array([gaussians.kl(WHOLE, q) for q in WITHOUT])

VALUES = np.array([0.1, 0.4, 0.0, 0.3, 1.0])
FIVE = {"data": Records(Real(0, 1), n=5), "dataset": Table({"value": VALUES})}


def regression(x, y=None):
    weights = sample("weights", dist.Normal().expand([5]))
    sample("y", dist.Normal(x @ weights), obs=y)


def on_points(**stated):
    return mechanism(data=POINTS, dataset=Table({"x": X, "y": Y}), **stated)


def exposure(stated, **options):
    (result,) = compare(stated, only="leave_one_out", **options).results
    return result.per_instance.leave_one_out


def column(entry, name):
    return np.array([row[name] for row in entry.rows], float)


def exact_draws(posterior=WHOLE, shape=(4, 1000)):
    covariance = np.linalg.inv(posterior[1])
    return np.random.default_rng(0).multivariate_normal(posterior[0], covariance, shape)


def test_nuts_gives_each_row_its_closed_form_and_follows_a_pair_into_its_tail():
    stated = on_points(claim=ApproxDP(1000, 1e-5))(regression)
    entry = exposure(stated)
    assert (column(entry, "lower") <= TRUTHS).all()
    assert (column(entry, "upper") >= TRUTHS).all()
    assert stats.spearmanr(column(entry, "estimate"), TRUTHS)[0] > 0.98
    outlier = entry.rows[7]
    assert (outlier.row, outlier.pareto_k > 0.7) == (9, True)
    assert outlier.estimate == pytest.approx(TRUTHS[7], rel=0.05)
    for place in (0, 7, 20):
        ways = (WHOLE, WITHOUT[place]), (WITHOUT[place], WHOLE)
        truth = max(gaussians.epsilon(*way, 1e-5) for way in ways)
        assert entry.rows[place].epsilon == pytest.approx(truth, rel=0.1)

    (result,) = check(stated, samples=20_000).results
    pair = (
        gaussians.regression_posterior(np.array(side["x"]), np.array(side["y"]))
        for side in (result.witness.a, result.witness.b)
    )
    assert 0.9 < result.lower / gaussians.epsilon(*pair, 1e-5) <= 1


def test_a_fit_from_a_file_is_used_and_a_hidden_weight_lowers_the_loss(tmp_path):
    draws = xarray.Dataset({"weights": (("chain", "draw", "weight"), exact_draws())})
    xarray.DataTree.from_dict({"posterior": draws}).to_netcdf(tmp_path / "a.nc", engine="h5netcdf")

    def first_weight(x, y=None):
        weights = sample("weights", dist.Normal().expand([5]))
        sample("y", dist.Normal(x @ weights), obs=y)
        return weights[0]

    def marginal(mean, precision):
        return mean[:1], 1 / np.linalg.inv(precision)[:1, :1]

    (result,) = compare(on_points()(first_weight), posterior=tmp_path / "a.nc").results
    entry = result.per_instance.leave_one_out
    truths = np.array([gaussians.kl(marginal(*WHOLE), marginal(*q)) for q in WITHOUT])
    assert (entry.diagnostics.integrator, entry.biased_low) == ("given", True)
    assert "unavailable" in result.variants.kl
    assert (column(entry, "lower") <= truths).all()
    assert (column(entry, "upper") >= TRUTHS).all()
    assert np.median(column(entry, "estimate") / truths) == pytest.approx(1, abs=0.15)


class Saved:
    """This has the groups of ArviZ's data."""

    posterior = xarray.Dataset({"weights": (("chain", "draw", "weight"), exact_draws())})
    observed_data = xarray.Dataset({"y": ("record", np.where(np.arange(30) == 3, 0.0, Y))})


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        ({"weights": exact_draws(WITHOUT[7])}, "'weights' have another centre"),
        ({"weights": exact_draws((WHOLE[0], 2 * WHOLE[1]), 4000)}, "have another spread"),
        ({"weight": exact_draws()}, "no draws of the model's latent 'weights'. Did you mean"),
        ({"weights": exact_draws()[..., :4]}, r"has the shape \(4, 1000, 4\)"),
        ({"weights": exact_draws(shape=50)}, "has 50 draws"),
        ({"weights": exact_draws() * np.nan}, "impossible under this model"),
        (Saved, "observed other values at 'y'"),
        ([1.0], "must be a NumPyro MCMC"),
        ("nowhere.nc", "no such file"),
        (__file__, "no NetCDF file"),
    ],
    ids=lambda value: value[-12:] if isinstance(value, str) else "",
)
def test_a_fit_that_does_not_belong_is_an_error(fit, message):
    with pytest.raises(AuditError, match=message):
        compare(on_points()(regression), posterior=fit)


def test_a_fit_needs_a_posterior_and_its_dataset():
    fit = {"weights": exact_draws()}
    with pytest.raises(AuditError, match="Add dataset="):
        compare(mechanism(data=POINTS)(regression), posterior=fit)
    with pytest.raises(AuditError, match="it is no posterior sampler"):
        compare(mechanism(**FIVE)(lambda data: data.sum() + laplace()), posterior=fit)


def test_a_fit_that_has_not_converged_is_unreliable_and_gives_no_bound():
    slow = np.repeat(exact_draws(shape=(4, 10)), 50, axis=1)
    entry = exposure(on_points()(regression), posterior={"weights": slow})
    assert (entry.unreliable, entry.inconclusive) == (True, True)
    assert "'weights'" in entry.unavailable
    assert "non-centred" not in entry.unavailable
    assert column(entry, "estimate").argmax() == 7
    assert "lower" not in entry.rows[0]


def summed(data):
    factor("fit", -((data - sample("mean", dist.Normal())) ** 2).sum() / 2)


def of_a_fixed_size(data):
    mean = sample("mean", dist.Normal())
    with plate("records", 5):
        sample("x", dist.Normal(mean), obs=data)


@pytest.mark.parametrize(("model", "draws"), [(summed, 1), (of_a_fixed_size, 3)])
def test_quadrature_drops_a_record_however_the_likelihood_is_written(model, draws):
    ones = np.ones((5, 1))
    whole = gaussians.regression_posterior(ones, VALUES)
    truths = [draws * gaussians.kl(whole, q) for q in gaussians.left_out(ones, VALUES)]
    entry = exposure(mechanism(**FIVE, draws=draws)(model), samples=20_000)
    assert column(entry, "estimate") == pytest.approx(truths, rel=1e-6)


def test_a_records_own_latent_leaves_with_it():
    def continuous(data):
        top = sample("top", dist.Normal())
        with plate("records", len(data)):
            sample("x", dist.Normal(sample("own", dist.Normal(top, 0.6)), 0.8), obs=data)

    def discrete(data):
        top = sample("top", dist.Normal())
        with plate("records", len(data)):
            sample("x", dist.Normal(top + 1e-6 * sample("own", dist.Bernoulli(0.5))), obs=data)

    ones = np.ones((5, 1))
    whole = gaussians.regression_posterior(ones, VALUES)
    truths = [gaussians.kl(whole, q) for q in gaussians.left_out(ones, VALUES)]
    for model in (continuous, discrete):
        entry = exposure(mechanism(**FIVE)(model), samples=20_000)
        assert column(entry, "estimate") == pytest.approx(truths, rel=1e-4)
    assert "'own' of each" in exposure(mechanism(**FIVE, release="own")(continuous)).unavailable


def test_the_record_that_sets_the_support_is_the_most_exposed():
    def model(data):
        sample(
            "x", dist.Uniform(0, sample("top", dist.Uniform(0, 3)), validate_args=True), obs=data
        )

    def density(records):
        total = integrate.quad(lambda top: top**-records.size, records.max(), 3)[0]
        return lambda top: top**-records.size / total

    p, q = density(VALUES), density(VALUES[:4])
    truth = integrate.quad(lambda top: p(top) * math.log(p(top) / q(top)), 1, 3)[0]
    largest = exposure(mechanism(**FIVE)(model)).rows[4]
    assert largest.lower <= truth <= largest.upper
    assert largest.estimate == pytest.approx(truth, rel=0.02)
    assert largest.epsilon == math.inf


def test_an_enumerated_posterior_is_exact_in_its_release():
    def model(data):
        level = sample("level", dist.DiscreteUniform(0, 3))
        with plate("records", 5):
            sample("x", dist.Normal(level / 3), obs=data)
        return level > 1

    def law(records):
        masses = softmax(stats.norm.logpdf(records[:, None], np.arange(4) / 3).sum(axis=0))
        return masses.reshape(2, 2).sum(axis=1)

    truths = [stats.entropy(law(VALUES), law(np.delete(VALUES, k))) for k in range(5)]
    entry = exposure(mechanism(**FIVE)(model))
    assert entry.guarantee == "exact"
    assert column(entry, "estimate") == pytest.approx(truths, rel=1e-9)


def test_other_mechanisms_run_on_one_record_fewer():
    exact = exposure(mechanism(**FIVE)(lambda data: data.sum() + laplace()))
    assert column(exact, "estimate") == pytest.approx(VALUES + np.expm1(-VALUES), abs=1e-3)
    assert column(exact, "epsilon") == pytest.approx(VALUES, abs=1e-3)
    assert "pareto_k" not in exact.rows[0]

    box = black_box(**FIVE)(lambda data, rng: data.sum() + rng.laplace())
    sampled = exposure(box, samples=100_000, jobs=1)
    assert sampled.biased_low
    assert (column(sampled, "lower") <= VALUES + np.expm1(-VALUES)).all()
    assert sampled.rows[4].lower > LAPLACE_KL / 2


def test_a_short_budget_measures_fewer_resampled_people_and_a_wrong_method_none():
    stated = mechanism(data=Records(Real(0, 1), n=5), population=dist.Uniform(0, 1))
    model = stated(lambda data: data.sum() + unseen(jax.random.laplace))
    assert 20 <= exposure(model, samples=10_000).people < 100
    assert "exact" in exposure(model, method="exact").unavailable


def test_a_mechanism_that_shows_its_size_or_needs_it_ranks_nobody():
    shown = exposure(mechanism(**FIVE)(lambda data: data + laplace(shape=data.shape)))
    assert shown.minimum == math.inf
    fixed = exposure(mechanism(**FIVE)(lambda data: data @ jnp.ones(5) + laplace()))
    assert "cannot run on 4 records" in fixed.unavailable
    assert "inconclusive" not in fixed
