"""Draws a few releases on each of many datasets, for any kind of mechanism."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from auditor.average.posteriors import Posteriors
from auditor.backends.runner import Runner
from auditor.backends.single import flattened, plain_call
from auditor.core import releases
from auditor.errors import Inconclusive, NotApplicable
from auditor.job import Job
from auditor.methods.enumerators import enumerator_for
from auditor.population import Loss, width_of
from auditor.posterior.nodes import UNSEEN_MODES, Nodes, resampled
from auditor.posterior.runner import PosteriorRunner
from auditor.program.calling import run_model
from auditor.program.interpreter import compiled
from auditor.program.ir import Program
from auditor.program.noise import draw_noise, entries_from, expanded
from auditor.program.survey import cost_of
from auditor.program.tracing import traced_once
from auditor.spec.datasets import Dataset, columns, length, numbers_in, stacked, take, unstacked

# Datasets come in blocks of this many, and serve as each other's held-out records.
BLOCK = 4
REPLICATE_DRAWS = 512
# A replicate of a costly release gets as many draws as this many operations allow.
_SIMULATED_WORK = 2**17
_DEFAULT_WORK, _MOST_BLOCKS_IN_CALL = 500_000_000, 64
_CHANGES_STRUCTURE = "the release changes its shape or its text from run to run, or some runs raise"


class ReleaseSampler(ABC):
    """A release sampler draws releases as flat vectors of entries, all of one structure."""

    method = "counts"
    template: Any
    # Each dataset gives `draws` releases and costs `runs` runs. One call takes `batch` datasets,
    # and the default budget allows `affordable` of them.
    draws: int
    runs: int
    batch: int
    affordable: int

    def __init__(self, job: Job) -> None:
        self._runner = job.runner

    @property
    def diagnostics(self) -> dict[str, Any] | None:
        return None

    @property
    def notes(self) -> tuple[str, ...]:
        return ()

    @property
    def fault(self) -> str | None:
        """Say why the releases drawn so far cannot be trusted, if they cannot."""
        return None

    @property
    def has_enough(self) -> bool:
        return False

    def loss(self) -> Loss:
        return Loss(self._runner.setting, self.template)

    def known(self, most: int) -> list[tuple[Dataset, Nodes]]:
        """Return at most this many datasets from the population whose posteriors are at hand."""
        return []

    def from_nodes(self, stack: Dataset, nodes: Nodes, rng: np.random.Generator) -> np.ndarray:
        """Do as `draw` does, for datasets that are `known`."""
        raise NotImplementedError

    def replicated(self, dataset: Dataset, seed: int, count: int) -> np.ndarray:
        """Return entries by (independent replicate, draw), with noise that the seed fixes."""
        return self.entries_of(self._runner.run(dataset, seed, count))[:, None]

    def sketched(self, dataset: Dataset, seed: int, count: int) -> np.ndarray:
        """Return a cheaper `replicated` for a search, which needs no guarantee."""
        return self.replicated(dataset, seed, count)

    def entries_of(self, drawn: np.ndarray) -> np.ndarray:
        """Move the releases' entries to the last axis, and raise if a structure is unexpected."""
        blank = releases.rebuilt(self.template, np.zeros(width_of(self.template)))
        example = releases.split(blank)[0]
        if np.any(drawn[releases.STRUCTURE_ROW] != example.code):
            raise Inconclusive(_CHANGES_STRUCTURE)
        return np.moveaxis(drawn[1 : example.rows], 0, -1)

    @abstractmethod
    def draw(self, stack: Dataset, rng: np.random.Generator) -> np.ndarray:
        """Return entries by (dataset, draw), with common random numbers within each block."""


def release_sampler_for(job: Job) -> ReleaseSampler:
    """Choose the release sampler that suits the job's runner."""
    runner = job.runner
    if isinstance(runner, PosteriorRunner):
        return _EnumeratedSampler(job, runner) if runner.is_finite else _PosteriorSampler(job)
    if runner.typical_program:
        return _CompiledSampler(job, runner.typical_program)
    return _PlainSampler(job)


