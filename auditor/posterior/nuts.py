"""Computes posteriors by chains that start far apart, and checks that they agree."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from auditor.posterior import chains
from auditor.posterior.chains import LANES, Chains, Sampler, fit_of
from auditor.posterior.density import Targets
from auditor.posterior.diagnostics import bridged, health_of
from auditor.posterior.gaussians import Gaussians, climbed, far_apart
from auditor.posterior.integrator import Integrator
from auditor.posterior.nodes import UNDEFINED, Account, Nodes, nodes_at
from auditor.spec.datasets import Dataset, length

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
