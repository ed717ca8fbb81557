"""Keeps the user's code off standard output, and writes to both streams ourselves."""

import codecs
import os
import sys
from typing import TextIO

import click
from rich.console import Console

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


def complain(message: str, kind: str = "error") -> None:
    click.echo(f"{kind}: {message}", file=sys.__stderr__)
