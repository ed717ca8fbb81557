"""Runs of the user's function as it is written, with NumPyro's own samplers."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from auditor.backends.compiled import CompiledRunner
from auditor.backends.plain import BatchedRunner, LoopedRunner
from auditor.backends.runner import Runner
from auditor.core.releases import Form, as_matrix, split
from auditor.job import Job
from auditor.program.calling import run_model
from auditor.program.compiling import compiled
from auditor.program.ir import Program
from auditor.program.survey import cost_of
from auditor.program.tracing import traced_once
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, in_order

_MOST_RUNS, _FEW_RUNS, _STEP = 2048, 128, 16
# Fewer runs could not contradict any probability that is worth stating.
_LEAST_RUNS = 16
_MOST_COMPILED_SAMPLERS = 6
# What one batch may hold, and compute.
_NUMBERS_IN_MEMORY, _MOST_WORK = 2**23, 2**27
_SHARE_OF_CALLS, _MOST_CALLS = 0.01, 512


class TooLarge(Exception):
    """Too few runs are affordable to check anything."""


def share_for_checking(calls: float) -> int:
    return int(min(_SHARE_OF_CALLS * calls, _MOST_CALLS))


def black_box_runs(job: Job) -> int:
    """The calls that checking may take in all."""
    budget = job.budget
    return int(min(share_for_checking(budget.used), budget.left if budget.is_given else math.inf))


def in_one_batch(runner: Runner, dataset: Dataset, seed: int) -> np.ndarray | None:
    """Runs of the model under `vmap`. None for one that does not compile."""
    program = runner.traced(dataset) if isinstance(runner, CompiledRunner) else None
    if not isinstance(program, Program):
        return None
    cost, known = cost_of(program), _compiled_for(program, id(runner.setting.mechanism.function))
    runs = min(_MOST_RUNS, _NUMBERS_IN_MEMORY // cost.held, _MOST_WORK // cost.per_run)
    if runs < _LEAST_RUNS:
        raise TooLarge
    if max(len(program.sites), runner.setting.draws) > _MOST_COMPILED_SAMPLERS:
        return (
            None if program.has_cached_site else _step_by_step(runner.setting, dataset, seed, runs)
        )
    if not known:
        known.append(_batched(runner.setting, dataset))
    keys = np.random.default_rng(seed).integers(2**32, size=(runs, 2), dtype=np.uint32)
    form, batch = known[0]
    return as_matrix(form, jax.device_get(batch(keys, dataset)), (runs,))


def _step_by_step(setting: Setting, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
    """Without `jit`, sites of one kind share one compiled sampler."""
    plain = BatchedRunner(setting)
    plain.batch_size = runs
    return plain.run(dataset, seed, runs)


@lru_cache(maxsize=32)
def _compiled_for(program: Program, function_id: int) -> list[tuple[Form, Callable[..., Any]]]:
    """A place for what `_batched` gives, so that audits of one model compile it once."""
    return []


def _batched(setting: Setting, example: Dataset) -> tuple[Form, Callable[..., Any]]:
    forms: list[Form] = []

    def one(key: jax.Array, data: Any) -> list[jax.Array]:
        seeded = jax.random.wrap_key_data(key, impl="threefry2x32")
        form, arrays = split(run_model(setting, in_order(data, example), seeded))
        forms.append(form)
        return list(map(jnp.ravel, arrays))

    traced = traced_once(one, np.zeros(2, np.uint32), example)
    return forms[-1], compiled(jax.vmap(traced, (0, None), 1), in_haste=True)


def one_by_one(
    runner: Runner, dataset: Dataset, seed: int, *, are_few: bool
) -> Iterator[np.ndarray]:
    """Single calls, a few at a time. A jitted function that draws noise would repeat it in them."""
    program = runner.traced(dataset) if isinstance(runner, CompiledRunner) else None
    if not (isinstance(program, Program) and program.has_cached_site):
        plain = LoopedRunner(runner.setting)
        for start in range(0, _FEW_RUNS if are_few else 2 * _MOST_RUNS, _STEP):
            yield plain.run(dataset, seed + start, _STEP)
