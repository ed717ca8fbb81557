"""Measures who is exposed: the loss between the release with each person and without them."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from auditor.average.instances import Instances, measure_instances
from auditor.backends.budget import Budget
from auditor.backends.compiled import CompiledRunner
from auditor.core.releases import STRUCTURE_ROW
from auditor.core.rounding import relative_tolerance
from auditor.errors import AuditError, Inconclusive, NotApplicable, Unmeasurable
from auditor.job import Job
from auditor.posterior.given import Fit
from auditor.posterior.leaving import LeaveOneOut
from auditor.posterior.nodes import worst_diagnostics
from auditor.posterior.removal import without_own_latents
from auditor.posterior.runner import PosteriorRunner
from auditor.program.ir import Program
from auditor.spec.claims import ApproxDP, Claim, KLPrivacy
from auditor.spec.datasets import Dataset, length, take, unstacked, without_each
from auditor.spec.records import Records
from auditor.stats.intervals import Bounds

_MOST_POSTERIORS, _MOST_NUMBERS = 5, 20_000_000
_TOLD_APART = "the shape of the release shows the number of records"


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
    if found := _of_enumerated(job, datasets, delta):
        return found
    if _changes_structure(job, datasets):
        infinite = np.full(length(datasets) * length(take(datasets, (0, ...))), np.inf)
        return Exposure(_exact(infinite, infinite, infinite, [_TOLD_APART]), infinite)
    kl = _on_fewer(job, datasets, KLPrivacy(0), 1 / 2)
    epsilon = _on_fewer(job, datasets, ApproxDP(0, delta), 1.0)
    notes = ["each ε is only a lower bound"] * epsilon.is_biased_low
    return Exposure(kl._replace(notes=kl.notes + notes), epsilon.losses)


def _of_posteriors(job: Job, datasets: Dataset, delta: float, fit: Fit | None) -> Exposure:
    assert isinstance(job.runner, PosteriorRunner)
    found, count = [], length(datasets)
    if (runner := without_own_latents(job.runner, take(datasets, (0, ...)))) is not job.runner:
        job = replace(job, runner=runner, posteriors={})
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


def _exact(lower: np.ndarray, loss: np.ndarray, upper: np.ndarray, notes: list[str]) -> Instances:
    return Instances(Bounds(lower, loss, upper), loss, "exact", "exact", notes, None, False)


def _of_enumerated(job: Job, datasets: Dataset, delta: float) -> Exposure | None:
    """Drop each record's terms from a posterior whose latents are all discrete, if it has some."""
    runner, example = job.runner, take(datasets, (0, ...))
    if not (isinstance(runner, PosteriorRunner) and runner.is_finite):
        return None
    finite, draws, claim = runner.finite(example), runner.setting.draws, ApproxDP(0, delta)
    if finite.count * length(example) * length(datasets) > _MOST_NUMBERS:
        return None
    job.budget.require(finite.count * length(datasets), "listing the posterior")
    tables = [finite.without_each(dataset) for dataset in unstacked(datasets)]
    if any(table is None for table in tables):
        return None
    job.spend(finite.count * length(datasets))
    laws = [np.broadcast_arrays(table[:1], table[1:]) for table in tables if table is not None]
    kl, there, back = (
        np.concatenate([each._loss_of_draws(both[side], both[1 - side], draws) for both in laws])
        for each, side in ((KLPrivacy(0), 0), (claim, 0), (claim, 1))
    )
    kl = np.maximum(kl, 0.0)
    error = relative_tolerance(runner.float_spacing) * draws * (1 + kl) * length(example)
    return Exposure(_exact(np.maximum(kl - error, 0), kl, kl + error, []), np.maximum(there, back))


def _changes_structure(job: Job, datasets: Dataset) -> bool:
    """Tell whether one record fewer changes the release's shape, or raise if it gives none."""
    runner, domain = job.runner, job.domain._private
    assert isinstance(domain, Records)
    fewer = take(without_each(take(datasets, [0]), np.zeros(1, int)), (0, ...))
    if length(fewer) < domain.min_n:
        raise Unmeasurable("without one record, the dataset is smaller than the domain's min_n")
    with suppress(AuditError):
        if runner.can_run(fewer) and runner.is_posterior:
            return False
        if runner.can_run(fewer):
            codes = runner.run(fewer, job.fresh_seed(), 4)[STRUCTURE_ROW]
            if not all(runner.structures[code].raised for code in codes):
                whole = runner.typical_program
                own = runner.traced(fewer) if isinstance(runner, CompiledRunner) else None
                is_full = length(fewer) + 1 == domain.n
                if not (whole and is_full and isinstance(own, Program)):
                    return False
                return own.structure != whole.structure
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
    except AuditError as error:
        if job.method == "auto":
            raise
        # The method that was chosen may suit the other rows, and not two sizes of dataset.
        raise Unmeasurable(error.message.rstrip(".")) from error
    finally:
        job.spend(own.used)
