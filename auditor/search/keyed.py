"""Ways to cut up the outputs of a black box whose keys, strings or shapes vary."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from auditor.runtime.releases import FORM_ROW, FORMS_BY_CODE, Form
from auditor.search.distances import by_row, facts_in, gaps, values_in
from auditor.search.events import Axis
from auditor.search.features import Feature
from auditor.search.partitions import fine_axis, halves, partitions
from auditor.search.rounding import Rounding

_FEW_FORMS, _MOST_RUNS = 48, 4000
_MOST_COMPARED, _CHOSEN = 32, 3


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
