"""Measures risk, empirical risk, the generalization gap and the excess empirical risk.

Each is a mean over datasets from the population and one draw of the release. No density is used.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from auditor.average.sources import BLOCK, ReleaseSampler, release_sampler_for
from auditor.average.typical import PRECISION
from auditor.backends.single import flattened
from auditor.backends.threads import parallel_map_after_first
from auditor.core import releases
from auditor.errors import AuditError, Inconclusive, NotApplicable, Unreliable, blame
from auditor.job import Finding, Job
from auditor.methods.enumerators import enumerator_for
from auditor.population import Loss, Population, Weighted, finite
from auditor.spec.cases import Setting
from auditor.spec.datasets import (
    Dataset,
    concatenate,
    length,
    map_columns,
    split_public,
    take,
    unstacked,
)
from auditor.stats.intervals import mean_interval

NAMES = ("risk", "empirical_risk", "gap")
_LEAST_BLOCKS = 8
_MOST_LISTED_DATASETS = 200_000

_LEAST_DATASETS, _MOST_DATASETS = 32, 8192
_MOST_CANDIDATES, _MOST_LISTED_FITS = 2048, 5000

_WITHOUT_ERM = (
    "the excess is over the best of the releases that {}, so it is larger if the learner's class "
    "holds better ones. Give erm= to measure against those"
)


class EnumeratedReleases(NamedTuple):
    """This holds every dataset of a finite population, with every release on it."""

    datasets: Weighted
    # The releases and their joint probabilities are indexed by dataset and trace.
    entries: np.ndarray
    chances: np.ndarray
    loss: Loss

    def mean_of(self, losses: np.ndarray) -> float:
        is_possible = self.chances.ravel() > 0
        return float(finite(losses.ravel()[is_possible]) @ self.chances.ravel()[is_possible])

    @property
    def empirical_risk(self) -> float:
        return self.mean_of(self.loss.on_own(self.entries, split_public(self.datasets.items)[0]))


def measure_generalization(job: Job, population: Population) -> list[Finding]:
    """Return findings for the risk, the empirical risk and their gap, in the order of NAMES.

    Datasets are drawn in blocks. Each release is scored on its own dataset, and on the others of
    its block as held-out data. Each dataset's sampling noise then enters both risks and cancels in
    their gap, whose standard error is about √n times smaller as a result.

    Guarantee: the values are exact where everything can be enumerated, and otherwise asymptotic.
    Assumes: the loss has a finite variance.
    """
    job.stage, sampler = "measuring risk", release_sampler_for(job)
    with suppress(NotApplicable):
        return _exact_risks(_enumerated_releases(job, population, sampler), population)
    least = BLOCK * _LEAST_BLOCKS
    job.budget.require(least * sampler.runs, f"an interval from {least} datasets")
    limit = 2_000_000 if job.budget.is_given else sampler.affordable
    most = int(min(job.budget.left / sampler.runs, limit))
    risks = _BlockRisks(job, population, sampler)
    first = min(most, max(4 * sampler.batch, 256))
    known = risks.of_known(most)
    first = max(first - BLOCK * known.shape[1], 0)
    blocks = np.concatenate([known, risks.blocks(first)], axis=1)
    first += BLOCK * known.shape[1]
    if blocks.size:
        gaps, wanted = blocks[2], most
        if not job.budget.is_given:
            wanted = BLOCK * gaps.var() / (PRECISION * gaps.mean() + 1e-100) ** 2
        blocks = np.concatenate(
            [blocks, risks.blocks(int(min(wanted, most, risks.affordable)) - first)], axis=1
        )
    if blocks.shape[1] < _LEAST_BLOCKS:
        advice = job.budget.advice(_LEAST_BLOCKS / max(blocks.shape[1], 1))
        raise Inconclusive(f"an interval takes {least} datasets: {advice}")
    if fault := sampler.fault:
        raise Unreliable(fault, blocks.mean(axis=1))
    rate = job.errors.spend(2 * len(NAMES))
    limits = [mean_interval(each, error_rate=rate) for each in blocks]
    about: Any = {"notes": sampler.notes, "diagnostics": sampler.diagnostics}
    return [
        Finding(sampler.method, "asymptotic", *each, None, {}, tuple, **about) for each in limits
    ]


def _enumerated_releases(
    job: Job, population: Population, sampler: ReleaseSampler
) -> EnumeratedReleases:
    """Enumerate all datasets and releases, or raise NotApplicable if they are too many."""
    enumerator, support = enumerator_for(job.runner), population.support
    traces = enumerator.count(job.domain._typical())
    if support is None or sampler.template is None:
        raise NotApplicable
    loss = Loss(job.runner.setting, sampler.template)
    runs = min(loss.affordable / 10 / (population.n + support.chances.size), job.budget.left)
    # A loss is averaged over the records, so their order matters only if it does to the mechanism.
    every = enumerator.every_dataset(population, min(runs / traces, _MOST_LISTED_DATASETS))
    if every is None:
        raise NotApplicable
    listed = enumerator.listed(every.items)
    job.spend(listed.log_mass.size)
    chances = np.exp(listed.log_mass) * every.chances[:, None]
    return EnumeratedReleases(every, sampler.entries_of(listed.releases), chances, loss)


def _exact_risks(listed: EnumeratedReleases, population: Population) -> list[Finding]:
    assert population.support is not None
    every = listed.entries.reshape(listed.chances.size, -1)
    fresh = listed.loss.on_each(every, population.support.items) @ population.support.chances
    risk, empirical = listed.mean_of(fresh), listed.empirical_risk
    values = risk, empirical, risk - empirical
    return [Finding("exact", "exact", x, x, x, None, {}, tuple, True) for x in values]


class _BlockRisks:
    """This estimates the risks on independent blocks of datasets."""

    def __init__(self, job: Job, population: Population, sampler: ReleaseSampler) -> None:
        self._job, self._population, self._sampler = job, population, sampler
        self._loss: Loss | None = None

    @property
    def affordable(self) -> float:
        """Return how many datasets the speed of the loss allows."""
        if self._loss is None or self._loss.is_compiled or self._job.budget.is_given:
            return np.inf
        return self._loss.affordable / (BLOCK * self._population.n)

    def blocks(self, datasets: int) -> np.ndarray:
        """Draw up to this many datasets, and return the estimates by (name in NAMES, block)."""
        job, sampler = self._job, self._sampler
        step = max(BLOCK, min(sampler.batch, datasets) // BLOCK * BLOCK)

        def tasks() -> Iterator[tuple[int, int]]:
            for _ in range(datasets // step):
                if self._loss and (job.budget.is_late() or sampler.has_enough):
                    return
                job.spend(step * sampler.runs)
                yield step, job.fresh_seed()

        found = parallel_map_after_first(
            self._batch, tasks(), job.jobs if sampler.method == "posterior" else 1
        )
        return np.concatenate([np.zeros((len(NAMES), 0)), *found], axis=1)

    def of_known(self, most: int) -> np.ndarray:
        """Return the estimates of `blocks`, on datasets whose posteriors another measure left."""
        job, sampler, found = self._job, self._sampler, [np.zeros((len(NAMES), 0))]
        for stack, nodes in sampler.known(most):
            job.spend(length(stack) * sampler.runs)
            found.append(self._scored(stack, sampler.from_nodes(stack, nodes, job.rng), job.rng))
        return np.concatenate(found, axis=1)

    def _batch(self, count: int, seed: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        stack = self._population.datasets(rng, count)
        return self._scored(stack, self._sampler.draw(stack, rng), rng)

    def _scored(self, stack: Dataset, entries: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self._loss = self._loss or Loss(self._job.runner.setting, self._sampler.template)
        if not self._loss.is_compiled:
            entries = entries[:, [rng.integers(entries.shape[1])]]
        blocks = length(stack) // BLOCK
        by_block = map_columns(
            lambda column: column.reshape(blocks, BLOCK, *column.shape[1:]), split_public(stack)[0]
        )
        means = self._loss.means(entries.reshape(blocks, BLOCK * entries.shape[1], -1), by_block)
        table = finite(means).reshape(blocks, BLOCK, -1, BLOCK).mean(axis=2)
        empirical = np.trace(table, axis1=1, axis2=2) / BLOCK
        risk = (table.sum(axis=(1, 2)) - BLOCK * empirical) / (BLOCK * (BLOCK - 1))
        return np.array([risk, empirical, risk - empirical])


def measure_excess(job: Job, population: Population) -> Finding:
    """Measure the mean excess empirical risk, over `erm` or else over the best release seen.

    Guarantee: it is exact where everything can be enumerated, and otherwise asymptotic. Without
    `erm`, it is at most the excess over any class of hypotheses that holds the releases.
    Assumes: the loss has a finite variance.
    """
    job.stage, sampler = "measuring excess risk", release_sampler_for(job)
    with suppress(NotApplicable):
        return _exact_excess(job, _enumerated_releases(job, population, sampler))
    return _sampled_excess(job, population, sampler)


def _exact_excess(job: Job, listed: EnumeratedReleases) -> Finding:
    setting, loss, private = job.runner.setting, listed.loss, split_public(listed.datasets.items)[0]
    count = listed.datasets.chances.size
    if setting.erm:
        if count > _MOST_LISTED_FITS:
            raise NotApplicable
        least = _erm_loss(setting, loss, private, listed.entries.shape[-1])
    else:
        candidates = np.unique(listed.entries[listed.chances > 0], axis=0)
        if len(candidates) * count * length(job.domain._typical()) > loss.affordable:
            raise NotApplicable
        least = _least_loss(loss, candidates, private)
    excess = listed.empirical_risk - float(finite(least) @ listed.datasets.chances)
    notes = () if setting.erm else (_WITHOUT_ERM.format("it can give"),)
    return Finding("exact", "exact", excess, excess, excess, None, {}, tuple, True, notes=notes)


def _sampled_excess(job: Job, population: Population, sampler: ReleaseSampler) -> Finding:
    setting, budget = job.runner.setting, job.budget
    budget.require(_LEAST_DATASETS * sampler.runs, f"an interval from {_LEAST_DATASETS} datasets")
    affordable = min(
        budget.left / sampler.runs, np.inf if budget.is_given else sampler.affordable / 4
    )
    most = int(min(affordable, _MOST_DATASETS / (8 if setting.erm else 1)))
    step = max(BLOCK, min(sampler.batch, most, 256) // BLOCK * BLOCK)
    stacks, drawn, loss = list[Dataset](), list[np.ndarray](), None
    known = [each for each in sampler.known(most) if length(each[0]) == step]
    while (len(drawn) + 1) * step <= most and not (drawn and budget.is_late(0.5)):
        job.spend(step * sampler.runs)
        stack, nodes = known.pop() if known else (population.datasets(job.rng, step), None)
        fresh = sampler.from_nodes(stack, nodes, job.rng) if nodes else sampler.draw(stack, job.rng)
        drawn.append(fresh)
        stacks.append(split_public(stack)[0])
        loss = loss or Loss(setting, sampler.template)
        most = min(most, max(2 * _LEAST_DATASETS, loss.affordable // (64 * population.n)))
    count = len(drawn) * step
    if loss is None or count < _LEAST_DATASETS:
        advice = budget.advice(2 * _LEAST_DATASETS / max(count, 1))
        raise Inconclusive(f"an interval takes {_LEAST_DATASETS} datasets: {advice}")
    private, entries = concatenate(*stacks), np.concatenate(drawn)
    if not loss.is_compiled:
        entries = entries[:, job.rng.integers(entries.shape[1], size=1)]
    own = finite(loss.on_own(entries, private))
    if setting.erm:
        least = _erm_loss(setting, loss, private, entries.shape[-1])
    else:
        candidates = np.unique(entries.reshape(-1, entries.shape[-1]), axis=0)
        room = int(np.clip(loss.affordable // (4 * count * population.n), 8, _MOST_CANDIDATES))
        least = np.minimum(
            own.min(axis=1), _least_loss(loss, job.rng.permutation(candidates)[:room], private)
        )
    by_block = (own.mean(axis=1) - finite(least)).reshape(-1, BLOCK).mean(axis=1)
    if fault := sampler.fault:
        raise Unreliable(fault, [by_block.mean()])
    lower, estimate, upper = mean_interval(by_block, error_rate=job.errors.spend(2))
    limits = lower if setting.erm else max(lower, 0.0), estimate, upper if setting.erm else None
    notes = sampler.notes + (() if setting.erm else (_WITHOUT_ERM.format("were drawn"),))
    about: Any = {"notes": notes, "is_biased_low": not setting.erm}
    return Finding(sampler.method, "asymptotic", *limits, None, {}, tuple, **about)


def _least_loss(loss: Loss, candidates: np.ndarray, private: Dataset) -> np.ndarray:
    """Return, for each dataset, the least mean loss of any candidate release."""
    every = take(private, np.newaxis)
    chunks = np.array_split(candidates, -(-len(candidates) // 16))
    return np.fmin.reduce([np.fmin.reduce(loss.means(chunk[None], every)[0]) for chunk in chunks])


def _erm_loss(setting: Setting, loss: Loss, private: Dataset, width: int) -> np.ndarray:
    """Return, for each dataset, the mean loss of the user's empirical risk minimiser."""
    assert setting.erm is not None
    mechanism, fits = setting.mechanism, []
    for dataset in unstacked(private):
        try:
            arrays = releases.split(setting.erm(map_columns(np.copy, dataset)))[1]
        except (Exception, SystemExit) as error:
            raise blame(error, mechanism.file, "evaluating erm", mechanism.location) from error
        fits.append(flattened(arrays))
        if fits[-1].size != width:
            raise AuditError(
                f"erm gives {fits[-1].size:,} numbers, and the release holds {width:,}. Return a "
                "hypothesis in the form of the release.",
                mechanism.location,
            )
    return loss.on_own(np.array(fits)[:, None], private)[:, 0]
