"""Writes a run's progress, results and errors to the terminal, and its report to files.

Each result and error is printed as soon as it is final, and the rest at the end. Standard output is
kept for the report, so progress, a comparison's first figures and whatever the user's code prints
go to stderr.
"""

import codecs
import html
import io
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from auditor.cli.interrupts import INTERRUPT
from auditor.errors import LOG, AuditError
from auditor.report.accounting import shortfall_of
from auditor.report.changes import print_changes
from auditor.report.columns import describe_briefly, heading_of, label_of
from auditor.report.files import OutputFile
from auditor.report.junit import to_junit
from auditor.report.losses import at_least
from auditor.report.model import Fields, Report
from auditor.report.results import print_report, print_result
from auditor.report.terminal import print_comparison, wrapped
from auditor.spec.cases import Setting

if TYPE_CHECKING:
    from auditor.engine.series import Series
    from auditor.job import Job

_SECONDS_BETWEEN_LINES = 45.0
_IN_ASCII = {
    "ε": "eps",
    "δ": "delta",
    "α": "alpha",
    "μ": "mu",
    "ρ": "rho",
    "é": "e",
    "≤": "<=",
    "≥": ">=",
    "∞": "inf",
    "−": "-",
    "·": "*",
    "…": "...",
    "γ": "gamma",
    "≈": "~",
    "─": "-",
}
_PAGE_OF_TEXT = """\
<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>dpaudit: interrupted</title>
<h1>Interrupted</h1>
<p>The run was interrupted, and there was no time to draw the figures.</p>
<pre style="white-space: pre-wrap">{}</pre>
</html>
"""


def claim_stdout() -> TextIO:
    """Return standard output for our use alone, and send all other writes to stderr.

    The descriptor itself is moved, which also covers C code, subprocesses and exit handlers.
    """
    codecs.register_error("dpaudit_ascii", _spell_out)
    sys.stdout.flush()
    own = open(  # noqa: SIM115
        os.dup(1), "w", encoding=sys.stdout.encoding, errors="dpaudit_ascii", closefd=False
    )
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return own


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """Spell in ASCII the characters that a stream's encoding lacks."""
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_IN_ASCII.get(c, "?") for c in error.object[error.start : error.end]), error.end


def console_on(stream: TextIO) -> Console:
    # A log has no width of its own, and a line that is not folded is easier to search for.
    width = os.get_terminal_size(stream.fileno()).columns or 80 if stream.isatty() else 10_000
    return Console(file=stream, width=width, highlight=False, markup=False, emoji=False)


def complain(message: str, kind: str = "error") -> None:
    click.echo(f"{kind}: {message}", file=sys.__stderr__)


class ProgressDisplay:
    """This shows progress on stderr, as a bar on a terminal or else as an occasional line."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self._settings, self._stopped = settings, threading.Event()
        console = Console(file=sys.stderr)
        self._has_bar = sys.stderr.isatty() and console.is_interactive
        label, status = (
            TextColumn(text, markup=False)
            for text in ("{task.description}", "{task.fields[status]}")
        )
        self._bar = Progress(
            SpinnerColumn("line"),
            label,
            BarColumn(20),
            status,
            TimeElapsedColumn(),
            console=console,
            transient=True,
        )
        self._task = self._bar.add_task("", total=len(settings), status="")

    def start(self, log: Callable[[str], None] | None = None) -> None:
        """Show the bar, or where there can be none, pass an occasional line to `log`."""
        if self._has_bar:
            self._bar.start()
        elif log:
            threading.Thread(target=self._log_periodically, args=(log,), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        if self._bar.live.is_started:
            self._bar.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take the bar off the screen, so that what is written meanwhile ends up above it."""
        was_shown = self._bar.live.is_started
        if was_shown:
            self._bar.stop()
        yield
        if was_shown:
            self._bar.start()

    def update(self, number: int, job: "Job | None") -> None:
        name, count = self._settings[number].mechanism.name, len(self._settings)
        text = f"{job.stage}, {job.budget.used:,} runs" if job else "compiling"
        if job and job.best and self._has_bar:  # A line would not say which variant's loss it is.
            text += f", loss {at_least(job.best.lower, job.best.notes)}"
        self._bar.update(
            self._task,
            description=f"{name} ({number + 1}/{count})" if count > 1 else name,
            completed=number + (job.budget.share_spent if job else 0),
            status=text,
        )

    def _log_periodically(self, log: Callable[[str], None]) -> None:
        started, (task,) = time.monotonic(), self._bar.tasks
        while not self._stopped.wait(_SECONDS_BETWEEN_LINES):
            seconds = time.monotonic() - started
            log(f"after {seconds:.0f} s, at {task.description}: {task.fields['status']}")


class Destinations(NamedTuple):
    stdout: TextIO
    is_json_on_stdout: bool
    json: OutputFile | None
    junit: OutputFile | None
    html: OutputFile | None


