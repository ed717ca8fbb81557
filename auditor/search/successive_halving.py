"""Finds witnesses by sampling: a quick screen of many pairs, successive halving, and a closer look.

Statistics are fitted on as many runs as fit in memory. Of later runs only those statistics are
kept, so the cut can be placed far into their tails.

Finds worse pairs from the score, whose mean in an event is its log probability's gradient.

One set of runs serves every neighbour and every output, so this finds rare outputs with a high
loss, which a race between pairs has too few runs to see.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import rounding_of
from auditor.backends.threads import side_by_side
from auditor.core.events import Entry, Event, Statistic
from auditor.core.releases import padded
from auditor.job import Job
from auditor.program.affine import is_affine
from auditor.program.interpreter import NO_DERIVATIVE
from auditor.program.ir import Program
from auditor.search.pairs import affordable_pairs, climb
from auditor.search.partitions import fine_axis, movement, partitions, tamed
from auditor.search.proposals import (
    ConfirmationPlan,
    Proposal,
    Sample,
    best_of,
    propose,
    rankings_by_lane,
    tabulate,
)
from auditor.search.wide import WIDE_ROWS, diagonal_projection, step_scores
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Dataset, Pair, columns, fingerprint
from auditor.spec.domain import in_turns

_SHARE_FOR_GRADIENTS = 0.08
# Each number of the vector is one more pass of forward differentiation.
_LONGEST_VECTOR = 64
_LEAST_HITS = 30
_MOST_PAIRS = 4


def steepest_pairs(job: Job, leaders: Sequence[Pair], margin_in_nats: float) -> list[Pair]:
    """Ordered pairs that start from the leaders' datasets b, the most promising first."""
    if not job.domain._follows_gradients:
        return []
    usable = (pair for pair in leaders if job.runner.can_couple(pair))
    bases = {fingerprint(pair.b): np.asarray(pair.b) for pair in usable}

    def tasks() -> Iterator[tuple[Job, np.ndarray, int, int, float]]:
        budget = job.budget
        for b in bases.values():
            in_memory = NUMBERS_IN_MEMORY // (b.size + job.runner.widest_structure.rows)
            runs = int(
                min(_SHARE_FOR_GRADIENTS * budget.planned / len(bases), in_memory, budget.left / 4)
            )
            if (
                1 < b.size <= _LONGEST_VECTOR
                and runs > 10 * _LEAST_HITS
                and not budget.is_late(0.3)
            ):
                job.spend(runs)
                yield job, b, job.fresh_seed(), runs, margin_in_nats

    found = itertools.chain.from_iterable(side_by_side(_from_base, tasks(), job.jobs))
    ranked = sorted(found, key=lambda entry: -entry[0])
    distinct = {pair.key: pair for _, pair in ranked}
    chosen = [pair for pair in distinct.values() if job.domain._are_neighbours(pair)][:_MOST_PAIRS]
    for pair in chosen:
        job.note_pair(pair)
    return chosen


def ascended_pair(job: Job, proposal: Proposal, runs: int) -> Pair | None:
    """One step up the loss of a witness, in the records that differ and in the shared ones."""
    runner, pair = job.runner, proposal.pair
    is_real = any(column.dtype.kind == "f" for column in columns(pair.a))
    if not (is_real and proposal.event.is_set and runner.can_couple(pair)):
        return None
    # The screen ranks the pairs of an affine release exactly.
    typical = runner.typical if isinstance(runner, CompiledRunner) else None
    if (isinstance(typical, Program) and is_affine(typical)) or job.budget.left < 20 * runs:
        return None
    seed = job.fresh_seed()

    def gradient(dataset: Dataset) -> Dataset:
        inside = proposal.event.cell_of(runner.run(dataset, seed, runs)) < len(proposal.event.cells)
        return runner.gradient(dataset, seed, inside)

    job.spend(4 * runs)
    try:
        with runner.repeating(seed):
            gradients = list(side_by_side(gradient, zip(pair), job.jobs))
    except NO_DERIVATIVE:
        return None
    moved = job.domain._ascended(pair, Pair(*gradients))
    if moved is None or moved.key == pair.key:
        return None
    job.note_pair(moved)
    return moved if job.domain._are_neighbours(moved) else None


