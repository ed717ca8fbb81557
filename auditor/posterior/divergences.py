"""Bounds the divergence between the releases of two posteriors, allowing for numerical error.

If the release determines every latent, the divergence is computed on the integration nodes. Any
other release is reduced to a score, which is cut into a few cells. By the data-processing
inequality, that gives a lower bound.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit

from auditor.core.releases import is_finely_varied
from auditor.posterior.nodes import NodeMasses, effective_size
from auditor.spec.claims import Claim, EventClaim, KLPrivacy
from auditor.stats.divergences import log_total, normalised
from auditor.stats.intervals import Bounds, jackknife, standard_errors

_MOST_ENTRIES = 48
_MOST_CELLS = 40
# Cells are made wide enough to hold about this many effective nodes.
LEAST_NODES = 30

_LEAST_REPLICATES_TO_SPLIT = 16
# The candidate events have these log odds on a.
_EVENT_LOG_ODDS = np.linspace(-45, 12, 1500)


class WeightedReleases(NamedTuple):
    """These are one dataset's releases and their log masses, indexed by replicate and node."""

    releases: np.ndarray
    log_mass: np.ndarray

    def part(self, replicates: slice) -> "WeightedReleases":
        return WeightedReleases(self.releases[replicates], self.log_mass[replicates])


class QuadraticScore(NamedTuple):
    """This sum of quadratics in some entries stands in for the log likelihood ratio."""

    entries: np.ndarray
    centres: np.ndarray
    weights: np.ndarray
    square_weights: np.ndarray
    # This is the squared distance between the score's means on a and b, over its pooled variance.
    separation: float

    def __call__(self, releases: np.ndarray) -> np.ndarray:
        offsets = _finite_clipped(releases[..., self.entries]) - self.centres
        # Rounding keeps outputs together that differ only by floating-point error.
        return (offsets @ self.weights + offsets**2 @ self.square_weights).round(5)

    def as_data(self) -> dict[str, Any]:
        names = ("entries", "centres", "weights", "square_weights")
        return {"kind": "quadratic"} | {name: getattr(self, name).tolist() for name in names}


class CellMasses(NamedTuple):
    """These are the masses of a score's cells on a and on b, indexed by replicate and cell."""

    p: np.ndarray
    q: np.ndarray
    edges: np.ndarray
    # A cell could have this much mass without any node showing it.
    unseen: float

    @property
    def is_saturated(self) -> bool:
        """Return whether much of a's mass lies where b has almost none."""
        p, q = self.p.sum(axis=0), self.q.sum(axis=0)
        return bool(p[q < self.unseen / 100].sum() > 4 * self.unseen)


class Partition(NamedTuple):
    """A partition cuts a fitted score into cells, or the log density ratio if `score` is None."""

    score: QuadraticScore | None
    table: CellMasses
    are_draws: bool


