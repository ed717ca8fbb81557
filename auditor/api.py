"""Provide the functions that run audits from Python."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from auditor.errors import AuditError
from auditor.options import (
    DEFAULT_CONFIDENCE,
    DEFAULT_DELTA,
    DEFAULT_FAILURE_PROBABILITY,
    Options,
    probability,
)
from auditor.report.calibration import Calibration
from auditor.report.model import Column, Result
from auditor.report.notebook import ShownReport
from auditor.spec.cases import expand, settings_of
from auditor.spec.claims import Claim
from auditor.spec.mechanism import Mechanism, mechanism_of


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
    scheduler: str | None = None,
    floats: bool = False,
) -> ShownReport[Result]:
    """Audit a mechanism against its claims. The report has one result per claim and setting.

    In a notebook the report displays as a table, and its `plot()` gives the figures.

    Args:
        mechanism: a function decorated with `@mechanism` or `@black_box`.
        seed: the same seed and `samples` give the same numbers.
        confidence: the chance that all of the report's bounds hold together.
        samples: the most runs for each result, search included.
        time: seconds for all results together.
        params: values for the mechanism's parameters, in place of its defaults and its sweep.
        method: "exact", "trace", "posterior" or "counts", to use that one alone; or "one-run",
            for a mechanism that is too costly to repeat.
        jobs: cores to use; by default all, up to 8. It does not change the numbers.
        scheduler: the address of a Dask scheduler, to run on its workers.
        floats: also look for leaks in the low bits of floats, and report them in `floats`.

    Raises:
        AuditError: the arguments are wrong, or the mechanism cannot be audited.
    """
    found = required_mechanism(mechanism)
    options = Options.checked(seed, confidence, samples, time, method, jobs, scheduler, floats)
    options = replace(options, overridden=tuple(params or ()))

    # These are imported here, so that importing the auditor does not import JAX.
    import jax

    from auditor.engine.series import Audit

    with jax.enable_x64(True):
        audit = Audit(expand([found], params or {}), options)
    audit.run(keep_going=False)
    return ShownReport.of(audit.report())


def compare(
    *mechanisms: Callable[..., Any],
    delta: float = DEFAULT_DELTA,
    failure_probability: float = DEFAULT_FAILURE_PROBABILITY,
    only: str | Iterable[str] | None = None,
    posterior: Any = None,
    seed: int = 0,
    confidence: float = DEFAULT_CONFIDENCE,
    samples: int | None = None,
    time: float | None = None,
    params: Mapping[str, Any] | None = None,
    method: str = "auto",
    jobs: int | None = None,
    scheduler: str | None = None,
) -> ShownReport[Column]:
    """Measure seven variants of privacy, and generalization. Claims are not needed or tested.

    The report has one result for each mechanism and setting.

    Args:
        mechanisms: one or more, or a list of them.
        delta: for approximate DP.
        failure_probability: for random DP.
        only: the names of the entries to measure, such as "pure_dp" or "gap"; by default all.
        posterior: your own fit to the mechanism's `dataset`, as a NumPyro MCMC, ArviZ data, a dict
            of draws or a NetCDF file's path. By default only "leave_one_out" is then measured.

    The other arguments, and the errors, are those of `check`.
    """
    given = [
        one for each in mechanisms for one in (each if isinstance(each, list | tuple) else [each])
    ]
    if not given:
        raise AuditError("compare needs at least one mechanism.")
    found = [required_mechanism(each) for each in given]
    options = Options.checked(seed, confidence, samples, time, method, jobs, scheduler)
    options = replace(options, overridden=tuple(params or ()))
    held = probability("delta", delta), probability("failure_probability", failure_probability)
    names = (only,) if isinstance(only, str) else tuple(only or ())

    import jax

    from auditor.engine.comparison import Comparison
    from auditor.posterior.given import read_fit

    fit = None if posterior is None else read_fit(posterior)
    with jax.enable_x64(True):
        comparison = Comparison(settings_of(found, params or {}), options, *held, names, fit)
    comparison.run(keep_going=False)
    return ShownReport.of(comparison.report())


def calibrate(
    mechanism: Callable[..., Any],
    parameter: str,
    between: tuple[float, float],
    *,
    seed: int = 0,
    confidence: float = DEFAULT_CONFIDENCE,
    samples: int | None = None,
    time: float | None = None,
    params: Mapping[str, Any] | None = None,
    jobs: int | None = None,
) -> Calibration:
    """Find where a parameter, such as a noise scale or a temperature, just meets the claim.

    The result's `proved_at`, `covered_at` and `refuted_at` are each the value nearest to the edge
    at which that was shown, or None. Printing it gives the command's text.

    Args:
        mechanism: a function decorated with `@mechanism` or `@black_box`.
        parameter: the name of the parameter to vary.
        between: its least and its greatest value.
        samples: the most runs for each of the few audits that look for `refuted_at`.
        time: about how many seconds to take; by default 45.
        params: values for the other parameters.

    The other arguments, and the errors, are those of `check`.
    """
    found = required_mechanism(mechanism)
    options = Options.checked(seed, confidence, samples, time, "auto", jobs)

    from auditor.engine.calibration import Calibrator

    return Calibrator(found, parameter, between, params or {}, options).run()


def check_scores(
    members: Any,
    others: Any,
    *,
    claim: Claim,
    one_run: bool = False,
    seed: int = 0,
    confidence: float = DEFAULT_CONFIDENCE,
) -> ShownReport[Result]:
    """Test a claim on membership scores from a job that was run elsewhere.

    The bound allows for the choice of a threshold, and its report has one result.

    Args:
        members: the scores from when the record was in the data. They should be the higher ones.
        others: the scores from when it was not.
        claim: a claim about all neighbours, such as `ApproxDP(1, 1e-5)`.
        one_run: if true, each score is of a canary that a fair coin put in one run or left out.
            Otherwise each is from an independent run, on one of two neighbouring datasets.
        seed: it breaks ties among the scores.
        confidence: the chance that the bound holds.

    Raises:
        AuditError: the arguments are wrong.
    """
    options = Options.checked(seed, confidence, None, None, "auto", None)

    from auditor.engine.scores import report_on_scores

    return ShownReport.of(report_on_scores(members, others, claim, one_run, options))


def required_mechanism(function: Any) -> Mechanism:
    """Return the mechanism of a decorated function, or raise if it is not decorated."""
    found = mechanism_of(function)
    if found is None:
        raise AuditError(
            f"{getattr(function, '__name__', repr(function))} is not a mechanism. "
            "Decorate it with @mechanism(claim=..., data=...)."
        )
    return found
