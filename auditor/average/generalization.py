"""Risk, empirical risk and their gap, for one draw of the release. No density is used."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from auditor.average.sources import BLOCK, Source, source_for
from auditor.average.typical import PRECISION
from auditor.backends.threads import in_order
from auditor.errors import Inconclusive, NotApplicable
from auditor.job import Finding, Job
from auditor.methods.enumerators import enumerator_for
from auditor.population.drawing import Population, Weighted
from auditor.population.losses import Loss, finite
from auditor.spec.datasets import length, map_columns, parted
from auditor.stats.intervals import mean_interval

NAMES = ("risk", "empirical_risk", "gap")
_LEAST_BLOCKS = 8
_MOST_LISTED_DATASETS = 200_000


class Listed(NamedTuple):
    """Every dataset of the population, with every release."""

    datasets: Weighted
    # By dataset and trace.
    entries: np.ndarray
    chances: np.ndarray
    loss: Loss

    def mean_of(self, losses: np.ndarray) -> float:
        is_possible = self.chances.ravel() > 0
        return float(finite(losses.ravel()[is_possible]) @ self.chances.ravel()[is_possible])

    @property
    def empirical_risk(self) -> float:
        return self.mean_of(self.loss.on_own(self.entries, parted(self.datasets.items)[0]))


def measure_generalization(job: Job, population: Population) -> list[Finding]:
    """By NAMES. Guarantee: exact where everything can be listed, and otherwise asymptotic.

    Datasets come in blocks. Each release is scored on its own dataset, and on the others of its
    block, which are fresh records to it. So every dataset's luck enters both risks and leaves
    their gap, which is then known about √n times better.
    """
    job.stage, source = "measuring risk", source_for(job)
    try:
        return _exactly(listed_population(job, population, source), population)
    except NotApplicable:
        pass
    most = int(
        min(job.budget.left / source.runs, 2_000_000 if job.budget.is_given else source.affordable)
    )
    scorer = _Scorer(job, population, source)
    first = min(most, max(4 * source.batch, 256))
    blocks = scorer.blocks(first)
    if blocks.size:
        gaps = blocks[2]
        wanted = (
            most
            if job.budget.is_given
            else BLOCK * gaps.var() / (PRECISION * gaps.mean() + 1e-100) ** 2
        )
        blocks = np.concatenate(
            [blocks, scorer.blocks(int(min(wanted, most, scorer.affordable)) - first)], axis=1
        )
    if blocks.shape[1] < _LEAST_BLOCKS:
        raise Inconclusive(
            f"an interval takes {BLOCK * _LEAST_BLOCKS} datasets: raise --samples or --time"
        )
    rate = job.errors.spend(2 * len(NAMES))
    limits = [mean_interval(each, error_rate=rate) for each in blocks]
    about: Any = {"notes": source.notes, "diagnostics": source.diagnostics}
    return [
        Finding(source.method, "asymptotic", *each, None, {}, tuple, **about) for each in limits
    ]


def listed_population(job: Job, population: Population, source: Source) -> Listed:
    enumerator, typical, kinds = enumerator_for(job.runner), job.domain._typical(), population.kinds
    traces = enumerator.count(typical)
    if kinds is None or source.template is None:
        raise NotApplicable
    loss = Loss(job.runner.setting, source.template)
    most = min(loss.affordable / 10 / (population.n + kinds.chances.size), job.budget.left) / traces
    # A loss is averaged over the records, so their order matters only if it does to the mechanism.
    every = enumerator.every_dataset(population, min(most, _MOST_LISTED_DATASETS))
    if every is None:
        raise NotApplicable
    listed = enumerator.listed(every.items)
    job.spend(listed.log_mass.size)
    chances = np.exp(listed.log_mass) * every.chances[:, None]
    return Listed(every, source.entries_of(listed.releases), chances, loss)


def _exactly(listed: Listed, population: Population) -> list[Finding]:
    assert population.kinds is not None
    every = listed.entries.reshape(listed.chances.size, -1)
    fresh = listed.loss.on_each(every, population.kinds.items) @ population.kinds.chances
    risk, empirical = listed.mean_of(fresh), listed.empirical_risk
    values = risk, empirical, risk - empirical
    return [Finding("exact", "exact", x, x, x, None, {}, tuple, True) for x in values]


class _Scorer:
    def __init__(self, job: Job, population: Population, source: Source) -> None:
        self._job, self._population, self._source = job, population, source
        self._loss: Loss | None = None

    @property
    def affordable(self) -> float:
        """Datasets, given the speed of the loss."""
        if self._loss is None or self._loss.is_compiled or self._job.budget.is_given:
            return np.inf
        return self._loss.affordable / (BLOCK * self._population.n)

    def blocks(self, datasets: int) -> np.ndarray:
        """By NAMES and block."""
        job, source = self._job, self._source
        step = max(BLOCK, min(source.batch, datasets) // BLOCK * BLOCK)

        def tasks() -> Iterator[tuple[int, int]]:
            for _ in range(datasets // step):
                if self._loss and job.budget.is_late():
                    return
                job.spend(step * source.runs)
                yield step, job.fresh_seed()

        found = in_order(self._batch, tasks(), job.jobs if source.method == "posterior" else 1)
        return np.concatenate([np.zeros((len(NAMES), 0)), *found], axis=1)

    def _batch(self, count: int, seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        stack = self._population.datasets(rng, count)
        entries = self._source.draw(stack, rng)
        self._loss = self._loss or Loss(self._job.runner.setting, self._source.template)
        if not self._loss.is_compiled:
            entries = entries[:, [rng.integers(entries.shape[1])]]
        blocks = length(stack) // BLOCK
        by_block = map_columns(
            lambda column: column.reshape(blocks, BLOCK, *column.shape[1:]), parted(stack)[0]
        )
        means = self._loss.means(entries.reshape(blocks, BLOCK * entries.shape[1], -1), by_block)
        table = finite(means).reshape(blocks, BLOCK, -1, BLOCK).mean(axis=2)
        empirical = np.trace(table, axis1=1, axis2=2) / BLOCK
        risk = (table.sum(axis=(1, 2)) - BLOCK * empirical) / (BLOCK * (BLOCK - 1))
        return np.array([risk, empirical, risk - empirical])
