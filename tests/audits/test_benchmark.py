import math

import jax
import numpy as np
import pytest

from auditor import check
from auditor.audits.benchmark import PUBLISHED
from auditor.audits.numpy_baseline import SAMPLERS, in_event, sampler_for
from auditor.audits.quadrature import log_laplace_tail, log_probability
from auditor.backends.compiled import CompiledRunner
from auditor.models.benchmark.rappor import FILTERS, LOWEST
from auditor.spec.cases import expand
from auditor.spec.loading import load

MECHANISMS = {found.name: found for found in load("auditor.models.benchmark")}
BROKEN = {
    *("noisy_hist_2", "report_noisy_max_3", "report_noisy_max_4", "prefix_sum"),
    *("svt_3", "svt_4", "svt_5", "svt_6", "svt_34_parallel"),
}
# Each differs in a line or two from one that is always tested.
NEAR_COPIES = {
    *("report_noisy_max_2", "report_noisy_max_4", "one_time_rappor"),
    *("svt_2", "svt_4", "svt_6", "svt_34_parallel", "numerical_svt"),
}


def test_all_twenty_are_there():
    assert MECHANISMS.keys() == PUBLISHED.keys() == SAMPLERS.keys()
    assert len(MECHANISMS) == 20


def test_the_bloom_filters_are_the_published_ones():
    bits = [set(np.flatnonzero(FILTERS[x - LOWEST])) for x in (0, 1, 2)]
    assert bits == [{0, 11, 18}, {3, 10, 13}, {7, 10, 11, 19}]
    assert (FILTERS[1:] != FILTERS[:-1]).sum(axis=1).max() == 8


@pytest.mark.parametrize("t", [0.0, 0.3, 5.0, 300.0])
def test_quadrature_gives_the_closed_forms_of_laplace_tails(t):
    tails = {
        (-1.0,): math.exp(-t) / 2,
        (1.0, 1.0): (2 + t) * math.exp(-t) / 4,
        (2.0, 0.0, -1.0): (4 * math.exp(-t / 2) - math.exp(-t)) / 6,
    }
    for slopes, tail in tails.items():
        assert log_laplace_tail(np.array(slopes), t) == pytest.approx(math.log(tail), abs=1e-8)
        assert log_laplace_tail(np.array(slopes), -t) == pytest.approx(math.log1p(-tail), abs=1e-8)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in NEAR_COPIES)) for x in MECHANISMS]
)
def test_the_verdict_is_right_and_the_numpy_version_agrees(name):
    found, rng, runs = MECHANISMS[name], np.random.default_rng(0), 100_000
    (result,) = check(found.function.__globals__[name], samples=1_000_000).results
    assert result.verdict == ("violated" if name in BROKEN else "not_refuted")
    assert result.lower <= float(PUBLISHED[name][0].removeprefix("≤ ").replace("∞", "inf"))

    a = np.array(result.witness.a)
    theirs = SAMPLERS[name](a, rng, runs)
    with jax.enable_x64(True):
        ours = CompiledRunner(expand([found], {})[0].setting).run(a, 0, runs)[1:].T
    error = 6 * theirs.std(axis=0) * np.sqrt(2 / runs) + 1e-3
    assert np.all(np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) <= error)
    stated, sampler = result.witness.probability_a, sampler_for(name, result.witness.event)
    assert in_event(result.witness.event, sampler(a, rng, runs)).mean() == pytest.approx(
        stated, abs=0.04 * stated**0.5 + 1e-4
    )
    if "tilt" in result.witness:
        log_a, log_b = (
            log_probability(sampler, np.array(x), result.witness.event)
            for x in (a, result.witness.b)
        )
        assert result.lower <= log_a - log_b
        assert math.log(result.witness.probability_b) == pytest.approx(log_b, abs=0.1)
