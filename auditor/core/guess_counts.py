"""Plans a one-run audit, by fixing the numbers of guesses before any coin is tossed."""

import math
from functools import partial

import numpy as np

from auditor.core.error_budget import ErrorBudget
from auditor.spec.claims import ABSOLUTE_SLACK, RELATIVE_SLACK, Claim
from auditor.spec.datasets import MAX_DATASET_NUMBERS
from auditor.stats.one_run import Tally, gaussian_accuracy, largest_loss_where

# The number of guesses that is forecast to be best gets this share of the error rate. The rest goes
# to other numbers, in case the mechanism is unlike the forecast.
_FORECAST_SHARE = 0.9
_LEAST_OTHER_GUESSES = 16
_CONFIDENCES = (0.99, 0.95, 0.9, 0.8, 0.5)


def planned_tallies(claim: Claim, canaries: int, errors: ErrorBudget) -> list[Tally]:
    """Return one tally for each test, with every guess right. The forecast one comes first.

    Guarantee: their error rates add up to at most that of `errors`, so a union bound covers them.
    """
    own_rate = errors.take(_FORECAST_SHARE, "the forecast number of guesses").spend()
    counts = np.unique(np.geomspace(1, canaries, 6 * canaries.bit_length()).round().astype(int))
    perfect = [Tally(canaries, count, count, own_rate) for count in counts.tolist()[::-1]]
    best = _forecast(claim, _refuting(claim, perfect) or perfect)
    halvings = (canaries >> shift for shift in range(canaries.bit_length()))
    others = [count for count in halvings if count >= _LEAST_OTHER_GUESSES]
    rate = errors.take(errors.share_left, "other numbers of guesses").spend(max(len(others), 1))
    return [best, *(Tally(canaries, n, n, rate) for n in others)]


def least_to_refute(claim: Claim, canaries: int, error_rate: float) -> int | None:
    """Return about the least number of canaries, up to this many, that could refute the claim."""
    counts = np.geomspace(1, canaries, 3 * canaries.bit_length()).round().astype(int).tolist()
    return next((count for count in counts if _can_refute(claim, count, error_rate)), None)


def shortfall(claim: Claim, canaries: int, errors: ErrorBudget) -> str | None:
    """Explain why no guesses could refute the claim, and what would. Return None if some could."""
    error_rate = errors.rate
    can_refute = partial(_can_refute, claim)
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


def _can_refute(claim: Claim, canaries: int, error_rate: float) -> bool:
    perfect = Tally(canaries, canaries, canaries, _FORECAST_SHARE * error_rate)
    return bool(_refuting(claim, [perfect]))


def _refuting(claim: Claim, tallies: list[Tally]) -> list[Tally]:
    """Keep the tallies that would refute the claim, with room to spare for its slack."""
    tests = claim._guess_tests(claim._claimed * (1 + 10 * RELATIVE_SLACK) + 10 * ABSOLUTE_SLACK)
    return [tally for tally in tallies if any(test(tally) for test in tests.values())]


def _forecast(claim: Claim, tallies: list[Tally]) -> Tally:
    """Choose the tally with the best expected bound, for a mechanism that just meets the claim.

    That mechanism adds Gaussian noise, or Laplace noise if no Gaussian noise meets the claim. The
    tallies must be in falling order of their guesses.
    """
    if math.isinf(claim._of_gaussian(1.0)):
        # Under Laplace noise, half of the guesses are as sure as any can be.
        return min(tallies, key=lambda tally: abs(2 * tally.guesses - tally.canaries))
    mu = largest_loss_where(lambda mu: claim._of_gaussian(mu) <= claim._claimed)
    likely = [
        t._replace(correct=round(t.guesses * gaussian_accuracy(mu, t.guesses / t.canaries)))
        for t in tallies
    ]

    def first_above(loss: float) -> Tally | None:
        test = next(iter(claim._guess_tests(loss).values()))
        return next((t for t, typical in zip(tallies, likely, strict=True) if test(typical)), None)

    bound = largest_loss_where(lambda loss: first_above(loss) is not None, 1e-4)
    return (first_above(bound) if bound else None) or tallies[0]
