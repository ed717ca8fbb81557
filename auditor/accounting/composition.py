"""Composes the costs of a run's steps into one loss, in the notion of the claim.

Worker processes import this module, so it must not import JAX.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import log_expit

from auditor.spec.claims import ApproxDP, Claim, PureDP
from auditor.stats.divergences import log_moment
from auditor.stats.standard_laws import log_cell_masses

# These are log masses on the two datasets, cell by cell.
Laws = tuple[np.ndarray, np.ndarray]

NORMAL, LAPLACE, PURE, CHOICE = "normal", "laplace", "pure", "choice"
# The accountant's grid raises a loss by less than this share more noise would lower it.
GRID_ERROR = 1e-3

# Like steps are rounded up to at most so many sizes, with more of them where it matters more.
LEVELS = 1, 8, 64
FINEST_LEVELS = 512
_SEVEN_DIGITS = Context(7, ROUND_CEILING)
_REACH, _CELLS = 12.0, 4096
# Under this δ, the errors of the Fourier transform would show.
_LEAST_DELTA_ON_A_GRID = 1e-12
_MOST_POINTS = 2**15
_ORDERS = 1 + np.geomspace(0.02, 512, 80)


class Charge(NamedTuple):
    """A charge is a pair of laws that is at least as easy to tell apart as one step's outputs."""

    law: str
    # This is how far the noise must shift between the two datasets, in standard units.
    shift: float = 0.0
    # The changed record is in the step's batch with this probability, if that is credited.
    rate: float | None = None
    # It then shifts the noise so far on a and so far on b, from a batch that lacks it.
    on_a: float = 0.0
    on_b: float = 0.0
    # It takes another record's place in the batch.
    displaces: bool = False
    # For a discrete draw, these are the probabilities of its outcomes on a and on b.
    masses: tuple[tuple[float, ...], tuple[float, ...]] | None = None

    @property
    def reach(self) -> float:
        return max(self.shift, self.on_a, self.on_b)

    def shrunk(self, growth: float) -> "Charge":
        return self._replace(
            shift=self.shift / growth, on_a=self.on_a / growth, on_b=self.on_b / growth
        )


_Counted = tuple[tuple[Charge, int], ...]


def loss_of(
    charges: Sequence[Charge], claim: Claim, growth: float = 1.0, levels: int = LEVELS[-1]
) -> float | None:
    """Compose the charges, with all additive noise multiplied by `growth`.

    Guarantee: the result is at least the loss of the charges' composition, in both directions. It
    is None if the notion has no theorem of composition.
    Source: Gaussians compose exactly (Dong, Roth and Su 2022). For (ε, δ) this takes the least of
    `dp-accounting`'s privacy loss distributions, Rényi DP and the sum of pure ε.
    """
    scaled = [charge.shrunk(growth) for charge in charges if charge.reach or charge.masses]
    is_plain = [charge.law == NORMAL and charge.rate is None for charge in scaled]
    mu = math.hypot(*(each.shift for each, plain in zip(scaled, is_plain, strict=True) if plain))
    others = Counter(each for each, plain in zip(scaled, is_plain, strict=True) if not plain)
    if not others:
        return claim._of_gaussian(mu) if mu else 0.0
    if mu:
        others[Charge(NORMAL, mu)] += 1
    pure = _pure_epsilon(others)
    if isinstance(claim, PureDP):
        return pure
    compose = _epsilon_at_delta if isinstance(claim, ApproxDP) else _by_theorem
    loss = compose(_rounded_up(others, levels), claim)
    implied = claim._implied_by(PureDP(pure)) if math.isfinite(pure) else None
    return loss if implied is None else min(implied._claimed, math.inf if loss is None else loss)


def needed_growth(charges: Sequence[Charge], claim: Claim) -> float:
    """Find the least factor on all additive noise with which the charges meet the claim."""

    def excess(log_growth: float) -> float:
        loss = loss_of(charges, claim, math.exp(log_growth))
        return min(math.inf if loss is None else loss, 1e6 * (1 + claim._claimed)) - claim._claimed

    low = 0.0
    for high in (0.25, 1.0, 3.0, 8.0, 20.0):
        if excess(high) <= 0:
            found = scipy.optimize.brentq(excess, low, high, xtol=1e-6) if excess(low) > 0 else low
            return math.exp(found + 2e-6)
        low = high
    return math.inf


def is_gridded(charges: Sequence[Charge], claim: Claim) -> bool:
    """Tell whether the loss comes from cells or a grid, and not from a closed form."""
    is_gaussian = all(charge.law == NORMAL and charge.rate is None for charge in charges)
    return not (is_gaussian or isinstance(claim, PureDP))


def _both_ways(laws: Laws) -> tuple[Laws, Laws]:
    return laws, (laws[1], laws[0])


