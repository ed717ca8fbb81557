"""Estimates the loss of many pairs, for a posterior with continuous latents.

Each pair's loss is computed with its own ratio of normalisers, in one direction unless both are
asked for. The normalisers would cancel in the sum of the two directions, but that sum equals the
generalization gap by algebra, so it would be no independent measurement.
"""

import math
from collections import Counter
from typing import Any

import numpy as np

from auditor.average.estimators import Estimator, LossQuery, PairBatch
from auditor.average.posteriors import Posteriors
from auditor.errors import Inconclusive
from auditor.job import Job
from auditor.posterior import divergences
from auditor.posterior.density import Density
from auditor.posterior.divergences import LEAST_NODES
from auditor.posterior.extremes import GROWING, HUGE, VAST
from auditor.posterior.nodes import (
    UNSEEN_MODES,
    Nodes,
    effective_size,
    log_ratios,
    reweighted,
    typical_rounding,
)
from auditor.posterior.pairing import HIDDEN, Paired, carried, paired
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import Claim, PureDP
from auditor.spec.datasets import Dataset, Pair, columns, split_public, take
from auditor.spec.relaxations import PopulationClaim
from auditor.stats.intervals import Bounds

_LEAST_PASSING_ESS = 40
# A neighbour whose weights keep less of the effective sample gets nodes of its own.
_LEAST_OVERLAP = 0.3
_MOST_KEPT = 2**24


