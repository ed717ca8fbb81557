"""Keeps the user's code off standard output, and shows progress on a terminal."""

import codecs
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from auditor.spec.cases import Setting

if TYPE_CHECKING:
    from auditor import engine
    from auditor.job import Job

_SPELLED = {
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


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """For a stream whose encoding lacks a character."""
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_SPELLED.get(c, "?") for c in error.object[error.start : error.end]), error.end


def claim_stdout() -> TextIO:
    """Standard output, for our use alone. From now on all other writes to it go to stderr.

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


def console_on(stream: TextIO) -> Console:
    # A log has no width of its own, and a line that is not folded is easier to search for.
    width = os.get_terminal_size(stream.fileno()).columns or 80 if stream.isatty() else 10_000
    return Console(file=stream, width=width, highlight=False, markup=False, emoji=False)


@contextmanager
def progress_display(settings: Sequence[Setting]) -> Iterator["engine.Progress"]:
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    label, status = (
        TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[status]}")
    )
    bar = Progress(
        SpinnerColumn("line"),
        label,
        BarColumn(20),
        status,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
    )
    task = bar.add_task("", total=len(settings), status="")

    def update(number: int, job: "Job | None") -> None:
        name = settings[number].mechanism.name
        text = f"{job.stage}, {job.budget.used:,} runs" if job else "compiling"
        if job and job.best:
            text += f", loss ≥ {job.best.lower:.4g}"
        bar.update(
            task,
            description=f"{name} ({number + 1}/{len(settings)})" if len(settings) > 1 else name,
            completed=number + (job.budget.share_spent if job else 0),
            status=text,
        )

    with bar:
        yield update
