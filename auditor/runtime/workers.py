"""Spreads batches of compiled runs over threads. NumPy and XLA both release the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

Value = TypeVar("Value")


def in_order(function: Callable[..., Value], tasks: Iterable[Any], jobs: int) -> Iterator[Value]:
    """`function(*task)` for each task, in their order, with only a few in memory at once."""
    tasks = iter(tasks)
    for task in tasks:
        yield function(*task)
        if jobs > 1:  # The first has compiled what the rest need.
            break

    def in_float64(task: Any) -> Value:
        with jax.enable_x64(True):  # The setting belongs to a thread.
            return function(*task)

    pending: deque[Future[Value]] = deque()
    with ThreadPoolExecutor(jobs) as pool:
        for task in tasks:
            pending.append(pool.submit(in_float64, task))
            if len(pending) > jobs:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
