"""Turns posteriors into weighted nodes, and checks that the nodes can be trusted.

Quadrature serves up to three dimensions, and NUTS from overdispersed starts serves the rest.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from auditor.posterior import chains, grids
from auditor.posterior.chains import (
    CHAINS_PER_CALL,
    Chains,
    NutsSampler,
    bridge_log_ratio,
    diagnose,
    moment_fit,
)
from auditor.posterior.density import Density, Targets
from auditor.posterior.gaussians import Gaussians, laplace_fit, overdispersed_starts
from auditor.posterior.nodes import UNDEFINED, IntegrationReport, Nodes, effective_size, nodes_at
from auditor.spec.datasets import Dataset, length

_SKETCH_DRAWS = 256

_STARTS, _CAREFUL_SHIFTS = 12, 16
_MOST_CAREFUL_WORK = 200_000_000
# These are relative errors of a normaliser. Bounds allow for them, and they average out.
_WORTH_REFINING, _MOST_ERROR, _MOST_TRUNCATED = 0.05, 0.25, 0.001

_QUICK_CHAINS, _QUICK_DRAWS = 4, 150
_CAREFUL_CHAINS, _CAREFUL_DRAWS = 16, 400
_MOST_PILOTS, _THINNINGS = 4, (1, 3, 9)


class Integrator(ABC):
    """An integrator computes posteriors: quickly for many datasets, or carefully for a witness."""

    name: str
    # `quick` is best given `batch` datasets, and each takes `quick_work` density evaluations.
    batch: int
    quick_work: int
    # Each dataset gets this many nodes from `quick`, and at least this many from `careful`.
    quick_runs: int
    least_careful_runs: int

    def __init__(self, density: Density) -> None:
        self.density = density

    @abstractmethod
    def quick(
        self, stack: Dataset, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Nodes, Gaussians]:
        """Return checked nodes for each dataset of a stack, and Gaussian fits.

        `like` is a fit from an earlier call on similar datasets, which searched for more modes.
        """

    @abstractmethod
    def careful(
        self,
        targets: Targets,
        rng: np.random.Generator,
        most_runs: float,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> Nodes:
        """Return accurate nodes: at most the larger of `most_runs` and `least_careful_runs`."""

    @abstractmethod
    def normaliser(
        self, targets: Targets, nodes: Nodes, rng: np.random.Generator
    ) -> tuple[float, float]:
        """Return the log normalising constant of one target, and its standard error."""

    def sketch(
        self, targets: Targets, rng: np.random.Generator, start: Gaussians | None = None
    ) -> tuple[Nodes, Gaussians]:
        """Return a few unchecked nodes that move smoothly with the data, and fits, for a search."""
        density, count, dimension = self.density, len(targets.held), self.density.dimension
        fit = start
        if fit is None:
            starts = overdispersed_starts(density, targets, 2, rng)
            fit = Gaussians.standard(count, dimension)._replace(centre=starts[:, 0])
        if start is None or dimension > 2:
            fit = laplace_fit(density, targets, fit, steps=4 if start else 25)
        if dimension <= 2:
            fit = grids.adapted_fit(density, targets, fit)
            standard, log_volumes = grids.COARSE[dimension].nodes(np.full(dimension, 0.5))
        else:
            half = np.random.default_rng(0).normal(size=(_SKETCH_DRAWS // 2, dimension))
            standard = np.concatenate([half, -half])
            log_volumes = (standard**2).sum(axis=1) / 2
        free = fit.placed(standard)
        log_density = density.at_free(free, targets)
        nodes = nodes_at(
            density,
            targets,
            free,
            log_density + log_volumes + fit.log_volume[:, None],
            log_density,
            rng,
        )
        if dimension > 2:  # Importance weights that a few nodes dominate are tempered.
            log_mass = nodes.log_mass
            is_degenerate = (effective_size(log_mass) < 16)[:, None] & np.isfinite(log_mass)
            nodes = nodes._replace(log_mass=np.where(is_degenerate, log_mass / 8, log_mass))
        return nodes, fit


class Quadrature(Integrator):
    """This integrates on randomly shifted lattices, each of which is one replicate."""

    name = "quadrature"

    def __init__(self, density: Density) -> None:
        super().__init__(density)
        # A release that hides something is cut into cells, which takes more nodes.
        self._shifts = 2 if density.is_one_to_one else 8 if density.dimension == 3 else 32
        size = grids.COARSE[density.dimension].per_axis ** density.dimension
        self.quick_runs, self.quick_work = self._shifts * size, (self._shifts + 2) * size
        self.least_careful_runs = _CAREFUL_SHIFTS * size
        self.batch = int(np.clip(2**17 // self.quick_runs // density.discrete.choices, 4, 512))

    def quick(
        self, stack: Dataset, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Nodes, Gaussians]:
        targets, dimension = self.density.targets(stack), self.density.dimension
        fit, modes = self._fitted(targets, rng, like)
        nodes = self._on_lattice(targets, fit, modes, grids.COARSE[dimension], self._shifts, rng)
        is_rough = _normaliser_error(nodes.log_mass, nodes.replicates).max() > _WORTH_REFINING
        if is_rough or any(account.failure for account in nodes.reports):
            fit, modes = self._fitted(targets, rng, None)
            nodes = self._on_lattice(
                targets, fit, modes, grids.MEDIUM[dimension], self._shifts, rng
            )
        return nodes, fit

    def careful(
        self,
        targets: Targets,
        rng: np.random.Generator,
        most_runs: float,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> Nodes:
        dimension = self.density.dimension
        most = min(most_runs, _MOST_CAREFUL_WORK / self.density.cost) / _CAREFUL_SHIFTS
        finer = (lattices[dimension] for lattices in (grids.FINE, grids.MEDIUM))
        lattice = next(
            (each for each in finer if each.per_axis**dimension <= most), grids.COARSE[dimension]
        )
        fit, modes = self._fitted(targets, rng, None)
        return self._on_lattice(targets, fit, modes, lattice, _CAREFUL_SHIFTS, rng)

    def normaliser(
        self, targets: Targets, nodes: Nodes, rng: np.random.Generator
    ) -> tuple[float, float]:
        errors = _normaliser_error(nodes.log_mass, nodes.replicates) + nodes.unseen
        return float(nodes.log_normaliser[0]), float(errors[0])

    def _fitted(
        self, targets: Targets, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Gaussians, np.ndarray | None]:
        """Return each target's fit, and the modes found if there was no `like` to start from."""
        modes = None
        if like is None:
            starts = overdispersed_starts(self.density, targets, _STARTS, rng)
            start, modes = grids.find_modes(self.density, targets, starts)
        else:
            start = like.take(np.zeros(len(targets.held), int))
        return grids.adapted_fit(self.density, targets, start), modes

    def _on_lattice(
        self,
        targets: Targets,
        fit: Gaussians,
        modes: np.ndarray | None,
        lattice: grids.Lattice,
        replicates: int,
        rng: np.random.Generator,
    ) -> Nodes:
        density, count = self.density, len(targets.held)
        shifts = rng.random((count, replicates, density.dimension))
        if replicates == 2:  # Shifts half a step apart have errors that differ the most.
            shifts[:, 1] = (shifts[:, 0] + 0.5) % 1
        grid = grids.evaluate_grid(density, targets, fit, lattice, shifts)
        nodes = nodes_at(density, targets, *grid, rng)
        spread, is_missed = _normaliser_error(nodes.log_mass, replicates), np.zeros(count, bool)
        if modes is not None:
            is_missed = grids.misses_a_mode(
                density, targets, fit, lattice, modes, nodes.log_normaliser
            )
        beyond = grids.truncated_mass(grid, lattice)
        is_heavy = beyond > _MOST_TRUNCATED
        troubles = {
            UNDEFINED: ~np.isfinite(nodes.log_normaliser),
            "the posterior has several modes, too far apart for one grid": is_missed,
            "the posterior's tails are too heavy to integrate, or it is improper": is_heavy,
            "the posterior is too rough for quadrature": ~(spread < _MOST_ERROR),
        }
        reports = [
            IntegrationReport(
                next((text for text, holds in troubles.items() if holds[row]), None),
                {"integrator": self.name, "normaliser_error": float(spread[row])},
            )
            for row in range(count)
        ]
        return nodes._replace(replicates=replicates, reports=reports, unseen=beyond)


