"""On mechanisms with a known loss, bounds may fail no more often than the confidence allows."""

import math

import jax
import jax.numpy as jnp
import pytest
from support import LAPLACE_KL, ONE_BIT, UNIT, coin, laplace, runner_of

from auditor import ApproxDP, Integer, KLPrivacy, PureDP, Records, check, mechanism

SEEDS, CONFIDENCE = 100, 0.9
BITS = Records(Integer(0, 1), n=2)


def noisy_sum(data):
    return data.sum() + laplace()


def randomized_response(data):
    return jnp.where(coin(0.75), data[0], 1 - data[0])


def subsampled(data):
    return (data * coin(0.5, data.shape)).sum() + laplace()


@pytest.mark.parametrize(
    ("model", "claim", "domain", "method"),
    [
        (noisy_sum, PureDP(1), UNIT, "auto"),
        (noisy_sum, KLPrivacy(LAPLACE_KL), BITS, "counts"),
        # For Laplace noise, delta = 1 - exp((epsilon - 1) / 2).
        (noisy_sum, ApproxDP(1 + 2 * math.log(0.9), 0.1), BITS, "trace"),
        (randomized_response, PureDP(math.log(3)), ONE_BIT, "counts"),
        (subsampled, PureDP(math.log(1 + 0.5 * (math.e - 1))), BITS, "auto"),
    ],
    ids=lambda value: getattr(
        value, "__name__", value if isinstance(value, str) else type(value).__name__
    ),
)
def test_lower_exceeds_the_truth_no_more_often_than_allowed(
    model, claim, domain, method, monkeypatch
):
    # The search would spend half of its time mutating the few pairs that it has already tried.
    monkeypatch.setattr("auditor.search.pairs._MOST_REPEATS", 10)
    # All of a domain's datasets have one shape here, so one trace serves every seed.
    with jax.enable_x64(True):
        program = runner_of(model, domain).typical_program
    monkeypatch.setattr("auditor.backends.compiled.trace", lambda *_: program)
    tight, truth = mechanism(claim=claim, data=domain)(model), claim.epsilon
    lowers = [
        check(tight, seed=seed, confidence=CONFIDENCE, samples=20_000, method=method)
        .results[0]
        .lower
        for seed in range(SEEDS)
    ]
    assert sum(lower > truth for lower in lowers) <= (1 - CONFIDENCE) * SEEDS
    # A bound of 0 would be sound too.
    assert sorted(lowers)[SEEDS // 2] > 0.5 * truth
