"""Auditing from Python."""

from collections.abc import Callable, Mapping
from typing import Any

from auditor.errors import AuditError
from auditor.options import DEFAULT_CONFIDENCE, Options
from auditor.report.model import Report
from auditor.spec.cases import expand
from auditor.spec.mechanism import mechanism_of


def check(
    mechanism: Callable[..., Any],
    *,
    seed: int = 0,
    confidence: float = DEFAULT_CONFIDENCE,
    samples: int | None = None,
    time: float | None = None,
    params: Mapping[str, Any] | None = None,
    method: str = "auto",
    jobs: int | None = None,
) -> Report:
    """Audit a mechanism against its claims. The report has one result per claim and setting.

    Args:
        mechanism: a function decorated with `@mechanism` or `@black_box`.
        seed: the same seed and `samples` give the same numbers.
        confidence: the chance that all of the report's bounds hold together.
        samples: the most runs for each result, search included.
        time: seconds for all results together.
        params: values for the mechanism's parameters, in place of its defaults and its sweep.
        method: "exact", "trace" or "counts", to use that one alone.
        jobs: threads to use; by default one for each core. It does not change the numbers.

    Raises:
        AuditError: the arguments are wrong, or the mechanism cannot be audited.
    """
    found = mechanism_of(mechanism)
    if found is None:
        raise AuditError(
            f"{getattr(mechanism, '__name__', repr(mechanism))} is not a mechanism. "
            "Decorate it with @mechanism(claim=..., data=...)."
        )
    options = Options.checked(seed, confidence, samples, time, method, jobs)

    # Imported here, so that importing the auditor does not import JAX.
    import jax

    from auditor.engine import Audit

    with jax.enable_x64(True):
        audit = Audit(expand([found], params or {}), options)
    audit.run(keep_going=False)
    return audit.report()
