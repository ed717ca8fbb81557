"""Runs each command that measures a mechanism, from its options to its exit status."""

import ast
import atexit
import ctypes
import gc
import os
import platform
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import platformdirs
from rich.console import Console

from auditor.cli.interrupts import INTERRUPT
from auditor.cli.reporting import Destinations, Reporter, claim_stdout, complain
from auditor.errors import AuditError, Failure, OnFailure
from auditor.options import Options
from auditor.regression.stored import StoredReport
from auditor.report.files import OutputFile
from auditor.report.model import INTERRUPTED, status_of
from auditor.spec.claims import Claim
from auditor.spec.loading import load
from auditor.spec.mechanism import Mechanism, defaults_of

if TYPE_CHECKING:
    from auditor.engine.series import Series

_CACHE_BYTES = 200_000_000
# Importing and tracing make many objects, and few cycles.
_OBJECTS_PER_COLLECTION = 50_000
# These are parameters of glibc's mallopt.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
# A subject is a case or a setting.
Subject = TypeVar("Subject")
# A plan builds the series of audits from the parameters of --set and the options.
Plan = Callable[[dict[str, Any], Options], "Series[Any]"]


def search_plan(
    subjects_of: Callable[[list[Mechanism], dict[str, Any], OnFailure], list[Subject]],
    series_of: Callable[[list[Subject], Options], "Series[Any]"],
    targets: Sequence[str],
    baseline: str | None,
    only: Sequence[str] = (),
) -> Plan:
    """Return a plan to audit the targets' mechanisms, trying any baseline's witnesses first."""
    stored = None if baseline is None else StoredReport(baseline)

    def plan(overrides: dict[str, Any], options: Options) -> "Series[Any]":
        from auditor.regression.baseline import AgainstBaseline

        failures: list[Failure] = []
        mechanisms = [found for target in targets for found in load(target, failures.append)]
        if not mechanisms and len(failures) == 1 and failures[0].location is None:
            raise failures[0].error  # There is nothing to report on, so earlier reports are kept.
        if failures:  # A parameter that none of the others has may be a broken mechanism's.
            known = {name for mechanism in mechanisms for name in defaults_of(mechanism)}
            overrides = {name: value for name, value in overrides.items() if name in known}
        subjects = subjects_of(mechanisms, overrides, failures.append)
        usual = partial(series_of, subjects)
        series = (
            AgainstBaseline(usual, stored, options, only) if stored and subjects else usual(options)
        )
        series.left_out = failures
        return series

    return plan


def measure(
    plan: Plan,
    assignments: Sequence[str],
    json_path: str | None,
    junit_path: str | None,
    html_path: str | None,
    inference_data: str | None = None,
    require: str | None = None,
    **given: Any,
) -> int:
    """Run a plan, write the outputs that were asked for, and return the exit status."""
    overrides = dict(map(_assignment, assignments))
    options = Options.checked(**given)
    options = replace(options, keeps_draws=inference_data is not None, overridden=tuple(overrides))
    json_file, junit_file, html_file, chains_file = _outputs(
        {
            "--json": json_path,
            "--junit": junit_path,
            "--html": html_path,
            "--inference-data": inference_data,
        }
    )
    stdout = claim_stdout()
    configure_process()
    series = plan(overrides, options)
    INTERRUPT.claim_signal()
    destinations = Destinations(stdout, json_path == "-", json_file, junit_file, html_file)
    reporter = Reporter(series.report, series.settings, destinations, require)
    INTERRUPT.report = reporter.finish_after_interrupt
    try:
        reporter.start(series)
        series.run(reporter.show_progress, keep_going=True, on_final=reporter.show_final)
    except KeyboardInterrupt:
        INTERRUPT.raise_if_happened()
        reporter.finish()  # There was no signal: the mechanism raised it.
        return INTERRUPTED
    finally:
        reporter.stop_progress()
    report = reporter.finish()
    if chains_file:
        _save_chains(series, chains_file)
    return status_of(report, require)


