"""Bounds the KL of a release that hides latents, by a guess at its log likelihood ratio.

For any such critic T, KL ≥ E_a T − log E_b exp T (Donsker and Varadhan 1975). The best T follows
the ratio of the two posteriors, which is known at every node, so it can be fitted by regression.
"""

import numpy as np

from auditor.posterior.divergences import cell_logs, jackknifed_kl
from auditor.posterior.nodes import effective_size
from auditor.spec.claims import Claim
from auditor.stats.divergences import normalised

_MOST_ENTRIES, _CELLS = 64, 48
# No one draw on b may carry more than the inverse of this, as a share of E_b exp T.
_LEAST_DRAWS_IN_TAIL = 6
# Draws from chains are worth about this share of independent ones.
_EFFICIENCY = 0.6


def by_critic(
    log_p: np.ndarray, log_q: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's bound and its standard error, from arrays by (pair, replicate, node).

    The scores are capped, since the nodes cannot show a mean that much rarer outputs would decide.

    Guarantee: asymptotic in the number of nodes.
    Assumes: no replicate's scores were fitted on that replicate.
    """
    on_b = normalised(log_q.reshape(len(log_q), -1))
    room = np.log(np.maximum(effective_size(on_b) / _LEAST_DRAWS_IN_TAIL, np.e))
    cap = (np.exp(on_b) * scores.reshape(on_b.shape)).sum(axis=1) + room
    scores = np.minimum(scores, cap[:, None, None])
    return jackknifed_kl(log_p, scores, log_q, log_q + scores)


def by_cells(
    log_p: np.ndarray, log_q: np.ndarray, scores: np.ndarray, claim: Claim, draws: int
) -> np.ndarray:
    """Estimate each pair's loss on cells of equally many nodes, in the order of their scores.

    The estimate is low, since no cell is rare.
    """
    order = np.argsort(scores.reshape(len(scores), -1), axis=1)
    starts = np.arange(_CELLS) * order.shape[1] // _CELLS
    p, q = (
        np.add.reduceat(np.take_along_axis(np.exp(side).reshape(order.shape), order, 1), starts, 1)
        for side in (log_p, log_q)
    )
    return claim._loss_of_draws(*cell_logs(p, q, 1 / order.shape[1]), draws)


def fitted_scores(releases: np.ndarray, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """Regress each pair's log ratio on the releases and their squares, across two halves.

    All the pairs have the same `releases`, by (replicate, node, entry). Each half of the
    replicates is scored by the fit to the other.
    """
    count, replicates, size = log_p.shape
    with np.errstate(invalid="ignore"):
        # This is the log ratio where that is small, and tells a's nodes from b's where it is not.
        ratios = 2 * np.tanh(np.nan_to_num(log_p - log_q) / 2).reshape(count, -1)
    # The least is taken on b, so that one pair's uneven weights cannot spoil the others' fits.
    mass = (np.exp(log_p).mean(axis=0) + np.exp(log_q).min(axis=0)).ravel()
    entries = np.nan_to_num(releases).clip(-1e60, 1e60).reshape(mass.size, -1)
    is_first = np.arange(mass.size) < replicates // 2 * size
    scores = np.empty(ratios.shape)
    for fitted in (is_first, ~is_first):
        own = entries[fitted], ratios[:, fitted], mass[fitted] / mass[fitted].sum()
        scores[:, ~fitted] = _predicted(*own, entries[~fitted])
    return scores.reshape(log_p.shape)


def _predicted(
    entries: np.ndarray, ratios: np.ndarray, mass: np.ndarray, others: np.ndarray
) -> np.ndarray:
    """Fit linear terms and then squares, shrinking each set by the share that noise explains.

    The fit is scaled up to a log ratio, as in Fisher's linear discriminant.
    """
    centres = mass @ entries
    spreads = np.sqrt(mass @ (entries - centres) ** 2)
    varied = np.flatnonzero(spreads > 1e-9 * np.abs(centres) + 1e-12)
    standard = (np.concatenate([entries, others])[:, varied] - centres[varied]) / spreads[varied]
    standard, size = standard.clip(-6, 6), mass.size
    effective = _EFFICIENCY / (mass**2).sum()
    levels = ratios @ mass
    left, explained = ratios - levels[:, None], np.zeros(len(ratios))
    predicted = np.tile(levels[:, None], (1, len(others)))
    earlier = np.ones((len(standard), 1))
    for features in (standard, standard**2):
        features = features - earlier @ (earlier[:size].T * mass @ features[:size])
        moved = np.abs(left * mass @ features[:size]).mean(axis=0)
        features = features[:, np.argsort(-moved)[:_MOST_ENTRIES]]
        sizes, axes = np.linalg.eigh(features[:size].T * mass @ features[:size])
        basis = features @ (axes[:, sizes > 1e-8] / np.sqrt(sizes[sizes > 1e-8]))
        slopes = left * mass @ basis[:size]
        left = left - slopes @ basis[:size].T
        noise = basis.shape[1] * (left**2 @ mass) / max(effective - basis.shape[1], 1)
        kept = np.clip(1 - noise / ((slopes**2).sum(axis=1) + 1e-300), 0, 1)
        predicted += kept[:, None] * slopes @ basis[size:].T
        explained += kept**2 * (slopes**2).sum(axis=1)
        earlier = np.hstack([earlier, basis])
    return predicted / np.maximum(1 - explained / 4, 0.05)[:, None]
