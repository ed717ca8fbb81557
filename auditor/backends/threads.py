"""Spreads batches of compiled runs over threads. NumPy and XLA both release the GIL."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Value = TypeVar("Value")


def single_threaded_blas() -> AbstractContextManager[Any]:
    """BLAS's own threads spin after every product, on the cores that ours need."""
    return _native_pools().limit(limits=1, user_api="blas")


@cache
def _native_pools() -> ThreadpoolController:
    return ThreadpoolController()


def in_order(function: Callable[..., Value], tasks: Iterable[Any], jobs: int) -> Iterator[Value]:
    """As `side_by_side`, but the first task runs alone, to prepare what the rest need."""
    tasks = iter(tasks)
    yield from itertools.starmap(function, itertools.islice(tasks, 1))
    yield from side_by_side(function, tasks, jobs)


def side_by_side(
    function: Callable[..., Value],
    tasks: Iterable[Any],
    jobs: int,
    abandon: Callable[[], None] = lambda: None,
) -> Iterator[Value]:
    """`function(*task)` for each task, in their order, with only a few in memory at once.

    `abandon` tells the calls that are still running to return, once nobody waits for them.
    """
    import jax  # Not at the top, where a black box's process would wait.

    if jobs == 1:
        yield from itertools.starmap(function, tasks)
        return

    def in_float64(task: Any) -> Value:
        with jax.enable_x64(True):  # The setting belongs to a thread.
            return function(*task)

    pending: deque[Future[Value]] = deque()
    pool, is_interrupted = ThreadPoolExecutor(jobs), False
    try:
        for task in tasks:
            pending.append(pool.submit(copy_context().run, in_float64, task))
            if len(pending) >= 2 * jobs:  # With fewer, one slow task leaves the others idle.
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except KeyboardInterrupt:
        is_interrupted = True  # A native call cannot be stopped, so it is left to end by itself.
        raise
    finally:
        abandon()
        pool.shutdown(wait=not is_interrupted, cancel_futures=True)


def within(seconds: float, function: Callable[[], Value]) -> Value:
    """Call a function on a thread of its own, and raise TimeoutError if it takes longer than this.

    The call then goes on, but unlike one in a pool it does not keep the process alive.
    """
    outcome: Future[Value] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return outcome.result(seconds)
