"""Bounds the chance of an output that is too rare to sample on a, and impossible on b.

A key that passes a noisy threshold is one. Its chance must stay under δ, however small that is.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.core.counts import curve_of
from auditor.core.error_budget import ErrorBudget
from auditor.core.events import Axis, Entry, Event
from auditor.core.rounding import Tolerance
from auditor.job import Finding, Job
from auditor.methods.base import Method
from auditor.methods.confirming import Doubling, Trial, confirm
from auditor.methods.sampling import sampled_bounds
from auditor.program.gaussian_part import (
    Shift,
    fixed_entries,
    has_gate,
    movable_sites,
    shifted_sampler,
)
from auditor.program.ir import Program, Site
from auditor.search.event_data import event_as_data
from auditor.spec.claims import ApproxDP, PureDP
from auditor.spec.datasets import Dataset, Pair
from auditor.stats.betting import Histogram, mean_lower_bound

_BATCH, _LEAST_PLANNED = 256, 100_000
_MOST_SEEDS, _MOST_LEADS = 48, 3
_SHARE_OF_RUNS, _MOST_RUNS = 0.05, 200_000
# Commoner outputs are left to counts, which sees them happen. Rarer ones could be overflow.
_COMMONEST, _RAREST = 1e-3, 1e-30
_APART = Tolerance(1e-6, 1e-6)
_LEAST_HITS = 0.35


class _Lead(NamedTuple):
    probability: float
    pair: Pair
    event: Event
    shift: Shift


class ImpossibleOutputs(Method[_Lead]):
    """This screen refutes a claim by an output that the data switch off, if it is likelier than δ.

    Guarantee: finite-sample.
    Assumes: trusted densities. That the event cannot happen on b is proved by `program.dependence`.
    Source: importance sampling by a shift that is frozen first, and a betting bound on the weights.
    """

    chosen_by = ("auto", "trace")
    share = 0.1
    is_screen = True

    def applies(self) -> bool:
        job = self.job
        program = job.runner.typical_program
        return (
            isinstance(job.claim, PureDP | ApproxDP)
            and job.claim._delta < _COMMONEST
            and job.budget.planned >= _LEAST_PLANNED
            and program is not None
            and "trace" in sampled_bounds(job)
            and has_gate(program)
        )

    def search(self, error_rate: float) -> Sequence[_Lead]:
        leads = itertools.islice(_leads(self.job), _MOST_LEADS)
        best = max(filter(None, leads), key=lambda lead: lead.probability, default=None)
        harmless = max(_RAREST, self.job.claim._delta / 2)
        return [best] if best and harmless < best.probability < _COMMONEST else []

    def confirm(self, witnesses: Sequence[_Lead], errors: ErrorBudget) -> Iterator[Finding]:
        job, (lead,) = self.job, witnesses
        # The proof is for real numbers. In floats, zero times NaN is not zero.
        if not _weigher(job, lead.pair.b, lead.event)(lead.shift, job.fresh_seed()).any():
            runs = int(min(_SHARE_OF_RUNS * job.budget.planned, _MOST_RUNS))
            yield from confirm(job, [_ShiftedRuns(job, lead, errors)], Doubling(runs, runs))


class _ShiftedRuns(Trial):
    """This trial bounds the event's P_a from below. Its unit is a batch of shifted runs."""

    runs_per_unit = 2 * _BATCH
    units_per_chunk = least_units = 1

    def __init__(self, job: Job, lead: _Lead, errors: ErrorBudget) -> None:
        self._job, self._lead, self._error_rate = job, lead, errors.spend()
        # The loop that confirms counts the runs.
        self._weigh, self._weights = _weigher(job.apart(), lead.pair.a, lead.event), Histogram()

    def advance(self, chunks: Iterable[tuple[int, int]]) -> None:
        for seed, _ in chunks:
            self._weights.add(self._weigh(self._lead.shift, seed) / self._lead.probability)

    def look(self) -> Finding:
        job, lead, weights = self._job, self._lead, self._weights
        mean = mean_lower_bound(weights.values, weights.counts, error_rate=self._error_rate)
        least = lead.probability * mean
        is_refuted = job.claim._is_refuted_by(job.claim._loss_from_means(least, 0.0, np.ones(1)))
        evidence = {
            "event": event_as_data(lead.event, job.runner),
            "probability_a": lead.probability * weights.mean,
            "probability_b": 0.0,
            "shift": {label: move.tolist() for label, move in lead.shift.items()},
        }
        note = f"the event cannot happen on b, and has probability at least {least:.3g} on a"
        curve = partial(curve_of, [[(least, 0.0)]])
        limits = math.inf if is_refuted else 0.0, math.inf, None
        return Finding("trace", "finite_sample", *limits, lead.pair, evidence, curve, notes=(note,))


