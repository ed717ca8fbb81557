"""Defines the commands and their options, and turns each outcome into an exit status."""

import os
import shlex
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import click
from click.core import ParameterSource

from auditor.cli.interrupts import INTERRUPT
from auditor.cli.measuring import measure, run_calibration, run_scores, search_plan
from auditor.cli.reporting import claim_stdout, complain, console_on
from auditor.errors import AuditError, Failure, contained, own_fault
from auditor.options import (
    DEFAULT_CONFIDENCE,
    DEFAULT_DELTA,
    DEFAULT_FAILURE_PROBABILITY,
    METHODS,
    REQUIREMENTS,
    Options,
    probability,
    project_defaults,
)
from auditor.regression.stored import StoredReport
from auditor.report.files import OutputFile
from auditor.report.model import INTERRUPTED, PASSED, UNUSABLE
from auditor.report.results import print_mechanisms
from auditor.spec.cases import Case, Setting, expand, settings_of
from auditor.spec.claims import ApproxDP, PureDP
from auditor.spec.loading import load
from auditor.version import __version__

Command = Callable[..., int]
_STARTER = '''\
"""A mechanism to start from. Audit it with `dpaudit check FILE --require covered`."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

from auditor import PureDP, Real, Records, mechanism


@mechanism(
    claim=lambda epsilon: PureDP(epsilon),
    # Ten numbers between 0 and 1. Neighbouring datasets differ in one of them.
    data=Records(Real(0, 1), n=10),
)
def private_mean(data, epsilon=1.0):
    # Halve the sensitivity, and the audit will catch it.
    sensitivity = 1 / len(data)
    noise = numpyro.sample("noise", dist.Laplace(0.0, sensitivity / epsilon))
    return jnp.mean(data) + noise
'''


# A replay takes its budget from the report, and a calibration shares one among many audits.
_OWN_BUDGET = ("samples", "time")


