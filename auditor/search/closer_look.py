"""Chooses the event for a wide release on many more runs than the race can give each pair.

Statistics are fitted on as many runs as fit in memory. Of later runs only those statistics are
kept, so the cut can be placed far into their tails.
"""

from dataclasses import replace

import numpy as np

from auditor.job import Job
from auditor.runtime.workers import side_by_side
from auditor.search.events import Entry, Event, Statistic
from auditor.search.forecasts import Outlook
from auditor.search.partitions import fine_axis, tamed
from auditor.search.proposals import Proposal, Sample, best_of
from auditor.search.rounding import rounding_of
from auditor.search.wide import WIDE_ROWS, diagonal_projection, step_scores
from auditor.spec.datasets import NUMBERS_IN_MEMORY

_SHARE = 0.15
_MOST_RUNS, _MOST_FITTED_RUNS = 250_000, 4096


def closer_look(job: Job, leader: Proposal, outlook: Outlook) -> list[Proposal] | None:
    """As `propose`, on the leader's pair. None for a release that the race sees well enough."""
    runner, pair, budget = job.runner, leader.pair, job.budget
    form, is_traced = runner.widest_form, leader.method == "trace"
    runs = int(min(_SHARE * budget.planned, budget.left / 2) / (2 + is_traced))
    size = min(NUMBERS_IN_MEMORY // form.rows, _MOST_FITTED_RUNS, runs // 4)
    has_atoms = any(axis.atoms for axis in leader.event.axes)
    if form.rows <= WIDE_ROWS or has_atoms or size < 16 or budget.is_late(0.5):
        return None
    job.spend(2 * size)
    first = Sample.drawn(runner, pair, job.fresh_seed(), size, is_traced=False)
    a = tamed(first.on_a)
    b = tamed(first.on_b)
    rounding = rounding_of(runner, *pair)
    fits = [
        *filter(None, [diagonal_projection(a, b, rounding)]),
        *step_scores(a, b, rounding, form),
    ]
    if not fits:
        return None
    statistics = [statistic for statistic, _ in fits]

    def reduced(seed: int) -> list[np.ndarray]:
        *sides, weights = Sample.drawn(runner, pair, seed, size, is_traced=is_traced)
        parts = [
            np.array([each(side) for each in statistics]) for side in sides if side is not None
        ]
        return parts if weights is None else [*parts, weights]

    chunks = min(runs, _MOST_RUNS) // size - 1
    job.spend(chunks * size * (2 + is_traced))
    drawn = side_by_side(reduced, [(job.fresh_seed(),) for _ in range(chunks)], job.jobs)
    sample = Sample(*(np.concatenate(parts, axis=-1) for parts in zip(*drawn, strict=True)))
    learned = [side[:, : chunks * size // 2] for side in (sample.on_a, sample.on_b)]
    axes = [(fine_axis(Entry(row), fit[1], *learned),) for row, fit in enumerate(fits)]
    return [
        each._replace(event=_of(each.event, statistics), ladder=_of(each.ladder, statistics))
        for each in best_of(axes, pair, sample, outlook)
    ]


def _of(event: Event, statistics: list[Statistic]) -> Event:
    """The event on the release itself, where it was on an entry of these statistics."""
    (axis,) = event.axes
    assert isinstance(axis.statistic, Entry)
    return replace(event, axes=(replace(axis, statistic=statistics[axis.statistic.row]),))
