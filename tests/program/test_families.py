"""A trusted family must draw as NumPyro does, and its density must describe those draws."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from auditor.program.families import FAMILIES, Finite, recognise
from auditor.stats.standard_laws import log_cell_masses

EXAMPLES = {
    dist.Normal: ((1.0, 2.0), stats.norm(1, 2)),
    dist.Laplace: ((1.0, 2.0), stats.laplace(1, 2)),
    dist.Logistic: ((1.0, 2.0), stats.logistic(1, 2)),
    dist.Cauchy: ((1.0, 2.0), stats.cauchy(1, 2)),
    dist.Gumbel: ((1.0, 2.0), stats.gumbel_r(1, 2)),
    dist.Exponential: ((2.0,), stats.expon(0, 0.5)),
    dist.GeometricProbs: ((0.3,), stats.geom(0.3, -1)),
    dist.GeometricLogits: ((0.0,), stats.geom(0.5, -1)),
    dist.Gamma: ((3.0, 2.0), stats.gamma(3, 0, 0.5)),
    dist.StudentT: ((3.0, 1.0, 2.0), stats.t(3, 1, 2)),
    dist.Uniform: ((1.0, 3.0), stats.uniform(1, 2)),
    dist.BernoulliProbs: ((0.3,), stats.bernoulli(0.3)),
    dist.BernoulliLogits: ((np.log(3),), stats.bernoulli(0.75)),
    dist.CategoricalProbs: ((np.array([0.25, 0.5, 0.25]),), stats.binom(2, 0.5)),
    dist.CategoricalLogits: ((stats.binom(40, 0.4).logpmf(range(41)) + 3,), stats.binom(40, 0.4)),
    dist.DiscreteUniform: ((-1, 3), stats.randint(-1, 4)),
    dist.BinomialProbs: ((0.3, 6), stats.binom(6, 0.3)),
}
RUNS = 20_000

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")


def draws(family, params, shape):
    noise = np.random.default_rng(0).random(family.noise_shape(shape))
    family.prepare(noise)
    return np.asarray(family.sample(params, jnp.asarray(noise), shape), float)


def test_every_family_has_an_example():
    assert set(FAMILIES) == {*EXAMPLES, dist.MultivariateNormal}


@pytest.mark.parametrize("kind", EXAMPLES, ids=lambda kind: kind.__name__)
def test_draws_and_density_match_numpyro_and_scipy(kind):
    arguments, truth = EXAMPLES[kind]
    family, params = recognise(kind(*arguments).expand([3]).to_event(1))
    params = [jnp.asarray(param, float) for param in params]
    ours = draws(family, params, (RUNS,))
    theirs = np.asarray(kind(*arguments).sample(jax.random.key(0), (RUNS,)))
    for sample in (ours, theirs):
        # By the Dvoretzky-Kiefer-Wolfowitz inequality this fails with probability 2e-7.
        assert np.abs((sample[:, None] <= ours[:200]).mean(0) - truth.cdf(ours[:200])).max() < 0.02
    values = ours[:50] if isinstance(family, Finite) else np.append(ours[:50], [-1.0, 2.5, 7.0])
    expected = truth.logpmf(values) if hasattr(truth, "logpmf") else truth.logpdf(values)
    np.testing.assert_allclose(family.log_density(params, jnp.asarray(values)), expected, 1e-9)
    assert family.is_valid(params)


def by_scale(kind, *first):
    extremes = (0.0, 1e-300), (1e300, 1e299), (-1e9, 1e-3), (1e17, 1.0)
    return [kind(*first, *map(np.float64, each)) for each in extremes]


# Each is made only once floats have 64 bits.
EXTREMES = {
    dist.Normal: by_scale,
    dist.Laplace: by_scale,
    dist.Logistic: by_scale,
    dist.Cauchy: by_scale,
    dist.Gumbel: by_scale,
    dist.StudentT: lambda kind: [*by_scale(kind, 3.0), kind(0.05), kind(1e9)],
    dist.Exponential: lambda kind: [kind(1e-300), kind(1e300)],
    dist.GeometricProbs: lambda kind: [kind(1e-12), kind(1 - 1e-12), kind(1.0)],
    dist.GeometricLogits: lambda kind: [kind(-30.0), kind(30.0), kind(800.0)],
    dist.Gamma: lambda kind: [kind(0.02, 1.0), kind(1e9, 1e-9), kind(1.0, 1e200)],
    dist.Uniform: lambda kind: [kind(0.0, 1e-200), kind(-1e300, 1e300), kind(1e15, 1e15 + 1)],
    dist.BernoulliProbs: lambda kind: [kind(0.0), kind(1e-300), kind(1 - 1e-12), kind(1.0)],
    dist.BernoulliLogits: lambda kind: [kind(-800.0), kind(40.0), kind(1e300)],
    dist.CategoricalProbs: lambda kind: [
        kind(np.array(each)) for each in ([0, 1.0, 0], [0.5, 0, 1e-300, 0.5, 0], np.eye(99)[50])
    ],
    dist.CategoricalLogits: lambda kind: [
        kind(np.array(each)) for each in ([-1e300, 0, 0], [1e9, 1e9 + 1], [-800, 800, 799.0])
    ],
    dist.DiscreteUniform: lambda kind: [kind(5, 5), kind(-(2**49), 2 - 2**49), kind(0, 2**24 - 1)],
    dist.BinomialProbs: lambda kind: [
        kind(p, n)
        for p, n in ((0.0, 5), (1.0, 5), (0.5, 0), (0.5, 19), (1e-9, 10**9), (0.3, 10**6))
    ],
}


@pytest.mark.parametrize("kind", EXAMPLES, ids=lambda kind: kind.__name__)
def test_draws_and_density_match_numpyro_at_extreme_parameters(kind):
    for law in EXTREMES[kind](kind):
        family, params = recognise(law)
        assert family.distrust_reason(params) is None
        params = [jnp.asarray(param, float) for param in params]
        assert family.is_valid(params)
        ours, theirs = draws(family, params, (RUNS,)), law.sample(jax.random.key(0), (RUNS,))
        # By the same inequality for each sample, this fails with probability under 1e-6.
        assert stats.ks_2samp(ours, theirs, method="asymp").statistic < 0.04, params
        expected = law.log_prob(theirs[:50])
        np.testing.assert_allclose(family.log_density(params, theirs[:50]), expected, 1e-5, 1e-9)
        if family.is_discrete and ours.max() < 2**53:
            assert np.mean(ours % 2) == pytest.approx(float(np.mean(theirs % 2)), abs=0.04)


@pytest.mark.parametrize(
    "make",
    [
        lambda: dist.DiscreteUniform(0, 2**54 - 1),
        lambda: dist.DiscreteUniform(2**60, 2**60 + 3),
        lambda: dist.Normal(jnp.float16(0), jnp.float16(1)),
    ],
)
def test_parameters_that_a_float_draw_would_misread_are_not_trusted(make):
    family, params = recognise(make())
    assert family.distrust_reason(params)


@pytest.mark.parametrize("units", [1e-100, 1e100])
def test_a_nearly_singular_multivariate_normal_matches_numpyro(units):
    root = units * np.array([[1.0, 0.0], [1.0, 1e-9]])
    law = dist.MultivariateNormal(jnp.zeros(2), scale_tril=root)
    family, params = recognise(law)
    ours, theirs = draws(family, params, (RUNS, 2)), law.sample(jax.random.key(0), (RUNS,))
    for weights in np.array([[1, 0], [1, -1]]):
        assert stats.ks_2samp(ours @ weights, theirs @ weights, method="asymp").statistic < 0.04
    np.testing.assert_allclose(family.log_density(params, theirs[:5]), law.log_prob(theirs[:5]))


def test_the_multivariate_normal_has_its_covariance():
    covariance = np.array([[2.0, -1.0], [-1.0, 1.0]])
    family, params = recognise(dist.MultivariateNormal(jnp.ones(2), covariance))
    values = draws(family, params, (RUNS, 2))
    np.testing.assert_allclose(np.cov(values.T), covariance, atol=0.1)
    expected = stats.multivariate_normal([1, 1], covariance).logpdf(values[:5])
    np.testing.assert_allclose(family.log_density(params, jnp.asarray(values[:5])), expected)


def test_the_extreme_uniforms_give_finite_laplace_noise():
    noise = np.array([0.0, 0.5, 1 - 2.0**-53])
    FAMILIES[dist.Laplace].prepare(noise)
    np.testing.assert_allclose(noise, stats.laplace.ppf([2.0**-54, 0.5, 1 - 2.0**-53]), 0.02)


def test_an_impossible_value_has_no_mass():
    family, _ = recognise(dist.Bernoulli(0.0))
    assert family.log_density([jnp.array(0.0)], jnp.array(1)) == -np.inf


def test_a_subclass_is_not_trusted():
    class Quiet(dist.Laplace):
        def sample(self, key, sample_shape=()):
            return super().sample(key, sample_shape) / 2

    assert recognise(Quiet(0.0, 1.0)) is None


@pytest.mark.parametrize(
    "kind", [dist.Normal, dist.Laplace, dist.Logistic, dist.Cauchy, dist.Gumbel]
)
def test_cell_masses_bracket_scipy(kind):
    edges, truth = np.linspace(-3, 9, 25), EXAMPLES[kind][1]
    expected = np.diff(truth.cdf(edges), prepend=0, append=1)
    low, high = log_cell_masses(FAMILIES[kind].law, 1.0, 2.0, edges)
    assert np.all(low <= high)
    np.testing.assert_allclose(np.exp([low, high]), [expected] * 2, rtol=1e-9)
    mirrored, _ = log_cell_masses(FAMILIES[kind].law, -1.0, -2.0, -edges[::-1])
    np.testing.assert_allclose(np.exp(mirrored[::-1]), expected, rtol=1e-9)