@lru_cache(maxsize=256)
def laws_of(charge: Charge, order: float = 1.0) -> Laws:
    """Give a charge's laws, in cells that reach as far as a Rényi divergence of this order does."""
    if charge.masses:
        with np.errstate(divide="ignore"):
            return np.log(charge.masses[0]), np.log(charge.masses[1])
    if charge.rate is None:
        return _split_to_edges(*_cells(charge.law, [charge.shift, 0.0], order))
    log_in, log_out = math.log(charge.rate), math.log1p(-charge.rate)
    if not charge.on_b or (charge.law == NORMAL and not charge.displaces):
        # Under replacement, the worst that two contributions can do is to point opposite ways.
        absent, on_a, on_b = _cells(charge.law, [0.0, charge.on_a, -charge.on_b], order)
        return _split_to_edges(*(np.logaddexp(log_out + absent, log_in + x) for x in (on_a, on_b)))
    absent, present = _cells(charge.law, [0.0, charge.reach], order)
    return _symmetrised(*_split_to_edges(np.logaddexp(log_out + absent, log_in + present), absent))


def _cells(law: str, centres: Sequence[float], order: float) -> list[np.ndarray]:
    """Give by centre the log masses of cells, and between them the log densities at edges."""
    if law == PURE:  # Randomized response is the worst that an ε-DP step can be.
        size = max(map(abs, centres))
        return [log_expit(np.array([size, -size]) * (1 if each else -1)) for each in centres]
    low, high = min(centres), max(centres)
    beyond = 0.0 if law == LAPLACE else _REACH + (order - 1) * (high - low)
    edges = np.linspace(
        low - beyond, high + beyond, int(_CELLS * np.clip(beyond / _REACH, 0.5, 16))
    )
    found = [np.empty(2 * edges.size + 1) for _ in centres]
    for logs, centre in zip(found, centres, strict=True):
        logs[::2] = log_cell_masses(law, centre, 1, edges)[1]
        logs[1::2] = -np.abs(edges - centre) if law == LAPLACE else -((edges - centre) ** 2) / 2
    return found


def _split_to_edges(on_a: np.ndarray, on_b: np.ndarray) -> Laws:
    """Move each inner cell's masses to its two edges, so that no divergence is understated.

    Assumes: the likelihood ratio is monotone within each cell.
    Source: Doroshenko and others (2022).
    """
    if on_a.size == 2:
        return on_a, on_b
    at_edges, (log_p, log_q) = (on_a - on_b)[1::2], (side[2:-1:2] for side in (on_a, on_b))
    with np.errstate(all="ignore"):
        share = np.expm1(log_p - log_q - at_edges[:-1]) / np.expm1(np.diff(at_edges))
        share = np.clip(np.nan_to_num(share), 0, 1)
        left, right = log_q + np.log1p(-share), log_q + np.log(share)
    inner = np.logaddexp(np.r_[left, -np.inf], np.r_[-np.inf, right])
    return np.r_[on_a[0], inner + at_edges, on_a[-1]], np.r_[on_b[0], inner, on_b[-1]]


def _symmetrised(log_p: np.ndarray, log_q: np.ndarray) -> Laws:
    """Give the symmetric pair with the same losses above 0.

    Source: this is the subsampling operator of Dong, Roth and Su (2022), Theorem 9.
    """
    high, low = log_p[log_p > log_q], log_q[log_p > log_q]
    rest = math.log(max(1 - np.exp(high).sum() - np.exp(low).sum(), 1e-300))
    return np.concatenate([high, low, [rest]]), np.concatenate([low, high, [rest]])


def _pure_epsilon(charges: Counter[Charge]) -> float:
    totals = np.zeros(2)
    for charge, count in charges.items():
        if charge.law == NORMAL:
            return math.inf
        if charge.rate is None and not charge.masses:
            totals += count * charge.shift
        else:
            laws = laws_of(charge._replace(law=PURE))
            totals += [count * float(PureDP(0)._loss(*each)) for each in _both_ways(laws)]
    return float(totals.max())


def _rounded_up(charges: Counter[Charge], levels: int) -> _Counted:
    """Raise the shifts of like steps to the largest of a few groups, and count each group."""
    groups: dict[tuple[Charge, int], list[Charge]] = {}
    top = max(charge.reach for charge in charges) or 1.0
    for charge in charges:
        level = min(int(levels * (1 - (charge.reach / top) ** 2)), levels - 1)
        groups.setdefault((charge._replace(shift=0, on_a=0, on_b=0), level), []).append(charge)
    rounded: Counter[Charge] = Counter()
    for (kind, _), alike in groups.items():
        tops = np.max([[each.shift, each.on_a, each.on_b] for each in alike], axis=0)
        # Shifts that differ by rounding alone then find their loss in the cache.
        shift, on_a, on_b = (float(_SEVEN_DIGITS.create_decimal(each)) for each in tops.tolist())
        rounded[kind._replace(shift=shift, on_a=on_a, on_b=on_b)] += sum(charges[x] for x in alike)
    return tuple(rounded.items())


