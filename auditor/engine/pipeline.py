"""Chooses the methods for a job, runs them in turn, and keeps the best bound that they give."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from auditor.average.typical import TypicalPairs
from auditor.backends.remote import NoAnswer
from auditor.backends.threads import single_threaded_blas
from auditor.core.error_budget import ErrorBudget
from auditor.errors import NotApplicable
from auditor.job import Finding, Job
from auditor.methods.base import Method, refusal
from auditor.methods.enumeration import Enumeration
from auditor.methods.gaussian_null import GaussianNull
from auditor.methods.impossible import ImpossibleOutputs
from auditor.methods.integration import Integration
from auditor.methods.obstacles import note_on_obstacle
from auditor.methods.one_run import OneRun
from auditor.methods.posterior import Posterior
from auditor.methods.retrial import Retrial
from auditor.methods.sampling import QuickCounts, Sampling

# In the order in which they are tried: the tightest first, and last the one that always applies.
METHODS: list[type[Method[Any]]] = [
    OneRun,
    TypicalPairs,
    Posterior,
    Enumeration,
    Integration,
    ImpossibleOutputs,
    GaussianNull,
    QuickCounts,
    Sampling,
]


def bound_loss(job: Job, errors: ErrorBudget) -> None:
    """Try each method that the job allows until one ends the audit, and keep the bound in the job.

    Guarantee: every bound that is found holds, except with the probability of `errors` in all.
    """
    obstacles: list[NotApplicable] = []
    # A mechanism that cannot use our threads may be using BLAS's.
    with single_threaded_blas() if job.runner.is_thread_safe else nullcontext():
        for method in (kind(job) for kind in METHODS if job.method in kind.chosen_by):
            try:
                if not method.applies():
                    continue
                share = method.share * errors.share_left
                _apply(method, errors.take(share, type(method).__name__))
            except NotApplicable as obstacle:
                obstacles.append(obstacle)
                continue
            except NoAnswer:  # The runner's notes say why. A violation that was shown stands.
                found = job.best or Finding.of_nothing("counts")
                job.best = replace(found, could_refute=False, notes=())
                return None
            if method.ends_audit():
                return _note_obstacle(job, obstacles)
    raise refusal(job, obstacles[0]) from obstacles[0]


def reconfirm(retrial: Retrial) -> None:
    """Let the first method that takes a stored witness bound it, and keep the bound in the job."""
    job = retrial.job
    for method in (kind(job) for kind in METHODS if not kind.is_screen):
        if (findings := method.reconfirm(retrial)) is not None:
            return _keep(job, findings)
    return None


def _apply(method: Method[Any], errors: ErrorBudget) -> None:
    """Let one method search, and then confirm what it found."""
    job = method.job
    with method.planned():
        job.stage = "searching"
        witnesses = method.search(errors.rate)
        job.stage = "confirming"
        findings = method.confirm(witnesses, errors) if witnesses else ()
        if method.is_screen:
            findings = (each for each in findings if job.claim._is_refuted_by(each.lower))
        _keep(job, findings)


def _keep(job: Job, findings: Iterable[Finding]) -> None:
    """Hold each of a method's bounds in turn as the job's, unless an earlier method's is higher."""
    earlier = job.best
    for found in findings:
        if earlier is None or found.lower > earlier.lower:
            job.best = found
        elif (
            found.resolution and found.could_refute and not job.claim._is_refuted_by(earlier.lower)
        ):
            # These runs do not show another sampler's reach, but mark an exact result as a bound.
            resolution = found.resolution if earlier.guarantee == "exact" else None
            job.best = replace(earlier, notes=(*earlier.notes, *found.notes), resolution=resolution)
        else:
            job.best = earlier


def _note_obstacle(job: Job, obstacles: list[NotApplicable]) -> None:
    """Tell the user why the tightest method that was tried did not apply."""
    # A violation needs no tighter bound, but against a claim of 0 the loss is being measured.
    is_settled = job.is_refuted and job.claim._claimed
    note = note_on_obstacle(job, str(obstacles[0])) if obstacles and not is_settled else None
    if note and job.best:
        job.best = replace(job.best, notes=(*job.best.notes, note))
