"""Whether chains can be believed, and the ratio of their normalisers by bridge sampling."""

import math
import os
import tempfile
import warnings
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logsumexp

from auditor.posterior.chains import Chains
from auditor.quiet import without_matplotlib_log

MOST_R_HAT = 1.05
LEAST_ESS = 100

_LEAST_SHARED_DRAWS = 20


@cache
def _arviz() -> Any:
    """On import it announces its next version, and its Matplotlib complains of a read-only home."""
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


class Health(NamedTuple):
    r_hat: float
    ess: float
    divergences: int

    @property
    def trouble(self) -> str | None:
        if self.divergences:
            return (
                f"NUTS had {self.divergences:,} divergent transitions. Their usual cause is a "
                "funnel: use the non-centred form of a hierarchical prior, and bound a learned "
                "scale away from 0"
            )
        if not self.r_hat <= MOST_R_HAT:
            return (
                f"chains that started far apart disagree (R-hat {self.r_hat:.3g}, above "
                f"{MOST_R_HAT}), so the posterior may have several modes"
            )
        if not self.ess >= LEAST_ESS:
            return (
                f"the chains mix slowly (effective sample size {self.ess:.0f}, under {LEAST_ESS})"
            )
        return None


def health_of(chains: Chains) -> Health:
    """Of the log density, and of the numbers that look worst by quicker measures."""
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
    return Health(float(r_hat), float(ess), int(chains.is_divergent.sum()))


def error_of_mean(series: np.ndarray) -> float:
    """The Monte Carlo standard error, for draws by (chain, draw)."""
    return float(_arviz().mcse(series)) if np.ptp(series) > 1e-100 else 0.0


def balance(
    on_a: np.ndarray, on_b: np.ndarray, log_mass_a: np.ndarray, log_mass_b: np.ndarray
) -> np.ndarray:
    """log(Z_a / Z_b), from f = log p̃_a − log p̃_b at weighted nodes of each, along the last axis.

    It is the c for which E_a σ(c − f) = E_b σ(f − c).
    """
    with np.errstate(all="ignore"):
        guesses = [
            (np.exp(mass) * np.nan_to_num(f, posinf=0, neginf=0)).sum(axis=-1, keepdims=True)
            for f, mass in ((on_a, log_mass_a), (on_b, log_mass_b))
        ]
        c = (guesses[0] + guesses[1]) / 2
        for _ in range(100):
            step = logsumexp(log_mass_b + log_expit(on_b - c), axis=-1, keepdims=True)
            step -= logsumexp(log_mass_a + log_expit(c - on_a), axis=-1, keepdims=True)
            step = np.nan_to_num(step, posinf=0, neginf=0) * 0.8
            c += step
            if np.abs(step).max() < 1e-7:
                break
    return c[..., 0]


def bridged(on_a: np.ndarray, on_b: np.ndarray) -> tuple[float, float]:
    """That log ratio from draws by (chain, draw), and its standard error.

    Guarantee: asymptotic. The error is infinite if the two laws hardly overlap.
    Assumes: each set of chains has converged.
    Source: the error as in Frühwirth-Schnatter (2004), with ArviZ's for each of the two means.
    """
    even = [np.full(side.size, -math.log(side.size)) for side in (on_a, on_b)]
    c = float(balance(on_a.ravel(), on_b.ravel(), *even))
    shares = expit(c - on_a), expit(on_b - c)
    if not all(share.sum() >= _LEAST_SHARED_DRAWS for share in shares):
        return c, math.inf
    return c, math.hypot(*(error_of_mean(share) / share.mean() for share in shares))
