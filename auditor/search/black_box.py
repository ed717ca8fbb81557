"""Searches for witnesses in a black box, where every run is costly.

The search is successive halving that keeps all the runs of a dataset while it is a candidate. A run
serves both directions of every pair that its dataset is in, in this round and all later ones. Since
a black box's keys, strings and shapes may vary, outputs are also compared by name and value.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from auditor.backends.runner import rounding_of
from auditor.core.events import Axis, Feature
from auditor.core.releases import STRUCTURE_ROW, STRUCTURES_BY_CODE, Structure, padded
from auditor.core.rounding import Rounding
from auditor.job import Job
from auditor.search.pairs import affordable_pairs, climb
from auditor.search.partitions import fine_axis, halves, movement, partitions
from auditor.search.proposals import (
    ConfirmationPlan,
    Proposal,
    Sample,
    best_of,
    rankings_by_caution,
)
from auditor.search.successive_halving import most_runs, refine_threshold
from auditor.search.varied import sharper_pairs
from auditor.spec.datasets import Pair, fingerprint
from auditor.spec.domain import interleave

_SCREEN_SHARE, _PILOT_SHARE, _MOST_PILOT_RUNS = 0.05, 0.06, 4000
# Each round has a number of pairs, a number of further pairs that stay for their novelty, and a
# share of the budget.
_ROUNDS = (20, 0, 0.06), (7, 4, 0.04), (3, 2, 0.04), (1, 1, 0.05)
_VARIED_SHARE, _SHARE_OF_OVERTIME, _VARIED_RUNS = 0.12, 0.3, 32
_LEAST_NOVELTY, _PAIRS_AT_ONCE = 5, 7
# With fewer runs, the forecast for an event is mostly luck, and a distance ranks pairs better.
_RUNS_TO_JUDGE_EVENTS = 150
_MOST_ROUND_RUNS, _NUMBERS_IN_KEPT_RUNS = 200_000, 2**23
# A further pair is confirmed only if its forecast is this many times that of the chosen ones.
_WORTH_A_TRIAL = 1.05

_COMMON_STRUCTURES, _FEW_STRUCTURES, _MOST_VALUES = 8, 48, 1000
_MOST_FEATURE_RUNS, _MOST_COMPARED, _FEATURES_PER_GROUP = 4000, 32, 3


class _RunCache:
    """This keeps each dataset's runs, in batches whose seeds are the same for all datasets."""

    def __init__(self, job: Job) -> None:
        self._job, self._batches = job, list[tuple[int, int]]()
        self._drawn: dict[Any, list[np.ndarray]] = {}
        # These references keep alive the structures that events read, which the runner may drop.
        self._structures: dict[Any, list[Structure]] = {}

    @property
    def each(self) -> int:
        """A dataset has this many runs once it is complete."""
        return sum(runs for _, runs in self._batches)

    def extend(self, runs: int) -> None:
        """Plan one more batch for every dataset, without running it yet."""
        self._batches.append((self._job.fresh_seed(), runs))

    def keep_only(self, pairs: list[Pair]) -> None:
        kept = {fingerprint(dataset) for pair in pairs for dataset in pair}
        for store in (self._drawn, self._structures):
            for key in store.keys() - kept:
                del store[key]

    def complete(self, pairs: list[Pair]) -> None:
        """Make the runs that these pairs lack, unless the budget does not allow them all."""
        job, datasets = self._job, {fingerprint(each): each for pair in pairs for each in pair}
        lacking = [
            (key, (dataset, *batch))
            for key, dataset in datasets.items()
            for batch in self._batches[len(self._drawn.get(key, [])) :]
        ]
        orders = [order for _, order in lacking]
        if not orders or job.budget.left < sum(order[-1] for order in orders):
            return
        for (key, _), drawn in zip(lacking, job.runner.run_each(orders), strict=True):
            codes = np.unique(drawn[STRUCTURE_ROW]).tolist()
            self._drawn.setdefault(key, []).append(drawn)
            self._structures.setdefault(key, []).extend(
                job.runner.structures[code] for code in codes
            )
            job.spend(drawn.shape[1])

    def on(self, pair: Pair) -> Sample | None:
        """Return all the runs on a pair, or None if a batch is missing."""
        drawn = [self._drawn.get(fingerprint(dataset), []) for dataset in pair]
        if min(map(len, drawn)) < len(self._batches):
            return None
        return Sample(*padded([np.concatenate(padded(own), axis=1) for own in drawn]))


