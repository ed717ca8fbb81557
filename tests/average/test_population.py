import math

import jax
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate
from support import UNIT, UNIT_ADD_REMOVE, audit, audit_all, coin, laplace, normal, unseen

from auditor import (
    ApproxDP,
    AuditError,
    Integer,
    KLPrivacy,
    OnAverageKL,
    PersonalDP,
    Queries,
    RandomDP,
    Real,
    Records,
    black_box,
    check,
    mechanism,
)

EVEN = dist.Uniform(0.0, 1.0)
# A sum gets Laplace noise of scale 1, and two uniform records are d apart with density 2(1 − d).
AVERAGE_KL = integrate.quad(lambda d: 2 * (1 - d) * (d + math.expm1(-d)), 0, 1)[0]
QUANTILE_90 = 1 - math.sqrt(0.1)


def noisy_sum(data):
    return data.sum() + laplace()


def test_the_laplace_mechanism_has_its_mean_and_its_quantile():
    truths = OnAverageKL(AVERAGE_KL), RandomDP(QUANTILE_90, 0.1)
    boasts = OnAverageKL(0.9 * AVERAGE_KL), RandomDP(0.85 * QUANTILE_90, 0.1)
    results = audit_all(noisy_sum, [*truths, *boasts], population=EVEN)
    assert [result.verdict for result in results] == ["not_refuted"] * 2 + ["violated"] * 2
    for result in results[:2]:
        assert result.lower < result.claimed < result.upper
        assert (result.scope, result.guarantee, result.witness) == (
            "population",
            "finite_sample",
            None,
        )


def test_a_random_position_changes_since_records_need_not_be_alike():
    (result,) = audit_all(
        lambda data: data[2] + normal(), OnAverageKL(1), UNIT_ADD_REMOVE, population=EVEN
    )
    assert result.estimate == pytest.approx(1 / 12 / 5, rel=0.03)
    assert result.neighbours == "replace"


def test_gaussian_noise_meets_random_dp_only_with_a_delta():
    claims = [RandomDP(50, 0.1), RandomDP(1, 0.1, delta=0.126936738)]
    stated = mechanism(
        claim=claims, data=Records(Integer(0, 1), n=3), population=dist.Bernoulli(0.5)
    )
    pure, approximate = check(stated(lambda data: data.sum() + normal()), samples=400).results
    assert pure.lower == math.inf
    assert 0.999 < approximate.lower <= 1


def test_a_finite_population_is_listed_and_can_verify():
    def told(bits):
        return bits ^ coin(0.25, bits.shape)

    # Two records differ with probability 0.42.
    kl = 0.42 * 0.549306144
    claims = [OnAverageKL(kl), OnAverageKL(0.999 * kl), RandomDP(0, 0.42), RandomDP(1, 0.41)]
    results = audit_all(told, claims, Records(Integer(0, 1), n=3), population=dist.Bernoulli(0.3))
    assert [result.verdict for result in results] == ["verified", "violated"] * 2
    assert results[0].lower == pytest.approx(kl, rel=1e-7)
    assert results[3].lower == pytest.approx(math.log(3), rel=1e-7)


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "not_refuted"), (0.2, "violated")])
def test_a_mechanism_with_no_known_law_is_bounded_from_below_alone(scale, verdict):
    claims = [OnAverageKL(AVERAGE_KL), RandomDP(QUANTILE_90, 0.1)]
    stated = mechanism(claim=claims, data=UNIT, population=EVEN)
    report = check(
        stated(lambda data: data.sum() + unseen(jax.random.laplace, scale)),
        samples=300_000,
        confidence=0.99,
    )
    for result in report.results:
        assert result.verdict == verdict
        assert result.lower > 0
        assert result.samples <= 300_000
        assert result.upper is None


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "not_refuted"), (0.001, "violated")])
def test_a_black_box_takes_a_population_too(scale, verdict):
    @black_box(claim=OnAverageKL(AVERAGE_KL), data=UNIT, population=EVEN)
    def box(data, rng):
        return data.sum() + rng.laplace(0, scale)

    assert check(box, samples=30_000, confidence=0.99).results[0].verdict == verdict


