"""The laws of a release that hides some latents, or that reads the data, on a few cells.

A partition can only lower a distance, so this gives lower bounds for any release.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, logit

from auditor.core.releases import is_finely_varied
from auditor.posterior.nodes import effective_size
from auditor.stats.log_space import normalised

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
