"""Builds the witness of a posterior's loss: the event that shows it, in words and as plain data.

When some latents are hidden, it also finds the point that serves as the witness, where the ratio of
the released latents' marginal densities is high.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from auditor.core.releases import Structure
from auditor.job import Job
from auditor.posterior.density import Density, Targets
from auditor.posterior.divergences import Partition, best_threshold, cell_logs
from auditor.posterior.gaussians import Gaussians
from auditor.posterior.nodes import NodeMasses
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import Claim, EventClaim
from auditor.spec.datasets import Dataset, Pair, format_value, stacked
from auditor.stats.divergences import log_total
from auditor.stats.intervals import standard_errors

Evidence = dict[str, Any]

_RAY_DISTANCES = 2.0 ** np.arange(0, 13, 2)
# Several points are tried, because the furthest is often the hardest to integrate at.
_MOST_TRIED = 3


class MarginalPeak(NamedTuple):
    """This is a point at which the ratio of two marginal densities is high."""

    # This is a lower bound on log p̃_a − log p̃_b, with the hidden latents integrated out.
    lower: float
    values: np.ndarray
    is_growing: bool


def highest_marginal_ratio(
    job: Job, pair: Pair, fits: tuple[Gaussians, Gaussians], error_rate: float
) -> MarginalPeak | None:
    """Return the best of a few points in the tails, or None if none could be integrated.

    Each marginal density is the normaliser of the hidden latents, given the released ones.

    Guarantee: the bound is asymptotic. The points that are tried share the error rate, each gets
    fresh nodes, and one whose conditional law fails its diagnostics is left out.
    Assumes: the integrator finds all modes of the hidden latents there.
    """
    runner = job.runner
    assert isinstance(runner, PosteriorRunner)
    density = runner.density(pair.a)
    held = density.revealed_free & runner.density(pair.b).revealed_free
    if not held.any():
        return None
    a, b = fits
    covariance = (a.root[0] @ a.root[0].T)[np.ix_(held, held)]
    move = (a.centre - b.centre)[0] * held
    move /= math.sqrt(abs(move[held] @ np.linalg.solve(covariance, move[held]))) + 1e-300
    stacks = stacked([pair.a]), stacked([pair.b])
    peak = (
        runner.ratio_maximiser(pair)
        .highest(*stacks, a, job.rng, certifies=False)
        .point[0, : held.size]
    )
    rays = [a.centre + sign * _RAY_DISTANCES[:, None] * move for sign in (1, -1)]
    towards = a.centre + np.array([[1.0], [0.1], [1e-3]]) * (peak - a.centre)
    points = np.concatenate([*rays, towards]).clip(*density.limits)

    def targets(dataset: Dataset, rows: np.ndarray) -> Targets:
        plain = runner.density(dataset).targets(stacked([dataset] * len(rows)))
        return plain._replace(held=np.where(held, rows, np.nan))

    if job.budget.left < 2 * len(points):
        return None
    job.spend(2 * len(points))
    on_a, on_b = (
        runner.integrator(dataset).sketch(targets(dataset, points), job.rng)[0].log_normaliser
        for dataset in pair
    )
    with np.errstate(invalid="ignore"):
        guesses = np.nan_to_num(on_a - on_b - 1e-11 * np.abs(on_a), nan=-np.inf, posinf=-np.inf)
    best: MarginalPeak | None = None
    for row in np.argsort(-guesses, kind="stable")[:_MOST_TRIED]:
        if best and best.lower > guesses[row] - 0.02 * (guesses[row] - np.median(guesses)):
            break
        found = [
            _normaliser(job, dataset, targets(dataset, points[[row]]), error_rate)
            for dataset in pair
        ]
        if found[0] and found[1]:
            estimate = found[0][0] - found[1][0]
            lower = estimate - found[0][1] - found[1][1]
            is_far = (
                row in (_RAY_DISTANCES.size - 1, 2 * _RAY_DISTANCES.size - 1)
                or np.abs(points[row]).max() > 99
            )
            rest = np.delete(guesses, row)[
                np.argsort(np.abs(np.delete(points, row, 0)).max(axis=1))
            ]
            is_growing = bool(is_far and estimate > np.median(rest[: rest.size // 2]) + 100)
            if best is None or lower > best.lower:
                best = MarginalPeak(lower, found[0][2], is_growing)
    return best


def _normaliser(
    job: Job, dataset: Dataset, target: Targets, error_rate: float
) -> tuple[float, float, np.ndarray] | None:
    """Return a log normaliser, a bound on its error and the heaviest node, or None on failure."""
    assert isinstance(job.runner, PosteriorRunner)
    integrator = job.runner.integrator(dataset)
    if job.budget.left < 4 * integrator.least_careful_runs or job.budget.is_late():
        return None
    nodes = integrator.careful(target, job.rng, min(job.budget.left / 4, 2**17))
    job.spend(nodes.runs)
    if nodes.reports[0].failure:
        return None
    value, error = integrator.normaliser(target, nodes, job.rng)
    likeliest = nodes.values[:, [nodes.log_mass.argmax()]]
    rounding = float(integrator.density.errors(likeliest, target.data)[0, 0])
    errors = standard_errors(
        nodes.replicates, error_rate / (2 * _MOST_TRIED), are_draws=nodes.are_draws
    )
    return value, errors * error + rounding, likeliest[0, 0]


def values_at(density: Density, point: dict[str, Any]) -> np.ndarray | None:
    """Return a stored point's values, or None unless it gives exactly the model's latents."""
    model = density.model
    latents = model.latents if density.keeps_discrete else model.continuous
    try:
        parts = [np.array(point[each.name], float).reshape(each.shape) for each in latents]
    except (KeyError, TypeError, ValueError):
        return None
    values = np.concatenate([part.ravel() for part in parts])
    return values if len(point) == len(latents) and np.isfinite(values).all() else None


def _event(description: str, axes: Any = (), cells: Any = (), **more: Any) -> Evidence:
    return {"event": {"description": description, "axes": list(axes), "cells": list(cells), **more}}


def _revealed(density: Density, values: np.ndarray) -> dict[str, Any]:
    """Return the released values by site, with None for a hidden entry."""
    model = density.model
    rest = np.zeros(0) if density.keeps_discrete else model.first_outcomes
    named, shown = (
        model.named(*np.split(np.append(vector, filler), [model.width]))
        for vector, filler in ((values, rest), (density.revealed, rest * 0))
    )
    return {
        name: np.ma.masked_where(shown[name] == 0, value).tolist()
        for name, value in named.items()
        if shown[name].any()
    }


def _in_words(point: dict[str, Any]) -> str:
    parts = [
        f"{name} = {format_value(value).replace('None', '·')}" for name, value in point.items()
    ]
    return " and ".join([*parts[:6], "so on"] if len(parts) > 6 else parts)


def of_nothing() -> Evidence:
    """Say that no event was confirmed."""
    return _event("none was confirmed")


def of_law(name: str) -> Evidence:
    """Describe a witness that is the whole law of the release, and no event."""
    return _event(f"the likelihood ratio of {name}")


def of_structure(runner: PosteriorRunner, pair: Pair) -> Evidence:
    """Describe the event that the release has the structure that it has on a."""
    structure = runner.model(pair.a).structure
    axis = {"kind": "form", "edges": [structure.code - 0.5, structure.code + 0.5]}
    return _event(f"the mechanism {structure.text}", [axis], [[2]])


def of_peak(density: Density, values: np.ndarray) -> Evidence:
    """Describe a point at which the density ratio is high."""
    point = _revealed(density, values)
    return _event(f"a draw near {_in_words(point)}", near=point)


def of_support(density: Density, values: np.ndarray) -> Evidence:
    """Describe a point that is outside b's support."""
    point = _revealed(density, values)
    return _event(f"a draw near {_in_words(point)}, which b rules out", near=point)


