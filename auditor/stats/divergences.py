"""Computes with finite laws in log space: their Rényi divergences, and their products.

A law is an array of log masses, whose cells lie along the last axis.
"""

import numpy as np

# A Rényi order is written 1 + excess. Below the second of these, rounding could raise a bound.
_EXCESSES = np.array([1e-7, 1e-3, 0.03, 0.3, 1, 3, 10, 100, 1e5])
_REFINEMENTS = 24

_MOST_CELLS = 256


def log_total(log_mass: np.ndarray) -> np.ndarray:
    """Return the log of the total mass. This is several times as quick as SciPy's logsumexp."""
    top = np.nan_to_num(log_mass.max(axis=-1), neginf=0.0)
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(log_mass - top[..., None]).sum(axis=-1))


def normalised(log_mass: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return log_mass - log_total(log_mass)[..., None]


def log_moment(log_p: np.ndarray, log_q: np.ndarray, excess: float | np.ndarray) -> np.ndarray:
    """Return log E_P (P/Q)^excess, which is `excess` times the divergence of order 1 + excess."""
    with np.errstate(all="ignore"):
        tilted = log_p + np.asarray(excess)[..., None] * (log_p - log_q)
        return log_total(np.where(log_p == -np.inf, -np.inf, tilted))


def rho_limits(log_p: np.ndarray, log_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Bracket the ρ of zCDP, which is the supremum over α > 1 of D_α(P‖Q) / α.

    Guarantee: the upper limit holds between and beyond the orders that were tried.
    Assumes: the first of the two laws adds up to 1.
    Source: the log moment is convex in the order, so it lies under its chords, and a divergence
    rises with its order (van Erven and Harremoës 2014).
    """
    excesses = np.broadcast_to(_EXCESSES, (*log_p.shape[:-1], _EXCESSES.size))
    moments = np.stack([log_moment(log_p, log_q, excess) for excess in _EXCESSES], axis=-1)
    for _ in range(_REFINEMENTS):  # Halve the interval that could hold the most.
        worst = _chord_maxima(excesses, moments).argmax(axis=-1)[..., None]
        middle = np.sqrt(
            np.take_along_axis(excesses, worst, -1) * np.take_along_axis(excesses, worst + 1, -1)
        )
        excesses = np.concatenate([excesses, middle], axis=-1)
        moments = np.concatenate([moments, log_moment(log_p, log_q, middle[..., 0])[..., None]], -1)
        order = excesses.argsort(axis=-1)
        excesses, moments = (np.take_along_axis(x, order, -1) for x in (excesses, moments))
    rhos = moments / (excesses * (1 + excesses))
    with np.errstate(invalid="ignore"):
        beyond = np.fmax.reduce(log_p - log_q, axis=-1, initial=0.0) / (1 + _EXCESSES[-1])
    ends = np.maximum(moments[..., 0] / _EXCESSES[0], beyond)
    lower = np.where(excesses >= _EXCESSES[1], rhos, 0.0).max(axis=-1)
    return lower, np.maximum(_chord_maxima(excesses, moments).max(axis=-1), np.maximum(ends, lower))


def _chord_maxima(excesses: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Maximise the log moment's chord, divided by excess·(1 + excess), on each interval."""
    left, right = excesses[..., :-1], excesses[..., 1:]
    with np.errstate(all="ignore"):
        slope = np.diff(moments) / (right - left)
        offset = moments[..., :-1] - slope * left
        turning = (np.sqrt(offset * (offset - slope)) - offset) / slope
        places = np.stack([left, right, np.fmin(np.fmax(turning, left), right)])
        return np.fmax.reduce((offset + slope * places) / (places * (1 + places)), initial=0.0)


def repeated(log_p: np.ndarray, log_q: np.ndarray, draws: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the two laws of `draws` independent draws, on a partition by likelihood ratio.

    Guarantee: it is a post-processing of those outcomes, so no distance is overstated. Cells are
    merged only where their ratios are close, so little is lost.
    Assumes: independent draws, each from the given laws.
    Source: the data-processing inequality. The powers are taken by repeated squaring.
    """
    power, total = _merged(log_p, log_q), (np.zeros(1), np.zeros(1))
    while draws:
        draws, is_odd = divmod(draws, 2)
        total = product(total, power) if is_odd else total
        power = product(power, power) if draws else power
    return total


def product(
    first: tuple[np.ndarray, np.ndarray], second: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two laws of a pair of independent draws, merged as in `repeated`."""
    log_p, log_q = (np.add.outer(x, y).ravel() for x, y in zip(first, second, strict=True))
    return _merged(log_p, log_q)


def _merged(log_p: np.ndarray, log_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge the cells whose log likelihood ratios are close. Infinite ratios stay apart."""
    is_possible = np.maximum(log_p, log_q) > -np.inf
    log_p, log_q = log_p[is_possible], log_q[is_possible]
    ratios = log_p - log_q
    matters = ratios[np.isfinite(ratios) & (np.maximum(log_p, log_q) > -40)]
    low, high = matters.min(initial=0), matters.max(initial=0) + 1e-300
    cells = ((ratios.clip(low, high) - low) / (high - low) * _MOST_CELLS).astype(int)
    cells = np.where(np.isinf(ratios), _MOST_CELLS + 1 + (ratios > 0), cells)
    merged = np.full((2, _MOST_CELLS + 3), -np.inf)
    for totals, side in zip(merged, (log_p, log_q), strict=True):
        np.maximum.at(totals, cells, side)
        top = np.nan_to_num(totals, neginf=0.0)
        with np.errstate(divide="ignore"):
            totals[:] = top + np.log(np.bincount(cells, np.exp(side - top[cells]), top.size))
    return merged[0], merged[1]
