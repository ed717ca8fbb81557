import math
from functools import partial

import dp_accounting
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import handlers
from scipy import optimize, special, stats
from scipy.spatial import ConvexHull

from auditor import AuditError, Pairs, check, mechanism
from auditor.audits.planted import Planted
from auditor.audits.sample_size import records_needed
from auditor.models.learners import accounting, erm
from auditor.models.learners.classification import bounded_records, to_unit
from auditor.models.learners.dp_sgd import dp_sgd
from auditor.models.learners.halfspace_net import halfspace_net
from auditor.models.learners.halfspace_sgd import halfspace_sgd
from auditor.models.learners.langevin import langevin
from auditor.models.learners.net import margin_net, mistakes
from auditor.models.learners.noisy_sgd import noise_multiplier, noisy_sgd
from auditor.models.learners.objective_perturbation import objective_perturbation
from auditor.models.learners.output_perturbation import output_perturbation
from auditor.models.learners.private_vi import private_vi
from auditor.spec.loading import load

BUNDLED = {found.name: found for found in load("auditor.models.learners")}
DELTA = 1e-5


def seeded(model):
    """As a function of a seed and the data. This generator is the quickest to compile."""
    return lambda seed, *data: handlers.seed(model, jax.random.key(seed, impl="rbg"))(*data)


def draws(model, *data, count=4000):
    return np.asarray(jax.jit(jax.vmap(lambda s: seeded(model)(s, *data)))(np.arange(count)))


def private_vi_mean(x, y):
    return private_vi(x, y, n=1000)["mean"]


def has_law(values, law):
    return stats.kstest(np.ravel(values), law.cdf).pvalue > 1e-4


def test_every_learner_has_a_twin_and_can_be_compared():
    homes = {found.function.__module__: found for found in BUNDLED.values()}
    correct = [home for home in homes if ".broken." not in home]
    assert len(correct) == 8
    for home in correct:
        assert home.replace(".learners.", ".learners.broken.") in homes
        assert homes[home].population
        assert homes[home].loss


@pytest.mark.parametrize(
    "learner",
    [
        output_perturbation,
        objective_perturbation,
        partial(noisy_sgd, batch_size=100),
        partial(dp_sgd, n=1000, every_step=False),
        partial(halfspace_sgd, margin=0.9, projected_dimension=30, batch_size=100),
        partial(halfspace_net, margin=0.9, projected_dimension=3),
        langevin,
        private_vi_mean,
    ],
    ids=lambda learner: getattr(learner, "func", learner).__name__,
)
def test_it_learns_in_float32_and_is_finite_on_any_data(learner):
    population, train = Planted(40, margin=0.9, skew=0.0), jax.jit(seeded(learner))
    x, y = population.records(np.random.default_rng(0), 1000)
    trained = [np.asarray(train(seed, x, y)) for seed in range(9)]
    assert trained[0].dtype == np.float32
    assert np.median([population.error(weights) for weights in trained]) < 0.05
    assert np.array_equal(train(0, x, (y + 1) // 2), trained[0])
    for awkward in (0 * x, 1e-30 * x, 1e30 * x, np.abs(x), np.full_like(x, np.nan)):
        assert np.isfinite(train(0, awkward, y)).all()


@settings(max_examples=25)
@given(st.lists(st.floats(), min_size=3, max_size=3))
def test_no_record_leaves_the_unit_ball(row):
    with jax.enable_x64(True):
        record = bounded_records(np.array([row]), np.ones(1))
        assert np.linalg.norm(record) <= 1 + 1e-12
        assert np.linalg.norm(to_unit(record)) <= 1 + 1e-12


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("regularisation", "tilt"), [(1e-4, 0), (0.01, 0.3), (50, 1000)])
def test_the_minimiser_is_scipys(regularisation, tilt):
    rng = np.random.default_rng(0)
    records, tilt = rng.uniform(-0.2, 0.5, (30, 4)), tilt * rng.normal(size=4)

    def objective(w):
        value = np.logaddexp(0, -records @ w).mean() + regularisation * w @ w / 2 + tilt @ w
        return value, regularisation * w + tilt - special.expit(-records @ w) @ records / 30

    found = np.asarray(erm.minimiser(records, regularisation, tilt))
    best = optimize.minimize(objective, np.zeros(4), jac=True, tol=1e-12).x
    assert found == pytest.approx(best, rel=1e-5)
    # By strong convexity, this gradient certifies the promised distance.
    assert np.linalg.norm(objective(found)[1]) < erm.TOLERANCE


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("learner", "regularisation", "scale"),
    [
        (output_perturbation, 0.1, 2 / (10 * 0.1)),
        (objective_perturbation, 0.1, 2 / (0.999 - 2 * math.log(1.25)) / (10 * 0.1)),
        # Too weak, so that n times it is raised to 1 / (4(exp(ε/4) - 1)).
        (objective_perturbation, 0.01, 4 / 0.999 * 4 * math.expm1(0.999 / 4)),
    ],
)
def test_the_noise_has_a_gamma_length_and_a_uniform_direction(learner, regularisation, scale):
    noise = draws(partial(learner, regularisation=regularisation), np.zeros((10, 3)), np.ones(10))
    lengths = np.linalg.norm(noise, axis=1)
    assert has_law(lengths, stats.gamma(3, scale=scale))
    # Archimedes: each coordinate of a uniform point on this sphere is uniform.
    assert has_law(noise[:, 0] / lengths, stats.uniform(-1, 2))


