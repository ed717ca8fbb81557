"""What shows a posterior's loss, in words and as plain data."""

from typing import Any

import numpy as np

from auditor.core.releases import Form
from auditor.posterior.density import Density
from auditor.posterior.distances import Partition, best_threshold, cell_logs
from auditor.posterior.laws import Laws
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import Claim, EventClaim
from auditor.spec.datasets import Pair, format_value
from auditor.stats.log_space import log_total

Evidence = dict[str, Any]


def _event(description: str, axes: Any = (), cells: Any = (), **more: Any) -> Evidence:
    return {"event": {"description": description, "axes": list(axes), "cells": list(cells), **more}}


def _revealed(density: Density, values: np.ndarray) -> dict[str, Any]:
    """By site, with None for a hidden entry."""
    model = density.model
    rest = density.model.first_outcomes[: 0 if density.keeps_discrete else None]
    named, shown = (
        model.named(*np.split(np.append(vector, filler), [model.width]))
        for vector, filler in ((values, rest), (density.revealed, rest * 0))
    )
    return {
        name: np.ma.masked_where(shown[name] == 0, value).tolist()
        for name, value in named.items()
        if shown[name].any()
    }


def values_at(density: Density, point: dict[str, Any]) -> np.ndarray | None:
    """The values of a stored point, or None unless it gives just the model's latents, in full."""
    model = density.model
    latents = [*model.continuous, *model.discrete * density.keeps_discrete]
    try:
        parts = [np.array(point[each.name], float).reshape(each.shape) for each in latents]
    except (KeyError, TypeError, ValueError):
        return None
    values = np.concatenate([part.ravel() for part in parts])
    return values if len(point) == len(latents) and np.isfinite(values).all() else None


def _in_words(point: dict[str, Any]) -> str:
    parts = [
        f"{name} = {format_value(value).replace('None', '·')}" for name, value in point.items()
    ]
    return " and ".join(parts[:6] + ["so on"] * bool(parts[6:]))


def of_nothing() -> Evidence:
    return _event("none was confirmed")


def of_form(runner: PosteriorRunner, pair: Pair) -> Evidence:
    form = runner.model(pair.a).form
    axis = {"kind": "form", "edges": [form.code - 0.5, form.code + 0.5]}
    return _event(f"the mechanism {form.text}", [axis], [[2]])


def of_peak(density: Density, values: np.ndarray) -> Evidence:
    point = _revealed(density, values)
    return _event(f"a draw near {_in_words(point)}", near=point)


def of_support(density: Density, values: np.ndarray) -> Evidence:
    point = _revealed(density, values)
    return _event(f"a draw near {_in_words(point)}, which b rules out", near=point)


def of_range(density: Density, highest: np.ndarray, lowest: np.ndarray) -> Evidence:
    first, second = _revealed(density, highest), _revealed(density, lowest)
    text = f"a draw near {_in_words(first)}; or, with a and b swapped, near {_in_words(second)}"
    return _event(text, near=first, or_near=second)


def of_ratio(laws: Laws, claim: Claim, draws: int) -> Evidence:
    name = "the log ratio of the two posterior densities"
    if not isinstance(claim, EventClaim) or draws > 1:
        return _event(
            name + ", summed over the draws" * (draws > 1), [{"kind": "log_ratio", "edges": []}]
        )
    least, inside = best_threshold(laws, 0, claim)
    p, q = np.exp(log_total(inside) - log_total(np.concatenate(laws.flat))).tolist()
    least = float(np.nan_to_num(least + np.diff(log_total(np.concatenate(laws.flat)))[0]))
    event = _event(
        f"{name} is above {least:.6g}", [{"kind": "log_ratio", "edges": [least]}], [[2], [3]]
    )
    return event | {"probability_a": min(p, 1.0), "probability_b": min(q, 1.0)}


def of_cells(partition: Partition, claim: Claim, form: Form) -> Evidence:
    score, (p, q, edges, unseen), _ = partition
    assert score is not None
    labels = [form.label(entry + 1) for entry in score.entries]
    name = f"a fitted score of ({', '.join(labels[:4] + ['…'] * bool(labels[4:]))})"
    axes = [score.as_data() | {"edges": edges.tolist()}]
    log_p, log_q = (
        side[: edges.size + 1] for side in cell_logs(p.sum(axis=0), q.sum(axis=0), unseen)
    )
    if not isinstance(claim, EventClaim):
        cells = np.arange(1, edges.size + 2)[:, None].tolist()
        scores = (log_p - log_q).clip(-30, 30)
        return _event(f"the log likelihood ratio of {name}", axes, cells, scores=scores.tolist())
    order, losses = claim._nested_losses(log_p, log_q)
    inside = np.sort(order[: 1 + losses.argmax()])
    event = _event(
        f"{name} is in {inside.size} of {edges.size + 1} ranges",
        axes,
        (inside[:, None] + 1).tolist(),
    )
    on_a, on_b = (float(side.sum(axis=0)[inside].sum()) for side in (p, q))
    return event | {"probability_a": min(on_a, 1.0), "probability_b": min(on_b, 1.0)}
