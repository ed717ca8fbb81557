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
    """Limit BLAS to one thread, since its idle threads spin on the cores that ours need."""
    return _native_pools().limit(limits=1, user_api="blas")


@cache
def _native_pools() -> ThreadpoolController:
    return ThreadpoolController()


def parallel_map_after_first(
    function: Callable[..., Value], tasks: Iterable[Any], jobs: int
) -> Iterator[Value]:
    """Map as `parallel_map` does, but run the first task alone to prepare what the rest need."""
    tasks = iter(tasks)
    yield from itertools.starmap(function, itertools.islice(tasks, 1))
    yield from parallel_map(function, tasks, jobs)


def parallel_map(
    function: Callable[..., Value],
    tasks: Iterable[Any],
    jobs: int,
    abandon: Callable[[], None] = lambda: None,
) -> Iterator[Value]:
    """Yield `function(*task)` for each task, in order, with only a few in memory at once.

    `abandon` is called once nobody waits for the results, to tell unfinished calls to return.
    """
    import jax  # A black box's worker imports this module, and must not import JAX.

    if jobs == 1:
        yield from itertools.starmap(function, tasks)
        return

    def in_float64(task: Any) -> Value:
        with jax.enable_x64(True):  # This JAX setting is local to a thread.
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


def call_with_timeout(seconds: float, function: Callable[[], Value]) -> Value:
    """Call a function on a thread of its own, and raise TimeoutError after `seconds`.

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
