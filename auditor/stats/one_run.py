"""Tests a privacy claim, from guesses at the fair coins that chose one run's dataset.

Every test here says whether so many right guesses have probability at most `error_rate`, for all
mechanisms that meet a claim. Such statements are about one tail of one count, so any number of them
on the same tally, at any claims, fail together with at most that probability.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# A trade-off curve maps P(S) to the least Q(S) that a claim allows. It may err low.
Curve = Callable[[float], float]

_MOST_LOSS = 1e4
_LEAST_LOSS = 1e-9


class Tally(NamedTuple):
    """A tally counts a one-run audit's guesses, and holds the error rate of the test on them."""

    canaries: int
    guesses: int
    correct: int
    error_rate: float


def binomial_p_value(tally: Tally, epsilon: float, delta: float) -> float:
    """Bound from above the chance of so many right guesses, under (epsilon, delta)-DP.

    Guarantee: holds at any number of canaries. With delta = 0, randomized response attains it.
    Assumes: fair, independent coins, each of whose flips gives a neighbour; guesses that depend on
    the coins through the release alone; and a number of guesses that was fixed beforehand.
    Source: Steinke, Nasr and Jagielski (2023).
    """
    from scipy.special import betainc, gammaln, log_expit  # A lazy import speeds up --help.

    canaries, guesses, correct, _ = tally
    if correct == 0:
        return 1.0
    log_right, log_wrong = log_expit(epsilon), log_expit(-epsilon)
    tail = float(betainc(correct, guesses - correct + 1, math.exp(log_right)))
    if delta == 0:
        return tail
    mean = guesses * math.exp(log_right)
    lowest = max(0, int(min(mean - 4 * math.sqrt(mean * math.exp(log_wrong)), correct) - 2))
    hits = np.arange(correct - 1, lowest - 1, -1)
    log_ways = gammaln(guesses + 1) - gammaln(hits + 1) - gammaln(guesses - hits + 1)
    within = np.exp(log_ways + hits * log_right + (guesses - hits) * log_wrong).cumsum()
    within[-1] = max(within[-1], 1 - tail)  # It stands for all lower counts too.
    return tail + 2 * canaries * delta * float((within / (correct - hits)).max())


def breaks_curve(tally: Tally, curve: Curve) -> bool:
    """Test whether so many right guesses are too unlikely under a trade-off curve.

    Pick a canary at random. Flipping its coin turns "it is guessed right, and k or more others are"
    into "it is guessed wrong, and k or more others are", so the curve bounds the second chance by
    the first. Suppose that the count seen had probability `error_rate`. Then each lower count needs
    some probability too, and the supposition fails if these add up to more than 1.

    Guarantee: true with probability at most `error_rate` if the mechanism meets the curve.
    Assumes: as `binomial_p_value`, and that `curve` lies under a convex one that the claim implies.
    Source: Mahloujifar, Melis and Chaudhuri (2024).
    """
    canaries, guesses, correct, mass = tally
    # These are the chances that the canary is guessed right, or wrong, and that `count` or more
    # guesses are right.
    right, wrong = mass * correct / canaries, mass * (guesses - correct) / canaries
    for count in range(correct - 1, -1, -1):
        missing = curve(min(right, 1 - 1e-12)) - wrong
        if missing <= 1e-12 * wrong:
            return False
        wrong += missing
        right += missing * count / (guesses - count)
        if right + wrong > guesses / canaries * (1 + 1e-9):
            return True
    return False


def implied_curve(is_excluded: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Curve:
    """Return the trade-off curve that a bound on a divergence implies.

    `is_excluded` says which pairs of laws on two cells, given as log masses, break that bound.

    Guarantee: it errs low. The pairs that are allowed form a convex set, so the least Q(S) / P(S)
    rises with P(S), and it is read at the point of a grid just below P(S).
    Assumes: merging outputs cannot raise the divergence, and `is_excluded` excludes no more than
    the bound does.
    """

    def law(log_odds: np.ndarray) -> np.ndarray:
        return -np.logaddexp(0, np.stack([-log_odds, log_odds], axis=-1))

    log_odds = np.concatenate([np.arange(-40, -12, 0.5), np.arange(-12, 4, 0.04), np.arange(4, 20)])
    log_p = law(log_odds)
    excluded, allowed = np.full(log_odds.size, math.log(700)), np.full(log_odds.size, -20.0)
    is_found = np.zeros(log_odds.size, bool)
    for _ in range(16):  # Bisect on the logarithm of the fall in log odds.
        middle = (excluded + allowed) / 2
        log_q = law(log_odds - np.exp(middle))
        is_out = is_excluded(log_p, log_q) | is_excluded(log_q, log_p)
        excluded, allowed = np.where(is_out, middle, excluded), np.where(is_out, allowed, middle)
        is_found |= is_out
    ratios = np.where(is_found, np.exp(law(log_odds - np.exp(excluded)) - log_p)[:, 0], 0.0)
    points, slopes = np.exp(log_p[:, 0]).tolist(), [0.0, *ratios.tolist()]
    return lambda p: p * slopes[bisect_right(points, p)]


def largest_loss_where(holds: Callable[[float], bool], precision: float = 1e-6) -> float:
    """Bisect for the largest loss at which `holds` is true. It held at any result but 0."""
    low, high = _LEAST_LOSS, _MOST_LOSS
    if not holds(low):
        return 0.0
    while high > low * (1 + precision):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def gaussian_accuracy(mu: float, share: float) -> float:
    """Return the accuracy of the surest `share` of guesses at coins that shift N(0, 1) by mu.

    It only plans an audit, so no guarantee rests on it.
    """
    from scipy.optimize import brentq
    from scipy.special import ndtr

    def guessed(threshold: float) -> float:
        return float(ndtr(mu / 2 - threshold) + ndtr(-mu / 2 - threshold))

    threshold = brentq(lambda t: guessed(t) - share, -1, mu / 2 + 10)
    return float(ndtr(mu / 2 - threshold)) / guessed(threshold)
