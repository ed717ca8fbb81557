"""Computes the posteriors of many datasets, and keeps count of their cost and their failures."""

import time
from typing import Any

import numpy as np

from auditor.errors import Inconclusive
from auditor.job import Job
from auditor.posterior.nodes import (
    IntegrationReport,
    Nodes,
    caveats,
    worst_diagnostics,
)
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.datasets import Dataset, take

_WORK = 2_500_000_000
# By default, a whole comparison's averages stop after so many CPU seconds, and each within these.
_CPU_SECONDS, _CPU_SECONDS_OF_A_PART = 120, (20, 60)
_LEAST_DATASETS = 32
# The chains may fail on this share of the datasets.
_MOST_FAILING = 0.1


class Posteriors:
    """This computes batches of similar posteriors, starting each from the first batch's fit.

    The first call must finish before any other starts.
    """

    def __init__(self, job: Job) -> None:
        assert isinstance(job.runner, PosteriorRunner)
        self._job, self._runner = job, job.runner
        self.integrator = job.runner.integrator(job.domain._typical())
        self._like: Any = None
        self._reports: list[IntegrationReport] = []
        self._has_hopeless = False
        self._started = time.process_time()

    def affordable(self, evaluations: float, work: float = 0.0) -> int:
        """Return how many posteriors the default budget allows, with this much more for each."""
        integrator, cost = self.integrator, self.integrator.density.cost
        least = int(np.clip(400_000 // cost, 32, 160)) if integrator.name == "nuts" else 160
        each = (integrator.quick_work + evaluations) * cost + work
        share = min(2 * self._job.budget.part, 1.0) if integrator.name == "nuts" else 1.0
        return int(np.clip(share * _WORK // each, least, 60_000))

    @property
    def has_enough(self) -> bool:
        """Return whether the default time is used up, or too many chains have failed to go on."""
        count, budget = len(self._reports), self._job.budget
        seconds = np.clip(budget.part * _CPU_SECONDS, *_CPU_SECONDS_OF_A_PART)
        is_late = not budget.is_given and time.process_time() - self._started > seconds
        return count >= _LEAST_DATASETS and (is_late or len(self._failures) > count / 4)

    @property
    def diagnostics(self) -> dict[str, Any] | None:
        return worst_diagnostics(self._reports) if self._reports else None

    @property
    def fault(self) -> str | None:
        """Say how the chains failed, unless that was mildly and on only a few datasets."""
        failures, count = self._failures, len(self._reports)
        if len(failures) <= _MOST_FAILING * count and not self._has_hopeless:
            return None
        return f"on {len(failures):,} of {count:,} datasets, {failures[0]}"

    @property
    def notes(self) -> list[str]:
        failed = len(self._failures)
        note = (
            f"the chains failed their diagnostics on {failed:,} of {len(self._reports):,} "
            "datasets. A lower bound on privacy loss counts those as 0, and other figures use them"
        )
        return [note] * bool(failed) + caveats(self._reports)

    @property
    def _failures(self) -> list[str]:
        return sorted(report.failure for report in self._reports if report.failure)

    def of(self, stack: Dataset, rng: np.random.Generator) -> Nodes:
        """Return each dataset's nodes, or raise Inconclusive if any gives no estimate at all."""
        example = take(stack, (0, ...))
        integrator = self._runner.integrator(example)
        is_usual = integrator is self.integrator
        nodes, learned = integrator.quick(stack, rng, self._like if is_usual else None)
        self._runner.require_one_mode(nodes.reports)
        if self._like is None and is_usual:
            self._like = learned
            self._job.posteriors[id(example)] = example, nodes.take(np.array([0]))
        return self.counted(nodes)

    def counted(self, nodes: Nodes) -> Nodes:
        """Add these posteriors' diagnostics to the others'."""
        self._reports += [report._replace(chains=None) for report in nodes.reports]
        for report in nodes.reports:
            self._has_hopeless |= report.is_hopeless
            if not report.has_estimates:
                raise Inconclusive(f"on one of the datasets, {report.failure}")
        return nodes
