"""Runs and diagnoses NUTS chains, and estimates ratios of normalisers by bridge sampling.

NUTS (Hoffman and Gelman 2014) is compiled once, and vmapped across chains and datasets.
"""

import math
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.hmc import hmc
from scipy.special import expit, log_expit

from auditor.cutoff import require_time
from auditor.posterior.density import Density, Targets
from auditor.posterior.gaussians import Gaussians
from auditor.program.interpreter import compiled
from auditor.quiet import without_matplotlib_log
from auditor.stats.divergences import log_total

# One compiled call advances this many chains by this many draws.
CHAINS_PER_CALL = 32
DRAWS_PER_CALL = 50
WARM_UP = 150
_MOST_DENSE_DIMENSION = 30
_SHORTER = 0.4
# The chains of a model that costs less than this take longer to compile than to run.
_CHEAP = 100

_LEAST_SHARED_DRAWS = 20


class Chains(NamedTuple):
    """These are MCMC draws in unconstrained space, indexed by chain and draw."""

    free: np.ndarray
    log_density: np.ndarray
    is_divergent: np.ndarray

    def take(self, chains: slice) -> "Chains":
        return Chains(*(part[chains] for part in self))

    def followed_by(self, *more: "Chains") -> "Chains":
        return Chains(*(np.concatenate(parts, axis=1) for parts in zip(self, *more, strict=True)))


