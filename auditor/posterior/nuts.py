"""Integrates posteriors by NUTS from overdispersed starts, and tries harder on those that fail.

A dataset whose chains diverge gets smaller steps, and then the other form of any hierarchical
prior. One whose chains disagree gets longer ones.
"""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from auditor.posterior import chains
from auditor.posterior.chains import (
    CHAINS_PER_CALL,
    HOPELESS,
    ChainDiagnostics,
    Chains,
    Limits,
    NutsSampler,
    RunningChains,
    bridge_log_ratio,
    diagnose,
    moment_fit,
)
from auditor.posterior.density import Density, Targets
from auditor.posterior.gaussians import Gaussians, laplace_fit, overdispersed_starts
from auditor.posterior.integrators import Integrator
from auditor.posterior.nodes import UNDEFINED, IntegrationReport, Nodes, nodes_at
from auditor.posterior.pointwise import random_like
from auditor.spec.datasets import (
    Dataset,
    length,
    map_columns,
    signature,
    split_public,
    stacked,
    take,
    with_public,
)


class _Plan(NamedTuple):
    """A plan says how many chains a posterior gets, and what they must show."""

    chains: int
    draws: int
    # Chains that fail may run this many times as long, in turn.
    thinnings: tuple[int, ...]
    limits: Limits
    # Chains may lie in modes that the release tells apart, if these have the same loss.
    needs_only_ratios: bool


# The errors of quick posteriors average out over many datasets.
_QUICK = _Plan(4, 150, (1, 3), Limits(r_hat=1.1, ess=40, divergent=0.02), True)
_CAREFUL = _Plan(32, 200, (1, 3, 9), Limits(divergent=0.005), False)
_FRUGAL = _CAREFUL._replace(chains=16, draws=150)
_MOST_REPLICATES = 32
_MOST_PILOTS, _MOST_SHORTENINGS, _PROBES = 3, 2, 6


class _Tuning(NamedTuple):
    """This is what one batch of chains has learned for the next."""

    is_non_centred: bool = False
    fit: Gaussians | None = None
    # The Laplace approximation was no guide to the draws.
    skips_laplace: bool = False
    # Most chains diverged with the steps that their warm-up chose.
    shortens: bool = False


class _Call(NamedTuple):
    """One compiled call samples these targets, of which the first `wanted` are not padding."""

    targets: Targets
    wanted: int
    plan: _Plan
    rng: np.random.Generator
    is_overdue: Callable[[], bool]


