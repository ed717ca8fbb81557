"""The laws of several independent draws, reduced to their summed log likelihood ratio."""

import numpy as np

_MOST_CELLS = 256


def repeated(log_p: np.ndarray, log_q: np.ndarray, draws: int) -> tuple[np.ndarray, np.ndarray]:
    """Two laws on a partition of the outcomes of `draws` draws.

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
    """As `repeated`, for two draws with laws of their own."""
    log_p, log_q = (np.add.outer(x, y).ravel() for x, y in zip(first, second, strict=True))
    return _merged(log_p, log_q)


def _merged(log_p: np.ndarray, log_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
