"""Chooses the methods for a mechanism, and runs them."""

import math
from dataclasses import replace

from auditor.errors import AuditError
from auditor.job import Job, NotApplicable
from auditor.methods.enumeration import audit_by_enumeration
from auditor.methods.impossible import audit_impossible_outputs, may_have_impossible_outputs
from auditor.methods.integration import audit_by_integration, known_law
from auditor.methods.obstacles import (
    exact_obstacle,
    note_on_obstacle,
    trace_obstacle,
    why_only_a_bound,
)
from auditor.methods.posterior import audit_posterior
from auditor.methods.sampling import audit_by_sampling
from auditor.posterior.runner import PosteriorRunner
from auditor.runtime.compiled import CompiledRunner
from auditor.runtime.program import Program
from auditor.spec.claims import PureDP

# Past this, the events that show a pure epsilon are too rare on b to sample well.
_LARGEST_SAMPLED_EPSILON = 4.0
_SHARE_FOR_IMPOSSIBLE = 0.1


def apply_methods(job: Job, method: str) -> None:
    """Leaves the best bound found in `job.best`."""
    runner, obstacle = job.runner, None
    try:
        if isinstance(runner, PosteriorRunner):
            return _apply_to_posterior(job, runner, method)
        if method in ("auto", "exact") and _is_settled_exactly(job, is_forced=method == "exact"):
            return None
        methods = sampling_methods(job, method)
    except NotApplicable as reason:
        if method != "auto" or isinstance(runner, PosteriorRunner):
            raise refusal(job, method, reason) from reason
        methods, obstacle = sampling_methods(job, method), note_on_obstacle(job, str(reason))
    _apply_sampling(job, methods)
    # A violation needs no tighter bound, but against a claim of 0 the loss is being measured.
    if obstacle and job.best and not (job.is_refuted and job.claim._claimed):
        job.best = replace(job.best, notes=(*job.best.notes, obstacle))
    return None


def _apply_sampling(job: Job, methods: tuple[str, ...]) -> None:
    if "trace" in methods and may_have_impossible_outputs(job):
        audit_impossible_outputs(job, _SHARE_FOR_IMPOSSIBLE * job.error_rate)
        if job.best and job.best.lower == math.inf:
            return
        job.error_rate *= 1 - _SHARE_FOR_IMPOSSIBLE
    audit_by_sampling(job, methods)


def sampling_methods(job: Job, method: str) -> tuple[str, ...]:
    if method == "posterior":
        raise NotApplicable("it observes nothing (it has no obs= or factor site)")
    if method == "trace" and not _has_densities(job):
        raise NotApplicable("it has no compiled site with a known density and a key of its own")
    both = ("trace", "counts") if _has_densities(job) and not trace_obstacle(job) else ("counts",)
    return both if method == "auto" else (method,)


def refusal(job: Job, method: str, reason: NotApplicable) -> AuditError:
    mechanism = job.runner.setting.mechanism
    if method == "auto":
        return AuditError(
            f"{mechanism.name} cannot be audited, because {reason}.", mechanism.location
        )
    return AuditError(
        f"the {method} method cannot audit {mechanism.name}, because {reason}. "
        "Leave the method out, and one is chosen for you.",
        mechanism.location,
    )


def require_posterior_method(runner: PosteriorRunner, method: str) -> None:
    if method not in ("auto", "posterior", *["exact"] * runner.is_finite):
        raise NotApplicable("it is a posterior sampler")


def _apply_to_posterior(job: Job, runner: PosteriorRunner, method: str) -> None:
    require_posterior_method(runner, method)
    if not runner.is_finite:
        return audit_posterior(job)
    if job.budget.left >= 8 * runner.finite(job.domain._typical()).count:
        audit_by_enumeration(job)
    if job.best and runner.setting.draws > 1:
        note = f"the event and the curve are those of one of the {runner.setting.draws:,} draws"
        job.best = replace(job.best, notes=(*job.best.notes, note))
    if job.best and method == "posterior":
        job.best = replace(job.best, method=method)
    return None


def _has_densities(job: Job) -> bool:
    program = job.runner.typical if isinstance(job.runner, CompiledRunner) else None
    return isinstance(program, Program) and bool(program.sites)


def _is_settled_exactly(job: Job, *, is_forced: bool) -> bool:
    if not isinstance(job.runner, CompiledRunner):
        raise NotApplicable("it cannot be compiled")
    law = known_law(job.runner)
    if law is None:
        try:
            audit_by_enumeration(job)
        except NotApplicable as reason:
            cause = exact_obstacle(job) or f"{reason} ({job.runner.setting.mechanism.location})"
            raise NotApplicable(cause) from reason
        return True
    # A moderate pure epsilon under heavy-tailed noise shows in common events. There `trace` is
    # as tight for any practical purpose, and its witness is one that was seen to happen.
    is_common = isinstance(job.claim, PureDP) and 0 < job.claim.epsilon <= _LARGEST_SAMPLED_EPSILON
    if is_common and law == "laplace" and not is_forced:
        return False
    if audit_by_integration(job) or job.is_refuted or is_forced:
        return True
    raise NotApplicable(why_only_a_bound(job))
