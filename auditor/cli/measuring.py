"""What the measuring commands share: a run, from its options to its outputs."""

import ast
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console

from auditor.cli.interrupts import Interrupt
from auditor.cli.process import configure_process
from auditor.cli.streams import claim_stdout, console_on, progress_display
from auditor.errors import AuditError
from auditor.options import Options
from auditor.regression.stored import StoredReport
from auditor.report.changes import print_changes
from auditor.report.columns import print_comparison
from auditor.report.files import OutputFile
from auditor.report.junit import to_junit
from auditor.report.model import Report
from auditor.report.results import print_report
from auditor.report.status import status_of
from auditor.spec.loading import load
from auditor.spec.mechanism import Mechanism

if TYPE_CHECKING:
    from auditor.engine import Series


def complain(message: str, kind: str = "error") -> None:
    click.echo(f"{kind}: {message}", file=sys.__stderr__)


# Takes the parameters that were set, and the options.
Plan = Callable[[dict[str, Any], Options], "Series[Any]"]


def searching(
    plan: Callable[[list[Mechanism], dict[str, Any], Options], "Series[Any]"],
    targets: Sequence[str],
    baseline: str | None,
    only: Sequence[str] = (),
) -> Plan:
    """A run over the mechanisms in files, after a baseline's witnesses if there is one."""
    stored = None if baseline is None else StoredReport(baseline)

    def planned(overrides: dict[str, Any], options: Options) -> "Series[Any]":
        from auditor.regression.changes import AgainstBaseline  # It imports JAX.

        usual = partial(plan, [found for target in targets for found in load(target)], overrides)
        return AgainstBaseline(usual, stored, options, only) if stored else usual(options)

    return planned


def measure(
    plan: Plan,
    assignments: Sequence[str],
    json_path: str | None,
    junit_path: str | None,
    html_path: str | None,
    inference_data: str | None = None,
    **how: Any,
) -> int:
    """Gives the exit status."""
    overrides = dict(map(_assignment, assignments))
    options = replace(
        Options.checked(**how), keeps_draws=inference_data is not None, overridden=tuple(overrides)
    )
    json_file, junit_file, html_file, chains_file = _outputs(
        {
            "--json": json_path if json_path != "-" else None,
            "--junit": junit_path,
            "--html": html_path,
            "--inference-data": inference_data,
        }
    )
    stdout = claim_stdout()
    configure_process()
    series = plan(overrides, options)
    with progress_display(series.settings) as display:

        def progress(*state: Any) -> None:
            Interrupt.raise_if_lost()
            display(*state)

        try:
            series.run(progress, keep_going=True)
        except KeyboardInterrupt:
            Interrupt.happened = True

    report = series.report()
    for error in report.errors:
        complain(error.message)
    try:
        if json_file:
            json_file.write(
                replace(report, directory=json_file.route_to(report.directory)).to_json()
            )
        if junit_file:
            junit_file.write(to_junit(report))
        if html_file:
            from auditor.report.page import to_html  # It imports matplotlib, which is slow.

            html_file.write(to_html(report))
    finally:
        if json_path == "-":
            stdout.write(report.to_json())
        else:
            _show(report, console_on(stdout))
        stdout.flush()
    if chains_file and not Interrupt.happened:
        _save_chains(series, chains_file)
    return status_of(report)


def _show(report: Report[Any], console: Console) -> None:
    (print_comparison if report._is_comparison else print_report)(report, console)
    if report.baseline is not None:
        print_changes(report.baseline, console)


def _outputs(paths: dict[str, str | None]) -> list[OutputFile | None]:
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
        (file if place == 1 else file.numbered(place)).write(inference_data(job))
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
