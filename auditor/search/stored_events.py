"""A reported event, and the bins of its control, from plain data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
# Each entry may have a second row, for its low bits.
_MOST_ENTRIES = 2 * MAX_RELEASE_NUMBERS

RESTORE = "Restore the report, or write it again with --json."


@contextmanager
def refusing_damage() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise AuditError(f"a stored witness is damaged: {error}. {RESTORE}") from error


@contextmanager
def _reading(part: str) -> Iterator[None]:
    """Whatever its data cause is raised as a ValueError that names the part."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"the {part} is impossible ({cause})") from error


def event_of(data: Mapping[str, Any]) -> Event | None:
    """As `read_event`, but damage is an AuditError."""
    with refusing_damage():
        return read_event(data)


def read_event(data: Mapping[str, Any]) -> Event | None:
    """None, if it is not one that runs can be counted in. Raises ValueError if it is damaged."""
    with _reading("event"):
        if not data.get("axes"):
            return None
        edges = [_edges(axis["edges"]) for axis in data["axes"]]
        for axis in data["axes"]:
            entries_of(axis)
        if not data["cells"]:
            return None
        cells = _cells(data["cells"], edges)
        scores = _numbers(data.get("scores", [1] * len(cells)), len(cells))
        if np.abs(scores).max() > _HIGHEST_SCORE:
            raise ValueError("a score is out of range")
        if not {axis["kind"] for axis in data["axes"]} <= _SAMPLED_KINDS:
            return None
        return Event(tuple(map(Axis, map(_statistic, data["axes"]), edges)), cells, scores)


def read_bins(data: Mapping[str, Any], event: Event) -> Event:
    """A control's bins, each scored by its number. Raises ValueError if they are damaged."""
    with _reading("control"):
        if len(event.axes) == 1:
            bins = Axis(event.axes[0].statistic, _edges(data["edges"])).numbered_bins()
        else:
            cells = _cells(data["cells"], [axis.edges for axis in event.axes])
            numbers = _whole(_numbers(data["bins"], len(cells)) - 1, len(cells)) + 1.0
            bins = Event(event.axes, cells, numbers)
        counts = [_numbers(side, int(bins.scores.max()) + 1) for side in data["counts"]]
        if len(counts) != 2 or not all(0 < side.sum() < 2**53 for side in counts):
            raise ValueError("it must count some runs on each of the two datasets")
        return bins


def entries_of(axis: Mapping[str, Any]) -> list[int]:
    """The entries of the release that an axis reads by their numbers."""
    if axis["kind"] == "entry":
        return _whole(_numbers([axis["entry"]]), _MOST_ENTRIES).tolist()
    if axis["kind"] == "stepwise":
        return [int(row) - 1 for step in axis["entries"] for row in _rows(step)]
    if axis["kind"] in ("linear", "additive", "quadratic"):
        return (_rows(axis["entries"]) - 1).tolist()
    return []


def _edges(values: Any) -> np.ndarray:
    edges = _numbers(values)
    if np.any(edges[1:] < edges[:-1]):
        raise ValueError("its edges do not rise")
    return edges


def _cells(values: Any, edges: Sequence[np.ndarray]) -> np.ndarray:
    if any(len(cell) != len(edges) for cell in values):
        raise ValueError("its cells do not fit its axes")
    return _whole(values, np.array([Axis(Entry(FORM_ROW), each).bin_count for each in edges]))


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
    return _whole(_numbers(entries) + 1, _MOST_ENTRIES + 1)


def _whole(values: Any, end: Any) -> np.ndarray:
    numbers = np.array(values, float)
    if not np.all((numbers >= 0) & (numbers < end) & (numbers == numbers.round())):
        raise ValueError("a bin or an entry is out of range")
    return numbers.astype(int)
