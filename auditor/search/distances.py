"""How far apart a black box's outputs lie on two datasets. It only ranks pairs."""

from collections import Counter

import numpy as np

from auditor.runtime.releases import FORM_ROW, FORMS_BY_CODE
from auditor.search.partitions import movement
from auditor.search.rounding import Rounding

_FEW_FORMS = 8


def distance(on_a: np.ndarray, on_b: np.ndarray, rounding: Rounding, *, are_coupled: bool) -> float:
    """A sum of squares, in which rows that move only by chance count for little."""
    runs, both = on_a.shape[1], np.concatenate([on_a, on_b], axis=1)
    is_finite = np.abs(both) < 1e100
    middles = np.where(is_finite, both, 0.0).sum(axis=1) / np.maximum(is_finite.sum(axis=1), 1)
    numbers = np.where(is_finite, both, middles[:, None])
    numbers[FORM_ROW] = 0.0
    sides = numbers[:, :runs], numbers[:, runs:]
    # Without shared noise, quantiles take the place of runs that belong together.
    a, b = sides if are_coupled else (np.sort(side, axis=1) for side in sides)
    counts = [(~is_finite[:, :runs]).sum(axis=1), (~is_finite[:, runs:]).sum(axis=1)]
    of_a, of_b = facts_in(on_a), facts_in(on_b)
    facts = list(of_a | of_b)
    hits_a, hits_b = (
        np.append(count, [of[fact] for fact in facts])
        for count, of in zip(counts, (of_a, of_b), strict=True)
    )
    return float((movement(a, b, rounding) ** 2).sum() + (gaps(hits_a, hits_b, runs) ** 2).sum())


def facts_in(releases: np.ndarray) -> Counter[str]:
    """How many runs each fact is true of. A common form is a fact too."""
    codes, counts = np.unique(releases[FORM_ROW], return_counts=True)
    found: Counter[str] = Counter()
    for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
        if form := FORMS_BY_CODE.get(code):
            is_common = count * _FEW_FORMS > releases.shape[1]
            for fact in dict.fromkeys([*form.facts, *[form.text] * is_common]):
                found[fact] += count
    return found


def gaps(hits_a: np.ndarray, hits_b: np.ndarray, runs: int) -> np.ndarray:
    """Between two frequencies, in units of one run's noise on the quieter side."""
    p, q = ((hits + 0.5) / (runs + 1) for hits in (hits_a, hits_b))
    return np.abs(p - q) / np.sqrt(np.minimum(p * (1 - p), q * (1 - q)))