def find_black_box_witnesses(job: Job, margin_in_nats: float) -> tuple[list[list[Proposal]], int]:
    """Return proposals grouped by pair, the safest first, and the search's runs on each side."""
    budget, runs = job.budget, _RunCache(job)
    plan = ConfirmationPlan(job.claim, budget.planned * 0.35, margin_in_nats, ("counts",))
    contenders = _screen(job, runs)
    # Accounting has shown that some pair may leak, so a default budget has more for finding one.
    if job.leads.is_uncovered and not budget.is_limited:
        budget.allow_overtime()
    spare = max(_VARIED_SHARE * budget.planned, _SHARE_OF_OVERTIME * (budget.left - budget.planned))
    sharper = sharper_pairs(job, contenders[:2], min(spare, budget.planned), _VARIED_RUNS)
    results: list[list[Proposal]] = []
    novel: list[tuple[int, Pair]] = []
    # A leak past a δ is rare, and so takes longer to find.
    effort = 2 if job.claim._delta else 1
    for size, novel_size, share in _ROUNDS:
        if results and budget.is_late(0.5):
            break
        contenders = _distinct(
            [
                *_survivors(contenders, results, size),
                *(p for _, p in novel[:novel_size]),
                *sharper[: size - 1],
            ]
        )
        del contenders[_pairs_in_memory(job, runs, len(contenders)) :]
        runs.keep_only(contenders)
        datasets = len({fingerprint(dataset) for pair in contenders for dataset in pair}) or 1
        rows = _rows(job)
        affordable = min(
            effort * share * budget.planned, _MOST_ROUND_RUNS, _NUMBERS_IN_KEPT_RUNS // rows
        )
        runs.extend(max(2, min(int(affordable / datasets), most_runs(rows) // len(_ROUNDS))))
        for start in range(0, len(contenders), _PAIRS_AT_ONCE):
            if not (start and budget.is_late(0.5)):
                runs.complete(contenders[start : start + _PAIRS_AT_ONCE])
        if runs.each < _RUNS_TO_JUDGE_EVENTS and size > 1:
            scores = {id(pair): _distance(job, runs, pair) or 0.0 for pair in contenders}
            contenders.sort(key=lambda pair: -scores[id(pair)])
        else:
            results = _proposals_for(job, runs, contenders, plan) or results
        samples = ((runs.on(pair), pair) for pair in contenders)
        novel = [(count, pair) for own, pair in samples if own and (count := _novelty(*own[:2]))]
        novel.sort(key=lambda scored: -scored[0])
    if not results:
        return [], 0
    safest = max(results, key=lambda proposals: proposals[0].forecast)[0]
    results += filter(None, [refine_threshold(job, safest, plan)])
    suspects = [pair for count, pair in novel[:1] if count >= _LEAST_NOVELTY]
    return _by_pair(results, suspects), runs.each


def propose_by_shift(job: Job, margin_in_nats: float) -> tuple[Proposal | None, int]:
    """Propose an event for `trace` on a pair whose noise can be shifted. Count its runs too."""
    runner, planned = job.runner, job.budget.planned
    runs = int(min(_PILOT_SHARE * planned / 6, _MOST_PILOT_RUNS, most_runs(_rows(job))))
    plan = ConfirmationPlan(job.claim, planned * 0.35, margin_in_nats, ("trace",))
    proposals = []
    for pair, *_ in runner.noise_shifts if runs >= _RUNS_TO_JUDGE_EVENTS else ():
        sample = Sample.drawn(runner, pair, job.fresh_seed(), runs, is_traced=True)
        job.spend(3 * runs)
        job.note_pair(pair)
        a, b = (side[:, : runs // 2] for side in (sample.on_a, sample.on_b))
        rounding, structure = rounding_of(runner, *pair), runner.widest_structure
        candidates = _partitions(a, b, rounding, structure, are_coupled=False)
        proposals.append(best_of(candidates, pair, sample, plan)[0])
    best = max(proposals, key=lambda each: each.forecast, default=None)
    return best if best and best.method == "trace" and best.forecast > 0 else None, runs


def _screen(job: Job, runs: _RunCache) -> list[Pair]:
    """Rank many pairs by their distance, on a few runs of each."""
    planned, rows = job.budget.planned, _rows(job)
    runs.extend(int(min(max(math.sqrt(planned) / 6, 2), 1024, max(4, 2**18 // rows))))
    most = affordable_pairs(job, max(2, min(int(_SCREEN_SHARE * planned / (2 * runs.each)), 1000)))
    scored: list[tuple[float, Pair]] = []

    def score(pair: Pair) -> float | None:
        runs.complete([pair])
        if (found := _distance(job, runs, pair)) is None:
            return None
        scored.append((found, pair))
        del scored[: -_pairs_in_memory(job, runs, 2 * _ROUNDS[0][0])]
        runs.keep_only([pair for _, pair in scored])
        # `climb` takes pairs with equal scores for equivalent. Scores that are equal only because
        # little was seen are therefore nudged apart.
        is_telling = found > 0 and job.runner.shares_noise
        return found if is_telling else (found + 1e-9) * (1 - 0.002 * (job.pairs_tried % 32))

    return climb(job, score, most, time_share=0.2, resolution=1e-3).pairs


def _rows(job: Job) -> int:
    return job.runner.widest_structure.rows if job.runner.structures else 1


def _pairs_in_memory(job: Job, runs: _RunCache, pairs: int) -> int:
    """Return how many of this many pairs can keep their runs in memory."""
    return max(1, min(pairs, _NUMBERS_IN_KEPT_RUNS // (_rows(job) * runs.each)))


def _distance(job: Job, runs: _RunCache, pair: Pair) -> float | None:
    """Score a pair by a sum of squares, in which chance differences count for little."""
    if (sample := runs.on(pair)) is None:
        return None
    on_a, on_b, rounding = sample.on_a, sample.on_b, rounding_of(job.runner, *pair)
    of_rows = _squares_by_row(on_a, on_b, rounding, are_coupled=job.runner.shares_noise)
    of_facts = _counter_gaps(_facts_in(on_a), _facts_in(on_b), on_a.shape[1]) ** 2
    return float(of_rows.sum() + of_facts.sum())


def _proposals_for(
    job: Job, runs: _RunCache, contenders: list[Pair], plan: ConfirmationPlan
) -> list[list[Proposal]]:
    """Propose events for both directions of each pair, while there are runs and time."""
    results: list[list[Proposal]] = []
    for pair in contenders:
        if (results and job.budget.is_late(0.5)) or (sample := runs.on(pair)) is None:
            break
        rounding, structure = rounding_of(job.runner, *pair), job.runner.widest_structure
        for way, own in ((pair, sample), (pair.reversed(), Sample(sample.on_b, sample.on_a))):
            a, b = (side[:, : runs.each // 2] for side in (own.on_a, own.on_b))
            candidates = _partitions(a, b, rounding, structure, are_coupled=job.runner.shares_noise)
            results.append(best_of(candidates, way, own, plan))
    return results


def _survivors(contenders: list[Pair], results: list[list[Proposal]], size: int) -> list[Pair]:
    """Choose the next round's pairs, in turn from the ranking at each level of caution.

    There may be more than `size`, if more are worth confirming.
    """
    if not results:
        return contenders[:size]
    ranked = interleave(*rankings_by_caution(results))
    return _distinct([each.pair for each in ranked])[: max(size, len(_by_pair(results, [])))]


def _distinct(pairs: list[Pair]) -> list[Pair]:
    return list({pair.unordered_key: pair for pair in pairs}.values())


def _by_pair(results: list[list[Proposal]], suspects: list[Pair]) -> list[list[Proposal]]:
    """Group the proposals of the pairs that are worth confirming.

    These are the safest proposal's pair, the suspects, and the best pair at a lower level of
    caution if its forecast is clearly higher.
    """
    safe, *bolder = rankings = rankings_by_caution(results)
    chosen = dict.fromkeys(pair.unordered_key for pair in (safe[0].pair, *suspects))
    for ranking in bolder:
        rivals = [each.forecast for each in ranking if each.pair.unordered_key in chosen]
        if ranking[0].forecast > _WORTH_A_TRIAL * max(rivals):
            chosen[ranking[0].pair.unordered_key] = None
    ranked = [each for ranking in rankings for each in ranking]
    groups = ([each for each in ranked if each.pair.unordered_key == key] for key in chosen)
    return [group for group in groups if group]


def _squares_by_row(
    on_a: np.ndarray, on_b: np.ndarray, rounding: Rounding, *, are_coupled: bool
) -> np.ndarray:
    """Return a squared distance for each row, from its values and how often it is finite.

    The structure's row compares the frequencies of the commonest structures.
    """
    runs, both = on_a.shape[1], np.concatenate([on_a, on_b], axis=1)
    is_finite = np.abs(both) < 1e100
    middles = np.where(is_finite, both, 0.0).sum(axis=1) / np.maximum(is_finite.sum(axis=1), 1)
    numbers = np.where(is_finite, both, middles[:, None])
    sides = numbers[:, :runs], numbers[:, runs:]
    # Without shared noise, sorting couples the two sides by their quantiles.
    a, b = sides if are_coupled else (np.sort(side, axis=1) for side in sides)
    of_finite = _frequency_gaps(
        is_finite[:, :runs].sum(axis=1), is_finite[:, runs:].sum(axis=1), runs
    )
    squares = movement(a, b, rounding) ** 2 + of_finite**2
    codes, counts = np.unique(both[STRUCTURE_ROW], return_counts=True)
    common = codes[np.argsort(-counts, kind="stable")[:_COMMON_STRUCTURES], None]
    hits_a, hits_b = ((side[STRUCTURE_ROW] == common).sum(axis=1) for side in (on_a, on_b))
    squares[STRUCTURE_ROW] = (_frequency_gaps(hits_a, hits_b, runs) ** 2).sum()
    return squares


def _frequency_gaps(hits_a: np.ndarray, hits_b: np.ndarray, runs: int) -> np.ndarray:
    """Return the gap between two frequencies, in standard deviations of the less noisy side."""
    p, q = ((hits + 0.5) / (runs + 1) for hits in (hits_a, hits_b))
    return np.abs(p - q) / np.sqrt(np.minimum(p * (1 - p), q * (1 - q)))


def _counter_gaps(of_a: Counter[Any], of_b: Counter[Any], runs: int) -> np.ndarray:
    """Return the gap between the two frequencies of each key of `of_a | of_b`."""
    hits_a, hits_b = (np.array([of[key] for key in of_a | of_b]) for of in (of_a, of_b))
    return _frequency_gaps(hits_a, hits_b, runs)


def _facts_in(releases: np.ndarray) -> Counter[str]:
    """Count the runs that each fact is true of."""
    codes, counts = np.unique(releases[STRUCTURE_ROW], return_counts=True)
    found: Counter[str] = Counter()
    for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
        for fact in dict.fromkeys(STRUCTURES_BY_CODE[code].facts):
            found[fact] += count
    return found


def _values_in(releases: np.ndarray) -> Counter[int]:
    """Count the runs that hold each whole number in any position, as a list of labels would."""
    entries = np.sort(releases[1:], axis=0)
    is_whole = (entries == entries.round()) & (np.abs(entries) < 2**53)
    is_whole[1:] &= entries[1:] != entries[:-1]
    values, counts = np.unique(entries[is_whole], return_counts=True)
    common = np.argsort(-counts, kind="stable")[:_MOST_VALUES]
    return Counter({int(values[k]): int(counts[k]) for k in common})


def _novelty(on_a: np.ndarray, on_b: np.ndarray) -> int:
    """Return the most runs on one side that share a trait which the other side never shows.

    A leak of that kind is infinite, and so matters however rare it is.
    """
    counts: list[Counter[Any]] = [_facts_in(side) for side in (on_a, on_b)]
    if np.ptp([on_a[STRUCTURE_ROW], on_b[STRUCTURE_ROW]]) and not any(counts):
        counts = [_values_in(side) for side in (on_a, on_b)]
    most = 0
    sides = zip((np.nan_to_num(side, nan=-np.pi) for side in (on_a, on_b)), counts, strict=True)
    for (own, of_own), (other, of_other) in itertools.permutations(sides):
        is_fixed = (other == other[:, :1]).all(axis=1)
        strays = (own[is_fixed] != other[is_fixed, :1]).sum(axis=1).max(initial=0)
        most = max(most, strays, *(count for each, count in of_own.items() if each not in of_other))
    return int(most)


def _partitions(
    on_a: np.ndarray, on_b: np.ndarray, rounding: Rounding, widest: Structure, *, are_coupled: bool
) -> Iterator[tuple[Axis, ...]]:
    """Yield candidates as `partitions` does, but read entries by name if their positions vary."""
    codes, counts = np.unique(
        np.append(on_a[STRUCTURE_ROW], on_b[STRUCTURE_ROW]), return_counts=True
    )
    structures = [
        STRUCTURES_BY_CODE[code] for code in codes[np.argsort(-counts, kind="stable")].tolist()
    ]
    are_aligned = all(_is_aligned(structure, widest) for structure in structures)
    if len(structures) > 1 or not are_aligned:
        yield from _by_features(
            on_a, on_b, rounding, None if are_aligned else structures, are_coupled
        )
    a, b = (side[: None if are_aligned else 1].copy() for side in (on_a, on_b))
    if len(structures) > _FEW_STRUCTURES:  # A range of their hashes would mean nothing.
        a[STRUCTURE_ROW] = b[STRUCTURE_ROW] = 0.0
    moved = None if are_coupled else np.sqrt(_squares_by_row(a, b, rounding, are_coupled=False))
    yield from partitions(a, b, rounding, widest, moved)


def _is_aligned(structure: Structure, widest: Structure) -> bool:
    """Return whether each position has the name that it has in the widest structure."""
    last = len(structure.leaves) - 1
    return last < 0 or (
        last < len(widest.leaves)
        and structure.leaves[:last] == widest.leaves[:last]
        and structure.leaves[last][0] == widest.leaves[last][0]
    )


def _by_features(
    on_a: np.ndarray,
    on_b: np.ndarray,
    rounding: Rounding,
    named: list[Structure] | None,
    are_coupled: bool,
) -> Iterator[tuple[Axis, ...]]:
    """Yield partitions by facts, values and sizes, and by the entries of the `named` structures."""
    few = on_a[:, :_MOST_FEATURE_RUNS], on_b[:, :_MOST_FEATURE_RUNS]
    facts, values = (
        _most_apart(count(few[0]), count(few[1]), few[0].shape[1])
        for count in (_facts_in, _values_in)
    )
    groups = [
        [Feature("fact", fact) for fact in facts],
        [Feature("among", number=value) for value in values],
        [Feature("facts"), Feature("numbers")],
    ]
    if named:
        groups.append(_named(*few, named, rounding, are_coupled))
    for group in groups:
        tolerances = [rounding.of(np.append(each(few[0]), each(few[1]))) for each in group]
        fits = list(zip(group, tolerances, strict=True))
        axes = [fine_axis(*fit, on_a, on_b) for fit in fits]
        yield from zip(axes)
        if group and group[0].reading == "named":
            axes = [halves(*fit, *few) for fit in fits]
        yield from (tuple(axes[:count]) for count in range(2, len(axes) + 1))


def _most_apart(of_a: Counter[Any], of_b: Counter[Any], runs: int) -> list[Any]:
    """Choose the few keys whose frequencies differ most."""
    keys, apart = list(of_a | of_b), _counter_gaps(of_a, of_b, runs)
    return [keys[k] for k in np.argsort(-apart, kind="stable")[:_FEATURES_PER_GROUP] if apart[k]]


def _named(
    on_a: np.ndarray,
    on_b: np.ndarray,
    structures: list[Structure],
    rounding: Rounding,
    are_coupled: bool,
) -> list[Feature]:
    """Choose the few named entries that differ most between the datasets."""
    common = Counter(
        (name, place)
        for structure in structures[: 4 * _FEW_STRUCTURES]
        for name, span in structure.spans_by_name.items()
        for place in range(min(len(span), _MOST_COMPARED))
    )
    features = [Feature("named", *entry) for entry, _ in common.most_common(_MOST_COMPARED)]
    a, b = (np.array([side[0], *(each(side) for each in features)]) for side in (on_a, on_b))
    moved = _squares_by_row(a, b, rounding, are_coupled=are_coupled)[1:]
    return [features[k] for k in np.argsort(-moved, kind="stable")[:_FEATURES_PER_GROUP]]
