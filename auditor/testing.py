"""Turn privacy claims into assertions, for pytest or any other test runner."""

import inspect
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from auditor.api import required_mechanism
from auditor.errors import AuditError, display_path
from auditor.options import DEFAULTS, REQUIREMENTS, Options, project_defaults
from auditor.regression.stored import ReplayTask, Stored, closest_cases
from auditor.report.accounting import shortfall_of
from auditor.report.files import OutputFile, schema_error
from auditor.report.model import PASSED, VIOLATED, Fields, Report, Result, status_of, to_jsonable
from auditor.report.results import as_text
from auditor.spec.arguments import one_of
from auditor.spec.cases import Case, expand
from auditor.spec.loading import load_target

__all__ = ["ClaimViolated", "assert_private"]


class ClaimViolated(AssertionError):
    """An audit refuted a claim. An inconclusive one raises a plain AssertionError."""


def assert_private(
    mechanism: Callable[..., Any] | str,
    *,
    params: Mapping[str, Any] | None = None,
    witness: Mapping[str, Any] | None = None,
    seed: int | None = None,
    confidence: float | None = None,
    samples: int | None = None,
    time: float | None = None,
    method: str | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    floats: bool | None = None,
    require: str | None = None,
) -> Report[Result]:
    """Audit a mechanism, and fail unless every claim is verified or not refuted.

    Under pytest, all calls of a run share one false-alarm rate, 1 − confidence.

    Args:
        mechanism: a decorated function, or "FILE::NAME". A relative path starts in the working
            folder, or else at the calling file or above it.
        witness: try only this pair, `{"a": ..., "b": ...}`, and its "event" if it has one. A
            violation prints one, and a report's witness will do too.
        require: with "covered" or "proved", also fail unless accounting gives at least that.

    The other arguments are those of `auditor.check`. They default to [tool.dpaudit].

    Raises:
        ClaimViolated: an AssertionError that gives the witness, and a test that replays it.
        AssertionError: the audit was inconclusive, or its accounting is less than `require`.
        AuditError: the arguments are wrong, or the mechanism cannot be audited.
    """
    __tracebackhide__ = True
    if witness is not None and (method or floats):
        raise AuditError("a witness is replayed as it was found. Leave out method and floats.")
    # The plugin is present only if pytest has loaded it.
    suites = getattr(sys.modules.get("pytest_dpaudit"), "suites", None)
    suite = suites[-1] if suites else None
    project = DEFAULTS | project_defaults(suite.root if suite else Path.cwd())
    given: dict[str, Any] = {
        "seed": seed,
        "confidence": confidence,
        "samples": samples,
        "time": time,
        "method": method,
        "jobs": jobs,
        "scheduler": scheduler,
        "floats": floats,
    }
    options = Options.checked(**{k: project[k] if v is None else v for k, v in given.items()})
    require = (
        project.get("require") if require is None else one_of("require", require, REQUIREMENTS)
    )
    options = replace(options, overridden=tuple(params or ()))
    if suite:  # One call may be stricter than the suite, but never laxer.
        strictest = max(options.confidence, project["confidence"])
        options = replace(options, confidence=strictest, error_share=suite.take_share())

    import jax  # This is imported here, so that collecting tests does not import JAX.

    from auditor.engine.series import Audit
    from auditor.regression.replay import Replay

    with jax.enable_x64(True):
        if isinstance(mechanism, str):
            caller = Path(inspect.stack(0)[1].filename).absolute()
            found = load_target(mechanism, [Path.cwd(), *caller.parents])
        else:
            found = required_mechanism(mechanism)
        cases = expand([found], params or {})
    audit = (
        Audit(cases, options)
        if witness is None
        else Replay(_tasks(cases, witness), options, is_compared=False)
    )
    audit.run(keep_going=False)
    report = audit.report()
    status, results = status_of(report), report.results
    failed = [r for r in results if {"violated", "inconclusive"} & {*r._verdicts}]
    text = "\n".join(as_text(result, report.confidence) for result in failed or results)
    short = [result for result in results if result._falls_short_of(require)]
    if status == PASSED and short and require:
        text = "\n".join(as_text(result, report.confidence) for result in short)
        raise AssertionError(f"{shortfall_of(short[0], require)}\n{text}")
    if status == PASSED:
        if suite:
            suite.record(text)
        return report
    if status != VIOLATED:
        raise AssertionError(f"the audit was inconclusive, which is no pass\n{text}")
    how = _how_to_replay(replace(report, results=failed), suite) if suite else ""
    raise ClaimViolated(f"{found.name} violates its claim\n{text}{how}")


def _tasks(cases: list[Case], witness: Any) -> list[ReplayTask]:
    """Return a replay of the witness for each case that matches its claim, or else for all."""
    data = to_jsonable(witness)
    if flaw := schema_error(data, "witness"):
        raise AuditError(f"witness must be as a violation prints it, but {flaw}.")
    stored = Stored(Fields(data), data.get("method", "auto"), was_violated=True)
    return [
        ReplayTask(case, stored) for case in closest_cases(cases, data.get("claim", {})) or cases
    ]


def _how_to_replay(report: Report[Result], suite: Any) -> str:
    """Save the report if its mechanisms can be loaded again, and say how to repeat the failure."""
    if not all(result.target for result in report.results):
        return (
            "The mechanism is defined inside a function, where `dpaudit replay` cannot load it. "
            f"Repeat the audit with:\n  {suite.rerun_command()}"
        )
    try:
        path = suite.report_path()
        OutputFile(str(path)).write(report.to_json())
    except (AuditError, OSError) as error:  # It must not hide the violation.
        return f"No report was saved ({error}). Repeat the audit with:\n  {suite.rerun_command()}"
    return f"Replay it with:\n  dpaudit replay {shlex.quote(display_path(path))}"