class Reporter(logging.Handler):
    """A reporter writes all of a run's output. After Ctrl-C, another thread may finish it."""

    def __init__(
        self,
        report: Callable[[], Report[Any]],
        settings: Sequence[Setting],
        destinations: Destinations,
        required: str | None = None,
    ) -> None:
        super().__init__()
        self._report, self._to, self._required = report, destinations, required
        self._display = ProgressDisplay(settings)
        self._printed = 0
        # These errors and parts of the final output have been written already.
        self._done: set[object] = set()
        self._lost_stdout: OSError | None = None

    def start(self, series: "Series[Any]") -> None:
        LOG.addHandler(self)
        LOG.propagate = False  # The user's file may have set up logging too.
        first = self._report()
        is_table = first._is_comparison
        if is_table:
            headings = [heading_of(column, first.results) for column in first.results]
            series.on_entry = partial(self._show_entry, headings, time.monotonic())
        with INTERRUPT.deferred():
            self._display.start(self._note if is_table else None)
        self.show_final(0)

    def emit(self, record: logging.LogRecord) -> None:
        self._note(record.getMessage())

    def show_progress(self, number: int, job: "Job | None") -> None:
        INTERRUPT.raise_if_happened()
        self._display.update(number, job)

    def stop_progress(self) -> None:
        with INTERRUPT.deferred():
            self._display.stop()

    def show_final(self, count: int) -> None:
        """Print what is new among the errors, and among the first `count` results."""
        report = self._report()
        with INTERRUPT.deferred(), self._display.paused():
            self._show_errors(report)
            if self._to.is_json_on_stdout or report._is_comparison:
                return
            for result in report.results[self._printed : count]:
                self._write(self._text(print_result, result, report.confidence))
                self._printed += 1

    def finish(self) -> Report[Any]:
        """Write all that is left. The HTML page comes last, since it is slow to draw."""
        self.stop_progress()
        report, to = self._report(), self._to
        with INTERRUPT.deferred():
            self._show_errors(report)
        try:
            if to.json:
                moved = replace(report, directory=to.json.route_to(report.directory))
                self._once("json", to.json.write, moved.to_json())
            if to.junit:
                self._once("junit", to.junit.write, to_junit(report, self._required))
            if to.html and INTERRUPT.happened and "page" not in self._done:
                self._once("page of text", to.html.write, _page_of_text(report))
        finally:
            if to.is_json_on_stdout:
                rest = report.to_json()
            else:
                rest = self._text(partial(_print, start=self._printed), report)
            self._once("stdout", self._write, rest)
        for result in report.results if self._required and not report._is_comparison else ():
            if result._falls_short_of(self._required):
                message = shortfall_of(result, str(self._required))
                self._once(message, lambda text: complain(str(text), "note"), message)
        if to.html:
            from auditor.report.page import to_html  # It imports matplotlib, which is slow.

            self._once("page", to.html.write, to_html(report))
        if self._lost_stdout:
            raise self._lost_stdout
        return report

    def finish_after_interrupt(self) -> None:
        try:
            self.finish()
        except AuditError as error:
            complain(str(error))

    def _once(self, part: str, write: Callable[[Any], None], content: str | bytes) -> None:
        with INTERRUPT.deferred():
            if part not in self._done:
                self._done.add(part)
                write(content)

    def _note(self, message: str) -> None:
        with INTERRUPT.deferred(), self._display.paused():
            complain(message, "note")

    def _show_entry(
        self, headings: list[str], started: float, number: int, name: str, entry: Fields
    ) -> None:
        """Note a comparison's entry as it is first measured. The table may have tighter bounds."""
        subject = " ".join(headings[number].split("\n")) + ": " if headings[1:] else ""
        figure = describe_briefly(name, entry)
        row = f"{label_of(name)}{'' if figure[0] in '=≈≥' else ':'} {figure}"
        line = f"after {time.monotonic() - started:.0f} s, {subject}{row}"
        if sys.stderr.isatty():
            indent = " " * len("note: ")
            line = f"\n{indent}".join(wrapped(line, console_on(sys.stderr).width - len(indent)))
        self._note(line)

    def _show_errors(self, report: Report[Any]) -> None:
        is_alone = len(report.results) + len(report.errors) == 1
        for error in report.errors:
            name, message = error.mechanism, error.message
            if (name, message) not in self._done:
                self._done.add((name, message))
                is_clear = is_alone or message.startswith(f"{name}:")
                complain(message if is_clear else f"{message} (in {name})")

    def _text(self, show: Callable[..., None], *arguments: Any) -> str:
        console = console_on(self._to.stdout)
        with console.capture() as captured:
            show(*arguments, console)
        return captured.get()

    def _write(self, text: str) -> None:
        """Write to stdout. If it is closed, as by `head`, go on, since files may be wanted."""
        try:
            self._to.stdout.write(text)
            self._to.stdout.flush()
        except OSError as error:
            self._lost_stdout = error
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._to.stdout.fileno())


def _print(report: Report[Any], console: Console, start: int = 0) -> None:
    if report._is_comparison:
        # A pipe has no width, but the user may be sending a table through one to a terminal.
        if not console.is_terminal and (columns := os.environ.get("COLUMNS", "")).isdecimal():
            console.width = int(columns) or console.width
        print_comparison(report, console)
    else:
        print_report(report, console, start)
    if report.baseline is not None:
        print_changes(report.baseline, console)


def _page_of_text(report: Report[Any]) -> bytes:
    """Return a quick text-only page, which the full one replaces if it is drawn in time."""
    text = io.StringIO()
    text.writelines(f"error: {error.message}\n" for error in report.errors)
    _print(report, Console(file=text, width=200, color_system=None, markup=False, emoji=False))
    return _PAGE_OF_TEXT.format(html.escape(text.getvalue())).encode(errors="replace")
