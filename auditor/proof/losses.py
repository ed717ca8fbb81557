"""Composes a proof's charges into a loss, in the notion of a claim."""

import math
from collections import Counter
from functools import reduce

import numpy as np

from auditor.accounting.composition import LAPLACE, NORMAL, Charge, laws_of, loss_of
from auditor.proof.charges import Account, Charges
from auditor.spec.claims import (
    ZCDP,
    ApproxDP,
    Claim,
    GaussianDP,
    KLPrivacy,
    PureDP,
    RenyiDP,
    TVPrivacy,
)

NOTIONS = (PureDP, ApproxDP, GaussianDP, KLPrivacy, RenyiDP, ZCDP, TVPrivacy)
# The cells of a Gaussian leave out tails that would matter at a smaller δ.
_LEAST_DELTA = 1e-20
# Past this, the conversions between notions overflow.
_LARGEST_SHIFT = 600.0
_NEAR_MISS, _INTERVALS = 1.005, (1e-4, 2e-5)
_MOST_CONVOLVED, _POINTS = 64, 4096
_MOST_STEPS = 1_000_000


def credits_gaussians(claim: Claim) -> bool:
    """Tell whether sampling helps Gaussian noise, in a notion that its far tails do not decide."""
    return isinstance(claim, KLPrivacy | RenyiDP | TVPrivacy) or claim._delta >= _LEAST_DELTA


def loss_from(account: Account, claim: Claim) -> float:
    """Give the least loss that any of an account's options allows."""
    options = [
        *account.options,
        *[account.for_moments] * isinstance(claim, KLPrivacy | RenyiDP | ZCDP),
    ]
    distinct = {
        frozenset((x, n) for x, n in each.items() if x.reach or x.masses) for each in options
    }
    return min(composed(Counter(dict(each)), claim) for each in distinct)


def composed(charges: Charges, claim: Claim) -> float:
    """Bound the loss of the charges' composition, in both directions."""
    if not all(math.isfinite(charge.reach) for charge in charges) or charges.total() > _MOST_STEPS:
        return math.inf
    if isinstance(claim, PureDP):
        return sum(count * (loss_of([charge], claim) or 0.0) for charge, count in charges.items())
    is_gaussian = any(charge.law == NORMAL for charge in charges)
    if any(
        x.reach > (math.sqrt(_LARGEST_SHIFT) if x.law == NORMAL else _LARGEST_SHIFT)
        for x in charges
    ):
        if (
            len(charges) == charges.total() == 1
            and not isinstance(claim, ApproxDP)
            and min(charges).rate is None
            and is_gaussian
        ):
            return claim._of_gaussian(min(charges).shift)
        return math.inf
    loss = loss_of(list(charges.elements()), claim)
    loss = math.inf if loss is None or math.isnan(loss) else loss
    if (
        isinstance(claim, TVPrivacy | GaussianDP)
        and not is_gaussian
        and 1 < charges.total() <= _MOST_CONVOLVED
    ):
        loss = min(loss, _convolved(charges, claim))
    if isinstance(claim, ApproxDP):
        loss = math.inf if is_gaussian and loss > _LARGEST_SHIFT else loss
        for interval in _INTERVALS:
            if claim._is_refuted_by(loss) and loss < _NEAR_MISS * claim.epsilon:
                loss = min(loss, _by_library(charges, claim, interval))
    return loss


def _convolved(charges: Charges, claim: Claim) -> float:
    """Add up bounded losses on a grid, with each one split between its two nearest points."""
    laws = [laws_of(charge) for charge in charges.elements()]
    laws = [(log_p[log_p > -np.inf], log_q[log_p > -np.inf]) for log_p, log_q in laws]
    width = sum(float(np.ptp(log_p - log_q)) for log_p, log_q in laws) / _POINTS
    if not 0 < width * _POINTS < _LARGEST_SHIFT:
        return math.inf
    masses, least = np.ones(1), 0.0
    for log_p, log_q in laws:
        losses = log_p - log_q
        places, beyond = np.divmod(losses - losses.min(), width)
        upper = np.exp(log_p) * np.expm1(-beyond) / math.expm1(-width)
        places = places.astype(int)
        grid = np.bincount(places, np.exp(log_p) - upper, places.max() + 2) + np.bincount(
            places + 1, upper
        )
        masses, least = np.convolve(masses, np.maximum(grid, 0)), least + losses.min()
    log_p = np.log(masses[masses > 0])
    log_q = log_p - (least + width * np.flatnonzero(masses > 0))
    return max(float(claim._loss(log_p, log_q)), float(claim._loss(log_q, log_p)))


def _by_library(charges: Charges, claim: ApproxDP, interval: float) -> float:
    """Ask `dp-accounting` itself, on a fine grid, since a claim is often its very figure."""
    from dp_accounting import NeighboringRelation  # It takes a second to import.
    from dp_accounting.pld import privacy_loss_distribution as pld

    def of(charge: Charge) -> object:
        given = {"sampling_prob": charge.rate or 1.0, "value_discretization_interval": interval}
        if charge.law == LAPLACE:
            return pld.from_laplace_mechanism(1 / charge.reach, **given)
        relation = (
            NeighboringRelation.REPLACE_ONE
            if charge.on_b
            else NeighboringRelation.ADD_OR_REMOVE_ONE
        )
        return pld.from_gaussian_mechanism(1 / charge.reach, neighboring_relation=relation, **given)

    are_known = all(x.law in (NORMAL, LAPLACE) and not x.displaces and x.reach < 4 for x in charges)
    if not are_known or len(charges) > 4 or claim.delta < 1e-12 or claim.epsilon / interval > 2e6:
        return math.inf
    parts = [of(charge).self_compose(count) for charge, count in charges.items()]  # type: ignore[attr-defined]
    return float(reduce(lambda x, y: x.compose(y), parts).get_epsilon_for_delta(claim.delta))
