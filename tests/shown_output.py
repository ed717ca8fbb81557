"""Whether the output that the manual shows is what a command printed."""

import math
import re

_NUMBER = re.compile(r"(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)")
_SECONDS = re.compile(r"\d[\d.,]* s\b")
# Other versions of JAX and SciPy round differently, and a search can then take another turn.
_TOLERANCE = 0.02


def shows_text(shown, printed):
    """A line `...` stands for any lines. Spacing and seconds are not compared."""
    return _lines_match(_lines(shown), _lines(printed))


def shows_data(shown, printed):
    """Keys may be left out."""
    if isinstance(shown, dict) and isinstance(printed, dict):
        return all(key in printed and shows_data(shown[key], printed[key]) for key in shown)
    if isinstance(shown, list) and isinstance(printed, list):
        return len(shown) == len(printed) and all(map(shows_data, shown, printed))
    if isinstance(shown, float) and isinstance(printed, float):
        return math.isclose(shown, printed, rel_tol=_TOLERANCE)
    return shown == printed


def _lines(text):
    lines = (" ".join(line.split()) for line in _SECONDS.sub("s", text).splitlines())
    return [_words_and_numbers(line) for line in lines if line]


def _words_and_numbers(line):
    parts = _NUMBER.split(line)
    return [float(part.replace(",", "")) if k % 2 else part for k, part in enumerate(parts)]


def _lines_match(shown, printed):
    if not shown:
        return not printed
    if shown[0] == ["..."]:
        return any(_lines_match(shown[1:], printed[k:]) for k in range(len(printed) + 1))
    return shows_data(shown[:1], printed[:1]) and _lines_match(shown[1:], printed[1:])
