"""Measures each person's exposure from the one posterior of their dataset.

Without record i the posterior is q ∝ p·exp(−lᵢ), where lᵢ is that record's log likelihood. So
KL(p‖q) = E_p lᵢ + log E_p exp(−lᵢ). Where those weights are too uneven, the draws are carried to q.
"""

import itertools
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from auditor.cutoff import require_time
from auditor.errors import NotApplicable
from auditor.job import Job
from auditor.posterior import paths
from auditor.posterior.chains import Chains, smoothed_weights
from auditor.posterior.given import Fit, nodes_from
from auditor.posterior.nodes import (
    UNSEEN_MODES,
    IntegrationReport,
    NodeMasses,
    Nodes,
    caveats,
    pooled,
    resampled,
    typical_rounding,
)
from auditor.posterior.pairing import HIDDEN, paired, release_loss
from auditor.posterior.removal import Removal
from auditor.posterior.runner import PosteriorRunner
from auditor.spec.claims import ApproxDP, KLPrivacy
from auditor.spec.datasets import Dataset, Pair, length, without_each
from auditor.stats.divergences import log_total, normalised
from auditor.stats.intervals import Bounds

_KL = KLPrivacy(0)
# The table of log likelihoods holds about this many numbers, and is read this many at a time.
_MOST_NUMBERS, _NUMBERS_AT_ONCE = 40_000_000, 2**19
_MOST_GRID_NODES = {1: 2**14, 2: 2**16, 3: 2**17}
_DRAWS_FROM_A_GRID, _LEAST_DRAWS = 4096, 1024
# Weights have no finite variance above the first Pareto k, and are of no use above the second.
_NOISY_K, _USELESS_K = 0.5, 0.7
_TAIL_PARTICLES, _LEAST_PARTICLES_EACH = 256, 16
# A particle takes about so many gradients on its way to q, and so many into both tails.
_REFIT_GRADIENTS, _TAIL_GRADIENTS = 30, 160
# Refits and tails each get this much work, in which a gradient has this overhead.
_WORK, _OVERHEAD, _LEAST_REFITS = 5_000_000_000, 1000, 4
# By default they also stop after so many CPU seconds.
_REFIT_SECONDS, _TAIL_SECONDS = 25, 10


class People(NamedTuple):
    """These are the figures of each record of one dataset."""

    bounds: Bounds
    epsilon: np.ndarray
    pareto_k: np.ndarray
    report: IntegrationReport
    notes: list[str]
    # The estimates are of the release's own loss, and not of some part of it.
    is_fair: bool


