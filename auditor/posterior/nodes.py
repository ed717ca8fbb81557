"""Represents posteriors as weighted nodes, and puts two posteriors on one set of nodes.

A node is a quadrature point or an MCMC draw.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_expit, logsumexp

from auditor.posterior.chains import HOPELESS, Chains
from auditor.posterior.density import Density, Targets
from auditor.spec.datasets import Dataset, take
from auditor.stats.divergences import log_total, normalised
from auditor.stats.intervals import jackknife, standard_errors

UNDEFINED = "the model gives the data no probability under any latent value that was tried"
UNSEEN_MODES = (
    "the posterior was integrated numerically, from starts far apart; unseen modes are not excluded"
)
ALIKE_MODES = (
    "the chains lie in different modes that fit the data alike, as when labels switch, and these "
    "were taken to be equally likely"
)
FEW_DIVERGENCES = (
    "a few NUTS transitions diverged even with smaller steps, so a narrow part of the posterior "
    "may have been missed"
)
_CAREFUL_REPLICATES = 16


class IntegrationReport(NamedTuple):
    """An account records how one posterior was computed, and whether it passed its checks."""

    # This says why the posterior cannot be trusted, in words that follow "because".
    failure: str | None = None
    diagnostics: dict[str, Any] | None = None
    chains: Chains | None = None
    # The starts found separate modes. Chains pass in spite of that if the modes are alike.
    has_modes: bool = False

    @property
    def has_estimates(self) -> bool:
        """Return whether the nodes give estimates, which are unreliable if there is a failure."""
        return not self.failure or bool(self.chains and np.isfinite(self.chains.log_density).all())

    @property
    def is_hopeless(self) -> bool:
        """Return whether the nodes may be far from the posterior, or it may be improper."""
        is_stuck = self.chains is not None and self.chains.is_divergent.mean() > HOPELESS.divergent
        return is_stuck or not self.has_estimates


class Nodes(NamedTuple):
    """Nodes are weighted points by target and node, in contiguous independent replicates."""

    values: np.ndarray
    # The masses are normalised, and the densities are not.
    log_mass: np.ndarray
    log_density: np.ndarray
    # Chains give no normaliser, so theirs is NaN.
    log_normaliser: np.ndarray
    # This share of the mass lies beyond the edge of a grid.
    unseen: np.ndarray
    replicates: int
    reports: Sequence[IntegrationReport]
    # Each target's density was evaluated at this many points.
    runs: int

    def take(self, rows: np.ndarray) -> "Nodes":
        return self._replace(
            values=self.values[rows],
            log_mass=self.log_mass[rows],
            log_density=self.log_density[rows],
            log_normaliser=self.log_normaliser[rows],
            unseen=self.unseen[rows],
            reports=[self.reports[row] for row in rows],
        )

    @property
    def are_draws(self) -> bool:
        return self.reports[0].chains is not None

    @property
    def particles(self) -> np.ndarray:
        """Return the draws behind these nodes, by (target, replicate, draw, coordinate)."""
        free = np.array([report.chains.free for report in self.reports if report.chains])
        return free.reshape(len(free), self.replicates, -1, free.shape[-1])


class NodeMasses(NamedTuple):
    """These are two posteriors' nearly normalised masses, by pair, replicate and shared node."""

    log_p: np.ndarray
    log_q: np.ndarray
    values: np.ndarray
    # The masses were computed with this value of log(Z_a / Z_b).
    offset: np.ndarray
    # The replicates do not show this part of the offset's standard error.
    offset_error: np.ndarray
    # Nor do they show this error, which is from rounding and from the mass beyond a grid.
    slack: np.ndarray
    are_draws: bool
    # Draws were added far into the tail where a is more likely than b.
    has_tail: bool = False

    @property
    def are_careful(self) -> bool:
        """Return whether these are a witness's or a dataset's, and so worth more work."""
        return self.log_p.shape[1] >= _CAREFUL_REPLICATES

    def reversed(self) -> "NodeMasses":
        swapped = self._replace(log_p=self.log_q, log_q=self.log_p, offset=-self.offset)
        return swapped._replace(has_tail=False)

    def take(self, rows: np.ndarray | slice) -> "NodeMasses":
        return NodeMasses._make([*(np.asarray(array)[rows] for array in self[:-2]), *self[-2:]])

    def sharing_nodes(self) -> Iterator[slice]:
        """Yield each run of pairs that have the same nodes, as the neighbours of one dataset do."""
        sample = self.values[:, :, [0, self.values.shape[2] // 2, -1]]
        changes = np.flatnonzero((sample[1:] != sample[:-1]).any(axis=(1, 2, 3))) + 1
        yield from itertools.starmap(slice, itertools.pairwise([0, *changes, len(sample)]))

    @property
    def flat(self) -> tuple[np.ndarray, np.ndarray]:
        return self.log_p.reshape(len(self.offset), -1), self.log_q.reshape(len(self.offset), -1)

    def standard_errors(self, error_rate: float) -> float:
        return standard_errors(self.log_p.shape[1], error_rate, are_draws=self.are_draws)

    def jackknifed(
        self, statistic: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a statistic of the unnormalised masses, and its jackknife standard error."""
        count, replicates, _ = self.log_p.shape
        left_out = [
            statistic(*(np.delete(side, k, axis=1).reshape(count, -1) for side in self[:2]))
            for k in range(replicates)
        ]
        whole = statistic(*self.flat)
        return whole, jackknife(whole, np.array(left_out))[1]


def worst_diagnostics(reports: Sequence[IntegrationReport]) -> dict[str, Any]:
    """Combine the diagnostics of several posteriors that one integrator computed."""
    found = [account.diagnostics for account in reports if account.diagnostics]
    worst: dict[str, Any] = {"integrator": min, "ess": min, "divergences": sum}
    return {name: worst.get(name, max)(each[name] for each in found) for name in found[0]}


def unreliable(estimate: float, reason: str) -> str:
    """Word the note that gives an estimate from chains that failed, with the reason."""
    return f"the estimate of {estimate:.3g} is unreliable: {reason}"


def caveats(reports: Sequence[IntegrationReport]) -> list[str]:
    """Return the notes on posteriors that passed their checks, but not cleanly."""
    passed = [report for report in reports if not report.failure]
    diverged = any((report.diagnostics or {}).get("divergences") for report in passed)
    return [ALIKE_MODES] * any(x.has_modes for x in passed) + [FEW_DIVERGENCES] * diverged


def resampled(log_mass: np.ndarray, count: int, offsets: np.ndarray) -> np.ndarray:
    """Choose indices along the last axis by systematic resampling (Kitagawa 1996).

    Each row has a uniform number among the `offsets`.
    """
    with np.errstate(invalid="ignore"):
        mass = np.exp(log_mass - log_mass.max(axis=-1, keepdims=True))
    totals = np.nan_to_num(mass, nan=1.0).reshape(offsets.size, -1).cumsum(axis=1)
    rows = np.arange(offsets.size)[:, None]
    levels = (offsets.reshape(-1, 1) + np.arange(count)) / count
    places = np.searchsorted((totals / totals[:, -1:] + rows).ravel(), levels + rows, "right")
    size = totals.shape[1]
    return (places - rows * size).clip(0, size - 1).reshape(*offsets.shape, count)


def nodes_at(
    density: Density,
    targets: Targets,
    free: np.ndarray,
    log_mass: np.ndarray,
    log_free_density: np.ndarray,
    rng: np.random.Generator,
) -> Nodes:
    """Build nodes from unconstrained points. The caller fills in the replicates and accounts."""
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
        values,
        log_mass,
        log_density,
        log_normaliser,
        np.zeros(count),
        1,
        [IntegrationReport()] * count,
        size,
    )


def typical_rounding(density: Density, nodes: Nodes, stack: Dataset) -> float:
    """Return the mean rounding error of the first target's log density, over a few of its nodes."""
    chosen = np.searchsorted(np.exp(nodes.log_mass[0]).cumsum(), (np.arange(16) + 0.382) / 16.7)
    return float(density.errors(nodes.values[:1, chosen], take(stack, [0])).mean())


def effective_size(log_mass: np.ndarray) -> np.ndarray:
    """Return Kish's effective sample size along the last axis, or 0 where there is no mass."""
    with np.errstate(invalid="ignore"):
        mass = np.exp(log_mass - log_mass.max(axis=-1, keepdims=True))
        return np.nan_to_num(mass.sum(axis=-1) ** 2 / (mass**2).sum(axis=-1))


def log_ratios(
    nodes: Nodes, other: Density, stack: Dataset, known: np.ndarray | None = None
) -> np.ndarray:
    """Return each node's log density, less its log density on the other dataset, unless `known`.

    It is +inf only where the other's support provably ends. Any other zero is taken to be an
    underflow, and gets the highest finite ratio.
    """
    with np.errstate(invalid="ignore"):
        ratios = known
        if ratios is None:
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


def reweighted(nodes: Nodes, ratios: np.ndarray) -> NodeMasses:
    """Put b on a's nodes by importance sampling, which suits a b that is close to a."""
    log_q = nodes.log_mass - ratios
    total = np.nan_to_num(log_total(log_q), neginf=0.0)
    log_p, log_q, values = (
        _by_replicate(x, nodes) for x in (nodes.log_mass, log_q - total[:, None], nodes.values)
    )
    return NodeMasses(
        log_p, log_q, values, -total, np.zeros(total.size), _slack(nodes), nodes.are_draws
    )


def pooled(
    on_a: Nodes,
    on_b: Nodes,
    ratios: tuple[np.ndarray, np.ndarray],
    offset: np.ndarray,
    error: np.ndarray,
) -> NodeMasses:
    """Pool the nodes of both sides, and split each node's mass in the ratio of the two densities.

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
    offset_error, slack = error * np.clip(1 - overlap, 1e-300, 1), _slack(on_a) + _slack(on_b)
    return NodeMasses(
        log_p, log_q, joined(on_a.values, on_b.values), offset, offset_error, slack, on_a.are_draws
    )


def _by_replicate(array: np.ndarray, nodes: Nodes) -> np.ndarray:
    return array.reshape(len(array), nodes.replicates, -1, *array.shape[2:])


def _slack(nodes: Nodes) -> np.ndarray:
    heaviest = np.take_along_axis(nodes.log_density, nodes.log_mass.argmax(axis=1)[:, None], 1)
    return 1e-10 + 1e-13 * np.abs(heaviest[:, 0]) + nodes.unseen
