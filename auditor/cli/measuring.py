"""What `check` and `compare` share: their options, and a run from its files to its outputs."""

import ast
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console

from auditor.cli.files import OutputFile
from auditor.cli.interrupts import Interrupt
from auditor.cli.process import configure_process
from auditor.cli.streams import claim_stdout, console_on, progress_display
from auditor.errors import AuditError
from auditor.options import DEFAULT_CONFIDENCE, METHODS, Options
from auditor.report.model import Outcome, Report
from auditor.spec.loading import load
from auditor.spec.mechanism import Mechanism

if TYPE_CHECKING:
    from auditor.engine import Series

_SHARED = (
    click.argument("targets", metavar="FILE[::NAME]...", nargs=-1, required=True),
    click.option(
        "--seed", default=0, metavar="N", show_default=True, help="Seed of all randomness."
    ),
    click.option(
        "--confidence",
        default=DEFAULT_CONFIDENCE,
        metavar="P",
        show_default=True,
        help="Chance that all bounds of the run hold together.",
    ),
    click.option("--samples", type=float, metavar="N", help="Runs to spend on each result."),
    click.option(
        "--time", type=float, metavar="SECONDS", help="Time to spend on all results together."
    ),
    click.option(
        "--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Set a parameter."
    ),
    click.option(
        "--method", type=click.Choice(METHODS), default="auto", help="Use this method alone."
    ),
    click.option("--jobs", type=int, metavar="N", help="Threads to use.  [default: one per core]"),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    click.option(
        "--json", "json_path", metavar="PATH|-", help="Write the report as JSON; - is stdout."
    ),
    click.option(
        "--inference-data", metavar="PATH", help="Save a posterior's chains as NetCDF, for ArviZ."
    ),
)


def shared_options(command: Callable[..., int]) -> Callable[..., int]:
    for option in reversed(_SHARED):
        command = option(command)
    return command


def complain(message: str, kind: str = "error") -> None:
    click.echo(f"{kind}: {message}", file=sys.__stderr__)


def measure(
    plan: Callable[[list[Mechanism], dict[str, Any], Options], "Series[Outcome]"],
    show: Callable[[Report[Outcome], Console], None],
    targets: Sequence[str],
    assignments: Sequence[str],
    json_path: str | None,
    inference_data: str | None,
    **how: Any,
) -> Report[Outcome]:
    options = replace(Options.checked(**how), keeps_draws=inference_data is not None)
    overrides = dict(map(_assignment, assignments))
    json_file = _output("--json", json_path if json_path != "-" else None)
    chains_file = _output("--inference-data", inference_data)
    stdout = claim_stdout()
    configure_process()
    series = plan([found for target in targets for found in load(target)], overrides, options)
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
            json_file.write(report.to_json())
    finally:
        if json_path == "-":
            stdout.write(report.to_json())
        else:
            show(report, console_on(stdout))
        stdout.flush()
    if chains_file and not Interrupt.happened:
        _save_chains(series, chains_file)
    return report


def _output(option: str, path: str | None) -> OutputFile | None:
    if path and path.lower().endswith((".py", ".csv")):
        kind = "Python" if path.lower().endswith(".py") else "CSV"
        raise AuditError(
            f"{option} would overwrite a {kind} file. Give it a path of its own.", path
        )
    return None if path is None else OutputFile(path)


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
