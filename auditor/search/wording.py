"""Says in the user's terms what an event is, and writes it out as plain data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from auditor.runtime.releases import FORM_ROW, Form
from auditor.runtime.runner import Runner
from auditor.search.events import Additive, Axis, Entry, Event, Statistic, Stepwise
from auditor.search.features import Feature
from auditor.search.stored_events import entries_of
from auditor.spec.datasets import format_value

_MOST_SHOWN, _MOST_FORMS = 3, 16


def event_as_data(event: Event, runner: Runner) -> dict[str, Any]:
    data: dict[str, Any] = {
        "description": _describe(event, runner),
        "axes": [axis.statistic.as_data() | {"edges": axis.edges.tolist()} for axis in event.axes],
        "cells": event.cells.tolist(),
    }
    if len(runner.forms) <= _MOST_FORMS:  # Entries are numbered within these.
        data["forms"] = sorted(map(int, runner.forms))
        read = [entry for axis in data["axes"] for entry in entries_of(axis)]
        if max(read, default=-1) >= runner.widest_form.rows - 1:
            data["reads_low_bits"] = True
    return data if event.is_set else data | {"scores": event.scores.tolist()}


def _describe(event: Event, runner: Runner) -> str:
    if not event.is_set:
        names = name_of(event.axes[0].statistic, runner.widest_form)
        names = names if len(event.axes) == 1 else f"{len(event.axes):,} entries of the release"
        return f"the log likelihood ratio of {names}, over {len(event.cells):,} cells"
    cells = [describe_cell(event.axes, cell, runner) for cell in event.cells[: _MOST_SHOWN + 1]]
    if len(event.cells) > len(cells):
        cells[-1] = f"one of {len(event.cells) - _MOST_SHOWN:,} other outcomes"
    return ", or ".join(cells)


def _joined(parts: Sequence[str], word: str, most: int = 6) -> str:
    if len(parts) > most:
        parts = [*parts[: most - 1], f"{len(parts) - most + 1:,} more"]
    return f" {word} ".join(parts)


def describe_cell(axes: Sequence[Axis], bins: np.ndarray, runner: Runner) -> str:
    form = runner.widest_form
    atoms = {
        axis.statistic.row: atom_in(axis, number)
        for axis, number in zip(axes, bins, strict=True)
        if isinstance(axis.statistic, Entry)
    }
    values = [atoms.get(row) for row in range(1, min(form.rows, 66))]
    if len(form.leaves) == 1 and 1 < len(values) == form.rows - 1 and None not in values:
        return f"{form.leaves[0][0]} = {format_value(values, most=32)}"
    conditions = [_condition(axis, number, runner) for axis, number in zip(axes, bins, strict=True)]
    stated = [text for text in conditions if text]
    return _joined(stated, "and") or f"{name_of(axes[0].statistic, form)} is a finite number"


def _ends(axis: Axis, number: int) -> tuple[float, float]:
    edges = [-np.inf, *axis.edges[max(number - 2, 0) : number], np.inf]
    return (edges[0], edges[1]) if number == 1 else (edges[1], edges[2])


def atom_in(axis: Axis, number: int) -> float | None:
    """The one value that a bin holds."""
    special = {0: -np.inf, axis.bin_count - 2: np.inf, axis.bin_count - 1: np.nan}
    if number in special:
        return special[number]
    low, high = (axis.atoms.get(edge) for edge in _ends(axis, number))
    return low if low == high else None


def _condition(axis: Axis, number: int, runner: Runner) -> str:
    name, atom = name_of(axis.statistic, runner.widest_form), atom_in(axis, number)
    if axis.statistic == Entry(FORM_ROW):
        low, high = _ends(axis, number) if 0 < number < axis.bin_count - 2 else (0, 0)
        forms = [_form(form) for code, form in runner.forms.items() if low < code <= high]
        return (
            f"the mechanism {_joined(forms, 'or', _MOST_SHOWN) or 'gives another form of output'}"
        )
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


def _form(form: Form) -> str:
    return form.text if len(form.text) <= 200 else f"{form.text[:200]}…"


def name_of(statistic: Statistic, form: Form) -> str:
    if isinstance(statistic, Entry):
        return "the release's form" if statistic.row == FORM_ROW else form.label(statistic.row)
    if isinstance(statistic, Feature):
        return statistic.label
    if isinstance(statistic, Additive):
        labels = [form.label(row) for row in statistic.rows]
        return f"a fitted score of ({_joined(labels, 'and', 4)})"
    if isinstance(statistic, Stepwise):
        rows, steps = np.unique(statistic.directions.indices), statistic.centres.size
        read = _joined([form.label(row) for row in rows[:2]] + [""] * (rows.size - 2), "and", 2)
        return f"a fitted log likelihood ratio of ({read})" + f", in {steps:,} terms," * (steps > 1)
    count = statistic.rows.size
    shown = np.argsort(-np.abs(statistic.weights), kind="stable")[: count if count <= 5 else 3]
    text = ""
    for index in sorted(shown):
        weight = statistic.weights[index]
        factor = f"{abs(weight):.3g}·".removeprefix("1·")
        sign = (" − " if text else "−") if weight < 0 else " + " * bool(text)
        text += f"{sign}{factor}{form.label(statistic.rows[index])}"
    return text + (f" + {count - shown.size:,} more terms" if count > shown.size else "")
