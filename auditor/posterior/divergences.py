"""A claim's distance between two posteriors' releases, with its numerical error.

The laws of a release that hides some latents, or that reads the data, on a few cells.

A partition can only lower a distance, so this gives lower bounds for any release.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit

from auditor.core.releases import is_finely_varied
from auditor.posterior.nodes import Laws, effective_size
from auditor.spec.claims import Claim, EventClaim
from auditor.stats.divergences import log_total, normalised
from auditor.stats.intervals import Bounds, jackknife, standard_errors

_MOST_ENTRIES = 48
_MOST_CELLS = 40
# A cell is judged on at least this many effective nodes.
LEAST_NODES = 30


class Side(NamedTuple):
    """One dataset's releases and their log masses, by replicate and node."""

    releases: np.ndarray
    log_mass: np.ndarray

    def part(self, replicates: slice) -> "Side":
        return Side(self.releases[replicates], self.log_mass[replicates])


class Score(NamedTuple):
    """A quadratic in each of some entries, which stands in for the log likelihood ratio."""

    entries: np.ndarray
    centres: np.ndarray
    weights: np.ndarray
    square_weights: np.ndarray
    # The squared distance between the two laws' means of it, in units of its spread.
    separation: float

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        offsets = _tame(releases[..., self.entries]) - self.centres
        # Rounded, so that outputs which differ by rounding error stay together.
        return (offsets @ self.weights + offsets**2 @ self.square_weights).round(5)

    def as_data(self) -> dict[str, Any]:
        names = ("entries", "centres", "weights", "square_weights")
        return {"kind": "quadratic"} | {name: getattr(self, name).tolist() for name in names}


class Table(NamedTuple):
    """Masses by replicate and cell."""

    p: np.ndarray
    q: np.ndarray
    edges: np.ndarray
    # The mass that a cell could have without its nodes showing it.
    unseen: float

    @property
    def is_saturated(self) -> bool:
        """Whether much of a's mass lies where b has next to none."""
        p, q = self.p.sum(axis=0), self.q.sum(axis=0)
        return bool(p[q < self.unseen / 100].sum() > 4 * self.unseen)


def _tame(releases: np.ndarray) -> np.ndarray:
    return np.nan_to_num(releases).clip(-1e60, 1e60)


def fitted_score(a: Side, b: Side) -> Score:
    """Fisher's discriminant."""
    masses = [np.exp(normalised(side.log_mass.ravel())) for side in (a, b)]
    entries = np.concatenate(
        [_tame(side.releases).reshape(m.size, -1) for side, m in zip((a, b), masses, strict=True)]
    )
    mass, signed = np.concatenate(masses) / 2, np.concatenate([masses[0], -masses[1]])
    entries, signed, mass = entries[mass > 1e-14], signed[mass > 1e-14], mass[mass > 1e-14]
    centres = mass @ entries / mass.sum()
    spreads = np.sqrt(mass @ (entries - centres) ** 2)
    varied = np.flatnonzero(spreads > 1e-9 * np.abs(centres))
    # A tiny entry is in small units, or else it is what rounding left of a zero.
    varied = varied[[spreads[k] > 1e-12 or is_finely_varied(entries[:, k]) for k in varied]]
    standard = (entries[:, varied] - centres[varied]) / spreads[varied]
    moved = np.abs(signed @ standard) + np.abs(signed @ standard**2) / 2
    kept = np.sort(np.argsort(-moved, kind="stable")[:_MOST_ENTRIES])
    features = np.concatenate([standard[:, kept], standard[:, kept] ** 2], axis=1)
    features -= mass @ features
    gap, covariance = signed @ features, features.T * mass @ features
    weights = np.linalg.solve(covariance + 1e-10 * np.eye(gap.size), gap)
    chosen, (linear, square) = varied[kept], weights.reshape(2, -1)
    return Score(
        chosen,
        centres[chosen],
        linear / spreads[chosen],
        square / spreads[chosen] ** 2,
        float(gap @ weights),
    )


def tabulated(
    scores: tuple[np.ndarray, np.ndarray],
    log_masses: tuple[np.ndarray, np.ndarray],
    efficiency: float,
) -> Table:
    """Cut a score, given by side, replicate and node, at quantiles of the two laws together.

    `efficiency` is the share of its nodes that a chain's draws are worth.
    """
    masses = [np.exp(normalised(side.ravel())).reshape(side.shape) for side in log_masses]
    size = efficiency * float(min(effective_size(side.ravel()) for side in log_masses))
    least = min(0.3, LEAST_NODES / max(size, 1.0))
    values, mass = (np.concatenate([x.ravel() for x in pair]) for pair in (scores, masses))
    order = np.argsort(values, kind="stable")
    levels = [least]
    for level in expit(np.linspace(logit(least), -logit(least), _MOST_CELLS - 1)):
        if level - levels[-1] >= least:
            levels.append(level)
    ranks = np.searchsorted(mass[order].cumsum() / 2, levels).clip(0, values.size - 1)
    edges = np.unique(values[order][ranks])
    p, q = (
        np.array(
            [
                np.bincount(np.searchsorted(edges, s), m, _MOST_CELLS)
                for s, m in zip(*side, strict=True)
            ]
        )
        for side in zip(scores, masses, strict=True)
    )
    return Table(p, q, edges, least / 2)


