"""Finds a pair whose b gives an exactly Gaussian release, and a score that tells a from it.

Training on no records, or on blank ones, leaves only the noise. That is also the pair on which an
accountant's bound for subsampled Gaussian noise is attained.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from auditor.backends.compiled import CompiledRunner
from auditor.core.events import Stepwise
from auditor.job import Job
from auditor.program.gaussian_part import gaussian_rows, linear_law
from auditor.program.ir import Program
from auditor.program.noise import gaussian_sites, run_on, standard_noise
from auditor.program.subsampling import Indicators, find_indicators
from auditor.program.survey import cost_of
from auditor.search.pairs import Scored, ascended_canary, precisions
from auditor.search.wide import groupings, innovations, rates_and_shifts, step_directions
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Pair, fingerprint, length
from auditor.stats.tilting import StepScores

_ISOLATED_SEEDS, _OTHER_SEEDS = 60, 12
_RUNS, _SHARE_OF_RUNS = 64, 0.1
_NEAR_TIE = 0.5

_LEAST_PILOT_RUNS, _PILOT_RUNS = 64, 2048
# A later fit must be this much better, since earlier ones have simpler pairs and fewer steps.
_CLEARLY_BETTER = 1.04
# These limit how far the steps' covariance on b is from the identity, and how far a step's value in
# floating point is from its formula.
_MOST_COVARIANCE_ERROR, _MOST_ROUNDING = 1e-7, 1e-3

# A linear law holds the steps' directions, their centres, and their slopes in the noise.
_Law = tuple[sparse.csr_array, np.ndarray, sparse.csr_array]


class NullLaw(NamedTuple):
    """On b, the statistic's steps are `slopes`·z, which are independent and standard normal."""

    pair: Pair
    on_a: Program
    statistic: Stepwise
    slopes: sparse.csr_array
    coins: Indicators
    # This is the largest gap that was seen between that formula and a run in floating point.
    rounding: float
    runs_per_batch: int


def isolated_pairs(job: Job, runner: CompiledRunner) -> list[Pair]:
    """Return a few pairs, all of one size, that move the Gaussian part of the release most."""
    budget, seed, scored = job.budget, job.fresh_seed(), list[Scored]()
    most = int(_SHARE_OF_RUNS * budget.planned / (2 * _RUNS))
    for pair, rows in itertools.islice(_candidates(job, runner), most):
        job.spend(2 * _RUNS)
        job.note_pair(pair)
        on_a, on_b = (runner.run(side, seed, _RUNS)[rows] for side in pair)
        gaps = np.nan_to_num(on_a - on_b).clip(-1e50, 1e50)
        scored.append(Scored(float(gaps.mean(axis=1) ** 2 @ precisions(on_b)), pair))
        if budget.is_late(0.25) and any(each.score for each in scored):
            break
    # Near ties are luck. Among them the smallest b is quickest to run, and the first reads best.
    least = _NEAR_TIE * max((each.score for each in scored), default=0.0)
    tied = [each for each in scored if each.score > least]
    if not tied:
        return []
    size = min(length(each.pair.b) for each in tied)
    tied = [each for each in tied if length(each.pair.b) == size]
    first, best = tied[0].pair, max(tied, key=lambda each: each.score).pair
    pairs = [first] if best is first else [first, best]
    if budget.is_late(0.25):
        return pairs
    programs = runner.matching_programs(best)
    assert programs is not None
    ascended = ascended_canary(job, best, only_rows=gaussian_rows(programs[1], best.b))
    return [*pairs, ascended] if ascended else pairs


def _candidates(job: Job, runner: CompiledRunner) -> Iterator[tuple[Pair, np.ndarray]]:
    """Yield the pairs whose release on b has Gaussian rows, each with those rows."""
    isolated = itertools.islice(job.domain._isolated_seeds(runner.hints), _ISOLATED_SEEDS)
    others = itertools.islice(job.domain._seeds(runner.hints), _OTHER_SEEDS)
    rows: dict[object, np.ndarray] = {}
    both_ways = ((pair, pair.reversed()) for pair in (*job.leads.pairs, *others))
    for pair in itertools.chain(isolated, *both_ways):
        if job.budget.is_late(0.5):
            return
        programs = runner.matching_programs(pair) if job.domain._are_neighbours(pair) else None
        if programs is None or gaussian_sites(programs[0]) != gaussian_sites(programs[1]):
            continue
        key = fingerprint(pair.b)
        if key not in rows:
            rows[key] = gaussian_rows(programs[1], pair.b)
        if rows[key].size:
            yield pair, rows[key]


