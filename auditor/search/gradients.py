"""Finds worse pairs from the score, whose mean in an event is its log probability's gradient.

One set of runs serves every neighbour and every output, so this finds rare outputs with a high
loss, which a race between pairs has too few runs to see.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import rounding_of
from auditor.backends.threads import side_by_side
from auditor.job import Job
from auditor.program.affine import is_affine
from auditor.program.interpreter import NO_DERIVATIVE
from auditor.program.ir import Program
from auditor.search.partitions import partitions
from auditor.search.proposals import Proposal, Sample, tabulate
from auditor.spec.datasets import NUMBERS_IN_MEMORY, Dataset, Pair, columns, fingerprint

_SHARE = 0.08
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
            in_memory = NUMBERS_IN_MEMORY // (b.size + job.runner.widest_form.rows)
            runs = int(min(_SHARE * budget.planned / len(bases), in_memory, budget.left / 4))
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
    for axes in partitions(releases, releases, rounding, job.runner.widest_form):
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
