"""Random programs are audited, and held against brute force in plain NumPyro."""

from dataclasses import replace

import pytest

from auditor.audits.fuzzing.judging import judge
from auditor.audits.fuzzing.programs import random_program
from auditor.engine import series

pytestmark = pytest.mark.usefixtures("unoptimised")
# In 158 the bound rounds a probability far up. In 567 a coin is in half precision, and in 1660 just
# one term of a posterior is.
SEEDS = [*range(22), 158, 567, 1660]


def test_the_seeds_cover_each_kind_of_program_and_of_neighbour():
    programs = list(map(random_program, SEEDS))
    assert {each.kind for each in programs} == {"finite", "shift", "discrete", "continuous"}
    assert {each.neighbours for each in programs} == {"replace", "add_remove"}
    assert programs[0] == random_program(SEEDS[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_the_verdict_and_the_bounds_are_right(seed):
    program, _, fault = judge(seed)
    assert fault is None, program.source


def test_a_bound_above_the_truth_is_noticed(monkeypatch):
    right = series.result_of

    def too_high(*given, **options):
        result = right(*given, **options)
        return replace(result, lower=result.lower + 1)

    monkeypatch.setattr(series, "result_of", too_high)
    faults = (judge(seed).fault or "" for seed in SEEDS)
    assert any("above the truth" in fault for fault in faults)
