"""Estimates the loss of many pairs, for a posterior with continuous latents.

Each pair's loss is computed with its own ratio of normalisers, in one direction unless both are
asked for. The normalisers would cancel in the sum of the two directions, but that sum equals the
generalization gap by algebra, so it would be no independent measurement.
"""

import math
from typing import Any

import numpy as np

from auditor.average.estimators import Estimator, LossQuery, PairBatch
from auditor.errors import Inconclusive
from auditor.job import Job
from auditor.posterior import divergences
from auditor.posterior.divergences import LEAST_NODES
from auditor.posterior.extremes import GROWING
from auditor.posterior.gaussians import Gaussians
from auditor.posterior.nodes import (
    UNSEEN_MODES,
    IntegrationReport,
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
    """This computes batches of similar posteriors, starting each from the first batch's fit.

    The first call must finish before any other starts.
    """

    def __init__(self, job: Job) -> None:
        assert isinstance(job.runner, PosteriorRunner)
        self._job, self._runner = job, job.runner
        self.integrator = job.runner.integrator(job.domain._typical())
        self._like: Gaussians | None = None
        self._accounts: list[IntegrationReport] = []

    def affordable(self, evaluations: float) -> int:
        """Return how many posteriors the default budget allows, at `evaluations` more apiece."""
        integrator, cost = self.integrator, self.integrator.density.cost
        least = int(np.clip(400_000 // cost, 32, 160)) if integrator.name == "nuts" else 64
        return int(np.clip(_WORK // ((integrator.quick_work + evaluations) * cost), least, 60_000))

    @property
    def diagnostics(self) -> dict[str, Any] | None:
        return worst_diagnostics(self._accounts) if self._accounts else None

    def of(self, stack: Dataset, rng: np.random.Generator) -> Nodes:
        """Return each dataset's nodes, or raise Inconclusive if any fails its diagnostics."""
        example = take(stack, (0, ...))
        integrator = self._runner.integrator(example)
        is_usual = integrator is self.integrator
        nodes, fit = integrator.quick(stack, rng, self._like if is_usual else None)
        if self._like is None and is_usual:
            self._like = fit
            self._job.posteriors[id(example)] = example, nodes.take(np.array([0]))
        self._accounts.append(IntegrationReport(diagnostics=worst_diagnostics(nodes.reports)))
        if failure := next(filter(None, (account.failure for account in nodes.reports)), None):
            raise Inconclusive(f"on one of the datasets, {failure}")
        return nodes


class PosteriorEstimator(Estimator):
    """This integrates each base dataset's posterior, and reweights it for close neighbours."""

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
        if not integrator.density.is_one_to_one:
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
        if self._posteriors.integrator.density.is_one_to_one:
            return math.inf
        return divergences.detectable_loss_of_cells(
            self.job.claim, self._runner.setting.draws, LEAST_NODES / 2 / self._nodes
        )

    def bias(self, mean: float) -> float:
        """Allow for noisy nodes, which raise a convex divergence by their relative variance."""
        found = self.diagnostics or {}
        share = 1 / found["ess"] if "ess" in found else 2 * found.get("normaliser_error", 0.0) ** 2
        return share * abs(mean) + (self._rounding or 0.0)

    def runs(self, bases: int, pairs: int) -> int:
        return bases * self._nodes + pairs

    def measure(self, batch: PairBatch, query: LossQuery, seed: int) -> Bounds:
        runner, example, rng = self._runner, batch.pair(0), np.random.default_rng(seed)
        if runner.model(example.a).structure != runner.model(example.b).structure:
            return Bounds(*np.full((3, batch.owners.size), np.inf))
        peaks = None
        is_whole = runner.shares_values(example) and runner.density(example.a).is_one_to_one
        if isinstance(query.claim, PureDP) and is_whole:
            peaks, is_unbounded = self._peaks(batch, rng)
            if is_unbounded:  # Normalisers would add nothing to half the range.
                half = np.maximum(runner.setting.draws * peaks.sum(axis=0) / 2, 0.0)
                return Bounds(half, half, np.full(half.size, np.inf))
        self.notes[UNSEEN_MODES] = None
        # Each direction's lower bound can fail, but only the worse direction's upper bound matters.
        limits = query.pairs * (3 if query.both_ways else 2)
        rate = query.errors.spend(limits) if query.errors else None
        nodes, bounds = self._posteriors.of(batch.bases, rng), np.empty((3, batch.owners.size))
        if self._rounding is None:
            each_side = typical_rounding(runner.density(example.a), nodes, batch.bases)
            self._rounding = 2 * runner.setting.draws * each_side
        step = max(1, 2**21 // nodes.values[0].size)
        for rows in np.split(
            np.arange(batch.owners.size), np.arange(step, batch.owners.size, step)
        ):
            stacks = Pair(take(batch.bases, batch.owners[rows]), take(batch.others, rows))
            for part, both in self._paired(stacks, nodes.take(batch.owners[rows]), rng):
                directions = [both, both.reversed()] if query.both_ways else [both]
                own_peaks = [None, None] if peaks is None else peaks[:, rows[part]]
                each = [
                    self._loss(direction, peak, query.claim, rate)
                    for direction, peak in zip(directions, own_peaks, strict=False)
                ]
                bounds[:, rows[part]] = np.max(each, axis=0)
        if np.isnan(bounds[1]).any():
            raise Inconclusive("the posteriors of two neighbours are too far apart to compare")
        return Bounds(
            np.fmax(bounds[0] - self._rounding, 0.0),
            bounds[1],
            np.nan_to_num(bounds[2], nan=np.inf, posinf=np.inf),
        )

    def _peaks(self, batch: PairBatch, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
        """Return each direction's peak log ratio, and whether all differing pairs are unbounded."""
        example, stacks = batch.pair(0), batch.stacks
        integrator = self._runner.integrator(example.a)
        _, fit = integrator.sketch(integrator.density.targets(batch.bases), rng)
        peaks = [
            self._runner.ratio_maximiser(pair).highest(*stack, fit.take(batch.owners), rng)
            for pair, stack in ((example, stacks), (example.reversed(), stacks.reversed()))
        ]
        ratios = np.array([peak.ratio for peak in peaks])
        is_growing = peaks[0].is_growing | peaks[1].is_growing
        if is_growing.any():
            self.notes[GROWING] = None
        is_unbounded = is_growing | (ratios == np.inf).any(axis=0)
        return ratios, bool(
            is_unbounded.any() and (is_unbounded | (np.abs(ratios) < 1e-6).all(axis=0)).all()
        )

    def _paired(
        self, stacks: Pair, nodes: Nodes, rng: np.random.Generator
    ) -> list[tuple[np.ndarray, Paired]]:
        """Return (rows, posteriors) for the pairs that reweighting suits, and for the others."""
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
        if not (both.laws and both.is_one_to_one):
            return both.on_cells(claim, error_rate)
        if peaks is None:
            bounds = divergences.on_nodes(both.laws, claim, draws, error_rate)
            return bounds if error_rate else bounds._replace(upper=bounds.estimate)
        assert error_rate is not None
        offset = divergences.log_normaliser_ratio(both.laws, error_rate)
        return divergences.at_peak(peaks, offset, draws)
