"""A notion, a domain and a record type of a user's own, as docs/architecture.md had them."""

import itertools
from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist

from auditor import PureDP, Records, mechanism
from auditor.spec.claims.base import Claim
from auditor.spec.datasets import Pair
from auditor.spec.domain import Domain, Listing
from auditor.spec.record_types.base import RecordType


@dataclass(frozen=True)
class SquaredHellinger(Claim):
    epsilon: float

    _notion = "squared_hellinger"
    _symbol = "H²"

    def _loss(self, log_p, log_q):
        return np.maximum((np.exp(log_p) - np.exp((log_p + log_q) / 2)).sum(axis=-1), 0.0)


class Clock(Domain):
    """An hour from 0 to 3. Neighbours are one hour apart, and 0 follows 3."""

    _relation = "the hand moves by an hour"

    def _are_neighbours(self, pair):
        are_hours = all(side.shape == (1,) and side[0] in range(4) for side in pair)
        return are_hours and (pair.a[0] - pair.b[0]) % 2 == 1

    def _seeds(self, hints):
        return (Pair(np.array([hour]), np.array([(hour + 1) % 4])) for hour in range(4))

    def _count_pairs(self, *, unordered=False):
        return 8

    def _listing(self, *, unordered=False):
        pairs = [(a, b) for a, b in itertools.permutations(range(4), 2) if (a - b) % 2]
        return Listing([np.arange(4)[:, None]], np.array(pairs))


class Even(RecordType):
    """0, 2, 4 or 6."""

    _numbers = 1

    def _landmarks(self, hints):
        return np.array([0, 6])

    def _random(self, rng, count):
        return 2 * rng.integers(4, size=count)

    def _contains(self, records):
        return records.ndim == 1 and bool(np.isin(records, [0, 2, 4, 6]).all())


def coin(p):
    return numpyro.sample("coin", dist.Bernoulli(p))


# On the worst pair of each, the coin's chances are 0.2 and 0.8.


@mechanism(claim=SquaredHellinger(0.21), data=Clock())
def own_notion(hour):
    return coin(0.2 + 0.2 * hour[0])


@mechanism(claim=PureDP(1), data=Clock())
def own_domain(hour):
    return coin(0.2 + 0.2 * hour[0])


@mechanism(claim=PureDP(1), data=Records(Even(), n=1))
def own_record(data):
    return coin(0.2 + 0.1 * data[0])
