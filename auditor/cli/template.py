"""What `dpaudit init` writes."""

STARTER = '''\
"""A mechanism to start from. Audit it with `dpaudit check` and this file's path."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from auditor import PureDP, Real, Records, mechanism


@mechanism(
    claim=lambda epsilon: PureDP(epsilon),
    # Ten numbers between 0 and 1. Neighbouring datasets differ in one of them.
    data=Records(Real(0, 1), n=10),
)
def private_mean(data, epsilon=1.0):
    # Halve the sensitivity, and the audit will catch it.
    sensitivity = 1 / len(data)
    noise = numpyro.sample("noise", dist.Laplace(0.0, sensitivity / epsilon))
    return jnp.mean(data) + noise
'''
