"""A learner with all that `compare` can use."""

import numpyro
import numpyro.distributions as dist

from auditor import Integer, Records, Table, mechanism


@mechanism(
    data=Records(Integer(0, 1), n=1),
    population=dist.Bernoulli(0.5),
    loss=lambda release, record: abs(release - record),
    erm=lambda data: data[0],
    dataset=Table("people.csv", show_values=True),
)
def guess(data):
    return data[0] ^ numpyro.sample("flip", dist.Bernoulli(0.25))
