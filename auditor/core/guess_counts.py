"""Fixes how many coins to guess before any is tossed, and tells when no number would do."""

import math

import numpy as np

from auditor.core.error_budget import ErrorBudget
from auditor.spec.claims import ABSOLUTE_SLACK, RELATIVE_SLACK, Claim
from auditor.spec.datasets import MAX_DATASET_NUMBERS
from auditor.stats.one_run import Tally, gaussian_accuracy, highest

# Of the error rate. The rest goes to other numbers, for a mechanism that is unlike the forecast.
_FORECAST_SHARE = 0.9
_LEAST_OTHER_GUESSES = 16
_CONFIDENCES = (0.99, 0.95, 0.9, 0.8, 0.5)


def planned_tallies(claim: Claim, canaries: int, errors: ErrorBudget) -> list[Tally]:
    """Plan the tests, each as if every guess were right. The forecast's comes first."""
    own_rate = errors.take(_FORECAST_SHARE, "the forecast number of guesses").spend()
    counts = np.unique(np.geomspace(1, canaries, 6 * canaries.bit_length()).round().astype(int))
    perfect = [Tally(canaries, count, count, own_rate) for count in counts.tolist()[::-1]]
    best = _forecast(claim, _refuting(claim, perfect) or perfect)
    halvings = (canaries >> shift for shift in range(canaries.bit_length()))
    others = [count for count in halvings if count >= _LEAST_OTHER_GUESSES]
    rate = errors.take(errors.share_left, "other numbers of guesses").spend(max(len(others), 1))
    return [best, *(Tally(canaries, n, n, rate) for n in others)]


def _refuting(claim: Claim, tallies: list[Tally]) -> list[Tally]:
    tests = claim._guess_tests(claim._claimed * (1 + 10 * RELATIVE_SLACK) + 10 * ABSOLUTE_SLACK)
    return [tally for tally in tallies if any(test(tally) for test in tests.values())]


def _forecast(claim: Claim, falling: list[Tally]) -> Tally:
    """The best for the Gaussian mechanism that just meets the claim, if one does."""
    if math.isinf(claim._of_gaussian(1.0)):
        # Under Laplace noise, half of the guesses are as sure as any can be.
        return min(falling, key=lambda tally: abs(2 * tally.guesses - tally.canaries))
    mu = highest(lambda mu: claim._of_gaussian(mu) <= claim._claimed)
    likely = [
        t._replace(correct=round(t.guesses * gaussian_accuracy(mu, t.guesses / t.canaries)))
        for t in falling
    ]

    def first_above(loss: float) -> Tally | None:
        test = next(iter(claim._guess_tests(loss).values()))
        return next((t for t, typical in zip(falling, likely, strict=True) if test(typical)), None)

    bound = highest(lambda loss: first_above(loss) is not None, 1e-4)
    return (first_above(bound) if bound else None) or falling[0]


def shortfall(claim: Claim, canaries: int, errors: ErrorBudget) -> str | None:
    """Say why no guesses could refute the claim, and what would. Give None if some could."""
    error_rate = errors.rate

    def can_refute(count: int, rate: float) -> bool:
        return bool(_refuting(claim, [Tally(count, count, count, _FORECAST_SHARE * rate)]))

    if can_refute(canaries, error_rate):
        return None
    rate = f"this result's error rate of {error_rate:.3g}"
    if can_refute(MAX_DATASET_NUMBERS, error_rate):
        cause = (
            f"the dataset and the release have room for {canaries:,} "
            f"{'canary' if canaries == 1 else 'canaries'}, which is too few for {rate}"
        )
    elif claim._delta >= _FORECAST_SHARE * error_rate:
        cause = f"δ = {claim._delta:g} alone uses up {rate}"
    else:
        cause = f"the claim lets a mechanism give nearly all away, more often than {rate}"
    working = (
        each for each in _CONFIDENCES if can_refute(canaries, (1 - each) * errors.share_of_run)
    )
    confidence = next(working, None)
    fix = (
        f"--confidence {confidence} would work"
        if confidence
        else "No usable confidence would do: audit a larger instance, or leave the method out"
    )
    return f"even if every guess were right, one run could not refute the claim: {cause}. {fix}"
