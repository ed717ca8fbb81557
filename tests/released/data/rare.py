"""Mechanisms whose leak is too rare to count."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from auditor import ApproxDP, Pairs, mechanism

ONE_ZERO = Pairs(([1.0], [0.0]))


@mechanism(claim=ApproxDP(6.55, 1e-10), data=ONE_ZERO)
def tilted(data):
    """The claim needs twice this Gaussian noise."""
    noise = numpyro.sample("noise", dist.Normal(0.0, 0.5))
    return data[0] + noise + numpyro.sample("more", dist.Laplace(0.0, 0.01))


@mechanism(claim=ApproxDP(4.38, 1e-5), data=ONE_ZERO)
def steps(data):
    """Its mu is 2, and the claim needs 1. The batch, which is always full, is not affine."""
    noise = numpyro.sample("noise", dist.Normal(), sample_shape=(4,))
    return jnp.cumsum(data[0] * (numpyro.sample("batch", dist.Uniform()) < 2) + noise)


@mechanism(claim=ApproxDP(1, 1e-9), data=ONE_ZERO)
def switched_off(data):
    """A key that is present passes the threshold with probability exp(-14) / 2."""
    noisy = data[0] + numpyro.sample("noise", dist.Laplace(0.0, 1.0))
    return jnp.where((data[0] > 0) & (noisy > 15), noisy, 0.0)
