"""Turns a program's steps into charges, with credit for Poisson sampling, and composes them.

Each charge holds whatever the earlier steps published, so the steps may be adaptive. Steps share
one pair of neighbours, and their total is bounded as a whole: pure and Gaussian DP compose even
where each step's share of a fixed total is chosen adaptively (Rogers and others 2016; Smith and
Thakurta 2022).
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist

from auditor.accounting.composition import CHOICE, LAPLACE, NORMAL, PURE, Charge
from auditor.proof import bounds, boxes
from auditor.proof.bounds import Bound, Norm
from auditor.proof.boxes import INF
from auditor.proof.branching import Branching, Worst
from auditor.proof.differences import Cases, Limits, cone_of, is_shared, times
from auditor.proof.nodes import Kind, Node, ancestors, thresholds_of
from auditor.proof.responses import gaps_at, outcomes_of
from auditor.proof.steps import Law, Step, are_private

_MOST_ENTRIES, _MOST_COMPARED = 4096, 16
# These columns of the figures come before each step's own.
_PURE_TOTAL, _SQUARE_TOTAL, _FIRST_OWN = 1, 2, 3

Charges = Counter[Charge]


class Cost(NamedTuple):
    """This is what one step may cost, each time that it is taken."""

    step: Step
    times: int
    # This is its shift, in the L2 norm for Gaussian noise and otherwise as a pure ε.
    size: float
    # The shift is also at most the sum of two of this size, on different entries.
    half: float = INF
    # It is also at most this in each entry, in some order.
    entries: np.ndarray | None = None
    # For a choice, this bounds the range of the moves of its log weights.
    spread: float = INF
    rate: float | None = None


class Account(NamedTuple):
    costs: list[Cost]
    # Each of these bounds the mechanism, and the last only in Rényi divergences.
    options: list[Charges]
    for_moments: Charges
    records: list[dict[tuple[str, int], np.ndarray]]


class _Coin(NamedTuple):
    """A coin is a record's own draw, which leaves the record out unless it falls `inside`."""

    node: Node
    rate: float
    inside: tuple[float, float]
    outside: tuple[float, float]

    @property
    def loops(self) -> tuple[int, ...]:
        """Identify the loops in each pass of which it is drawn anew."""
        assert self.node.part is not None
        return self.node.part.loops

    def limits(self, on_a: bool, on_b: bool) -> Limits:
        ranges = (self.inside if is_in else self.outside for is_in in (on_a, on_b))
        return {
            (self.node, side): (np.array([[low]]), np.array([[high]]))
            for side, (low, high) in enumerate(ranges)
        }


def account_of(
    branching: Branching,
    steps: Sequence[Step],
    lengths: Mapping[int, int],
    draws: Sequence[Node],
    *,
    credits_gaussians: bool,
) -> Account:
    """Charge for the steps. `draws` are all that the mechanism reads, and `lengths` its loops'."""
    sampled: Charges = Counter()
    costs: list[Cost] = []
    records: list[dict[tuple[str, int], np.ndarray]] = []
    reads = {step: ancestors([step.shift, *step.reads]) for step in steps}
    left = list(steps)
    for coin in _coins(steps, reads, draws) if branching.neighbours.changing == 1 else ():
        own = [step for step in steps if coin.node in reads[step]]
        laws = {step.law is Law.NORMAL for step in own}
        is_allowed = laws == {False} or (laws == {True} and credits_gaussians)
        if not (is_allowed and set(own) <= set(left)):
            continue
        if found := _sampled(branching, coin, own, reads, lengths):
            sampled[found[0]] += _passes(coin.loops, lengths)
            costs, records = costs + found[1], records + found[2]
            left = [step for step in left if step not in own]
    counts = [_passes(step.loops, lengths) for step in left]
    worst = _worst(branching, left, counts, {})
    plain = _costs(left, counts, worst.figures)
    gaussian = sampled + Counter([Charge(NORMAL, math.sqrt(worst.figures[_SQUARE_TOTAL]))])
    others = [cost for cost in plain if cost.step.law is not Law.NORMAL]
    options = [gaussian + _each(others, way) for way in ("entries", "halves", "whole")]
    options.append(gaussian + Counter([Charge(PURE, float(worst.figures[_PURE_TOTAL]))]))
    for_moments = gaussian + _each(others, "spread")
    return Account(costs + plain, options, for_moments, records + worst.records)