class NutsSampler:
    """This runs NUTS in coordinates that are whitened by a Gaussian fit to each target.

    With a `centring`, the fits and the starts are in the non-centred form of the model's
    funnels. The draws are in the model's own form in either case.
    """

    def __init__(self, density: Density, centring: Callable[..., Any] | None) -> None:
        def as_written(point: Array, target: Targets) -> tuple[Array, Any]:
            if centring is None:
                return point, 0.0
            return centring(point, density.model.first_outcomes, target.data)

        def potential_of(target: Targets, fit: Gaussians) -> Any:
            def potential(standard: Array) -> Array:
                free, log_jacobian = as_written(fit.centre + fit.root @ standard, target)
                return -density.free_log_density(free, target) - log_jacobian

            return potential

        begin, step = hmc(potential_fn_gen=potential_of, algo="NUTS")

        def started(standard: Array, key: Array, target: Targets, fit: Gaussians) -> Any:
            return begin(
                standard,
                WARM_UP,
                step_size=0.3,
                adapt_mass_matrix=False,  # All chains together give a better fit than each alone.
                target_accept_prob=0.9,
                max_tree_depth=(6, 8),
                trajectory_length=None,
                model_args=(target, fit),
                rng_key=jax.random.key(key),
            )

        def advance(state: Any, target: Targets, fit: Gaussians) -> Any:
            def one(state: Any, _: None) -> Any:
                state = step(state, (target, fit))
                point = fit.centre + fit.root @ state.z
                free, log_jacobian = as_written(point, target)
                return state, (point, free, -state.potential_energy - log_jacobian, state.diverging)

            return jax.lax.scan(one, state, length=DRAWS_PER_CALL)

        self._started = compiled(jax.vmap(started), quick_compile=True)
        self._advance = compiled(jax.vmap(advance), quick_compile=density.cost < _CHEAP)

    def warmed_up(
        self, targets: Targets, fit: Gaussians, starts: np.ndarray, seed: int
    ) -> tuple["RunningChains", np.ndarray]:
        """Start and warm up a chain for each row of the arguments, and give its last points too."""
        seeds = np.random.default_rng(seed).integers(2**62, size=CHAINS_PER_CALL)
        state = self._started(fit.standardised(starts[:, None])[:, 0], seeds, targets, fit)
        # Weak types would make the first call compile separately from the later ones.
        state = jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, state)
        run = RunningChains(self._advance, state, (targets, fit))
        points = [run.advanced()[0] for _ in range(WARM_UP // DRAWS_PER_CALL)]
        return run, np.concatenate(points[1:], axis=1)


class RunningChains:
    """These chains keep their state, so that more draws can be added."""

    def __init__(self, advance: Any, state: Any, context: tuple[Targets, Gaussians]) -> None:
        self._advance, self._state = advance, state
        self._context = jax.tree.map(jnp.asarray, context)

    def advanced(self) -> Any:
        require_time()
        self._state, drawn = self._advance(self._state, *self._context)
        return drawn

    def draw(self, count: int) -> Chains:
        """Return the next `count` draws of each chain, rounded down to whole compiled calls."""
        parts = [Chains(*self.advanced()[1:]) for _ in range(count // DRAWS_PER_CALL)]
        return parts[0].followed_by(*parts[1:])

    def shorten_steps(self, chosen: np.ndarray) -> None:
        adapted = self._state.adapt_state
        sizes = jnp.asarray(np.asarray(adapted.step_size) * np.where(chosen, _SHORTER, 1.0))
        self._state = self._state._replace(adapt_state=adapted._replace(step_size=sizes))


def moment_fit(free: np.ndarray) -> Gaussians:
    """Fit a Gaussian to each target's draws, which have the axes (target, chain, draw, coordinate).

    The covariance is pooled within chains, and is diagonal if the draws are too few for more.
    """
    count, *_, dimension = free.shape
    offsets = (free - free.mean(axis=2, keepdims=True)).reshape(count, -1, dimension)
    covariance, identity = offsets.swapaxes(1, 2) @ offsets / offsets.shape[1], np.eye(dimension)
    diagonal = covariance * identity
    is_dense = dimension <= max(_MOST_DENSE_DIMENSION, offsets.shape[1] // 20)
    covariance = covariance + 1e-9 * diagonal if is_dense else diagonal
    return Gaussians(free.mean(axis=(1, 2)), np.linalg.cholesky(covariance + 1e-24 * identity))


class Limits(NamedTuple):
    """Chains pass with at most this R-hat and share of divergent draws, and at least this ESS."""

    r_hat: float = 1.05
    ess: float = 100
    divergent: float = 0.0


# Past these, neither smaller steps nor longer chains are likely to help.
HOPELESS = Limits(r_hat=1.5, ess=0, divergent=0.3)


class ChainDiagnostics(NamedTuple):
    """These diagnostics say whether a set of chains has converged."""

    r_hat: float
    ess: float
    divergences: int
    draws: int

    def fault(self, limits: Limits) -> str | None:
        """Return why the chains cannot be trusted, or None if they pass."""
        if self.divergences > limits.divergent * self.draws:
            return f"NUTS had {self.divergences:,} divergent transitions in {self.draws:,}"
        if not self.r_hat <= limits.r_hat:
            return (
                f"chains that started far apart disagree (R-hat {self.r_hat:.3g}, above "
                f"{limits.r_hat}), so the posterior may have several modes"
            )
        if not self.ess >= limits.ess:
            size = f"effective sample size {self.ess:.0f}, under {limits.ess}"
            return f"the chains mix slowly ({size})"
        return None

    def as_data(self, integrator: str) -> dict[str, Any]:
        figures = {"r_hat": self.r_hat, "ess": self.ess, "divergences": self.divergences}
        return {"integrator": integrator} | figures


def diagnose(chains: Chains) -> ChainDiagnostics:
    """Diagnose the log density, and the coordinates that look worst by cheaper statistics."""
    free = chains.free
    within = free.var(axis=1) + 1e-300
    halves = np.concatenate([half.mean(axis=1) for half in np.split(free, 2, axis=1)])
    suspects = {
        int((halves.var(axis=0) / within.mean(axis=0)).argmax()),
        int((within.max(axis=0) / within.min(axis=0)).argmax()),
        int((np.diff(free, axis=1).var(axis=1) / within).mean(axis=0).argmin()),
    }
    series = [chains.log_density, *(free[..., number] for number in suspects)]
    with np.errstate(all="ignore"):
        r_hat = np.max([_arviz().rhat(each) for each in series])
        ess = np.min([_arviz().ess(each) for each in series])
    divergent = chains.is_divergent
    return ChainDiagnostics(float(r_hat), float(ess), int(divergent.sum()), divergent.size)


def smoothed_weights(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's Pareto-smoothed log importance weights, normalised, and its Pareto k.

    Source: Vehtari, Simpson, Gelman, Yao and Gabry (2024), as ArviZ computes it.
    """
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        if hasattr(_arviz(), "psislw"):
            return _arviz().psislw(log_weights)
        # From version 1, ArviZ takes the log likelihood.
        return import_module("arviz_stats.base").array_stats.psislw(-log_weights)


def bridge_log_ratio(on_a: np.ndarray, on_b: np.ndarray) -> tuple[float, float]:
    """Return log(Z_a / Z_b) and its standard error, from log p̃_a − log p̃_b by (chain, draw).

    Guarantee: the error is asymptotic. It is infinite if the two laws hardly overlap.
    Assumes: each set of chains has converged.
    Source: the error is that of Frühwirth-Schnatter (2004), with ArviZ's for each of the two means.
    """
    even = [np.full(side.size, -math.log(side.size)) for side in (on_a, on_b)]
    c = float(_bridge_estimate(on_a.ravel(), on_b.ravel(), *even))
    shares = expit(c - on_a), expit(on_b - c)
    if not all(share.sum() >= _LEAST_SHARED_DRAWS for share in shares):
        return c, math.inf
    return c, math.hypot(*(_error_of_mean(share) / share.mean() for share in shares))


def _bridge_estimate(
    on_a: np.ndarray, on_b: np.ndarray, log_mass_a: np.ndarray, log_mass_b: np.ndarray
) -> np.ndarray:
    """Estimate log(Z_a / Z_b) from f = log p̃_a − log p̃_b at weighted draws of each side.

    The estimate is the c for which E_a σ(c − f) = E_b σ(f − c), with means along the last axis.
    """
    with np.errstate(all="ignore"):
        guesses = [
            (np.exp(mass) * np.nan_to_num(f, posinf=0, neginf=0)).sum(axis=-1, keepdims=True)
            for f, mass in ((on_a, log_mass_a), (on_b, log_mass_b))
        ]
        c = (guesses[0] + guesses[1]) / 2
        for _ in range(100):
            step = log_total(log_mass_b + log_expit(on_b - c))[..., None]
            step -= log_total(log_mass_a + log_expit(c - on_a))[..., None]
            step = np.nan_to_num(step, posinf=0, neginf=0) * 0.8
            c += step
            if np.abs(step).max() < 1e-7:
                break
    return c[..., 0]


def _error_of_mean(series: np.ndarray) -> float:
    """Return the Monte Carlo standard error of the mean of draws by (chain, draw)."""
    return float(_arviz().mcse(series)) if np.ptp(series) > 1e-100 else 0.0


@cache
def _arviz() -> Any:
    """Import ArviZ, silencing its version notice and Matplotlib's warning on a read-only home."""
    with warnings.catch_warnings(), without_matplotlib_log(), ExitStack() as undo:
        warnings.simplefilter("ignore")
        try:
            import arviz
        except OSError:  # ArviZ 0.23 must write the announcement's date in the user's cache.
            name = "XDG_CACHE_HOME"
            if name in os.environ:
                undo.callback(os.environ.update, {name: os.environ[name]})
            undo.callback(os.environ.pop, name)
            os.environ[name] = undo.enter_context(tempfile.TemporaryDirectory())
            import arviz

    return arviz
