"""Ends the process soon after Ctrl-C, wherever the main thread is.

Python runs a signal's handler only when the main thread is between two of its own instructions,
which a compilation can put off for minutes. But it writes the signal's number to the wake-up socket
at once. A thread waits on that socket, reports what is known, and ends the process. The audit stays
on the main thread, which the user's code may need.
"""

import atexit
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from auditor.backends.processes import POOL
from auditor.backends.threads import call_with_timeout
from auditor.report.model import INTERRUPTED

# These add up to under three seconds, which leaves the system time to end the process.
_SECONDS_TO_REPORT, _SECONDS_TO_UNWIND, _SECONDS_FOR_A_WRITE = 2.0, 0.2, 0.2


class _Interrupt:
    """This records whether Ctrl-C was pressed, and sees that the report is written before exit."""

    def __init__(self) -> None:
        self.happened = False
        # This is called on another thread, while the main one may be anywhere.
        self.report: Callable[[], None] = lambda: None
        self._reported, self._writing = threading.Event(), threading.RLock()
        self._is_deferred = False

    def watch(self) -> None:
        """Start the thread that waits for Ctrl-C."""
        receiver, self._sender = socket.socketpair()
        self._sender.setblocking(False)
        threading.Thread(target=self._await_signal, args=(receiver,), daemon=True).start()
        sys.unraisablehook = _hide_if_lost
        # It runs after the user's exit handlers, and skips Python's slow tearing down of modules.
        atexit.register(lambda: self.happened and self._leave())
        self.claim_signal()

    def claim_signal(self) -> None:
        """Install our Ctrl-C handler, replacing any that the user's file set as it loaded."""
        signal.set_wakeup_fd(self._sender.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, self._handle)

    def raise_if_happened(self) -> None:
        """Stop the audit, even if JAX's garbage collector or the user's code hid the exception."""
        if self.happened:
            raise KeyboardInterrupt

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Defer Ctrl-C during a short write, so that the write is neither cut nor repeated."""
        is_main = threading.current_thread() is threading.main_thread()
        was_deferred = self._is_deferred
        if is_main:
            self._is_deferred = True
        try:
            with self._writing:
                if is_main and not was_deferred:
                    self.raise_if_happened()
                yield
        finally:
            if is_main:
                self._is_deferred = was_deferred

    def await_report(self) -> None:
        """Keep the main thread from ending the process before the report is out."""
        with suppress(OSError):  # The user's code may have taken the wake-up socket's place.
            self._sender.send(bytes([signal.SIGINT]))
        self._reported.wait(_SECONDS_TO_REPORT)

    def _handle(self, *_: Any) -> None:
        signal.signal(signal.SIGINT, lambda *_: None)  # A second Ctrl-C has nothing to add.
        self.happened = True
        if not self._is_deferred:
            raise KeyboardInterrupt

    def _await_signal(self, receiver: socket.socket) -> None:
        with receiver:
            while signal.SIGINT not in (signals := receiver.recv(64)):
                if not signals:  # A later command in this process has taken over.
                    return
        self.happened = True
        try:
            call_with_timeout(_SECONDS_TO_REPORT, self.report)
        except Exception:
            if os.environ.get("DPAUDIT_DEBUG"):
                traceback.print_exc()
        self._reported.set()
        # A main thread that is free leaves first, after the user's exit handlers.
        time.sleep(_SECONDS_TO_UNWIND)
        self._leave()

    def _leave(self) -> NoReturn:
        try:
            self._writing.acquire(timeout=_SECONDS_FOR_A_WRITE)
            POOL.close()
        finally:
            os._exit(INTERRUPTED)


def _hide_if_lost(unraisable: Any) -> None:
    """Hide a KeyboardInterrupt that could not be raised, since `happened` has recorded it."""
    if unraisable.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(unraisable)


INTERRUPT = _Interrupt()