def _all_of(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


_chance_options = _all_of(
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
)
_json_option = click.option(
    "--json", "json_path", metavar="PATH|-", help="Write the report as JSON; - is stdout."
)
_file_options = _all_of(
    click.option("--junit", "junit_path", metavar="PATH", help="Write it as JUnit XML."),
    click.option("--html", "html_path", metavar="PATH", help="Write it as one page, with figures."),
)

_common_options = _all_of(
    _chance_options,
    click.option("--samples", type=float, metavar="N", help="Runs to spend on each result."),
    click.option(
        "--time", type=float, metavar="SECONDS", help="Time to spend on all results together."
    ),
    click.option(
        "--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Set a parameter."
    ),
    click.option("--jobs", type=int, metavar="N", help="Cores to use.  [default: all, up to 8]"),
    _json_option,
)

_run_options = _all_of(
    _common_options,
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    _file_options,
)

_search_options = _all_of(
    click.argument("targets", metavar="FILE[::NAME]...", nargs=-1, required=True),
    _run_options,
    click.option(
        "--method", type=click.Choice(METHODS), default="auto", help="Use this method alone."
    ),
    click.option(
        "--baseline",
        metavar="REPORT.json",
        help="Try this report's witnesses first, and say if a loss rose or fell.",
    ),
    click.option(
        "--inference-data", metavar="PATH", help="Save a posterior's chains as NetCDF, for ArviZ."
    ),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dpaudit", message="%(prog)s %(version)s")
@click.pass_context
def cli(context: click.Context) -> None:
    """Audit the privacy claims of mechanisms: NumPyro models, or any Python callables."""
    command = context.invoked_subcommand
    if command in ("check", "compare", "replay", "calibrate", "scores"):
        left_out = _OWN_BUDGET if command in ("replay", "calibrate") else ()
        defaults = project_defaults(Path.cwd())
        context.default_map = {command: {k: v for k, v in defaults.items() if k not in left_out}}


@cli.command()
@_search_options
@click.option("--floats/--no-floats", help="Also look for leaks in the low bits of floats.")
@click.option(
    "--require",
    type=click.Choice(REQUIREMENTS),
    help="Exit with 3 if a pass's accounting is less than this.",
)
def check(targets: tuple[str, ...], baseline: str | None, **given: Any) -> int:
    """Audit the mechanisms in files, folders or dotted modules.

    \b
    Exit status:
      0    nothing was refuted
      1    a claim is violated, or a loss rose above the baseline's
      2    bad usage, or a mechanism cannot be audited
      3    inconclusive, or short of --require
      130  interrupted
    """

    def audit(cases: list[Case], options: Options) -> Any:
        from auditor.engine.series import Audit

        return Audit(cases, options)

    return measure(search_plan(expand, audit, targets, baseline), **given)


@cli.command()
@click.option(
    "--delta", default=DEFAULT_DELTA, metavar="D", show_default=True, help="For approximate DP."
)
@click.option(
    "--failure-probability",
    default=DEFAULT_FAILURE_PROBABILITY,
    metavar="P",
    show_default=True,
    help="For random DP.",
)
@click.option("--only", multiple=True, metavar="NAME", help="Measure just this entry, as in gap.")
@click.option(
    "--posterior", metavar="FIT.nc", help="Find who is exposed from your own fit to the dataset."
)
@_search_options
def compare(
    delta: float,
    failure_probability: float,
    only: tuple[str, ...],
    posterior: str | None,
    targets: tuple[str, ...],
    baseline: str | None,
    **given: Any,
) -> int:
    """Measure seven variants of privacy, and generalization, side by side.

    Claims are not tested. The exit status is that of `check`, but 1 only for a rise.
    """
    delta = probability("--delta", delta)
    failure_probability = probability("--failure-probability", failure_probability)

    def comparison(settings: list[Setting], options: Options) -> Any:
        from auditor.engine.comparison import Comparison
        from auditor.posterior.given import read_fit

        fit = None if posterior is None else read_fit(posterior)
        return Comparison(settings, options, delta, failure_probability, only, fit)

    return measure(search_plan(settings_of, comparison, targets, baseline, only), **given)


@cli.command()
@click.argument("target", metavar="FILE[::NAME]")
@click.option("--parameter", required=True, metavar="NAME", help="The parameter to vary.")
@click.option(
    "--between", required=True, nargs=2, type=float, metavar="LOW HIGH", help="Its range."
)
@_common_options
def calibrate(**given: Any) -> int:
    """Find where a parameter just meets the claim.

    \b
    Exit status:
      0    the claim is proved or covered at some value
      1    it is not, and it is refuted at some value
      2    bad usage, or the mechanism cannot be audited
      3    nothing was shown either way
      130  interrupted
    """
    return run_calibration(**given)


@cli.command()
@click.argument("path", metavar="FILE.csv")
@click.option("--epsilon", required=True, type=float, metavar="E", help="The claimed ε.")
@click.option("--delta", "claimed_delta", default=0.0, metavar="D", help="The claimed δ, if any.")
@click.option("--one-run", is_flag=True, help="The rows are canaries of one run, by fair coins.")
@_chance_options
@_json_option
@_file_options
def scores(epsilon: float, claimed_delta: float, **given: Any) -> int:
    """Test a claim on membership scores from a job that was run elsewhere.

    The file has a column `member`, of 1 or 0, and a column `score`, which should be high for
    members. Without --one-run, each row must be from an independent run. The exit status is that of
    `check`.
    """
    delta = probability("--delta", claimed_delta)
    return run_scores(ApproxDP(epsilon, delta) if delta else PureDP(epsilon), **given)


@cli.command()
@click.argument("path", metavar="REPORT.json")
@_run_options
def replay(path: str, **given: Any) -> int:
    """Run a report's witnesses again, on fresh randomness, against today's code.

    It loads the files that the report names. The confidence defaults to the report's, and the exit
    status is that of `check`.
    """
    stored = StoredReport(path)
    # A leak that was shown at a lower confidence could look mended at the usual one.
    if click.get_current_context().get_parameter_source("confidence") is ParameterSource.DEFAULT:
        given["confidence"] = stored.data.confidence

    def plan(overrides: dict[str, Any], options: Options) -> Any:
        from auditor.regression.replay import ReportReplay

        return ReportReplay(stored, overrides, options)

    return measure(plan, method="auto", **given)


@cli.command("list")
@click.argument("target", metavar="[FILE]", default="auditor.models")
def list_mechanisms(target: str) -> int:
    """List a file's mechanisms, or the bundled ones."""
    stdout = claim_stdout()
    failures: list[Failure] = []
    for mechanism in load(target, failures.append):
        with contained(mechanism.name, mechanism.location, failures.append):
            print_mechanisms([mechanism], console_on(stdout))
    stdout.flush()
    for message in dict.fromkeys(failure.message for failure in failures):
        complain(message)
    return UNUSABLE if failures else PASSED


@cli.command()
@click.argument("path", default="mechanism.py")
def init(path: str) -> int:
    """Write a working mechanism file to start from."""
    if Path(path).is_dir():
        path = os.path.join(path, "mechanism.py")
    if os.path.lexists(path):
        raise AuditError("this file exists already. Give another path.", path)
    OutputFile(path).write(_STARTER)
    click.echo(f"Wrote {path}. Audit it with: dpaudit check {shlex.quote(path)} --require covered")
    return PASSED


def main() -> NoReturn:
    """Run the command and exit. Whatever goes wrong, only a finished audit exits with 0 or 1."""
    status = UNUSABLE
    with suppress(KeyboardInterrupt):
        INTERRUPT.watch()
        status = _status_of_command()
    if INTERRUPT.happened:
        INTERRUPT.await_report()
        status = INTERRUPTED
    sys.exit(status)


def _status_of_command() -> int:
    try:
        with cli.make_context("dpaudit", sys.argv[1:]) as context:
            return cli.invoke(context)
    except click.exceptions.Exit as request:
        return request.exit_code
    except click.ClickException as error:
        error.show()
    except BrokenPipeError:
        pass
    except KeyboardInterrupt:
        return INTERRUPTED
    except BaseException as error:
        INTERRUPT.raise_if_happened()  # A library may have turned Ctrl-C into another error.
        if isinstance(error, AuditError):
            complain(str(error))
            return UNUSABLE
        if os.environ.get("DPAUDIT_DEBUG"):
            traceback.print_exc()
        complain(f"{own_fault('dpaudit', error)}.")
    return UNUSABLE
