"""Writes files so that a failure never leaves half of one.

Reads a stored report. It is data: nothing in it is evaluated.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

from auditor.errors import AuditError
from auditor.report.model import FORMAT, Fields
from auditor.spec.claims.base import claim_of, notion_named


class OutputFile:
    """A path that is checked before the work, and written after it."""

    def __init__(self, name: str) -> None:
        self._name = name
        # Made absolute now, since the user's file may change the working folder.
        given = Path(name).absolute()
        with self._explained():
            self._is_stream = given.exists() and not (given.is_file() or given.is_dir())
            self._path = given if self._is_stream else given.resolve()
            if self._path.is_dir() or name.endswith(os.sep):
                raise AuditError("this is a folder. Give the path of a file.", name)
            if self._path.exists() and not os.access(self._path, os.W_OK):
                raise AuditError("this file is read-only. Choose another path.", name)
            if not self._is_stream:
                with self._scratch() as scratch:
                    scratch.touch()

    def write(self, content: str | bytes) -> None:
        data = content.encode() if isinstance(content, str) else content
        with self._explained():
            if self._is_stream:  # Such as /dev/null, which must not be replaced.
                self._path.write_bytes(data)
                return
            with self._scratch() as scratch:
                with scratch.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                if self._path.exists():
                    shutil.copymode(self._path, scratch)
                scratch.replace(self._path)

    def route_to(self, folder: str) -> str:
        """From this file's folder, so that it holds wherever the project is checked out."""
        is_apart = self._is_stream or self._path.drive != Path(folder).drive
        return folder if is_apart else Path(os.path.relpath(folder, self._path.parent)).as_posix()

    def numbered(self, number: int) -> "OutputFile":
        """The file beside this one, with a number before its suffix."""
        given = Path(self._name) if self._is_stream else self._path
        return OutputFile(str(given.with_stem(f"{given.stem}-{number}")))

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        scratch = self._path.with_name(f".dpaudit-{uuid.uuid4().hex}")
        try:
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise AuditError(
                f"cannot be written: {error.strerror}. Choose a path in a folder that exists and "
                "that you may write to.",
                self._name,
            ) from error


_WRITE_AGAIN = "Write it again with `dpaudit check FILE --json PATH`."
_LONGEST_CAUSE = 160


@cache
def schema() -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath("schema.json").read_bytes())


def read_report(name: str) -> Fields:
    """As JSON holds it: a number that is not finite is still a string."""
    try:
        # From bytes, JSON's reader also takes the UTF-16 and the marks that PowerShell writes.
        data = json.loads(Path(name).read_bytes(), object_hook=Fields, parse_constant=_spelled)
    except OSError as error:
        raise AuditError(
            f"cannot be read: {error.strerror}. Give a report that --json wrote.", name
        ) from error
    except (ValueError, RecursionError) as error:
        raise AuditError(
            f"this is not JSON, or it was cut short ({error}). {_WRITE_AGAIN}", name
        ) from error
    if not (isinstance(data, dict) and {"format", "version"} <= data.keys()):
        raise AuditError(f"this is JSON, but not a report of dpaudit. {_WRITE_AGAIN}", name)
    if isinstance(data["format"], int) and data["format"] > FORMAT:
        raise AuditError(
            f"this report has format {data['format']}, and this release of dpaudit reads up to "
            f"format {FORMAT}. Upgrade dpaudit.",
            name,
        )
    if flaw := flaw_in(data) or _mixture_in(data) or _flaw_in_claims(data, name):
        raise AuditError(f"this report is damaged: {flaw}. {_WRITE_AGAIN}", name)
    return Fields(data)


def flaw_in(data: Any, definition: str | None = None) -> str | None:
    """Where data departs from the schema, or from one of its definitions."""
    import jsonschema  # Here, so that --help is quick.

    part = {"$defs": schema()["$defs"], "$ref": f"#/$defs/{definition}"}
    errors = jsonschema.Draft202012Validator(part if definition else schema()).iter_errors(data)
    error = jsonschema.exceptions.best_match(errors)
    if error is None:
        return None
    # The message starts with the value, which may be vast.
    cause = error.message if len(error.message) <= _LONGEST_CAUSE else f"…{error.message[-80:]}"
    return f"at {error.json_path.removeprefix('$.').replace('$', 'its top')}, {cause}"


def _mixture_in(data: dict[str, Any]) -> str | None:
    is_mixed = len({"variants" in result for result in data["results"]}) > 1
    return "it mixes results of check and of compare" if is_mixed else None


def _flaw_in_claims(data: dict[str, Any], name: str) -> str | None:
    """The schema leaves each notion's fields to its class. An unknown notion is no damage."""
    for number, result in enumerate(data["results"]):
        if "claim" in result:
            notion_named(result["claim"]["notion"], name)
            try:
                claim_of(result["claim"])
            except AuditError as error:
                return f"at results[{number}].claim, {error.message.rstrip('.')}"
    return None


def _spelled(constant: str) -> str:
    """Python's own JSON writer has other words for them."""
    return str(float(constant))
