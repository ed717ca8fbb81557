"""One Dask worker against two, on a slow black box.

Run `python -m auditor.audits.cluster`, with the `cluster` extra. It starts both clusters on
loopback, and prints the figures in docs/benchmark.md.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from statistics import median
from typing import Any

import click
import numpy as np

from auditor import PureDP, Real, Records, black_box, check
from auditor.audits.effort import quick_option, sized
from auditor.audits.tables import print_table

_SAMPLES, _TURNS = 2000, 3


@black_box(claim=PureDP(1), data=Records(Real(0, 1), n=10))
def slow_sum(data: np.ndarray, rng: np.random.Generator, waits: bool = True) -> float:
    """A call takes 10 ms: of waiting, as for a database, or of a core's time."""
    if waits:
        time.sleep(0.01)
    else:
        end = time.thread_time() + 0.01
        while time.thread_time() < end:
            pass
    return data.sum() + rng.laplace()


def local_cluster(workers: int) -> AbstractContextManager[Any]:
    """Single-threaded workers in processes of their own, on loopback."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    )


def _rows() -> Iterator[list[str]]:
    """The clusters take turns, so that a drift in the machine's speed meets both."""
    with local_cluster(1) as one, local_cluster(2) as two:
        addresses = one.scheduler_address, two.scheduler_address
        for address in addresses:  # Starts the processes, which later audits reuse.
            check(slow_sum, samples=sized(400, 20), scheduler=address)
        samples, turns = sized((_SAMPLES, _TURNS), (100, 1))
        for waits in sized([True, False], [True]):
            results = [
                check(slow_sum, samples=samples, params={"waits": waits}, scheduler=a).results[0]
                for a in addresses * turns
            ]
            (lower,) = {result.lower for result in results}  # The workers change no number.
            alone, together = (median(r.seconds for r in results[k::2]) for k in (0, 1))
            figures = f"{alone:.1f}", f"{together:.1f}", f"{alone / together:.2f}"
            yield ["waits" if waits else "computes", f"{lower:.6f}", *figures]


@click.command()
@quick_option
def main() -> None:
    """Time one Dask worker against two."""
    print_table(("each call", "lower", "s, one worker", "s, two", "speed-up"), _rows())


if __name__ == "__main__":
    main()
