"""The main program of a process that runs mechanisms for an auditor."""

import ctypes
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
from auditor.backends.messages import IS_WORKER, NotPortable, Reply, Request, receive, send
from auditor.backends.runner import Runner
from auditor.backends.serialization import Parcel, unpacked
from auditor.errors import AuditError, summary
from auditor.spec.cases import Setting

# A Dask worker outlives the audit, and should get its memory back.
_MOST_IDLE_SECONDS = 600
_PR_SET_PDEATHSIG = 1


class Host:
    """Answers requests about one setting. Without `report`, it is in the auditor's own process."""

    def __init__(self, setting: Setting, report: Callable[[str], None] | None = None) -> None:
        self._runner = (
            Caller(setting, report) if setting.mechanism.is_black_box else _built(setting)
        )
        self.name, self.notes = uuid.uuid4().hex, list[str]()
        self._opening: tuple[bytes | None, int] | None = None
        self._pools = ThreadpoolController()

    def answer(self, request: Request) -> Reply:
        runner, extra_calls = self._runner, 0
        function, calls = pickle.loads(request.work)
        vars(runner).update(request.tuning)
        if isinstance(runner, Caller):
            runner.structures = {}
        with self._pools.limit(limits=1) if request.shares_cores else nullcontext():
            if request.wants_opening and self._opening is None and isinstance(runner, Caller):
                self._opening = runner.opening()
                extra_calls = self._opening[1]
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
            self._opening[0] if self._opening else None,
            extra_calls,
        )


def _built(setting: Setting) -> Runner:
    from auditor.backends.compiled import CompiledRunner  # Only a model needs JAX.

    return CompiledRunner(setting)


def main() -> NoReturn:
    requests, replies = _claim_streams()
    if sys.platform == "linux":  # A call that holds the GIL would keep `_listen` from acting.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _show_each_warning_once()
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    host, report = None, partial(send, replies)
    with suppress(queue.Empty, BrokenPipeError):
        while True:
            load, request = pickle.loads(inbox.get(timeout=_MOST_IDLE_SECONDS))
            try:
                host = _loaded(report, *load) if load else host
                assert host is not None
                report("")
                reply: Any = host.answer(request)
            except (AuditError, NotPortable) as error:
                reply = error
            except Exception as error:
                reply = RuntimeError(f"a worker raised {summary(error)}")
            sys.stderr.flush()
            report(reply)
    _leave()


def _loaded(report: Any, parcel: Parcel, environment: dict[str, str] | None) -> Host:
    """An environment comes only from an auditor on this machine, whose paths then hold too."""
    if environment is not None:
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = parcel.path
    os.environ[IS_WORKER] = "1"
    try:
        setting, notes = unpacked(parcel)
        host = Host(setting, report)
        host.notes = notes
        return host
    except BaseException as error:
        raise NotPortable(f"loading it there raised {summary(error).rstrip('.')}") from error


def _claim_streams() -> tuple[IO[bytes], IO[bytes]]:
    """The mechanism reads nothing, and what it prints goes to stderr, even from C."""
    requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return requests, replies


def _show_each_warning_once() -> None:
    """Python forgets what it has shown whenever a library changes its filters, as many calls do."""
    show, shown = warnings.showwarning, set[Any]()

    def once(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if (category, filename, lineno) not in shown:
            shown.add((category, filename, lineno))
            show(message, category, filename, lineno, *rest)

    warnings.showwarning = cast(Any, once)


def _listen(requests: IO[bytes], inbox: queue.SimpleQueue[bytes]) -> None:
    while message := receive(requests):
        inbox.put(message)
    _leave()


def _leave() -> NoReturn:
    """With whatever processes the mechanism started."""
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(0)
