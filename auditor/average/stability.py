"""Measures stability: the most that one record can change the expected loss on any record."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from auditor.average.sources import REPLICATE_DRAWS, ReleaseSampler, release_sampler_for
from auditor.errors import Inconclusive, NotApplicable
from auditor.job import Finding, Job
from auditor.methods import exact
from auditor.methods.enumeration import whole_listing
from auditor.methods.enumerators import MOST_NUMBERS, Enumerator, enumerator_for
from auditor.population import Loss, finite
from auditor.posterior.runner import PosteriorRunner
from auditor.posterior.search import MILDER, milder
from auditor.search.pairs import affordable_pairs, climb
from auditor.spec.datasets import (
    Dataset,
    Pair,
    as_data,
    changed_rows,
    concatenate,
    cut,
    length,
    stacked,
    take,
)
from auditor.spec.records import Records
from auditor.stats.intervals import mean_interval

_MOST_LISTED_RECORDS, _RANDOM_RECORDS = 256, 12
_MOST_LISTED_PAIRS, _MOST_SAMPLED_PAIRS = 200, 64
_SHARE_FOR_SEARCH = 0.4
_LEAST_REPLICATES = 32
_NUMBERS_IN_CALL = 2**20


class _TestSet(NamedTuple):
    """The expected losses on a and on b are compared on these records."""

    records: Dataset
    are_all: bool

    @classmethod
    def of(cls, job: Job) -> "_TestSet":
        domain = job.domain._private
        assert isinstance(domain, Records)
        record = domain._record
        if record._count <= _MOST_LISTED_RECORDS:
            return cls(record._all(), True)
        landmarks = take(record._landmarks(job.runner.hints), slice(2 * _RANDOM_RECORDS))
        return cls(concatenate(landmarks, record._random(job.rng, _RANDOM_RECORDS)), False)

    def on(self, pair: Pair) -> Dataset:
        """Return the records, with the pair's changed ones too, which a release tends to fit."""
        if self.are_all:
            return self.records
        private = pair.private
        own = concatenate(*(side.own for side in cut(private, changed_rows(private))))
        return concatenate(self.records, take(own, [0, -1]))


class _Plan(NamedTuple):
    """A plan divides the budget between the search for a pair and its confirmation."""

    # The search tries `pairs` pairs, with `in_search` replicates on each side.
    pairs: int
    in_search: int
    # The confirmation makes `calls` calls, with `in_call` replicates on each side.
    in_call: int
    calls: int
    # One replicate costs this many runs.
    runs: int


def measure_stability(job: Job) -> Finding:
    """Search for the pair and the record on which the expected loss changes most.

    Guarantee: it is exact where the traces can be enumerated, and otherwise an asymptotic lower
    bound. The pair and the record are fixed before the runs that confirm them.
    Assumes: the loss has a finite variance.
    Source: Wang, Lei and Fienberg (2016) define it. The bound is Student's, on paired runs.
    """
    job.stage = "measuring stability"
    sampler, test_set = release_sampler_for(job), _TestSet.of(job)
    loss = sampler.loss()
    with suppress(NotApplicable):
        return _by_listing(job, enumerator_for(job.runner), sampler, loss, test_set)
    return _by_sampling(job, sampler, loss, test_set)


