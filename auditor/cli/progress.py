"""Shows on stderr that a run is under way: as a bar on a terminal, or as a line now and then."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from auditor.report.losses import at_least
from auditor.spec.cases import Setting

if TYPE_CHECKING:
    from auditor.job import Job

_SECONDS_BETWEEN_LINES = 45.0


class ProgressDisplay:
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

    def start(self, tell: Callable[[str], None] | None = None) -> None:
        """Show the bar. Where there can be none, `tell` gets a line now and then."""
        if self._has_bar:
            self._bar.start()
        elif tell:
            threading.Thread(target=self._keep_telling, args=(tell,), daemon=True).start()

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

    def _keep_telling(self, tell: Callable[[str], None]) -> None:
        started, (task,) = time.monotonic(), self._bar.tasks
        while not self._stopped.wait(_SECONDS_BETWEEN_LINES):
            seconds = time.monotonic() - started
            tell(f"after {seconds:.0f} s, at {task.description}: {task.fields['status']}")
