"""Runs a series of audits: it prepares each case, applies the methods and gives the verdict."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Generic

import jax

from auditor.accounting.accountant import Accountant
from auditor.backends.budget import Budget
from auditor.backends.remote import BlackBoxRunner
from auditor.backends.threads import call_with_timeout
from auditor.core.counts import DELTAS
from auditor.core.error_budget import ErrorBudget
from auditor.crosscheck.witnesses import crosscheck, keeping_calls_back
from auditor.cutoff import CutOff, cut_off_after
from auditor.engine.pipeline import bound_loss
from auditor.engine.proving import (
    excuse_short_search,
    explore,
    guide_search,
    reconciled_with_search,
)
from auditor.engine.runners import RunnerCache
from auditor.engine.verdict import result_of
from auditor.errors import AuditError, Failure
from auditor.explanation.sites import keeping_runs_back, sites_of
from auditor.job import Finding, Job
from auditor.methods.floats import audit_floats
from auditor.options import Options
from auditor.proof.fields import with_proof
from auditor.proof.prover import Proof
from auditor.report.model import Fields, Outcome, Report, Result
from auditor.spec.cases import Case, Setting
from auditor.spec.datasets import Pair
from auditor.spec.loading import target_of
from auditor.spec.relaxations import PopulationClaim
from auditor.version import __version__

# Takes a result's number, and its job once there is one.
Progress = Callable[[int, Job | None], None]
# The low bits get this share of the runs, the time and the error rate.
_SHARE_FOR_FLOATS = 0.25
# A black box that takes this long on a tape is likely to import large libraries too.
_SLOW_CALL = 0.01
# An interrupted result waits this long for its curve and its plot data.
_SECONDS_FOR_FIGURES = 0.4


class Series(ABC, Generic[Outcome]):
    """A series is one run with several results. `report` works at any time, even after Ctrl-C."""

    def __init__(self, settings: Sequence[Setting], options: Options) -> None:
        self.settings, self._options, self._runners = settings, options, RunnerCache(options)
        self._progress: Progress = lambda *_: None
        # A comparison passes it a result's number, and each entry's name and first figures.
        self.on_entry: Callable[[int, str, Fields], None] = lambda *_: None
        self._errors: dict[int, AuditError] = {}
        self.error_budget = ErrorBudget(1 - options.confidence)
        # By result, a job on a posterior sampler whose draws could be saved.
        self.sampled: dict[int, Job] = {}
        # What could not be made into a setting, and so is only among the report's errors.
        self.left_out: Sequence[Failure] = ()
        self._target_of = cache(target_of)

    def run(
        self,
        progress: Progress | None = None,
        *,
        keep_going: bool,
        on_final: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Measure each setting. With `keep_going`, one that fails does not stop the rest.

        After each result or error, `on_final` gets how many of the report's results are final.
        """
        self._progress = progress or self._progress
        deadline = time.monotonic() + (self._options.time or math.inf)
        for number in range(len(self.settings)):
            self._progress(number, None)
            seconds = (deadline - time.monotonic()) / (len(self.settings) - number)
            share = self._options.error_share / len(self.settings)
            errors = self.error_budget.take(share, self.settings[number].mechanism.name)
            try:
                self._measure(number, seconds if self._options.time else None, errors)
            except AuditError as error:
                if not keep_going:
                    raise
                self._errors[number] = error
            on_final(number + 1 - len(self._errors))

    def report(self) -> Report[Outcome]:
        numbers = (number for number in range(len(self.settings)) if number not in self._errors)
        failed = {(self.settings[n].mechanism.name, str(e)) for n, e in self._errors.copy().items()}
        failed |= {(failure.name, failure.message) for failure in self.left_out}
        errors = [Fields(mechanism=name, message=message) for name, message in sorted(failed)]
        options, results = self._options, [self._traceable(number) for number in numbers]
        return Report(__version__, options.seed, options.confidence, results, errors)

    def _traceable(self, number: int) -> Outcome:
        """Return a result with what is needed to load its mechanism again."""
        setting = self.settings[number]
        named = {*self._options.overridden, *setting.mechanism.sweep}
        chosen = [name for name in setting.params if name in named]
        mechanism = setting.mechanism
        return replace(
            self._result(number),
            target=self._target_of(mechanism),
            chosen=chosen,
            description=mechanism.description,
        )

    def _keep_for_saving(self, number: int, job: Job) -> None:
        """Keep the first job that computed a posterior, for `--inference-data`."""
        earlier = self.sampled.get(number)
        is_better = earlier is None or (job.posteriors and not earlier.posteriors)
        if self._options.keeps_draws and job.runner.is_posterior and is_better:
            self.sampled[number] = job

    @abstractmethod
    def _measure(self, number: int, seconds: float | None, errors: ErrorBudget) -> None: ...

    @abstractmethod
    def _result(self, number: int) -> Outcome:
        """Return the result as far as it is known."""