class LeaveOneOut:
    """This bounds each record's KL in one dataset, and estimates its ε.

    Guarantee: the bounds are asymptotic. They hold together if each fails at `error_rate`.
    Assumes: the nodes cover the posterior, and each q has no mode that the posterior lacks.
    Source: Gelfand, Dey and Chang (1992), with the smoothing of Vehtari, Gelman and Gabry (2017).
    """

    def __init__(self, job: Job, dataset: Dataset, fit: Fit | None, most_runs: float) -> None:
        assert isinstance(job.runner, PosteriorRunner)
        self._job, self._removal = job, Removal(job.runner, dataset)
        self._density, self._channel = self._removal.density, job.runner.channel(dataset)
        self._is_exact = self._density.is_one_to_one
        self._draws, self._size = job.runner.setting.draws, length(dataset)
        most = max(_MOST_NUMBERS // self._size, _LEAST_DRAWS)
        if fit:
            nodes = nodes_from(fit, self._density, dataset, most, job.rng)
        else:
            integrator = self._removal.integrator
            job.budget.require(integrator.least_careful_runs, "integrating the posterior")
            targets = self._density.targets(self._removal.stack)
            grid = min(most, _MOST_GRID_NODES.get(self._density.dimension, 0))
            runs = most_runs if integrator.name == "nuts" else min(most_runs, grid)
            nodes = integrator.careful(targets, job.rng, runs, job.budget.is_late)
            job.spend(nodes.runs)
            job.runner.require_one_mode(nodes.reports)
            job.posteriors[id(dataset)] = dataset, nodes
        self.report, self._notes = nodes.reports[0], self._removal.notes
        is_too_large = not (self.report.failure or nodes.are_draws) and nodes.runs > most
        self._nodes = self._as_draws(nodes) if is_too_large else nodes

    def measure(self, delta: float, error_rate: float) -> People:
        nodes, claim = self._nodes, ApproxDP(0, delta)
        self._table = self._removal.table(nodes.values[0])
        self._table[:, nodes.log_mass[0] == -np.inf] = 0.0
        self._rounding = 2 * typical_rounding(self._density, nodes, self._removal.stack)
        drawn = resampled(nodes.log_mass[0], _DRAWS_FROM_A_GRID, self._job.rng.random(()))
        figures = np.empty((7, self._size))
        for rows in self._in_chunks(np.arange(self._size), nodes.log_mass.size):
            figures[:, rows] = self._reweighted(rows, drawn, claim, error_rate)
        bounds, (epsilon, pareto_k, offsets, doubts) = figures[:3], figures[3:]
        is_lost = doubts > _USELESS_K
        is_wider = self._widen_support(drawn)
        is_lost |= is_wider
        refits = self._refitted(np.where(is_wider, 0, doubts)), self._fitted_afresh(is_wider)
        for rows, laws in itertools.chain(*refits):
            bounds[:, rows], offsets[rows] = self._of_release(laws, _KL, error_rate), laws.offset
            epsilon[rows], is_lost[rows] = self._epsilon(laws, claim), False
        if is_lost.any():
            self._notes.append(
                f"{is_lost.sum():,} of the people may lose far more, since the posterior without "
                "them could not be fitted"
            )
        bounds[2, is_lost] = np.inf
        is_blind = is_lost | (nodes.are_draws if self._is_exact else not self._is_summarised)
        for rows, found in self._from_tails(
            np.where(is_lost | is_wider, -1, bounds[1]), offsets, claim
        ):
            epsilon[rows], is_blind[rows] = found, False
        if is_blind.any():
            who = "everyone" if is_blind.all() else f"all but {(~is_blind).sum():,} of the people"
            self._notes.append(f"for {who}, ε comes from likely outputs alone, and so is low")
        notes = [
            *self._notes,
            *(self._channel.notes if self._channel else ()),
            *caveats([self.report]),
        ]
        bounds[1] = np.maximum(bounds[1], 0.0)
        is_fair = self._is_exact or bool(self._channel and not self._channel.notes)
        is_fair &= not is_lost.any()
        notes += [HIDDEN] * (not (self._is_exact or self._channel)) + [UNSEEN_MODES]
        return People(Bounds(*bounds), epsilon, pareto_k, self.report, notes, is_fair)

    @property
    def _is_summarised(self) -> bool:
        return self._channel is not None and self._channel.draws > 1

    def _while_in_time(self, people: np.ndarray, step: int, seconds: float) -> Iterator[np.ndarray]:
        """Yield the first person, and then ever more at once for as long as the time allows.

        Unless a budget was given, that is so many CPU seconds.
        """
        budget, started, done = self._job.budget, time.process_time(), 0
        while done < people.size and not (done and budget.is_overdue()):
            if not budget.is_given and time.process_time() - started > seconds:
                return
            self._job.spend(0)
            yield (rows := people[done : done + min(max(done, 1), step)])
            done += rows.size

    def _in_chunks(self, rows: np.ndarray, numbers_each: int) -> Iterator[np.ndarray]:
        step = max(_NUMBERS_AT_ONCE // numbers_each, 1)
        for start in range(0, rows.size, step):
            require_time()
            self._job.spend(0)
            yield rows[start : start + step]

    def _reweighted(
        self, rows: np.ndarray, drawn: np.ndarray, claim: ApproxDP, error_rate: float
    ) -> np.ndarray:
        """Return their bounds, ε, Pareto k, log(Z_p / Z_q), and a doubt on the scale of k."""
        nodes, table = self._nodes, self._table[rows].clip(-1e100, 1e100)
        log_q = nodes.log_mass - table
        offsets = -log_total(log_q)
        smoothed, pareto_k = smoothed_weights(-table if nodes.are_draws else -table[:, drawn])
        # A record that changes nothing has equal weights, and so no tail to fit.
        is_flat = np.ptp(table[:, drawn], axis=1) < 1e-9
        doubts = pareto_k = np.where(
            is_flat, 0.0, np.nan_to_num(pareto_k, nan=np.inf, posinf=np.inf)
        )
        log_q = smoothed if nodes.are_draws else normalised(log_q)
        if not nodes.are_draws:  # A grid is sound until q lies where it has dropped its nodes.
            doubts = np.where(np.exp(log_q) @ (nodes.log_mass[0] < -55) > 1e-4, np.inf, 0.0)
        shape, nothing = (rows.size, nodes.replicates, -1), np.zeros(rows.size)
        log_q = log_q.reshape(shape)
        log_p, values = (
            np.broadcast_to(x.reshape(*log_q.shape[1:], *x.shape[2:]), log_q.shape + x.shape[2:])
            for x in (nodes.log_mass, nodes.values)
        )
        slack = nothing + self._rounding + nodes.unseen
        laws = NodeMasses(log_p, log_q, values, offsets, nothing, slack, nodes.are_draws)
        bounds, epsilon = self._of_release(laws, _KL, error_rate), self._epsilon(laws, claim)
        return np.array([*bounds, epsilon, pareto_k, offsets, doubts])

    def _of_release(self, laws: NodeMasses, claim: Any, error_rate: float | None) -> Bounds:
        stack, rng = self._removal.stack, self._job.rng
        return release_loss(
            laws, self._density, self._channel, stack, claim, self._draws, error_rate, rng
        )

    def _epsilon(self, laws: NodeMasses, claim: ApproxDP) -> np.ndarray:
        if not self._is_exact:
            each = (self._of_release(x, claim, None).estimate for x in (laws, laws.reversed()))
            return np.maximum(*each)
        log_p, log_q = map(normalised, laws.flat)
        is_live = (np.fmax(log_p, log_q) > -np.inf).any(axis=0)
        log_p, log_q = log_p[:, is_live], log_q[:, is_live]
        sides = (log_p, log_q), (log_q, log_p)
        return np.maximum(*(claim._loss_of_draws(*way, self._draws) for way in sides))

    def _refitted(self, doubts: np.ndarray) -> Iterator[tuple[np.ndarray, NodeMasses]]:
        """Carry the draws to q for the most doubtful people, and yield both laws together."""
        people = np.argsort(-doubts, kind="stable")[: (doubts > _NOISY_K).sum()]
        if not people.size or self._density.keeps_discrete:
            return
        nodes = self._nodes if self._nodes.are_draws else self._as_draws(self._nodes)
        table = self._table if self._nodes.are_draws else self._removal.table(nodes.values[0])
        free, needed = nodes.particles[0], (doubts > _USELESS_K).sum()
        affordable = _WORK // (_REFIT_GRADIENTS * (self._density.cost + _OVERHEAD) * len(free))
        each = int(np.clip(affordable // people.size, _LEAST_PARTICLES_EACH, free.shape[1]))
        people = people[: max(affordable // each, min(needed, _LEAST_REFITS))]
        free = free[:, np.linspace(0, free.shape[1], each, endpoint=False).astype(int)]
        for rows in self._while_in_time(people, 1, _REFIT_SECONDS):
            if (ends := self._removal.ends(rows)) is None:
                return
            arrival = paths.between(ends, np.repeat(free[None], rows.size, 0), self._job.rng)
            arrived = np.flatnonzero(np.isfinite(arrival.error))
            rows, on_a = rows[arrived], nodes.take(0 * arrived)
            if rows.size:
                ends_free = arrival.free[arrived].reshape(1, -1, self._density.dimension)
                values = self._density.constrained(ends_free, self._removal.stack)[0]
                values = values.reshape(rows.size, -1, self._density.width)
                on_b = on_a._replace(values=values, log_mass=np.zeros(values.shape[:2]))
                ratios = table[rows], arrival.ratio[arrived].reshape(rows.size, -1)
                yield (
                    rows,
                    pooled(on_a, on_b, ratios, arrival.offset[arrived], arrival.error[arrived]),
                )

    def _fitted_afresh(self, is_wider: np.ndarray) -> Iterator[tuple[np.ndarray, NodeMasses]]:
        """Integrate q itself for people without whom no reweighting could reach all of it."""
        job, stack, runner = self._job, self._removal.stack, self._job.runner
        assert isinstance(runner, PosteriorRunner)
        for rows in np.flatnonzero(is_wider)[:_LEAST_REFITS, None]:
            with suppress(NotApplicable):
                integrator = runner.integrator(self._removal.density_of_fewer().model.example)
                if job.budget.left < integrator.least_careful_runs:
                    return
                stacks = Pair(stack, without_each(stack, rows))
                runs = min(self._nodes.runs, job.budget.left)
                on_b = integrator.careful(integrator.density.targets(stacks.b), job.rng, runs)
                job.spend(on_b.runs)
                is_alike = on_b.replicates == self._nodes.replicates and not on_b.reports[0].failure
                if is_alike and on_b.are_draws == self._nodes.are_draws:
                    laws = paired(runner, stacks, self._nodes, on_b, job.rng).laws
                    yield from [(rows, laws)] if laws else ()

    def _from_tails(
        self, losses: np.ndarray, offsets: np.ndarray, claim: ApproxDP
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Follow the tails of p and of q for the most exposed people, and yield their ε."""
        if not (self._nodes.are_draws and self._is_exact) or self._density.keeps_discrete:
            return
        each = _TAIL_PARTICLES * _TAIL_GRADIENTS * (self._density.cost + _OVERHEAD)
        people = np.argsort(-losses, kind="stable")[
            : min(max(_WORK // each, 1), (losses >= 0).sum())
        ]
        free, rng = self._nodes.particles.reshape(-1, self._density.dimension), self._job.rng
        rarity = max(claim.delta / 3, 1e-13)
        for rows in self._while_in_time(people, 1 + 100 // self._density.dimension, _TAIL_SECONDS):
            if (ends := self._removal.ends(rows)) is None:
                return
            on_p = free[rng.integers(len(free), size=(rows.size, 1, _TAIL_PARTICLES))]
            on_q, found = paths.between(ends, on_p, rng).free, []
            for way, start, sign in ((ends, on_p, 1), (paths.reversed_ends(ends), on_q, -1)):
                tail = paths.beyond(way, start, rarity, rng)
                log_p = tail.log_mass[:, 0]
                log_q = log_p - tail.ratio[:, 0] + sign * offsets[rows, None]
                found.append(claim._loss_of_draws(log_p, log_q, self._draws))
            yield rows, np.maximum(*found)

    def _widen_support(self, drawn: np.ndarray) -> np.ndarray:
        """Mark the people whose record alone rules out some values around the posterior."""
        density, stack = self._density, self._removal.stack
        if density.keeps_discrete:
            return np.zeros(self._size, bool)
        free = density.unconstrained(self._nodes.values[:, drawn[::32]], stack)
        around = density.constrained(3 * free - 2 * free.mean(axis=1, keepdims=True), stack)[0]
        is_ruled_out = self._removal.table(around[0]) == -np.inf
        return (is_ruled_out & (is_ruled_out.sum(axis=0) == 1)).any(axis=1)

    def _as_draws(self, grid: Nodes) -> Nodes:
        """Resample each shift of a grid into equally weighted draws."""
        by_shift = grid.log_mass.reshape(grid.replicates, -1)
        count = _DRAWS_FROM_A_GRID // grid.replicates
        places = resampled(by_shift, count, self._job.rng.random(grid.replicates))
        places = (places + by_shift.shape[1] * np.arange(grid.replicates)[:, None]).ravel()
        values, log_density = grid.values[:, places], grid.log_density[:, places]
        free = self._density.unconstrained(
            values[..., : self._density.model.width], self._removal.stack
        )
        report = grid.reports[0]._replace(chains=Chains(free, log_density, log_density > np.inf))
        even = np.full(log_density.shape, -np.log(places.size))
        return grid._replace(
            values=values, log_mass=even, log_density=log_density, reports=[report]
        )
