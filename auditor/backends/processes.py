"""Worker processes on this machine, which are spawned when needed and kept for later audits.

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
import threading
import time
from concurrent.futures import CancelledError, Future
from contextlib import suppress

from auditor.backends.messages import (
    LOADING_SECONDS,
    Died,
    Hung,
    NotPortable,
    Reply,
    Request,
    receive,
    send,
)
from auditor.backends.serialization import Parcel
from auditor.errors import AuditError

# The path comes first, since the auditor itself may be found by it.
_START = "import sys; sys.path[:] = sys.argv[1:]; from auditor.backends.worker import main; main()"
_POLL_SECONDS = 0.1


def environment() -> dict[str, str]:
    """The order of a set of strings, and so a box's use of its noise, follows their hashes."""
    return os.environ | {"PYTHONHASHSEED": "0", "JAX_ENABLE_X64": "1"}


class _Process:
    def __init__(self) -> None:
        self.parcel_key = self.name = ""
        self._sources: dict[str, bytes] = {}
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=self._start_and_listen, args=(started,), daemon=True).start()
        self._child = started.result()

    def _start_and_listen(self, started: "Future[subprocess.Popen[bytes]]") -> None:
        """In one thread, since Linux ends the child when the thread that started it ends."""
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        pipe = subprocess.PIPE
        try:
            # In a session of its own, Ctrl-C reaches the auditor alone, which then ends it.
            child = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, env=environment(), start_new_session=True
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

    def fits(self, parcel: Parcel) -> bool:
        """Not if it may have imported another version of one of the user's modules."""
        return parcel.key == self.parcel_key or all(
            self._sources.get(name, source.text) == source.text
            for name, source in parcel.sources.items()
        )

    def ask(self, parcel: Parcel, request: Request, is_local: bool, stop: threading.Event) -> Reply:
        load = None
        if parcel.key != self.parcel_key:
            load, self.parcel_key = (parcel, environment() if is_local else None), ""
            self._sources |= {name: source.text for name, source in parcel.sources.items()}
        assert self._child.stdin is not None
        with suppress(OSError, ValueError):  # Its end is then in the inbox.
            send(self._child.stdin, (load, request))
        dataset, patience = "", LOADING_SECONDS if load else request.patience
        for_a_call = request.first_patience if load else request.patience
        while isinstance(message := self._next(patience, dataset, stop), str):
            dataset, patience, self.parcel_key = message, for_a_call, parcel.key
        if isinstance(message, Exception):
            raise message
        assert isinstance(message, Reply)
        self.name = message.process
        return message

    def _next(self, patience: float, dataset: str, stop: threading.Event) -> object:
        waited = 0.0  # Counted in steps, so that a suspended auditor does not see a hang.
        while waited < patience:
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
        raise Hung(patience, dataset)

    def _how_it_ended(self) -> str:
        time.sleep(_POLL_SECONDS)  # Its pipe closes a moment before it has a status.
        self._kill_group()
        status = self._child.wait()
        return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or "a signal"

    def kill(self) -> None:
        if self.is_alive:  # The number of one that ended long ago may be another's by now.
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
        self._lock = threading.Lock()

    def ask(self, parcel: Parcel, request: Request, is_local: bool, stop: threading.Event) -> Reply:
        """Any thread may call it. A process is ended unless it answers."""
        while not (process := self._borrowed(parcel, request.process)):
            time.sleep(_POLL_SECONDS / 10)
        try:
            return process.ask(parcel, request, is_local, stop)
        except BaseException as error:
            if not isinstance(error, AuditError | NotPortable):
                self._end(process)
            raise
        finally:
            self._busy.discard(process)

    def _borrowed(self, parcel: Parcel, name: str | None) -> _Process | None:
        """None while the named one is busy."""
        with self._lock:
            for process in [each for each in self._all if each not in self._busy]:
                if not (process.is_alive and process.fits(parcel)):
                    self._end(process)
            idle = [p for p in self._all if p not in self._busy and name in (None, p.name)]
            if name and not idle:
                if any(process.name == name for process in self._all):
                    return None
                raise Died("it is gone", "")
            process = max(idle, key=lambda p: p.parcel_key == parcel.key) if idle else _Process()
            self._all += [] if idle else [process]
            self._busy.add(process)
            return process

    def _end(self, process: _Process) -> None:
        with suppress(ValueError):
            self._all.remove(process)
            process.kill()

    def close(self) -> None:
        for process in list(self._all):
            self._end(process)


POOL = _Pool()
atexit.register(POOL.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.forget)
