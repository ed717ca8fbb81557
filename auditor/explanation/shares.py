"""The loss of independent draws whose laws are known: its shares, and the noise that covers it.

Noise grows by a factor: a scale is multiplied by it, and a finite site's logits are divided by it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_softmax, softmax

from auditor.spec.claims import Claim
from auditor.stats.repetition import product, repeated
from auditor.stats.standard_laws import log_cell_masses

Cells = tuple[np.ndarray, np.ndarray]

_OUTWARD = np.concatenate([np.linspace(0.02, 8, 400), np.geomspace(8.2, 200, 60)])
_EDGES = np.concatenate([-_OUTWARD[::-1], [0.0], _OUTWARD])
_TILTS = np.append(0.0, np.geomspace(1e-2, 1e8, 41))
_MOST_COMBINED, _MOST_FACTOR, _MOST_FACTOR_PER_MOVE = 8, 1e9, 1e3


class Shifted(NamedTuple):
    """Standard noise on b, and the same noise plus `move` on a."""

    # A name in `stats.standard_laws`, or "memoryless".
    law: str
    move: float

    def cells(self, factor: float) -> Cells:
        move = self.move / factor
        if self.law == "memoryless":  # Above both starting points, the ratio is constant.
            later = np.array([-np.inf, 0.0])
            earlier = np.array([math.log(-math.expm1(-abs(move))), -abs(move)])
            return (later, earlier) if move > 0 else (earlier, later)
        edges = np.unique(np.concatenate([_EDGES, move + _EDGES]))
        edges = edges[np.diff(edges, prepend=-np.inf) > 1e-4]
        on_a, on_b = (log_cell_masses(self.law, centre, 1, edges) for centre in (move, 0))
        return on_a[0], on_b[1]  # Rounded against the accusation.


class Listed(NamedTuple):
    log_masses_on_a: tuple[float, ...]
    log_masses_on_b: tuple[float, ...]

    def cells(self, factor: float) -> Cells:
        on_a, on_b = (log_softmax(np.divide(side, factor)) for side in self)
        return on_a, on_b


# How many draws there are of each kind.
Draws = Counter[Shifted | Listed]


def _gaussian_move(kind: Shifted | Listed) -> float:
    return kind.move if isinstance(kind, Shifted) and kind.law == "normal" else 0.0


def loss_of(claim: Claim, draws: Draws, factor: float = 1.0) -> float | None:
    """The distance between the draws on a and on b, or None if they are of too many kinds.

    Guarantee: none. It is exact for Gaussian noise, and otherwise that of a fine partition.
    Assumes: independent draws.
    """
    # Gaussian draws together are one, whose move is their norm.
    mu = math.sqrt(sum(n * _gaussian_move(kind) ** 2 for kind, n in draws.items()))
    others = [(kind.cells(factor), n) for kind, n in draws.items() if not _gaussian_move(kind)]
    if claim._adds_over_draws or not others:
        return claim._of_gaussian(mu / factor) + sum(n * float(claim._loss(*x)) for x, n in others)
    if len(others) > _MOST_COMBINED:
        return None
    parts = [cells if n == 1 else repeated(*cells, n) for cells, n in others]
    parts += [Shifted("normal", mu).cells(factor)] if mu else []
    if len(parts) > 1:  # A product of fine partitions would be vast.
        parts = [repeated(*cells, 1) for cells in parts]
    return float(claim._loss(*reduce(product, parts)))


def covering_factor(claim: Claim, draws: Draws) -> float | None:
    """By how much all the noise must grow to meet the claim: infinite if none does, or None."""

    def excess(log_factor: float) -> float:
        return min(loss_of(claim, draws, math.exp(log_factor)) or 0.0, 1e300) - claim._claimed

    if excess(0.0) <= 0:
        return None
    high = 1.0
    while excess(high) > 0:
        if high > math.log(_MOST_FACTOR):
            return math.inf
        high *= 2
    if not claim._claimed:
        return math.inf
    factor = math.exp(brentq(excess, 0.0, high, xtol=1e-9))
    # Where the true loss is infinite, a partition's falls only once the moves have all but gone.
    moves = sum(
        n * (abs(kind.move) if isinstance(kind, Shifted) else 1) for kind, n in draws.items()
    )
    return factor if factor * min(claim._claimed, 1) < _MOST_FACTOR_PER_MOVE * moves else None


def shares_of(sites: Sequence[Draws], loss: float) -> np.ndarray:
    """Each site's part of the log likelihood ratio, in the runs where that ratio is about `loss`.

    Guarantee: none. For Laplace noise under a pure ε they are the sites' own ε, and for Gaussian
    noise the squares of their moves, as shares of the sum.
    Source: exponential tilting, which gives the typical run among those that reach a high sum.
    """
    means = np.array([sum(n * _tilted_means(kind) for kind, n in x.items()) for x in sites])
    unbounded = np.isinf(means[:, 0])
    reaching = np.flatnonzero(means.sum(axis=0) >= loss)
    parts = unbounded if unbounded.any() else means[:, reaching.min(initial=_TILTS.size - 1)]
    return np.maximum(parts, 1e-300) / np.maximum(parts, 1e-300).sum()


def _tilted_means(kind: Shifted | Listed) -> np.ndarray:
    if move := _gaussian_move(kind):
        return move**2 * (_TILTS + 0.5)
    log_p, log_q = kind.cells(1.0)
    possible = log_p > -np.inf
    ratios = log_p[possible] - log_q[possible]
    if np.isinf(ratios).any():
        return np.full(_TILTS.size, np.inf)
    return softmax(log_p[possible] + _TILTS[:, None] * ratios, axis=1) @ ratios
