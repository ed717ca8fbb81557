"""Limits the runs and the seconds that one result may take."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from auditor.backends.runner import Runner
from auditor.errors import Inconclusive

# By default, a slow mechanism's runs are planned to fit the first limit and stopped at the second.
# With start-up and a last batch, an audit then takes under two minutes.
_PLANNED_SECONDS, _MOST_SECONDS = 60.0, 105.0
_LEAST_PLANNED_RUNS = 256
# Accounting sees far more of a slow black box than counting does, which then gets so long.
_BRIEF_SECONDS = 3.0
# A box whose runs can be coupled shows most of its loss in this share of the usual calls.
_SHARE_IF_COUPLED = 1 / 4
# Fewer seconds of a training loop's runs would show nothing of a small loss.
_LEAST_TRAINING_SECONDS = 3.0
# By default, all the parts of a result share this many runs, however cheap they are.
_MOST_SHARED_RUNS = 32_000_000
# Beside a proof, the search has this share of the usual runs and time, and is stopped at the limit.
_SHORT_RUNS, _SHORT_TIME, _SHORT_SECONDS = 1 / 8, 1 / 40, 4.0
_OVERTIME = 2
_LEAST_CUTOFF = 20.0
# A part of a comparison gets at least its share over this, since some runs go to second tries.
_SPARE = 1.25


class Budget:
    """A budget counts the runs and the time that one result has used and has left.

    Work is sized by `planned` alone, so the same seed and number of runs reproduce it.
    """

    def __init__(self, samples: int | None, seconds: float | None, *, part: float = 1.0) -> None:
        """If neither limit is given, plan the work for this `part` of the default time."""
        self.part = part
        # A budget that the user chose is spent in full.
        self.is_given = samples is not None or seconds is not None
        self.has_time_limit = seconds is not None
        self._most_runs = math.inf if samples is None else samples
        self._seconds = (
            seconds if seconds is not None else math.inf if self.is_given else _MOST_SECONDS
        )
        self._started = time.monotonic()
        self._planned_at, self._is_in_overtime, self._is_timed = 0.0, False, False
        self.used = self.planned = 0
        self.is_limited = False
        self._is_brief = False
        # The claim is proved, and the search only shows how tight that is.
        self.is_short = False

    @property
    def left(self) -> float:
        return self._most_runs - self.used

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._seconds - self.elapsed)

    def is_late(self, share: float = 1.0) -> bool:
        """Return whether this share of the time that was left at the last `plan` has passed."""
        return self.elapsed - self._planned_at > share * (self._seconds - self._planned_at)

    def is_overdue(self) -> bool:
        """Return whether the user's time limit has passed."""
        return self.has_time_limit and self.elapsed > self._seconds

    @property
    def seconds_to_cutoff(self) -> float:
        """Return the time to the hard stop: twice the user's limit, or enough to compile."""
        if self.is_short:
            return self._seconds + 1 - self.elapsed
        return (
            max(2 * self._seconds, _LEAST_CUTOFF) - self.elapsed
            if self.has_time_limit
            else math.inf
        )

    @property
    def share_spent(self) -> float:
        return min(1.0, max(self.used / self._most_runs, self.elapsed / max(self._seconds, 1e-9)))

    def require(self, runs: int, purpose: str) -> None:
        """Raise Inconclusive, naming a value of --samples that would do, if fewer runs are left."""
        if runs > self.left:
            raise Inconclusive(self.shortfall(runs, purpose))

    def shortfall(self, runs: int, purpose: str) -> str:
        enough = self._in_all(self.used + runs)
        return f"{purpose} takes {runs:,} runs: raise --samples to {enough:,}"

    def advice(self, factor: float) -> str:
        """Say how to raise the budget, for work that needs this many times what it has had."""
        if self.has_time_limit and self.is_late(0.5):
            seconds = self._in_all(factor * self.elapsed + 1)
            return f"raise --time to about {seconds:,} for each result"
        return "raise --samples or --time"

    def _in_all(self, own: float) -> int:
        """Return what the whole result needs for this part to get so much, to two digits."""
        total = max(own, 1) * (1 if self.part == 1 else _SPARE / self.part)
        unit = 10 ** max(int(math.log10(total)) - 1, 0)
        return math.ceil(total / unit) * unit

    def plan(self, runner: Runner) -> None:
        """Plan to spend the runs that are left, or the runner's default if there is no limit."""
        self._planned_at, self._is_timed = self.elapsed, False
        if not self.is_given:
            share = _SHORT_RUNS if self.is_short else 1
            self._most_runs = self.used + int(share * runner.default_runs)
        self.planned = int(self.left if math.isfinite(self.left) else runner.default_runs)

    def shorten(self, runner: Runner) -> None:
        """Plan a short search in place of the default one."""
        self.is_short, self._seconds = True, self.elapsed + _SHORT_SECONDS
        self.plan(runner)

    def plan_after_accounting(self, *, is_brief: bool) -> None:
        """Plan for what accounting has left. With no limit given, counting may be kept brief."""
        self._planned_at, self.planned = self.elapsed, int(min(self.planned, self.left))
        self._is_brief = is_brief

    @contextmanager
    def limited_to(self, runs: int) -> Iterator[None]:
        """Limit the runs for a short preliminary audit, and leave the rest to the full one."""
        most_runs = self._most_runs
        self._most_runs, self.planned, self.is_limited = self.used + runs, runs, True
        try:
            yield
        finally:
            self._most_runs, self.is_limited = most_runs, False
            self.planned = int(self.left)

    def allow_overtime(self) -> None:
        """Add a multiple of the planned runs, once, unless the user chose the budget."""
        if not (self.is_given or self.is_limited or self._is_in_overtime or self.is_short):
            self._most_runs += _OVERTIME * self.planned
            self._is_in_overtime = True

    def set_aside(self, share: float, worthwhile: int) -> int:
        """Return the runs for a separate stage that can use up to `worthwhile` of them.

        If the user limited the runs, the stage gets `share` of those that are left.
        """
        if not self.is_given:
            worthwhile = int(worthwhile * min(1.0, 3 * self.part, 1 / 2 if self.is_short else 1))
            self._most_runs = self.used + worthwhile
        elif math.isfinite(self.left):
            return int(share * self.left)
        return worthwhile

    def plan_for_speed(self, runner: Runner) -> None:
        """Time a few runs and fit the plan to the clock, at most once for each `plan`."""
        if self._is_timed:
            return
        affordable, self._is_timed = math.inf, True
        if self.has_time_limit:
            affordable = self._runs_per_second(runner) * (self._seconds - self.elapsed) / 2
        elif not self.is_given:
            seconds = self.part * _PLANNED_SECONDS
            # Replaying a training run takes several times as long as the plain runs timed here.
            if runner.is_slow_to_compile:
                seconds = max(seconds / 4, min(seconds, _LEAST_TRAINING_SECONDS))
            seconds = min(seconds, _SHORT_TIME * _PLANNED_SECONDS) if self.is_short else seconds
            speed = self._runs_per_second(runner)
            needed = runner.default_runs * (_SHARE_IF_COUPLED if runner.noise_shifts else 1)
            is_slow = speed * _PLANNED_SECONDS < needed
            affordable = speed * (
                min(seconds, _BRIEF_SECONDS) if self._is_brief and is_slow else seconds
            )
        if not self.is_given:
            self._most_runs = min(self._most_runs, self.used + int(self.part * _MOST_SHARED_RUNS))
        if affordable < self.left and not self.is_given:
            # Rounding to a power of two keeps small changes of speed from changing the result.
            self._most_runs = self.used + 2 ** int(math.log2(max(affordable, _LEAST_PLANNED_RUNS)))
        self.planned = int(min(self.left, max(affordable, _LEAST_PLANNED_RUNS)))

    def _runs_per_second(self, runner: Runner) -> float:
        runs, dataset = max(runner.batch_size, 4), runner.setting.domain._typical()
        if self.left < 100 * runs or not runner.can_run(dataset):
            return 1e6
        seconds = []
        for seed in range(4):  # The first also compiles.
            seconds.append(runner.seconds_for(dataset, seed, runs))
            self.used += runs
            if seed and min(seconds) > 0.2:
                break
        # Past a few million a second, the time goes to the search and not to the runs.
        return 1 / (min(seconds) / runs + 2e-7)
