"""Chooses the methods for a mechanism, and runs them."""

from auditor.errors import AuditError
from auditor.job import Job, NotApplicable
from auditor.methods.enumeration import audit_by_enumeration
from auditor.methods.integration import audit_by_integration, known_law
from auditor.methods.sampling import audit_by_sampling
from auditor.runtime.compiled import CompiledRunner
from auditor.runtime.program import Program
from auditor.spec.claims import PureDP

# Past this, the events that show a pure epsilon are too rare on b to sample well.
_LARGEST_SAMPLED_EPSILON = 4.0


def apply_methods(job: Job, method: str) -> None:
    """Leaves the best bound found in `job.best`."""
    try:
        if method in ("auto", "exact") and _is_settled_exactly(job, is_forced=method == "exact"):
            return
        if method == "trace" and not _has_densities(job):
            raise NotApplicable("it has no compiled site with a known density and a key of its own")
    except NotApplicable as reason:
        if method != "auto":
            mechanism = job.runner.setting.mechanism
            raise AuditError(
                f"the {method} method cannot audit {mechanism.name}, because {reason}. "
                "Leave the method out, and one is chosen for you.",
                mechanism.location,
            ) from reason
    both = ("trace", "counts") if _has_densities(job) else ("counts",)
    audit_by_sampling(job, both if method == "auto" else (method,))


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
            raise NotApplicable(f"{reason}, and its release has no known density") from reason
        return True
    # A moderate pure epsilon under heavy-tailed noise shows in common events. There `trace` is
    # as tight for any practical purpose, and its witness is one that was seen to happen.
    is_common = isinstance(job.claim, PureDP) and job.claim.epsilon <= _LARGEST_SAMPLED_EPSILON
    if is_common and law == "laplace" and not is_forced:
        return False
    return audit_by_integration(job) or job.is_refuted or is_forced