@pytest.mark.parametrize("size", [0, 3])
def test_a_step_of_dp_sgd_is_a_poisson_sum_of_clipped_gradients_plus_noise(size):
    model = partial(dp_sgd, epsilon=8.0, steps=2, sampling_rate=0.5, n=20, clip=0.2)
    iterates = draws(model, np.full((size, 1), 50.0), np.ones(size))
    sigma, counts = accounting.poisson_multiplier(8.0, DELTA, 0.5, 2), np.arange(size + 1)
    chances = stats.binom.pmf(counts, size, 0.5)
    first = iterates[:, 0, 0] * 10 / 0.2
    fit = stats.kstest(first, lambda at: stats.norm.cdf(at[:, None], counts, sigma) @ chances)
    assert fit.pvalue > 1e-4
    if size == 0:
        assert has_law(iterates[:, 1, 0] * 10 / 0.2, stats.norm(0, sigma * math.sqrt(2)))


def test_noisy_sgd_samples_and_adds_noise_as_its_accountant_assumes():
    model = partial(noisy_sgd, steps=3000, batch_size=3)
    sites = handlers.trace(partial(seeded(model), 0)).get_trace(np.zeros((11, 1)), np.ones(11))
    picked = np.bincount(np.ravel(np.arange(3) + 3 * sites["batch"]["value"]))
    chances = np.where(np.arange(11) % 3 == 2, 1 / 3, 1 / 4)
    assert stats.chisquare(picked, 3000 * chances).pvalue > 1e-4
    sigma = accounting.uniform_multiplier(1.0, DELTA, chances.max(), 3000)
    assert has_law(sites["noise"]["value"], stats.norm(0, sigma))


def poisson_epsilon(multiplier, rate, steps):
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
    return dp_accounting.pld.PLDAccountant().compose(step, steps).get_epsilon(DELTA)


@pytest.mark.parametrize(("epsilon", "rate", "steps"), [(1, 0.2, 20), (0.3, 0.01, 5000), (2, 1, 9)])
def test_dp_sgd_spends_its_claim(epsilon, rate, steps):
    multiplier = accounting.poisson_multiplier(epsilon, DELTA, rate, steps)
    assert poisson_epsilon(multiplier, rate, steps) == pytest.approx(epsilon, rel=1e-3)


@pytest.mark.usefixtures("float64")
def test_langevin_dynamics_spends_its_claim_on_opposite_clipped_gradients():
    model = partial(langevin, epsilon=2.0, steps=30, step_size=0.02, every_step=True)
    # The first step starts from zero on both datasets, and has the same noise.
    firsts = [float(seeded(model)(0, [[x]], [1])[0, 0]) for x in (50.0, -50.0)]
    states = draws(model, [[0.0]], [1], count=200)[..., 0]
    assert has_law(states[:, 1:] - 0.98 * states[:, :-1], stats.norm(0, 0.2))
    step = dp_accounting.GaussianDpEvent(0.2 / (firsts[0] - firsts[1]))
    spent = dp_accounting.pld.PLDAccountant().compose(step, 30).get_epsilon(DELTA)
    assert spent == pytest.approx(2, rel=1e-3)