def test_the_same_seed_gives_the_same_numbers_on_any_number_of_threads():
    stated = mechanism(claim=OnAverageKL(1), data=UNIT, population=EVEN)(noisy_sum)
    one, three = (check(stated, samples=20_000, jobs=jobs).results[0] for jobs in (1, 3))
    assert (one.lower, one.estimate, one.samples) == (three.lower, three.estimate, three.samples)


def test_too_few_datasets_are_inconclusive():
    stated = mechanism(claim=[OnAverageKL(1), RandomDP(1, 0.9)], data=UNIT, population=EVEN)
    assert {r.verdict for r in check(stated(noisy_sum), samples=10).results} == {"inconclusive"}


def test_a_claim_beyond_what_sampling_could_show_is_inconclusive():
    stated = mechanism(claim=[OnAverageKL(20), RandomDP(20, 0.1)], data=UNIT, population=EVEN)
    for result in check(
        stated(lambda data: data.sum() + unseen(jax.random.laplace)), samples=20_000
    ).results:
        assert result.verdict == "inconclusive"
        assert "could show a loss of at most" in result.notes[0]


def test_a_pass_says_when_its_pairs_are_too_few_for_the_failure_probability():
    (result,) = audit_all(noisy_sum, RandomDP(1, 1e-6), population=EVEN)
    assert result.verdict == "not_refuted"
    assert "of pairs is missed" in result.notes[0]


def test_personal_dp_is_the_distance_to_the_furthest_replacement():
    middle, edge = audit_all(noisy_sum, [PersonalDP(0.7, 0.3), PersonalDP(0.7, 0.1)])
    assert (middle.verdict, edge.verdict) == ("not_refuted", "violated")
    assert 0.69 < middle.lower <= 0.7
    assert 0.3 in middle.witness.a + middle.witness.b
    (added,) = audit_all(noisy_sum, PersonalDP(0.3, 0.3, delta=1e-9), UNIT_ADD_REMOVE)
    assert added.lower == pytest.approx(0.3, rel=1e-3)


def test_independent_draws_add_up_for_any_mechanism():
    (result,) = audit_all(lambda data: data.sum() + normal(), KLPrivacy(1.5), draws=3)
    assert result.lower == pytest.approx(1.5, rel=1e-3)
    with pytest.raises(AuditError, match="limit is 200 unless"):
        audit_all(noisy_sum, ApproxDP(1, 0.1), draws=1000)


def test_a_population_may_ask_for_parameters():
    def rare(rate=0.5):
        return numpyro.sample("bit", dist.Bernoulli(rate))

    stated = mechanism(claim=OnAverageKL(1), data=Records(Integer(0, 1), n=1), population=rare)
    (result,) = check(stated(lambda bits: bits ^ coin(0.25)), params={"rate": 0.1}).results
    assert result.lower == pytest.approx(0.18 * 0.549306144, rel=1e-6)


@pytest.mark.parametrize(
    ("claim", "data", "population", "message"),
    [
        (OnAverageKL(1), UNIT, None, "OnAverageKL needs a population. Add population="),
        (RandomDP(1, 0.1), Queries(2), None, r"needs data=Records\("),
        (PersonalDP(1, 2.0), UNIT, None, "record 2.0 is not in the domain"),
        (PersonalDP(1, {"y": 0}), Records({"x": Real(0, 1)}, 2), None, "not in the domain"),
        (OnAverageKL(1), UNIT, dist.Normal(), "population gave the record .* not in the domain"),
        (OnAverageKL(1), UNIT, EVEN.expand([5]), r"gave the record \[.* not in the domain"),
        (OnAverageKL(1), UNIT, lambda: None, "returns None"),
        (OnAverageKL(1), UNIT, lambda rate: EVEN, "population asks for rate"),
        (OnAverageKL(1), UNIT, [0.1, 0.2], "population must be a NumPyro distribution"),
    ],
)
def test_a_population_that_does_not_fit_is_explained(claim, data, population, message):
    with pytest.raises(AuditError, match=message):
        audit_all(noisy_sum, claim, data, population=population)


def test_a_failure_probability_must_be_a_probability():
    with pytest.raises(AuditError, match=r"failure_probability is 5\. Claim a probability"):
        audit(noisy_sum, RandomDP(1, 5))