def _passes(loops: Sequence[int], lengths: Mapping[int, int]) -> int:
    return math.prod(lengths[loop] for loop in loops)


def _coins(
    steps: Sequence[Step], reads: Mapping[Step, list[Node]], draws: Sequence[Node]
) -> Iterator[_Coin]:
    """Yield the ways in which a draw might select records, for each draw that is kept secret."""
    found = (node for step in steps for node in reads[step] if node.part and node.kind == Kind.ROW)
    single = [node for node in dict.fromkeys(found) if node.size == 1 and is_shared(node)]
    for node, is_private in are_private(single, draws).items():
        assert node.part is not None
        law = node.part.draw.site.family.distribution
        if not is_private:
            continue
        if law is dist.Uniform and outcomes_of(node, []):
            low, high = float(node.box.low.min()), float(node.box.high.max())
            cone = [x for step in steps if node in reads[step] for x in reads[step]]
            for cut in (x for x in thresholds_of(node, cone).tolist() if low < x < high):
                gap = float(gaps_at(np.array(cut), cone))
                above, below = cut + gap, cut - gap
                yield _Coin(node, (above - low) / (high - low), (low, above), (above, high))
                yield _Coin(node, (high - below) / (high - low), (below, high), (low, below))
        elif law is dist.BernoulliProbs and node.args[0].box.is_finite.all():
            chance = node.args[0].box
            yield _Coin(node, float(chance.high.max()), (1, 1), (0, 0))
            yield _Coin(node, 1 - float(chance.low.min()), (0, 0), (1, 1))
        elif law is dist.BernoulliLogits and (outcomes := outcomes_of(node, [])):
            yield _Coin(node, float(outcomes.masses[1]), (1, 1), (0, 0))


def _sampled(
    branching: Branching,
    coin: _Coin,
    steps: Sequence[Step],
    reads: Mapping[Step, list[Node]],
    lengths: Mapping[int, int],
) -> tuple[Charge, list[Cost], list[dict[tuple[str, int], np.ndarray]]] | None:
    """Charge for the steps that read a coin, if none of them moves when it leaves the record out.

    Source: Zhu, Dong and Wang (2022), Theorem 11. Where both datasets may add to the batch, Lebeda
    and others (2025) for one Gaussian step, and else Dong, Roth and Su (2022), Theorem 9.
    """
    outer = coin.loops
    if not 0 < coin.rate < 1 or any(
        x.loops[: len(outer)] != outer or x.law is Law.RESPONSE for x in steps
    ):
        return None
    counts = [_passes(step.loops[len(outer) :], lengths) for step in steps]
    cone = cone_of([node for step in steps for node in _roots(step)])
    if (
        _measure(steps, counts, Cases(branching.neighbours, cone, coin.limits(False, False)))[0, 0]
        != 0
    ):
        return None
    is_gaussian = steps[0].law is Law.NORMAL

    def reach(on_a: bool, on_b: bool) -> tuple[float, Worst]:
        worst = _worst(branching, steps, counts, coin.limits(on_a, on_b))
        return float(
            math.sqrt(worst.figures[_SQUARE_TOTAL]) if is_gaussian else worst.figures[_PURE_TOTAL]
        ), worst

    on_a, worst = reach(True, False)
    on_b = on_a if branching.neighbours.replaces else reach(False, True)[0]
    first = min(step.output.number for step in steps)
    is_adaptive = max(counts) > 1 or any(
        x.name == "output" and x.number >= first for step in steps for x in reads[step]
    )
    is_opposed = is_gaussian and not is_adaptive
    shift = reach(True, True)[0] if on_b and not is_opposed else 0.0
    is_laplace = [step.law for step in steps] == [Law.LAPLACE] and counts == [1]
    law = NORMAL if is_gaussian else LAPLACE if is_laplace else PURE
    totals = [_passes(step.loops, lengths) for step in steps]
    costs = [cost._replace(rate=coin.rate) for cost in _costs(steps, totals, worst.figures)]
    return (
        Charge(law, shift, coin.rate, on_a, on_b, bool(on_b) and not is_opposed),
        costs,
        worst.records,
    )


