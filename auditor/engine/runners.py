"""Prepares the fastest runner that each setting allows, and makes the jobs that run on it."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax
import numpy as np

from auditor.backends.budget import Budget
from auditor.backends.compiled import CompiledRunner
from auditor.backends.placement import Placement
from auditor.backends.plain import BatchedRunner, LoopedRunner
from auditor.backends.remote import BlackBoxRunner, ClusterRunner, NoAnswer
from auditor.backends.runner import Runner
from auditor.backends.threads import single_threaded_blas
from auditor.core.error_budget import ErrorBudget
from auditor.core.releases import STRUCTURE_ROW, Structure
from auditor.cutoff import CutOff
from auditor.errors import LOG, AuditError
from auditor.job import Job
from auditor.options import ONE_RUN, Options
from auditor.population import Population
from auditor.posterior.runner import NeedsChains, PosteriorRunner, summarised
from auditor.program.calling import IsPosterior
from auditor.program.ir import Program
from auditor.program.tracing import NotTraceable
from auditor.proof.prover import Proof, Prover
from auditor.spec.cases import Case, Setting
from auditor.spec.datasets import columns, length
from auditor.spec.domain import Domain

Value = TypeVar("Value")

# Each draw of a mechanism that is no posterior sampler is traced, or called, by itself.
_MOST_PLAIN_DRAWS = 200
_PROBED_PAIRS = 12
_NOTHING = "returns None"


def prepare(setting: Setting, obstacles: list[NotTraceable], placement: Placement) -> Runner:
    """Return the runner to use, given what stopped each faster one."""
    if setting.mechanism.is_black_box:
        return BlackBoxRunner(setting, placement)
    if any(column.dtype.kind == "U" for column in columns(setting.domain._typical())):
        raise AuditError(
            "a NumPyro model cannot take strings. Use whole numbers as codes, or @black_box.",
            setting.mechanism.location,
        )
    if not obstacles:
        return ClusterRunner(setting, placement) if placement.cluster else CompiledRunner(setting)
    is_batched = len(obstacles) == 1 and obstacles[0].batches
    runner = BatchedRunner(setting) if is_batched else LoopedRunner(setting)
    runner.notes[fall_back_note(obstacles[-1])] = None
    return runner


def fall_back_note(obstacle: NotTraceable) -> str:
    return (
        f"the model cannot be compiled, because {obstacle}; it fell back to plain runs, which "
        "are slower and allow only the counts method. jnp.where and cond compile"
    )


def require_output(runner: Runner, most_runs: float) -> int:
    """Refuse a mechanism that only ever raises or returns nothing, and return the runs made."""
    try:
        return _probed(runner, most_runs)
    except AuditError as error:
        if not (isinstance(runner, BlackBoxRunner) and runner.can_fall_back):
            raise
        # A notebook or a fixture may have set up a library, which a new process knows nothing of.
        runner.fall_back_in_process(f"there {error.message.partition('. ')[0]}")
        return _probed(runner, most_runs)


def _probed(runner: Runner, most_runs: float) -> int:
    domain, mechanism = runner.setting.domain, runner.setting.mechanism
    full = length(domain._typical())
    seeds = itertools.chain.from_iterable(itertools.islice(domain._seeds(()), _PROBED_PAIRS))
    datasets = (d for d in seeds if length(d) >= min(full, max(1, full - 1)) and runner.can_run(d))
    structures: list[Structure] = []
    runs = count = 0
    for dataset in datasets:
        program = runner.program(dataset) if isinstance(runner, CompiledRunner) else None
        if program is not None:
            structures.append(program.structure if isinstance(program, Program) else program)
        elif runs + 8 > most_runs:
            return runs
        else:
            # A black box may well answer None to all but a few calls.
            is_silent = mechanism.is_black_box and not any(
                structure.raised for structure in structures
            )
            count = int(min(max(8, 2 * count * is_silent), 128, most_runs - runs)) if runs else 1
            runs += count
            structures += [
                runner.structures[code]
                for code in np.unique(runner.run(dataset, runs, count)[STRUCTURE_ROW])
            ]
        if any(not structure.raised and structure.text != _NOTHING for structure in structures):
            return runs
    errors = [structure.raised.error for structure in structures if structure.raised]
    if errors and len(errors) == len(structures):
        raise errors[0]
    if not errors:
        raise AuditError(
            f"{mechanism.name} returns None{' and has no sites' * (not mechanism.is_black_box)}. "
            "Return what it releases."
            if structures
            else f"{mechanism.name} has a plate of size 0 on every dataset. Check its size.",
            mechanism.location,
        )
    return runs


class RunnerCache:
    """The cache keeps the last setting's runner only, since jobs come setting by setting."""

    def __init__(self, options: Options) -> None:
        self._options, self._placement = options, Placement(options)
        self._runner: Runner | None = None
        self._population: tuple[Setting, Population] | None = None
        self._provers: dict[tuple[Setting, type, str], Prover] = {}
        self._obstacles: list[NotTraceable] = []
        self._logged: set[tuple[str, str, str]] = set()

    def run(
        self,
        case: Case,
        work: Callable[[Job], Value],
        budget: Budget,
        *,
        stream: tuple[int, ...],
        errors: ErrorBudget,
        on_progress: Callable[[Job], None],
    ) -> Value:
        """Do the work on a new job, and start again if the model turns out not to compile."""
        options, setting, used = self._options, case.setting, budget.used
        if self._runner and self._runner.setting is not setting:
            self._runner, self._obstacles = None, []
        with jax.enable_x64(True), self._placement.spending(budget):
            while True:
                try:
                    runner = self._runner = self._runner or self._prepared(setting)
                    if isinstance(runner, PosteriorRunner):
                        runner = runner.for_claim(case.claim)
                    if not (runner.is_posterior or options.method == ONE_RUN):
                        # The runner remembers a hang, and `work` then meets it.
                        with suppress(NoAnswer):
                            probes = require_output(runner, budget.left)
                            budget.used += probes
                    budget.plan(runner)
                    rng = np.random.default_rng([options.seed, *stream])
                    jobs = options.jobs if runner.is_thread_safe else 1
                    job = Job(
                        case.claim,
                        case.claim._distance,
                        case.domain,
                        runner,
                        budget,
                        rng,
                        errors.reclaim("an attempt"),
                        options.method,
                        jobs,
                        on_progress,
                        partial(self.population, setting),
                    )
                    on_progress(job)
                    if not runner.is_posterior:
                        return work(job)
                    with single_threaded_blas():
                        return work(job)
                except NotTraceable as obstacle:  # It can show on any dataset of the search.
                    self._obstacles.append(obstacle)
                    self._runner = None
                except IsPosterior:
                    self._runner = PosteriorRunner(setting)
                except NeedsChains:  # No bound rests on the grids, so their nodes are not counted.
                    budget.used = used
                except NoAnswer as failure:
                    raise AuditError(f"{failure}.", setting.mechanism.location) from failure

    def proof(self, job: Job, domain: Domain) -> Proof:
        """Bound the loss of a job's mechanism on a domain, from one reading for all its claims."""
        key = job.runner.setting, type(job.runner), domain._relation
        if key not in self._provers:
            self._provers = {k: x for k, x in self._provers.items() if k[0] is key[0]}
            self._provers[key] = Prover(job.runner, domain)
        job.stage = "proving"
        try:
            return self._provers[key].proof(job.claim)
        except CutOff:
            return Proof(reason="the proof did not fit in the time. Raise --time")

    def population(self, setting: Setting) -> Population:
        if self._population is None or self._population[0].population is not setting.population:
            self._population = setting, Population(setting)
        return self._population[1]

    def _prepared(self, setting: Setting) -> Runner:
        if summarised(setting):  # Tracing it would run the model once for each draw.
            return PosteriorRunner(setting)
        if setting.draws > _MOST_PLAIN_DRAWS:
            self._prepared_with_one_draw(setting)
        if self._obstacles and self._options.method == ONE_RUN:
            return LoopedRunner(setting)
        if self._obstacles:
            self._log_fall_back(setting)
        return prepare(setting, self._obstacles, self._placement)

    def _log_fall_back(self, setting: Setting) -> None:
        """Tell the user before the slow runs begin, and not again for each value of a sweep."""
        mechanism = setting.mechanism
        said = mechanism.location, mechanism.name, fall_back_note(self._obstacles[-1])
        if said not in self._logged:
            self._logged.add(said)
            LOG.warning("%s: %s: %s.", *said)

    def _prepared_with_one_draw(self, setting: Setting) -> None:
        """Raise IsPosterior for a posterior sampler, and refuse so many draws of anything else."""
        require_output(prepare(replace(setting, draws=1), self._obstacles, self._placement), 8)
        raise AuditError(
            f"draws is {setting.draws:,}, and the limit is {_MOST_PLAIN_DRAWS} unless the model is "
            "a posterior sampler. Draw them in the model, inside a plate.",
            setting.mechanism.location,
        )
