"""Ends work that is far past the time given, between any two of its batches.

A budget sizes the work, and is looked at between rounds. This is for the mechanism so large that
one round overruns.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


class CutOff(Exception):
    """The work was stopped. What it had confirmed by then stands."""


@contextmanager
def cut_off_after(seconds: float) -> Iterator[None]:
    token = _DEADLINE.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def require_time() -> None:
    if time.monotonic() > _DEADLINE.get():
        raise CutOff