def _roots(step: Step) -> list[Node]:
    return [] if step.law is Law.RESPONSE else [step.shift, *filter(None, [step.normalised])]


def _worst(
    branching: Branching, steps: Sequence[Step], counts: Sequence[int], fixed: Limits
) -> Worst:
    roots = [node for step in steps for node in _roots(step)]
    return branching.worst(roots, lambda cases: _measure(steps, counts, cases), fixed)


def _width(step: Step) -> int:
    """Give the number of entries whose own shifts are kept."""
    is_kept = step.law in (Law.LAPLACE, Law.GEOMETRIC) and step.shift.size <= _MOST_ENTRIES
    return step.shift.size * is_kept


def _measure(steps: Sequence[Step], counts: Sequence[int], cases: Cases) -> np.ndarray:
    """Give a row for each case: a score, the two totals, and then each step's own figures."""
    own = [_figures(step, cases) for step in steps]
    totals = []
    for order in (1, 2):
        moves, apart, others = [], np.zeros(1), np.zeros(1)
        for step, count, (size, *_) in zip(steps, counts, own, strict=True):
            if (step.law is Law.NORMAL) != (order == 2):
                continue
            if step.law in (Law.NORMAL, Law.LAPLACE, Law.LOGISTIC, Law.GEOMETRIC):
                weight = (count * (step.rate or 1)) ** (1 / order) * (1 + 1e-15)
                moves.append(times(cases.difference(step.shift, order), boxes.exactly(weight)))
                apart = apart + count * size**order
            else:
                others = others + count * size
        # One hidden vector may stand behind several steps, as it does behind a network's layers.
        together = bounds.powers(bounds.joined(moves), order) if moves[1:] else INF
        totals.append(others + np.minimum(apart, together))
    pure, squares = totals
    parts = [pure + np.sqrt(squares), pure, squares, *itertools.chain(*own)]
    count = max(map(len, parts))
    return np.hstack(
        [np.broadcast_to(x.reshape(len(x), -1), (count, x.size // len(x))) for x in parts]
    )


def _figures(step: Step, cases: Cases) -> list[np.ndarray]:
    """Give a step's size, then its half or its spread, and then its entries, largest first."""
    none = np.full(1, INF)
    if step.masses is not None:
        return [np.ptp(np.log(step.masses), axis=0).max(keepdims=True), none]
    move = cases.difference(step.shift, 2 if step.law is Law.NORMAL else 1)
    if step.law is Law.NORMAL:
        return [np.sqrt(bounds.powers(move, 2)), none]
    if step.law in (Law.CHOICE, Law.NOISY_MAX):
        size = spread = _spread(move)
        if step.normalised:
            sizes = _sizes(cases.difference(step.normalised)).max(axis=-1)
            size = np.minimum(size, sizes.reshape(len(sizes), -1).sum(axis=1))
        return [size, spread if step.law is Law.CHOICE else none]
    size, half = bounds.powers(move, 1), none
    if bounds.only_vector(move) is Norm.HALVES:
        unboxed = move._replace(box=move.box._replace(high=np.where(move.box.is_zero, 0.0, INF)))
        half = bounds.powers(unboxed, 1) / 2
    entries = np.sort(_sizes(move).reshape(len(size), -1))[:, ::-1][:, : _width(step)]
    figures = [size, half, entries]
    # Whole numbers move by whole numbers.
    return (
        [np.floor(x * (1 + 1e-9)) * step.rate for x in figures]
        if step.law is Law.GEOMETRIC
        else figures
    )


def _sizes(move: Bound) -> np.ndarray:
    return np.where(move.box.nan, INF, move.box.size)


def _spread(move: Bound) -> np.ndarray:
    """Bound the most that one entry gains on another along the last axis, summed over the rest."""
    box, count = move.box, len(move.box.low)
    if box.shape[-1] == 1:
        return np.zeros(count)
    least = np.partition(box.low, 1, axis=-1)
    rival = np.where(box.low == least[..., :1], least[..., 1:2], least[..., :1])
    gaps = np.fmin((box.high - rival).max(axis=-1), INF).reshape(count, -1)
    found = np.minimum(np.maximum(gaps, 0).sum(axis=1) * (1 + 1e-12), bounds.powers(move, 1))
    found = np.minimum(found, np.sqrt(2 * gaps.shape[1] * bounds.powers(move, 2)))
    return np.where(box.nan.reshape(count, -1).any(axis=1), INF, found)


def _costs(steps: Sequence[Step], counts: Sequence[int], figures: np.ndarray) -> list[Cost]:
    costs, start = [], _FIRST_OWN
    for step, count in zip(steps, counts, strict=True):
        size, second, *entries = figures[start : start + 2 + _width(step)].tolist()
        start += 2 + _width(step)
        if step.law is Law.CHOICE:
            costs.append(Cost(step, count, size, spread=second))
        else:
            costs.append(Cost(step, count, size, second, np.array(entries) if entries else None))
    return costs


def _each(costs: Sequence[Cost], way: str) -> Charges:
    """Charge for each step by itself, in this way if it has it and else for its whole size.

    Source: a choice whose log weights move within a range of ε has at most the Rényi divergences
    of a Gaussian shift by ε/2 (Cesar and Rogers 2021).
    """
    charges: Charges = Counter()
    for cost in costs:
        step = cost.step
        if way == "entries" and cost.entries is not None:
            own = [_of_shift(step, size) for size in cost.entries.tolist()]
        elif way in ("entries", "halves") and cost.half < INF:
            own = [_of_shift(step, cost.half)] * 2
        elif way == "spread" and cost.spread < INF:
            own = [Charge(NORMAL, cost.spread / 2)]
        elif step.masses is not None:
            own = [_of_response(step.masses) or Charge(PURE, cost.size)]
        else:
            own = [_of_shift(step, cost.size)]
        for charge in own:
            charges[charge] += cost.times
    return charges


def _of_shift(step: Step, size: float) -> Charge:
    """Charge for a shift of this L1 norm, as if it were all in one entry.

    Source: for Laplace noise, Awan and Dong (2022). For geometric noise, one entry puts more mass
    than two on the greatest and the least loss, and less on each between, so it is the worse.
    """
    if step.law is Law.LAPLACE:
        return Charge(LAPLACE, size)
    if step.law is not Law.GEOMETRIC or not step.rate < size < min(500, _MOST_ENTRIES * step.rate):
        return Charge(PURE, size)
    # The outputs beyond either centre have one likelihood ratio, and so are one cell.
    fall = math.exp(-step.rate)
    masses = fall ** np.arange(round(size / step.rate) + 1) / (1 + fall)
    masses[1:-1] *= 1 - fall
    return Charge(CHOICE, masses=(tuple(masses.tolist()), tuple(masses[::-1].tolist())))


def _of_response(masses: np.ndarray) -> Charge | None:
    """Find two records that are at least as easy to tell apart as any others, in either order."""
    if len(masses) > _MOST_COMPARED:
        return None
    first, second = (
        masses[list(k)] for k in zip(*itertools.product(range(len(masses)), repeat=2), strict=True)
    )
    # The hockey-stick divergences are linear in e^ε between these points.
    ratios = np.unique(np.round(first / second, 12))[:, None, None]
    if ratios.size * first.size > 2**22:
        return None
    curves = np.maximum(first - ratios * second, 0).sum(axis=-1)
    top = curves.sum(axis=0).argmax()
    if (curves > curves[:, top, None] + 1e-12).any():
        return None
    return Charge(CHOICE, masses=(tuple(first[top].tolist()), tuple(second[top].tolist())))
