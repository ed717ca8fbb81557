"""Where an audit's runs are made, and how long it waits for one.

Where a request can be answered.
"""

import math
import os
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from auditor.backends.budget import Budget
from auditor.backends.cluster import Cluster, OnCluster
from auditor.backends.messages import IS_WORKER, AuditsAsItLoads, NotPortable, Reply, Request
from auditor.backends.processes import POOL
from auditor.backends.serialization import Parcel, packed
from auditor.backends.worker import Host
from auditor.errors import AuditError, summary
from auditor.options import ONE_RUN, Options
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


PATIENCE_VARIABLE = "DPAUDIT_CALL_SECONDS"
_FIRST_CALL_SECONDS, _LATER_CALL_SECONDS, _GRACE_SECONDS = 45.0, 15.0, 5.0
_TIMES_THE_SLOWEST = 20


class Placement:
    def __init__(self, options: Options) -> None:
        if os.environ.get(IS_WORKER):
            raise AuditsAsItLoads("a worker cannot start an audit")
        self._options, self._given_patience = options, _given_patience()
        self.cluster = None if options.scheduler is None else Cluster(options.scheduler)
        # That of the result in progress.
        self.budget = Budget(None, math.inf)

    def spending(self, budget: Budget) -> AbstractContextManager[None]:
        self.budget = budget
        return self.cluster.connected() if self.cluster else nullcontext()

    def place_for(self, setting: Setting, *, stays_local: bool = False) -> Place:
        cluster = None if stays_local else self.cluster
        try:
            parcel = packed(setting, for_other_machines=cluster is not None)
        except Exception as error:
            raise NotPortable(f"pickling it raised {summary(error).rstrip('.')}") from error
        return OnCluster(cluster, parcel) if cluster else Processes(parcel, self._options.jobs)

    def patience(self, slowest_call: float) -> float:
        """Seconds after which a call has hung. The slowest so far is 0 if none has returned."""
        usual = max(_LATER_CALL_SECONDS, _TIMES_THE_SLOWEST * slowest_call)
        if self._given_patience:
            usual = self._given_patience
        elif self._options.method == ONE_RUN:  # It is meant for calls that take hours.
            usual = math.inf
        elif not slowest_call:
            usual = _FIRST_CALL_SECONDS
        if not self.budget.fills_time:
            return usual
        return min(usual, self.budget.seconds_left + max(_GRACE_SECONDS, 3 * slowest_call))


def _given_patience() -> float | None:
    given = os.environ.get(PATIENCE_VARIABLE)
    try:
        if not given or float(given) > 0:
            return float(given) if given else None
    except ValueError:
        pass
    raise AuditError(f"{PATIENCE_VARIABLE} must be seconds, as in 600, but is {given!r}.")
