"""Reads off the worst neighbours of a vector from the gradients of its outputs' probabilities.

One set of runs serves every neighbour and every output, so this finds rare outputs with a high
loss, which a race between pairs has too few runs to see.
"""

from collections.abc import Sequence

import numpy as np

from auditor.job import Job
from auditor.search.partitions import partitions
from auditor.search.proposals import Sample, tabulate
from auditor.search.rounding import Rounding
from auditor.spec.datasets import Pair, fingerprint

_SHARE = 0.08
# Each number of the vector is one more pass of forward differentiation.
_LONGEST_VECTOR = 64
_NUMBERS_IN_MEMORY = 2**22
_LEAST_HITS = 30
_MOST_PAIRS = 3


def steepest_pairs(job: Job, leaders: Sequence[Pair]) -> list[Pair]:
    """Ordered pairs that start from the leaders' datasets b, the most promising first."""
    if not job.domain._follows_gradients:
        return []
    usable = (pair for pair in leaders if job.runner.can_couple(pair))
    bases = {fingerprint(pair.b): np.asarray(pair.b) for pair in usable}
    ranked: list[tuple[float, Pair]] = []
    for b in bases.values():
        in_memory = _NUMBERS_IN_MEMORY // (b.size + job.runner.widest_form.rows)
        runs = int(min(_SHARE * job.budget.planned / len(bases), in_memory, job.budget.left / 4))
        if (
            1 < b.size <= _LONGEST_VECTOR
            and runs > 10 * _LEAST_HITS
            and not job.budget.is_late(0.3)
        ):
            ranked += _from_base(job, b, runs)
    ranked.sort(key=lambda entry: -entry[0])
    distinct = {tuple(map(fingerprint, pair)): pair for _, pair in ranked}
    chosen = [pair for pair in distinct.values() if job.domain._are_neighbours(pair)][:_MOST_PAIRS]
    for pair in chosen:
        job.note_pair(pair)
    return chosen


def _from_base(job: Job, b: np.ndarray, runs: int) -> list[tuple[float, Pair]]:
    releases, scores = job.runner.scores(b, job.fresh_seed(), runs)
    job.spend(runs)
    ranked = []
    for axes in partitions(releases, releases, Rounding.generous(job.runner.float_spacing, b)):
        table = tabulate(axes, Sample(releases, releases), runs)
        hits = table.counts(table.on_b)
        common = np.flatnonzero(hits >= _LEAST_HITS)
        sums = np.array([table.counts(table.on_b, score)[common] for score in scores])
        # Noise alone makes a rare cell look steep.
        errors = scores.std(axis=1)[:, None] / np.sqrt(hits[common])
        gradients = sums / hits[common]
        doubted = np.sign(gradients) * np.maximum(np.abs(gradients) - errors, 0)
        for cell in np.argsort(-np.abs(doubted).sum(axis=0))[: 4 * _MOST_PAIRS]:
            pair = job.domain._steepest(b, gradients[:, cell])
            ranked.append(
                (float(doubted[:, cell] @ (np.asarray(pair.a) - np.asarray(pair.b))), pair)
            )
    return ranked
