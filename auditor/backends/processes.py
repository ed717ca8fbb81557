"""Starts worker processes on this machine when they are needed, and keeps them for reuse.

`multiprocessing` would run an unguarded script again, cannot start under a Dask worker, and its
pools cannot end one call that hangs.
"""

import atexit
import os
import pickle
import queue
import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from threading import Event, Lock, Thread

from auditor.backends.messages import (
    IMPORTING,
    LOADING_SECONDS,
    Died,
    Hung,
    NotPortable,
    Reply,
    WorkRequest,
    receive,
    send,
)
from auditor.backends.serialization import SerializedSetting
from auditor.errors import AuditError

# The path comes first, since the auditor itself may be found by it.
_START = "import sys; sys.path[:] = sys.argv[1:]; from auditor.backends.worker import main; main()"
_POLL_SECONDS = 0.1


class _Process:
    def __init__(self) -> None:
        self.setting_key = self.name = ""
        self._sources: dict[str, bytes] = {}
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        started: Future[subprocess.Popen[bytes]] = Future()
        Thread(target=self._start_and_listen, args=(started,), daemon=True).start()
        self._child = started.result()

    def _start_and_listen(self, started: "Future[subprocess.Popen[bytes]]") -> None:
        """Start the child and read its messages. Linux ends it when the starting thread ends."""
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        pipe = subprocess.PIPE
        try:
            # In a session of its own, Ctrl-C reaches the auditor alone, which then ends it.
            child = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, env=_environment(), start_new_session=True
            )
        except OSError as error:
            started.set_exception(AuditError(f"cannot start a worker process: {error}."))
            return
        started.set_result(child)
        with suppress(OSError), child:
            assert child.stdout is not None
            while message := receive(child.stdout):
                self._inbox.put(message)
            self._inbox.put(None)

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    def fits(self, setting: SerializedSetting) -> bool:
        """Return False if the process may have imported another version of a user's module."""
        return setting.key == self.setting_key or all(
            self._sources.get(name, source.text) == source.text
            for name, source in setting.sources.items()
        )

    def ask(
        self, setting: SerializedSetting, request: WorkRequest, is_local: bool, stop: Event
    ) -> Reply:
        """Send a request and wait for the reply. Each heartbeat restarts the timeout."""
        load = None
        if setting.key != self.setting_key:
            load, self.setting_key = (setting, _environment() if is_local else None), ""
            self._sources |= {name: source.text for name, source in setting.sources.items()}
        assert self._child.stdin is not None
        with suppress(OSError, ValueError):  # If the child has ended, the inbox says so.
            send(self._child.stdin, (load, request))
        dataset, timeout = "", LOADING_SECONDS if load else request.timeout
        call_timeout = request.first_timeout if load else request.timeout
        while isinstance(message := self._next_message(timeout, dataset, stop), str):
            if message == IMPORTING:
                timeout = max(timeout, LOADING_SECONDS)
            else:
                dataset, timeout, self.setting_key = message, call_timeout, setting.key
        if isinstance(message, Exception):
            raise message
        assert isinstance(message, Reply)
        self.name = message.process
        return message

    def _next_message(self, timeout: float, dataset: str, stop: Event) -> object:
        waited = 0.0  # Counting in steps keeps a suspended auditor from seeing a hang.
        while waited < timeout:
            if stop.is_set():
                raise CancelledError
            had_ended = not self.is_alive  # A process that it forked may hold the pipe open.
            try:
                message = self._inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                message, waited = None if had_ended else b"", waited + _POLL_SECONDS
            if message is None:
                raise Died(self._how_it_ended(), dataset)
            if message:
                return pickle.loads(message)
        raise Hung(timeout, dataset)

    def _how_it_ended(self) -> str:
        time.sleep(_POLL_SECONDS)  # Its pipe closes a moment before it has a status.
        self._kill_group()
        status = self._child.wait()
        return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or "a signal"

    def kill(self) -> None:
        if self.is_alive:  # The id of a process that ended long ago may have been reused.
            self._kill_group()
            self._child.wait()

    def _kill_group(self) -> None:
        with suppress(OSError):
            if hasattr(os, "killpg"):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.kill()


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._all: list[_Process] = []
        self._busy: set[_Process] = set()
        self._lock = Lock()

    def ask(
        self, setting: SerializedSetting, request: WorkRequest, is_local: bool, stop: Event
    ) -> Reply:
        """Answer a request from any thread, and end the process unless it replies properly."""
        while not (process := self._borrow(setting, request.process)):
            time.sleep(_POLL_SECONDS / 10)
        try:
            return process.ask(setting, request, is_local, stop)
        except BaseException as error:
            if not isinstance(error, AuditError | NotPortable):
                self._end(process)
            raise
        finally:
            self._busy.discard(process)

    def _borrow(self, setting: SerializedSetting, name: str | None) -> _Process | None:
        """Reserve an idle process, or start one. Return None while the named one is busy."""
        with self._lock:
            for process in [each for each in self._all if each not in self._busy]:
                if not (process.is_alive and process.fits(setting)):
                    self._end(process)
            idle = [p for p in self._all if p not in self._busy and name in (None, p.name)]
            if name and not idle:
                if any(process.name == name for process in self._all):
                    return None
                raise Died("it is gone", "")
            if idle:
                process = max(idle, key=lambda p: p.setting_key == setting.key)
            else:
                process = _Process()
                self._all.append(process)
            self._busy.add(process)
            return process

    def _end(self, process: _Process) -> None:
        with suppress(ValueError):
            self._all.remove(process)
            process.kill()

    def close(self) -> None:
        for process in list(self._all):
            self._end(process)


def _environment() -> dict[str, str]:
    """Return a worker's environment, with a fixed hash seed so that runs are reproducible.

    String hashes decide the order of a set, and so the order in which a black box uses its noise.
    """
    return os.environ | {"PYTHONHASHSEED": "0", "JAX_ENABLE_X64": "1"}


POOL = _Pool()
atexit.register(POOL.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.forget)
