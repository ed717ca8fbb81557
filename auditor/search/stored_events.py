"""A reported event, from plain data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from auditor.errors import AuditError
from auditor.runtime.releases import FORM_ROW, MAX_RELEASE_NUMBERS
from auditor.search.events import Additive, Axis, Entry, Event, Linear, Statistic, Stepwise
from auditor.search.features import Feature
from auditor.stats.step_scores import StepScores

# No run is needed to read the others: they are functions of a posterior's nodes.
_SAMPLED_KINDS = {"form", "entry", "linear", "additive", "stepwise", "feature"}
_HIGHEST_SCORE = 100


def event_of(data: Mapping[str, Any]) -> Event | None:
    """None, if it is not one that runs can be counted in."""
    try:
        if not (data.get("axes") and data["cells"]):
            return None
        if not {axis["kind"] for axis in data["axes"]} <= _SAMPLED_KINDS:
            return None
        axes = tuple(Axis(_statistic(axis), _numbers(axis["edges"])) for axis in data["axes"])
        cells = _whole(data["cells"], np.array([axis.bin_count for axis in axes]))
        scores = _numbers(data.get("scores", [1] * len(cells)), len(cells))
        if cells.shape != (scores.size, len(axes)) or np.abs(scores).max() > _HIGHEST_SCORE:
            raise ValueError("its cells or scores do not fit its axes")
        if any(np.any(axis.edges[1:] < axis.edges[:-1]) for axis in axes):
            raise ValueError("its edges do not rise")
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise AuditError(
            f"a stored event is damaged: {cause}. Restore it, or write it again with "
            "`dpaudit check`."
        ) from error
    return Event(axes, cells, scores)


def _statistic(axis: Mapping[str, Any]) -> Statistic:
    if axis["kind"] == "form":
        return Entry(FORM_ROW)
    if axis["kind"] == "entry":
        return Entry(int(_rows([axis["entry"]])[0]))
    if axis["kind"] == "feature":
        return Feature.from_data(axis)
    if axis["kind"] == "stepwise":
        return _stepwise(axis)
    rows = _rows(axis["entries"])
    if axis["kind"] == "linear":
        return Linear(rows, _numbers(axis["weights"], rows.size))
    each = [
        (_numbers(knots), _numbers(levels, len(knots)))
        for _, knots, levels in zip(rows, axis["knots"], axis["levels"], strict=True)
    ]
    if not all(knots.size for knots, _ in each):
        raise ValueError("an entry has no knots")
    return Additive(rows, *zip(*each, strict=True))


def _stepwise(axis: Mapping[str, Any]) -> Stepwise:
    rows = [_rows(step) for step in axis["entries"]]
    weights = [_numbers(x, step.size) for x, step in zip(axis["weights"], rows, strict=True)]
    centres, rates, shifts = (_numbers(axis[x], len(rows)) for x in ("centres", "rates", "shifts"))
    if not (float(axis["unit"]) > 0 and np.all((rates >= 0) & (rates <= 1))):
        raise ValueError("its unit or its rates are out of range")
    ends = np.cumsum([0, *map(len, rows)])
    directions = sparse.csr_array((np.concatenate(weights), np.concatenate(rows), ends))
    return Stepwise(directions, centres, StepScores(rates, shifts, float(axis["unit"])))


def _numbers(values: Any, count: int | None = None) -> np.ndarray:
    numbers = np.array(values, float)
    if numbers.ndim != 1 or count not in (None, numbers.size) or np.isnan(numbers).any():
        raise ValueError("a list of numbers has the wrong length, or holds something else")
    return numbers


def _rows(entries: Any) -> np.ndarray:
    """Row 0 is the form's, which a few scores read as entry −1."""
    return _whole(_numbers(entries) + 1, MAX_RELEASE_NUMBERS + 1)


def _whole(values: Any, end: Any) -> np.ndarray:
    numbers = np.array(values, float)
    if not np.all((numbers >= 0) & (numbers < end) & (numbers == numbers.round())):
        raise ValueError("a bin or an entry is out of range")
    return numbers.astype(int)
