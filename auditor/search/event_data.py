"""Writes an event into a report, as data and in words, and reads it back with validation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy import sparse

from auditor.backends.runner import Runner
from auditor.core.events import (
    Additive,
    Axis,
    Entry,
    Event,
    Feature,
    Linear,
    Nearness,
    Statistic,
    Stepwise,
)
from auditor.core.releases import MAX_RELEASE_NUMBERS, STRUCTURE_ROW, Structure
from auditor.errors import AuditError
from auditor.spec.datasets import format_value
from auditor.stats.tilting import StepScores

_MOST_SHOWN, _MOST_CONDITIONS, _MOST_STRUCTURES = 3, 6, 16

# These kinds of statistic can be evaluated on runs. The others belong to a posterior's nodes.
_SAMPLED_KINDS = {"form", "entry", "linear", "additive", "nearness", "stepwise", "feature"}
_HIGHEST_SCORE = 100
# Each entry may have a second row, for its low bits.
_MOST_ENTRIES = 2 * MAX_RELEASE_NUMBERS

RESTORE = "Restore the report, or write it again with --json."


def event_as_data(event: Event, runner: Runner) -> dict[str, Any]:
    """Return the event as JSON data, with a description in the user's terms."""
    data: dict[str, Any] = {
        "description": _describe(event, runner),
        "axes": [axis.statistic.as_data() | {"edges": axis.edges.tolist()} for axis in event.axes],
        "cells": event.cells.tolist(),
    }
    if runner.reads:
        data["description"] += f", where {runner.legend}"
        data["reads"] = runner.reads
    if len(runner.structures) <= _MOST_STRUCTURES:  # Entries are numbered within a structure.
        data["forms"] = sorted(map(int, runner.structures))
        read = [entry for axis in data["axes"] for entry in entries_of(axis)]
        if max(read, default=-1) >= runner.widest_structure.rows - 1:
            data["reads_low_bits"] = True
    return data if event.is_set else data | {"scores": event.scores.tolist()}


def _describe(event: Event, runner: Runner) -> str:
    if not event.is_set:
        names = name_of(event.axes[0].statistic, runner.widest_structure)
        names = names if len(event.axes) == 1 else f"{len(event.axes):,} entries of the release"
        return f"the log likelihood ratio of {names}, over {len(event.cells):,} cells"
    cells = [describe_cell(event.axes, cell, runner) for cell in event.cells[: _MOST_SHOWN + 1]]
    if len(event.cells) > len(cells):
        cells[-1] = f"one of {len(event.cells) - _MOST_SHOWN:,} other outcomes"
    return ", or ".join(cells)


def describe_cell(axes: Sequence[Axis], bins: np.ndarray, runner: Runner) -> str:
    """Describe in words the outputs that fall in one cell."""
    structure = runner.widest_structure
    atoms = {
        axis.statistic.row: atom_in(axis, number)
        for axis, number in zip(axes, bins, strict=True)
        if isinstance(axis.statistic, Entry)
    }
    whole: list[str] = []
    told: set[Statistic] = set()
    for (name, _), span in zip(structure.leaves, structure.spans, strict=True):
        values = [atoms.get(row) for row in span[:66]]
        if 1 < len(values) == len(span) < 66 and None not in values:
            whole.append(f"{name} = {format_value(values, most=32)}")
            told.update(map(Entry, span))
    rest = [(axis, at) for axis, at in zip(axes, bins, strict=True) if axis.statistic not in told]
    if len(rest) > _MOST_CONDITIONS:  # Ranges say more than single values, so they are not cut.
        rest.sort(key=lambda each: atom_in(*each) is not None)
    stated = [*whole, *filter(None, (_condition(axis, at, runner) for axis, at in rest))]
    return _joined(stated, "and") or f"{name_of(axes[0].statistic, structure)} is a finite number"


