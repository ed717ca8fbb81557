"""A transformed distribution is a site of its base distribution, followed by plain operations."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from scipy import stats
from support import ONE_BIT, audit, runner_of

from auditor import Real, Records

pytestmark = pytest.mark.usefixtures("float64", "unoptimised")

PAIRS = Records(Real(0, 1), n=2)
DATA = np.array([0.25, 1.0])


def test_a_log_normal_site_gives_the_program_of_an_exponentiated_normal():
    def outline(model):
        program = runner_of(model, PAIRS).typical_program
        return [getattr(step, "site", None) or step.name for step in program.steps]

    assert outline(lambda data: numpyro.sample("x", dist.LogNormal(data / 10, 0.5))) == outline(
        lambda data: jnp.exp(numpyro.sample("x", dist.Normal(data / 10, 0.5)))
    )


class Doubled(dist.LogNormal):
    def sample_with_intermediates(self, key, sample_shape=()):
        return 2 * self.sample(key, sample_shape), []


def squashed(x):
    steps = [transforms.AffineTransform(x, -2.0), transforms.SigmoidTransform()]
    return dist.TransformedDistribution(dist.Laplace(0.0, 1.0), transforms.ComposeTransform(steps))


@pytest.mark.parametrize(
    ("law", "base"),
    [
        (squashed, dist.Laplace),
        (lambda x: dist.LogNormal(x[:, None], 0.5).expand([2, 2, 3]).to_event(1), dist.Normal),
        (
            lambda x: dist.TransformedDistribution(dist.Normal(x), transforms.OrderedTransform()),
            dist.Normal,
        ),
        (lambda x: dist.Pareto(1 + x, 3.0), dist.Exponential),
        (Doubled, dist.Normal),
    ],
)
def test_the_program_has_the_law_of_numpyros_own_runs(law, base):
    def model(data):
        return numpyro.sample("x", law(data))

    runner, runs = runner_of(model, PAIRS), 4000
    (site,) = runner.typical_program.sites
    assert (site.label, site.family.distribution) == ("x", base)
    plain = jax.jit(jax.vmap(lambda key: numpyro.handlers.seed(model, key)(jnp.asarray(DATA))))
    expected = np.asarray(plain(jax.random.split(jax.random.key(0), runs))).reshape(runs, -1)
    ours = runner.run(DATA, 0, runs)[1:]
    # The sum shows whether entries share their noise.
    for first, second in zip([*ours, ours.sum(0)], [*expected.T, expected.sum(1)], strict=True):
        assert stats.ks_2samp(first, second, method="asymp").pvalue > 1e-7


@pytest.mark.parametrize(("scale", "verdict"), [(0.8, "violated"), (1.0, "not_refuted")])
def test_an_affine_transform_of_laplace_noise_is_coupled(scale, verdict):
    def model(data):
        shift = transforms.AffineTransform(data[0], scale)
        return numpyro.sample("x", dist.TransformedDistribution(dist.Laplace(0.0, 1.0), shift))

    result = audit(model, data=ONE_BIT, samples=100_000)
    assert (result.verdict, result.method) == (verdict, "trace")
    assert 0.95 / scale < result.lower <= 1 / scale
