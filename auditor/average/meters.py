"""Measures the loss of many given pairs, in the best way that the mechanism allows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from auditor.backends.threads import in_order
from auditor.core.error_budget import ErrorBudget
from auditor.job import Job
from auditor.spec.claims import Claim
from auditor.spec.datasets import Dataset, Pair, length, take
from auditor.stats.intervals import Bounds


class PairBatch(NamedTuple):
    """Pairs that share their first datasets: pair k is `centres[owners[k]]` against `others[k]`."""

    centres: Dataset
    others: Dataset
    owners: np.ndarray

    @property
    def stacks(self) -> Pair:
        return Pair(take(self.centres, self.owners), self.others)

    def pair(self, number: int) -> Pair:
        return Pair(
            take(self.centres, (self.owners[number], ...)), take(self.others, (number, ...))
        )


class Request(NamedTuple):
    claim: Claim
    both_ways: bool
    # So many pairs share this equally. With None, an asymptotic meter gives estimates alone.
    errors: ErrorBudget | None = None
    pairs: int = 1

    def part(self, pairs: int) -> "Request":
        """Set aside the share of so many of the pairs."""
        errors = self.errors and self.errors.take(pairs / self.pairs, "some pairs")
        return self._replace(errors=errors, pairs=pairs)


class Meter(ABC):
    """It may raise NotApplicable on any batch, and the next meter then starts afresh."""

    method: str
    # Of each pair's `lower`.
    guarantee: str
    # Centres in one call, centres in all when no budget is given, and the useful pairs for each.
    batch: int
    affordable: int
    neighbours = 1
    is_thread_safe = False

    def __init__(self, job: Job) -> None:
        self.job = job
        self.notes: dict[str, None] = {}

    @property
    def diagnostics(self) -> dict[str, Any] | None:
        return None

    def expect(self, pairs: int) -> None:
        """Told how many pairs are wanted, where that is not the meter's choice."""
        return

    @property
    def reach(self) -> float:
        """The highest loss that the work on one pair could have shown."""
        return math.inf

    def bias(self, mean: float) -> float:
        """How far the mean of its estimates may be off, however many there are."""
        return 0.0

    def typical(self, bounds: Bounds) -> np.ndarray:
        """The losses whose spread is reported."""
        return bounds.estimate

    @abstractmethod
    def runs(self, centres: int, pairs: int) -> int: ...

    @abstractmethod
    def measure(self, stars: PairBatch, request: Request, seed: int) -> Bounds:
        """For each pair. It does not count its runs."""

    def centres_within_budget(self, neighbours: int) -> int:
        """A budget that the user chose is spent in full, unless that would fill the memory."""
        budget = self.job.budget
        most = 1_000_000 // neighbours if budget.is_given else self.affordable
        return int(min(most, budget.left / self.runs(1, neighbours)))

    def measure_all(self, batches: Iterable[PairBatch], request: Request) -> Bounds:
        """Until the batches or the budget run out."""
        job = self.job

        def tasks() -> Iterator[tuple[PairBatch, Request, int]]:
            for stars in batches:
                runs = self.runs(length(stars.centres), stars.owners.size)
                if runs > job.budget.left or (job.pairs_tried and job.budget.is_late()):
                    return
                job.pairs_tried += stars.owners.size
                job.sizes_tried.update(length(dataset) for dataset in stars.pair(0))
                job.spend(runs)
                yield stars, request.part(stars.owners.size), job.fresh_seed()

        found = list(in_order(self.measure, tasks(), job.jobs if self.is_thread_safe else 1))
        return Bounds(*(np.concatenate([[], *(each[side] for each in found)]) for side in range(3)))
