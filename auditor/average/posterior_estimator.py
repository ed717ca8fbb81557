"""The meter for a posterior with continuous latents.

Every pair's loss is computed with its own ratio of normalisers, in one direction unless both are
asked for. The sum of the two directions would cancel them, and be the gap by algebra.
"""

import math
from typing import Any

import numpy as np

from auditor.average.estimators import Estimator, PairBatch, Request
from auditor.errors import Inconclusive
from auditor.job import Job
from auditor.posterior import divergences
from auditor.posterior.divergences import LEAST_NODES
from auditor.posterior.extremes import GROWING
from auditor.posterior.gaussians import Gaussians
from auditor.posterior.nodes import (
    UNSEEN_MODES,
    Account,
    Nodes,
    effective_size,
    log_ratios,
    reweighted,
    typical_rounding,
    worst_diagnostics,
)
from auditor.posterior.pairing import Paired, paired
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import Claim, PureDP
from auditor.spec.datasets import Dataset, Pair, length, take
from auditor.stats.intervals import Bounds

_WORK = 2_500_000_000
# A neighbour whose weights keep less of the effective sample gets nodes of its own.
_LEAST_OVERLAP = 0.3


class Posteriors:
    """Computes batches of similar posteriors. The first batch must come alone."""

    def __init__(self, job: Job) -> None:
        assert isinstance(job.runner, PosteriorRunner)
        self._job, self._runner = job, job.runner
        self.integrator = job.runner.integrator(job.domain._typical())
        self._like: Gaussians | None = None
        self._accounts: list[Account] = []

    def affordable(self, evaluations: float) -> int:
        """How many, with this much more work for each. Chains are few, so they get a floor."""
        integrator, cost = self.integrator, self.integrator.density.cost
        least = int(np.clip(400_000 // cost, 32, 160)) if integrator.name == "nuts" else 64
        return int(np.clip(_WORK // ((integrator.quick_work + evaluations) * cost), least, 60_000))

    @property
    def diagnostics(self) -> dict[str, Any] | None:
        return worst_diagnostics(self._accounts) if self._accounts else None

    def of(self, stack: Dataset, rng: np.random.Generator) -> Nodes:
        example = take(stack, (0, ...))
        integrator = self._runner.integrator(example)
        is_usual = integrator is self.integrator
        nodes, fit = integrator.quick(stack, rng, self._like if is_usual else None)
        if self._like is None and is_usual:
            self._like = fit
            self._job.posteriors[id(example)] = example, nodes.take(np.array([0]))
        self._accounts.append(Account(diagnostics=worst_diagnostics(nodes.accounts)))
        if trouble := next(filter(None, (account.trouble for account in nodes.accounts)), None):
            raise Inconclusive(f"on one of the datasets, {trouble}")
        return nodes


class PosteriorEstimator(Estimator):
    method, guarantee = "posterior", "asymptotic"
    is_thread_safe = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert isinstance(job.runner, PosteriorRunner)
        self._runner, self._posteriors = job.runner, Posteriors(job)
        integrator = self._posteriors.integrator
        self.batch, self._nodes = integrator.batch, integrator.quick_runs
        self._rounding: float | None = None
        self.neighbours = 16 if integrator.name == "nuts" else 4
        self.affordable = self._posteriors.affordable(1.5 * self.neighbours * self._nodes)
        if not integrator.density.is_whole:
            self.affordable = min(self.affordable, 400)
            self.notes[
                "the release does not determine every latent, or it reads the data, so each pair's "
                "loss was bounded through a partition: estimates are low, with no upper bound"
            ] = None

    @property
    def diagnostics(self) -> dict[str, Any] | None:
        return self._posteriors.diagnostics

    @property
    def detectable_loss(self) -> float:
        if self._posteriors.integrator.density.is_whole:
            return math.inf
        return divergences.detectable_loss_of_cells(
            self.job.claim, self._runner.setting.draws, LEAST_NODES / 2 / self._nodes
        )

    def bias(self, mean: float) -> float:
        """A divergence is convex, so noisy nodes raise it by about their relative variance."""
        found = self.diagnostics or {}
        share = 1 / found["ess"] if "ess" in found else 2 * found.get("normaliser_error", 0.0) ** 2
        return share * abs(mean) + (self._rounding or 0.0)

    def runs(self, centres: int, pairs: int) -> int:
        return centres * self._nodes + pairs

    def measure(self, stars: PairBatch, request: Request, seed: int) -> Bounds:
        runner, example, rng = self._runner, stars.pair(0), np.random.default_rng(seed)
        if runner.model(example.a).structure != runner.model(example.b).structure:
            return Bounds(*np.full((3, stars.owners.size), np.inf))
        peaks = None
        is_whole = runner.shares_values(example) and runner.density(example.a).is_whole
        if isinstance(request.claim, PureDP) and is_whole:
            peaks, is_endless = self._peaks(stars, rng)
            if is_endless:  # Normalisers would add nothing to half the range.
                half = np.maximum(runner.setting.draws * peaks.sum(axis=0) / 2, 0.0)
                return Bounds(half, half, np.full(half.size, np.inf))
        self.notes[UNSEEN_MODES] = None
        # Each way has a lower bound, and only the worse way's upper one can fail the pair's.
        limits = request.pairs * (2 + request.both_ways)
        rate = request.errors.spend(limits) if request.errors else None
        nodes, bounds = self._posteriors.of(stars.centres, rng), np.empty((3, stars.owners.size))
        if self._rounding is None:
            each_side = typical_rounding(runner.density(example.a), nodes, stars.centres)
            self._rounding = 2 * runner.setting.draws * each_side
        step = max(1, 2**21 // nodes.values[0].size)
        for rows in np.split(
            np.arange(stars.owners.size), np.arange(step, stars.owners.size, step)
        ):
            stacks = Pair(take(stars.centres, stars.owners[rows]), take(stars.others, rows))
            for part, both in self._paired(stacks, nodes.take(stars.owners[rows]), rng):
                ways = [both, both.reversed()][: 1 + request.both_ways]
                tops = [None, None] if peaks is None else peaks[:, rows[part]]
                each = [
                    self._loss(way, top, request.claim, rate)
                    for way, top in zip(ways, tops, strict=False)
                ]
                bounds[:, rows[part]] = np.max(each, axis=0)
        if np.isnan(bounds[1]).any():
            raise Inconclusive("the posteriors of two neighbours are too far apart to compare")
        return Bounds(
            np.fmax(bounds[0] - self._rounding, 0.0),
            bounds[1],
            np.nan_to_num(bounds[2], nan=np.inf, posinf=np.inf),
        )

    def _peaks(self, stars: PairBatch, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
        """The highest log ratio each way, and whether it grows on every pair that differs."""
        example, stacks = stars.pair(0), stars.stacks
        integrator = self._runner.integrator(example.a)
        fit = integrator.sketch(integrator.density.targets(stars.centres), rng)[1].take(
            stars.owners
        )
        peaks = [
            self._runner.climber(pair).highest(*stack, fit, rng)
            for pair, stack in ((example, stacks), (example.reversed(), stacks.reversed()))
        ]
        ratios = np.array([peak.ratio for peak in peaks])
        is_growing = peaks[0].is_growing | peaks[1].is_growing
        if is_growing.any():
            self.notes[GROWING] = None
        is_endless = is_growing | (ratios == np.inf).any(axis=0)
        return ratios, bool(
            is_endless.any() and (is_endless | (np.abs(ratios) < 1e-6).all(axis=0)).all()
        )

    def _paired(
        self, stacks: Pair, nodes: Nodes, rng: np.random.Generator
    ) -> list[tuple[np.ndarray, Paired]]:
        """Some rows of the pairs, and their laws."""
        runner, found = self._runner, []
        example = stacks.take((0, ...))
        is_far = np.ones(length(stacks.a), bool)
        if runner.shares_values(example):
            laws = reweighted(nodes, log_ratios(nodes, runner.density(example.b), stacks.b))
            own, other = map(effective_size, laws.flat)
            is_far = ~(other >= _LEAST_OVERLAP * own)
            if (rows := np.flatnonzero(~is_far)).size:
                both = Paired(runner, stacks.take(rows), (nodes.take(rows), None), laws.take(rows))
                found.append((rows, both))
        if (rows := np.flatnonzero(is_far)).size:
            far = stacks.take(rows)
            on_b = self._posteriors.of(far.b, rng)
            found.append((rows, paired(runner, far, nodes.take(rows), on_b, rng)))
        return found

    def _loss(
        self, both: Paired, peaks: np.ndarray | None, claim: Claim, error_rate: float | None
    ) -> Bounds:
        draws = self._runner.setting.draws
        if not (both.laws and both.is_whole):
            return both.on_cells(claim, error_rate)
        if peaks is None:
            bounds = divergences.on_nodes(both.laws, claim, draws, error_rate)
            return bounds if error_rate else bounds._replace(upper=bounds.estimate)
        assert error_rate is not None
        offset = divergences.log_normaliser_ratio(both.laws, error_rate)
        return divergences.at_peak(peaks, offset, draws)