def _leads(job: Job) -> Iterator[_Lead | None]:
    """Make one try for each pair in which b fixes an entry that a does not."""
    runner = job.runner
    assert isinstance(runner, CompiledRunner)
    last_run = job.budget.used + _SHARE_OF_RUNS * job.budget.planned
    for seed in itertools.islice(job.domain._seeds(runner.hints), _MOST_SEEDS):
        for pair in (seed, seed.reversed()):
            programs = runner.matching_programs(pair) if job.domain._are_neighbours(pair) else None
            if job.budget.is_late(0.2) or job.budget.used > last_run:
                return
            if programs is None or movable_sites(programs[0]) != movable_sites(programs[1]):
                continue
            on_a, on_b = map(fixed_entries, programs, pair)
            for row in 1 + np.flatnonzero(on_b & ~on_a)[:1]:
                job.note_pair(pair)
                job.spend(1)
                yield _lead(job, pair, _other_than(int(row), runner.run(pair.b, 0, 1)), programs[0])


def _other_than(row: int, on_b: np.ndarray) -> Event:
    """Make the event that the entry is a finite number other than its value on b."""
    value = on_b[row][np.isfinite(on_b[row])]
    axis = Axis.around(Entry(row), _APART, value, value)
    cells = np.setdiff1d(np.arange(1, axis.bin_count - 2), axis.bins(on_b))
    return Event((axis,), cells[:, None], np.ones(cells.size))


def _weigher(job: Job, dataset: Dataset, event: Event) -> Callable[..., np.ndarray]:
    """Return a function from a shift and a seed to each run's weight, or 0 outside the event."""
    assert isinstance(job.runner, CompiledRunner)
    program = job.runner.program(dataset)
    assert isinstance(program, Program)
    moved = shifted_sampler(program, dataset, _BATCH)

    def weigh(shift: Shift, seed: int) -> np.ndarray:
        job.spend(2 * _BATCH)
        entries, weights = moved(shift, seed)
        is_inside = event.cell_of(np.vstack([np.zeros(_BATCH), entries])) < len(event.cells)
        # A run with no weight left still shows the search the event. Rounding adds far more.
        return np.where(is_inside, np.maximum(weights, 1e-300), 0.0)

    return weigh


def _lead(job: Job, pair: Pair, event: Event, program: Program) -> _Lead | None:
    weigh = partial(_weigher(job, pair.a, event), seed=job.fresh_seed())
    ways = itertools.product(movable_sites(program), (1, -1))
    shift = next(filter(None, (_least_shift(weigh, site, sign) for site, sign in ways)), None)
    return None if shift is None else _Lead(float(weigh(shift).mean()), pair, event, shift)


def _least_shift(weigh: Callable[[Shift], np.ndarray], site: Site, sign: int) -> Shift | None:
    """Find the smallest shift of the fewest draws of a site that makes the event common."""

    def shift(draws: np.ndarray, power: float) -> Shift:
        moves = np.isin(np.arange(site.size), draws) * sign * 2.0**power
        return {site.label: moves.reshape(site.stacked_shape)}

    def happens(draws: np.ndarray, power: float) -> bool:
        return bool(np.mean(weigh(shift(draws, power)) > 0) > _LEAST_HITS)

    # Draws that are subtracted from each other cancel if all of them move.
    every, low, high = np.arange(site.size), -24.0, 40.0
    starts = [every, *np.array_split(every, 2), every[::2], every[1::2]][: 1 + 4 * (site.size > 1)]
    draws = next((start for start in starts if happens(start, high)), None)
    if draws is None:
        return None
    while draws.size > 1:
        fewer = next((half for half in np.array_split(draws, 2) if happens(half, high)), None)
        if fewer is None:
            break
        draws = fewer
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if happens(draws, middle) else (middle, high)
    return shift(draws, high)
