"""Risk, empirical risk and their gap, for one draw of the release. No density is used.

Excess empirical risk: how much worse a release fits its own dataset than the best one would.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from auditor.average.sources import BLOCK, Source, source_for
from auditor.average.typical import PRECISION
from auditor.backends.single import flattened
from auditor.backends.threads import in_order
from auditor.core import releases
from auditor.errors import AuditError, Inconclusive, NotApplicable, blame
from auditor.job import Finding, Job
from auditor.methods.enumerators import enumerator_for
from auditor.population import Loss, Population, Weighted, finite
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, concatenate, length, map_columns, parted, take, unstacked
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


_LEAST_DATASETS, _MOST_DATASETS = 32, 8192
_MOST_RIVALS, _MOST_LISTED_FITS = 2048, 5000

_BY_RIVALS = (
    "the excess is over the best of the releases that {}, so it is larger if the learner's class "
    "holds better ones. Give erm= to measure against those"
)


def measure_excess(job: Job, population: Population) -> Finding:
    """Its mean over datasets from the population, against `erm` or else the best release seen.

    Guarantee: exact where everything can be listed, and otherwise asymptotic. Without `erm`, it
    is at most the excess over any class of hypotheses that holds the releases.
    """
    job.stage, source = "measuring excess risk", source_for(job)
    with suppress(NotApplicable):
        return _exact_excess(job, listed_population(job, population, source))
    return _by_sampling(job, population, source)


def _exact_excess(job: Job, listed: Listed) -> Finding:
    setting, loss, private = job.runner.setting, listed.loss, parted(listed.datasets.items)[0]
    count = listed.datasets.chances.size
    if setting.erm:
        if count > _MOST_LISTED_FITS:
            raise NotApplicable
        least = _of_erm(setting, loss, private, listed.entries.shape[-1])
    else:
        rivals = np.unique(listed.entries[listed.chances > 0], axis=0)
        if len(rivals) * count * length(job.domain._typical()) > loss.affordable:
            raise NotApplicable
        least = _of_best(loss, rivals, private)
    excess = listed.empirical_risk - float(finite(least) @ listed.datasets.chances)
    notes = () if setting.erm else (_BY_RIVALS.format("it can give"),)
    return Finding("exact", "exact", excess, excess, excess, None, {}, tuple, True, notes=notes)


def _by_sampling(job: Job, population: Population, source: Source) -> Finding:
    setting, budget = job.runner.setting, job.budget
    affordable = min(
        budget.left / source.runs, np.inf if budget.is_given else source.affordable / 4
    )
    most = int(min(affordable, _MOST_DATASETS / (8 if setting.erm else 1)))
    step = max(BLOCK, min(source.batch, most, 256) // BLOCK * BLOCK)
    stacks, drawn, loss = list[Dataset](), list[np.ndarray](), None
    while (len(drawn) + 1) * step <= most and not (drawn and budget.is_late(0.5)):
        job.spend(step * source.runs)
        stack = population.datasets(job.rng, step)
        drawn.append(source.draw(stack, job.rng))
        stacks.append(parted(stack)[0])
        loss = loss or Loss(setting, source.template)
        most = min(most, max(2 * _LEAST_DATASETS, loss.affordable // (64 * population.n)))
    count = len(drawn) * step
    if loss is None or count < _LEAST_DATASETS:
        raise Inconclusive(
            f"an interval takes {_LEAST_DATASETS} datasets: raise --samples or --time"
        )
    private, entries = concatenate(*stacks), np.concatenate(drawn)
    entries = (
        entries if loss.is_compiled else entries[:, job.rng.integers(entries.shape[1], size=1)]
    )
    own = finite(loss.on_own(entries, private))
    if setting.erm:
        least = _of_erm(setting, loss, private, entries.shape[-1])
    else:
        rivals = np.unique(entries.reshape(-1, entries.shape[-1]), axis=0)
        room = int(np.clip(loss.affordable // (count * population.n), 8, _MOST_RIVALS))
        least = np.minimum(
            own.min(axis=1), _of_best(loss, job.rng.permutation(rivals)[:room], private)
        )
    by_block = (own.mean(axis=1) - finite(least)).reshape(-1, BLOCK).mean(axis=1)
    lower, estimate, upper = mean_interval(by_block, error_rate=job.errors.spend(2))
    limits = lower if setting.erm else max(lower, 0.0), estimate, upper if setting.erm else None
    notes = source.notes + (() if setting.erm else (_BY_RIVALS.format("were drawn"),))
    return Finding(source.method, "asymptotic", *limits, None, {}, tuple, notes=notes)


def _of_best(loss: Loss, rivals: np.ndarray, private: Dataset) -> np.ndarray:
    """For each dataset, the least mean loss of any rival."""
    every = take(private, np.newaxis)
    chunks = np.array_split(rivals, -(-len(rivals) // 16))
    return np.fmin.reduce([np.fmin.reduce(loss.means(chunk[None], every)[0]) for chunk in chunks])


def _of_erm(setting: Setting, loss: Loss, private: Dataset, width: int) -> np.ndarray:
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
