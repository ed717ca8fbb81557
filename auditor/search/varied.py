"""Races pairs of varied datasets by the likelihood ratios of their simplest events.

The main screen ranks pairs by how far the release moves. That favours the corners of the domain,
and overlooks a pair whose outputs differ seldom but then by much, as a quantile's do.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import rounding_of
from auditor.core.releases import padded
from auditor.job import Job
from auditor.program.affine import is_affine
from auditor.program.ir import Program
from auditor.program.noise import noise_rows
from auditor.search.pairs import affordable_pairs, varied_pairs
from auditor.search.partitions import movement
from auditor.spec.claims import ApproxDP, EventClaim, PureDP
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Pair

# In each stage a pair gets this many times its first runs, and this share of the first pairs go on.
# Mutants join them, so that every stage takes about as many runs.
_STAGES = (1, 1 / 8), (4, 1 / 32), (10, 1 / 64), (20, 1 / 128), (40, 0)
_LEAST_PAIRS, _MOST_PAIRS, _MOST_WINNERS, _MOST_ROWS = 40, 2000, 2, 3
# A score allows for so many standard errors of luck.
_CAUTION = 1.5
_MOST_EVEN_DRAWS = 64
_TAILS = 0.5 ** np.arange(4.5, 14, 0.5)
_SHARES = np.sort(np.concatenate([_TAILS, np.linspace(0.06, 0.94, 15), 1 - _TAILS]))

_Sampler = Callable[[Pair], list[np.ndarray]]


def sharper_pairs(job: Job, rivals: Sequence[Pair], runs_in_all: float, runs: int) -> list[Pair]:
    """Return the varied pairs that beat these rivals, the likelier dataset of each first.

    Each pair starts with so many `runs` on each side. The race ends once no pair leads.
    """
    program, rng = job.runner.typical_program, job.rng.spawn(1)[0]
    rows = job.runner.widest_structure.rows if job.runner.structures else 1
    count = affordable_pairs(job, min(int(runs_in_all / len(_STAGES) / (2 * runs)), _MOST_PAIRS))
    # The screen ranks the pairs of an affine release exactly.
    is_needless = job.budget.is_short or (program is not None and is_affine(program))
    is_affordable = count >= _LEAST_PAIRS and _STAGES[-1][0] * runs * rows < NUMBERS_IN_MEMORY
    if is_needless or not (is_affordable and isinstance(job.claim, PureDP | ApproxDP)):
        return []
    field: Iterable[Pair] = itertools.islice(varied_pairs(job, rng), count)
    winners, bars = list[Pair](), list[float]()
    for stage, (growth, kept) in enumerate(_STAGES):
        sample, ranked = _sampler(job, rng, growth * runs), []
        for pair in field:
            if job.budget.is_late(0.35) or job.budget.left < 16 * growth * runs:
                return winners
            if not job.has_judged(pair):
                job.note_pair(pair)
            ranked.append(_sharpness(job, pair, sample))
        ranked.sort(key=lambda scored: -scored[0])
        if stage:
            bars.append(max((_sharpness(job, x, sample)[0] for x in rivals), default=0.0))
            winners = [pair for score, pair in ranked[:_MOST_WINNERS] if score > np.mean(bars)]
        if not (winners if stage else ranked):
            return []
        best = [pair for _, pair in ranked[: math.ceil(kept * count)]]
        mutants = _mutants(job, best[: 1 + len(best) // 4], rng)
        field = [*best, *itertools.islice(mutants, (1 + bool(stage)) * len(best))]
    return winners


def _mutants(job: Job, parents: list[Pair], rng: np.random.Generator) -> Iterator[Pair]:
    for parent in itertools.islice(itertools.cycle(parents), _MOST_PAIRS):
        pair = job.domain._mutated(rng, parent, job.runner.hints)
        if pair and job.domain._are_neighbours(pair) and all(map(job.runner.can_run, pair)):
            yield pair


def _sampler(job: Job, rng: np.random.Generator, runs: int) -> _Sampler:
    """Return a function that runs any pair on one set of noise.

    Where it can, it spreads that noise evenly, as a Sobol' sequence, so that luck ranks few pairs.
    """
    runner, program, seed = job.runner, job.runner.typical_program, int(rng.integers(2**62))
    even, rows = runner, _plain_draws(program)
    if isinstance(runner, CompiledRunner) and 0 < rows <= _MOST_EVEN_DRAWS:
        from scipy.stats import qmc  # It is slow to import.

        points = qmc.Sobol(rows, seed=rng).random_base2((runs - 1).bit_length())
        even = runner.on_uniforms(points[:runs].T)

    def sample(pair: Pair) -> list[np.ndarray]:
        programs = isinstance(even, CompiledRunner) and even.matching_programs(pair)
        fit = programs and all(_plain_draws(each) == rows for each in programs)
        job.spend(2 * runs)
        return padded(list((even if fit else runner).run_each([(x, seed, runs) for x in pair])))

    return sample


def _plain_draws(program: Program | None) -> int:
    return 0 if program is None or program.has_other_randomness else noise_rows(program)


def _sharpness(job: Job, pair: Pair, sample: _Sampler) -> tuple[float, Pair]:
    """Score a pair by its best tail or bin of one entry, less its likely error, and order it."""
    runner, claim, (on_a, on_b) = job.runner, job.claim, sample(pair)
    assert isinstance(claim, EventClaim)
    moved, best = movement(on_a, on_b, rounding_of(runner, *pair)), (0.0, pair)
    for row in np.argsort(-moved, kind="stable")[: min(_MOST_ROWS, np.count_nonzero(moved))]:
        pooled = np.sort(np.append(on_a[row], on_b[row]))
        edges = np.unique(pooled[(_SHARES * pooled.size).astype(int)])
        bins = (np.searchsorted(edges, side[row]) for side in (on_a, on_b))
        counts = np.array([np.bincount(own, minlength=edges.size + 1) for own in bins])
        hits = np.hstack([counts.cumsum(axis=1), counts[:, ::-1].cumsum(axis=1), counts]) + 2.0
        # On the same noise, one side's tail mostly lies within the other's.
        is_nested = (np.arange(hits.shape[1]) < 2 * counts.shape[1]) & (
            runner.typical_program is not None
        )
        for ordered, (high, low) in (pair, hits), (pair.reversed(), hits[::-1]):
            error = np.sqrt(np.abs(1 / low + np.where(is_nested, -0.5, 1) / high))
            log_high, log_low = np.log(np.array([high, low]) / on_a.shape[1])
            with np.errstate(all="ignore"):
                losses = claim._event_loss(log_high - _CAUTION * error, log_low)
            best = max(best, (float(np.fmax(losses, 0).max()), ordered), key=lambda each: each[0])
    return best
