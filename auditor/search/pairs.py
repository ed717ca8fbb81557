"""Climbs towards the worst pair of a domain, by any score: seeds, gradients, then mutations."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from auditor.job import Job
from auditor.search.ascent import ascended_canary
from auditor.spec.datasets import Pair, numbers_in
from auditor.spec.turns import in_turns

_SHARE_FOR_SEEDS = 0.7
_NUMBERS_IN_KEPT_PAIRS = 20_000_000
_DATASET_WORK = 400_000_000
_MOST_REPEATS = 200
_ASCENTS = 2


class Scored(NamedTuple):
    score: float
    pair: Pair


class Found(NamedTuple):
    # By falling score, and in the order tried. Pairs whose scores agree to the search's relative
    # resolution are likely to be equivalent, so the first of them stands for all.
    best: list[Scored]
    earliest: list[Scored]

    @property
    def pairs(self) -> list[Pair]:
        """From both lists in turn."""
        return list({id(scored.pair): scored.pair for scored in in_turns(*self)}.values())


def affordable_pairs(job: Job, wanted: int) -> int:
    """Fewer pairs, if each is costly to build and to run the model on."""
    work = job.runner.dataset_work + 8 * numbers_in(job.domain._typical())
    effort = max(1.0, job.budget.planned / job.runner.default_runs)
    return min(wanted, max(12, int(effort * _DATASET_WORK / (work + 1))))


def climb(
    job: Job,
    score: Callable[[Pair], float | None],
    most: float,
    *,
    time_share: float,
    resolution: float,
) -> Found:
    """Score up to `most` pairs, without regard to their order. A score of None ends the search."""
    keep = max(2, min(16, _NUMBERS_IN_KEPT_PAIRS // (2 * numbers_in(job.domain._typical()) + 1)))
    found = Found([], [])
    for tried, pair in enumerate(_candidates(job, found.best, most), 1):
        value = score(pair)
        if value is None:
            break
        job.note_pair(pair)
        for ranking in found:
            if not any(math.isclose(value, other.score, rel_tol=resolution) for other in ranking):
                ranking.append(Scored(value, pair))
        found.best.sort(key=lambda scored: -scored.score)
        del found.best[keep:], found.earliest[keep:]
        if tried >= most or value == math.inf or (tried > 1 and job.budget.is_late(time_share)):
            break
    return found


def _candidates(job: Job, best: list[Scored], most: float) -> Iterator[Pair]:
    seeds, seen, repeats = job.domain._seeds(job.runner.hints), set(), 0
    canaries = (ascended_canary(job, best[k].pair) for k in range(_ASCENTS) if k < len(best))
    for step in itertools.count():
        pair = next(seeds, None) if step < _SHARE_FOR_SEEDS * most or not best else None
        if pair is None and best:
            pair = next(canaries, None)
        if pair is None and best:
            parent = best[min(len(best), job.rng.geometric(0.6)) - 1].pair
            pair = job.domain._mutated(job.rng, parent, job.runner.hints)
        pair = pair or next(seeds, None)
        if pair is None or repeats > _MOST_REPEATS:
            return
        key = hash(pair.unordered_key)
        repeats += 1
        if (
            key not in seen
            and job.domain._are_neighbours(pair)
            and all(map(job.runner.can_run, pair))
        ):
            seen.add(key)
            repeats = 0
            yield pair
