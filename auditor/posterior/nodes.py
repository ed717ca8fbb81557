"""Posteriors as weighted nodes, however they were found.

Two posteriors as masses on one set of nodes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_expit, logsumexp

from auditor.posterior.chains import Chains
from auditor.posterior.density import Density, Targets
from auditor.spec.datasets import Dataset, take
from auditor.stats.divergences import log_total, normalised
from auditor.stats.intervals import jackknife, standard_errors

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


class Laws(NamedTuple):
    """By pair, replicate and node. Masses are about normalised."""

    log_p: np.ndarray
    log_q: np.ndarray
    values: np.ndarray
    # The log(Z_a / Z_b) that the masses were made with.
    offset: np.ndarray
    # What replicates cannot show: a standard error in that offset; rounding and a grid's edge.
    doubt: np.ndarray
    slack: np.ndarray
    are_draws: bool

    def reversed(self) -> "Laws":
        return self._replace(log_p=self.log_q, log_q=self.log_p, offset=-self.offset)

    def take(self, rows: np.ndarray) -> "Laws":
        return Laws._make([*(np.asarray(array)[rows] for array in self[:-1]), self.are_draws])

    @property
    def flat(self) -> tuple[np.ndarray, np.ndarray]:
        return self.log_p.reshape(len(self.offset), -1), self.log_q.reshape(len(self.offset), -1)

    def standard_errors(self, error_rate: float) -> float:
        return standard_errors(self.log_p.shape[1], error_rate, are_draws=self.are_draws)

    def jackknifed(
        self, statistic: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A statistic of the unnormalised masses, and its standard error."""
        count, replicates, _ = self.log_p.shape
        left_out = [
            statistic(*(np.delete(side, k, axis=1).reshape(count, -1) for side in self[:2]))
            for k in range(replicates)
        ]
        whole = statistic(*self.flat)
        return whole, jackknife(whole, np.array(left_out))[1]


def log_ratios(nodes: Nodes, other: Density, stack: Dataset) -> np.ndarray:
    """At each node, its own log density less that on the other dataset.

    It is +inf only where the other's support provably ends. Any other zero is taken to be an
    underflow, and gets the highest finite ratio.
    """
    with np.errstate(invalid="ignore"):
        ratios = nodes.log_density - other.at_values(nodes.values, stack)
    is_live = nodes.log_mass > -np.inf
    is_lost = is_live & ~np.isfinite(ratios)
    ratios = np.where(is_live & ~is_lost, ratios, -np.inf)
    highest = np.nan_to_num(ratios.max(axis=1, keepdims=True), neginf=0.0)
    stand_in = highest.copy()
    rows = np.flatnonzero(is_lost.sum(axis=1) >= 2)
    if rows.size:
        heaviest = np.argsort(np.where(is_lost, -nodes.log_mass, np.inf)[rows], axis=1)[:, :2]
        is_proven = other.excludes(nodes.values[rows[:, None], heaviest], take(stack, rows))
        stand_in[rows[is_proven.all(axis=1)]] = np.inf
    return np.where(is_lost, stand_in, np.where(is_live, ratios, highest))


def reweighted(nodes: Nodes, ratios: np.ndarray) -> Laws:
    """On a's nodes alone, by importance sampling. It suits a b that is close to a."""
    log_q = nodes.log_mass - ratios
    total = np.nan_to_num(log_total(log_q), neginf=0.0)
    log_p, log_q, values = (
        _by_replicate(x, nodes) for x in (nodes.log_mass, log_q - total[:, None], nodes.values)
    )
    return Laws(log_p, log_q, values, -total, np.zeros(total.size), _slack(nodes), nodes.are_draws)


def pooled(
    on_a: Nodes,
    on_b: Nodes,
    ratios: tuple[np.ndarray, np.ndarray],
    offset: np.ndarray,
    error: np.ndarray,
) -> Laws:
    """On the nodes of both. Each node's mass is shared out in the ratio of the two densities.

    `ratios` are log p̃_a − log p̃_b at each side's nodes, and `error` is that of `offset`.
    """

    def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.concatenate([_by_replicate(first, on_a), _by_replicate(second, on_b)], axis=2)

    log_mass = joined(*map(normalised, (on_a.log_mass, on_b.log_mass)))
    with np.errstate(invalid="ignore"):
        odds = joined(*ratios) - offset[:, None, None]
        log_p, log_q = log_mass + log_expit(odds), log_mass + log_expit(-odds)
        # Replicates show the offset's error only as far as the two laws overlap.
        overlap = 2 * np.exp(logsumexp(log_p + log_expit(-odds), axis=(1, 2)))
    doubt, slack = error * np.clip(1 - overlap, 1e-300, 1), _slack(on_a) + _slack(on_b)
    return Laws(
        log_p, log_q, joined(on_a.values, on_b.values), offset, doubt, slack, on_a.are_draws
    )


def _by_replicate(array: np.ndarray, nodes: Nodes) -> np.ndarray:
    return array.reshape(len(array), nodes.replicates, -1, *array.shape[2:])


def _slack(nodes: Nodes) -> np.ndarray:
    heaviest = np.take_along_axis(nodes.log_density, nodes.log_mass.argmax(axis=1)[:, None], 1)
    return 1e-10 + 1e-13 * np.abs(heaviest[:, 0]) + nodes.unseen
