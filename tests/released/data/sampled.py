"""A compiled mechanism whose loss is bounded from runs."""

import numpyro
import numpyro.distributions as dist

from auditor import ZCDP, KLPrivacy, Pairs, PureDP, mechanism


@mechanism(claim=[PureDP(1), PureDP(2), KLPrivacy(0.3), ZCDP(0.3)], data=Pairs(([0.0], [1.0])))
def shifted(data):
    """Its epsilon is 2. The cube changes no loss, but rules out integration."""
    return (data[0] + numpyro.sample("noise", dist.Laplace(0.0, 0.5))) ** 3
