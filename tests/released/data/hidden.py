"""A mechanism whose trace shares a hidden draw between the two datasets."""

import numpyro
import numpyro.distributions as dist

from auditor import Pairs, PureDP, mechanism


@mechanism(claim=PureDP(0.3), data=Pairs(([0.0], [1.0])))
def hidden_coin(data):
    """The first coin shows only through the chance of the second."""
    kept = numpyro.sample("kept", dist.Bernoulli(0.1 + 0.8 * data[0]))
    return numpyro.sample("told", dist.Bernoulli(0.3 + 0.4 * kept))
