"""Two posteriors as masses on one set of nodes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit, logsumexp

from auditor.posterior.density import Density
from auditor.posterior.nodes import Nodes
from auditor.spec.datasets import Dataset, take
from auditor.stats.intervals import jackknife, standard_errors
from auditor.stats.log_space import log_total, normalised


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
