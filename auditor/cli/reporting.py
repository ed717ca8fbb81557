"""Gives out a run's report: each result and error when it is final, and the rest at the end."""

import html
import io
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from rich.console import Console

from auditor.cli.interrupts import INTERRUPT
from auditor.cli.progress import ProgressDisplay
from auditor.cli.streams import complain, console_on
from auditor.errors import LOG, AuditError
from auditor.report.changes import print_changes
from auditor.report.columns import print_comparison
from auditor.report.files import OutputFile
from auditor.report.junit import to_junit
from auditor.report.model import Report
from auditor.report.results import print_report, print_result

if TYPE_CHECKING:
    from auditor.engine import Series
    from auditor.job import Job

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


class Destinations(NamedTuple):
    stdout: TextIO
    is_json_on_stdout: bool
    json: OutputFile | None
    junit: OutputFile | None
    html: OutputFile | None


class Reporter(logging.Handler):
    """All of a run's output. After Ctrl-C, another thread may finish what the main one began."""

    def __init__(self, series: "Series[Any]", destinations: Destinations) -> None:
        super().__init__()
        self._series, self._to = series, destinations
        self._display = ProgressDisplay(series.settings)
        self._printed = 0
        # The errors, and the parts of the final output, that have been given out.
        self._done: set[object] = set()
        self._lost_stdout: OSError | None = None

    def start(self) -> None:
        LOG.addHandler(self)
        LOG.propagate = False  # The user's file may have set up logging too.
        is_table = self._series.report()._is_comparison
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
        report = self._series.report()
        with INTERRUPT.deferred(), self._display.paused():
            self._show_errors(report)
            if self._to.is_json_on_stdout or report._is_comparison:
                return
            for result in report.results[self._printed : count]:
                self._write(self._text(print_result, result, report.confidence))
                self._printed += 1

    def finish(self) -> Report[Any]:
        """Give out all that is left. The page comes last, since it is slow to draw."""
        self.stop_progress()
        report, to = self._series.report(), self._to
        with INTERRUPT.deferred():
            self._show_errors(report)
        try:
            if to.json:
                moved = replace(report, directory=to.json.route_to(report.directory))
                self._once("json", to.json.write, moved.to_json())
            if to.junit:
                self._once("junit", to.junit.write, to_junit(report))
            if to.html and INTERRUPT.happened and "page" not in self._done:
                self._once("page of text", to.html.write, _page_of_text(report))
        finally:
            rest = report.to_json() if to.is_json_on_stdout else self._text(self._rest, report)
            self._once("stdout", self._write, rest)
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

    def _show_errors(self, report: Report[Any]) -> None:
        is_alone = len(report.results) + len(report.errors) == 1
        for error in report.errors:
            name, message = error.mechanism, error.message
            if (name, message) not in self._done:
                self._done.add((name, message))
                is_clear = is_alone or message.startswith(f"{name}:")
                complain(message if is_clear else f"{message} (in {name})")

    def _rest(self, report: Report[Any], console: Console) -> None:
        _print(report, console, self._printed)

    def _text(self, show: Callable[..., None], *arguments: Any) -> str:
        console = console_on(self._to.stdout)
        with console.capture() as captured:
            show(*arguments, console)
        return captured.get()

    def _write(self, text: str) -> None:
        """Go on if stdout is lost, as when `head` has read enough, since files may be wanted."""
        try:
            self._to.stdout.write(text)
            self._to.stdout.flush()
        except OSError as error:
            self._lost_stdout = error
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._to.stdout.fileno())


def _print(report: Report[Any], console: Console, start: int = 0) -> None:
    if report._is_comparison:
        print_comparison(report, console)
    else:
        print_report(report, console, start)
    if report.baseline is not None:
        print_changes(report.baseline, console)


def _page_of_text(report: Report[Any]) -> bytes:
    """A page that takes no time to make, which the real one replaces if it is drawn in time."""
    text = io.StringIO()
    text.writelines(f"error: {error.message}\n" for error in report.errors)
    _print(report, Console(file=text, width=200, color_system=None, markup=False, emoji=False))
    return _PAGE_OF_TEXT.format(html.escape(text.getvalue())).encode(errors="replace")
