"""Posteriors as weighted nodes, however they were found."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from auditor.posterior.chains import Chains
from auditor.posterior.density import Density, Targets
from auditor.spec.datasets import Dataset, take

UNDEFINED = "the model gives the data no probability under any latent value that was tried"
UNSEEN_MODES = (
    "the posterior was integrated numerically, from starts far apart; unseen modes are not excluded"
)


class Account(NamedTuple):
    """How one posterior was computed."""

    # Why it cannot be believed, to follow "because".
    trouble: str | None = None
    diagnostics: dict[str, Any] | None = None
    chains: Chains | None = None


def worst_diagnostics(accounts: Sequence[Account]) -> dict[str, Any]:
    """Over several posteriors that were computed in the same way."""
    found = [account.diagnostics for account in accounts if account.diagnostics]
    worst: dict[str, Any] = {"integrator": min, "ess": min, "divergences": sum}
    return {name: worst.get(name, max)(each[name] for each in found) for name in found[0]}


class Nodes(NamedTuple):
    """By target and node. The nodes form independent replicates, each of which lies together."""

    values: np.ndarray
    # Normalised.
    log_mass: np.ndarray
    log_density: np.ndarray
    # NaN for chains, which do not give it.
    log_normaliser: np.ndarray
    # The share of the mass that lies beyond a grid.
    unseen: np.ndarray
    replicates: int
    accounts: Sequence[Account]
    # How many points each target's density was read at.
    runs: int

    def take(self, rows: np.ndarray) -> "Nodes":
        return self._replace(
            values=self.values[rows],
            log_mass=self.log_mass[rows],
            log_density=self.log_density[rows],
            log_normaliser=self.log_normaliser[rows],
            unseen=self.unseen[rows],
            accounts=[self.accounts[row] for row in rows],
        )

    @property
    def are_draws(self) -> bool:
        return self.accounts[0].chains is not None


def nodes_at(
    density: Density,
    targets: Targets,
    free: np.ndarray,
    log_mass: np.ndarray,
    log_free_density: np.ndarray,
    rng: np.random.Generator,
) -> Nodes:
    """From free points. The caller fills in the replicates and the accounts."""
    count, size = log_mass.shape
    held = targets.held[:, None]
    values, log_jacobian = density.constrained(np.where(np.isnan(held), free, held), targets.data)
    with np.errstate(invalid="ignore"):
        log_normaliser = logsumexp(log_mass, axis=1)
        log_mass, log_density = log_mass - log_normaliser[:, None], log_free_density - log_jacobian
        if density.keeps_discrete:
            seeds = rng.integers(2**50, size=(count, size, 1))
            values, log_chances = density.completed(
                np.concatenate([values, seeds], 2), targets.data
            )
            values = values.reshape(count, -1, density.width)
            log_mass = (log_mass[..., None] + log_chances).reshape(count, -1)
            log_density = density.at_values(values, targets.data)
    # Far out, values round to their bounds and densities lose their digits.
    log_mass = np.where((log_mass > -70) & np.isfinite(log_density), log_mass, -np.inf)
    return Nodes(
        values, log_mass, log_density, log_normaliser, np.zeros(count), 1, [Account()] * count, size
    )


def typical_rounding(density: Density, nodes: Nodes, stack: Dataset) -> float:
    """The mean rounding error of the first target's log density, at quantiles of its nodes."""
    chosen = np.searchsorted(np.exp(nodes.log_mass[0]).cumsum(), (np.arange(16) + 0.382) / 16.7)
    return float(density.errors(nodes.values[:1, chosen], take(stack, [0])).mean())


def effective_size(log_mass: np.ndarray) -> np.ndarray:
    """Kish's, along the last axis. It is 0 where there is no mass."""
    with np.errstate(invalid="ignore"):
        mass = np.exp(log_mass - log_mass.max(axis=-1, keepdims=True))
        return np.nan_to_num(mass.sum(axis=-1) ** 2 / (mass**2).sum(axis=-1))
