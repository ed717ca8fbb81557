"""Two-sided intervals for what a witness shows, so that a later run can be compared with it."""

from typing import Any

import numpy as np

from auditor.job import Job
from auditor.methods.counts import BOUNDS, Counts
from auditor.runtime.compiled import CompiledRunner
from auditor.runtime.runner import Runner
from auditor.search.events import Axis, Event, Statistic
from auditor.spec.claims import Claim, PureDP
from auditor.spec.datasets import Pair
from auditor.stats.betting import mean_lower_bound, mean_upper_bound

_MOST_CONTROL_RUNS = 100_000
_NUMBERS_IN_MEMORY = 2**20


def for_replay(counts: Counts, lower: float, claim: Claim, runner: Runner) -> dict[str, Any]:
    """What a sampled witness holds besides its event. `lower` is of that event.

    Guarantee: the top of `interval` fails only if one of the bounds of `counts` does.
    """
    most_on_a = mean_upper_bound(counts.f, counts.on_a, error_rate=counts.error_rate)
    top = counts.claim._loss_from_means(most_on_a, counts.least_on_b(), counts.scores)
    held: dict[str, Any] = {"interval": [lower, max(lower, top)]}
    if len(claim._measures()) > 1:
        held["order"] = counts.claim._order
    if isinstance(runner, CompiledRunner) and runner.shares_hidden:
        held["shares_hidden"] = True
    return held


def half_space(statistic: Statistic, edge: float, *, is_above: bool) -> Event:
    return Event((Axis(statistic, np.array([edge])),), np.array([[1 + is_above]]), np.ones(1))


def control(job: Job, pair: Pair, event: Event, runs: float, error_rate: float) -> dict[str, Any]:
    """The interval of a common half-space, which stands in for one that is too rare to count.

    Guarantee: both ends hold together, except with probability `error_rate`.
    Assumes: the event was frozen before these runs, of which it spends at most `runs`.
    """
    counts, each = Counts(PureDP(0), event, 0.0), int(min(runs / 2, _MOST_CONTROL_RUNS))
    batch = job.runner.batch_size
    step = max(1, _NUMBERS_IN_MEMORY // job.runner.widest_form.rows // batch) * batch
    for start in range(0, each, step):
        if start and job.budget.is_late(0.7):
            break
        size = min(step, each - start)
        releases = (job.runner.run(dataset, job.fresh_seed(), size) for dataset in pair)
        counts.add(*(counts.tally(event.cell_of(side)) for side in releases))
        job.spend(2 * size)
    p, q = (
        np.array([bound(counts.f, tally, error_rate=error_rate / BOUNDS) for bound in bounds])
        for tally, bounds in (
            (counts.on_a, (mean_lower_bound, mean_upper_bound)),
            (counts.on_b, (mean_upper_bound, mean_lower_bound)),
        )
    )
    interval = job.claim._loss_of_event(p, q).tolist()
    return {"interval": interval, "control_edge": float(event.axes[0].edges[0])}