class Audit(Series[Result]):
    """An audit holds each case's measured loss against its claim, as `dpaudit check` does."""

    # It searches for a pair, where a replay is given one.
    _searches = True

    def __init__(self, cases: Sequence[Case], options: Options) -> None:
        super().__init__([case.setting for case in cases], options)
        self.cases = cases
        self._results: dict[int, Result] = {}
        self._jobs: dict[int, Job] = {}
        # By result, these are a baseline's accounted pair, seed and path, and their loss today.
        self.stored_pairs: dict[int, tuple[Pair, int, bool]] = {}
        # These are the bounds that a baseline proved.
        self.stored_bounds: dict[int, float] = {}
        self.stored_losses: dict[int, float | None] = {}

    def _measure(self, number: int, seconds: float | None, errors: ErrorBudget) -> None:
        case = self.cases[number]

        def work(job: Job) -> Result:
            self._jobs[number] = job
            sites: list[Fields] = []
            accountant = self._accountant(number, job)
            with cut_off_after(job.budget.seconds_to_cutoff):
                proof = self._runners.proof(job, job.domain) if accountant else Proof()
                if accountant and self._needs_replay(number, proof, job):
                    with suppress(CutOff):
                        if self._searches:
                            explore(job)
                        self._account(number, job, accountant)
            if self._searches:
                guide_search(job, proof)
            with cut_off_after(job.budget.seconds_to_cutoff):
                with keeping_runs_back(job), keeping_calls_back(job), _unless_cut_off(job):
                    self._audit(number, job)
                with suppress(CutOff):
                    sites = sites_of(job, case.claim)
                    if accountant:
                        accountant.revisit()
            self._keep_for_saving(number, job)
            if job.budget.is_short:
                excuse_short_search(job)
            crosscheck(job)
            proof = reconciled_with_search(job, proof)
            result = result_of(case, job, is_finished=True)
            is_verified = result.verdict == "verified"
            accounting = accountant.fields(is_verified=is_verified) if accountant else None
            accounting = accounting and with_proof(accounting, proof, job.claim)
            return replace(result, sites=sites, accounting=accounting)

        run = partial(self._runners.run, case, on_progress=partial(self._progress, number))
        share = _SHARE_FOR_FLOATS * self._options.floats
        result = self._results[number] = run(
            work,
            self._budget(1 - share, seconds),
            stream=self._stream(number),
            errors=errors.take(1 - share, "the real-number mechanism"),
        )
        worst = self._jobs.pop(number).best
        if share:
            budget = self._budget(share, seconds)
            floats = run(
                partial(audit_floats, worst=worst.pair if worst else None),
                budget,
                stream=(*self._stream(number), 1),
                errors=errors.take(share, "the low bits"),
            )
            seconds = round(result.seconds + budget.elapsed, 3)
            self._results[number] = replace(result, floats=floats, seconds=seconds)

    def _accountant(self, number: int, job: Job) -> Accountant | None:
        if isinstance(self.cases[number].claim, PopulationClaim):
            return None
        return Accountant(job, self._options.seed)

    def _needs_replay(self, number: int, proof: Proof, job: Job) -> bool:
        """A proof makes replay needless, unless a baseline has a figure that it must be held to."""
        if not proof.shows(job.claim) or number in self.stored_pairs:
            return True
        self.stored_losses[number] = proof.loss if number in self.stored_bounds else None
        return (proof.loss or 0.0) > self.stored_bounds.get(number, math.inf)

    def _account(self, number: int, job: Job, accountant: Accountant) -> None:
        accountant.explore(self.stored_pairs.get(number))
        # A proof may have become looser, but a replayed loss is one that the noise does not cover.
        worst = accountant.worst if number in self.stored_bounds else None
        self.stored_losses[number] = worst.account.loss if worst else accountant.stored_loss
        is_brief = accountant.worst is not None and job.runner.setting.mechanism.is_black_box
        job.budget.plan_after_accounting(is_brief=is_brief)
        if isinstance(job.runner, BlackBoxRunner):
            is_slow = accountant.seconds_per_call > _SLOW_CALL and not job.budget.is_given
            job.runner.keep_to_one_process(is_brief and is_slow)

    def _budget(self, share: float, seconds: float | None) -> Budget:
        samples = self._options.samples
        return Budget(samples and int(share * samples), seconds and share * seconds, part=share)

    def _stream(self, number: int) -> tuple[int, ...]:
        return (number,)

    def _audit(self, number: int, job: Job) -> None:
        bound_loss(job, job.errors)

    def _result(self, number: int) -> Result:
        return self._results.get(number) or _unfinished(self.cases[number], self._jobs.get(number))


class SearchAlone(Audit):
    """This audit neither proves nor accounts, so nothing shortens or corrects its search."""

    def _accountant(self, number: int, job: Job) -> None:
        return None


@contextmanager
def _unless_cut_off(job: Job) -> Iterator[None]:
    """Handle an overrun of the time: a violation stands, and anything less is inconclusive."""
    try:
        yield
    except CutOff:
        if not job.is_refuted:
            note = "the audit did not fit in the time: raise --time, or audit a smaller instance"
            method = "posterior" if job.runner.is_posterior else "counts"
            found = job.best or Finding.of_nothing(method)
            job.best = replace(found, could_refute=False, notes=(note,))


def _unfinished(case: Case, job: Job | None) -> Result:
    """Return quickly what a job has shown so far, while another thread may still be at it."""

    def result(of: Job | None) -> Result:
        with jax.enable_x64(True):
            return result_of(case, of, is_finished=False)

    if job is None or job.best is None:
        return result(job and replace(job, best=None))
    best = job.best
    try:
        return call_with_timeout(_SECONDS_FOR_FIGURES, partial(result, replace(job, best=best)))
    except TimeoutError:
        bare = replace(best, curve=lambda: (0.0,) * len(DELTAS), distributions=lambda: None)
        return replace(result(replace(job, best=bare)), curve=[])
