"""Formats a privacy loss as a rounded bound, or in words where a number would mislead."""

import math
import re
from collections.abc import Iterable
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

UNBOUNDED, OVER_A_MILLION = "looks unbounded", "over a million"
# Past this, a number shows where the search or the floats gave out, and not the true loss.
_HUGE = 1e6
_LARGE = 100.0
_GROWING = re.compile(r"\b(keeps|still) growing\b")


def is_growing(notes: Iterable[str]) -> bool:
    """Return whether a method noted that the loss was still rising where it stopped looking."""
    return any(map(_GROWING.search, notes))


def in_words(value: float, notes: Iterable[str] = (), claimed: float = math.inf) -> str | None:
    """Return the words that replace a finite loss that is huge or still growing, or else None.

    If the claim is huge too, a huge loss keeps its number, to show on which side it lies.
    """
    if not 0 < value < math.inf:
        return None
    if is_growing(notes):
        return UNBOUNDED
    return OVER_A_MILLION if value > _HUGE and not _HUGE <= claimed < math.inf else None


def format_bound(value: float, claimed: float, rounding: str) -> str:
    """Format a bound as `format_figure` does, but in words if it is huge."""
    return in_words(value, claimed=claimed) or format_figure(value, claimed, rounding)


def format_figure(value: float, claimed: float, rounding: str) -> str:
    """Round in the given direction, to enough digits to stay on the same side of the claim."""
    if math.isinf(value):
        return "∞"
    for digits in range(4, 12):
        shown = float(Context(digits, rounding).create_decimal(Decimal(value)))
        if (shown > claimed) == (value > claimed):
            break
    return f"{shown:.12g}" if abs(shown) < _HUGE else f"{shown:.{digits}g}"


def at_least(lower: float, notes: Iterable[str] = (), claimed: float = math.inf) -> str:
    """Format a lower bound to follow the loss's name, as in "≥ 1.5" or "is over a million"."""
    figure, words = format_bound(lower, claimed, ROUND_FLOOR), in_words(lower, notes, claimed)
    if words == UNBOUNDED:
        reached = "past a million" if figure == OVER_A_MILLION else f"at {figure}"
        return f"{UNBOUNDED}: still growing {reached}"
    if words:
        return f"is {words}"
    return "= ∞" if math.isinf(lower) else f"≥ {figure}"


def notes_on_pairs(value: float, notes: list[str]) -> list[str]:
    """Return the notes that apply to a quantile over many pairs.

    Only some pairs' losses may be growing, and a small quantile may come from one that is not.
    """
    return notes if value > _LARGE else []


def format_proved(bound: float, claimed: float = math.inf) -> str:
    """Round a proved bound up, but not for an excess that is within the slack of a claim."""
    return f"{float(format_figure(bound * (1 - 1e-6), claimed, ROUND_CEILING)):.12g}"
