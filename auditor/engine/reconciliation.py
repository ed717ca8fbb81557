"""Carries bounds between the rows of a comparison, so that no two contradict each other.

Each variant of privacy is measured by itself, and one may be measured far better than another that
it is known not to exceed. A theorem "A ≤ f(B)" then turns a lower bound on A into one on B, and an
upper bound on B into one on A.
"""

import itertools
import math
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from auditor.report.columns import LEAVE_ONE_OUT, is_exact, label_of, upper_limit, words_for
from auditor.report.losses import UNBOUNDED, is_growing
from auditor.report.model import Fields

# A theorem's function is raised by this share, which covers its own rounding.
_ROUNDING = 1e-12
# Bounds that differ by less than this share are the same figure, rounded in two ways.
_NEGLIGIBLE = 1e-6
# These fields say how a lower bound was shown, and so they travel with it.
_GROUNDS = ("method", "guarantee", "diagnostics")
_CARRIED = "its {} bound follows from what was shown for "


class _Theorem(NamedTuple):
    """The row `lesser` is at most `ceiling` of the row `greater`. The ceiling never falls."""

    lesser: str
    greater: str
    ceiling: Callable[[float], float]

    def most(self, greater: float) -> float:
        return self.ceiling(greater) * (1 + _ROUNDING)

    def least(self, lesser: float) -> float:
        """Return a lower bound on the greater row, by bisection over the floats in their order."""
        floats = range(int(np.float64(sys.float_info.max / 2).view(np.int64)))

        def value(bits: int) -> float:
            return float(np.int64(bits).view(np.float64))

        first = bisect_left(floats, lesser, key=lambda bits: self.most(value(bits)))
        return math.inf if first == len(floats) else value(max(first - 1, 0))


def _theorems(delta: float) -> Iterator[_Theorem]:
    """List the relations between variants that have the same neighbours."""
    spreads = "random_replacement", "worst_replacement"
    for lesser in ("approx_dp", "personal_dp", "random_dp", *spreads):
        yield _Theorem(lesser, "pure_dp", float)
    yield _Theorem("on_average_kl", "kl", float)
    if delta == 0:
        yield _Theorem("pure_dp", "approx_dp", float)
    # Randomized response, which with chance δ tells the truth outright, attains these three.
    yield _Theorem("kl", "pure_dp", lambda epsilon: epsilon * math.tanh(epsilon / 2))
    yield _Theorem("tv", "pure_dp", lambda epsilon: math.tanh(epsilon / 2))
    yield _Theorem("tv", "approx_dp", lambda epsilon: delta + (1 - delta) * math.tanh(epsilon / 2))
    # These are the inequalities of Pinsker, and of Bretagnolle and Huber.
    yield _Theorem("tv", "kl", lambda kl: math.sqrt(min(kl / 2, -math.expm1(-kl))))
    yield _Theorem("approx_dp", "tv", lambda tv: 0.0 if tv <= delta else math.inf)
    # This follows from two others, but the row that links them may not have been measured.
    yield _Theorem("on_average_kl", "pure_dp", lambda epsilon: epsilon * math.tanh(epsilon / 2))


def reconciled(
    entries: Mapping[str, Fields], neighbours: Mapping[str, str], delta: float
) -> Fields:
    """Return a column's entries, each with the best bounds that any of them implies.

    `neighbours` names the relation that each was measured under. Nothing passes between two
    relations, since typical pairs are replacements even where the domain's pairs are not.

    Guarantee: if all the given bounds hold, so do those returned. They already hold together at the
    report's confidence, so carrying spends no error rate. A carried lower bound takes the guarantee
    of its source. Only exact upper bounds are carried. If two given bounds conflict, the one that
    is not exact is weakened, which cannot make it false.
    Assumes: each relation is symmetric, and the population lies inside the domain.
    Source: Kairouz, Oh and Viswanath (2015) for the extreme pair of distributions under (ε, δ).
    """
    # An unreliable entry is unavailable too, and its figures are no bounds.
    known = {name: entry for name, entry in entries.items() if "unavailable" not in entry}
    rows = {name: Fields(entry) for name, entry in known.items() if "lower" in entry}
    # Figures from the user's own dataset are confidential, and stay in their row. So does each
    # person's KL, whose pairs are removals whatever the domain's are.
    sources = rows | {
        name: Fields(entry, lower=entry.maximum_lower, upper=None, scope="population", witness=None)
        for name, entry in known.items()
        if "maximum_lower" in entry and entry.source == "population" and name != LEAVE_ONE_OUT
    }
    theorems = [
        each
        for each in _theorems(delta)
        if each.lesser in sources
        and each.greater in rows
        and neighbours[each.lesser] == neighbours[each.greater]
    ]
    # No chain of theorems that gains anything visits a row twice.
    passes = list(itertools.chain(*[theorems] * len(rows)))
    for theorem in passes:
        _carry_upper(theorem, rows[theorem.greater], sources[theorem.lesser])
    for theorem in passes:
        _carry_lower(theorem, sources[theorem.lesser], rows[theorem.greater])
    return Fields({**entries, **{name: _finished(row) for name, row in rows.items()}})