def _condition(axis: Axis, number: int, runner: Runner) -> str:
    """Describe one bin in words, or return an empty string if there is nothing to say."""
    name, atom = name_of(axis.statistic, runner.widest_structure), atom_in(axis, number)
    if axis.statistic == Entry(STRUCTURE_ROW):
        low, high = _ends(axis, number) if 0 < number < axis.bin_count - 2 else (0, 0)
        texts = [each.text for code, each in runner.structures.items() if low < code <= high]
        texts = [text if len(text) <= 200 else f"{text[:200]}…" for text in texts]
        shown = _joined(texts, "or", _MOST_SHOWN) or "gives another form of output"
        return f"the mechanism {shown}"
    if isinstance(axis.statistic, Feature) and axis.statistic.reading == "fact":
        low, high = _ends(axis, number) if 0 < number < axis.bin_count - 2 else (0, 0)
        is_true, is_false = low < 1 <= high, low < 0 <= high
        return "" if is_true == is_false else name if is_true else f"not ({name})"
    if isinstance(axis.statistic, Feature) and atom is not None and np.isnan(atom):
        return f"{name} is missing or NaN"
    if atom is not None:
        return f"{name} is NaN" if np.isnan(atom) else f"{name} = {format_value(float(atom))}"
    low, high = _ends(axis, number)
    least, most = axis.atoms.get(low, low), axis.atoms.get(high, high)
    upper = f"{'<' if most > high else '≤'} {format_value(float(most))}"
    if low == -np.inf:
        return "" if high == np.inf else f"{name} {upper}"
    if high == np.inf:
        return f"{name} {'≥' if least > low else '>'} {format_value(float(least))}"
    return f"{format_value(float(least))} {'≤' if least > low else '<'} {name} {upper}"


def atom_in(axis: Axis, number: int) -> float | None:
    """Return the one value that a bin holds, or None if it holds a range."""
    special = {0: -np.inf, axis.bin_count - 2: np.inf, axis.bin_count - 1: np.nan}
    if number in special:
        return special[number]
    low, high = (axis.atoms.get(edge) for edge in _ends(axis, number))
    return low if low == high else None


def name_of(statistic: Statistic, structure: Structure) -> str:
    """Name a statistic in terms of the release's entries."""
    if isinstance(statistic, Entry):
        is_structure = statistic.row == STRUCTURE_ROW
        return "the release's form" if is_structure else structure.label(statistic.row)
    if isinstance(statistic, Feature):
        return statistic.label
    if isinstance(statistic, Additive):
        labels = [structure.label(row) for row in statistic.rows]
        return f"a fitted score of ({_joined(labels, 'and', 4)})"
    if isinstance(statistic, Nearness):
        read = _joined([structure.label(row) for row in statistic.rows], "and", 4)
        first, second = (format_value([float(f"{x:.3g}") for x in c]) for c in statistic.centres)
        return f"how much nearer ({read}) is to {first} than to {second}"
    if isinstance(statistic, Stepwise):
        rows, steps = np.unique(statistic.directions.indices), statistic.centres.size
        read = _joined(
            [structure.label(row) for row in rows[:2]] + [""] * (rows.size - 2), "and", 2
        )
        terms = f", in {steps:,} terms," if steps > 1 else ""
        return f"a fitted log likelihood ratio of ({read}){terms}"
    count = statistic.rows.size
    shown = np.argsort(-np.abs(statistic.weights), kind="stable")[: count if count <= 5 else 3]
    text = ""
    for index in sorted(shown):
        weight = statistic.weights[index]
        factor = f"{abs(weight):.3g}·".removeprefix("1·")
        plus, minus = (" + ", " − ") if text else ("", "−")
        text += f"{minus if weight < 0 else plus}{factor}{structure.label(statistic.rows[index])}"
    return text + (f" + {count - shown.size:,} more terms" if count > shown.size else "")


