"""Where a request can be answered."""

import threading
from typing import Protocol

from auditor.backends.messages import Reply, Request
from auditor.backends.processes import POOL
from auditor.backends.serialization import Parcel
from auditor.backends.worker import Host
from auditor.spec.cases import Setting


class Place(Protocol):
    # The seconds that a request should take, and those of work that one process does alone.
    request_seconds: float
    seconds_alone: float

    @property
    def threads(self) -> int:
        """Requests that are answered at once."""

    @property
    def width(self) -> int:
        """Requests worth having under way."""

    def ask(self, request: Request, stop: threading.Event) -> Reply:
        """Any thread may call it. It raises soon after `stop` is set."""


class Processes:
    # Starting a process takes about as long, so less work is not worth a second one.
    request_seconds, seconds_alone = 0.1, 0.4

    def __init__(self, parcel: Parcel, jobs: int) -> None:
        self._parcel, self.threads, self.width = parcel, jobs, jobs

    def ask(self, request: Request, stop: threading.Event) -> Reply:
        return POOL.ask(self._parcel, request, True, stop)


class Here:
    """The auditor's own process, for a black box that no other can run."""

    threads = width = 1
    request_seconds, seconds_alone = 0.1, 0.0

    def __init__(self, setting: Setting) -> None:
        self._host = Host(setting)

    def ask(self, request: Request, stop: threading.Event) -> Reply:
        return self._host.answer(request._replace(shares_cores=False))
