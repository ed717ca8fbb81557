"""Bayesian models that release a draw of continuous latents."""

import numpyro
import numpyro.distributions as dist

from auditor import ApproxDP, KLPrivacy, Pairs, PureDP, mechanism

ZERO_ONE = Pairs(([0.0], [1.0]))


@mechanism(claim=[PureDP(1), KLPrivacy(0.6), ApproxDP(0.5, 0.01)], data=Pairs(([0], [1])))
def bias(data):
    """The ratio of the densities is highest at a bias of 0.1, where it is 9 * 0.4 / 0.6 = 6."""
    bias = numpyro.sample("bias", dist.Uniform(0.1, 0.7))
    numpyro.sample("bit", dist.Bernoulli(bias), obs=data[0])
    return bias


@mechanism(claim=PureDP(1), data=ZERO_ONE)
def mean(data):
    """The log ratio has no bound in the tails."""
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("x", dist.Normal(mean, 1.0), obs=data[0])
    return mean


@mechanism(claim=KLPrivacy(0.05), data=ZERO_ONE)
def folded(data):
    """The release does not determine the latent."""
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("x", dist.Normal(mean, 0.5), obs=2 * data[0])
    return abs(mean)