def fit_null(job: Job, runner: CompiledRunner, pairs: list[Pair], runs: int) -> NullLaw | None:
    """Choose the pair and the grouping into steps with the best forecast, in about `runs` runs."""
    pairs = pairs if runs >= len(pairs) * _PILOT_RUNS else pairs[-1:]
    pilot = min(runs // (4 * len(pairs)), _PILOT_RUNS)  # The pilot runs twice on each side.
    best: NullLaw | None = None
    for pair in pairs:
        programs = runner.matching_programs(pair)
        assert programs is not None
        if pilot < _LEAST_PILOT_RUNS or job.budget.is_late(0.4 if best else 0.8):
            break
        for fit in _fits(job, pair, *programs, pilot):
            if best is None or _predicted_kl(fit) > _CLEARLY_BETTER * _predicted_kl(best):
                best = fit
    return best


def _fits(job: Job, pair: Pair, on_a: Program, on_b: Program, runs: int) -> list[NullLaw]:
    """Fit a null law for each grouping of the release into steps, from pilot runs."""
    seed = job.fresh_seed()
    size = max(2, min(NUMBERS_IN_MEMORY // cost_of(on_a).held, runs // 2))
    batches = runs // size

    def pilot() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield the same batches on every call, since they may not fit in memory together."""
        rng = np.random.default_rng(seed)
        for _ in range(batches):
            job.spend(2 * size)
            noise = standard_noise(on_a, rng, size)
            own = noise._replace(uniforms=standard_noise(on_b, rng, size).uniforms)
            yield run_on(on_a, pair.a, noise), run_on(on_b, pair.b, own), *noise

    rows, totals = gaussian_rows(on_b, pair.b), np.zeros((2, on_b.structure.rows))
    for a, b, _, _ in pilot():
        totals[:, rows] += (a[rows] - b[rows]).mean(axis=1), b[rows].var(axis=1)
    with np.errstate(all="ignore"):
        weights = np.nan_to_num(totals[0] / totals[1], posinf=0.0, neginf=0.0)
    if not weights.any():
        return []
    laws = [
        law
        for steps in groupings(on_b.structure)
        if (law := _whitened_law(on_b, pair, steps, weights))
    ]
    moves: list[list[np.ndarray]] = [[] for _ in laws]
    errors, uniforms = np.zeros(len(laws)), []
    for a, b, normals, drawn in pilot():
        uniforms.append(drawn[: 8 * NUMBERS_IN_MEMORY // (batches * size)].astype(np.float32))
        for number, (directions, centres, slopes) in enumerate(laws):
            expected = centres[:, None] + slopes @ normals
            errors[number] = np.maximum(errors[number], np.abs(directions @ b - expected).max())
            moves[number].append(np.nan_to_num(directions @ a - expected).clip(-1e50, 1e50))
    fitted = [
        _fitted(pair, on_a, law, np.hstack(moved), np.hstack(uniforms), float(error), size)
        for law, moved, error in zip(laws, moves, errors, strict=True)
        if error <= _MOST_ROUNDING
    ]
    return [fit for fit in fitted if fit]


def _whitened_law(on_b: Program, pair: Pair, steps: np.ndarray, weights: np.ndarray) -> _Law | None:
    """Whiten the steps on b. Return None unless they are then independent and standard."""
    plain = step_directions(steps, weights)
    directions = innovations(plain, linear_law(on_b, pair.b, plain)[1])
    if directions is None:
        return None
    # The bound assumes this law, so it is read off the final directions, and not derived from the
    # first ones, whose rounding the whitening magnifies.
    centres, _, slopes = linear_law(on_b, pair.b, directions)
    error = abs(slopes @ slopes.T - sparse.eye_array(centres.size)).sum(axis=1).max()
    return (directions, centres, slopes) if error <= _MOST_COVARIANCE_ERROR else None


def _fitted(
    pair: Pair,
    on_a: Program,
    law: _Law,
    moves: np.ndarray,
    uniforms: np.ndarray,
    rounding: float,
    size: int,
) -> NullLaw | None:
    """Fit each step's rate and shift to its moves on a. Return None if no step moves."""
    rates, shifts = rates_and_shifts(moves)
    kept = np.flatnonzero(np.abs(shifts) > 10 * rounding)
    if not kept.size:
        return None
    signed = sparse.diags_array(np.sign(shifts), format="csr")[kept]
    directions, centres, slopes = (signed @ part for part in law)
    sizes = np.abs(shifts[kept])
    coins = find_indicators(signed @ moves > 0.2 * sizes[:, None], uniforms)
    scores = StepScores(coins.rates(otherwise=rates[kept]), sizes)
    return NullLaw(pair, on_a, Stepwise(directions, centres, scores), slopes, coins, rounding, size)


def _predicted_kl(null: NullLaw) -> float:
    """Return the KL divergence of a from b under the fitted model."""
    scores = null.statistic.scores
    log_masses, ratios = scores.modelled
    by_kind = (np.exp(log_masses) * ratios).sum(axis=(1, 2))
    return float(by_kind[scores.kinds[1]].sum())
