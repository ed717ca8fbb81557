"""Shorthand for the tests, and true values that come from mathematics."""

import math

import jax
import numpyro
import numpyro.distributions as dist

from auditor import Integer, PureDP, Real, Records, check, mechanism
from auditor.backends.compiled import CompiledRunner
from auditor.spec.cases import expand
from auditor.spec.mechanism import mechanism_of

UNIT = Records(Real(0, 1), n=5)
UNIT_ADD_REMOVE = Records(Real(0, 1), n=5, neighbours="add_remove")
ONE_BIT = Records(Integer(0, 1), n=1)
ONE = PureDP(1.0)

# Sensitivity 1 and scale 1.
LAPLACE_KL = 0.367879441
LAPLACE_TV = 0.39346934
GAUSSIAN_KL = 0.5
GAUSSIAN_TV = 0.382924923
GAUSSIAN_EPSILON_AT = {1e-5: 4.3771781, 1e-10: 6.54792407}


def audit(model, claim=ONE, data=UNIT, samples=300_000, **options):
    (result,) = check(mechanism(claim=claim, data=data)(model), samples=samples, **options).results
    return result


def audit_all(model, claims, data=UNIT, **stated):
    """At the default budget. `stated` goes to the decorator."""
    return check(mechanism(claim=claims, data=data, **stated)(model)).results


def runner_of(model, data=UNIT):
    (case,) = expand([mechanism_of(mechanism(claim=ONE, data=data)(model))], {})
    return CompiledRunner(case.setting)


def unseen_key():
    """Make a key from a random seed. The audit sees no site in what is drawn with it."""
    return jax.random.key(jax.random.bits(numpyro.prng_key()))


def unseen(sampler, scale=1.0):
    """Draw noise whose law the audit cannot read, so that it has to count releases."""
    return scale * sampler(unseen_key())


def laplace(scale=1.0, shape=(), name="noise", **options):
    return numpyro.sample(name, dist.Laplace(0.0, scale), sample_shape=shape, **options)


def normal(scale=1.0, shape=(), name="noise"):
    return numpyro.sample(name, dist.Normal(0.0, scale), sample_shape=shape)


def coin(p, shape=(), name="coin"):
    return numpyro.sample(name, dist.Bernoulli(p), sample_shape=shape)


def two_sided_geometric(epsilon):
    geometric = dist.Geometric(-math.expm1(-epsilon))
    return numpyro.sample("up", geometric) - numpyro.sample("down", geometric)
