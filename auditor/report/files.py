"""Writes output files atomically, and reads and validates stored reports.

A stored report is data, so nothing in it is evaluated.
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

_WRITE_AGAIN = "Write it again with `dpaudit check FILE --json PATH`."
_LONGEST_CAUSE = 160


class OutputFile:
    """An output file's path is checked before the work starts, and is written after it ends."""

    def __init__(self, name: str) -> None:
        self._name = name
        # The path is made absolute now, since the user's file may change the working folder.
        given = Path(name).absolute()
        with self._explained():
            self._is_stream = given.exists() and not (given.is_file() or given.is_dir())
            self._path = given if self._is_stream else given.resolve()
            if self._path.is_dir() or name.endswith(os.sep):
                raise AuditError("this is a folder. Give the path of a file.", name)
            if self._path.exists() and not os.access(self._path, os.W_OK):
                raise AuditError("this file is read-only. Choose another path.", name)
            if not self._is_stream:
                with self._temporary() as temporary:
                    temporary.touch()

    def write(self, content: str | bytes) -> None:
        data = content.encode() if isinstance(content, str) else content
        with self._explained():
            if self._is_stream:  # A stream such as /dev/null must not be replaced.
                self._path.write_bytes(data)
                return
            with self._temporary() as temporary:
                with temporary.open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                if self._path.exists():
                    shutil.copymode(self._path, temporary)
                temporary.replace(self._path)

    def route_to(self, folder: str) -> str:
        """Return a folder's path relative to this file, so that it holds in any checkout."""
        is_apart = self._is_stream or self._path.drive != Path(folder).drive
        return folder if is_apart else Path(os.path.relpath(folder, self._path.parent)).as_posix()

    def numbered(self, number: int) -> "OutputFile":
        """Return the file beside this one that has a number before its suffix."""
        given = Path(self._name) if self._is_stream else self._path
        return OutputFile(str(given.with_stem(f"{given.stem}-{number}")))

    @contextmanager
    def _temporary(self) -> Iterator[Path]:
        temporary = self._path.with_name(f".dpaudit-{uuid.uuid4().hex}")
        try:
            yield temporary
        finally:
            temporary.unlink(missing_ok=True)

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


@cache
def schema() -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath("schema.json").read_bytes())


def read_report(name: str) -> Fields:
    """Read and validate a report. Numbers that are not finite stay strings, as in the JSON."""
    try:
        # Given bytes, json also accepts the UTF-16 and byte-order marks that PowerShell writes.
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
    if flaw := schema_error(data) or _flaw_in_kinds(data) or _flaw_in_claims(data, name):
        raise AuditError(f"this report is damaged: {flaw}. {_WRITE_AGAIN}", name)
    return Fields(data)


def schema_error(data: Any, definition: str | None = None) -> str | None:
    """Describe where data departs from the schema or from one of its definitions, if it does."""
    import jsonschema  # Importing it here keeps --help quick.

    part = {"$defs": schema()["$defs"], "$ref": f"#/$defs/{definition}"}
    errors = jsonschema.Draft202012Validator(part if definition else schema()).iter_errors(data)
    error = jsonschema.exceptions.best_match(errors)
    if error is None:
        return None
    # The message starts with the value, which may be huge.
    cause = error.message if len(error.message) <= _LONGEST_CAUSE else f"…{error.message[-80:]}"
    return f"at {error.json_path.removeprefix('$.').replace('$', 'its top')}, {cause}"


def _flaw_in_kinds(data: dict[str, Any]) -> str | None:
    is_mixed = len({"variants" in result for result in data["results"]}) > 1
    return "it mixes results of check and of compare" if is_mixed else None


def _flaw_in_claims(data: dict[str, Any], name: str) -> str | None:
    """Check each claim's fields, which the schema leaves open. An unknown notion raises."""
    for number, result in enumerate(data["results"]):
        if "claim" in result:
            notion_named(result["claim"]["notion"], name)
            try:
                claim_of(result["claim"])
            except AuditError as error:
                return f"at results[{number}].claim, {error.message.rstrip('.')}"
    return None


def _spelled(constant: str) -> str:
    """Respell Python's "Infinity" and "NaN" as a report spells them."""
    return str(float(constant))
