"""Whether chains can be believed, by ArviZ's diagnostics (Vehtari and others 2021)."""

import os
import tempfile
import warnings
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from auditor.posterior.chains import Chains
from auditor.quiet import without_matplotlib_log

MOST_R_HAT = 1.05
LEAST_ESS = 100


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
