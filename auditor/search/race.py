"""Finds witnesses by sampling: a quick screen of many pairs, then successive halving."""

import math
from collections.abc import Iterator

from auditor.job import Job
from auditor.runtime.releases import padded
from auditor.runtime.workers import side_by_side
from auditor.search.closer_look import closer_look
from auditor.search.forecasts import Outlook
from auditor.search.gradients import ascended_pair, steepest_pairs
from auditor.search.pairs import affordable_pairs, climb
from auditor.search.partitions import movement
from auditor.search.proposals import Proposal, Sample, propose, rankings_by_lane
from auditor.search.rounding import rounding_of
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Pair
from auditor.spec.turns import in_turns

_SCREEN_SHARE, _RACE_SHARE = 0.07, 0.25
_FIELD_SIZES = (32, 12, 5, 3)
_WORTH_A_TRIAL = 1.005
_LEAST_RACE_RUNS = 80
_LEAST_ASCENT_RUNS = 10_000
_MOST_RACE_RUNS = 250_000


def find_witnesses(
    job: Job, methods: tuple[str, ...], margin_in_nats: float
) -> tuple[list[Proposal], int]:
    """The proposals worth confirming, and how many runs on each side they were chosen from."""
    budget = job.budget
    outlook = Outlook(job.claim, budget.planned * 0.3, margin_in_nats, methods)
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
    heat = outlook._replace(methods=("counts",)) if defers_trace else outlook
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
        results += _round(job, [_leader(results).pair], seed, runs, outlook)
    leader = _leader(results)
    if closer := closer_look(job, leader, outlook):
        results.append(closer)
    elif "trace" in methods and runs >= _LEAST_ASCENT_RUNS and not (is_slow or budget.is_late(0.5)):
        ascended = ascended_pair(job, leader, runs // 2)
        results += _round(job, [ascended] if ascended else [], seed, runs, outlook)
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
    job: Job, field: list[Pair], seed: int, runs: int, outlook: Outlook
) -> list[list[Proposal]]:
    """All pairs run on the same noise, so that luck does less to rank them."""
    runner = job.runner

    def entrants() -> Iterator[tuple[Pair, bool]]:
        for number, pair in enumerate(field):
            is_traced = "trace" in outlook.methods and runner.can_couple(pair)
            cost = (2 + is_traced) * runs
            if job.budget.left < cost or (number and job.budget.is_late(0.5)):
                return
            job.spend(cost)
            yield pair, is_traced

    def judge(pair: Pair, is_traced: bool) -> list[Proposal]:
        sample = Sample.drawn(runner, pair, seed, runs, is_traced=is_traced)
        return propose(pair, sample, rounding_of(runner, *pair), runner.widest_form, outlook)

    with runner.repeating(seed):
        return list(side_by_side(judge, entrants(), job.jobs))


def _survivors(results: list[list[Proposal]]) -> list[Pair]:
    """The rankings of the lanes, taken in turns."""
    ranked = in_turns(*reversed(rankings_by_lane(results)))
    return list({id(proposal.pair): proposal.pair for proposal in ranked}.values())