def raised_by_witnesses(personal: Fields, others: dict[str, Fields], delta: float) -> Fields:
    """Raise one person's ε to what is shown by other rows, whose witnesses change that person.

    Guarantee: it is that of `reconciled`, since the theorems hold pair by pair.
    """
    if "lower" not in personal:
        return personal
    row = Fields(personal)
    for theorem in (_Theorem("pure_dp", "pure_dp", float), *_theorems(delta)):
        if theorem.greater == "pure_dp" and "lower" in others.get(theorem.lesser, ()):
            _carry_lower(theorem, others[theorem.lesser], row)
    return _finished(row)


def raised_by_curves(approximate: Fields, others: Iterable[tuple[str, Fields, float]]) -> Fields:
    """Raise approximate ε to what other rows' witnesses show at its δ, which is given with each.

    Guarantee: it is that of `reconciled`, since a witness's curve holds together with its bound.
    """
    row = Fields(approximate)
    for name, entry, epsilon in others:
        if "lower" in row and "lower" in entry:
            notes = [note for note in entry.notes if not is_growing([note])]
            source = Fields(entry, lower=epsilon, notes=notes)
            _carry_lower(_Theorem(name, "approx_dp", float), source, row)
    return row


def _exceeds(value: float, other: float) -> bool:
    return value > other * (1 + _NEGLIGIBLE)


def _exact_upper(row: Fields) -> float:
    return upper_limit(row) if row.guarantee == "exact" or "upper_from" in row else math.inf


def _carry_upper(theorem: _Theorem, source: Fields, row: Fields) -> None:
    if (known := _exact_upper(source)) == math.inf:
        return
    upper, origin = theorem.most(known), source.get("upper_from", theorem.greater)
    if is_exact(row) and row.guarantee == "exact":
        return
    if _exceeds(upper_limit(row), upper):
        scope = "population" if row.scope == "population" else "domain"
        row.update(upper=upper, upper_from=origin, scope=scope)
    if _exceeds(row.lower, upper):
        note = f"its lower bound was cut back to what the exact {label_of(origin)} allows"
        row.update(lower=upper, notes=[*row.notes, note])


def _carry_lower(theorem: _Theorem, source: Fields, row: Fields) -> None:
    lower = theorem.least(source.lower)
    if is_exact(row) or not _exceeds(lower, row.lower):
        return
    # A loss that looks unbounded makes this one look so too, unless the theorem caps it.
    grows = words_for(source) == UNBOUNDED and theorem.least(sys.float_info.max / 4) > 1e300
    notes = [note for note in source.notes if grows or not is_growing([note])]
    notes = [note for note in (*row.notes, *notes) if not note.startswith(_CARRIED.format("lower"))]
    if row.scope == "witness":  # Its estimate and its upper limit were of its own witness.
        row.update(estimate=lower, upper=None)
    row.update({name: source[name] for name in _GROUNDS}, lower=lower, biased_low=True)
    row.update(
        lower_from=source.get("lower_from", theorem.lesser),
        # The source's pair has this loss too, but its interval is in the source's units.
        witness=source.witness and Fields(source.witness, interval=None),
        notes=notes,
    )


def _finished(row: Fields) -> Fields:
    """Put the estimate between the limits, and say where any carried bound came from."""
    notes = list(row.notes)
    if row.upper is not None and row.upper < row.lower:
        if _exceeds(row.lower, row.upper):
            notes.append("its upper limit fell under its lower bound, and was withdrawn")
        row["upper"] = None if _exceeds(row.lower, row.upper) else row.lower
    if row.estimate is not None:
        highest = math.inf if row.upper is None else row.upper
        row["estimate"] = min(max(row.estimate, row.lower), highest)
    for side in ("lower", "upper"):
        if origin := row.get(f"{side}_from"):
            notes.append(_CARRIED.format(side) + label_of(origin))
    return Fields(row, notes=list(dict.fromkeys(notes)))