@pytest.mark.usefixtures("float64")
def test_private_vi_spends_its_claim_on_the_means_and_scales_together():
    model = partial(private_vi, epsilon=2.0, steps=200, sampling_rate=0.5, clip=0.01)
    sites = handlers.trace(seeded(model)).get_trace(0, np.full((1, 3), 0.5), np.ones(1))
    law, batch = sites["gradient"]["fn"], np.ravel(sites["batch"]["value"])
    assert np.linalg.norm(law.mean, axis=1) == pytest.approx(0.01 * batch)
    assert stats.binomtest(int(batch.sum()), 200, 0.5).pvalue > 1e-4
    noise = np.asarray(sites["gradient"]["value"] - law.mean) / 0.01
    multiplier = math.sqrt(np.min(law.variance)) / 0.01
    assert noise.shape == (200, 6)
    assert has_law(noise, stats.norm(0, multiplier))
    assert poisson_epsilon(multiplier, 0.5, 200) == pytest.approx(2, rel=1e-3)


def test_private_vi_finds_the_posterior_when_its_noise_is_small():
    y = np.where(np.arange(400) < 280, 1, -1)
    settings = {"epsilon": 100, "steps": 2000, "sampling_rate": 1, "n": 400, "clip": 2.0}
    fitted = seeded(partial(private_vi, every_step=True, **settings))(0, np.ones((400, 1)), y)
    # The Laplace approximation: log odds of 7 to 3, and a precision of 400 · 0.21 + 1.
    assert fitted["mean"][1000:].mean() == pytest.approx(math.log(7 / 3), rel=0.05)
    assert fitted["scale"][1000:].mean() == pytest.approx(85**-0.5, rel=0.3)


def test_noisy_sgd_lies_between_an_attained_loss_and_the_renyi_bound():
    # In units of the distance between two opposite gradients.
    multiplier = noise_multiplier(10, 1.0, DELTA, 100, 1, "accountant") / 2
    step = dp_accounting.SampledWithoutReplacementDpEvent(
        10, 1, dp_accounting.GaussianDpEvent(multiplier)
    )
    renyi = dp_accounting.rdp.RdpAccountant(
        range(2, 20), dp_accounting.NeighboringRelation.REPLACE_ONE
    )
    # If all other gradients oppose the record's, a step is a Poisson step.
    assert 0.9 < poisson_epsilon(multiplier, 0.1, 100) < 1
    assert renyi.compose(step, 100).get_epsilon(DELTA) > 1


def test_many_uniform_steps_reach_their_central_limit():
    # Dong, Roth and Su (2022). A Gaussian mechanism with μ = 1/3.7306 has ε = 1 at this δ.
    sigma = accounting.uniform_multiplier(1.0, DELTA, 0.004, 10_000) / 2
    moment = math.exp(sigma**-2) * special.ndtr(1.5 / sigma) + 3 * special.ndtr(-0.5 / sigma) - 2
    assert 0.004 * math.sqrt(2 * 10_000 * moment) == pytest.approx(1 / 3.7306, rel=0.02)


@settings(max_examples=6)
@given(n=st.integers(1, 30), epsilon=st.floats(0.1, 4), delta=st.floats(1e-9, 1e-2))
def test_the_papers_noise_is_more_than_the_accountants(n, epsilon, delta):
    paper, least = (
        noise_multiplier(n, epsilon, delta, n**2, 1, c) for c in ("paper", "accountant")
    )
    assert paper > least


@settings(max_examples=12)
@given(m=st.integers(2, 3), margin=st.floats(0.4, 1))
def test_the_net_is_within_a_tenth_of_the_margin_of_every_unit_vector(m, margin):
    net = margin_net(m, margin)
    assert np.linalg.norm(net, axis=1) == pytest.approx(1)
    # The emptiest cap of the sphere is cut off by the facet that is nearest the origin.
    cosine = -ConvexHull(net).equations[:, -1].max()
    assert margin / 20 < math.sqrt(2 - 2 * cosine) <= margin / 10


def test_the_net_of_a_line_and_the_count_of_mistakes_on_a_large_net():
    assert margin_net(1, 0.01).tolist() == [[-1], [1]]
    net, records = margin_net(4, 1.0), np.random.default_rng(0).uniform(-0.5, 0.5, (200, 4))
    with jax.enable_x64(True):
        assert np.array_equal(mistakes(net, records, 1.0), (net @ records.T < 0.1).sum(axis=1))


