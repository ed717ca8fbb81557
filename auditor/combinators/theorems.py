"""The claim that each operation gives a mechanism, or None where no theorem gives one."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np

from auditor.spec.claims import (
    ZCDP,
    ApproxDP,
    GaussianDP,
    KLPrivacy,
    Promise,
    PureDP,
    RenyiDP,
    TVPrivacy,
)
from auditor.spec.relaxations import OnAverageKL, PersonalDP, PopulationClaim, RandomDP

_CHANCES = ("delta", "failure_probability")


def subsampled(claim: Promise, q: float, *, keeps_size: bool) -> Promise | None:
    """A record is in the subsample with probability q. A Poisson subsample does not keep its size.

    Source: Balle, Barthe and Gaboardi (2018) for (ε, δ), which is tight. The rest follow because
    f-divergences are jointly convex, and the two laws are mixtures that share a part of 1 − q.
    """
    match claim:
        case PureDP():
            return PureDP(_log_mixture(claim.epsilon, q))
        case ApproxDP():
            return ApproxDP(_log_mixture(claim.epsilon, q), q * claim.delta)
        case RenyiDP():
            power = claim.alpha - 1
            return RenyiDP(claim.alpha, _log_mixture(power * claim.epsilon, q) / power)
        case KLPrivacy() | TVPrivacy():
            return replace(claim, epsilon=q * claim.epsilon)
        case OnAverageKL() if keeps_size:
            return OnAverageKL(q * claim.epsilon)
        case ZCDP() | GaussianDP() | PersonalDP():  # Their worst outputs are not amplified.
            return claim
    return None


def grouped(claim: Promise, k: int) -> Promise | None:
    """For datasets that are k steps apart. KL has no triangle inequality, and so no such claim.

    Source: Vadhan (2017) for (ε, δ), Bun and Steinke (2016) for zCDP, Dong, Roth and Su (2022) for
    Gaussian DP, and Mironov (2017), whose bound for Rényi DP halves the order for each doubling.
    """
    match claim:
        case _ if k == 1:
            return claim
        case PureDP():
            return PureDP(k * claim.epsilon)
        case ApproxDP():
            growth = sum(math.exp(min(step * claim.epsilon, 700)) for step in range(k))
            delta = claim.delta * growth
            return ApproxDP(k * claim.epsilon, delta) if delta < 1 else None
        case TVPrivacy() if k * claim.epsilon < 1:
            return TVPrivacy(k * claim.epsilon)
        case ZCDP():
            return ZCDP(k**2 * claim.rho)
        case GaussianDP():
            return GaussianDP(k * claim.mu)
        case RenyiDP() if claim.alpha >= 2 ** (1 + (doublings := (k - 1).bit_length())):
            return RenyiDP(claim.alpha / 2**doublings, 3**doublings * claim.epsilon)
    return None


def composed(parts: Sequence[Sequence[Promise]], *, replaces: bool) -> list[Promise]:
    """One claim in each notion that some part states, and that all of them meet.

    Assumes: a claim about the population is that of a part which ignores the earlier releases.
    It is about replacing a record, so other claims imply it only if the domain `replaces` one too.
    Source: the chain rule, and Dong, Roth and Su (2022) for Gaussian DP.
    """
    found: dict[str, Promise] = {}
    for like in (claim for claims in parts for claim in claims):
        is_apart = isinstance(like, PopulationClaim) and not replaces
        terms = []
        for claims in parts:
            own = [claim for claim in claims if type(claim) is type(like)]
            implied = (_implied(claim, like) for claim in (own if is_apart else [*own, *claims]))
            terms.append(next(filter(None, implied), None))
        if all(terms) and (total := _added(terms)):
            found.setdefault(repr(total), total)
    return list(found.values())


def _log_mixture(loss: float, q: float) -> float:
    """log(1 − q + q·e^loss)."""
    return math.log1p(q * math.expm1(loss)) if loss < 700 else loss + math.log(q)


def _implied(claim: Promise, like: Promise) -> Promise | None:
    """What a claim implies in the notion of another, at its order or for its record."""
    match claim, like:
        case PersonalDP(), PersonalDP():
            return claim if claim._as_data()["record"] == like._as_data()["record"] else None
        case RenyiDP(), RenyiDP():
            return replace(claim, alpha=like.alpha) if claim.alpha >= like.alpha else None
        case _ if type(claim) is type(like):
            return claim
        case PureDP(), TVPrivacy() if math.tanh(claim.epsilon / 2) < 1:
            return TVPrivacy(math.tanh(claim.epsilon / 2))
        case PureDP(), KLPrivacy() | OnAverageKL():
            return replace(like, epsilon=claim.epsilon * math.tanh(claim.epsilon / 2))
        case PureDP(), GaussianDP() if claim.epsilon < 700:
            return GaussianDP(abs(2 * NormalDist().inv_cdf(1 / (1 + math.exp(claim.epsilon)))))
        case PureDP() | GaussianDP(), ZCDP() | RenyiDP():
            return _implied(ZCDP(claim._claimed**2 / 2), like)
        case ZCDP(), RenyiDP():
            return replace(like, epsilon=claim.rho * like.alpha)
        case KLPrivacy(), OnAverageKL():
            return OnAverageKL(claim.epsilon)
        case PureDP() | ApproxDP(), ApproxDP() | PersonalDP() | RandomDP():
            chances: Any = {
                name: getattr(claim, name, 0) for name in _CHANCES if hasattr(like, name)
            }
            return replace(like, epsilon=claim.epsilon, **chances)
    return None


def _added(terms: Sequence[Any]) -> Promise | None:
    first, losses = terms[0], np.array([term._claimed for term in terms])
    if isinstance(first, GaussianDP):
        return GaussianDP(math.hypot(*losses))
    if isinstance(first, TVPrivacy):
        total = 1 - np.prod(1 - losses)
        return TVPrivacy(total) if total < 1 else None
    chances = {
        name: sum(getattr(term, name) for term in terms)
        for name in _CHANCES
        if hasattr(first, name)
    }
    if any(chance >= 1 for chance in chances.values()):
        return None
    return replace(first, **{first._measured: losses.sum()}, **chances)
