"""Excess empirical risk: how much worse a release fits its own dataset than the best one would."""

from contextlib import suppress

import numpy as np

from auditor.average.generalization import Listed, listed_population
from auditor.average.sources import BLOCK, Source, source_for
from auditor.backends.single import flattened
from auditor.core import releases
from auditor.errors import AuditError, Inconclusive, NotApplicable, blame
from auditor.job import Finding, Job
from auditor.population.drawing import Population
from auditor.population.losses import Loss, finite
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, concatenate, length, map_columns, parted, take, unstacked
from auditor.stats.intervals import mean_interval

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
        return _exactly(job, listed_population(job, population, source))
    return _by_sampling(job, population, source)


def _exactly(job: Job, listed: Listed) -> Finding:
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
