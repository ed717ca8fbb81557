"""A mechanism that can be audited, beside one that cannot."""

import numpyro
import numpyro.distributions as dist

from auditor import Integer, PureDP, Records, mechanism

BIT = Records(Integer(0, 1), n=1)


@mechanism(claim=PureDP(1), data=BIT)
def flip(data):
    return data[0] ^ numpyro.sample("flip", dist.Bernoulli(0.25))


@mechanism(claim=PureDP(1), data=BIT)
def always_raises(data):
    raise RuntimeError("not written yet")