def on_nodes(laws: NodeMasses, claim: Claim, draws: int, error_rate: float | None) -> Bounds:
    """Bound each pair's loss, for a release that determines every latent.

    With no error rate, the limits leave out the numerical error.

    Guarantee: the bounds are asymptotic in the number of nodes. `upper` is finite only for a loss
    that is a mean, since rare events could raise any other.
    Assumes: the nodes cover both posteriors, and the replicates are independent.
    """
    is_mean = claim._is_mean and (draws == 1 or claim._adds_over_draws)
    # The last few draws of a tail say nothing of its mass.
    if laws.are_draws and not (is_mean or laws.has_tail):
        each = [
            on_cells(by_ratio(laws, row), claim, draws, error_rate)
            for row in range(laws.offset.size)
        ]
        return widened(Bounds.of_each(each), laws, draws, error_rate)

    is_one_event = isinstance(claim, EventClaim) and draws == 1 and not is_mean
    if is_one_event and error_rate and laws.log_p.shape[1] >= _LEAST_REPLICATES_TO_SPLIT:
        assert isinstance(claim, EventClaim)
        each = [_on_held_out_event(laws, row, claim, error_rate) for row in range(laws.offset.size)]
        return widened(Bounds.of_each(each), laws, draws, error_rate)

    def loss(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
        return claim._loss_of_draws(normalised(log_p), normalised(log_q), draws)

    if error_rate is None:
        estimate = loss(*laws.flat)
        return Bounds(estimate, estimate, estimate + (0 if is_mean else np.inf))
    if isinstance(claim, KLPrivacy):
        with np.errstate(invalid="ignore"):
            ratios = laws.log_p - laws.log_q
        of_one = jackknifed_kl(laws.log_p, ratios, laws.log_q, laws.log_p)
        estimate, error = draws * np.array(of_one)
    else:
        estimate, error = laws.jackknifed(loss)
    width = laws.standard_errors(error_rate) * error
    with np.errstate(invalid="ignore"):
        bounds = Bounds(estimate - width, estimate, estimate + (width if is_mean else np.inf))
    return widened(bounds, laws, draws, error_rate)


@np.errstate(all="ignore")
def jackknifed_kl(
    log_p: np.ndarray, scores: np.ndarray, log_q: np.ndarray, log_tilted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return E_p T − log E_q exp T and its standard error, from arrays by (pair, replicate, node).

    The masses need not be normalised. `log_tilted` is `log_q` plus the scores T.
    """
    count, p = log_p.shape[1], np.exp(log_p)
    # The first row keeps all the replicates, and each later row leaves one out.
    is_kept = np.eye(count + 1, count, -1)[:, None] == 0
    weighted, total = (
        np.where(is_kept, part.sum(axis=2), 0.0).sum(axis=2)
        for part in (np.where(p > 0, p * scores, 0.0), p)
    )
    tilted, plain = (
        log_total(np.where(is_kept, log_total(side), -np.inf)) for side in (log_tilted, log_q)
    )
    each = weighted / total - tilted + plain
    return each[0], jackknife(each[0], each[1:])[1]


def best_threshold(laws: NodeMasses, row: int, claim: EventClaim) -> tuple[float, np.ndarray]:
    """Choose a threshold on the log ratio, and return it with the log masses above it.

    The masses are indexed by side and replicate. The threshold is chosen on the first quarter of
    the replicates, by its worst loss on any of them, because a far tail has few nodes.
    """
    sides = np.array([laws.log_p[row], laws.log_q[row]])
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        ratios = np.nan_to_num(sides[0] - sides[1], nan=-np.inf)
        order = np.argsort(-ratios, axis=1, kind="stable")
        falling = np.take_along_axis(ratios, order, 1)
        above = np.logaddexp.accumulate(np.take_along_axis(sides, order[None], 2), axis=2)
        above = np.concatenate([np.full((*above.shape[:2], 1), -np.inf), above], axis=2)
        ranks = np.searchsorted(above[0, 0, 1:] - above[0, 0, -1], log_expit(_EVENT_LOG_ODDS))
        thresholds = np.nextafter(falling[0, ranks.clip(0, falling.shape[1] - 1)], -np.inf)
        counts = np.array([np.searchsorted(-each, -thresholds) for each in falling])
        masses = np.take_along_axis(above, counts[None], 2)
        shares = (masses - above[..., -1:])[:, : max(1, len(falling) // 4)]
        best = int(np.fmax(claim._event_loss(*shares), 0.0).min(axis=0).argmax())
    return float(thresholds[best]), masses[..., best]


def _on_held_out_event(
    laws: NodeMasses, row: int, claim: EventClaim, error_rate: float
) -> tuple[float, float, float]:
    """Bound the loss of the best threshold's event, on replicates that did not choose it.

    The best of many events on the same nodes has a selection bias, which no jackknife shows.
    """
    first = laws.log_p.shape[1] // 4
    inside = best_threshold(laws, row, claim)[1][:, first:]
    totals = log_total(np.array([laws.log_p[row], laws.log_q[row]]))[:, first:]
    count = inside.shape[1]
    # The first row keeps all the replicates, and each later row leaves one out.
    kept = np.where(np.eye(count + 1, count, -1) > 0, -np.inf, 0.0)
    with np.errstate(all="ignore"):
        shares = log_total(inside[:, None] + kept) - log_total(totals[:, None] + kept)
        losses = np.fmax(claim._event_loss(*shares), 0.0)
    error = float(jackknife(losses[0], losses[1:])[1])
    return float(losses[0]) - laws.standard_errors(error_rate) * error, float(losses[0]), np.inf


def log_normaliser_ratio(laws: NodeMasses, error_rate: float) -> Bounds:
    """Bound log(Z_a / Z_b), under the guarantee and assumptions of `on_nodes`."""
    correction, error = laws.jackknifed(lambda log_p, log_q: log_total(log_p) - log_total(log_q))
    width = laws.standard_errors(error_rate) * (error + laws.offset_error) + laws.slack
    estimate = laws.offset + correction
    return Bounds(estimate - width, estimate, estimate + width)


def at_peak(ratio: np.ndarray, offset: Bounds, draws: int) -> Bounds:
    """Bound the pure epsilon from below, by the unnormalised log density ratio at one point.

    Guarantee: it holds whenever `offset` bounds log(Z_a / Z_b).
    Assumes: `ratio` is at most the true one, at a point that the release determines.
    """
    lower, estimate = (
        np.maximum(draws * (ratio - side), 0.0) for side in (offset.upper, offset.estimate)
    )
    return Bounds(lower, estimate, np.full(ratio.size, np.inf))


def widened(bounds: Bounds, laws: NodeMasses, draws: int, error_rate: float | None) -> Bounds:
    """Widen the bounds by the errors that the spread of the replicates cannot show."""
    if error_rate is None:
        return bounds
    with np.errstate(invalid="ignore"):
        width = draws * (laws.standard_errors(error_rate) * laws.offset_error + laws.slack)
        return Bounds(np.fmax(bounds.lower - width, 0.0), bounds.estimate, bounds.upper + width)


def fitted_score(a: WeightedReleases, b: WeightedReleases) -> QuadraticScore:
    """Fit Fisher's discriminant to the entries that differ most, and to their squares."""
    masses = [np.exp(normalised(side.log_mass.ravel())) for side in (a, b)]
    entries = np.concatenate(
        [
            _finite_clipped(side.releases).reshape(m.size, -1)
            for side, m in zip((a, b), masses, strict=True)
        ]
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
    return QuadraticScore(
        chosen,
        centres[chosen],
        linear / spreads[chosen],
        square / spreads[chosen] ** 2,
        float(gap @ weights),
    )


def by_ratio(laws: NodeMasses, row: int) -> Partition:
    """Partition the nodes by their log density ratio, for a release that reveals every latent."""
    log_p, log_q = laws.log_p[row], laws.log_q[row]
    with np.errstate(invalid="ignore"):
        ratios = np.nan_to_num(log_p - log_q)
    table = by_score(ratios, log_p, log_q, are_draws=laws.are_draws).table
    # Each node's own ratio is known, so no cell can hide mass on b.
    return Partition(None, table._replace(unseen=0.0), laws.are_draws)


def by_score(
    scores: np.ndarray, log_p: np.ndarray, log_q: np.ndarray, *, are_draws: bool
) -> Partition:
    """Partition shared nodes, by (replicate, node), by a score that was not fitted on them."""
    table = _cell_masses((scores, scores), (log_p, log_q), 0.5 if are_draws else 1.0)
    return Partition(None, table, are_draws)


def by_release(a: WeightedReleases, b: WeightedReleases, *, are_draws: bool) -> Partition:
    """Fit a score on a quarter of the replicates, and partition the others by it."""
    first = max(1, len(a.log_mass) // 4)
    score = fitted_score(a.part(slice(first)), b.part(slice(first)))
    a, b = a.part(slice(first, None)), b.part(slice(first, None))
    scores = score(a.releases), score(b.releases)
    table = _cell_masses(scores, (a.log_mass, b.log_mass), 0.5 if are_draws else 1.0)
    return Partition(score, table, are_draws)


def _cell_masses(
    scores: tuple[np.ndarray, np.ndarray],
    log_masses: tuple[np.ndarray, np.ndarray],
    efficiency: float,
) -> CellMasses:
    """Cut a score, given by side, replicate and node, at quantiles of the two laws' mixture.

    `efficiency` discounts the effective sample size, for the autocorrelation of MCMC draws.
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
    return CellMasses(p, q, edges, least / 2)


def cell_logs(p: np.ndarray, q: np.ndarray, unseen: float) -> tuple[np.ndarray, np.ndarray]:
    """Return normalised log masses, with b's raised where its nodes are too few to show it."""
    p, q = (side / side.sum(axis=-1, keepdims=True) for side in (p, q))
    q = np.where(q < unseen, np.minimum(q + unseen, np.maximum(p, q)), q)
    with np.errstate(divide="ignore"):
        return np.log(p), np.log(np.maximum(q, 1e-300))


def detectable_loss_of_cells(claim: Claim, draws: int, unseen: float) -> float:
    """Return the loss that cells would show if the two datasets never gave the same output."""
    return float(claim._loss_of_draws(*cell_logs(np.eye(2)[0], np.eye(2)[1], unseen), draws))


def on_cells(
    partition: Partition, claim: Claim, draws: int, error_rate: float | None
) -> tuple[float, float, float]:
    """Return a partition's lower bound on the loss, its estimate, and an infinite upper bound.

    Guarantee: the lower bound is asymptotic. With no error rate, it holds only on average.
    Assumes: the replicates are independent, and the score was not fitted on them.
    Source: this is the data-processing inequality, with a jackknife over the replicates.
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
        return estimate, estimate, np.inf
    errors = standard_errors(len(p), error_rate / p.shape[1], are_draws=partition.are_draws)
    return max(0.0, min(estimate, float(whole)) - errors * error), estimate, np.inf


def _finite_clipped(releases: np.ndarray) -> np.ndarray:
    return np.nan_to_num(releases).clip(-1e60, 1e60)
