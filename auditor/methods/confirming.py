"""Confirms frozen witnesses on fresh runs, in one loop that looks at their bounds as it goes.

Every bound here is a confidence sequence: it holds at all sample sizes at once. So a schedule may
share out the runs, drop a witness or stop as it likes, and no guarantee rests on it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from auditor.job import Finding, Job

NUMBERS_IN_CHUNK = 2**20


class Trial(ABC):
    """A trial is the sequential test of one frozen witness. It works in units of a few runs."""

    runs_per_unit: float
    units_per_chunk: int
    # A smaller allowance ends the confirmation.
    least_units = 4

    def chunk_for(self, units: int) -> int:
        """Choose the size of the chunks that so many units are cut into."""
        return self.units_per_chunk

    @abstractmethod
    def advance(self, chunks: Iterable[tuple[int, int]]) -> None:
        """Make and tally fresh runs, for each chunk's seed and number of units."""

    @abstractmethod
    def look(self) -> Finding:
        """Bound the loss from the runs so far."""

    def detectable_loss(self) -> float:
        """Give the highest loss that the runs so far could have shown."""
        return math.inf


@dataclass
class Standing:
    """The standing says how far a confirmation has come."""

    running: list[Trial]
    # The latest of every trial, also of those that were dropped.
    findings: dict[Trial, Finding] = field(default_factory=dict)
    runs: dict[Trial, float] = field(default_factory=dict)
    spent: int = 0
    looks: int = 0

    @property
    def leader(self) -> Trial:
        return max(self.findings, key=lambda trial: self.findings[trial].lower)


class Schedule(ABC):
    """A schedule decides how many runs come before each look, and which trials get them."""

    # Of the time that is left, after which no further runs are started.
    time_share = 1.0

    @abstractmethod
    def allowance(self, standing: Standing) -> float:
        """Give the runs that the running trials share before the next look."""

    def finding(self, standing: Standing) -> Finding:
        """Give the bound to report, with any notes on what the runs could not have shown."""
        return standing.findings[standing.leader]

    @abstractmethod
    def next_trials(self, standing: Standing, found: Finding) -> list[Trial]:
        """Choose the trials that go on. With none, the confirmation ends."""


@dataclass
class Doubling(Schedule):
    """This schedule doubles the runs at each look, until a bound is enough or they are spent."""

    first_runs: float
    most_runs: float
    is_enough: Callable[[Finding], bool] = lambda _: False
    time_share: float = 1.0

    def allowance(self, standing: Standing) -> float:
        return min(max(standing.spent, self.first_runs), self.most_runs - standing.spent)

    def next_trials(self, standing: Standing, found: Finding) -> list[Trial]:
        return [] if self.is_enough(found) else standing.running


def confirm(job: Job, trials: Sequence[Trial], schedule: Schedule) -> Iterator[Finding]:
    """Yield the bound after each look, until the schedule, the runs or the time end it."""
    standing, start = Standing(list(trials)), job.budget.used
    while running := standing.running:
        each = min(schedule.allowance(standing), job.budget.left) / len(running)
        if not all(_advance(job, trial, each, schedule.time_share) for trial in running):
            return
        standing.findings |= {trial: trial.look() for trial in running}
        standing.runs |= {trial: standing.runs.get(trial, 0.0) + each for trial in running}
        standing.spent, standing.looks = job.budget.used - start, standing.looks + 1
        found = schedule.finding(standing)
        yield found
        if job.budget.is_late(schedule.time_share):
            return
        standing.running = schedule.next_trials(standing, found)


def _advance(job: Job, trial: Trial, allowance: float, time_share: float) -> bool:
    """Spend up to this many runs. The chunks and their seeds do not depend on the threads."""
    units = int(allowance / trial.runs_per_unit)
    if units < trial.least_units:
        return False
    step = trial.chunk_for(units)

    def chunks() -> Iterator[tuple[int, int]]:
        for start in range(0, units, step):
            if start and job.budget.is_late(time_share):
                return
            size = min(step, units - start)
            job.spend(int(size * trial.runs_per_unit))
            yield job.fresh_seed(), size

    trial.advance(chunks())
    return True


def chunk_size(job: Job, numbers_per_unit: int) -> int:
    """Choose a chunk of whole batches, which fits in memory and takes little of the budget."""
    units = min(NUMBERS_IN_CHUNK // numbers_per_unit, job.budget.planned // 100, 2**17)
    return max(1, units // job.runner.batch_size) * job.runner.batch_size
