import itertools
import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from domain_checks import record_domains
from hypothesis import given, settings
from support import ONE, UNIT, audit, audit_all, coin, laplace

from auditor import (
    AuditError,
    Integer,
    OnAverageKL,
    PersonalDP,
    PureDP,
    Real,
    Records,
    check,
    mechanism,
)
from auditor.spec.datasets import as_data, fingerprint, split_public
from auditor.spec.public import WithPublic

pytestmark = pytest.mark.usefixtures("unoptimised")

BITS = Records(Integer(0, 1), n=2)
FOUR = Records(Real(0, 1), n=4)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(record_domains(), record_domains())
def test_every_pair_tried_has_private_neighbours_and_one_public_sample(private, public):
    (inner, are_neighbours), domain = private, WithPublic(private[0], public[0])
    rng, pairs = np.random.default_rng(0), list(itertools.islice(domain._seeds(()), 30))
    mutated = [domain._mutated(rng, pair, ()) for pair in pairs]
    for pair in pairs + list(filter(domain._are_neighbours, mutated)):
        (a, sample), (b, other) = map(split_public, pair)
        assert are_neighbours(as_data(a), as_data(b)), inner
        assert fingerprint(sample) == fingerprint(other)
        assert domain._are_neighbours(pair)


def test_the_listing_is_every_private_pair_beside_every_public_sample():
    sizes = Records(Integer(0, 1), n=2, neighbours="add_remove")
    domain = WithPublic(sizes, sizes)
    listing = domain._listing()
    pairs = [tuple(map(listing.dataset, numbers)) for numbers in listing.pairs]
    # 7 datasets of up to two bits; 2 + 6 ways to remove a bit from one, each in two directions.
    assert len({tuple(map(fingerprint, pair)) for pair in pairs}) == len(pairs) == 7 * 16
    assert all(map(domain._are_neighbours, pairs))


def test_the_public_sample_is_not_protected():
    def model(data, public):
        return data.sum() + laplace(), public

    (result,) = audit_all(model, ONE, public=FOUR)
    assert result.verdict == "not_refuted"
    assert result.lower > 0.95
    assert len(result.witness.public) == 4


@pytest.mark.parametrize(
    "is_unlucky",
    [
        lambda public: jnp.ptp(public) == 0,
        lambda public: (public > 0.9).all(),
        lambda public: (public[0] > public[1] + 0.3) & (public[2] < public[3]),
    ],
    ids=["tied", "high", "ordered"],
)
@pytest.mark.parametrize("is_broken", [True, False])
def test_a_leak_for_some_public_samples_is_found(is_unlucky, is_broken):
    def model(data, public):
        scale = jnp.where(is_unlucky(public), 0.5 if is_broken else 2.0, 1.0)
        return data.sum() + laplace(scale)

    (result,) = check(mechanism(claim=ONE, data=UNIT, public=FOUR)(model), samples=400_000).results
    assert result.verdict == ("violated" if is_broken else "not_refuted")
    assert not is_broken or is_unlucky(np.array(result.witness.public))


def test_a_finite_domain_is_verified_for_every_public_sample():
    def model(data, public, extra=0.0):
        odds = jnp.where(public.sum() == 1, 1 + extra, 0.5)
        return coin(1 / (1 + jnp.exp(odds * (1 - 2 * data[0]))))

    stated = mechanism(claim=[ONE, PersonalDP(1, 0)], data=BITS, public=BITS)(model)
    assert [result.verdict for result in check(stated).results] == ["verified"] * 2
    for result in check(stated, params={"extra": 0.25}).results:
        assert result.lower == pytest.approx(1.25)
        assert sum(result.witness.public) == 1


def test_a_public_sample_is_not_reordered_with_the_private_one():
    def model(data, public):
        # Sorting both samples would never set a private 1 against a public 0 and the reverse.
        crossed = jnp.any(data > public) & jnp.any(data < public)
        return coin(jnp.where(crossed, 0.9, 0.1))

    (result,) = audit_all(model, ONE, BITS, public=BITS)
    assert result.lower == pytest.approx(math.log(9))


def test_a_witness_from_an_unordered_listing_is_a_pair_of_neighbours():
    def model(data):
        counts = jnp.bincount(data, length=3)
        return coin(1 / (1 + jnp.exp(1.0 * (counts[1] == 2) * (counts[0] - counts[2]))))

    result = audit(model, PureDP(0.9), Records(Integer(0, 2), n=3))
    assert result.lower == pytest.approx(1)
    assert np.sum(np.not_equal(result.witness.a, result.witness.b)) == 1


def test_a_posterior_may_take_its_prior_from_the_public_sample():
    def model(data, public):
        mean = numpyro.sample("mean", dist.TruncatedNormal(public.mean(), 0.1, low=0, high=1))
        numpyro.factor("fit", -jnp.abs(data - mean).sum() / 2)

    (result,) = audit_all(model, ONE, public=FOUR)
    assert result.verdict == "not_refuted"
    assert result.lower > 0.9


def test_the_population_gives_the_public_sample_its_columns():
    def person():
        return {"x": coin(0.25, name="x"), "y": coin(0.5, name="y")}

    def model(x, y, public):
        return coin(jnp.where(public["x"][0] == 1, 0.25 + 0.5 * y[0], 0.5))

    data = Records({"x": Integer(0, 1), "y": Integer(0, 1)}, n=1)
    stated = {"population": person, "public": Records({"x": Integer(0, 1)}, n=1)}
    (result,) = audit_all(model, OnAverageKL(1), data, **stated)
    # The public x is 1 a quarter of the time, y changes half of the time, and that KL is log(3)/2.
    assert result.estimate == pytest.approx(math.log(3) / 16)
    assert result.verdict == "verified"
    with pytest.raises(AuditError, match="those of their columns that it holds"):
        audit_all(model, OnAverageKL(1), data, **stated | {"public": Records({"x": Real(2, 3)}, 1)})


def test_one_run_fixes_a_public_sample():
    def model(data, public):
        return data + public.mean() + laplace(0.05, data.shape)

    stated = mechanism(claim=ONE, data=Records(Real(0, 1), n=500), public=FOUR)(model)
    (result,) = check(stated, method="one-run").results
    assert result.verdict == "violated"
    assert len(result.witness.public) == 4


@pytest.mark.parametrize(
    ("model", "public", "message"),
    [
        (lambda data: data, FOUR, "no argument for its public sample"),
        (lambda data, public: data, None, "takes a public sample"),
        (lambda data, public: data, Real(0, 1), "public must be Records"),
    ],
)
def test_a_public_sample_and_its_argument_go_together(model, public, message):
    with pytest.raises(AuditError, match=message):
        audit_all(model, ONE, public=public)
