"""A loss as a person reads it: a rounded bound, or words where a figure would mislead."""

import math
import re
from collections.abc import Iterable
from decimal import ROUND_FLOOR, Context, Decimal

UNBOUNDED, OVER_A_MILLION = "looks unbounded", "over a million"
# Past this, a figure says where the search or the floats gave out, and nothing of the mechanism.
_VAST = 1e6
_IMMODEST = 100.0
_GROWING = re.compile(r"\b(keeps|still) growing\b")


def is_growing(notes: Iterable[str]) -> bool:
    """Whether a method noted that the loss was still rising where it stopped looking."""
    return any(map(_GROWING.search, notes))


def in_words(value: float, notes: Iterable[str] = (), claimed: float = math.inf) -> str | None:
    """What stands in place of a finite figure that is still growing or vast. None for any other.

    Beside a claim that is itself vast, the figure is needed to tell on which side it lies.
    """
    if not 0 < value < math.inf:
        return None
    if is_growing(notes):
        return UNBOUNDED
    return OVER_A_MILLION if value > _VAST and not _VAST <= claimed < math.inf else None


def format_bound(value: float, claimed: float, rounding: str) -> str:
    """As `format_figure`, but in words if it is vast."""
    return in_words(value, claimed=claimed) or format_figure(value, claimed, rounding)


def format_figure(value: float, claimed: float, rounding: str) -> str:
    """Rounded outwards, with enough digits to tell on which side of the claim it lies."""
    if math.isinf(value):
        return "∞"
    for digits in range(4, 12):
        shown = float(Context(digits, rounding).create_decimal(Decimal(value)))
        if (shown > claimed) == (value > claimed):
            break
    return f"{shown:.12g}" if abs(shown) < _VAST else f"{shown:.{digits}g}"


def at_least(lower: float, notes: Iterable[str] = (), claimed: float = math.inf) -> str:
    """A lower bound, to follow the loss's name: "≥ 1.5", "is over a million" and so on."""
    figure, words = format_bound(lower, claimed, ROUND_FLOOR), in_words(lower, notes, claimed)
    if words == UNBOUNDED:
        reached = "past a million" if figure == OVER_A_MILLION else f"at {figure}"
        return f"{UNBOUNDED}: still growing {reached}"
    if words:
        return f"is {words}"
    return "= ∞" if math.isinf(lower) else f"≥ {figure}"


def notes_on_pairs(value: float, notes: list[str]) -> list[str]:
    """The notes that hold for a quantile over many pairs, of which only some may be growing.

    A modest figure may be that of a pair that is not.
    """
    return notes if value > _IMMODEST else []
