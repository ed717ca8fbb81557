"""Plain runs of the user's function: never compiled as a whole, and with NumPyro's own samplers."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from auditor.job import Job
from auditor.runtime.compiled import CompiledRunner
from auditor.runtime.plain import BatchedRunner, LoopedRunner
from auditor.runtime.program import Program
from auditor.runtime.runner import Runner
from auditor.runtime.survey import cost_of
from auditor.runtime.tracing import NotTraceable
from auditor.spec.datasets import Dataset

_MOST_RUNS, _FEW_RUNS, _STEP = 2048, 128, 16
# What one batch may hold, and compute.
_NUMBERS_IN_MEMORY, _MOST_WORK = 2**23, 2**27
_SHARE_OF_CALLS, _MOST_CALLS = 0.01, 512


def share_for_checking(calls: float) -> int:
    return int(min(_SHARE_OF_CALLS * calls, _MOST_CALLS))


def black_box_runs(job: Job) -> int:
    """The calls that checking may take in all."""
    budget = job.budget
    return int(min(share_for_checking(budget.used), budget.left if budget.is_given else math.inf))


def in_one_batch(runner: Runner, dataset: Dataset, seed: int) -> np.ndarray | None:
    """Runs under `vmap`, on concrete data. None if that is how the audit ran, or it cannot be."""
    if not isinstance(runner, CompiledRunner):
        return None
    program, plain = runner.traced(dataset), BatchedRunner(runner.setting)
    if not isinstance(program, Program):
        return None
    cost = cost_of(program)
    fitting = min(_MOST_RUNS, _NUMBERS_IN_MEMORY // cost.held, _MOST_WORK // cost.per_run)
    # A power of two, so that audits share the operations that JAX has compiled.
    plain.batch_size = 2 ** int(math.log2(max(fitting, 1)))
    if program.has_cached_site:
        jax.clear_caches()
    try:
        return plain.run(dataset, seed, plain.batch_size)
    except NotTraceable:
        return None


def one_by_one(
    runner: Runner, dataset: Dataset, seed: int, *, are_few: bool
) -> Iterator[np.ndarray]:
    """Single calls, a few at a time. A jitted function that draws noise would repeat it in them."""
    program = runner.traced(dataset) if isinstance(runner, CompiledRunner) else None
    if not (isinstance(program, Program) and program.has_cached_site):
        plain = LoopedRunner(runner.setting)
        for start in range(0, _FEW_RUNS if are_few else 2 * _MOST_RUNS, _STEP):
            yield plain.run(dataset, seed + start, _STEP)
