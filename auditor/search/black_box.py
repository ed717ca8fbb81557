"""Finds witnesses where every run is costly: none is thrown away while its dataset is in the race.

A run serves both directions of every pair that its dataset is in, in this round and all later ones.
"""

import math
from typing import Any

import numpy as np

from auditor.backends.runner import rounding_of
from auditor.core.releases import FORM_ROW, Form, padded
from auditor.job import Job
from auditor.search.black_box_outputs import box_partitions, distance, novelty
from auditor.search.forecasts import ConfirmationPlan
from auditor.search.pairs import affordable_pairs, climb
from auditor.search.proposals import Proposal, Sample, best_of, rankings_by_lane
from auditor.search.successive_halving import closer_look, most_runs
from auditor.spec.datasets import Pair, fingerprint
from auditor.spec.turns import in_turns

_SCREEN_SHARE = 0.05
# For each round: its pairs, those that stay for their novelty besides, and its share of the budget.
_ROUNDS = (20, 0, 0.06), (7, 4, 0.04), (3, 2, 0.04), (1, 1, 0.05)
_LEAST_NOVELTY, _PAIRS_AT_ONCE = 5, 7
# With fewer runs, the promise of an event is mostly luck, and a distance ranks pairs better.
_RUNS_TO_JUDGE_EVENTS = 150
_MOST_ROUND_RUNS, _NUMBERS_IN_KEPT_RUNS = 200_000, 2**23
_WORTH_A_TRIAL = 1.05


class _Runs:
    """Each dataset's runs, in stretches whose seeds are the same for all datasets."""

    def __init__(self, job: Job) -> None:
        self._job, self._stretches = job, list[tuple[int, int]]()
        self._drawn: dict[Any, list[np.ndarray]] = {}
        # Events read the forms, which the runner may drop.
        self._forms: dict[Any, list[Form]] = {}

    @property
    def each(self) -> int:
        return sum(runs for _, runs in self._stretches)

    def extend(self, runs: int) -> None:
        self._stretches.append((self._job.fresh_seed(), runs))

    def keep_only(self, pairs: list[Pair]) -> None:
        kept = {fingerprint(dataset) for pair in pairs for dataset in pair}
        for store in (self._drawn, self._forms):
            for key in store.keys() - kept:
                del store[key]

    def complete(self, pairs: list[Pair]) -> None:
        """Makes the runs that these pairs lack, unless the budget does not allow them all."""
        job, datasets = self._job, {fingerprint(each): each for pair in pairs for each in pair}
        lacking = [
            (key, (dataset, *stretch))
            for key, dataset in datasets.items()
            for stretch in self._stretches[len(self._drawn.get(key, [])) :]
        ]
        orders = [order for _, order in lacking]
        if not orders or job.budget.left < sum(order[-1] for order in orders):
            return
        for (key, _), drawn in zip(lacking, job.runner.run_each(orders), strict=True):
            codes = np.unique(drawn[FORM_ROW]).tolist()
            self._drawn.setdefault(key, []).append(drawn)
            self._forms.setdefault(key, []).extend(job.runner.forms[code] for code in codes)
            job.spend(drawn.shape[1])

    def on(self, pair: Pair) -> Sample | None:
        """None unless it is complete."""
        drawn = [self._drawn.get(fingerprint(dataset), []) for dataset in pair]
        if min(map(len, drawn)) < len(self._stretches):
            return None
        return Sample(*padded([np.concatenate(padded(own), axis=1) for own in drawn]))


