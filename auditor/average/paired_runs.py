"""Runs both datasets of many pairs on the same noise, for any kind of mechanism."""

from functools import partial
from typing import NamedTuple

import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.runner import Runner, run_pairs
from auditor.job import Job
from auditor.program.ir import Program
from auditor.program.noise import draw_noise
from auditor.program.survey import cost_of
from auditor.spec.datasets import Pair, concatenate, length, numbers_in, take

# By default, one figure about typical pairs takes at most so many runs, and so much arithmetic.
_MOST_RUNS, _MOST_WORK = 2_000_000, 2_000_000_000
_MOST_COMPILED_PAIRS = 200_000
# Each pair costs four calls in Python. A call that runs a batch must trace the model first.
_MOST_CALLED_PAIRS, _MOST_BATCHED_PAIRS = 20_000, 400
_PAIRS_IN_A_REQUEST = 128
_NUMBERS_IN_A_BATCH = 2**21


class PairedRuns(NamedTuple):
    """These are runs on a stack of pairs. Both arrays hold releases by (row, side, pair, run).

    The two sides of a pair have the same noise in each run, unless a black box brings its own.
    """

    pairs: Pair
    # Every pair gets the same noise for its pilot runs, so they describe the pair and not its luck.
    pilots: np.ndarray
    # Their noise is independent of the pilots', and of that of any other pair.
    fresh: np.ndarray


class PairRunner:
    """A pair runner makes paired runs, and knows how many the budget allows."""

    def __init__(self, job: Job, most_pilots: int) -> None:
        self._job, runner = job, job.runner
        self._pilot_seed, self.most_pilots = job.fresh_seed(), most_pilots
        self._dataset_numbers = numbers_in(job.domain._typical())
        self._program = runner.typical_program if isinstance(runner, CompiledRunner) else None
        if self._program:
            work = cost_of(self._program).per_dataset + 10 * self._dataset_numbers
            self.most_pairs = int(np.clip(_MOST_WORK // (2 * work), 256, _MOST_COMPILED_PAIRS))
        else:
            self.most_pairs = _MOST_CALLED_PAIRS if runner.batch_size == 1 else _MOST_BATCHED_PAIRS

    def batch_for(self, runs: int) -> int:
        """Return how many pairs to take at once, if each dataset gets this many runs."""
        runner = self._job.runner
        held = cost_of(self._program).held if self._program else runner.widest_structure.rows
        fitting = _NUMBERS_IN_A_BATCH // (2 * (runs * held + self._dataset_numbers))
        return int(np.clip(fitting, 1, min(2048, self.most_pairs // 8)))

    def run(self, pairs: Pair, pilots: int, draws: int) -> PairedRuns:
        """Make `pilots` pilot runs and `draws` fresh runs on every dataset, and charge for them."""
        job, count = self._job, length(pairs.a)
        job.pairs_tried += count
        job.sizes_tried.update(map(length, pairs.take((0, ...))))
        job.spend(2 * count * (pilots + draws))
        program = self._program and self._program_of(pairs)
        if program:
            drawn = self._compiled(program, pairs, pilots, draws)
        else:
            drawn = self._called(pairs, pilots, draws)
        return PairedRuns(pairs, drawn[..., :pilots], drawn[..., pilots:])

    def _program_of(self, pairs: Pair) -> Program | None:
        runner = self._job.runner
        assert isinstance(runner, CompiledRunner)
        on_a, on_b = (runner.traced(take(stack, (0, ...))) for stack in pairs)
        return on_a if isinstance(on_a, Program) and on_a == on_b else None

    def _compiled(self, program: Program, pairs: Pair, pilots: int, draws: int) -> np.ndarray:
        runner, count = self._job.runner, length(pairs.a)
        assert isinstance(runner, CompiledRunner)
        # The first pilots are the same runs, however many are asked for.
        common = draw_noise(program, self._pilot_seed, 0, self.most_pilots)[:, :pilots]
        fresh = draw_noise(program, self._job.fresh_seed(), 0, count * draws)
        noise = np.empty((2, count, len(fresh), pilots + draws))
        noise[..., :pilots] = common
        noise[..., pilots:] = fresh.reshape(len(fresh), count, draws).swapaxes(0, 1)
        blocks = noise.reshape(2 * count, *noise.shape[2:])
        drawn = runner.run_stack(program, concatenate(*pairs), blocks)
        return drawn.reshape(len(drawn), 2, count, -1)

    def _called(self, pairs: Pair, pilots: int, draws: int) -> np.ndarray:
        job, count = self._job, length(pairs.a)
        seeds = job.rng.integers(2**62, size=count)
        orders = [(np.full(count, self._pilot_seed), pilots), (seeds, draws)]
        step = _PAIRS_IN_A_REQUEST
        chunks = [(start, min(step, count - start)) for start in range(0, count, step)]
        parts = list(job.runner.summaries(partial(run_pairs, pairs, orders), chunks, 1))
        rows = max(map(len, parts))
        return np.concatenate([with_rows(part, rows) for part in parts], axis=2)


def with_rows(releases: np.ndarray, rows: int) -> np.ndarray:
    """Pad releases with rows of NaN, until they have at least this many."""
    if len(releases) >= rows:
        return releases
    return np.concatenate([releases, np.full((rows - len(releases), *releases.shape[1:]), np.nan)])


def planned_runs(job: Job) -> int:
    """Plan the runs for one figure about typical pairs. A budget that was given is used in full."""
    budget, runner = job.budget, job.runner
    # A compiled model's cost is counted, and so its figures do not depend on the machine's speed.
    if budget.has_time_limit or runner.typical_program is None:
        budget.plan_for_speed(runner)
    planned = min(budget.planned, budget.left)
    return int(planned if budget.is_given else min(planned, _worthwhile_runs(runner)))


def _worthwhile_runs(runner: Runner) -> int:
    if runner.typical_program is None:
        return _MOST_RUNS
    return int(np.clip(_MOST_WORK // cost_of(runner.typical_program).per_run, 4000, _MOST_RUNS))
