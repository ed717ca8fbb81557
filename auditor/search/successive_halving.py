"""Searches for witnesses by sampling, where runs are cheap.

A quick screen ranks many pairs, and successive halving gives more runs to the best of them.
Gradients of the log probability suggest further pairs. If the release is wide, a last stage refines
the threshold of the leading event.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from auditor.backends.runner import rounding_of
from auditor.backends.threads import parallel_map
from auditor.core.events import Entry, Event, Statistic
from auditor.core.releases import padded
from auditor.job import Job
from auditor.program.affine import is_affine
from auditor.program.interpreter import NO_DERIVATIVE
from auditor.search.pairs import affordable_pairs, climb
from auditor.search.partitions import fine_axis, movement, partitions, tamed
from auditor.search.proposals import (
    ConfirmationPlan,
    Proposal,
    Sample,
    best_of,
    propose,
    rankings_by_caution,
    rescored,
    tabulate,
)
from auditor.search.varied import sharper_pairs
from auditor.search.wide import WIDE_ROWS, diagonal_projection, step_scores
from auditor.spec.claims import VariationalClaim
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Dataset, Pair, columns, fingerprint
from auditor.spec.domain import interleave

# The stages get these shares of the planned runs.
_SCREEN_SHARE, _HALVING_SHARE, _GRADIENT_SHARE, _REFINING_SHARE = 0.07, 0.25, 0.08, 0.15
_SCORING_SHARE, _VARIED_SHARE, _VARIED_RUNS = 0.14, 0.2, 400
_ROUND_SIZES = (32, 12, 5, 3)
# These are for a search that follows another, or that is one of several for a row.
_FEWER_ROUND_SIZES = (8, 3)
_LEAST_ROUND_RUNS, _MOST_ROUND_RUNS = 80, 250_000
_MOST_REFINING_RUNS, _MOST_FITTED_RUNS = 250_000, 4096
# A less cautious proposal is confirmed too if its forecast is this many times the safe one's.
_WORTH_A_TRIAL = 1.005

# Each number in a dataset costs one more pass of forward differentiation.
_LONGEST_VECTOR = 64
_LEAST_HITS, _MOST_PAIRS, _LEAST_ASCENT_RUNS = 30, 4, 10_000
_PAIRS_BESIDE_A_PROOF = 40


def find_witnesses(
    job: Job, methods: tuple[str, ...], margin_in_nats: float
) -> tuple[list[Proposal], int]:
    """Return the proposals worth confirming, and the last round's runs on each side."""
    budget = job.budget
    plan = ConfirmationPlan(job.claim, budget.planned * 0.3, margin_in_nats, methods)
    # A variant that follows another on one domain takes over its screen, and its refined pairs.
    screen, leads = (job.domain, type(job.runner)), job.leads.within(job.domain)
    is_first = screen not in job.leads.screened
    if is_first:
        job.leads.screened[screen], bases = _screen(job)
    else:
        bases = leads[-2:]
    contenders, steepest = job.leads.screened[screen], []
    if is_first and job.effort >= 1 and not job.runner.is_slow_to_compile:
        leads += sharper_pairs(job, bases, _VARIED_SHARE * budget.planned, _VARIED_RUNS)
    if "trace" in methods and contenders:
        pilot = min(
            budget.planned // 400, 5000, NUMBERS_IN_MEMORY // job.runner.widest_structure.rows
        )
        if 0 < 8 * pilot < budget.left:
            job.spend(job.runner.tune_coupling(contenders[0], job.fresh_seed(), pilot))
        steepest = _steepest_pairs(job, bases, margin_in_nats)
    # Such a claim is confirmed on common noise, so its rounds need no replays. They are shorter, to
    # leave runs for the scores of the one pair that wins.
    is_scored = all(isinstance(each, VariationalClaim) for each in job.claim._measures())
    allowance = _HALVING_SHARE * budget.planned / (3 if "trace" in methods or is_scored else 2)
    sizes = [
        size
        for size in (_ROUND_SIZES if is_first and job.effort >= 1 else _FEWER_ROUND_SIZES)
        if size == _ROUND_SIZES[-1] or allowance / 5 / size >= _LEAST_ROUND_RUNS
    ]
    # Each two sizes of dataset need a coupling of their own. If that is slow to compile, only the
    # winner gets one.
    is_slow = job.runner.is_slow_to_compile
    defers_trace = is_slow and len(methods) > 1 and len(job.sizes_tried) > 1 and not is_scored
    round_plan = plan._replace(methods=("counts",)) if defers_trace or is_scored else plan
    results: list[list[Proposal]] = []
    runs = seed = 0
    for size in sizes:
        if results and budget.is_late(0.5):
            break
        contenders = contenders[:size]
        # The gradients' pairs join late, since their events may be too rare for the short rounds.
        # So do the varied pairs and the other variants', which have won a race already.
        if (steepest or leads) and size == sizes[max(len(sizes) - 2, 0)]:
            kept = contenders[:3] if results or not leads else contenders
            contenders = list({p.key: p for p in kept + steepest + leads}.values())
        # The last round also fits the event, so it gets a double share.
        share = (2 if size == _ROUND_SIZES[-1] else 1) / (len(sizes) + 1) / max(len(contenders), 1)
        runs = max(2, min(int(allowance * share), most_runs(job.runner.widest_structure.rows)))
        seed = job.fresh_seed()
        results = _round(job, contenders, seed, runs, round_plan) or results
        contenders = _survivors(results)
    if not results:
        return [], 0
    if defers_trace and not budget.is_late(0.4):
        results += _round(job, [_leader(results).pair], seed, runs, plan)
    leader, may_ascend = _leader(results), is_first and "trace" in methods and not is_slow
    if refined := refine_threshold(job, leader, round_plan if is_scored else plan):
        results.append(refined)
    elif is_scored:
        return [_rescored(job, leader, runs, round_plan)], runs
    elif may_ascend and runs >= _LEAST_ASCENT_RUNS and not budget.is_late(0.5):
        ascended = _ascended_pair(job, leader, runs // 2)
        results += _round(job, [ascended] if ascended else [], seed, runs, plan)
    safe, *bolder = (max(level, key=lambda p: p.forecast) for level in zip(*results, strict=True))
    bolder = [each for each in bolder if each.forecast > _WORTH_A_TRIAL * safe.forecast]
    return [safe, *bolder], runs


def most_runs(rows: int) -> int:
    """Return the most runs on one dataset that a round may make, for a release of so many rows.

    The default budget about reaches this, so that a larger one takes no more memory.
    """
    numbers = min(max(8192 * rows, NUMBERS_IN_MEMORY // 4), NUMBERS_IN_MEMORY)
    return max(16, min(numbers // rows, _MOST_ROUND_RUNS))


def _screen(job: Job) -> tuple[list[Pair], list[Pair]]:
    """Return ordered pairs for the first round, and the leading pairs.

    Both datasets get the same noise, so a few runs show how far the release moves.
    """
    planned, seed = job.budget.planned, job.fresh_seed()
    rows = max((structure.rows for structure in job.runner.structures.values()), default=1)
    in_memory = max(4, NUMBERS_IN_MEMORY // 16 // rows)
    runs = int(min(max(math.sqrt(planned) / 5, 2), 2048, in_memory))
    most = affordable_pairs(job, max(2, min(int(_SCREEN_SHARE * planned / (2 * runs)), 1000)))
    most = min(most, _PAIRS_BESIDE_A_PROOF) if job.budget.is_short else most
    runner = job.runner.for_short_calls(runs, 2 * most)

    def score(pair: Pair) -> float | None:
        if job.budget.left < 2 * runs:
            return None
        on_a, on_b = padded([runner.run(dataset, seed, runs) for dataset in pair])
        job.spend(2 * runs)
        return float(movement(on_a, on_b, rounding_of(job.runner, *pair)).sum())

    # Movement misjudges discrete outputs, so the domain's own first choices are kept too.
    judged = job.judged.copy()
    found = climb(job, score, most, time_share=0.2, resolution=1e-3)
    job.judged &= judged  # Movement is no variant's own loss.
    contenders = [ordered for pair in found.pairs for ordered in (pair, pair.reversed())]
    return contenders, [ranking[0].pair for ranking in found if ranking]


def _round(
    job: Job, contenders: list[Pair], seed: int, runs: int, plan: ConfirmationPlan
) -> list[list[Proposal]]:
    """Propose events for each pair. All run on the same noise, so that luck affects ranks less."""
    runner = job.runner

    def affordable() -> Iterator[tuple[Pair, bool]]:
        for number, pair in enumerate(contenders):
            is_traced = "trace" in plan.methods and runner.can_couple(pair)
            cost = (3 if is_traced else 2) * runs
            if job.budget.left < cost or (number and job.budget.is_late(0.5)):
                return
            job.spend(cost)
            job.judged.add(hash(pair.unordered_key))
            yield pair, is_traced

    def judge(pair: Pair, is_traced: bool) -> list[Proposal]:
        sample = Sample.drawn(runner, pair, seed, runs, is_traced=is_traced)
        return propose(pair, sample, rounding_of(runner, *pair), runner.widest_structure, plan)

    with runner.repeating(seed):
        return list(parallel_map(judge, affordable(), job.jobs))


def _rescored(job: Job, leader: Proposal, runs: int, plan: ConfirmationPlan) -> Proposal:
    """Learn the leader's scores on more runs than the last round's, since noisy ones cost power."""
    budget = job.budget
    affordable = min(_SCORING_SHARE * budget.planned, budget.left / 4) / 2
    more = min(int(affordable), most_runs(job.runner.widest_structure.rows))
    if more < runs or budget.is_late(0.5):
        return leader
    job.spend(2 * more)
    sample = Sample.drawn(job.runner, leader.pair, job.fresh_seed(), more, is_traced=False)
    return rescored(leader, sample, plan)


def _leader(results: list[list[Proposal]]) -> Proposal:
    """Return the safe proposal with the highest forecast."""
    return max((result[0] for result in results), key=lambda proposal: proposal.forecast)


def _survivors(results: list[list[Proposal]]) -> list[Pair]:
    """Rank the pairs for the next round, in turn from the ranking at each level of caution."""
    ranked = interleave(*reversed(rankings_by_caution(results)))
    return list({id(proposal.pair): proposal.pair for proposal in ranked}.values())


def _steepest_pairs(job: Job, leaders: Sequence[Pair], margin_in_nats: float) -> list[Pair]:
    """Return pairs that step from the leaders' datasets b along a gradient, the best first.

    The mean of the score function in an event is the gradient of the event's log probability. So
    one set of runs serves every neighbour and every output, and finds rare outputs with a high
    loss, which successive halving has too few runs to see.
    """
    if not job.domain._follows_gradients:
        return []
    usable = (pair for pair in leaders if job.runner.can_couple(pair))
    bases = {fingerprint(pair.b): np.asarray(pair.b) for pair in usable}

    def tasks() -> Iterator[tuple[Job, np.ndarray, int, int, float]]:
        budget = job.budget
        for b in bases.values():
            in_memory = NUMBERS_IN_MEMORY // (b.size + job.runner.widest_structure.rows)
            runs = int(
                min(_GRADIENT_SHARE * budget.planned / len(bases), in_memory, budget.left / 4)
            )
            if (
                1 < b.size <= _LONGEST_VECTOR
                and runs > 10 * _LEAST_HITS
                and not budget.is_late(0.3)
            ):
                job.spend(runs)
                yield job, b, job.fresh_seed(), runs, margin_in_nats

    found = itertools.chain.from_iterable(parallel_map(_steepest_neighbours, tasks(), job.jobs))
    ranked = sorted(found, key=lambda entry: -entry[0])
    distinct = {pair.key: pair for _, pair in ranked}
    chosen = [pair for pair in distinct.values() if job.domain._are_neighbours(pair)][:_MOST_PAIRS]
    for pair in chosen:
        job.note_pair(pair)
    return chosen


def _steepest_neighbours(
    job: Job, b: np.ndarray, seed: int, runs: int, margin_in_nats: float
) -> list[tuple[float, Pair]]:
    """Return a forecast bound and the worst neighbour of b, for each cell with a steep gradient."""
    try:
        releases, scores = job.runner.scores(b, seed, runs)
    except NO_DERIVATIVE:
        return []
    rounding, ranked = rounding_of(job.runner, b), []
    for axes in partitions(releases, releases, rounding, job.runner.widest_structure):
        table = tabulate(axes, Sample(releases, releases), runs)
        hits = table.counts(table.on_b)
        common = np.flatnonzero(hits >= _LEAST_HITS)
        gradients = (
            np.array([table.counts(table.on_b, row)[common] for row in scores]) / hits[common]
        )
        errors = scores.std(axis=1)[:, None] / np.sqrt(hits[common])
        # Slopes too small to tell from noise move together. That finds what they share, such as a
        # threshold, and adds no spurious gain.
        is_faint = np.abs(gradients) < 2.5 * errors
        pooled = (gradients * is_faint).sum(axis=0) / np.maximum(is_faint.sum(axis=0), 1)
        gradients = np.where(is_faint, pooled, gradients)
        for cell in np.argsort(-(np.abs(gradients) - errors / 2).sum(axis=0))[: 4 * _MOST_PAIRS]:
            pair = job.domain._steepest(b, gradients[:, cell])
            step = np.asarray(pair.a) - np.asarray(pair.b)
            later_hits = hits[common[cell]] / runs * job.budget.planned / 4
            penalty = float(np.linalg.norm(step * errors[:, cell])) + margin_in_nats / later_hits
            ranked.append((float(gradients[:, cell] @ step) - penalty, pair))
    return ranked


def _ascended_pair(job: Job, proposal: Proposal, runs: int) -> Pair | None:
    """Take one gradient step up a witness's loss, in both the differing and the shared records."""
    runner, pair = job.runner, proposal.pair
    is_real = any(column.dtype.kind == "f" for column in columns(pair.a))
    if not (is_real and proposal.event.is_set and runner.can_couple(pair)):
        return None
    # The screen ranks the pairs of an affine release exactly.
    typical = runner.typical_program
    if (typical and is_affine(typical)) or job.budget.left < 20 * runs:
        return None
    seed = job.fresh_seed()

    def gradient(dataset: Dataset) -> Dataset:
        inside = proposal.event.cell_of(runner.run(dataset, seed, runs)) < len(proposal.event.cells)
        return runner.gradient(dataset, seed, inside)

    job.spend(4 * runs)
    try:
        with runner.repeating(seed):
            gradients = list(parallel_map(gradient, zip(pair), job.jobs))
    except NO_DERIVATIVE:
        return None
    moved = job.domain._ascended(pair, Pair(*gradients))
    if moved is None or moved.key == pair.key:
        return None
    job.note_pair(moved)
    return moved if job.domain._are_neighbours(moved) else None


def refine_threshold(job: Job, leader: Proposal, plan: ConfirmationPlan) -> list[Proposal] | None:
    """Propose events far in the tails of a wide release, or return None if that does not apply.

    Statistics are fitted on as many of the leading pair's runs as fit in memory. Of later runs only
    those statistics are kept, so that there can be many more of them.
    """
    runner, pair, budget = job.runner, leader.pair, job.budget
    structure, is_traced = runner.widest_structure, leader.method == "trace"
    cost = 3 if is_traced else 2
    runs = int(min(_REFINING_SHARE * budget.planned, budget.left / 2) / cost)
    size = min(NUMBERS_IN_MEMORY // structure.rows, _MOST_FITTED_RUNS, runs // 4)
    has_atoms = any(axis.atoms for axis in leader.event.axes)
    if structure.rows <= WIDE_ROWS or has_atoms or size < 16 or budget.is_late(0.5):
        return None
    job.spend(2 * size)
    first = Sample.drawn(runner, pair, job.fresh_seed(), size, is_traced=False)
    a, b = tamed(first.on_a), tamed(first.on_b)
    rounding = rounding_of(runner, *pair)
    fits = [
        *filter(None, [diagonal_projection(a, b, rounding)]),
        *step_scores(a, b, rounding, structure),
    ]
    if not fits:
        return None
    statistics = [statistic for statistic, _ in fits]

    def reduced(seed: int) -> list[np.ndarray]:
        *sides, weights = Sample.drawn(runner, pair, seed, size, is_traced=is_traced)
        parts = [
            np.array([each(side) for each in statistics]) for side in sides if side is not None
        ]
        return parts if weights is None else [*parts, weights]

    chunks = min(runs, _MOST_REFINING_RUNS) // size - 1
    job.spend(chunks * size * cost)
    drawn = parallel_map(reduced, [(job.fresh_seed(),) for _ in range(chunks)], job.jobs)
    sample = Sample(*(np.concatenate(parts, axis=-1) for parts in zip(*drawn, strict=True)))
    learned = [side[:, : chunks * size // 2] for side in (sample.on_a, sample.on_b)]
    axes = [(fine_axis(Entry(row), fit[1], *learned),) for row, fit in enumerate(fits)]
    return [
        each._replace(
            event=_on_release(each.event, statistics),
            nested_events=_on_release(each.nested_events, statistics),
        )
        for each in best_of(axes, pair, sample, plan)
    ]


def _on_release(event: Event, statistics: list[Statistic]) -> Event:
    """Rewrite an event on a row of these statistics' values as an event on the release itself."""
    (axis,) = event.axes
    assert isinstance(axis.statistic, Entry)
    return replace(event, axes=(replace(axis, statistic=statistics[axis.statistic.row]),))