class Nuts(Integrator):
    """This samples by NUTS, and takes each chain, or each half of one, as a replicate."""

    name = "nuts"
    batch = CHAINS_PER_CALL // _QUICK.chains
    quick_runs = _QUICK.chains * _QUICK.draws
    # A draw takes about ten gradients, and a gradient about four evaluations.
    quick_work = 40 * _QUICK.chains * (chains.WARM_UP + _QUICK.draws)
    least_careful_runs = _FRUGAL.chains * _FRUGAL.draws

    def __init__(self, density: Density) -> None:
        super().__init__(density)
        # Tracing uses NumPyro's global handlers, so it cannot wait for a thread to need it.
        self._centring = density.model.traced_centring() if density.model.funnels else None

    @cached_property
    def _as_written(self) -> NutsSampler:
        return NutsSampler(self.density, None)

    @cached_property
    def _non_centred(self) -> NutsSampler:
        return NutsSampler(self.density, self._centring)

    def quick(self, stack: Dataset, rng: np.random.Generator, like: Any) -> tuple[Nodes, Any]:
        return self._sampled(self.density.targets(stack), _QUICK, rng, like)

    def careful(
        self,
        targets: Targets,
        rng: np.random.Generator,
        most_runs: float,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> Nodes:
        plan = _CAREFUL if most_runs >= _CAREFUL.chains * _CAREFUL.draws else _FRUGAL
        return self._sampled(targets, plan, rng, None, is_overdue)[0]

    def normaliser(
        self, targets: Targets, nodes: Nodes, rng: np.random.Generator
    ) -> tuple[float, float]:
        """Bridge half of the draws to a Gaussian that is fitted to the other half."""
        drawn = nodes.reports[0].chains
        assert drawn is not None
        if nodes.reports[0].has_modes:
            return 0.0, math.inf
        fitted, kept = np.split(drawn.free, 2, axis=1)
        fit, dimension = moment_fit(fitted[None]), self.density.dimension
        fresh = rng.normal(size=kept.shape).reshape(1, -1, dimension)
        ratios = []
        for standard in (fit.standardised(kept.reshape(fresh.shape)), fresh):
            log_normal = -((standard**2).sum(axis=2) + dimension * math.log(2 * math.pi)) / 2
            log_density = self.density.at_free(fit.placed(standard), targets)
            ratios.append((log_density - log_normal + fit.log_volume).reshape(kept.shape[:2]))
        return bridge_log_ratio(*ratios)

    def judged(self, target: Targets, drawn: Chains, rng: np.random.Generator) -> IntegrationReport:
        """Diagnose chains that were run elsewhere, of which only the density ratios are needed."""
        plan = _CAREFUL._replace(thinnings=(), needs_only_ratios=True)
        return self._report(_Call(target, 1, plan, rng, lambda: False), 0, drawn, 1)

    def _sampled(
        self,
        targets: Targets,
        plan: _Plan,
        rng: np.random.Generator,
        tuning: _Tuning | None,
        is_overdue: Callable[[], bool] = lambda: False,
    ) -> tuple[Nodes, _Tuning | None]:
        count, room = length(targets.data), CHAINS_PER_CALL // plan.chains
        reports: list[IntegrationReport] = []
        for start in range(0, count, room):
            own = targets.take(np.minimum(np.arange(start, start + room), count - 1))
            call = _Call(own, min(room, count - start), plan, rng, is_overdue)
            found, tuning = self._in_either_form(call, tuning)
            reports += found
        return nodes_of(self.density, targets, reports, plan.draws, rng), tuning

    def _in_either_form(
        self, call: _Call, earlier: _Tuning | None
    ) -> tuple[list[IntegrationReport], _Tuning]:
        """Sample in the form that last did better, and in the other too if that has trouble."""
        first, tuning = self._attempt(call, earlier or _Tuning())
        has_trouble = any(x.failure or (_trouble(x)[1] and not earlier) for x in first)
        has_choice = self.density.model.funnels and np.isnan(call.targets.held).all()
        if not (has_trouble and has_choice) or call.is_overdue():
            return first, tuning
        second, other = self._attempt(call, _Tuning(not tuning.is_non_centred))
        totals = [tuple(np.sum([*map(_trouble, each)], axis=0)) for each in (first, second)]
        best = [min(both, key=_trouble) for both in zip(first, second, strict=True)]
        return best, other if totals[1] < totals[0] else tuning

    def _attempt(self, call: _Call, tuning: _Tuning) -> tuple[list[IntegrationReport], _Tuning]:
        """Sample one batch of chains, and extend and thin those that may yet converge."""
        plan = call.plan
        run, tuning = self._warmed_up(call, tuning)
        drawn, tuning = _with_short_enough_steps(call, run, tuning)
        reports: dict[int, IntegrationReport] = {}
        for thinning in plan.thinnings:
            while thinning > 1 and drawn.free.shape[1] < thinning * plan.draws:
                if call.is_overdue():
                    return list(reports.values()), tuning
                drawn = drawn.followed_by(run.draw(chains.DRAWS_PER_CALL))
            for row in range(call.wanted):
                if row not in reports or reports[row].failure:
                    own = drawn.take(slice(row * plan.chains, (row + 1) * plan.chains))
                    reports[row] = self._report(call, row, own, thinning)
            failed = [report for report in reports.values() if report.failure]
            if not any(_may_settle(report, plan) for report in failed):
                break
        return list(reports.values()), tuning

    def _warmed_up(self, call: _Call, tuning: _Tuning) -> tuple[RunningChains, _Tuning]:
        """Warm up from overdispersed starts, and refit while the draws contradict the fit."""
        density, targets, count = self.density, call.targets, len(call.targets.held)
        owners = np.repeat(np.arange(count), call.plan.chains)
        starts = overdispersed_starts(density, targets, call.plan.chains, call.rng)
        if tuning.is_non_centred:
            in_funnels = np.isin(density.sites, density.model.funnels)
            starts = np.where(in_funnels, call.rng.normal(size=starts.shape), starts)
        plain = Gaussians.standard(count, density.dimension)._replace(centre=starts[:, 0])
        fit = tuning.fit.take(np.zeros(count, int)) if tuning.fit else plain
        if not (tuning.skips_laplace or tuning.is_non_centred):
            fit = _laplace_or(plain, density, targets, fit)
        sampler = self._non_centred if tuning.is_non_centred else self._as_written
        starts = starts.reshape(CHAINS_PER_CALL, -1)
        for pilot in range(1 if tuning.skips_laplace else _MOST_PILOTS):
            seed = int(call.rng.integers(2**62))
            run, points = sampler.warmed_up(targets.take(owners), fit.take(owners), starts, seed)
            seen, starts = moment_fit(np.array(np.split(points, count))), points[:, -1]
            sizes = np.linalg.svd(np.linalg.solve(fit.root, seen.root), compute_uv=False)
            fits = (sizes[:, 0] < 4 * sizes[:, -1])[: call.wanted]
            if not (pilot or tuning.fit) and call.wanted > 2 and fits.mean() < 0.5:
                tuning = tuning._replace(skips_laplace=True)
            if fits.all() or call.is_overdue():
                break
            fit = seen
        return run, tuning._replace(fit=_pooled_fit(seen) if tuning.skips_laplace else fit)

    def _report(self, call: _Call, row: int, drawn: Chains, thinning: int) -> IntegrationReport:
        """Thin the chains and diagnose them, counting the divergences of all the draws."""
        kept, limits = Chains(*(part[:, ::thinning] for part in drawn)), call.plan.limits
        counts = {"divergences": int(drawn.is_divergent.sum()), "draws": drawn.is_divergent.size}
        health, has_modes = diagnose(kept)._replace(**counts), False
        if not np.isfinite(kept.log_density).any():
            return IntegrationReport(UNDEFINED, health.as_data(self.name), kept)
        if health.fault(limits._replace(divergent=1)) and np.isnan(call.targets.held).all():
            watched = self._watched(call, take(call.targets.data, [row]), kept)
            if not (alike := diagnose(watched)._replace(**counts)).fault(limits):
                health, has_modes = alike, health.r_hat > HOPELESS.r_hat
        fault = health.fault(limits)
        failure = fault and f"{fault}. {_advice(self.density, drawn, health, call.plan)}"
        return IntegrationReport(failure, health.as_data(self.name), kept, has_modes)

    def _watched(self, call: _Call, data: Dataset, drawn: Chains) -> Chains:
        """Replace the draws by what a loss depends on: density ratios, and perhaps the release."""
        density, probes = self.density, self._probes(data, call.rng)
        values = density.constrained(drawn.free.reshape(1, -1, density.dimension), data)[0]
        if density.keeps_discrete:
            return drawn
        others = density.at_values(np.repeat(values, length(probes), 0), probes)
        with np.errstate(invalid="ignore"):
            series = (others - density.at_values(values, data)).T
        if not (call.plan.needs_only_ratios and density.is_one_to_one):
            series = np.concatenate([series, density.releases(values, data)[0]], axis=1)
        series = series[:, np.isfinite(series).all(axis=0)]
        series = series[:, np.ptp(series, axis=0) > 1e-9 * np.abs(series).max(axis=0)]
        watched = series.reshape(*drawn.log_density.shape, series.shape[1])
        return drawn._replace(free=watched) if series.size else drawn

    def _probes(self, data: Dataset, rng: np.random.Generator) -> Dataset:
        """Return neighbours of a stack's one dataset, or else other datasets of its domain."""
        model, own = self.density.model, take(data, (0, ...))
        if (fresh := random_like(model, rng)) is None:
            seeds = itertools.islice(model.setting.domain._seeds(()), _PROBES)
            alike = (x for pair in seeds for x in pair if signature(x) == signature(own))
            return stacked([own, *alike])
        (old, public), new = split_public(own), split_public(fresh)[0]

        def changed(place: int) -> Dataset:
            is_new = np.arange(length(old)) == place
            mixed = map_columns(lambda x, y: np.where(is_new, x.T, y.T).T, new, old)
            return with_public(mixed, public)

        return stacked([changed(place % max(length(old), 1)) for place in range(_PROBES)])


def nodes_of(
    density: Density,
    targets: Targets,
    reports: list[IntegrationReport],
    draws: int,
    rng: np.random.Generator,
) -> Nodes:
    """Make each target's draws its nodes."""
    drawn = [report.chains for report in reports if report.chains]
    # Chains that were given up early are repeated to the full number of draws.
    steps = np.arange(draws)
    drawn = [Chains(*(part[:, steps % part.shape[1]] for part in each)) for each in drawn]
    reports = [report._replace(chains=each) for report, each in zip(reports, drawn, strict=True)]
    free = np.array([each.free.reshape(-1, density.dimension) for each in drawn])
    log_density = np.array([each.log_density.ravel() for each in drawn])
    nodes = nodes_at(density, targets, free, np.zeros(log_density.shape), log_density, rng)
    unknown, parts = np.full(len(drawn), np.nan), min(2 * len(drawn[0].free), _MOST_REPLICATES)
    return nodes._replace(log_normaliser=unknown, replicates=parts, reports=reports)


def _advice(density: Density, drawn: Chains, health: ChainDiagnostics, plan: _Plan) -> str:
    """Name the latent that is most at fault, and say what may help this model."""
    model, free = density.model, np.nan_to_num(drawn.free).clip(-1e100, 1e100)
    sites = density.sites
    standard = (free - free.mean(axis=(0, 1))) / (free.std(axis=(0, 1)) + 1e-300)
    if health.divergences <= plan.limits.divergent * health.draws:
        site = sites[standard.mean(axis=1).var(axis=0).argmax()]
        return (
            f"They differ most in {site!r}: give it a prior that picks one mode or scale, or "
            "release only what does not depend on it"
        )
    shifts = standard[drawn.is_divergent].mean(axis=0)
    worst = int(np.abs(shifts).argmax())
    site, side = sites[worst], "small" if shifts[worst] < 0 else "large"
    advice = (
        f"They gather where {site!r} is {side}: bound it, or give it a prior that keeps it from "
        "there, and check that the density has no jumps"
    )
    if not model.funnels:
        return advice
    if not plan.thinnings:  # The chains were run elsewhere.
        return f"{advice}. The non-centred form of {model.funnels[0]!r} may help too"
    return f"{advice}. The non-centred form of {model.funnels[0]!r} was tried too"


def _laplace_or(
    plain: Gaussians, density: Density, targets: Targets, start: Gaussians
) -> Gaussians:
    """Return the Laplace approximations, and `plain` where there is no mode, as in a funnel."""
    fit = laplace_fit(density, targets, start, steps=30)
    refit = laplace_fit(density, targets, fit, steps=2)
    is_lost = np.abs(refit.log_volume - fit.log_volume) > 0.7
    is_lost |= np.linalg.cond(fit.root) > 1e6
    fit.root[is_lost], fit.centre[is_lost] = plain.root[is_lost], plain.centre[is_lost]
    return fit


def _pooled_fit(fits: Gaussians) -> Gaussians:
    """Average the covariances of similar posteriors, each of which few draws have shown."""
    covariance = (fits.root @ fits.root.swapaxes(1, 2)).mean(axis=0, keepdims=True)
    return Gaussians(fits.centre[:1], np.linalg.cholesky(covariance))


def _with_short_enough_steps(
    call: _Call, run: RunningChains, tuning: _Tuning
) -> tuple[Chains, _Tuning]:
    """Draw, and draw again with smaller steps for each dataset whose chains diverged."""
    plan, count = call.plan, len(call.targets.held)
    if tuning.shortens:
        run.shorten_steps(np.ones(CHAINS_PER_CALL, bool))
    drawn = run.draw(chains.DRAWS_PER_CALL)
    shares = drawn.is_divergent.reshape(count, -1).mean(axis=1)
    if (shares[: call.wanted] > HOPELESS.divergent).all():
        return drawn, tuning
    drawn = drawn.followed_by(run.draw(plan.draws - chains.DRAWS_PER_CALL))
    for done in range(int(tuning.shortens), _MOST_SHORTENINGS):
        shares = drawn.is_divergent.reshape(count, -1).mean(axis=1)
        again = (shares > (plan.limits.divergent if done else 0)) & (shares < HOPELESS.divergent)
        if not again[: call.wanted].any() or call.is_overdue():
            break
        tuning = tuning._replace(shortens=tuning.shortens or again.mean() > 0.5)
        own = np.repeat(again, plan.chains)
        run.shorten_steps(own)
        for old, new in zip(drawn, run.draw(plan.draws), strict=True):
            old[own] = new[own]
    return drawn, tuning


def _trouble(report: IntegrationReport) -> tuple[bool, int]:
    return bool(report.failure), (report.diagnostics or {})["divergences"]


def _may_settle(report: IntegrationReport, plan: _Plan) -> bool:
    assert report.chains is not None
    is_smooth = report.chains.is_divergent.mean() <= plan.limits.divergent
    lp = report.chains.log_density
    with np.errstate(invalid="ignore"):
        return bool(is_smooth and lp.mean(axis=1).var() < 2 * lp.var(axis=1).mean())
