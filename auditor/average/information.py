"""Computes the information that a release carries about a dataset from the population, in nats."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from auditor.errors import NotApplicable
from auditor.job import Job
from auditor.methods.enumeration import EnumeratedTraces
from auditor.methods.enumerators import MOST_NUMBERS, enumerator_for
from auditor.population import Population, distinct
from auditor.spec.datasets import split_public

NAMES = ("mutual_information", "max_information")
_MOST_DATASETS = 200_000


class Information(NamedTuple):
    """These are the mutual information and the max-information, in the order of NAMES."""

    mutual: float
    most: float


def measure_information(job: Job, population: Population) -> Information:
    """Return the mean and the maximum of log p(release | dataset) / p(release).

    Both are conditional on the public sample, if there is one.

    Guarantee: they are exact, up to rounding.
    Assumes: all datasets and releases can be enumerated. Otherwise this raises NotApplicable.
    Source: max-information is that of Dwork and others (2015), with no slack.
    """
    job.stage = "measuring information"
    enumerator = enumerator_for(job.runner)
    typical = job.domain._typical()
    traces = enumerator.count(typical)
    if enumerator.draws > 1:
        raise NotApplicable("it releases several draws from a posterior")
    if population.support is None:
        raise NotApplicable("the population has too many kinds of record")
    fitting = min(_MOST_DATASETS, MOST_NUMBERS / (traces * job.runner.widest_structure.rows))
    every = enumerator.every_dataset(population, fitting)
    if every is None:
        raise NotApplicable("there are too many datasets to list")
    if every.chances.size * traces > job.budget.left:
        raise NotApplicable(f"listing takes {every.chances.size * traces:,} runs: raise --samples")
    log_mass = EnumeratedTraces.of(job, enumerator, [every.items]).laws().log_mass
    public = split_public(every.items)[1]
    samples = np.zeros(len(log_mass), int) if public is None else distinct(public)[1]
    order = np.argsort(samples, kind="stable")
    mutual = most = 0.0
    for rows in np.split(order, np.flatnonzero(np.diff(samples[order])) + 1):
        log_joint = log_mass[rows] + every.log_chances[rows, None]
        log_marginal = logsumexp(log_joint, axis=0) - logsumexp(every.log_chances[rows])
        is_possible = log_joint > -np.inf
        ratios = log_mass[rows][is_possible] - log_marginal[np.nonzero(is_possible)[1]]
        mutual += float(np.exp(log_joint[is_possible]) @ ratios)
        most = max(most, float(ratios.max()))
    return Information(max(mutual, 0.0), most)
