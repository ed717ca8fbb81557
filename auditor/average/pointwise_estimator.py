"""Bounds the pure ε of many pairs from below, each by the ratio of two densities at one point."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

from auditor.average.critics import fresh_keys
from auditor.average.estimators import Estimator, LossQuery, PairBatch
from auditor.backends.compiled import CompiledRunner
from auditor.errors import NotApplicable
from auditor.job import Job
from auditor.program.densities import ATOM, Columns, Density, densities_of
from auditor.program.families import Shiftable
from auditor.program.interpreter import compiled
from auditor.program.peeling import noisy_recovery
from auditor.spec.claims import PureDP
from auditor.spec.datasets import columns
from auditor.stats.intervals import Bounds, jackknife, standard_errors

_MOST_WORK, _MOST_PAIRS, _LEAST_PAIRS, _WORK_IN_A_BATCH = 5_000_000_000, 16_384, 256, 2**25
# The point is one of a few runs, or lies so many deviations out, along the move or its signs.
_RUNS, _TRIED_RUNS = 16, 4
_ALONG_MOVE, _ALONG_SIGNS = np.array([-3.0, -1.0, 1.0, 3.0]), np.array([-4.0, 4.0])
# These count the shifts of the lattice on which the point is chosen, and on which it is confirmed.
_PILOT_SHIFTS, _SHIFTS = 3, 16


class PointwiseEstimator(Estimator):
    """This handles a release that determines its noise steps, and so has their density."""

    method = "trace"
    is_thread_safe = is_biased_low = True
    most_for_a_quantile = _MOST_PAIRS

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        program = job.runner.typical_program
        densities = densities_of(program) if program and isinstance(job.claim, PureDP) else []
        if not (program and densities and densities[0].is_of_release):
            raise NotApplicable
        self._density = density = densities[0]
        points = _TRIED_RUNS + _ALONG_MOVE.size + _ALONG_SIGNS.size
        work = 2 * (points * _PILOT_SHIFTS + _SHIFTS) * density.work_again + 6 * density.work
        # A map that is undone here has not been tried in floating point.
        if noisy_recovery(program, encloses=True).undoes_curve or _LEAST_PAIRS * work > _MOST_WORK:
            raise NotApplicable
        self.guarantee = "asymptotic" if density.steps.hidden else "exact"
        self.affordable = min(_MOST_WORK // work, _MOST_PAIRS)
        self.batch = 2 ** int(np.clip(math.log2(_WORK_IN_A_BATCH / work), 1, 8))
        self.notes[
            "each pair's loss is the ratio of its densities at one output, and a rarer output may "
            "have a higher one: there is no upper bound"
        ] = None

    def expect(self, pairs: int, rivals: int = 1) -> None:
        if pairs * rivals > 2 * self.affordable:
            raise NotApplicable

    def runs(self, bases: int, pairs: int) -> int:
        return 2 * _RUNS * pairs

    def measure(self, batch: PairBatch, query: LossQuery, seed: int) -> Bounds:
        """Choose an output for each pair, and then compute the log ratio there afresh.

        Guarantee: exact with no hidden draws, and otherwise asymptotic in the lattice's shifts.
        Assumes: the densities are continuous at that output, so that its neighbourhood has nearly
        the same ratio, and the claim is measured in both directions.
        """
        runner, count = self.job.runner, batch.owners.size
        assert isinstance(runner, CompiledRunner)
        assert query.both_ways
        if any(runner.traced(dataset) != runner.typical_program for dataset in batch.pair(0)):
            raise NotApplicable
        stacks, rng, parts = batch.stacks, np.random.default_rng(seed), []
        at_best_point = _at_best_point(self._density)
        for start in range(0, count, self.batch):
            places = np.minimum(np.arange(start, start + self.batch), count - 1)
            parts.append(at_best_point(*map(columns, stacks.take(places)), fresh_keys(rng, 1)[0]))
        found = np.concatenate(parts)[:count]
        if not np.all(np.abs(found) < ATOM / 2):
            raise NotApplicable
        loss, margin = found[:, 0, 0] - found[:, 1, 0], 0.0
        if self._density.steps.hidden:
            assert query.errors is not None
            whole = logsumexp(found, axis=2)
            left_out = logsumexp(found, axis=-1, b=1 - np.eye(_SHIFTS)[:, None, None])
            loss, error = jackknife(whole[:, 0] - whole[:, 1], left_out[..., 0] - left_out[..., 1])
            margin = error * standard_errors(_SHIFTS, query.errors.spend(count), are_draws=False)
        rounding = math.sqrt(runner.float_spacing) * (1 + np.abs(loss))
        lower = np.maximum(np.abs(loss) - margin - rounding, 0.0)
        return Bounds(lower, np.maximum(np.abs(loss) - rounding, 0.0), np.full(count, np.inf))


@lru_cache(maxsize=8)
def _at_best_point(density: Density) -> Callable[..., Any]:
    # The pairs share their noise, since each bound holds by itself and is then far cheaper.
    return compiled(jax.vmap(partial(_log_densities, density), (0, 0, None)), quick_compile=True)


def _log_densities(density: Density, a: Columns, b: Columns, key: Array) -> Array:
    """Give the log densities by (dataset, shift), at the point whose ratio looks surest."""
    both = jax.tree.map(lambda *sides: jnp.stack(sides), list(a), list(b))
    for_runs, for_pilot, for_last = jax.random.split(key, 3)

    def noises(key: Array, count: int) -> Any:
        return jax.vmap(density.noise)(jax.random.split(key, count))

    def at(points: Any, key: Array, shifts: int) -> Array:
        by_shift = jax.vmap(density.log_density, (None, None, 0))
        by_point = jax.vmap(by_shift, (None, 0, None))
        noise = noises(key, shifts if density.steps.hidden else 1)
        return jax.vmap(by_point, (0, None, None))(both, points, noise)

    runs, _ = jax.vmap(jax.vmap(density.sample, (None, 0)), (0, None))(
        both, noises(for_runs, _RUNS)
    )
    points = _candidates(density, runs)
    ratios = jnp.subtract(*at(points, for_pilot, _PILOT_SHIFTS))
    best = jnp.argmax(jnp.nan_to_num(jnp.abs(ratios.mean(axis=1)) - 3 * ratios.std(axis=1), nan=0))
    return at({label: x[best, None] for label, x in points.items()}, for_last, _SHIFTS)[:, 0]


def _candidates(density: Density, runs: dict[str, Array]) -> dict[str, Array]:
    """List points by site, from runs by (dataset, run). Only noise on a whole line is moved out."""
    families = {step.draw.site.label: step.draw.site.family for step in density.steps.all}
    points = {}
    for label, (on_a, on_b) in runs.items():
        family, far = families.get(label), _ALONG_MOVE.size + _ALONG_SIGNS.size
        outward = [jnp.broadcast_to(on_a[0], (far, *on_a.shape[1:]))]
        if isinstance(family, Shiftable) and not family.is_one_sided:
            move, deviations = (on_a - on_b).mean(axis=0), on_a.std(axis=0)
            along = move * jnp.sqrt(jnp.sum(deviations**2) / (jnp.sum(move**2) + 1e-300))
            outward = [
                (on_a + on_b).mean(axis=0) / 2 + jnp.tensordot(lengths, direction, 0)
                for lengths, direction in (
                    (_ALONG_MOVE, along),
                    (_ALONG_SIGNS, jnp.sign(move) * deviations),
                )
            ]
        points[label] = jnp.concatenate([on_a[:_TRIED_RUNS], *outward])
    return points
