"""The commands, and the exit status that each outcome gives."""

import ast
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from auditor.cli.files import OutputFile
from auditor.cli.process import configure_jax
from auditor.cli.streams import claim_stdout, console_on, progress_display
from auditor.cli.template import STARTER
from auditor.errors import AuditError, summary
from auditor.options import DEFAULT_CONFIDENCE, METHODS, Options
from auditor.report.listing import print_mechanisms
from auditor.report.model import Report
from auditor.report.text import print_report
from auditor.spec.cases import expand
from auditor.spec.loading import load
from auditor.version import __version__

PASSED, VIOLATED, UNUSABLE, INCONCLUSIVE, INTERRUPTED = 0, 1, 2, 3, 130


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dpaudit", message="%(prog)s %(version)s")
def cli() -> None:
    """Audit the privacy claims of mechanisms written as NumPyro models."""


@cli.command()
@click.argument("targets", metavar="FILE[::NAME]...", nargs=-1, required=True)
@click.option("--seed", default=0, metavar="N", show_default=True, help="Seed of all randomness.")
@click.option(
    "--confidence",
    default=DEFAULT_CONFIDENCE,
    metavar="P",
    show_default=True,
    help="Chance that all bounds of the run hold together.",
)
@click.option("--samples", type=float, metavar="N", help="Runs to spend on each result.")
@click.option(
    "--time", type=float, metavar="SECONDS", help="Time to spend on all results together."
)
@click.option("--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Set a parameter.")
@click.option("--method", type=click.Choice(METHODS), default="auto", help="Use this method alone.")
@click.option("--jobs", type=int, metavar="N", help="Threads to use.  [default: one per core]")
@click.option(
    "--json", "json_path", metavar="PATH|-", help="Write the report as JSON; - is stdout."
)
def check(
    targets: Sequence[str], assignments: Sequence[str], json_path: str | None, **how: Any
) -> int:
    """Audit the mechanisms in files, folders or dotted modules.

    \b
    Exit status:
      0    nothing was refuted
      1    a claim is violated
      2    bad usage, or a mechanism cannot be audited
      3    inconclusive
      130  interrupted
    """
    options, overrides = Options.checked(**how), dict(map(_assignment, assignments))
    if json_path and json_path.endswith(".py"):
        raise AuditError(
            "--json would overwrite a Python file. Give it a path of its own.", json_path
        )
    json_file = OutputFile(json_path) if json_path not in (None, "-") else None
    stdout = claim_stdout()
    configure_jax()

    from auditor.engine import Audit  # Not at the top, so that --help does not import JAX.

    cases = expand([found for target in targets for found in load(target)], overrides)
    with progress_display(cases) as show:

        def progress(*state: Any) -> None:
            _Interrupt.raise_if_lost()
            show(*state)

        audit = Audit(cases, options, progress)
        try:
            audit.run(keep_going=True)
        except KeyboardInterrupt:
            _Interrupt.happened = True

    report = audit.report()
    for error in report.errors:
        _complain(error.message)
    try:
        if json_file:
            json_file.write(report.to_json())
    finally:
        if json_path == "-":
            stdout.write(report.to_json())
        else:
            print_report(report, console_on(stdout))
        stdout.flush()
    return _status(report)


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


def _status(report: Report) -> int:
    verdicts = {result.verdict for result in report.results}
    if report.errors:
        return UNUSABLE
    if "violated" in verdicts:
        return VIOLATED
    return INCONCLUSIVE if "inconclusive" in verdicts else PASSED


class _Interrupt:
    """Remembers Ctrl-C, whose exception JAX's garbage collector or the user's code can swallow."""

    happened = False

    @classmethod
    def handle(cls, *_: Any) -> NoReturn:
        cls.happened = True
        raise KeyboardInterrupt

    @classmethod
    def raise_if_lost(cls) -> None:
        if cls.happened:
            raise KeyboardInterrupt

    @staticmethod
    def hide_if_lost(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            sys.__unraisablehook__(unraisable)


def _complain(message: str) -> None:
    click.echo(f"error: {message}", file=sys.__stderr__)


def main() -> NoReturn:
    """Only a finished audit may exit with 0 or 1, whatever goes wrong."""
    signal.signal(signal.SIGINT, _Interrupt.handle)
    sys.unraisablehook = _Interrupt.hide_if_lost
    status = UNUSABLE
    try:
        with cli.make_context("dpaudit", sys.argv[1:]) as context:
            status = cli.invoke(context)
    except click.exceptions.Exit as request:
        status = request.exit_code
    except click.ClickException as error:
        error.show()
    except AuditError as error:
        _complain(str(error))
    except BrokenPipeError:
        pass
    except BaseException as error:
        if os.environ.get("DPAUDIT_DEBUG"):
            traceback.print_exc()
        if not _Interrupt.happened:
            _complain(
                f"dpaudit itself failed with {summary(error).rstrip('.')}. Please report this, "
                "with the traceback that DPAUDIT_DEBUG=1 shows."
            )
    sys.exit(INTERRUPTED if _Interrupt.happened else status)
