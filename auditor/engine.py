"""Audits cases one by one: prepare, apply the methods, give the verdict."""

import math
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np

from auditor.budget import Budget
from auditor.errors import AuditError
from auditor.job import Job
from auditor.methods.choice import apply_methods
from auditor.options import Options
from auditor.report.model import Fields, Report, Result
from auditor.runtime.preparation import prepare, require_output
from auditor.runtime.runner import Runner
from auditor.runtime.tracing import NotTraceable
from auditor.spec.cases import Case, Setting
from auditor.verdict import result_of
from auditor.version import __version__

# Takes a case's number, and its job once there is one.
Progress = Callable[[int, Job | None], None]


class Audit:
    """One run over several cases. `report` may be called at any time, also after an interrupt."""

    def __init__(
        self, cases: Sequence[Case], options: Options, progress: Progress = lambda *_: None
    ) -> None:
        self._cases, self._options, self._progress = cases, options, progress
        self._results: dict[int, Result] = {}
        self._errors: dict[int, AuditError] = {}
        self._jobs: dict[int, Job] = {}
        self._runner: Runner | None = None

    def run(self, *, keep_going: bool) -> None:
        """With `keep_going`, a case that cannot be audited is reported and the others run."""
        deadline = time.monotonic() + (self._options.time or math.inf)
        for number, case in enumerate(self._cases):
            self._progress(number, None)
            seconds = (deadline - time.monotonic()) / (len(self._cases) - number)
            try:
                with jax.enable_x64(True):
                    self._audit(number, case, seconds)
            except AuditError as error:
                if not keep_going:
                    raise
                self._errors[number] = error
            else:
                self._results[number] = result_of(case, self._jobs[number], is_finished=True)
            self._jobs.pop(number, None)

    def report(self) -> Report:
        results = [
            self._results.get(number) or result_of(case, self._jobs.get(number), is_finished=False)
            for number, case in enumerate(self._cases)
            if number not in self._errors
        ]
        failed = {(self._cases[n].setting.mechanism.name, str(e)) for n, e in self._errors.items()}
        errors = [Fields(mechanism=name, message=message) for name, message in sorted(failed)]
        return Report(__version__, self._options.seed, self._options.confidence, results, errors)

    def _audit(self, number: int, case: Case, seconds: float) -> None:
        options, obstacles = self._options, list[NotTraceable]()
        budget = Budget(options.samples, seconds if options.time else None)
        while True:
            try:
                runner = self._runner_for(case.setting, obstacles)
                budget.used += require_output(runner, budget.left)
                budget.plan(runner)
                job = self._jobs[number] = Job(
                    case.claim,
                    case.setting.domain,
                    runner,
                    budget,
                    np.random.default_rng([options.seed, number]),
                    (1 - options.confidence) / len(self._cases),
                    options.jobs if runner.is_thread_safe else 1,
                    lambda job: self._progress(number, job),
                )
                return apply_methods(job, options.method)
            except NotTraceable as obstacle:  # It can show on any dataset of the search.
                obstacles.append(obstacle)

    def _runner_for(self, setting: Setting, obstacles: list[NotTraceable]) -> Runner:
        """The claims of one setting share a runner, so that its model is traced once."""
        if obstacles or self._runner is None or self._runner.setting is not setting:
            self._runner = prepare(setting, obstacles)
        return self._runner
