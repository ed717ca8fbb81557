"""Answers the auditor's requests, as the main program of a worker process."""

import ctypes
import logging
import os
import pickle
import queue
import signal
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import IO, Any, NoReturn, cast

from threadpoolctl import ThreadpoolController

from auditor.backends.black_box import Caller
from auditor.backends.messages import (
    IMPORTING,
    IS_WORKER,
    NotPortable,
    Reply,
    WorkRequest,
    receive,
    send,
)
from auditor.backends.runner import Runner
from auditor.backends.serialization import SerializedSetting, deserialize_setting
from auditor.errors import AuditError, summary
from auditor.spec.cases import Setting

# A Dask worker outlives the audit, and should get its memory back.
_MOST_IDLE_SECONDS = 600
_PR_SET_PDEATHSIG = 1


class RequestHandler:
    """A handler answers requests about one setting. It has a `report` only in a worker process."""

    def __init__(self, setting: Setting, report: Callable[[str], None] | None = None) -> None:
        self._runner = (
            Caller(setting, report) if setting.mechanism.is_black_box else _compiled_runner(setting)
        )
        self._report = report or (lambda _: None)
        self.name, self.notes = uuid.uuid4().hex, list[str]()
        self._fingerprint: tuple[bytes | None, int] | None = None
        self._pools = ThreadpoolController()

    def answer(self, request: WorkRequest) -> Reply:
        runner, extra_calls = self._runner, 0
        self._report(IMPORTING)  # Our own imports must not count as a call that hangs.
        function, calls = pickle.loads(request.work)
        self._report("")
        vars(runner).update(request.tuning)
        if isinstance(runner, Caller):
            runner.structures = {}
        with self._pools.limit(limits=1) if request.shares_cores else nullcontext():
            if request.wants_fingerprint and not self._fingerprint and isinstance(runner, Caller):
                self._fingerprint = runner.fingerprint()
                extra_calls = self._fingerprint[1]
            started = time.perf_counter()
            values = [function(runner, *arguments) for arguments in calls]
        return Reply(
            values,
            self.notes + ([] if isinstance(runner, Caller) else list(runner.notes)),
            [structure for structure in runner.structures.values() if structure.raised],
            runner.float_spacing,
            time.perf_counter() - started,
            runner.slowest_call if isinstance(runner, Caller) else 0.0,
            self.name,
            self._fingerprint[0] if self._fingerprint else None,
            extra_calls,
        )


def _compiled_runner(setting: Setting) -> Runner:
    from auditor.backends.compiled import CompiledRunner  # Only a model needs JAX.

    return CompiledRunner(setting)


def main() -> NoReturn:
    requests, replies = _claim_streams()
    if sys.platform == "linux":  # A call that holds the GIL would keep `_listen` from acting.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _show_each_warning_once()
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    handler, report = None, partial(send, replies)
    with suppress(queue.Empty, BrokenPipeError):
        while True:
            load, request = pickle.loads(inbox.get(timeout=_MOST_IDLE_SECONDS))
            try:
                handler = _load(report, *load) if load else handler
                assert handler is not None
                reply: Any = handler.answer(request)
            except (AuditError, NotPortable) as error:
                reply = error
            except Exception as error:
                reply = RuntimeError(f"a worker raised {summary(error)}")
            sys.stderr.flush()
            report(reply)
    _leave()


def _load(
    report: Any, serialized: SerializedSetting, environment: dict[str, str] | None
) -> RequestHandler:
    """Load a setting. Only a local auditor sends an environment, and its `sys.path` applies too."""
    if environment is not None:
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = serialized.path
    os.environ[IS_WORKER] = "1"
    try:
        setting, notes = deserialize_setting(serialized)
        handler = RequestHandler(setting, report)
        handler.notes = notes
        return handler
    except BaseException as error:
        raise NotPortable(f"loading it there raised {summary(error).rstrip('.')}") from error


def _claim_streams() -> tuple[IO[bytes], IO[bytes]]:
    """Take stdin and stdout for messages, and send what is printed, even from C, to stderr."""
    requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return requests, replies


def _show_each_warning_once() -> None:
    """Show one warning for each line that raises or logs them, since every call may repeat it.

    Python's own filters would show it again whenever a library changes them.
    """
    show, handle, shown = warnings.showwarning, logging.Logger.handle, set[Any]()

    def is_new(*origin: Any) -> bool:
        was_shown = origin in shown
        shown.add(origin)
        return not was_shown

    def once(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if is_new(category, filename, lineno):
            show(message, category, filename, lineno, *rest)

    def logged_once(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.levelno != logging.WARNING or is_new(record.pathname, record.lineno):
            handle(logger, record)

    warnings.showwarning = cast(Any, once)
    cast(Any, logging.Logger).handle = logged_once


def _listen(requests: IO[bytes], inbox: queue.SimpleQueue[bytes]) -> None:
    while message := receive(requests):
        inbox.put(message)
    _leave()


def _leave() -> NoReturn:
    """End this process, and any that the mechanism started."""
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(0)
