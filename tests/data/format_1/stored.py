"""The mechanisms of report.json. Neither file may change: every release must replay them."""

import numpyro
import numpyro.distributions as dist

from auditor import Integer, PureDP, Real, Records, mechanism


@mechanism(claim=PureDP(1), data=Records(Real(0, 1), n=3))
def total(data, scale=0.5):
    return data.sum() + scale * numpyro.sample("noise", dist.Laplace(0.0, 1.0))


@mechanism(claim=PureDP(1.1), data=Records(Integer(0, 1), n=1), sweep={"p": [0.25, 0.0]})
def flip(data, p=0.25):
    return data[0] ^ numpyro.sample("flip", dist.Bernoulli(p))
