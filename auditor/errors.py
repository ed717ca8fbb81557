"""The one error that users see, and where in their code it arose."""

import difflib
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_INSTALLED = {Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib")}


class AuditError(ValueError):
    """Bad usage, or a mechanism that cannot be audited. The message gives the cause and the fix."""

    def __init__(self, message: str, location: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        return f"{self.location}: {self.message}" if self.location else self.message


@cache
def is_user_file(filename: str) -> bool:
    """Whether a source file belongs to neither the auditor, Python nor an installed library."""
    if filename.startswith("<"):
        return False
    parents = set(Path(filename).resolve().parents)
    in_site_packages = any(parent.name == "site-packages" for parent in parents)
    return not (in_site_packages or _PACKAGE in parents or parents & _INSTALLED)


def display_path(filename: str | Path) -> str:
    path = Path(filename)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def location(filename: str, line: int | None) -> str:
    return display_path(filename) + (f":{line}" if line else "")


def user_location(frames: traceback.StackSummary, own_file: str) -> str | None:
    """The innermost frame that is the user's; `own_file` counts even if it is installed."""
    for frame in reversed(frames):
        if frame.filename == own_file or is_user_file(frame.filename):
            return location(frame.filename, frame.lineno)
    return None


def did_you_mean(given: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that starts with a space, or nothing if no choice is close."""
    close = difflib.get_close_matches(given, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return type(error).__name__ + (f": {first_line}" if first_line else "")


def blame(
    error: BaseException, own_file: str, doing: str, fallback: str | None = None
) -> AuditError:
    """Restate what the user's code raised, at their own file and line, or else at `fallback`."""
    where = user_location(traceback.extract_tb(error.__traceback__), own_file)
    where = where or fallback or display_path(own_file)
    if isinstance(error, AuditError):
        return AuditError(error.message, error.location or where)
    if isinstance(error, SyntaxError):
        return AuditError(
            f"syntax error: {error.msg}. Correct this line and run again.",
            location(error.filename or own_file, error.lineno),
        )
    if isinstance(error, SystemExit):
        return AuditError(
            f"sys.exit was called while {doing}. "
            'Remove the call, or put it under `if __name__ == "__main__":`.',
            where,
        )
    fix = (
        _fix_for_import(error)
        if isinstance(error, ImportError)
        else "Correct this line and run again."
    )
    return AuditError(f"{doing} raised {summary(error).rstrip('.')}. {fix}", where)


def _fix_for_import(error: ImportError) -> str:
    if error.name == __package__:
        return f"It has: {', '.join(sys.modules[error.name].__all__)}."
    return "Correct the import, or install the package in the environment that runs dpaudit."
