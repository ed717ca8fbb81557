"""Finds witnesses by sampling: a quick screen of many pairs, successive halving, and a closer look.

Statistics are fitted on as many runs as fit in memory. Of later runs only those statistics are
kept, so the cut can be placed far into their tails.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from auditor.backends.runner import rounding_of
from auditor.backends.threads import side_by_side
from auditor.core.events import Entry, Event, Statistic
from auditor.core.releases import padded
from auditor.job import Job
from auditor.search.forecasts import ConfirmationPlan
from auditor.search.gradients import ascended_pair, steepest_pairs
from auditor.search.pairs import affordable_pairs, climb
from auditor.search.partitions import fine_axis, movement, tamed
from auditor.search.proposals import Proposal, Sample, best_of, propose, rankings_by_lane
from auditor.search.wide import WIDE_ROWS, diagonal_projection, step_scores
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Pair
from auditor.spec.turns import in_turns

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
        pilot = min(budget.planned // 400, 5000, NUMBERS_IN_MEMORY // job.runner.widest_form.rows)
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
        runs = max(2, min(int(allowance * share), most_runs(job.runner.widest_form.rows)))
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
    safe, *bolder = (max(lane, key=lambda p: p.promise) for lane in zip(*results, strict=True))
    return [safe, *(each for each in bolder if each.promise > _WORTH_A_TRIAL * safe.promise)], runs


def _leader(results: list[list[Proposal]]) -> Proposal:
    return max((result[0] for result in results), key=lambda proposal: proposal.promise)


def most_runs(rows: int) -> int:
    """The default budget about reaches this, so that a larger one takes no more memory."""
    numbers = min(max(8192 * rows, NUMBERS_IN_MEMORY // 4), NUMBERS_IN_MEMORY)
    return max(16, min(numbers // rows, _MOST_RACE_RUNS))


def _screen(job: Job) -> tuple[list[Pair], list[Pair]]:
    """Ordered pairs to race, and the leaders. With shared noise, few runs show what moves."""
    planned, seed = job.budget.planned, job.fresh_seed()
    in_memory = max(
        4, NUMBERS_IN_MEMORY // 16 // max((f.rows for f in job.runner.forms.values()), default=1)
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
        return propose(pair, sample, rounding_of(runner, *pair), runner.widest_form, plan)

    with runner.repeating(seed):
        return list(side_by_side(judge, entrants(), job.jobs))


def _survivors(results: list[list[Proposal]]) -> list[Pair]:
    """The rankings of the lanes, taken in turns."""
    ranked = in_turns(*reversed(rankings_by_lane(results)))
    return list({id(proposal.pair): proposal.pair for proposal in ranked}.values())


def closer_look(job: Job, leader: Proposal, plan: ConfirmationPlan) -> list[Proposal] | None:
    """As `propose`, on the leader's pair. None for a release that the race sees well enough."""
    runner, pair, budget = job.runner, leader.pair, job.budget
    form, is_traced = runner.widest_form, leader.method == "trace"
    runs = int(min(_SHARE * budget.planned, budget.left / 2) / (2 + is_traced))
    size = min(NUMBERS_IN_MEMORY // form.rows, _MOST_FITTED_RUNS, runs // 4)
    has_atoms = any(axis.atoms for axis in leader.event.axes)
    if form.rows <= WIDE_ROWS or has_atoms or size < 16 or budget.is_late(0.5):
        return None
    job.spend(2 * size)
    first = Sample.drawn(runner, pair, job.fresh_seed(), size, is_traced=False)
    a = tamed(first.on_a)
    b = tamed(first.on_b)
    rounding = rounding_of(runner, *pair)
    fits = [
        *filter(None, [diagonal_projection(a, b, rounding)]),
        *step_scores(a, b, rounding, form),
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
        each._replace(event=_of(each.event, statistics), ladder=_of(each.ladder, statistics))
        for each in best_of(axes, pair, sample, plan)
    ]


def _of(event: Event, statistics: list[Statistic]) -> Event:
    """The event on the release itself, where it was on an entry of these statistics."""
    (axis,) = event.axes
    assert isinstance(axis.statistic, Entry)
    return replace(event, axes=(replace(axis, statistic=statistics[axis.statistic.row]),))
