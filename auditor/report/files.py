"""Writes files so that a failure never leaves half of one."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from auditor.errors import AuditError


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