def _by_listing(
    job: Job, enumerator: Enumerator, sampler: ReleaseSampler, loss: Loss, test_set: _TestSet
) -> Finding:
    """Compute exact expected losses, on every pair if possible and else on those of a search."""
    traces = enumerator.count(job.domain._typical())

    def expected(stack: Dataset, records: Dataset) -> np.ndarray:
        """Return the expected loss by dataset and record."""
        listed = enumerator.listed(stack)
        job.spend(listed.log_mass.size)
        entries, chances = sampler.entries_of(listed.releases), np.exp(listed.log_mass)
        table = loss.on_each(entries.reshape(chances.size, -1), records).reshape(*chances.shape, -1)
        return np.einsum("dt,dtr->dr", chances, finite(np.where(chances[..., None] > 0, table, 0)))

    with suppress(NotApplicable):
        each = length(test_set.records) * max(1, MOST_NUMBERS // loss.affordable)
        listing, _ = whole_listing(job, enumerator, numbers_each=each)
        means = np.concatenate([expected(stack, test_set.records) for stack in listing.stacks])
        changes = means[listing.pairs[:, 0]] - means[listing.pairs[:, 1]]
        worst = int(changes.max(axis=1).argmax())
        pair = job.domain._in_order(Pair(*map(listing.dataset, listing.pairs[worst])))
        return _exact(pair, test_set.records, changes[worst], is_complete=test_set.are_all)

    def changes_of(pair: Pair) -> np.ndarray:
        on_a, on_b = (expected(stacked([dataset]), test_set.on(pair))[0] for dataset in pair)
        return on_a - on_b

    def score(pair: Pair) -> float | None:
        is_affordable = job.budget.left >= 2 * sum(map(enumerator.count, pair)) + 2 * traces
        return float(np.abs(changes_of(pair)).max()) if is_affordable else None

    most = min(
        _MOST_LISTED_PAIRS, max(16, loss.affordable // (4 * traces * length(test_set.records)))
    )
    found = exact.worst_pair(job, score, most)
    if found is None:
        raise NotApplicable
    return _exact(found, test_set.on(found), changes_of(found), is_complete=False)


def _exact(pair: Pair, records: Dataset, changes: np.ndarray, *, is_complete: bool) -> Finding:
    worst = int(np.abs(changes).argmax())
    change, ordered = abs(float(changes[worst])), pair if changes[worst] >= 0 else pair.reversed()
    evidence = {"record": as_data(take(records, (worst, ...)))}
    limits = exact.rounded_down(change), change, change if is_complete else None
    return Finding("exact", "exact", *limits, ordered, evidence, tuple, is_complete)


def _plan(job: Job, sampler: ReleaseSampler, loss: Loss, records: int) -> _Plan:
    budget, pairs = job.budget, affordable_pairs(job, _MOST_SAMPLED_PAIRS)
    if isinstance(job.runner, PosteriorRunner):
        if job.runner.is_finite:
            raise Inconclusive("it could not be listed: raise --samples, or audit a smaller case")
        pairs = max(2, min(pairs, loss.affordable // (4 * REPLICATE_DRAWS * records)))
        is_sampled = job.runner.integrator(job.domain._typical()).name == "nuts"
        plan = _Plan(pairs, 1, _LEAST_REPLICATES // (2 if is_sampled else 1), 1, sampler.runs)
        budget.require(2 * (pairs + plan.in_call * plan.runs), "measuring a pair")
        return plan
    budget.plan_for_speed(job.runner)
    each_side = min(budget.planned, loss.affordable // (4 * records)) // 2
    searched = int(_SHARE_FOR_SEARCH * each_side)
    pairs, left = min(pairs, searched // _LEAST_REPLICATES), each_side - searched
    if not pairs > 0:
        raise Inconclusive("the budget is too small to measure it: raise --samples or --time")
    in_call = max(1, min(left, _NUMBERS_IN_CALL // (records + job.runner.widest_structure.rows)))
    return _Plan(pairs, min(searched // pairs, in_call), in_call, left // in_call, 1)


def _by_sampling(job: Job, sampler: ReleaseSampler, loss: Loss, test_set: _TestSet) -> Finding:
    plan, seed = _plan(job, sampler, loss, length(test_set.records)), job.fresh_seed()

    def changes_of(sides: list[np.ndarray], records: Dataset) -> np.ndarray:
        """Return the change in loss by replicate and record. Both sides had the same noise."""
        on_a, on_b = (loss.on_each(each.reshape(-1, each.shape[-1]), records) for each in sides)
        with np.errstate(invalid="ignore"):
            return (on_a - on_b).reshape(len(sides[0]), -1, length(records)).mean(axis=1)

    def sketch(pair: Pair) -> np.ndarray:
        sides = [sampler.sketched(dataset, seed, plan.in_search) for dataset in pair]
        means = changes_of(sides, test_set.on(pair)).mean(axis=0)
        return np.where(np.isfinite(means), means, 0.0)

    def score(pair: Pair) -> float:
        job.spend(2 * plan.in_search)
        with suppress(Inconclusive):
            return float(np.abs(sketch(pair)).max())
        return -1.0

    with job.runner.repeating(seed):
        pair = (
            climb(job, score, max(1, plan.pairs - 1), time_share=0.5, resolution=1e-3).best[0].pair
        )

    def measured(pair: Pair, *notes: str) -> Finding:
        with job.runner.repeating(seed):
            means = sketch(pair)
        worst, drawn = int(np.abs(means).argmax()), list[np.ndarray]()
        record = take(test_set.on(pair), [worst])
        while len(drawn) < plan.calls and not (drawn and job.budget.is_late()):
            job.spend(2 * plan.in_call * plan.runs)
            fresh = job.fresh_seed()
            sides = [sampler.replicated(dataset, fresh, plan.in_call) for dataset in pair]
            drawn.append(changes_of(sides, record)[:, 0])
        sign = 1 if means[worst] >= 0 else -1
        changes = sign * finite(np.hstack(drawn))
        lower, estimate, _ = mean_interval(changes, error_rate=job.errors.spend())
        limits, ordered = (max(lower, 0.0), max(estimate, 0.0), None), Pair(*pair[::sign])
        evidence, notes = {"record": as_data(take(record, (0, ...)))}, notes + sampler.notes
        return Finding(sampler.method, "asymptotic", *limits, ordered, evidence, tuple, notes=notes)

    try:
        return measured(pair)
    except Inconclusive:
        can_repeat = job.runner.is_posterior and job.budget.left >= 2 * plan.in_call * plan.runs
        if not (mild := can_repeat and milder(job, pair)):
            raise
        return measured(mild, MILDER)