def of_range(density: Density, highest: np.ndarray, lowest: np.ndarray) -> Evidence:
    """Describe the two points at which the density ratio is highest and lowest."""
    first, second = _revealed(density, highest), _revealed(density, lowest)
    text = f"a draw near {_in_words(first)}; or, with a and b swapped, near {_in_words(second)}"
    return _event(text, near=first, or_near=second)


def of_ratio(laws: NodeMasses, claim: Claim, draws: int) -> Evidence:
    """Describe the log density ratio, with its best threshold if the claim is about one event."""
    name = "the log ratio of the two posterior densities"
    if not isinstance(claim, EventClaim) or draws > 1:
        text = f"{name}, summed over the draws" if draws > 1 else name
        return _event(text, [{"kind": "log_ratio", "edges": []}])
    least, inside = best_threshold(laws, 0, claim)
    p, q = np.exp(log_total(inside) - log_total(np.concatenate(laws.flat))).tolist()
    least = float(np.nan_to_num(least + np.diff(log_total(np.concatenate(laws.flat)))[0]))
    event = _event(
        f"{name} is above {least:.6g}", [{"kind": "log_ratio", "edges": [least]}], [[2], [3]]
    )
    return event | {"probability_a": min(p, 1.0), "probability_b": min(q, 1.0)}


def of_cells(partition: Partition, claim: Claim, structure: Structure) -> Evidence:
    """Describe a partition's best union of cells, or their log ratios if the claim has no event."""
    score, (p, q, edges, unseen), _ = partition
    assert score is not None
    labels = [structure.label(entry + 1) for entry in score.entries]
    name = f"a fitted score of ({', '.join([*labels[:4], '…'] if len(labels) > 4 else labels)})"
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
