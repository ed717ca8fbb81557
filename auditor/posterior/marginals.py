"""The ratio of two marginal densities, at values of the revealed latents far into their tails.

Each marginal density is the normalising constant of the hidden latents, given the revealed ones.
"""

import math
from typing import NamedTuple

import numpy as np

from auditor.job import Job
from auditor.posterior.density import Targets
from auditor.posterior.gaussians import Gaussians
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.datasets import Dataset, Pair, stacked
from auditor.stats.intervals import standard_errors

_DISTANCES = 2.0 ** np.arange(0, 13, 2)
# The furthest point is often the hardest to integrate at.
_MOST_TRIED = 3


class Marginal(NamedTuple):
    # Of log p̃_a − log p̃_b.
    lower: float
    values: np.ndarray
    is_growing: bool


def highest_marginal_ratio(
    job: Job, pair: Pair, fits: tuple[Gaussians, Gaussians], error_rate: float
) -> Marginal | None:
    """The best of a few points, or None if none could be integrated.

    Guarantee: asymptotic. Points whose conditional law fails its diagnostics are left out.
    Assumes: the integrator finds all modes of the hidden latents there. Its nodes are fresh ones,
    and the points that are tried share the error rate.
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
    peak = runner.climber(pair).highest(*stacks, a, job.rng, certifies=False).point[0, : held.size]
    rays = [a.centre + sign * _DISTANCES[:, None] * move for sign in (1, -1)]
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
    best: Marginal | None = None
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
                row in (_DISTANCES.size - 1, 2 * _DISTANCES.size - 1)
                or np.abs(points[row]).max() > 99
            )
            rest = np.delete(guesses, row)[
                np.argsort(np.abs(np.delete(points, row, 0)).max(axis=1))
            ]
            is_growing = bool(is_far and estimate > np.median(rest[: rest.size // 2]) + 100)
            if best is None or lower > best.lower:
                best = Marginal(lower, found[0][2], is_growing)
    return best


def _normaliser(
    job: Job, dataset: Dataset, target: Targets, error_rate: float
) -> tuple[float, float, np.ndarray] | None:
    """Its log, how far off that may be, and the likeliest values."""
    assert isinstance(job.runner, PosteriorRunner)
    integrator = job.runner.integrator(dataset)
    if job.budget.left < 4 * integrator.least_careful_runs or job.budget.is_late():
        return None
    nodes = integrator.careful(target, job.rng, min(job.budget.left / 4, 2**17))
    job.spend(nodes.runs)
    if nodes.accounts[0].trouble:
        return None
    value, error = integrator.normaliser(target, nodes, job.rng)
    likeliest = nodes.values[:, [nodes.log_mass.argmax()]]
    rounding = float(integrator.density.errors(likeliest, target.data)[0, 0])
    errors = standard_errors(
        nodes.replicates, error_rate / (2 * _MOST_TRIED), are_draws=nodes.are_draws
    )
    return value, errors * error + rounding, likeliest[0, 0]
