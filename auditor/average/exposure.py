"""Measures who is exposed: the loss between the release with each person and without them."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from auditor.average.instances import Instances, measure_instances
from auditor.backends.budget import Budget
from auditor.core.releases import STRUCTURE_ROW
from auditor.errors import AuditError, Inconclusive, NotApplicable, Unmeasurable
from auditor.job import Job
from auditor.posterior.given import Fit
from auditor.posterior.leaving import LeaveOneOut
from auditor.posterior.nodes import worst_diagnostics
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import ApproxDP, Claim, KLPrivacy
from auditor.spec.datasets import Dataset, length, take, unstacked, without_each
from auditor.spec.records import Records
from auditor.stats.intervals import Bounds

_MOST_POSTERIORS = 5


class Exposure(NamedTuple):
    """These are each person's KL, their ε at δ, and for a posterior their Pareto k."""

    kl: Instances
    epsilon: np.ndarray
    pareto_k: np.ndarray | None = None


def measure_exposure(job: Job, datasets: Dataset, delta: float, fit: Fit | None) -> Exposure:
    """Bound KL(A(Z) ‖ A(Z without them)) for each person of each dataset, and estimate their ε.

    A posterior drops each record's likelihood, and any other mechanism runs on one record fewer.
    If neither can be done, this raises Unmeasurable.

    Guarantee: it is that of the estimator, for all people at once.
    """
    job.stage, runner, reason = "measuring each person", job.runner, "it is no posterior sampler"
    if isinstance(runner, PosteriorRunner) and job.method in ("auto", "posterior"):
        try:
            if runner.is_finite:
                raise NotApplicable("its posterior is enumerated")
            return _of_posteriors(job, take(datasets, slice(_MOST_POSTERIORS)), delta, fit)
        except NotApplicable as obstacle:
            reason = str(obstacle)
    if fit:
        mechanism = runner.setting.mechanism
        raise AuditError(
            f"a fit cannot be used for {mechanism.name}, because {reason}. Leave the fit out.",
            mechanism.location,
        )
    _require_fewer(job, datasets)
    kl = _on_fewer(job, datasets, KLPrivacy(0), 1 / 2)
    epsilon = _on_fewer(job, datasets, ApproxDP(0, delta), 1.0)
    notes = ["each ε is only a lower bound"] * epsilon.is_biased_low
    return Exposure(kl._replace(notes=kl.notes + notes), epsilon.losses)


def _of_posteriors(job: Job, datasets: Dataset, delta: float, fit: Fit | None) -> Exposure:
    found, count = [], length(datasets)
    for done, dataset in enumerate(unstacked(datasets)):
        leaving = LeaveOneOut(job, dataset, fit, job.budget.left / (count - done))
        if not leaving.report.has_estimates:
            raise Inconclusive(f"on the dataset, {leaving.report.failure}")
        # Each record has two limits on its loss, and its release may have one more.
        rate = job.errors.take(1 / count, "a dataset").spend(3 * length(dataset))
        found.append(leaving.measure(delta, rate))
    bounds = Bounds(*np.hstack([each.bounds for each in found]))
    reports = [each.report for each in found]
    kl = Instances(
        bounds,
        bounds.estimate,
        "posterior",
        "asymptotic",
        list(dict.fromkeys(note for each in found for note in each.notes)),
        worst_diagnostics(reports),
        not all(each.is_fair for each in found),
        next((f"on the dataset, {x.failure}" for x in reports if x.failure), None),
    )
    epsilon, pareto_k = np.hstack([(each.epsilon, each.pareto_k) for each in found])
    return Exposure(kl, epsilon, pareto_k)


def _require_fewer(job: Job, datasets: Dataset) -> None:
    """Raise Unmeasurable unless the mechanism gives a release on one record fewer."""
    runner, domain = job.runner, job.domain._private
    assert isinstance(domain, Records)
    fewer = take(without_each(take(datasets, [0]), np.zeros(1, int)), (0, ...))
    if length(fewer) < domain.min_n:
        raise Unmeasurable("without one record, the dataset is smaller than the domain's min_n")
    with suppress(AuditError):
        if runner.can_run(fewer) and runner.is_posterior:
            return
        if runner.can_run(fewer):
            codes = runner.run(fewer, job.fresh_seed(), 4)[STRUCTURE_ROW]
            if not all(runner.structures[code].raised for code in codes):
                return
    raise Unmeasurable(
        f"the mechanism cannot run on {length(fewer):,} records. Take its sizes from len(data)"
    )


def _on_fewer(job: Job, datasets: Dataset, claim: Claim, share: float) -> Instances:
    """Measure one divergence for everyone, with this share of what is left of the budgets."""
    budget = job.budget
    runs = None if np.isinf(budget.left) or not budget.is_given else int(share * budget.left)
    seconds = share * budget.seconds_left if budget.has_time_limit else None
    own = Budget(runs, seconds, part=budget.part / 2)
    own.plan(job.runner)
    errors = job.errors.take(share * job.errors.share_left, claim._notion)
    part = replace(job, claim=claim, stated_claim=claim, budget=own, errors=errors)
    try:
        return measure_instances(part, datasets, removes=True, both_ways=not claim._is_mean)
    finally:
        job.spend(own.used)
