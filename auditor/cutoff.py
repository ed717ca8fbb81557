"""Stop work that has run far past its time limit, between any two of its batches.

The time budget is checked only between rounds. This deadline is for a mechanism so large that a
single round overruns.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DEADLINE: ContextVar[float] = ContextVar("deadline", default=math.inf)


class CutOff(Exception):
    """The work was stopped at its deadline. The bounds that it had confirmed remain valid."""


@contextmanager
def cut_off_after(seconds: float) -> Iterator[None]:
    """Set the deadline that `require_time` enforces within the block."""
    token = _DEADLINE.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def require_time() -> None:
    """Raise CutOff if the deadline has passed."""
    if time.monotonic() > _DEADLINE.get():
        raise CutOff
