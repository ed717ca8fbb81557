"""Holds the claim against the low bits of the floats that the mechanism really releases."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from auditor.job import Inconclusive, Job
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
_SHARE_FOR_SEARCH, _MOST_IN_SEARCH, _USUAL_RUNS = 0.4, 20_000, 400_000
_TOO_FEW = "the runs were too few to show a leak there: raise --samples or --time"
_NUMBERS_IN_CALL = 2**21
_EVENT = np.array([1.0, 0.0])


class _Lead(NamedTuple):
    promise: float
    pair: Pair
    event: BitEvent


def audit_floats(job: Job, claim: Promise, worst: Pair | None) -> Fields:
    """A report's `floats`. `worst` is the pair that the real-number audit found.

    Guarantee: `lower` exceeds the float program's loss with probability at most `job.error_rate`.
    Assumes: independent runs. The pair and the event are frozen before those that are counted.
    """
    if isinstance(job.runner, PosteriorRunner) or isinstance(claim, PopulationClaim):
        why = "they are read only for a worst-case claim, and not from a computed posterior"
        return _finding(job, "inconclusive", 0.0, None, why)
    try:
        return _searched_and_counted(job, claim, worst)
    except Inconclusive as reason:  # A call hung, or ended its process.
        return _finding(job, "inconclusive", 0.0, None, str(reason))


def _searched_and_counted(job: Job, claim: Promise, worst: Pair | None) -> Fields:
    job.stage, budget, runner = "reading low bits", job.budget, job.runner
    if isinstance(runner, CompiledRunner):  # It draws noise in its own way, with other bits.
        runner = BatchedRunner(runner.setting)
    budget.plan_for_speed(runner)
    runs = budget.planned if budget.is_given else min(budget.planned, _USUAL_RUNS)
    pairs = list(_pairs(job, runner, worst))[: int(_SHARE_FOR_SEARCH * runs / (2 * _LEAST_RUNS))]
    if not pairs:
        return _finding(job, "inconclusive", 0.0, None, _TOO_FEW)
    most = max(2, _NUMBERS_IN_CALL // job.runner.widest_form.rows)
    each = min(most, int(_SHARE_FOR_SEARCH * runs / (2 * len(pairs))), _MOST_IN_SEARCH)
    later = (runs - 2 * each * len(pairs)) // 2
    leads = (lead for pair in pairs for lead in _leads(job, runner, pair, each, later))
    best = max(leads, key=lambda lead: lead.promise, default=None)
    if best is None:
        note = "no fractional float was released, so there were no low bits to read"
        return _finding(job, "not_refuted", 0.0, None, note)

    hits, done, lower = np.zeros(2), 0, 0.0
    while done < later and not (done and budget.is_late()):
        step = min(most, later - done, max(later // 8, 1))
        job.spend(2 * step)
        hits += [best.event.hits(runner.run(side, job.fresh_seed(), step)) for side in best.pair]
        done += step
        lower = _lower(job, hits, done)
        if claim._is_refuted_by(lower) and not budget.is_given:
            break
    witness = Fields(
        pair_as_data(best.pair),
        difference=job.domain._difference(best.pair),
        event=Fields(best.event.as_data(runner.widest_form)),
        probability_a=float(hits[0] / done),
        probability_b=float(hits[1] / done),
    )
    if claim._is_refuted_by(lower):
        return _finding(job, "violated", lower, witness)
    if not claim._is_refuted_by(_lower(job, done * _EVENT, done)):
        return _finding(job, "inconclusive", lower, witness, _TOO_FEW)
    note = "only the place of the lowest set bit was read, so other leaks could be missed"
    return _finding(job, "not_refuted", lower, witness, note)


def _finding(job: Job, verdict: str, lower: float, witness: Fields | None, *notes: str) -> Fields:
    runs = job.budget.used
    return Fields(verdict=verdict, lower=lower, samples=runs, witness=witness, notes=list(notes))


def _pairs(job: Job, runner: Runner, worst: Pair | None) -> Iterator[Pair]:
    """Bits differ most where one side adds its noise to 0, as blank records tend to make it."""
    domain, found = job.domain, [worst] if worst else []
    turns = zip(domain._isolated_seeds(runner.hints), domain._seeds(runner.hints), strict=False)
    pairs = itertools.chain(found, *itertools.islice(turns, 4 * _MOST_PAIRS))
    distinct = {frozenset(map(fingerprint, pair)): pair for pair in pairs}
    usable = (
        pair
        for key, pair in distinct.items()
        if len(key) == 2 and domain._are_neighbours(pair) and all(map(runner.can_run, pair))
    )
    return itertools.islice(usable, _MOST_PAIRS)


def _leads(job: Job, runner: Runner, pair: Pair, runs: int, later: int) -> Iterator[_Lead]:
    """Cells are ranked on half of the runs, and the best number of them is read off the rest."""
    job.spend(2 * runs)
    drawn = [runner.run(side, job.fresh_seed(), runs) for side in pair]
    factors, half = {1.0, *(float(max(length(side), 1)) for side in pair)}, runs // 2
    margin = margin_in_nats(job.error_rate) / later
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


def _lower(job: Job, hits: np.ndarray, runs: int) -> float:
    on_a, on_b = (np.array([count, runs - count]) for count in hits)
    p = mean_lower_bound(_EVENT, on_a, error_rate=job.error_rate / 2)
    return _loss(job, p, mean_upper_bound(_EVENT, on_b, error_rate=job.error_rate / 2))


def _loss(job: Job, p: float, q: float) -> float:
    """Of an event with these probabilities. It rises as they move apart."""
    if p <= q:
        return 0.0
    laws = ([math.log(x), math.log1p(-x) if x < 1 else -math.inf] for x in (p, q))
    return float(job.claim._loss_floor(*map(np.array, laws)))