def run_calibration(
    target: str,
    parameter: str,
    between: tuple[float, float],
    assignments: Sequence[str],
    json_path: str | None,
    **given: Any,
) -> int:
    """Calibrate the target's one mechanism, write the outputs, and return the exit status."""
    overrides = dict(map(_assignment, assignments))
    options = Options.checked(method="auto", **given)
    (json_file,) = _outputs({"--json": json_path})
    stdout = claim_stdout()
    configure_process()

    from auditor.engine.calibration import Calibrator

    mechanisms = load(target)
    if len(mechanisms) > 1:
        names = ", ".join(mechanism.name for mechanism in mechanisms)
        raise AuditError(
            f"this holds several mechanisms: {names}. Name one, as in FILE::NAME.", target
        )
    INTERRUPT.claim_signal()
    with Console(stderr=True).status("compiling", spinner="line") as status:
        found = Calibrator(
            mechanisms[0], parameter, between, overrides, options, status.update
        ).run()
    if json_file:
        with INTERRUPT.deferred():
            json_file.write(found.to_json())
    stdout.write(found.to_json() if json_path == "-" else f"{found}\n")
    stdout.flush()
    return found._status


def run_scores(
    claim: Claim,
    path: str,
    one_run: bool,
    json_path: str | None,
    junit_path: str | None,
    html_path: str | None,
    **given: Any,
) -> int:
    """Test a claim on a file of scores, write the outputs, and return the exit status."""
    options = Options.checked(samples=None, time=None, method="auto", jobs=None, **given)
    files = _outputs({"--json": json_path, "--junit": junit_path, "--html": html_path})
    stdout = claim_stdout()

    from auditor.engine.scores import read_scores, report_on_scores

    report = report_on_scores(*read_scores(path), claim, one_run, options, path)
    Reporter(lambda: report, (), Destinations(stdout, json_path == "-", *files)).finish()
    return status_of(report)


def _outputs(paths: dict[str, str | None]) -> list[OutputFile | None]:
    """Check each option's output path before any work is done. JSON on stdout needs no file."""
    paths = {k: None if (k, path) == ("--json", "-") else path for k, path in paths.items()}
    taken: dict[str, str] = {}
    for option, path in paths.items():
        if path is None:
            continue
        if path.lower().endswith((".py", ".csv")):
            kind = "Python" if path.lower().endswith(".py") else "CSV"
            raise AuditError(
                f"{option} would overwrite a {kind} file. Give it a path of its own.", path
            )
        if path == "-":
            raise AuditError(f"{option} cannot go to stdout. Give it the path of a file.")
        other = taken.setdefault(os.path.realpath(path), option)
        if other != option and path != os.devnull:
            raise AuditError(f"{option} and {other} name one file. Give each its own.", path)
    return [None if path is None else OutputFile(path) for path in paths.values()]


def _save_chains(series: "Series[Any]", file: OutputFile) -> None:
    from auditor.posterior.saving import inference_data  # It imports xarray, which is slow.

    for place, job in enumerate(series.sampled.values(), 1):
        content = inference_data(job)
        with INTERRUPT.deferred():
            (file if place == 1 else file.numbered(place)).write(content)
    if not series.sampled:
        complain(
            "--inference-data wrote nothing, because no posterior sampler was audited.", "note"
        )


def _assignment(text: str) -> tuple[str, Any]:
    name, is_assignment, value = text.partition("=")
    if not (is_assignment and name.strip()):
        raise AuditError(f"--set needs NAME=VALUE, as in --set epsilon=0.5, but got {text!r}.")
    spelled = {"true": "True", "false": "False"}.get(value.strip().lower(), value.strip())
    for parse in (ast.literal_eval, float):
        try:
            return name.strip(), parse(spelled)
        except (ValueError, SyntaxError):
            continue
    return name.strip(), value


def configure_process() -> None:
    """Tune JAX and the allocator for a process of our own. The Python API leaves them alone."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # Collecting all of JAX at exit would take a fifth of a second.
    _configure_allocator()  # This must come before JAX starts its threads.
    import jax  # Importing it here keeps --help quick.

    # Our own threads overlap the work, and JAX's dispatch thread would put them in one queue.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Arrays that a file builds as it loads are then float64 too.
    jax.config.update("jax_enable_x64", True)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = platformdirs.user_cache_path("dpaudit") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    # A cache that cannot be read or written only costs time.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def _configure_allocator() -> None:
    """Make glibc use one heap, and keep its pages.

    By default glibc gives each thread a heap with its own high-water mark, and hands freed batches
    back to the system, so that the next batch has to fault them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_ARENA_MAX, 1)
        mallopt(_MMAP_THRESHOLD, 2**25)
        mallopt(_TRIM_THRESHOLD, 2**28)
