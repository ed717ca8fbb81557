"""A mechanism with enough records for a one-run audit."""

import numpyro
import numpyro.distributions as dist

from auditor import Integer, PureDP, Records, mechanism


@mechanism(claim=PureDP(1), data=Records(Integer(0, 1), n=500))
def responses(data):
    """Its epsilon is log(19)."""
    return data ^ numpyro.sample("flips", dist.Bernoulli(0.05), sample_shape=data.shape)
