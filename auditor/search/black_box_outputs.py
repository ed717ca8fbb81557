"""Ranks and cuts up the outputs of a black box, whose keys, strings or shapes may vary."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from auditor.core.events import Axis, Feature
from auditor.core.releases import FORM_ROW, FORMS_BY_CODE, Form
from auditor.core.rounding import Rounding
from auditor.search.partitions import fine_axis, halves, movement, partitions

_COMMON_FORMS, _MOST_VALUES = 8, 1000

_FEW_FORMS, _MOST_RUNS = 48, 4000
_MOST_COMPARED, _CHOSEN = 32, 3


def distance(on_a: np.ndarray, on_b: np.ndarray, rounding: Rounding, *, are_coupled: bool) -> float:
    """A sum of squares, in which what moves only by chance counts for little."""
    of_a, of_b = facts_in(on_a), facts_in(on_b)
    hits_a, hits_b = (np.array([of[fact] for fact in of_a | of_b]) for of in (of_a, of_b))
    of_facts = gaps(hits_a, hits_b, on_a.shape[1]) ** 2
    return float(by_row(on_a, on_b, rounding, are_coupled=are_coupled).sum() + of_facts.sum())


def by_row(
    on_a: np.ndarray, on_b: np.ndarray, rounding: Rounding, *, are_coupled: bool
) -> np.ndarray:
    """Squares, for the common forms, and for each entry's values and how often it is finite."""
    runs, both = on_a.shape[1], np.concatenate([on_a, on_b], axis=1)
    is_finite = np.abs(both) < 1e100
    middles = np.where(is_finite, both, 0.0).sum(axis=1) / np.maximum(is_finite.sum(axis=1), 1)
    numbers = np.where(is_finite, both, middles[:, None])
    sides = numbers[:, :runs], numbers[:, runs:]
    # Without shared noise, quantiles take the place of runs that belong together.
    a, b = sides if are_coupled else (np.sort(side, axis=1) for side in sides)
    of_finite = gaps(is_finite[:, :runs].sum(axis=1), is_finite[:, runs:].sum(axis=1), runs)
    squares = movement(a, b, rounding) ** 2 + of_finite**2
    codes, counts = np.unique(both[FORM_ROW], return_counts=True)
    common = codes[np.argsort(-counts, kind="stable")[:_COMMON_FORMS], None]
    hits_a, hits_b = ((side[FORM_ROW] == common).sum(axis=1) for side in (on_a, on_b))
    squares[FORM_ROW] = (gaps(hits_a, hits_b, runs) ** 2).sum()
    return squares


def facts_in(releases: np.ndarray) -> Counter[str]:
    """How many runs each fact is true of."""
    codes, counts = np.unique(releases[FORM_ROW], return_counts=True)
    found: Counter[str] = Counter()
    for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
        for fact in dict.fromkeys(FORMS_BY_CODE[code].facts):
            found[fact] += count
    return found


def values_in(releases: np.ndarray) -> Counter[int]:
    """How many runs hold each whole number anywhere, as a list of surviving labels does."""
    entries = np.sort(releases[1:], axis=0)
    is_whole = (entries == entries.round()) & (np.abs(entries) < 2**53)
    is_whole[1:] &= entries[1:] != entries[:-1]
    values, counts = np.unique(entries[is_whole], return_counts=True)
    common = np.argsort(-counts, kind="stable")[:_MOST_VALUES]
    return Counter({int(values[k]): int(counts[k]) for k in common})


def novelty(on_a: np.ndarray, on_b: np.ndarray) -> int:
    """The most runs on one side that show something which the other side never does.

    A leak of that kind is infinite, and so matters however rare it is.
    """
    counts: list[Counter[Any]] = [facts_in(side) for side in (on_a, on_b)]
    if np.ptp([on_a[FORM_ROW], on_b[FORM_ROW]]) and not any(counts):
        counts = [values_in(side) for side in (on_a, on_b)]
    most = 0
    sides = zip((np.nan_to_num(side, nan=-np.pi) for side in (on_a, on_b)), counts, strict=True)
    for (own, of_own), (other, of_other) in itertools.permutations(sides):
        is_fixed = (other == other[:, :1]).all(axis=1)
        strays = (own[is_fixed] != other[is_fixed, :1]).sum(axis=1).max(initial=0)
        most = max(most, strays, *(count for each, count in of_own.items() if each not in of_other))
    return int(most)


