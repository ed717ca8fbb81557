"""Ratios of normalising constants by bridge sampling (Meng and Wong 1996)."""

import math

import numpy as np
from scipy.special import expit, log_expit, logsumexp

from auditor.posterior.diagnostics import error_of_mean

_LEAST_SHARED_DRAWS = 20


def balance(
    on_a: np.ndarray, on_b: np.ndarray, log_mass_a: np.ndarray, log_mass_b: np.ndarray
) -> np.ndarray:
    """log(Z_a / Z_b), from f = log p̃_a − log p̃_b at weighted nodes of each, along the last axis.

    It is the c for which E_a σ(c − f) = E_b σ(f − c).
    """
    with np.errstate(all="ignore"):
        guesses = [
            (np.exp(mass) * np.nan_to_num(f, posinf=0, neginf=0)).sum(axis=-1, keepdims=True)
            for f, mass in ((on_a, log_mass_a), (on_b, log_mass_b))
        ]
        c = (guesses[0] + guesses[1]) / 2
        for _ in range(100):
            step = logsumexp(log_mass_b + log_expit(on_b - c), axis=-1, keepdims=True)
            step -= logsumexp(log_mass_a + log_expit(c - on_a), axis=-1, keepdims=True)
            step = np.nan_to_num(step, posinf=0, neginf=0) * 0.8
            c += step
            if np.abs(step).max() < 1e-7:
                break
    return c[..., 0]


def bridged(on_a: np.ndarray, on_b: np.ndarray) -> tuple[float, float]:
    """That log ratio from draws by (chain, draw), and its standard error.

    Guarantee: asymptotic. The error is infinite if the two laws hardly overlap.
    Assumes: each set of chains has converged.
    Source: the error as in Frühwirth-Schnatter (2004), with ArviZ's for each of the two means.
    """
    even = [np.full(side.size, -math.log(side.size)) for side in (on_a, on_b)]
    c = float(balance(on_a.ravel(), on_b.ravel(), *even))
    shares = expit(c - on_a), expit(on_b - c)
    if not all(share.sum() >= _LEAST_SHARED_DRAWS for share in shares):
        return c, math.inf
    return c, math.hypot(*(error_of_mean(share) / share.mean() for share in shares))