class _PosteriorSampler(ReleaseSampler):
    """This resamples the nodes of a posterior that has continuous latents."""

    method, draws = "posterior", 32

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert isinstance(job.runner, PosteriorRunner)
        self._job, self._posteriors = job, Posteriors(job)
        integrator = self._posteriors.integrator
        self._channel = channel = job.runner.channel(job.domain._typical())
        self.template = (channel or integrator.density.model).template
        self.runs, self.batch = integrator.quick_runs, integrator.batch
        cost = channel.cost if channel else 1
        self.draws = int(np.clip(_SIMULATED_WORK // 4 // cost, 1, self.draws))
        self._replicate_draws = int(np.clip(_SIMULATED_WORK // cost, 1, REPLICATE_DRAWS))
        work = 20 * self.draws * cost if channel else 0
        self.affordable = self._posteriors.affordable(BLOCK * self.draws, work)

    @property
    def diagnostics(self) -> dict[str, Any] | None:
        return self._posteriors.diagnostics

    @property
    def notes(self) -> tuple[str, ...]:
        return *self._posteriors.notes, UNSEEN_MODES

    @property
    def fault(self) -> str | None:
        return self._posteriors.fault

    @property
    def has_enough(self) -> bool:
        return self._posteriors.has_enough

    def known(self, most: int) -> list[tuple[Dataset, Nodes]]:
        assert isinstance(self._runner, PosteriorRunner)
        kept = [each for _, each in sorted(self._runner.resampled.items())]
        return [each for each in kept if length(each[0]) % BLOCK == 0][: most // self.batch]

    def from_nodes(self, stack: Dataset, nodes: Nodes, rng: np.random.Generator) -> np.ndarray:
        return self._drawn(stack, self._posteriors.counted(nodes), self.draws, rng, BLOCK)

    def draw(self, stack: Dataset, rng: np.random.Generator) -> np.ndarray:
        return self._drawn(stack, self._posteriors.of(stack, rng), self.draws, rng, BLOCK)

    def replicated(self, dataset: Dataset, seed: int, count: int) -> np.ndarray:
        """Integrate each replicate anew, without a fit from any other dataset."""
        stack, rng = stacked([dataset] * count), np.random.default_rng(seed)
        own, parts = Posteriors(self._job), []
        for rows in np.array_split(np.arange(count), max(count // self.batch, 1)):
            part = take(stack, rows)
            parts.append(self._drawn(part, own.of(part, rng), self._replicate_draws, rng, 1))
            if own.fault:
                raise Inconclusive(own.fault)
        return np.concatenate(parts)

    def sketched(self, dataset: Dataset, seed: int, count: int) -> np.ndarray:
        assert isinstance(self._runner, PosteriorRunner)
        stack, integrator = stacked([dataset]), self._runner.integrator(dataset)
        nodes, _ = integrator.sketch(integrator.density.targets(stack), np.random.default_rng(seed))
        if not np.isfinite(nodes.log_mass.max()):
            raise Inconclusive("the model has no posterior on the datasets that were tried")
        return self._drawn(stack, nodes, self._replicate_draws, np.random.default_rng(seed), 1)

    def _drawn(
        self, stack: Dataset, nodes: Nodes, draws: int, rng: np.random.Generator, block: int
    ) -> np.ndarray:
        assert isinstance(self._runner, PosteriorRunner)
        density = self._runner.density(take(stack, (0, ...)))
        if self._channel is None:
            places = _resampled(nodes.log_mass, draws, rng, block)
            return density.releases(np.take_along_axis(nodes.values, places[..., None], 1), stack)
        seeds = np.repeat(rng.integers(2**62, size=length(stack)), block)
        rngs = map(np.random.default_rng, seeds)
        each = zip(density.releases(nodes.values, stack), nodes.log_mass, rngs, strict=False)
        return np.array([self._channel.simulated(x, mass, draws, own) for x, mass, own in each])


class _EnumeratedSampler(ReleaseSampler):
    """This resamples the enumerated outcomes of a posterior whose latents are all discrete."""

    method, draws = "posterior", 32

    def __init__(self, job: Job, runner: PosteriorRunner) -> None:
        super().__init__(job)
        model, self._enumerator = runner.model(job.domain._typical()), enumerator_for(runner)
        self.template, self.runs = model.template, self._enumerator.count(job.domain._typical())
        self.batch = int(np.clip(2**16 // self.runs, BLOCK, 512))
        work = (10 * self.runs + BLOCK * self.draws) * model.terms.cost
        self.affordable = int(np.clip(10**9 // work, 64, 100_000))

    def draw(self, stack: Dataset, rng: np.random.Generator) -> np.ndarray:
        try:
            traces = self._enumerator.listed(stack)
        except NotApplicable as reason:
            raise Inconclusive(f"a resampled dataset has no posterior: {reason}") from reason
        places = _resampled(traces.log_mass, self.draws, rng)
        return np.take_along_axis(self.entries_of(traces.releases), places[..., None], 1)


class _CompiledSampler(ReleaseSampler):
    """This runs a traceable mechanism, vmapped over datasets and noise."""

    draws = runs = 4

    def __init__(self, job: Job, program: Program) -> None:
        super().__init__(job)
        cost, self._program = cost_of(program), program
        work = cost.per_dataset + self.draws * (
            cost.per_run + BLOCK * length(job.domain._typical())
        )
        self._blocks = int(np.clip(2**20 // work // BLOCK, 1, _MOST_BLOCKS_IN_CALL))
        self.affordable = int(np.clip(_DEFAULT_WORK // work, 256, 400_000))
        # A batch of several calls shares the cost of drawing records and of evaluating the loss.
        held = BLOCK * self.draws * (numbers_in(job.domain._typical()) + program.structure.rows)
        calls = min(2**20 // held, self.affordable // 32, 2048) // (self._blocks * BLOCK)
        self.batch = max(calls, 1) * self._blocks * BLOCK
        self.template = _template_of(job.runner)

    def draw(self, stack: Dataset, rng: np.random.Generator) -> np.ndarray:
        """Make all calls of one size, so that the model is compiled only once."""
        blocks, count = self._blocks, length(stack)
        drawn, size = [], blocks * BLOCK
        for start in range(0, count, size):
            rows = np.arange(start, start + size).reshape(blocks, BLOCK) % count
            noise = draw_noise(self._program, int(rng.integers(2**62)), 0, blocks * self.draws)
            entries = np.asarray(_block_sampler(self._program)(noise, columns(take(stack, rows))))
            drawn.append(entries.reshape(size, *entries.shape[2:]))
        return np.concatenate(drawn)[:count]


@lru_cache(maxsize=1)
def _template_of(runner: Runner) -> Any:
    """Trace the model for the form of its release, once for all the measures of a setting."""
    setting, templates = runner.setting, []

    def one(data: Any, seed: Any) -> None:
        templates.append(releases.template_of(run_model(setting, data, jax.random.key(seed))))

    traced_once(one, setting.domain._typical(), np.int64(0))
    return templates[-1]


@lru_cache(maxsize=8)
def _block_sampler(program: Program) -> Callable[..., Any]:
    """Compile (noise, datasets by block) → entries by block, dataset and draw."""

    def blocks(noise: Array, data: list[Array]) -> Array:
        rows = expanded(program, noise)
        by_block = rows.reshape(len(rows), len(data[0]), _CompiledSampler.draws)
        over_draws = jax.vmap(partial(entries_from, program), (None, 1))
        return jax.vmap(jax.vmap(over_draws, (0, None)), (0, 1))(data, by_block)

    return compiled(blocks, quick_compile=True)


class _PlainSampler(ReleaseSampler):
    """This calls the mechanism in Python, once for each dataset."""

    draws = runs = 1
    batch = 16 * BLOCK

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        job.budget.plan_for_speed(job.runner)
        self._setting, self.template = job.runner.setting, None
        self.affordable = min(job.budget.planned, 20_000) if job.runner.batch_size == 1 else 2000
        self._structure: releases.Structure | None = None

    def draw(self, stack: Dataset, rng: np.random.Generator) -> np.ndarray:
        seeds = np.repeat(rng.integers(2**62, size=length(stack) // BLOCK), BLOCK)
        runs = zip(unstacked(stack), seeds, strict=True)
        return np.array([[self._one(dataset, int(seed))] for dataset, seed in runs])

    def loss(self) -> Loss:
        if self._structure is None:
            self._one(self._setting.domain._typical(), 0)
        return super().loss()

    def _one(self, dataset: Dataset, seed: int) -> np.ndarray:
        try:
            release = plain_call(self._setting, dataset, seed)
        except Exception as error:
            raise Inconclusive(
                f"a run raised {type(error).__name__}, and that has no loss"
            ) from error
        structure, arrays = releases.split(release)
        if self._structure is None:
            self._structure, self.template = structure, releases.template_of(release)
        if structure != self._structure:
            raise Inconclusive(_CHANGES_STRUCTURE)
        return flattened(arrays)


def _resampled(
    log_mass: np.ndarray, draws: int, rng: np.random.Generator, block: int = BLOCK
) -> np.ndarray:
    """Choose indices along the last axis, with one uniform offset for the rows of each block."""
    offsets = np.repeat(rng.random(-(-len(log_mass) // block)), block)[: len(log_mass)]
    return resampled(log_mass, draws, offsets)
