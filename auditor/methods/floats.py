"""Holds the claim against the low bits of the floats that the mechanism really releases."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.plain import BatchedRunner
from auditor.backends.runner import Runner
from auditor.errors import Inconclusive
from auditor.job import Finding, Job
from auditor.methods.confirming import Doubling, Trial, confirm
from auditor.report.model import Fields
from auditor.search.low_bits import BitEvent, bit_events
from auditor.spec.datasets import Pair, fingerprint, length, pair_as_data
from auditor.spec.relaxations import PopulationClaim
from auditor.stats.betting import margin_in_nats, mean_lower_bound, mean_upper_bound

_MOST_PAIRS, _MOST_SETS, _LEAST_RUNS = 8, 16, 200
_SHARE_FOR_SEARCH, _MOST_IN_SEARCH, _USUAL_RUNS = 0.4, 20_000, 400_000
_TOO_FEW = "the runs were too few to show a leak there: raise --samples or --time"
_NUMBERS_IN_CALL = 2**21
_EVENT = np.array([1.0, 0.0])


class _Lead(NamedTuple):
    forecast: float
    pair: Pair
    event: BitEvent


def audit_floats(job: Job, worst: Pair | None) -> Fields:
    """Return a report's `floats`. `worst` is the pair that the real-number audit found.

    Guarantee: `lower` exceeds the float program's loss with the probability of `job.errors`.
    Assumes: independent runs. The pair and the event are frozen before those that are counted.
    """
    if job.runner.is_posterior or isinstance(job.stated_claim, PopulationClaim):
        why = "they are read only for a worst-case claim, and not from a computed posterior"
        return _finding(job, "inconclusive", 0.0, None, why)
    try:
        return _searched_and_counted(job, worst)
    except Inconclusive as reason:  # A call hung, or ended its process.
        return _finding(job, "inconclusive", 0.0, None, str(reason))


def _searched_and_counted(job: Job, worst: Pair | None) -> Fields:
    job.stage, budget, runner = "reading low bits", job.budget, job.runner
    if isinstance(runner, CompiledRunner):  # It draws noise in its own way, with other bits.
        runner = BatchedRunner(runner.setting)
    budget.plan_for_speed(runner)
    runs = budget.planned if budget.is_given else min(budget.planned, _USUAL_RUNS)
    pairs = list(_pairs(job, runner, worst))[: int(_SHARE_FOR_SEARCH * runs / (2 * _LEAST_RUNS))]
    if not pairs:
        return _finding(job, "inconclusive", 0.0, None, _TOO_FEW)
    most = max(2, _NUMBERS_IN_CALL // job.runner.widest_structure.rows)
    each = min(most, int(_SHARE_FOR_SEARCH * runs / (2 * len(pairs))), _MOST_IN_SEARCH)
    later = (runs - 2 * each * len(pairs)) // 2
    leads = (lead for pair in pairs for lead in _leads(job, runner, pair, each, later))
    best = max(leads, key=lambda lead: lead.forecast, default=None)
    if best is None:
        note = "no fractional float was released, so there were no low bits to read"
        return _finding(job, "not_refuted", 0.0, None, note)

    refutes, trial = job.stated_claim._is_refuted_by, _BitCounts(job, runner, best, most)
    schedule = Doubling(later / 4, 2 * later, lambda x: refutes(x.lower) and not budget.is_given)
    *_, found = None, *confirm(job, [trial], schedule)
    if found is None:
        return _finding(job, "inconclusive", 0.0, None, _TOO_FEW)
    witness = Fields(pair_as_data(best.pair), **found.evidence)
    if refutes(found.lower):
        return _finding(job, "violated", found.lower, witness)
    if not refutes(trial.detectable_loss()):
        return _finding(job, "inconclusive", found.lower, witness, _TOO_FEW)
    note = "only the place of the lowest set bit was read, so other leaks could be missed"
    return _finding(job, "not_refuted", found.lower, witness, note)


class _BitCounts(Trial):
    """This trial counts a frozen set of bit patterns on both datasets."""

    runs_per_unit = 2.0

    def __init__(self, job: Job, runner: Runner, lead: _Lead, units_per_chunk: int) -> None:
        self._job, self._runner, self._lead = job, runner, lead
        self.units_per_chunk = units_per_chunk
        self._hits, self._runs, self._error_rate = np.zeros(2), 0, job.errors.spend(2)

    def advance(self, chunks: Iterable[tuple[int, int]]) -> None:
        for seed, runs in chunks:
            for side, dataset in enumerate(self._lead.pair):
                self._hits[side] += self._lead.event.hits(
                    self._runner.run(dataset, seed + side, runs)
                )
            self._runs += runs

    def look(self) -> Finding:
        pair, (p, q) = self._lead.pair, (self._hits / self._runs).tolist()
        evidence = {
            "difference": self._job.domain._difference(pair),
            "event": Fields(self._lead.event.as_data(self._runner.widest_structure)),
            "probability_a": p,
            "probability_b": q,
        }
        lower = self._lower(self._hits)
        return Finding("counts", "finite_sample", lower, None, None, pair, evidence, tuple)

    def detectable_loss(self) -> float:
        return self._lower(self._runs * _EVENT)

    def _lower(self, hits: np.ndarray) -> float:
        on_a, on_b = (np.array([count, self._runs - count]) for count in hits)
        p = mean_lower_bound(_EVENT, on_a, error_rate=self._error_rate)
        return _loss(self._job, p, mean_upper_bound(_EVENT, on_b, error_rate=self._error_rate))


def _finding(job: Job, verdict: str, lower: float, witness: Fields | None, *notes: str) -> Fields:
    runs = job.budget.used
    return Fields(verdict=verdict, lower=lower, samples=runs, witness=witness, notes=list(notes))


def _pairs(job: Job, runner: Runner, worst: Pair | None) -> Iterator[Pair]:
    """Choose pairs to try. Bits differ most where one side adds its noise to 0."""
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
    """Rank the cells on half of the runs, and choose how many to take on the other half."""
    job.spend(2 * runs)
    drawn = [runner.run(side, job.fresh_seed(), runs) for side in pair]
    factors, half = {1.0, *(float(max(length(side), 1)) for side in pair)}, runs // 2
    margin = margin_in_nats(job.errors.rate) / later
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


def _loss(job: Job, p: float, q: float) -> float:
    """Return the loss that an event with these probabilities shows."""
    if p <= q:
        return 0.0
    laws = ([math.log(x), math.log1p(-x) if x < 1 else -math.inf] for x in (p, q))
    return float(job.claim._loss_floor(*map(np.array, laws)))