@pytest.mark.parametrize(
    ("learner", "params", "message"),
    [
        (halfspace_net, {"projected_dimension": 5, "margin": 1}, "limit is 1,000,000. Lower"),
        (halfspace_net, {"projected_dimension": 10**6}, "use halfspace_sgd"),
        (halfspace_sgd, {"margin": 2}, "at most 1"),
        (halfspace_sgd, {"projected_dimension": 0}, "at least 1"),
        (output_perturbation, {"regularisation": 0}, "regularisation must be positive"),
        (output_perturbation, {"regularisation": 1e-12}, "too many steps"),
        (objective_perturbation, {"epsilon": -1}, "epsilon must be positive"),
        (noisy_sgd, {"batch_size": 11}, "only 10 records"),
        (noisy_sgd, {"calibration": "paper", "steps": 101}, "at most 100 steps"),
        (noisy_sgd, {"calibration": "tight"}, "one of 'accountant', 'paper'"),
        (dp_sgd, {"sampling_rate": 2}, "at most 1"),
        (dp_sgd, {"delta": 0}, "delta must be at least"),
        (dp_sgd, {"steps": 2.5}, "whole number"),
        (langevin, {"step_size": 2}, "the chain diverges"),
        (private_vi, {"learning_rate": 0}, "learning_rate must be positive"),
    ],
)
def test_bad_parameters_are_refused(learner, params, message):
    with pytest.raises(AuditError, match=message):
        jax.eval_shape(seeded(partial(learner, **params)), 0, np.zeros((10, 3)), np.ones(10))


def test_misshapen_data_and_a_huge_net_under_audit_are_refused():
    with pytest.raises(AuditError, match="a label for each"):
        dp_sgd(np.zeros((10, 3)), np.ones((10, 1)))
    with pytest.raises(AuditError, match="no records"):
        noisy_sgd(np.zeros((0, 3)), np.ones(0))
    with pytest.raises(AuditError, match="the limit is"):
        check(halfspace_net, params={"projected_dimension": 20})


def labelled(*rows):
    return {"x": np.array(rows, float), "y": np.ones(len(rows), int)}


# One small pair for each model, which spares the search and its compilations.
ADDED = labelled([0], [1]), labelled([0])
FLIPPED = labelled(*[[0]] * 9, [1]), labelled(*[[0]] * 9, [-1])
BLANKED = labelled([1]), labelled([0])
OPPOSED = labelled(*[[0, 0, 1]] * 10), labelled(*[[0, 0, 1]] * 9, [0, 0, -1])
TURNED = OPPOSED[0], labelled(*[[0, 0, 1]] * 9, [1, 0, 0])
AUDITS = {
    "output_perturbation": (FLIPPED, "counts", {}),
    "objective_perturbation": (BLANKED, "counts", {"regularisation": 0.02}),
    "noisy_sgd": (FLIPPED, "counts", {}),
    "dp_sgd": (ADDED, "counts", {"steps": 40, "sampling_rate": 0.05, "n": 80}),
    "halfspace_sgd": (TURNED, "counts", {}),
    "halfspace_net": (OPPOSED, "exact", {}),
    "langevin": (FLIPPED, "counts", {"steps": 5}),
    "private_vi": (ADDED, "counts", {"steps": 2}),
}


@pytest.mark.parametrize("name", BUNDLED)
def test_the_twins_are_caught_where_their_learners_are_not(name):
    found = BUNDLED[name]
    home = found.function.__module__
    pair, method, params = AUDITS[home.rpartition(".")[2]]
    model = mechanism(claim=found.claim, data=Pairs(pair))(found.function)
    (result,) = check(model, samples=200_000, method=method, params=params).results
    expected = ("violated",) if ".broken." in home else ("not_refuted", "verified")
    assert result.verdict in expected, result.lower
    assert not any("plain runs" in note for note in result.notes)


def test_the_planted_error_is_that_of_a_large_sample():
    population, rng = Planted(40, margin=0.4, skew=0.7), np.random.default_rng(0)
    x, y = population.records(rng, 40_000)
    weights = population.best + rng.normal(0, 0.4, 40)
    assert np.linalg.norm(x, axis=1) == pytest.approx(1, abs=1e-6)
    assert y * (x @ population.best) == pytest.approx(0.4, abs=1e-6)
    assert population.error(weights) == pytest.approx(np.mean(y * (x @ weights) <= 0), abs=0.01)


@pytest.mark.parametrize("start", [40, 128])
def test_the_search_finds_where_a_learner_starts_to_work(start):
    population = Planted(40, margin=0.4, skew=0.7)

    def learner(x, y):
        return population.best * (1 if len(x) > 70 else -1)

    lower, estimate, upper = records_needed(learner, population, 0.05, start, seed=0)
    assert lower == 64 < estimate <= upper == 91
