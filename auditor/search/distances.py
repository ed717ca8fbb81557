"""How far apart a black box's outputs lie on two datasets. It only ranks pairs and features."""

import itertools
from collections import Counter
from typing import Any

import numpy as np

from auditor.runtime.releases import FORM_ROW, FORMS_BY_CODE
from auditor.search.partitions import movement
from auditor.search.rounding import Rounding

_FEW_FORMS, _MOST_VALUES = 8, 1000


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
    common = codes[np.argsort(-counts, kind="stable")[:_FEW_FORMS], None]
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
