"""Bounds the loss from the ranks of membership scores, which a job run elsewhere gave.

Everything here reads `ranked`, which says for each row, by falling score, whether it is a member.
"""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from auditor.core.error_budget import ErrorBudget
from auditor.spec.claims import Claim
from auditor.stats.one_run import Tally, largest_loss_where
from auditor.stats.roc import Cut, cut_p_value

# Scores are sometimes given the wrong way round, as losses are. This share of the error rate is for
# that, and this share of each direction's is for the threshold that guesses every row.
_REVERSED_SHARE, _MIDDLE_SHARE = 0.02, 0.3
# One threshold lets through about this many times as much as the one before.
_STEP = 1.25
_tests = lru_cache(maxsize=64)(lambda claim, loss: claim._guess_tests(loss))
_curve = lru_cache(maxsize=64)(lambda claim, loss: claim._trade_off(loss))


class Attack(NamedTuple):
    """An attack is a way to guess membership, with what it achieved on these scores."""

    description: str
    # This tells whether the outcome is too good for a mechanism with this loss.
    exceeds: Callable[[Claim, float], bool]
    # These are the frequencies of the event that it tests, on the likelier side and on the other.
    frequencies: tuple[float, float]


def attacks_on(ranked: np.ndarray, errors: ErrorBudget, *, is_one_run: bool) -> list[Attack]:
    """Try thresholds whose ranks depend only on the numbers of rows.

    Guarantee: finite-sample. By a union bound, any of them exceeds the true loss, in any notions,
    with at most the probability of `errors`.
    Assumes: ties were broken at random. The members' scores are independent draws from one law and
    the others' from a neighbour's. Or, for one run, a fair coin chose each row, and the scores
    depend on the coins through the release alone.
    Source: the tests in `stats.roc` and `stats.one_run`.
    """
    plan = _in_one_run if is_one_run else _on_independent_rows
    usual = errors.take(1 - _REVERSED_SHARE, "members that score high")
    reverse = errors.take(_REVERSED_SHARE, "members that score low")
    return [
        *plan(ranked, usual, "highest", "lowest"),
        *plan(ranked[::-1], reverse, "lowest", "highest"),
    ]


def best_of(attacks: list[Attack], claim: Claim) -> tuple[float, Attack]:
    """Return the highest loss that any attack shows, and that attack. If none does, the first."""
    lower, best = 0.0, attacks[0]
    for attack in attacks:
        # Most attacks cannot beat the best so far, which takes one test to see.
        if claim._loss_of_event(*attack.frequencies) > lower and attack.exceeds(claim, lower):
            shown = loss_shown(attack, claim)
            if shown > lower:
                lower, best = shown, attack
    return lower, best


def loss_shown(attack: Attack, claim: Claim) -> float:
    return largest_loss_where(lambda loss: attack.exceeds(claim, loss), 1e-5)


def _on_independent_rows(
    ranked: np.ndarray, errors: ErrorBudget, top: str, bottom: str
) -> Iterator[Attack]:
    def attack(is_hit: np.ndarray, rows: int, rate: float, words: tuple[str, str, str]) -> Attack:
        positives, hits = int(is_hit.sum()), int(is_hit[:rows].sum())
        cut = Cut(positives, is_hit.size - positives, hits, rows - hits)
        end, one, other = words
        return Attack(
            f"the {end} {rows:,} scores are of {hits:,} of the {positives:,} {one}, and "
            f"{cut.false:,} of the {cut.negatives:,} {other}",
            lambda claim, loss: cut_p_value(cut, _curve(claim, loss)) <= rate,
            (hits / positives, cut.false / cut.negatives),
        )

    ends = (ranked, (top, "members", "others")), (~ranked[::-1], (bottom, "others", "members"))
    rate = errors.take(_MIDDLE_SHARE, "the middle threshold").spend()
    yield attack(ranked, int(ranked.sum()), rate, ends[0][1])
    for (is_hit, words), part in zip(ends, errors.split(2, "one end"), strict=True):
        misses = np.flatnonzero(~is_hit)
        places = misses[_counts(misses.size // 2 + 1) - 1].tolist()
        rate = part.spend(len(places))
        yield from (attack(is_hit, rows, rate, words) for rows in places)


def _in_one_run(ranked: np.ndarray, errors: ErrorBudget, top: str, bottom: str) -> Iterator[Attack]:
    rows, half = ranked.size, ranked.size // 2
    right = [np.append(0, end.cumsum()) for end in (ranked, ~ranked[::-1])]

    def attack(high: int, low: int, rate: float) -> Attack:
        tally = Tally(rows, high + low, int(right[0][high] + right[1][low]), rate)
        guessed = [f"the {top} {high:,} scores are of members"] * (high > 0)
        guessed += [f"the {bottom} {low:,} {'' if high else 'scores '}are of others"] * (low > 0)
        return Attack(
            f"{tally.correct:,} of {tally.guesses:,} guesses are right: that "
            + ", and that ".join(guessed),
            lambda claim, loss: any(test(tally) for test in _tests(claim, loss).values()),
            (tally.correct / rows, (tally.guesses - tally.correct) / rows),
        )

    yield attack(rows - half, half, errors.take(_MIDDLE_SHARE, "the middle threshold").spend())
    # A few guesses show nothing, even if all are right.
    counts = [count for count in _counts(half).tolist() if count >= min(half, 8)]
    # A leak may show at one end alone, as when a record is seldom sampled.
    for share, high, low in (0.2, 1, 1), (0.45, 1, 0), (0.05, 0, 1):
        rate = errors.take(share, "other thresholds").spend(len(counts))
        yield from (attack(high * count, low * count, rate) for count in counts[::-1])


def _counts(most: int) -> np.ndarray:
    steps = math.ceil(math.log(most, _STEP)) + 1
    return np.unique(np.geomspace(1, most, steps).round().astype(int))
