from fractions import Fraction

import numpy as np
import numpyro
import numpyro.distributions as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ONE, UNIT

from auditor import ApproxDP, Queries, black_box, check, mechanism
from auditor.models.bugs.randomness import low_bits
from auditor.search.low_bits import BitEvent


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.floats(allow_nan=False, allow_infinity=False).filter(bool))
def test_the_lowest_set_bit_is_that_of_the_exact_fraction(value):
    reading, exact = BitEvent(1, 1.0, False, np.zeros(0, int)), Fraction(value)
    one, own = reading.cells_of(np.array([[0, 0], [1.0, value]]))
    assert (exact / Fraction(2) ** int(own - one)) % 2 == 1


def test_low_bits_are_reported_apart_and_only_on_request():
    broken, twin = check(low_bits, floats=True, samples=200_000).results
    assert (broken.verdict, broken.floats.verdict) == ("not_refuted", "violated")
    assert broken.floats.witness.probability_b == 0
    assert (twin.verdict, twin.floats.verdict) == ("not_refuted", "not_refuted")
    assert broken.samples + broken.floats.samples <= 200_000
    assert check(low_bits, samples=20_000, params={"fixed": False}).results[0].floats is None


def test_gaussian_noise_leaks_there_too():
    @mechanism(claim=ApproxDP(1, 1e-5), data=UNIT)
    def model(data):
        return numpyro.sample("sum", dist.Normal(data.sum(), 3.731))

    assert check(model, floats=True, samples=200_000).results[0].floats.verdict == "violated"


def test_a_black_box_is_read_through_a_division_and_its_rounded_twin_passes():
    @black_box(claim=ONE, data=Queries(3, norm="l1"), sweep={"fixed": [False, True]})
    def box(data, rng, fixed=False):
        noisy = data.sum() + rng.laplace()
        return (round(8 * noisy) / 8 if fixed else noisy) / len(data)

    results = check(box, floats=True, samples=60_000).results
    assert [each.floats.verdict for each in results] == ["violated", "not_refuted"]


def test_too_few_runs_are_no_pass():
    (result,) = check(low_bits, floats=True, samples=2000, params={"fixed": False}).results
    assert result.floats.verdict == "inconclusive"
