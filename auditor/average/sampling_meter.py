"""The meter for any mechanism that runs: an event for each pair, confirmed on fresh runs."""

import math

import numpy as np

from auditor.average.meters import Meter, PairBatch, Request
from auditor.backends.runner import rounding_of
from auditor.core.error_budget import ErrorBudget
from auditor.job import Job
from auditor.methods.sampling import sampled_bounds
from auditor.methods.trial import BOUNDS, SampledTrial
from auditor.search.forecasts import ConfirmationPlan
from auditor.search.proposals import Sample, propose
from auditor.spec.datasets import Pair
from auditor.stats.betting import margin_in_nats
from auditor.stats.intervals import Bounds

_MOST_PAIRS = 300
_SHARE_FOR_SEARCH = 0.25


class SamplingMeter(Meter):
    guarantee = "finite_sample"
    batch = 1

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._methods = sampled_bounds(job)
        self.method = self._methods[0]
        self._reaches: list[float] = []
        job.budget.plan_for_speed(job.runner)
        self.is_thread_safe = job.runner.is_thread_safe
        # More pairs narrow the interval, and more runs raise each pair's bound.
        self.expect(int(np.clip(math.sqrt(job.budget.planned) / 5, 2, _MOST_PAIRS)))
        self.notes[
            "each pair's loss was bounded by sampling, which misses small losses: estimates are "
            "rough, and there is no upper bound"
        ] = None

    def expect(self, pairs: int) -> None:
        self.affordable = pairs
        self._runs = int(
            np.clip(
                self.job.budget.planned // pairs, 128, 2**21 // self.job.runner.widest_form.rows
            )
        )

    def centres_within_budget(self, neighbours: int) -> int:
        return min(self.affordable, super().centres_within_budget(neighbours))

    @property
    def reach(self) -> float:
        return max(self._reaches, default=0.0)

    def typical(self, bounds: Bounds) -> np.ndarray:
        return bounds.lower  # The highest of many rough estimates would be above the truth.

    def runs(self, centres: int, pairs: int) -> int:
        return pairs * self._runs

    def measure(self, stars: PairBatch, request: Request, seed: int) -> Bounds:
        assert request.errors is not None
        rng = np.random.default_rng(seed)
        shares = iter(request.errors.split(request.pairs * (1 + request.both_ways), "a pair"))
        found = []
        for pair in map(stars.pair, range(stars.owners.size)):
            ways = [pair, pair.reversed()][: 1 + request.both_ways]
            runs = self._runs // len(ways)
            each = [self._one_way(way, request, runs, next(shares), rng) for way in ways]
            found.append(np.max(each, axis=0))
        lower, estimate = np.transpose(found)
        return Bounds(lower, estimate, np.full(lower.size, np.inf))

    def _one_way(
        self, pair: Pair, request: Request, runs: int, errors: ErrorBudget, rng: np.random.Generator
    ) -> tuple[float, float]:
        """Guarantee: as `SampledTrial`, since the event is frozen before its runs."""
        job, runner = self.job.apart(), self.job.runner
        is_traced = "trace" in self._methods and runner.can_couple(pair)
        seed, later_seed = map(int, rng.integers(2**62, size=2))
        pilot = max(2, int(_SHARE_FOR_SEARCH * runs / (2 + is_traced)))
        sample = Sample.drawn(runner, pair, seed, pilot, is_traced=is_traced)
        left = runs - (2 + is_traced) * pilot
        margin = margin_in_nats(errors.rate / BOUNDS)
        plan = ConfirmationPlan(request.claim, left / 2, margin, self._methods)
        rounding = rounding_of(runner, *pair)
        proposal = propose(pair, sample, rounding, runner.widest_form, plan)[0]
        trial = SampledTrial(job, proposal, self._methods, errors)
        trial.add(trial.tallier(runner, later_seed, int(left / trial.runs_per_unit)))
        finding = trial.look()
        self._reaches.append(trial.reach())
        estimate = finding.estimate or 0.0
        return finding.lower, estimate if math.isfinite(estimate) else finding.lower