def gaps(hits_a: np.ndarray, hits_b: np.ndarray, runs: int) -> np.ndarray:
    """Between two frequencies, in units of one run's noise on the quieter side."""
    p, q = ((hits + 0.5) / (runs + 1) for hits in (hits_a, hits_b))
    return np.abs(p - q) / np.sqrt(np.minimum(p * (1 - p), q * (1 - q)))


def box_partitions(
    on_a: np.ndarray, on_b: np.ndarray, rounding: Rounding, widest: Form, *, are_coupled: bool
) -> Iterator[tuple[Axis, ...]]:
    """As `partitions`, but by name where places would mislead."""
    codes, counts = np.unique(np.append(on_a[FORM_ROW], on_b[FORM_ROW]), return_counts=True)
    forms = [FORMS_BY_CODE[code] for code in codes[np.argsort(-counts, kind="stable")].tolist()]
    are_aligned = all(_is_aligned(form, widest) for form in forms)
    if len(forms) > 1 or not are_aligned:
        yield from _by_features(on_a, on_b, rounding, None if are_aligned else forms, are_coupled)
    a, b = (side[: None if are_aligned else 1].copy() for side in (on_a, on_b))
    if len(forms) > _FEW_FORMS:  # A range of their hashes would mean nothing.
        a[FORM_ROW] = b[FORM_ROW] = 0.0
    moved = None if are_coupled else np.sqrt(by_row(a, b, rounding, are_coupled=False))
    yield from partitions(a, b, rounding, widest, moved)


def _by_features(
    on_a: np.ndarray,
    on_b: np.ndarray,
    rounding: Rounding,
    named: list[Form] | None,
    are_coupled: bool,
) -> Iterator[tuple[Axis, ...]]:
    """The entries of the `named` forms are read by name."""
    few = on_a[:, :_MOST_RUNS], on_b[:, :_MOST_RUNS]
    groups = [_facts(*few), _values(*few), [Feature("facts"), Feature("numbers")]]
    if named:
        groups.append(_named(*few, named, rounding, are_coupled))
    for group in groups:
        tolerances = [rounding.of(np.append(each(few[0]), each(few[1]))) for each in group]
        fits = list(zip(group, tolerances, strict=True))
        axes = [fine_axis(*fit, on_a, on_b) for fit in fits]
        yield from zip(axes)
        if group and group[0].reading == "named":
            axes = [halves(*fit, *few) for fit in fits]
        yield from (tuple(axes[:count]) for count in range(2, len(axes) + 1))


def _is_aligned(form: Form, widest: Form) -> bool:
    """Whether each entry has the name that it has in the widest form."""
    last = len(form.leaves) - 1
    return last < 0 or (
        last < len(widest.leaves)
        and form.leaves[:last] == widest.leaves[:last]
        and form.leaves[last][0] == widest.leaves[last][0]
    )


def _most_apart(of_a: Counter[Feature], of_b: Counter[Feature], runs: int) -> list[Feature]:
    features = list(of_a | of_b)
    hits_a, hits_b = (np.array([of[each] for each in features]) for of in (of_a, of_b))
    apart = gaps(hits_a, hits_b, runs)
    return [features[k] for k in np.argsort(-apart, kind="stable")[:_CHOSEN] if apart[k]]


def _facts(on_a: np.ndarray, on_b: np.ndarray) -> list[Feature]:
    of_a, of_b = (
        Counter({Feature("fact", fact): count for fact, count in facts_in(side).items()})
        for side in (on_a, on_b)
    )
    return _most_apart(of_a, of_b, on_a.shape[1])


def _values(on_a: np.ndarray, on_b: np.ndarray) -> list[Feature]:
    of_a, of_b = (
        Counter({Feature("among", "", value): count for value, count in values_in(side).items()})
        for side in (on_a, on_b)
    )
    return _most_apart(of_a, of_b, on_a.shape[1])


def _named(
    on_a: np.ndarray, on_b: np.ndarray, forms: list[Form], rounding: Rounding, are_coupled: bool
) -> list[Feature]:
    common = Counter(
        (name, place)
        for form in forms[: 4 * _FEW_FORMS]
        for name, span in form.spans_by_name.items()
        for place in range(min(len(span), _MOST_COMPARED))
    )
    features = [Feature("named", *entry) for entry, _ in common.most_common(_MOST_COMPARED)]
    a, b = (np.array([side[0], *(each(side) for each in features)]) for side in (on_a, on_b))
    moved = by_row(a, b, rounding, are_coupled=are_coupled)[1:]
    return [features[k] for k in np.argsort(-moved, kind="stable")[:_CHOSEN]]