class PosteriorEstimator(Estimator):
    """This integrates each base dataset's posterior, and reweights it for close neighbours."""

    method, guarantee = "posterior", "asymptotic"
    is_thread_safe = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert isinstance(job.runner, PosteriorRunner)
        self._runner, self._posteriors = job.runner, Posteriors(job)
        self._channel = channel = job.runner.channel(job.domain._typical())
        integrator, density = self._posteriors.integrator, self._posteriors.integrator.density
        self.batch, self._nodes = integrator.batch, integrator.quick_runs
        self._rounding: float | None = None
        is_costly = integrator.name == "nuts" or density.model.effort > 1
        self._is_worth_keeping = is_costly and isinstance(job.stated_claim, PopulationClaim)
        self._changes_many = density.model.effort > 1 and density.by_record is not None
        self.neighbours = 16 if is_costly or channel else 4
        evaluations = 1.5 * (2 if self._changes_many else self.neighbours) * self._nodes
        work = channel.dataset_work + self.neighbours * channel.pair_work if channel else 0
        self.affordable = self._posteriors.affordable(evaluations, work)
        if channel:
            self.batch = min(self.batch, 32)
            self.is_biased_low = bool(channel.notes) or not job.claim._is_mean
            self.notes |= dict.fromkeys(channel.notes_for(job.claim))
        elif not density.is_one_to_one:
            self.affordable, self.is_biased_low = min(self.affordable, 400), True
            self.notes[HIDDEN] = None

    @property
    def diagnostics(self) -> dict[str, Any] | None:
        return self._posteriors.diagnostics

    @property
    def fault(self) -> str | None:
        return self._posteriors.fault

    @property
    def all_notes(self) -> list[str]:
        return super().all_notes + self._posteriors.notes

    @property
    def has_enough(self) -> bool:
        return self._posteriors.has_enough

    @property
    def detectable_loss(self) -> float:
        claim, draws = self.job.claim, self._runner.setting.draws
        if self._channel:
            return self._channel.detectable_loss(claim, draws, is_careful=False)
        if self._posteriors.integrator.density.is_one_to_one:
            return math.inf
        return divergences.detectable_loss_of_cells(claim, draws, LEAST_NODES / 2 / self._nodes)

    def bias(self, mean: float) -> float:
        """Allow for noisy nodes, which raise a convex divergence by their relative variance."""
        found = self.diagnostics or {}
        share = 2 * found.get("normaliser_error", 0.0) ** 2
        share = 1 / max(found["ess"], _LEAST_PASSING_ESS) if "ess" in found else share
        return share * abs(mean) + (self._rounding or 0.0)

    def runs(self, bases: int, pairs: int) -> int:
        return bases * self._nodes + pairs

    def measure(self, batch: PairBatch, query: LossQuery, seed: int) -> Bounds:
        runner, example, rng = self._runner, batch.pair(0), np.random.default_rng(seed)
        if runner.model(example.a).structure != runner.model(example.b).structure:
            return Bounds(*np.full((3, batch.owners.size), np.inf))
        is_whole = runner.shares_values(example) and runner.density(example.a).is_one_to_one
        if not (isinstance(query.claim, PureDP) and is_whole):
            return self._integrated(batch, query, None, seed, rng)
        peaks, is_settled = self._peaks(batch, rng)
        half = np.maximum(runner.setting.draws * peaks.sum(axis=0) / 2, 0.0)
        bounds = np.array([half, half, np.full(half.size, np.inf)])
        if (rows := np.flatnonzero(~is_settled)).size:
            used, owners = np.unique(batch.owners[rows], return_inverse=True)
            rest = PairBatch(take(batch.bases, used), take(batch.others, rows), owners)
            bounds[:, rows] = self._integrated(rest, query, peaks[:, rows], seed, rng)
        return Bounds(*bounds)

    def _integrated(
        self,
        batch: PairBatch,
        query: LossQuery,
        peaks: np.ndarray | None,
        seed: int,
        rng: np.random.Generator,
    ) -> Bounds:
        runner, example = self._runner, batch.pair(0)
        self.notes[UNSEEN_MODES] = None
        # Each direction's lower bound can fail, but only the worse direction's upper bound matters.
        limits = query.pairs * (3 if query.both_ways else 2)
        rate = query.errors.spend(limits) if query.errors else None
        nodes, bounds = self._posteriors.of(batch.bases, rng), np.empty((3, batch.owners.size))
        is_kept = self._is_worth_keeping and peaks is None
        if is_kept and (len(runner.resampled) + 1) * nodes.values.size < _MOST_KEPT:
            runner.resampled[seed] = batch.bases, nodes
        if self._rounding is None:
            each_side = typical_rounding(runner.density(example.a), nodes, batch.bases)
            draws = runner.setting.draws * (self._channel.draws if self._channel else 1)
            self._rounding = 2 * draws * each_side
        has_failed = _have_failed(nodes)[batch.owners]
        step = max(1, 2**21 // nodes.values[0].size)
        for rows in np.split(
            np.arange(batch.owners.size), np.arange(step, batch.owners.size, step)
        ):
            stacks = Pair(take(batch.bases, batch.owners[rows]), take(batch.others, rows))
            for part, both in self._paired(stacks, nodes, batch.owners[rows], rng):
                directions = [both, both.reversed()] if query.both_ways else [both]
                own_peaks = [None, None] if peaks is None else peaks[:, rows[part]]
                each = [
                    self._loss(direction, peak, query.claim, rate, rng)
                    for direction, peak in zip(directions, own_peaks, strict=False)
                ]
                bounds[:, rows[part]] = np.max(each, axis=0)
                has_failed[rows[part]] |= _have_failed(both.nodes[1]) if both.nodes[1] else False
        if np.isnan(bounds[1]).any():
            too_far = "the posteriors of two neighbours are too far apart to compare"
            raise Inconclusive(self._posteriors.fault or too_far)
        lower = np.fmax(bounds[0] - self._rounding, 0.0) if rate else bounds[0]
        upper = np.where((has_failed & bool(rate)) | np.isnan(bounds[2]), np.inf, bounds[2])
        return Bounds(np.where(has_failed, 0.0, lower), bounds[1], upper)

    def _peaks(self, batch: PairBatch, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return each direction's peak log ratio, and where normalisers would add nothing."""
        example, stacks = batch.pair(0), batch.stacks
        integrator = self._runner.integrator(example.a)
        _, fit = integrator.sketch(integrator.density.targets(batch.bases), rng)
        peaks = [
            self._runner.ratio_maximiser(pair).highest(*stack, fit.take(batch.owners), rng)
            for pair, stack in ((example, stacks), (example.reversed(), stacks.reversed()))
        ]
        ratios = np.array([peak.ratio for peak in peaks])
        is_growing = peaks[0].is_growing | peaks[1].is_growing
        if (is_growing | ((ratios > VAST) & (ratios < np.inf)).any(axis=0)).any():
            self.notes[GROWING] = None
        is_huge = is_growing | (ratios > HUGE).any(axis=0)
        return ratios, is_huge | (np.abs(ratios) < 1e-6).all(axis=0)

    def _paired(
        self, stacks: Pair, bases: Nodes, owners: np.ndarray, rng: np.random.Generator
    ) -> list[tuple[np.ndarray, Paired]]:
        """Return (rows, posteriors) for the pairs that are reweighted, carried and integrated."""
        runner, found, nodes = self._runner, [], bases.take(owners)
        example = stacks.take((0, ...))
        far = np.arange(owners.size)
        if runner.shares_values(example):
            density = runner.density(example.b)
            is_layered = self._changes_many and density is runner.density(example.a)
            known = _ratios_by_layers(density, stacks, bases, owners) if is_layered else None
            laws = reweighted(nodes, log_ratios(nodes, density, stacks.b, known))
            own, other = map(effective_size, laws.flat)
            rows, far = far[other >= _LEAST_OVERLAP * own], far[~(other >= _LEAST_OVERLAP * own)]
            if rows.size:
                both = Paired(runner, stacks.take(rows), (nodes.take(rows), None), laws.take(rows))
                found.append((rows, both))
        if far.size and (arrived := carried(runner, stacks.take(far), nodes.take(far), rng)):
            found.append((far[arrived[0]], arrived[1]))
            far = np.delete(far, arrived[0])
        if far.size:
            own_stacks = stacks.take(far)
            on_b = self._posteriors.of(own_stacks.b, rng)
            found.append((far, paired(runner, own_stacks, nodes.take(far), on_b, rng)))
        return found

    def _loss(
        self,
        both: Paired,
        peaks: np.ndarray | None,
        claim: Claim,
        error_rate: float | None,
        rng: np.random.Generator,
    ) -> Bounds:
        if peaks is None or both.laws is None:
            return both.loss(claim, error_rate, rng)
        assert error_rate is not None
        offset = divergences.log_normaliser_ratio(both.laws, error_rate)
        return divergences.at_peak(peaks, offset, self._runner.setting.draws)


def _have_failed(nodes: Nodes) -> np.ndarray:
    return np.array([bool(report.failure) for report in nodes.reports])


def _ratios_by_layers(
    density: Density, stacks: Pair, bases: Nodes, owners: np.ndarray
) -> np.ndarray | None:
    """Return each pair's log ratios at its base's nodes, evaluating many neighbours at once.

    Neighbours that change different records are merged into one layer, since each record has its
    own term. This returns None unless that matches the whole density at each heaviest node.
    """

    def private(stack: Dataset) -> list[np.ndarray]:
        return columns(split_public(stack)[0])

    sides = zip(*map(private, stacks), strict=True)
    is_changed = np.any([(a != b).reshape(*a.shape[:2], -1).any(axis=2) for a, b in sides], axis=0)
    places, seen, layers = is_changed.argmax(axis=1), Counter[tuple[int, int]](), []
    for owner, place, changes in zip(owners, places, is_changed.any(axis=1), strict=True):
        seen[owner, place] += changes
        layers.append([(owner, 0), (owner, seen[owner, place] * changes)])
    keys, first, which = np.unique(
        np.reshape(layers, (-1, 2)), axis=0, return_index=True, return_inverse=True
    )
    merged, (old, new) = take(stacks.a, first // 2), which.reshape(-1, 2).T
    rows, heaviest = np.arange(owners.size), bases.log_mass.argmax(axis=1)[owners]
    for column, changed in zip(private(merged), private(stacks.b), strict=True):
        column[new, places] = changed[rows, places]
    table = density.at_records(bases.values[keys[:, 0]], merged)
    whole = density.at_values(bases.values[owners, heaviest][:, None], stacks.b)[:, 0]
    with np.errstate(invalid="ignore"):
        ratios = table[old, :, places] - table[new, :, places]
        expected = bases.log_density[owners, heaviest] - whole
    return ratios if np.allclose(ratios[rows, heaviest], expected, 0, 1e-3) else None
