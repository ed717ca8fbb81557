"""Holds the claim against the low bits of the floats that the mechanism really releases."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from auditor.job import Job
from auditor.posterior.runner import PosteriorRunner
from auditor.report.model import Fields
from auditor.runtime.compiled import CompiledRunner
from auditor.runtime.plain import BatchedRunner
from auditor.runtime.runner import Runner
from auditor.search.low_bits import BitEvent, bit_events
from auditor.spec.claims import Promise
from auditor.spec.datasets import Pair, fingerprint, length, pair_as_data
from auditor.spec.relaxations import PopulationClaim
from auditor.stats.betting import margin_in_nats, mean_lower_bound, mean_upper_bound

_MOST_PAIRS, _MOST_SETS, _LEAST_RUNS = 8, 16, 200
_SHARE_FOR_SEARCH = 0.4
_NUMBERS_IN_CALL = 2**21
_EVENT = np.array([1.0, 0.0])


class _Lead(NamedTuple):
    promise: float
    pair: Pair
    event: BitEvent


def audit_floats(job: Job, claim: Promise, runs: int, error_rate: float) -> Fields:
    """A report's `floats`, from at most this many runs.

    Guarantee: `lower` exceeds the loss of the float program with probability at most `error_rate`.
    Assumes: independent runs. The pair and the event are frozen before those that are counted.
    """
    if isinstance(job.runner, PosteriorRunner) or isinstance(claim, PopulationClaim):
        why = "they are looked for only in a mechanism that is run, under a worst-case claim"
        return _finding("inconclusive", 0.0, 0, None, why)
    job.stage, started = "reading low bits", job.budget.used
    # Compiled runs draw noise in the auditor's own way, so their bits are not the model's.
    is_compiled = isinstance(job.runner, CompiledRunner)
    runner = BatchedRunner(job.runner.setting) if is_compiled else job.runner
    pairs = list(_pairs(job, runner))[: int(_SHARE_FOR_SEARCH * runs / (2 * _LEAST_RUNS))]
    if not pairs:
        return _finding("inconclusive", 0.0, 0, None, "too few runs: raise --samples or --time")
    most = max(1, _NUMBERS_IN_CALL // job.runner.widest_form.rows)
    each = min(most, int(_SHARE_FOR_SEARCH * runs / (2 * len(pairs))))
    later = (runs - 2 * each * len(pairs)) // 2
    leads = [lead for pair in pairs for lead in _leads(job, runner, pair, each, later, error_rate)]
    if not leads:
        note = "no fractional float was released, so there were no low bits to read"
        return _finding("not_refuted", 0.0, job.budget.used - started, None, note)
    _, pair, event = max(leads, key=lambda lead: lead.promise)

    hits, done = np.zeros(2), 0
    while done < later and not (done and job.budget.is_late()):
        step = min(most, later - done, max(later // 8, 1))
        job.spend(2 * step)
        hits += [event.hits(runner.run(side, job.fresh_seed(), step)) for side in pair]
        done += step
    lower, used = _lower(job, hits, done, error_rate), job.budget.used - started
    witness = Fields(
        pair_as_data(pair),
        difference=job.domain._difference(pair),
        event=Fields(event.as_data(runner.widest_form)),
        probability_a=float(hits[0] / done),
        probability_b=float(hits[1] / done),
    )
    if claim._is_refuted_by(lower):
        return _finding("violated", lower, used, witness)
    if not claim._is_refuted_by(_lower(job, done * _EVENT, done, error_rate)):
        return _finding(
            "inconclusive", lower, used, witness, "too few runs: raise --samples or --time"
        )
    note = (
        "only the place of the lowest set bit was read, so other leaks in the bits could be missed"
    )
    return _finding("not_refuted", lower, used, witness, note)


def _finding(verdict: str, lower: float, runs: int, witness: Fields | None, *notes: str) -> Fields:
    return Fields(verdict=verdict, lower=lower, samples=runs, witness=witness, notes=list(notes))


def _pairs(job: Job, runner: Runner) -> Iterator[Pair]:
    """Bits differ most where one side adds its noise to 0, as blank records tend to make it."""
    domain, found = job.domain, [job.best.pair] if job.best and job.best.pair else []
    turns = zip(domain._isolated_seeds(runner.hints), domain._seeds(runner.hints), strict=False)
    pairs = itertools.chain(found, *itertools.islice(turns, 4 * _MOST_PAIRS))
    distinct = {frozenset(map(fingerprint, pair)): pair for pair in pairs}
    usable = (
        pair
        for key, pair in distinct.items()
        if len(key) == 2 and domain._are_neighbours(pair) and all(map(runner.can_run, pair))
    )
    return itertools.islice(usable, _MOST_PAIRS)


def _leads(
    job: Job, runner: Runner, pair: Pair, runs: int, later: int, error_rate: float
) -> Iterator[_Lead]:
    """Cells are ranked on half of the runs, and the best number of them is read off the rest."""
    job.spend(2 * runs)
    drawn = [runner.run(side, job.fresh_seed(), runs) for side in pair]
    factors, half = {1.0, *(float(max(length(side), 1)) for side in pair)}, runs // 2
    margin = margin_in_nats(error_rate) / later
    for ordered, (on_a, on_b) in ((pair, drawn), (pair.reversed(), drawn[::-1])):
        for ranked in bit_events(on_a[:, :half], on_b[:, :half], factors):
            in_a, in_b = (ranked.running_counts(side[:, half:]) for side in (on_a, on_b))
            p = np.maximum(in_a - 2 * np.sqrt(in_a), 0) / (runs - half)
            q = (in_b + 2 * np.sqrt(in_b) + 1) / (runs - half) + margin
            # The loss may be slow to compute, so only a few of the sets are scored.
            sizes = np.unique(np.geomspace(1, max(p.size, 1), _MOST_SETS).astype(int))[: p.size]
            for size in sizes.tolist():
                event = ranked._replace(cells=ranked.cells[:size])
                yield _Lead(_loss(job, p[size - 1], q[size - 1]), ordered, event)


def _lower(job: Job, hits: np.ndarray, runs: int, error_rate: float) -> float:
    on_a, on_b = (np.array([count, runs - count]) for count in hits)
    p = mean_lower_bound(_EVENT, on_a, error_rate=error_rate / 2)
    return _loss(job, p, mean_upper_bound(_EVENT, on_b, error_rate=error_rate / 2))


def _loss(job: Job, p: float, q: float) -> float:
    """Of an event with these probabilities. It rises as they move apart."""
    if p <= q:
        return 0.0
    laws = ([math.log(x), math.log1p(-x) if x < 1 else -math.inf] for x in (p, q))
    return float(job.claim._loss_floor(*map(np.array, laws)))