def _from_base(
    job: Job, b: np.ndarray, seed: int, runs: int, margin_in_nats: float
) -> list[tuple[float, Pair]]:
    """For each steep cell of outputs, its worst neighbour and the bound that it promises."""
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
            doubt = float(np.linalg.norm(step * errors[:, cell])) + margin_in_nats / later_hits
            ranked.append((float(gradients[:, cell] @ step) - doubt, pair))
    return ranked


_SCREEN_SHARE, _RACE_SHARE = 0.07, 0.25
_FIELD_SIZES = (32, 12, 5, 3)
_WORTH_A_TRIAL = 1.005
_LEAST_RACE_RUNS = 80
_LEAST_ASCENT_RUNS = 10_000
_MOST_RACE_RUNS = 250_000

_SHARE = 0.15
_MOST_RUNS, _MOST_FITTED_RUNS = 250_000, 4096


def find_witnesses(
    job: Job, methods: tuple[str, ...], margin_in_nats: float
) -> tuple[list[Proposal], int]:
    """The proposals worth confirming, and how many runs on each side they were chosen from."""
    budget = job.budget
    plan = ConfirmationPlan(job.claim, budget.planned * 0.3, margin_in_nats, methods)
    field, bases = _screen(job)
    favourites = []
    if "trace" in methods and field:
        pilot = min(
            budget.planned // 400, 5000, NUMBERS_IN_MEMORY // job.runner.widest_structure.rows
        )
        if 0 < 8 * pilot < budget.left:
            job.spend(job.runner.tune_coupling(field[0], job.fresh_seed(), pilot))
        favourites = steepest_pairs(job, bases, margin_in_nats)
    allowance = _RACE_SHARE * budget.planned / (3 if "trace" in methods else 2)
    sizes = [
        size
        for size in _FIELD_SIZES
        if size == _FIELD_SIZES[-1] or allowance / 5 / size >= _LEAST_RACE_RUNS
    ]
    # Each two sizes of dataset compile a replay of their own, so then only the winner gets one.
    is_slow = job.runner.is_slow_to_compile
    defers_trace = is_slow and len(methods) > 1 and len(job.sizes_tried) > 1
    heat = plan._replace(methods=("counts",)) if defers_trace else plan
    results: list[list[Proposal]] = []
    runs = seed = 0
    for size in sizes:
        if results and budget.is_late(0.5):
            break
        field = field[:size]
        # Their events may be too rare to show in the short early rounds.
        if favourites and size == sizes[max(len(sizes) - 2, 0)]:
            field = list({p.key: p for p in field[:3] + favourites}.values())
        # The last round also fits the event, so it gets a double share.
        share = (1 + (size == _FIELD_SIZES[-1])) / (len(sizes) + 1) / max(len(field), 1)
        runs = max(2, min(int(allowance * share), most_runs(job.runner.widest_structure.rows)))
        seed = job.fresh_seed()
        results = _round(job, field, seed, runs, heat) or results
        field = _survivors(results)
    if not results:
        return [], 0
    if defers_trace and not budget.is_late(0.4):
        results += _round(job, [_leader(results).pair], seed, runs, plan)
    leader = _leader(results)
    if closer := closer_look(job, leader, plan):
        results.append(closer)
    elif "trace" in methods and runs >= _LEAST_ASCENT_RUNS and not (is_slow or budget.is_late(0.5)):
        ascended = ascended_pair(job, leader, runs // 2)
        results += _round(job, [ascended] if ascended else [], seed, runs, plan)
    safe, *bolder = (max(lane, key=lambda p: p.forecast) for lane in zip(*results, strict=True))
    return [
        safe,
        *(each for each in bolder if each.forecast > _WORTH_A_TRIAL * safe.forecast),
    ], runs


def _leader(results: list[list[Proposal]]) -> Proposal:
    return max((result[0] for result in results), key=lambda proposal: proposal.forecast)


def most_runs(rows: int) -> int:
    """The default budget about reaches this, so that a larger one takes no more memory."""
    numbers = min(max(8192 * rows, NUMBERS_IN_MEMORY // 4), NUMBERS_IN_MEMORY)
    return max(16, min(numbers // rows, _MOST_RACE_RUNS))


def _screen(job: Job) -> tuple[list[Pair], list[Pair]]:
    """Ordered pairs to race, and the leaders. With shared noise, few runs show what moves."""
    planned, seed = job.budget.planned, job.fresh_seed()
    in_memory = max(
        4,
        NUMBERS_IN_MEMORY // 16 // max((f.rows for f in job.runner.structures.values()), default=1),
    )
    runs = int(min(max(math.sqrt(planned) / 5, 2), 2048, in_memory))
    most = affordable_pairs(job, max(2, min(int(_SCREEN_SHARE * planned / (2 * runs)), 1000)))

    def score(pair: Pair) -> float | None:
        if job.budget.left < 2 * runs:
            return None
        on_a, on_b = padded([job.runner.run(dataset, seed, runs) for dataset in pair])
        job.spend(2 * runs)
        return float(movement(on_a, on_b, rounding_of(job.runner, *pair)).sum())

    # Movement misjudges discrete outputs, so the domain's own first choices race too.
    found = climb(job, score, most, time_share=0.2, resolution=1e-3)
    field = [ordered for pair in found.pairs for ordered in (pair, pair.reversed())]
    return field, [ranking[0].pair for ranking in found if ranking]


def _round(
    job: Job, field: list[Pair], seed: int, runs: int, plan: ConfirmationPlan
) -> list[list[Proposal]]:
    """All pairs run on the same noise, so that luck does less to rank them."""
    runner = job.runner

    def entrants() -> Iterator[tuple[Pair, bool]]:
        for number, pair in enumerate(field):
            is_traced = "trace" in plan.methods and runner.can_couple(pair)
            cost = (2 + is_traced) * runs
            if job.budget.left < cost or (number and job.budget.is_late(0.5)):
                return
            job.spend(cost)
            yield pair, is_traced

    def judge(pair: Pair, is_traced: bool) -> list[Proposal]:
        sample = Sample.drawn(runner, pair, seed, runs, is_traced=is_traced)
        return propose(pair, sample, rounding_of(runner, *pair), runner.widest_structure, plan)

    with runner.repeating(seed):
        return list(side_by_side(judge, entrants(), job.jobs))


def _survivors(results: list[list[Proposal]]) -> list[Pair]:
    """The rankings of the lanes, taken in turns."""
    ranked = in_turns(*reversed(rankings_by_lane(results)))
    return list({id(proposal.pair): proposal.pair for proposal in ranked}.values())


def closer_look(job: Job, leader: Proposal, plan: ConfirmationPlan) -> list[Proposal] | None:
    """As `propose`, on the leader's pair. None for a release that the race sees well enough."""
    runner, pair, budget = job.runner, leader.pair, job.budget
    structure, is_traced = runner.widest_structure, leader.method == "trace"
    runs = int(min(_SHARE * budget.planned, budget.left / 2) / (2 + is_traced))
    size = min(NUMBERS_IN_MEMORY // structure.rows, _MOST_FITTED_RUNS, runs // 4)
    has_atoms = any(axis.atoms for axis in leader.event.axes)
    if structure.rows <= WIDE_ROWS or has_atoms or size < 16 or budget.is_late(0.5):
        return None
    job.spend(2 * size)
    first = Sample.drawn(runner, pair, job.fresh_seed(), size, is_traced=False)
    a = tamed(first.on_a)
    b = tamed(first.on_b)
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

    chunks = min(runs, _MOST_RUNS) // size - 1
    job.spend(chunks * size * (2 + is_traced))
    drawn = side_by_side(reduced, [(job.fresh_seed(),) for _ in range(chunks)], job.jobs)
    sample = Sample(*(np.concatenate(parts, axis=-1) for parts in zip(*drawn, strict=True)))
    learned = [side[:, : chunks * size // 2] for side in (sample.on_a, sample.on_b)]
    axes = [(fine_axis(Entry(row), fit[1], *learned),) for row, fit in enumerate(fits)]
    return [
        each._replace(
            event=_of(each.event, statistics), nested_events=_of(each.nested_events, statistics)
        )
        for each in best_of(axes, pair, sample, plan)
    ]


def _of(event: Event, statistics: list[Statistic]) -> Event:
    """The event on the release itself, where it was on an entry of these statistics."""
    (axis,) = event.axes
    assert isinstance(axis.statistic, Entry)
    return replace(event, axes=(replace(axis, statistic=statistics[axis.statistic.row]),))