def _ends(axis: Axis, number: int) -> tuple[float, float]:
    """Return the two edges of a bin of finite values."""
    edges = [-np.inf, *axis.edges[max(number - 2, 0) : number], np.inf]
    return (edges[0], edges[1]) if number == 1 else (edges[1], edges[2])


def _joined(parts: Sequence[str], word: str, most: int = _MOST_CONDITIONS) -> str:
    if len(parts) > most:
        parts = [*parts[: most - 1], f"{len(parts) - most + 1:,} more"]
    return f" {word} ".join(parts)


def event_of(data: Mapping[str, Any]) -> Event | None:
    """Read an event as `read_event` does, but raise an AuditError if it is damaged."""
    with refusing_damage():
        return read_event(data)


def read_event(data: Mapping[str, Any]) -> Event | None:
    """Read an event, or return None if runs cannot be counted in it. Damage raises ValueError."""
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
    """Read a control's bins, each scored by its number. Damage raises ValueError."""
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
    """Return the entries of the release that a stored axis reads by position."""
    if axis["kind"] == "entry":
        return _whole(_numbers([axis["entry"]]), _MOST_ENTRIES).tolist()
    if axis["kind"] == "stepwise":
        return [int(row) - 1 for step in axis["entries"] for row in _rows(step)]
    if axis["kind"] in ("linear", "additive", "nearness", "quadratic"):
        return (_rows(axis["entries"]) - 1).tolist()
    return []


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Turn a ValueError from reading a stored witness into an AuditError for the user."""
    try:
        yield
    except ValueError as error:
        raise AuditError(f"a stored witness is damaged: {error}. {RESTORE}") from error


@contextmanager
def _reading(part: str) -> Iterator[None]:
    """Turn any error that malformed data cause into a ValueError that names the part."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"the {part} is impossible ({cause})") from error


def _statistic(axis: Mapping[str, Any]) -> Statistic:
    if axis["kind"] == "form":
        return Entry(STRUCTURE_ROW)
    if axis["kind"] == "entry":
        return Entry(int(_rows([axis["entry"]])[0]))
    if axis["kind"] == "feature":
        return Feature.from_data(axis)
    if axis["kind"] == "stepwise":
        return _stepwise(axis)
    rows = _rows(axis["entries"])
    if axis["kind"] == "linear":
        return Linear(rows, _numbers(axis["weights"], rows.size))
    if axis["kind"] == "nearness":
        first, second, units = (_numbers(x, rows.size) for x in (*axis["ends"], axis["units"]))
        if not np.all(units > 0):
            raise ValueError("a unit is not positive")
        return Nearness(rows, np.array([first, second]), units)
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


def _edges(values: Any) -> np.ndarray:
    edges = _numbers(values)
    if np.any(edges[1:] < edges[:-1]):
        raise ValueError("its edges do not rise")
    return edges


def _cells(values: Any, edges: Sequence[np.ndarray]) -> np.ndarray:
    if any(len(cell) != len(edges) for cell in values):
        raise ValueError("its cells do not fit its axes")
    return _whole(values, np.array([Axis(Entry(STRUCTURE_ROW), each).bin_count for each in edges]))


def _rows(entries: Any) -> np.ndarray:
    """Convert entries to rows. Row 0 is the structure's, which a few scores read as entry −1."""
    return _whole(_numbers(entries) + 1, _MOST_ENTRIES + 1)


def _numbers(values: Any, count: int | None = None) -> np.ndarray:
    numbers = np.array(values, float)
    if numbers.ndim != 1 or count not in (None, numbers.size) or np.isnan(numbers).any():
        raise ValueError("a list of numbers has the wrong length, or holds something else")
    return numbers


def _whole(values: Any, end: Any) -> np.ndarray:
    """Return the values as integers, after checking that they are whole and in range(end)."""
    numbers = np.array(values, float)
    if not np.all((numbers >= 0) & (numbers < end) & (numbers == numbers.round())):
        raise ValueError("a bin or an entry is out of range")
    return numbers.astype(int)