def _normaliser_error(log_mass: np.ndarray, replicates: int) -> np.ndarray:
    """Return the standard error of each log normaliser, from the spread of its replicates."""
    totals = np.exp(log_mass).reshape(len(log_mass), replicates, -1).sum(axis=2)
    return totals.std(axis=1, ddof=1) * math.sqrt(replicates)


class Nuts(Integrator):
    """This samples by NUTS, and takes each half of a chain as one replicate."""

    name = "nuts"
    batch = CHAINS_PER_CALL // _QUICK_CHAINS
    quick_runs = _QUICK_CHAINS * _QUICK_DRAWS
    # A draw takes about ten gradients, and a gradient about four evaluations.
    quick_work = 40 * _QUICK_CHAINS * (chains.WARM_UP + _QUICK_DRAWS)
    least_careful_runs = _CAREFUL_CHAINS * _QUICK_DRAWS

    @cached_property
    def _sampler(self) -> NutsSampler:
        return NutsSampler(self.density)

    def quick(
        self, stack: Dataset, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Nodes, Gaussians]:
        return self._sampled(self.density.targets(stack), _QUICK_CHAINS, _QUICK_DRAWS, rng, like)

    def careful(
        self,
        targets: Targets,
        rng: np.random.Generator,
        most_runs: float,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> Nodes:
        return self._sampled(targets, _CAREFUL_CHAINS, _CAREFUL_DRAWS, rng, None, is_overdue)[0]

    def normaliser(
        self, targets: Targets, nodes: Nodes, rng: np.random.Generator
    ) -> tuple[float, float]:
        """Bridge half of the draws to a Gaussian that is fitted to the other half."""
        drawn = nodes.reports[0].chains
        assert drawn is not None
        fitted, kept = np.split(drawn.free, 2, axis=1)
        fit, dimension = moment_fit(fitted[None]), self.density.dimension
        fresh = rng.normal(size=kept.shape).reshape(1, -1, dimension)
        ratios = []
        for standard in (fit.standardised(kept.reshape(fresh.shape)), fresh):
            log_normal = -((standard**2).sum(axis=2) + dimension * math.log(2 * math.pi)) / 2
            log_density = self.density.at_free(fit.placed(standard), targets)
            ratios.append((log_density - log_normal + fit.log_volume).reshape(kept.shape[:2]))
        return bridge_log_ratio(*ratios)

    def _sampled(
        self,
        targets: Targets,
        each: int,
        draws: int,
        rng: np.random.Generator,
        like: Gaussians | None,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> tuple[Nodes, Gaussians]:
        count, room = length(targets.data), CHAINS_PER_CALL // each
        reports: list[IntegrationReport] = []
        for start in range(0, count, room):
            own = targets.take(np.minimum(np.arange(start, start + room), count - 1))
            wanted = min(room, count - start)
            found, like = self._sampled_together(own, wanted, draws, rng, like, is_overdue)
            reports += found
        assert like is not None
        drawn = [account.chains for account in reports if account.chains]
        free = np.array([chain.free.reshape(each * draws, -1) for chain in drawn])
        log_density = np.array([chain.log_density.ravel() for chain in drawn])
        nodes = nodes_at(self.density, targets, free, np.zeros(log_density.shape), log_density, rng)
        unknown = np.full(count, np.nan)
        return nodes._replace(log_normaliser=unknown, replicates=2 * each, reports=reports), like

    def _sampled_together(
        self,
        targets: Targets,
        wanted: int,
        draws: int,
        rng: np.random.Generator,
        like: Gaussians | None,
        is_overdue: Callable[[], bool],
    ) -> tuple[list[IntegrationReport], Gaussians]:
        """Sample one full batch of chains, and extend and thin those that may yet converge."""
        count = len(targets.held)
        run, parts, fit = self._warmed_up(targets, rng, like, is_overdue)
        reports: dict[int, IntegrationReport] = {}
        for thinning in _THINNINGS:
            missing = thinning * draws - sum(part.free.shape[1] for part in parts)
            parts.append(run.draw(missing))
            whole = [
                np.split(np.concatenate(part, axis=1), count) for part in zip(*parts, strict=True)
            ]
            for row in range(wanted):
                if row not in reports or reports[row].failure:
                    reports[row] = _account(Chains(*(part[row] for part in whole)), thinning)
            found = [account.diagnostics for account in reports.values() if account.failure]
            may_settle = any(x and not x["divergences"] and x["r_hat"] < 1.5 for x in found)
            if is_overdue() or not may_settle:
                break
        return list(reports.values()), fit

    def _warmed_up(
        self,
        targets: Targets,
        rng: np.random.Generator,
        like: Gaussians | None,
        is_overdue: Callable[[], bool],
    ) -> tuple[chains.RunningChains, list[Chains], Gaussians]:
        """Warm up from overdispersed starts, and refit while the draws contradict the fit."""
        density, count = self.density, len(targets.held)
        owners = np.repeat(np.arange(count), CHAINS_PER_CALL // count)
        starts = overdispersed_starts(density, targets, CHAINS_PER_CALL // count, rng)
        plain = Gaussians.standard(count, density.dimension)._replace(centre=starts[:, 0])
        fit = laplace_fit(
            density, targets, like.take(np.zeros(count, int)) if like else plain, steps=30
        )
        # In the neck of a funnel there is no mode to find.
        refit = laplace_fit(density, targets, fit, steps=2)
        is_lost = np.abs(refit.log_volume - fit.log_volume) > 0.7
        is_lost |= np.linalg.cond(fit.root) > 1e6
        fit.root[is_lost], fit.centre[is_lost] = plain.root[is_lost], plain.centre[is_lost]
        starts = starts.reshape(CHAINS_PER_CALL, -1)
        for _ in range(_MOST_PILOTS):
            seed = int(rng.integers(2**62))
            run = self._sampler.warmed_up(targets.take(owners), fit.take(owners), starts, seed)
            first = run.draw(chains.DRAWS_PER_CALL)
            seen, starts = moment_fit(np.array(np.split(first.free, count))), first.free[:, -1]
            sizes = np.linalg.svd(np.linalg.solve(fit.root, seen.root), compute_uv=False)
            fits = (sizes[:, 0] < 4 * sizes[:, -1]).all() and not first.is_divergent.any()
            if fits or is_overdue():
                break
            fit = seen
        return run, [first], fit


def _account(drawn: Chains, thinning: int) -> IntegrationReport:
    """Thin the chains and diagnose them, counting the divergences of all the draws."""
    kept = Chains(*(part[:, ::thinning] for part in drawn))
    health = diagnose(kept)._replace(divergences=int(drawn.is_divergent.sum()))
    failure = health.failure if np.isfinite(kept.log_density).any() else UNDEFINED
    return IntegrationReport(failure, {"integrator": "nuts", **health._asdict()}, kept)
