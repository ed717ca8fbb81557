"""The commands, and the exit status that each outcome gives."""

import os
import shlex
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import click

from auditor.cli.files import OutputFile
from auditor.cli.interrupts import Interrupt
from auditor.cli.measuring import complain, measure, shared_options
from auditor.cli.streams import claim_stdout, console_on
from auditor.cli.template import STARTER
from auditor.errors import AuditError, summary
from auditor.options import DEFAULT_DELTA, DEFAULT_FAILURE_PROBABILITY, Options, probability
from auditor.report.columns import print_comparison
from auditor.report.listing import print_mechanisms
from auditor.report.text import print_report
from auditor.spec.cases import expand, settings_of
from auditor.spec.loading import load
from auditor.spec.mechanism import Mechanism
from auditor.version import __version__

PASSED, VIOLATED, UNUSABLE, INCONCLUSIVE, INTERRUPTED = 0, 1, 2, 3, 130


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dpaudit", message="%(prog)s %(version)s")
def cli() -> None:
    """Audit the privacy claims of mechanisms written as NumPyro models."""


@cli.command()
@shared_options
def check(**given: Any) -> int:
    """Audit the mechanisms in files, folders or dotted modules.

    \b
    Exit status:
      0    nothing was refuted
      1    a claim is violated
      2    bad usage, or a mechanism cannot be audited
      3    inconclusive
      130  interrupted
    """

    def plan(mechanisms: list[Mechanism], overrides: dict[str, Any], options: Options) -> Any:
        from auditor.engine import Audit  # Not at the top, so that --help does not import JAX.

        return Audit(expand(mechanisms, overrides), options)

    report = measure(plan, print_report, **given)
    verdicts = {result.verdict for result in report.results}
    if report.errors:
        return UNUSABLE
    if "violated" in verdicts:
        return VIOLATED
    return INCONCLUSIVE if "inconclusive" in verdicts else PASSED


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
@shared_options
def compare(delta: float, failure_probability: float, **given: Any) -> int:
    """Measure seven variants of privacy, and generalization, side by side.

    Claims are not tested. The exit status is that of `check`, but never 1.
    """
    held = probability("--delta", delta), probability("--failure-probability", failure_probability)

    def plan(mechanisms: list[Mechanism], overrides: dict[str, Any], options: Options) -> Any:
        from auditor.comparison import Comparison

        return Comparison(settings_of(mechanisms, overrides), options, *held)

    report = measure(plan, print_comparison, **given)
    entries = [entry for column in report.results for entry in column._entries.values()]
    if report.errors:
        return UNUSABLE
    return INCONCLUSIVE if any("inconclusive" in entry for entry in entries) else PASSED


@cli.command("list")
@click.argument("target", metavar="[FILE]", default="auditor.models")
def list_mechanisms(target: str) -> int:
    """List a file's mechanisms, or the bundled ones."""
    stdout = claim_stdout()
    print_mechanisms(load(target), console_on(stdout))
    stdout.flush()
    return PASSED


@cli.command()
@click.argument("path", default="mechanism.py")
def init(path: str) -> int:
    """Write a working mechanism file to start from."""
    if Path(path).is_dir():
        path = os.path.join(path, "mechanism.py")
    if os.path.lexists(path):
        raise AuditError("this file exists already. Give another path.", path)
    OutputFile(path).write(STARTER)
    click.echo(f"Wrote {path}. Audit it with: dpaudit check {shlex.quote(path)}")
    return PASSED


def main() -> NoReturn:
    """Only a finished audit may exit with 0 or 1, whatever goes wrong."""
    signal.signal(signal.SIGINT, Interrupt.handle)
    sys.unraisablehook = Interrupt.hide_if_lost
    status = UNUSABLE
    try:
        with cli.make_context("dpaudit", sys.argv[1:]) as context:
            status = cli.invoke(context)
    except click.exceptions.Exit as request:
        status = request.exit_code
    except click.ClickException as error:
        error.show()
    except AuditError as error:
        complain(str(error))
    except BrokenPipeError:
        pass
    except BaseException as error:
        if os.environ.get("DPAUDIT_DEBUG"):
            traceback.print_exc()
        if not Interrupt.happened:
            complain(
                f"dpaudit itself failed with {summary(error).rstrip('.')}. Please report this, "
                "with the traceback that DPAUDIT_DEBUG=1 shows."
            )
    sys.exit(INTERRUPTED if Interrupt.happened else status)