def find_with_few_runs(job: Job, margin_in_nats: float) -> tuple[list[list[Proposal]], int]:
    """Proposals by pair, the safest first; and how many runs on each side they were chosen from."""
    budget, runs = job.budget, _Runs(job)
    plan = ConfirmationPlan(job.claim, budget.planned * 0.35, margin_in_nats, ("counts",))
    field = _screen(job, runs)
    results: list[list[Proposal]] = []
    novel: list[tuple[int, Pair]] = []
    # A leak past a δ is rare, and so takes longer to find.
    effort = 2 if job.claim._forgiven else 1
    for size, novel_size, share in _ROUNDS:
        if results and budget.is_late(0.5):
            break
        field = _distinct([*_field(field, results, size), *(p for _, p in novel[:novel_size])])
        del field[_fitting(job, runs, len(field)) :]
        runs.keep_only(field)
        datasets = len({fingerprint(dataset) for pair in field for dataset in pair}) or 1
        rows = _rows(job)
        affordable = min(
            effort * share * budget.planned, _MOST_ROUND_RUNS, _NUMBERS_IN_KEPT_RUNS // rows
        )
        runs.extend(max(2, min(int(affordable / datasets), most_runs(rows) // len(_ROUNDS))))
        for start in range(0, len(field), _PAIRS_AT_ONCE):
            if not (start and budget.is_late(0.5)):
                runs.complete(field[start : start + _PAIRS_AT_ONCE])
        if runs.each < _RUNS_TO_JUDGE_EVENTS and size > 1:
            scores = {id(pair): _distance(job, runs, pair) or 0.0 for pair in field}
            field.sort(key=lambda pair: -scores[id(pair)])
        else:
            results = _judged(job, runs, field, plan) or results
        samples = ((runs.on(pair), pair) for pair in field)
        novel = [(count, pair) for own, pair in samples if own and (count := novelty(*own[:2]))]
        novel.sort(key=lambda scored: -scored[0])
    if not results:
        return [], 0
    safest = max(results, key=lambda lanes: lanes[0].promise)[0]
    results += filter(None, [closer_look(job, safest, plan)])
    suspects = [pair for count, pair in novel[:1] if count >= _LEAST_NOVELTY]
    return _by_pair(results, suspects), runs.each


def _rows(job: Job) -> int:
    return job.runner.widest_form.rows if job.runner.forms else 1


def _fitting(job: Job, runs: _Runs, pairs: int) -> int:
    """How many of so many pairs may keep their runs in memory."""
    return max(1, min(pairs, _NUMBERS_IN_KEPT_RUNS // (_rows(job) * runs.each)))


def _distance(job: Job, runs: _Runs, pair: Pair) -> float | None:
    if (sample := runs.on(pair)) is None:
        return None
    rounding = rounding_of(job.runner, *pair)
    return distance(sample.on_a, sample.on_b, rounding, are_coupled=job.runner.shares_noise)


def _screen(job: Job, runs: _Runs) -> list[Pair]:
    planned, rows = job.budget.planned, _rows(job)
    runs.extend(int(min(max(math.sqrt(planned) / 6, 2), 1024, max(4, 2**18 // rows))))
    most = affordable_pairs(job, max(2, min(int(_SCREEN_SHARE * planned / (2 * runs.each)), 1000)))
    scored: list[tuple[float, Pair]] = []

    def score(pair: Pair) -> float | None:
        runs.complete([pair])
        if (found := _distance(job, runs, pair)) is None:
            return None
        scored.append((found, pair))
        del scored[: -_fitting(job, runs, 2 * _ROUNDS[0][0])]
        runs.keep_only([pair for _, pair in scored])
        # Equal scores stand for equivalent pairs, but not if they only say that little was seen.
        is_telling = found > 0 and job.runner.shares_noise
        return found if is_telling else (found + 1e-9) * (1 - 0.002 * (job.pairs_tried % 32))

    return climb(job, score, most, time_share=0.2, resolution=1e-3).pairs


def _judged(
    job: Job, runs: _Runs, field: list[Pair], plan: ConfirmationPlan
) -> list[list[Proposal]]:
    results: list[list[Proposal]] = []
    for pair in field:
        if (results and job.budget.is_late(0.5)) or (sample := runs.on(pair)) is None:
            break
        rounding, form = rounding_of(job.runner, *pair), job.runner.widest_form
        for way, own in ((pair, sample), (pair.reversed(), Sample(sample.on_b, sample.on_a))):
            a, b = (side[:, : runs.each // 2] for side in (own.on_a, own.on_b))
            candidates = box_partitions(a, b, rounding, form, are_coupled=job.runner.shares_noise)
            results.append(best_of(candidates, way, own, plan))
    return results


def _field(field: list[Pair], results: list[list[Proposal]], size: int) -> list[Pair]:
    """The rankings of the lanes, taken in turns. A lane's leader stays while it leads by much."""
    if not results:
        return field[:size]
    ranked = in_turns(*rankings_by_lane(results))
    return _distinct([each.pair for each in ranked])[: max(size, len(_by_pair(results, [])))]


def _distinct(pairs: list[Pair]) -> list[Pair]:
    return list({pair.unordered_key: pair for pair in pairs}.values())


def _by_pair(results: list[list[Proposal]], suspects: list[Pair]) -> list[list[Proposal]]:
    """The safe lane's best pair, the suspects, and a bolder lane's if it promises clearly more."""
    safe, *bolder = lanes = rankings_by_lane(results)
    chosen = dict.fromkeys(pair.unordered_key for pair in (safe[0].pair, *suspects))
    for lane in bolder:
        rivals = [each.promise for each in lane if each.pair.unordered_key in chosen]
        if lane[0].promise > _WORTH_A_TRIAL * max(rivals):
            chosen[lane[0].pair.unordered_key] = None
    ranked = [each for lane in lanes for each in lane]
    groups = ([each for each in ranked if each.pair.unordered_key == key] for key in chosen)
    return [group for group in groups if group]
