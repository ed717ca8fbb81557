"""A Dask cluster as a place to run. Each of its threads drives a worker process of ours."""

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

from auditor.backends.messages import Died, Reply, Request
from auditor.backends.processes import POOL
from auditor.backends.serialization import Parcel
from auditor.errors import AuditError, summary
from auditor.version import __version__

_ADDRESS = re.compile(r"((tcp|tls|ws|wss)://)?(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})/?")
_SECONDS_TO_CONNECT, _SECONDS_FOR_A_FIRST_WORKER, _SECONDS_FOR_A_NEW_WORKER = 3, 3, 30
_POLL_SECONDS = 0.25


def _is_news(record: logging.LogRecord) -> bool:
    """Dask logs a traceback when it is closed while trying to reconnect. Our error says enough."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


class Cluster:
    def __init__(self, address: str) -> None:
        """Raises AuditError, unless the cluster can run an audit now."""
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
        log.addFilter(_is_news)
        try:
            yield
        finally:
            with suppress(OSError):  # The scheduler may be gone.
                client.close()
            log.removeFilter(_is_news)

    def unreachable(self, error: BaseException) -> AuditError:
        return AuditError(
            f"no Dask scheduler answers at {self._address} ({summary(error)}). Start one with "
            "`dask scheduler`, or leave --scheduler out."
        )

    def threads(self) -> dict[str, int]:
        """By worker."""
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
        def version() -> str:  # Nested, so that it travels by value to where we are not installed.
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


class OnCluster:
    # A round trip through the scheduler takes some hundredths of a second.
    request_seconds, seconds_alone = 0.25, 0.0

    def __init__(self, cluster: Cluster, parcel: Parcel) -> None:
        self._cluster, self._parcel = cluster, pickle.dumps(parcel)
        self._sent: tuple[Any, Any] = None, None
        self._lock = threading.Lock()
        self._workers: dict[str, str] = {}
        # By worker: its threads, and the requests that it has.
        self._threads: dict[str, int] = {}
        self._load, self._asks_again_at = Counter[str | None](), -math.inf

    @property
    def threads(self) -> int:
        if time.monotonic() > self._asks_again_at:  # Asking takes a round trip.
            self._threads, self._asks_again_at = self._cluster.threads(), time.monotonic() + 2
        return max(1, sum(self._threads.values()))

    @property
    def width(self) -> int:
        """Each thread has a request in hand, and one waiting."""
        return 2 * self.threads

    def ask(self, request: Request, stop: threading.Event) -> Reply:
        from distributed import KilledWorker

        cluster, worker = self._cluster, self._workers.get(request.process or "")
        try:
            with self._least_busy() as idle:
                given = self._parcel_there(), pickle.dumps(request)
                is_free = bool(idle and not worker)
                future = cluster.client.submit(
                    _answer, *given, pure=False, workers=worker or idle, allow_other_workers=is_free
                )
                answer, answerer = self._awaited(future, worker, stop)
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
        """Left to itself, Dask queues short requests on the worker that holds the parcel."""
        with self._lock:
            threads = self._threads
            worker = min(threads, key=lambda each: self._load[each] / threads[each], default=None)
            self._load[worker] += 1
        try:
            yield worker
        finally:
            with self._lock:
                self._load[worker] -= 1

    def _awaited(self, future: Any, worker: str | None, stop: threading.Event) -> Any:
        """Dask gives a lost worker's tasks to another, and would wait for ever if none is left."""
        # Not by short timeouts: one that ends a transfer also cancels those of other threads.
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

    def _parcel_there(self) -> Any:
        """As a task, which unlike scattered data survives the worker that holds it."""
        client = self._cluster.client
        with self._lock:
            if self._sent[0] is not client:
                self._sent = client, client.submit(pickle.loads, self._parcel, pure=False)
            return self._sent[1]


def _answer(parcel: Parcel, request: bytes) -> tuple[bytes, str]:
    """On a Dask worker. Errors are returned, so that Dask's own can be told from them."""
    from distributed import get_worker

    try:
        reply: Any = POOL.ask(parcel, pickle.loads(request), False, threading.Event())
    except Exception as error:
        reply = error
    return pickle.dumps(reply), get_worker().address
