"""Mechanisms whose loss is computed, by enumeration or by integration."""

import numpyro
import numpyro.distributions as dist

from auditor import (
    ZCDP,
    ApproxDP,
    GaussianDP,
    Integer,
    KLPrivacy,
    OnAverageKL,
    Pairs,
    PersonalDP,
    PureDP,
    Queries,
    RandomDP,
    Records,
    RenyiDP,
    TVPrivacy,
    Users,
    group,
    mechanism,
)

BIT = Records(Integer(0, 1), n=1)


def flipped(bit, p=0.25):
    return bit ^ numpyro.sample("flip", dist.Bernoulli(p))


@mechanism(claim=PureDP(1.1), data=BIT, sweep={"p": [0.1, 0.25]})
def swept(data, p=0.25):
    """The loss is log((1 - p) / p)."""
    return flipped(data[0], p)


@mechanism(
    claim=[
        ApproxDP(0.5, 0.01),
        KLPrivacy(0.5),
        TVPrivacy(0.6),
        RenyiDP(2, 0.5),
        ZCDP(0.6),
        GaussianDP(1),
        PersonalDP(1, record=1),
        OnAverageKL(0.2),
        RandomDP(1.1, 0.05),
    ],
    data=BIT,
    population=dist.Bernoulli(0.5),
)
def notions(data):
    return flipped(data[0])


@mechanism(claim=PureDP(1), data=BIT, public=BIT)
def with_public(data, public):
    """The claim fails only if the public bit is 1."""
    return flipped(data[0], 0.5 - 0.4 * public[0])


@mechanism(claim=PureDP(1), data=Users(Integer(0, 1), n=1, max_records=1))
def by_user(data):
    return flipped(data["value"].sum())


@mechanism(claim=PureDP(1), data=Queries(1, low=0, high=1, integer=True))
def one_answer(data):
    return flipped(data[0])


@mechanism(claim=PureDP(1), data=Records({"bit": Integer(0, 1)}, n=2))
def count(bit):
    return numpyro.sample("coin", dist.Bernoulli(0.25 + 0.25 * bit.sum()))


couple = group(count, 2, claim=PureDP(1))


@mechanism(claim=PureDP(1), data=Records(Integer(0, 1), n=1, neighbours="add_remove"))
def first_record(data):
    """It raises on the empty dataset."""
    if len(data) == 0:
        raise ValueError("no records")
    return flipped(data[0])


@mechanism(claim=[ApproxDP(4, 1e-5), GaussianDP(1)], data=Pairs(([0.0, 0.0], [0.6, 0.8])))
def gaussian(data):
    """Its mu is 1, which is an epsilon of 4.377 at this delta."""
    return data + numpyro.sample("noise", dist.Normal(), sample_shape=(2,))


@mechanism(claim=PureDP(1), data=Pairs(([0], [1])))
def finite_posterior(data):
    truth = numpyro.sample("truth", dist.Bernoulli(0.5))
    numpyro.sample("seen", dist.Bernoulli(0.2 + 0.6 * truth), obs=data[0])
    return truth
