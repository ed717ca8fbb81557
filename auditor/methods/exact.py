"""Gives the two exact methods their search over pairs, and a witness from two known laws."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import logsumexp

from auditor.core.counts import DELTAS
from auditor.core.events import Axis, Event, cell_codes
from auditor.job import Job
from auditor.methods.histograms import Masses
from auditor.search.event_data import event_as_data
from auditor.search.pairs import affordable_pairs, climb
from auditor.spec.claims import ApproxDP, Claim, EventClaim
from auditor.spec.datasets import Pair

MOST_PAIRS = 400
_ARITHMETIC_ERROR = 1e-8
_HIGHEST_SCORE = 30.0
_MOST_SIMPLIFIED_AXES = 64


def rounded_down(loss: float) -> float:
    """Lower a loss by enough to allow for the rounding of long sums."""
    return max(0.0, loss * (1 - _ARITHMETIC_ERROR) - 1e-13)


def curve(log_p: np.ndarray, log_q: np.ndarray) -> Callable[[], tuple[float, ...]]:
    return lambda: tuple(
        rounded_down(float(ApproxDP(0, delta)._loss(log_p, log_q))) for delta in DELTAS
    )


def worst_pair(job: Job, loss: Callable[[Pair], float | None], most: int) -> Pair | None:
    """Search for the worst pair, for as long as there is time: only its choice is inexact."""
    limit = math.inf if job.budget.has_time_limit else affordable_pairs(job, most)
    budget, is_cut_short = job.budget, job.effort < 1 and not job.budget.is_given
    last_run = budget.used + job.effort * budget.planned if is_cut_short else math.inf

    def within_effort(pair: Pair) -> float | None:
        return loss(pair) if budget.used <= last_run else None

    found = climb(job, within_effort, limit, time_share=0.95, resolution=1e-9)
    return found.best[0].pair if found.best else None


def evidence(
    job: Job,
    axes: tuple[Axis, ...],
    cells: np.ndarray,
    log_p: np.ndarray,
    log_q: np.ndarray,
    unrounded_log_q: np.ndarray | None = None,
) -> dict[str, Any]:
    """Return the event, or the score function, that attains the loss.

    If `log_q` was rounded up for the bound's sake, the event's probability is the unrounded one.
    """
    if not isinstance(job.claim, EventClaim):
        possible = np.flatnonzero(np.maximum(log_p, log_q) > -_HIGHEST_SCORE)
        scores = (log_p[possible] - log_q[possible]).clip(-_HIGHEST_SCORE, _HIGHEST_SCORE)
        return {"event": event_as_data(Event(axes, cells[possible], scores), job.runner)}
    chosen = _best_set(job.claim, log_p, log_q)
    chosen = chosen[np.argsort(-log_p[chosen], kind="stable")]
    others = np.setdiff1d(np.flatnonzero(np.maximum(log_p, log_q) > -np.inf), chosen)
    event = _on_fewest_axes(axes, cells[chosen], cells[others]).simplified()
    sides = log_p, log_q if unrounded_log_q is None else unrounded_log_q
    p, q = (min(1.0, math.exp(logsumexp(side[chosen]))) for side in sides)
    return {"event": event_as_data(event, job.runner), "probability_a": p, "probability_b": q}


def masses(claim: Claim, log_p: np.ndarray, log_q: np.ndarray) -> Masses:
    """Return the two laws for a plot, with the event that `evidence` gives, if it gives one."""
    inside = np.zeros(log_p.size, bool)
    if isinstance(claim, EventClaim):
        inside[_best_set(claim, log_p, log_q)] = True
    return Masses(np.exp(log_p), np.exp(log_q), inside)


def _best_set(claim: EventClaim, log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """Choose the likeliest of the sets that attain the loss, which is the easiest to observe."""
    order, losses = claim._nested_losses(log_p, log_q)
    attaining = (losses >= losses.max() * (1 - _ARITHMETIC_ERROR)) & (log_p[order] > -np.inf)
    return order[: 1 + np.flatnonzero(attaining).max(initial=0)]


def _on_fewest_axes(axes: tuple[Axis, ...], inside: np.ndarray, outside: np.ndarray) -> Event:
    """Leave out the axes that are not needed to tell the event from all other possible outputs."""
    kept = list(range(len(axes)))
    for axis in reversed(range(min(len(axes), _MOST_SIMPLIFIED_AXES))):
        rest = [other for other in kept if other != axis]
        if rest and not np.isin(cell_codes(inside.T[rest]), cell_codes(outside.T[rest])).any():
            kept = rest
    first = np.sort(np.unique(cell_codes(inside.T[kept]), return_index=True)[1])
    return Event(tuple(axes[axis] for axis in kept), inside[first][:, kept], np.ones(first.size))
