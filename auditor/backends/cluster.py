"""Runs requests on a Dask cluster, where each thread drives one of our worker processes."""

import asyncio
import logging
import math
import pickle
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from auditor.backends.messages import Died, Reply, WorkRequest
from auditor.backends.processes import POOL
from auditor.backends.serialization import SerializedSetting
from auditor.errors import AuditError, summary
from auditor.version import __version__

_ADDRESS = re.compile(r"((tcp|tls|ws|wss)://)?(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})/?")
_SECONDS_TO_CONNECT, _SECONDS_FOR_A_FIRST_WORKER, _SECONDS_FOR_A_NEW_WORKER = 3, 3, 30
_POLL_SECONDS = 0.25


class Cluster:
    """A cluster is a connection to a Dask scheduler whose workers have our version of dpaudit."""

    def __init__(self, address: str) -> None:
        """Raise AuditError unless the cluster can run an audit now."""
        match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
        if not (match and 0 < int(match["port"]) < 2**16):
            raise AuditError(
                f"scheduler must be an address such as tcp://127.0.0.1:8786, but is {address!r}."
            )
        self._address = address
        self.client: Any = None
        with self.connected():
            self.require_workers(_SECONDS_FOR_A_FIRST_WORKER)
            self._require_our_version()

    @contextmanager
    def connected(self) -> Iterator[None]:
        try:
            from distributed import Client
        except ImportError as error:
            raise AuditError(
                "a scheduler needs dask.distributed. In a clone of dpaudit, run: "
                "pip install '.[cluster]'"
            ) from error
        try:
            client = Client(self._address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
        except Exception as error:
            raise self.unreachable(error) from error
        self.client, log = client, logging.getLogger("distributed.client")
        log.addFilter(_is_worth_logging)
        try:
            yield
        finally:
            with suppress(OSError):  # The scheduler may be gone.
                client.close()
            log.removeFilter(_is_worth_logging)

    def unreachable(self, error: BaseException) -> AuditError:
        return AuditError(
            f"no Dask scheduler answers at {self._address} ({summary(error)}). Start one with "
            "`dask scheduler`, or leave --scheduler out."
        )

    def threads(self) -> dict[str, int]:
        """Return the number of threads of each Dask worker."""
        try:
            return self.client.nthreads()
        except Exception as error:
            raise self.unreachable(error) from error

    def require_workers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.threads():
            if time.monotonic() > deadline:
                raise AuditError(
                    f"the Dask scheduler at {self._address} has no workers. Start some with "
                    f"`dask worker {self._address}`."
                )
            time.sleep(_POLL_SECONDS)

    def _require_our_version(self) -> None:
        # A nested function is pickled by value, so it runs even where dpaudit is not installed.
        def version() -> str:
            try:
                return str(__import__("auditor").__version__)
            except (ImportError, AttributeError):
                return "none"

        found = self.client.run(version, on_error="ignore")
        found["the scheduler"] = self.client.run_on_scheduler(version)
        for place, theirs in found.items():
            if theirs != __version__:
                raise AuditError(
                    f"{place} needs dpaudit {__version__}, and has {theirs}. Install it there."
                )


class ClusterExecutor:
    """This executor sends each request to the least busy worker of a Dask cluster."""

    # A round trip through the scheduler takes some hundredths of a second.
    request_seconds, seconds_alone = 0.25, 0.0

    def __init__(self, cluster: Cluster, serialized: SerializedSetting) -> None:
        self._cluster, self._serialized = cluster, pickle.dumps(serialized)
        self._sent: tuple[Any, Any] = None, None
        self._lock = threading.Lock()
        self._workers: dict[str, str] = {}
        # These count each Dask worker's threads and its outstanding requests.
        self._threads: dict[str, int] = {}
        self._load, self._asks_again_at = Counter[str | None](), -math.inf

    @property
    def threads(self) -> int:
        if time.monotonic() > self._asks_again_at:  # Asking takes a round trip.
            self._threads, self._asks_again_at = self._cluster.threads(), time.monotonic() + 2
        return max(1, sum(self._threads.values()))

    @property
    def width(self) -> int:
        """Allow each thread one request in progress and one waiting."""
        return 2 * self.threads

    def ask(self, request: WorkRequest, stop: threading.Event) -> Reply:
        from distributed import KilledWorker

        cluster, worker = self._cluster, self._workers.get(request.process or "")
        try:
            with self._least_busy() as idle:
                given = self._setting_future(), pickle.dumps(request)
                is_free = bool(idle and not worker)
                future = cluster.client.submit(
                    _answer, *given, pure=False, workers=worker or idle, allow_other_workers=is_free
                )
                answer, answerer = self._await_result(future, worker, stop)
        except KilledWorker as error:
            raise Died("so did its Dask worker", "") from error
        except (AuditError, Died):
            raise
        except Exception as error:
            raise cluster.unreachable(error) from error
        reply = pickle.loads(answer)
        if isinstance(reply, Exception):
            raise reply
        self._workers[reply.process] = answerer
        return reply

    @contextmanager
    def _least_busy(self) -> Iterator[str | None]:
        """Choose the least busy worker. Dask would queue on the one that holds the setting."""
        with self._lock:
            threads = self._threads
            worker = min(threads, key=lambda each: self._load[each] / threads[each], default=None)
            self._load[worker] += 1
        try:
            yield worker
        finally:
            with self._lock:
                self._load[worker] -= 1

    def _await_result(self, future: Any, worker: str | None, stop: threading.Event) -> Any:
        """Wait for a result, and check for lost workers, on which Dask would wait for ever."""
        # A short timeout on the result could end a transfer, and cancel other threads' too.
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        while not stop.is_set():
            if done.wait(_POLL_SECONDS * 4):
                with suppress(TimeoutError):
                    return future.result(timeout=_SECONDS_FOR_A_NEW_WORKER)
            self._cluster.require_workers(_SECONDS_FOR_A_NEW_WORKER)
            if worker and worker not in self._cluster.threads():
                raise Died("so did its Dask worker", "")
        raise CancelledError

    def _setting_future(self) -> Any:
        """Send the setting once, as a task, which unlike scattered data survives a lost worker."""
        client = self._cluster.client
        with self._lock:
            if self._sent[0] is not client:
                self._sent = client, client.submit(pickle.loads, self._serialized, pure=False)
            return self._sent[1]


def _answer(serialized: SerializedSetting, request: bytes) -> tuple[bytes, str]:
    """Answer a request on a Dask worker. Errors are returned, to tell them from Dask's own."""
    from distributed import get_worker

    try:
        reply: Any = POOL.ask(serialized, pickle.loads(request), False, threading.Event())
    except Exception as error:
        reply = error
    return pickle.dumps(reply), get_worker().address


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Hide the traceback that Dask logs if it is closed while reconnecting. We raise our own."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