_LEAST_TO_SPLIT = 16
# The log odds, on a, of the events that are tried.
_LEVELS = np.linspace(-45, 12, 1500)


class Partition(NamedTuple):
    score: Score | None
    table: Table
    are_draws: bool


def on_nodes(laws: Laws, claim: Claim, draws: int, error_rate: float | None) -> Bounds:
    """For a release that determines every latent. With no error rate, only the estimate is found.

    Guarantee: asymptotic, in the nodes. `upper` is given only for means, which tails do not move.
    Assumes: the nodes cover both posteriors, and replicates are independent.
    """
    is_mean = claim._is_mean and (draws == 1 or claim._adds_over_draws)
    if laws.are_draws and not is_mean:  # The last few draws of a tail say nothing of its mass.
        each = [
            on_cells(by_ratio(laws, row), claim, draws, error_rate)
            for row in range(laws.offset.size)
        ]
        return widened(Bounds.of_each(each), laws, draws, error_rate)

    is_one_event = isinstance(claim, EventClaim) and draws == 1 and not is_mean
    if is_one_event and error_rate and laws.log_p.shape[1] >= _LEAST_TO_SPLIT:
        assert isinstance(claim, EventClaim)
        each = [_on_frozen_event(laws, row, claim, error_rate) for row in range(laws.offset.size)]
        return widened(Bounds.of_each(each), laws, draws, error_rate)

    def loss(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return claim._loss_of_draws(normalised(log_p), normalised(log_q), draws)

    if error_rate is None:
        estimate = loss(*laws.flat)
        return Bounds(np.zeros(estimate.shape), estimate, np.full(estimate.shape, np.inf))
    estimate, error = laws.jackknifed(loss)
    width = laws.standard_errors(error_rate) * error
    with np.errstate(invalid="ignore"):
        bounds = Bounds(estimate - width, estimate, estimate + (width if is_mean else np.inf))
    return widened(bounds, laws, draws, error_rate)


def best_threshold(laws: Laws, row: int, claim: EventClaim) -> tuple[float, np.ndarray]:
    """A log ratio, chosen on a quarter of the replicates, and each one's log masses above it.

    The masses are by side and replicate. A far tail has few nodes, so a threshold is judged by
    the worst that it does on any of those replicates.
    """
    sides = np.array([laws.log_p[row], laws.log_q[row]])
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        ratios = np.nan_to_num(sides[0] - sides[1], nan=-np.inf)
        order = np.argsort(-ratios, axis=1, kind="stable")
        falling = np.take_along_axis(ratios, order, 1)
        above = np.logaddexp.accumulate(np.take_along_axis(sides, order[None], 2), axis=2)
        above = np.concatenate([np.full((*above.shape[:2], 1), -np.inf), above], axis=2)
        ranks = np.searchsorted(above[0, 0, 1:] - above[0, 0, -1], log_expit(_LEVELS))
        thresholds = np.nextafter(falling[0, ranks.clip(0, falling.shape[1] - 1)], -np.inf)
        counts = np.array([np.searchsorted(-each, -thresholds) for each in falling])
        masses = np.take_along_axis(above, counts[None], 2)
        shares = (masses - above[..., -1:])[:, : max(1, len(falling) // 4)]
        best = int(np.fmax(claim._event_loss(*shares), 0.0).min(axis=0).argmax())
    return float(thresholds[best]), masses[..., best]


def _on_frozen_event(
    laws: Laws, row: int, claim: EventClaim, error_rate: float
) -> tuple[float, float, float]:
    """The best of many events on the same nodes would be partly luck, which no jackknife shows."""
    first = laws.log_p.shape[1] // 4
    inside = best_threshold(laws, row, claim)[1][:, first:]
    totals = log_total(np.array([laws.log_p[row], laws.log_q[row]]))[:, first:]
    count = inside.shape[1]
    # All the replicates, and then all but each in turn.
    kept = np.where(np.eye(count + 1, count, -1) > 0, -np.inf, 0.0)
    with np.errstate(all="ignore"):
        shares = log_total(inside[:, None] + kept) - log_total(totals[:, None] + kept)
        losses = np.fmax(claim._event_loss(*shares), 0.0)
    error = float(jackknife(losses[0], losses[1:])[1])
    return float(losses[0]) - laws.standard_errors(error_rate) * error, float(losses[0]), np.inf


def log_normaliser_ratio(laws: Laws, error_rate: float) -> Bounds:
    """log(Z_a / Z_b). Guarantee: asymptotic, as `on_nodes`."""
    correction, error = laws.jackknifed(lambda log_p, log_q: log_total(log_p) - log_total(log_q))
    width = laws.standard_errors(error_rate) * (error + laws.doubt) + laws.slack
    estimate = laws.offset + correction
    return Bounds(estimate - width, estimate, estimate + width)


def at_peak(ratio: np.ndarray, offset: Bounds, draws: int) -> Bounds:
    """The pure epsilon that a point's log ratio shows. A higher point may exist.

    Guarantee: that of `offset`, which bounds log(Z_a / Z_b).
    Assumes: `ratio` is at most the true one, at a point that the release determines.
    """
    lower, estimate = (
        np.maximum(draws * (ratio - side), 0.0) for side in (offset.upper, offset.estimate)
    )
    return Bounds(lower, estimate, np.full(ratio.size, np.inf))


def widened(bounds: Bounds, laws: Laws, draws: int, error_rate: float | None) -> Bounds:
    """By the errors that the replicates cannot show."""
    errors = laws.standard_errors(error_rate) if error_rate else 0.0
    with np.errstate(invalid="ignore"):
        width = draws * (errors * laws.doubt + laws.slack)
        return Bounds(np.fmax(bounds.lower - width, 0.0), bounds.estimate, bounds.upper + width)


def by_ratio(laws: Laws, row: int) -> Partition:
    """Cut by each node's own log ratio, which only a release of every latent gives away."""
    log_p, log_q = laws.log_p[row], laws.log_q[row]
    with np.errstate(invalid="ignore"):
        ratios = np.nan_to_num(log_p - log_q)
    table = tabulated((ratios, ratios), (log_p, log_q), 0.5 if laws.are_draws else 1.0)
    # Each node's own ratio is known.
    return Partition(None, table._replace(unseen=0.0), laws.are_draws)


def by_release(a: Side, b: Side, *, are_draws: bool) -> Partition:
    """A quarter of the replicates choose the score, and the others are cut by it."""
    first = max(1, len(a.log_mass) // 4)
    score = fitted_score(a.part(slice(first)), b.part(slice(first)))
    a, b = a.part(slice(first, None)), b.part(slice(first, None))
    scores = score(a.releases), score(b.releases)
    table = tabulated(scores, (a.log_mass, b.log_mass), 0.5 if are_draws else 1.0)
    return Partition(score, table, are_draws)


def cell_logs(p: np.ndarray, q: np.ndarray, unseen: float) -> tuple[np.ndarray, np.ndarray]:
    """Normalised, with b's mass raised in cells where its nodes are too few to show it."""
    p, q = (side / side.sum(axis=-1, keepdims=True) for side in (p, q))
    q = np.where(q < unseen, np.minimum(q + unseen, np.maximum(p, q)), q)
    with np.errstate(divide="ignore"):
        return np.log(p), np.log(np.maximum(q, 1e-300))


def detectable_loss_of_cells(claim: Claim, draws: int, unseen: float) -> float:
    """What cells would show if the two datasets never gave the same output."""
    return float(claim._loss_of_draws(*cell_logs(np.eye(2)[0], np.eye(2)[1], unseen), draws))


def on_cells(
    partition: Partition, claim: Claim, draws: int, error_rate: float | None
) -> tuple[float, float, float]:
    """The lower bound, the estimate, and an infinite upper bound.

    Guarantee: asymptotic. It bounds the release's distance from below only.
    Assumes: independent replicates, and a score that was not fitted on them.
    Source: the data-processing inequality, with a jackknife over the replicates.
    """
    p, q, _, unseen = partition.table
    whole, left_out = (
        claim._loss_of_draws(
            *cell_logs(p.sum(axis=0) - less_p, q.sum(axis=0) - less_q, unseen), draws
        )
        for less_p, less_q in ((0.0, 0.0), (p, q))
    )
    unbiased, error = map(float, jackknife(whole, left_out))
    estimate = unbiased if claim._is_smooth else float(whole)
    if not error_rate:
        return 0.0, estimate, np.inf
    errors = standard_errors(len(p), error_rate / p.shape[1], are_draws=partition.are_draws)
    return max(0.0, min(estimate, float(whole)) - errors * error), estimate, np.inf
