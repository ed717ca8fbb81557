"""Chooses where an audit's runs are made, and how long to wait for a call."""

import math
import os
import threading
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Protocol

from auditor.backends.budget import Budget
from auditor.backends.cluster import Cluster, ClusterExecutor
from auditor.backends.messages import IS_WORKER, AuditsAsItLoads, NotPortable, Reply, WorkRequest
from auditor.backends.processes import POOL
from auditor.backends.serialization import SerializedSetting, serialize_setting
from auditor.backends.worker import RequestHandler
from auditor.errors import AuditError, summary
from auditor.options import ONE_RUN, Options
from auditor.spec.cases import Setting

TIMEOUT_VARIABLE = "DPAUDIT_CALL_SECONDS"
_FIRST_CALL_SECONDS, _LATER_CALL_SECONDS, _GRACE_SECONDS = 45.0, 15.0, 5.0
_TIMES_THE_SLOWEST = 20


class Executor(Protocol):
    """An executor answers requests about one setting, in this process or in others."""

    # A request should take about `request_seconds`. The first `seconds_alone` of work are done one
    # request at a time.
    request_seconds: float
    seconds_alone: float

    @property
    def threads(self) -> int:
        """Return how many requests are answered at once."""

    @property
    def width(self) -> int:
        """Return how many requests are worth having in flight."""

    def ask(self, request: WorkRequest, stop: threading.Event) -> Reply:
        """Answer a request from any thread, or raise soon after `stop` is set."""


class ProcessExecutor:
    """This executor uses worker processes on this machine."""

    # Starting a process takes about `seconds_alone`, so less work is not worth a second one.
    request_seconds, seconds_alone = 0.1, 0.4

    def __init__(self, serialized: SerializedSetting, jobs: int) -> None:
        self._serialized, self.threads, self.width = serialized, jobs, jobs

    def ask(self, request: WorkRequest, stop: threading.Event) -> Reply:
        return POOL.ask(self._serialized, request, True, stop)


class InlineExecutor:
    """This executor uses the auditor's own process, for a black box that no other can run."""

    threads = width = 1
    request_seconds, seconds_alone = 0.1, 0.0

    def __init__(self, setting: Setting) -> None:
        self._handler = RequestHandler(setting)

    def ask(self, request: WorkRequest, stop: threading.Event) -> Reply:
        return self._handler.answer(request._replace(shares_cores=False))


class Placement:
    """A placement gives each setting an executor and a timeout, from the audit's options."""

    def __init__(self, options: Options) -> None:
        if os.environ.get(IS_WORKER):
            raise AuditsAsItLoads("a worker cannot start an audit")
        self._options, self._given_timeout = options, _given_timeout()
        self.cluster = None if options.scheduler is None else Cluster(options.scheduler)
        # `spending` replaces this with the budget of the result in progress.
        self.budget = Budget(None, math.inf)

    def spending(self, budget: Budget) -> AbstractContextManager[None]:
        self.budget = budget
        return self.cluster.connected() if self.cluster else nullcontext()

    def executor_for(self, setting: Setting, *, stays_local: bool = False) -> Executor:
        cluster = None if stays_local else self.cluster
        try:
            serialized = serialize_setting(setting, for_other_machines=cluster is not None)
        except Exception as error:
            raise NotPortable(f"pickling it raised {summary(error).rstrip('.')}") from error
        if cluster:
            return ClusterExecutor(cluster, serialized)
        return ProcessExecutor(serialized, self._options.jobs)

    def timeout(self, slowest_call: float) -> float:
        """Return the seconds after which a call has hung. `slowest_call` is 0 until one returns."""
        usual = max(_LATER_CALL_SECONDS, _TIMES_THE_SLOWEST * slowest_call)
        if self._given_timeout:
            usual = self._given_timeout
        elif self._options.method == ONE_RUN:  # It is meant for calls that take hours.
            usual = math.inf
        elif not slowest_call:
            usual = _FIRST_CALL_SECONDS
        if not self.budget.has_time_limit:
            return usual
        return min(usual, self.budget.seconds_left + max(_GRACE_SECONDS, 3 * slowest_call))


def _given_timeout() -> float | None:
    given = os.environ.get(TIMEOUT_VARIABLE)
    if not given:
        return None
    with suppress(ValueError):
        if float(given) > 0:
            return float(given)
    raise AuditError(f"{TIMEOUT_VARIABLE} must be seconds, as in 600, but is {given!r}.")
