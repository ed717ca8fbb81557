"""Define the auditor's exceptions, and locate errors in the user's own code."""

import difflib
import logging
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

# Notices are logged, since a test suite may turn warnings into errors.
LOG = logging.getLogger("auditor")
# A loaded module has this global, which maps each name whose definition failed to its error.
UNBOUND = "__dpaudit_unbound__"

_PACKAGE = Path(__file__).resolve().parent
_INSTALLED = {Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib")}


class AuditError(ValueError):
    """The usage is wrong, or a mechanism cannot be audited.

    `message` gives the cause and the fix. `location` is the file and line at fault, if known.
    """

    def __init__(self, message: str, location: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        return f"{self.location}: {self.message}" if self.location else self.message


class NotApplicable(Exception):
    """A method cannot be used on this mechanism. The message says why, to follow "because"."""


class Inconclusive(Exception):
    """A number could not be measured well enough to report. The message says why."""


class Unmeasurable(Exception):
    """An entry of a comparison has no meaning for this mechanism. The message says why."""


class Unreliable(Inconclusive):
    """The chains behind these estimates failed their diagnostics. The message says how."""

    def __init__(self, reason: str, estimates: Sequence[float]) -> None:
        super().__init__(reason)
        self.estimates = estimates


class Failure(NamedTuple):
    """A failure records a mechanism that cannot be audited, or a file that cannot be loaded."""

    name: str
    error: AuditError
    # This is where the mechanism is defined, or None for a whole file.
    location: str | None

    @property
    def message(self) -> str:
        """Return the error's text, after the mechanism's location if it arose in another file."""
        file = (self.location or "").rpartition(":")[0]
        is_elsewhere = file and not str(self.error).startswith(f"{file}:")
        return f"{self.location}: {self.error}" if is_elsewhere else str(self.error)


OnFailure = Callable[[Failure], None]


def stop(failure: Failure) -> None:
    """Raise the failure's error, for a caller who wants all of the mechanisms or none."""
    raise failure.error


@contextmanager
def contained(name: str, location: str | None, on_failure: OnFailure) -> Iterator[None]:
    """End the block at an AuditError, and hand that to `on_failure` under this name."""
    try:
        yield
    except AuditError as error:
        on_failure(Failure(name, error, location))


@cache
def is_user_file(filename: str) -> bool:
    """Tell whether a source file belongs to neither the auditor, Python nor a library."""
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
    """Locate the innermost frame of the user's code. `own_file` counts even if it is installed."""
    for frame in reversed(frames):
        if frame.filename == own_file or is_user_file(frame.filename):
            return location(frame.filename, frame.lineno)
    return None


def did_you_mean(given: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Suggest the closest choice in a sentence that starts with a space, if any is close."""
    close = difflib.get_close_matches(given, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""


def own_fault(part: str, error: BaseException) -> str:
    """Word a failure of this part of dpaudit, which is no fault of the user's."""
    return (
        f"{part} itself failed with {summary(error).rstrip('.')}. Please report this, "
        "with the traceback that DPAUDIT_DEBUG=1 shows"
    )


def summary(error: BaseException) -> str:
    """Return an exception's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return type(error).__name__ + (f": {first_line}" if first_line else "")


def blame(
    error: BaseException, own_file: str, doing: str, fallback: str | None = None
) -> AuditError:
    """Restate what the user's code raised, at their own file and line, or else at `fallback`."""
    where = user_location(traceback.extract_tb(error.__traceback__), own_file)
    where = where or fallback or display_path(own_file)
    error = cause_of_unbound(error) or error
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


def cause_of_unbound(error: BaseException) -> AuditError | None:
    """Return why a definition failed to load, if this is the NameError for its missing name."""
    if not (isinstance(error, NameError) and error.__traceback__):
        return None
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    return frame.f_globals.get(UNBOUND, {}).get(error.name)


def _fix_for_import(error: ImportError) -> str:
    if error.name == __package__:
        return f"It has: {', '.join(sys.modules[error.name].__all__)}."
    return "Correct the import, or install the package in the environment that runs dpaudit."
