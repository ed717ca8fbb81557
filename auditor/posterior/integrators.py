"""What the methods ask of anything that computes posteriors.

Computes posteriors of up to three numbers on grids, and checks that the grids hold them.

Computes posteriors by chains that start far apart, and checks that they agree.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from auditor.posterior import chains, grids
from auditor.posterior.chains import LANES, Chains, Sampler, bridged, fit_of, health_of
from auditor.posterior.density import Density, Targets
from auditor.posterior.gaussians import Gaussians, climbed, far_apart
from auditor.posterior.nodes import UNDEFINED, Account, Nodes, effective_size, nodes_at
from auditor.spec.datasets import Dataset, length

_SKETCH_DRAWS = 256


class Integrator(ABC):
    """`quick` serves the many datasets of an average, and `careful` a witness."""

    name: str
    # How many datasets `quick` does best to take at once, and the work of each, in evaluations.
    batch: int
    quick_work: int
    # Nodes for each dataset.
    quick_runs: int
    least_careful_runs: int

    def __init__(self, density: Density) -> None:
        self.density = density

    @abstractmethod
    def quick(
        self, stack: Dataset, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Nodes, Gaussians]:
        """`like` is a fit from an earlier call on similar datasets, which looked for more modes."""

    @abstractmethod
    def careful(
        self,
        targets: Targets,
        rng: np.random.Generator,
        most_runs: float,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> Nodes:
        """With at most this many nodes for each target, if that is `least_careful_runs` or more."""

    @abstractmethod
    def normaliser(
        self, targets: Targets, nodes: Nodes, rng: np.random.Generator
    ) -> tuple[float, float]:
        """The log normalising constant of one target, and its standard error."""

    def sketch(
        self, targets: Targets, rng: np.random.Generator, start: Gaussians | None = None
    ) -> tuple[Nodes, Gaussians]:
        """A few unchecked nodes, for the search. They move smoothly with the dataset."""
        density, count, dimension = self.density, len(targets.held), self.density.dimension
        fit = start
        if fit is None:
            starts = far_apart(density, targets, 2, rng)
            fit = Gaussians.standard(count, dimension)._replace(centre=starts[:, 0])
        if start is None or dimension > 2:
            fit = climbed(density, targets, fit, steps=4 if start else 25)
        if dimension <= 2:
            fit = grids.zoomed(density, targets, fit)
            standard, log_volumes = grids.COARSE[dimension].nodes(np.full(dimension, 0.5))
        else:
            half = np.random.default_rng(0).normal(size=(_SKETCH_DRAWS // 2, dimension))
            standard = np.concatenate([half, -half])
            log_volumes = (standard**2).sum(axis=1) / 2
        free = fit.placed(standard)
        heights = density.at_free(free, targets)
        nodes = nodes_at(
            density, targets, free, heights + log_volumes + fit.log_volume[:, None], heights, rng
        )
        if dimension > 2:  # Weights that a few nodes dominate say less than none.
            is_ragged = (effective_size(nodes.log_mass) < 16)[:, None] & np.isfinite(nodes.log_mass)
            nodes = nodes._replace(log_mass=np.where(is_ragged, nodes.log_mass / 8, nodes.log_mass))
        return nodes, fit


_STARTS, _CAREFUL_SHIFTS = 12, 16
_MOST_CAREFUL_WORK = 200_000_000
# Relative errors of a normaliser. Bounds allow for them, and they average out over datasets.
_WORTH_REFINING, _MOST_SPREAD, _MOST_BEYOND = 0.05, 0.25, 0.001


class Quadrature(Integrator):
    name = "quadrature"

    def __init__(self, density: Density) -> None:
        super().__init__(density)
        # A release that hides something is cut into cells, which takes more nodes.
        self._shifts = 2 if density.is_whole else 8 if density.dimension == 3 else 32
        size = grids.COARSE[density.dimension].per_axis ** density.dimension
        self.quick_runs, self.quick_work = self._shifts * size, (self._shifts + 2) * size
        self.least_careful_runs = _CAREFUL_SHIFTS * size
        self.batch = int(np.clip(2**17 // self.quick_runs // density.discrete.choices, 4, 512))

    def quick(
        self, stack: Dataset, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Nodes, Gaussians]:
        targets, dimension = self.density.targets(stack), self.density.dimension
        fit, tops = self._fitted(targets, rng, like)
        nodes = self._on(targets, fit, tops, grids.COARSE[dimension], self._shifts, rng)
        is_rough = _spread(nodes.log_mass, nodes.replicates).max() > _WORTH_REFINING
        if is_rough or any(account.trouble for account in nodes.accounts):
            fit, tops = self._fitted(targets, rng, None)
            nodes = self._on(targets, fit, tops, grids.MEDIUM[dimension], self._shifts, rng)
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
        return self._on(targets, *self._fitted(targets, rng, None), lattice, _CAREFUL_SHIFTS, rng)

    def normaliser(
        self, targets: Targets, nodes: Nodes, rng: np.random.Generator
    ) -> tuple[float, float]:
        errors = _spread(nodes.log_mass, nodes.replicates) + nodes.unseen
        return float(nodes.log_normaliser[0]), float(errors[0])

    def _fitted(
        self, targets: Targets, rng: np.random.Generator, like: Gaussians | None
    ) -> tuple[Gaussians, np.ndarray | None]:
        tops = None
        if like is None:
            starts = far_apart(self.density, targets, _STARTS, rng)
            start, tops = grids.peaks(self.density, targets, starts)
        else:
            start = like.take(np.zeros(len(targets.held), int))
        return grids.zoomed(self.density, targets, start), tops

    def _on(
        self,
        targets: Targets,
        fit: Gaussians,
        tops: np.ndarray | None,
        lattice: grids.Lattice,
        replicates: int,
        rng: np.random.Generator,
    ) -> Nodes:
        density, count = self.density, len(targets.held)
        shifts = rng.random((count, replicates, density.dimension))
        if replicates == 2:  # Half a step apart, so that their errors differ as much as they can.
            shifts[:, 1] = (shifts[:, 0] + 0.5) % 1
        grid = grids.laid(density, targets, fit, lattice, shifts)
        nodes = nodes_at(density, targets, *grid, rng)
        spread, is_missed = _spread(nodes.log_mass, replicates), np.zeros(count, bool)
        if tops is not None:
            is_missed = grids.misses_a_peak(
                density, targets, fit, lattice, tops, nodes.log_normaliser
            )
        beyond = grids.beyond_the_edge(grid, lattice)
        is_heavy = beyond > _MOST_BEYOND
        troubles = {
            UNDEFINED: ~np.isfinite(nodes.log_normaliser),
            "the posterior has several modes, too far apart for one grid": is_missed,
            "the posterior's tails are too heavy to integrate, or it is improper": is_heavy,
            "the posterior is too rough for quadrature": ~(spread < _MOST_SPREAD),
        }
        accounts = [
            Account(
                next((text for text, holds in troubles.items() if holds[row]), None),
                {"integrator": self.name, "normaliser_error": float(spread[row])},
            )
            for row in range(count)
        ]
        return nodes._replace(replicates=replicates, accounts=accounts, unseen=beyond)


def _spread(log_mass: np.ndarray, replicates: int) -> np.ndarray:
    """The standard error of each log normaliser."""
    totals = np.exp(log_mass).reshape(len(log_mass), replicates, -1).sum(axis=2)
    return totals.std(axis=1, ddof=1) * math.sqrt(replicates)


_QUICK_CHAINS, _QUICK_DRAWS = 4, 150
_CAREFUL_CHAINS, _CAREFUL_DRAWS = 16, 400
_MOST_PILOTS, _THINNINGS = 4, (1, 3, 9)


class Nuts(Integrator):
    name = "nuts"
    batch = LANES // _QUICK_CHAINS
    quick_runs = _QUICK_CHAINS * _QUICK_DRAWS
    # A draw takes about ten gradients, and a gradient about four evaluations.
    quick_work = 40 * _QUICK_CHAINS * (chains.WARM_UP + _QUICK_DRAWS)
    least_careful_runs = _CAREFUL_CHAINS * _QUICK_DRAWS

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self.density)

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
        """By a bridge to a Gaussian that was fitted to the other half of the draws."""
        drawn = nodes.accounts[0].chains
        assert drawn is not None
        fitted, kept = np.split(drawn.free, 2, axis=1)
        fit, dimension = fit_of(fitted[None]), self.density.dimension
        fresh = rng.normal(size=kept.shape).reshape(1, -1, dimension)
        ratios = []
        for standard in (fit.standardised(kept.reshape(fresh.shape)), fresh):
            log_normal = -((standard**2).sum(axis=2) + dimension * math.log(2 * math.pi)) / 2
            height = self.density.at_free(fit.placed(standard), targets)
            ratios.append((height - log_normal + fit.log_volume).reshape(kept.shape[:2]))
        return bridged(*ratios)

    def _sampled(
        self,
        targets: Targets,
        each: int,
        draws: int,
        rng: np.random.Generator,
        like: Gaussians | None,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> tuple[Nodes, Gaussians]:
        count, room = length(targets.data), LANES // each
        accounts: list[Account] = []
        for start in range(0, count, room):
            own = targets.take(np.minimum(np.arange(start, start + room), count - 1))
            wanted = min(room, count - start)
            found, like = self._full_lanes(own, wanted, draws, rng, like, is_overdue)
            accounts += found
        assert like is not None
        drawn = [account.chains for account in accounts if account.chains]
        free = np.array([chain.free.reshape(each * draws, -1) for chain in drawn])
        heights = np.array([chain.log_density.ravel() for chain in drawn])
        nodes = nodes_at(self.density, targets, free, np.zeros(heights.shape), heights, rng)
        unknown = np.full(count, np.nan)
        return nodes._replace(log_normaliser=unknown, replicates=2 * each, accounts=accounts), like

    def _full_lanes(
        self,
        targets: Targets,
        wanted: int,
        draws: int,
        rng: np.random.Generator,
        like: Gaussians | None,
        is_overdue: Callable[[], bool],
    ) -> tuple[list[Account], Gaussians]:
        """Chains that fail their diagnostics run on while there is time, and are thinned."""
        count = len(targets.held)
        run, parts, fit = self._warmed_up(targets, rng, like, is_overdue)
        accounts: dict[int, Account] = {}
        for thinning in _THINNINGS:
            missing = thinning * draws - sum(part.free.shape[1] for part in parts)
            parts.append(run.draw(missing))
            whole = [
                np.split(np.concatenate(part, axis=1), count) for part in zip(*parts, strict=True)
            ]
            for row in range(wanted):
                if row not in accounts or accounts[row].trouble:
                    accounts[row] = _account(Chains(*(part[row] for part in whole)), thinning)
            found = [account.diagnostics for account in accounts.values() if account.trouble]
            may_settle = any(x and not x["divergences"] and x["r_hat"] < 1.5 for x in found)
            if is_overdue() or not may_settle:
                break
        return list(accounts.values()), fit

    def _warmed_up(
        self,
        targets: Targets,
        rng: np.random.Generator,
        like: Gaussians | None,
        is_overdue: Callable[[], bool],
    ) -> tuple[chains.Run, list[Chains], Gaussians]:
        """From far apart, and again while the draws show another shape than the fit."""
        density, count = self.density, len(targets.held)
        owners = np.repeat(np.arange(count), LANES // count)
        starts = far_apart(density, targets, LANES // count, rng)
        plain = Gaussians.standard(count, density.dimension)._replace(centre=starts[:, 0])
        fit = climbed(
            density, targets, like.take(np.zeros(count, int)) if like else plain, steps=30
        )
        # In the neck of a funnel there is no mode to find.
        is_lost = np.abs(climbed(density, targets, fit, steps=2).log_volume - fit.log_volume) > 0.7
        is_lost |= np.linalg.cond(fit.root) > 1e6
        fit.root[is_lost], fit.centre[is_lost] = plain.root[is_lost], plain.centre[is_lost]
        starts = starts.reshape(LANES, -1)
        for _ in range(_MOST_PILOTS):
            seed = int(rng.integers(2**62))
            run = self._sampler.warmed_up(targets.take(owners), fit.take(owners), starts, seed)
            first = run.draw(chains.STRETCH)
            seen, starts = fit_of(np.array(np.split(first.free, count))), first.free[:, -1]
            sizes = np.linalg.svd(np.linalg.solve(fit.root, seen.root), compute_uv=False)
            fits = (sizes[:, 0] < 4 * sizes[:, -1]).all() and not first.is_divergent.any()
            if fits or is_overdue():
                break
            fit = seen
        return run, [first], fit


def _account(drawn: Chains, thinning: int) -> Account:
    kept = Chains(*(part[:, ::thinning] for part in drawn))
    health = health_of(kept)._replace(divergences=int(drawn.is_divergent.sum()))
    trouble = health.trouble if np.isfinite(kept.log_density).any() else UNDEFINED
    return Account(trouble, {"integrator": "nuts", **health._asdict()}, kept)