@lru_cache(maxsize=256)
def _by_theorem(charges: _Counted, claim: Claim) -> float | None:
    """Compose each step's loss by the notion's own theorem."""
    totals = []
    for direction in (0, 1):
        losses: list[float] = []
        for charge, count in charges:
            laws = _both_ways(laws_of(charge, claim._order))[direction]
            is_plain = charge.law == NORMAL and charge.rate is None
            loss = claim._of_gaussian(charge.shift) if is_plain else claim._loss_ceiling(*laws)
            losses += [float(loss)] * count
        if len(losses) == 1 or not all(map(math.isfinite, losses)):
            totals.append(max(losses))
            continue
        try:
            composed = claim._composed([replace(claim, **{claim._measured: x}) for x in losses])
        except ValueError:  # A step's loss is as large as this notion can be.
            composed = None
        if composed is None:
            return None
        totals.append(composed._claimed)
    return max(totals)


@lru_cache(maxsize=256)
def _epsilon_at_delta(charges: _Counted, claim: Claim) -> float:
    assert isinstance(claim, ApproxDP)
    losses = []
    for direction in (0, 1):
        parts, spent = [], 0.0
        for charge, count in charges:
            log_p, log_q = _both_ways(laws_of(charge))[direction]
            # An outcome that is impossible on the other dataset is paid for out of δ.
            impossible = min(float(np.exp(log_p[log_q == -np.inf]).sum()), 1 - 1e-16)
            spent -= (1 - spent) * math.expm1(count * math.log1p(-impossible))
            is_shared = (log_p > -np.inf) & (log_q > -np.inf)
            parts.append((charge, log_p[is_shared], log_q[is_shared], count))
        left = claim._slack_delta - spent
        losses.append(min(_finite_bounds(parts, left)) if left >= 0 else math.inf)
    return max(*losses, 0.0)


_Part = tuple[Charge, np.ndarray, np.ndarray, int]


def _finite_bounds(parts: Sequence[_Part], delta: float) -> Iterator[float]:
    """Yield upper bounds on ε at `delta`, for laws that leave out their impossible outcomes."""
    gaussians = [part for part in parts if part[0].law == NORMAL]
    pure = sum(
        count * float(np.max(log_p - log_q, initial=0.0))
        for charge, log_p, log_q, count in parts
        if charge.law != NORMAL
    )
    yield math.inf if gaussians else pure
    if delta <= 0 or not all(part[1].size for part in parts):
        return
    if len(gaussians) == 1 and gaussians[0][0].rate is None:
        yield pure + ApproxDP(0, delta)._of_gaussian(gaussians[0][0].shift)
    if len(parts) == 1 and parts[0][3] == 1:
        yield float(ApproxDP(0, delta)._loss(parts[0][1], parts[0][2]))
    elif delta >= _LEAST_DELTA_ON_A_GRID:
        yield _on_a_grid(parts, delta)
    else:
        yield _through_renyi(parts, delta)


def _through_renyi(parts: Sequence[_Part], delta: float) -> float:
    """Convert Rényi DP as Canonne, Kamath and Steinke (2020) do, at orders that the cells reach."""
    reach = max((charge.reach for charge, *_ in parts if charge.law == NORMAL), default=0.0)
    orders = _ORDERS[(_ORDERS - 1) * reach < _REACH - 5]
    moments = sum(count * log_moment(log_p, log_q, orders - 1) for _, log_p, log_q, count in parts)
    bounds = (moments - math.log(delta) - np.log(orders)) / (orders - 1) + np.log1p(-1 / orders)
    return float(np.min(bounds, initial=math.inf))


def _on_a_grid(parts: Sequence[_Part], delta: float) -> float:
    """Compose privacy loss distributions, with each loss split between its two grid points.

    Source: the split keeps the masses on both datasets, so it can only raise ε (Doroshenko and
    others 2022).
    """
    from dp_accounting.pld import pld_pmf  # It takes a second to import.

    cells, variance, steps = [], 0.0, sum(part[3] for part in parts)
    for _, log_p, log_q, count in parts:
        masses, losses = np.exp(log_p), log_p - log_q
        is_kept = masses > 1e-6 * delta / (steps * masses.size)
        cells.append((masses[is_kept], losses[is_kept], masses[~is_kept].sum(), count))
        variance += count * float(masses @ (losses - masses @ losses) ** 2)
    widest = max(float(np.ptp(losses)) for _, losses, _, _ in cells)
    width = math.sqrt(variance) * min(0.03 / math.sqrt(steps), 1e-3)
    width = max(width, widest / _MOST_POINTS, 1e-12)
    composed = None
    for masses, losses, dropped, count in cells:
        points = np.floor(losses / width)
        upper = np.clip(np.expm1(points * width - losses) / math.expm1(-width), 0, 1)
        places = (points - points.min()).astype(int)
        grid = np.bincount(places, masses * (1 - upper), places.max() + 2)
        grid += np.bincount(places + 1, masses * upper)
        step = pld_pmf.DensePLDPmf(width, int(points.min()), grid, float(dropped), True)
        cut = 1e-5 * delta / len(cells)
        step = step.self_compose(count, cut) if count > 1 else step
        composed = step if composed is None else pld_pmf.compose_pmfs(composed, step, cut)
    assert composed is not None
    return float(composed.get_epsilon_for_delta(delta))
