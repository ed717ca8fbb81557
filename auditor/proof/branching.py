"""Bounds a function of two neighbours by branch and bound, over the range of the changed record.

Guarantee: the cases always cover every pair, so the largest bound among them holds whenever the
search stops. Where it splits, and when it stops, affect only how tight that is.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from auditor.cutoff import require_time
from auditor.proof import bounds
from auditor.proof.boxes import INF
from auditor.proof.differences import A, B, Cases, Limits, cone_of, is_shared
from auditor.proof.domains import Neighbours
from auditor.proof.nodes import Kind, Node, ancestors, starts_of

# This gives a row of figures for each case. The search brings down the largest of the first.
Measure = Callable[[Cases], np.ndarray]

_MOST_VARIABLES, _MOST_ENTRIES_SPLIT = 16, 6
_MOST_CASES, _MOST_ROUNDS, _SAMPLES = 4096, 80, 192
# Work is counted in entries of nodes, and a node costs at least so many.
_MOST_WORK, _WORK_AT_ONCE, _OVERHEAD = 12_000_000, 1_500_000, 1500
# The second is under the slack of a claim.
ROUGH, FINE = 1e-3, 1e-8


class Worst(NamedTuple):
    figures: np.ndarray
    # By column and side, these are records at which the bound may be nearly attained.
    records: list[dict[tuple[str, int], np.ndarray]]


class _Variable(NamedTuple):
    node: Node
    side: int
    entry: int


class Branching(NamedTuple):
    """This searches a domain until a bound is within `tolerance` of what some pair attains."""

    neighbours: Neighbours
    tolerance: float = ROUGH

    def worst(self, roots: Sequence[Node], measure: Measure, fixed: Limits) -> Worst:
        """Bound each of a measure's figures over all pairs within the `fixed` limits."""
        return _Search(self, roots, measure, fixed).run()


class _Search:
    def __init__(
        self, branching: Branching, roots: Sequence[Node], measure: Measure, fixed: Limits
    ) -> None:
        (neighbours, self._tolerance), cone = branching, cone_of(roots)
        self._neighbours, self._cone, self._measure, self._fixed = neighbours, cone, measure, fixed
        self._sides = (A, B) if neighbours.replaces else (A,)
        # Several records that change need not lie in one case.
        self._records = [x for x in cone if x.name == "record" and neighbours.changing == 1]
        self._variables = self._chosen_variables(roots)
        self._starts = {node: starts_of(node, cone) for node in self._records}
        self._entries = sum(node.size for node in cone if node.kind != Kind.PUBLIC) + 1
        self._most_cases = min(_MOST_CASES, _WORK_AT_ONCE // self._entries)
        self._work = 0

    def _chosen_variables(self, roots: Sequence[Node]) -> list[_Variable]:
        """Choose the record's own numbers, and single numbers that are rounded or read twice."""
        uses = Counter(
            arg.without(*bounds.COPIES - {"take"})
            for node in self._cone
            if node.name not in ("reshape", "broadcast")
            for arg in node.args
        )
        found = []
        for node in self._cone[::-1]:
            is_open = node.size == 1 and not node.box.is_point.all() and (node.box.size < INF).all()
            is_rounded = node.is_whole and any(not arg.is_whole for arg in node.args)
            if not is_open or node.name in ("record", "is_real") or (node, A) in self._fixed:
                continue
            is_single = node.kind == Kind.PUBLIC or (node.kind == Kind.ROW and self._records)
            if is_single and (is_rounded or uses[node] > 1):
                found += [
                    _Variable(node, side, 0) for side in ((A,) if is_shared(node) else self._sides)
                ]
        # A vector that is read only through such a number, as through a margin, need not be split.
        reals = {x.node for x in found[: _MOST_VARIABLES // 2] if not x.node.is_whole}
        direct = ancestors(roots, reals.__contains__)
        own = [
            _Variable(node, side, entry)
            for node in self._records
            if node.size == 1 or (node.size <= _MOST_ENTRIES_SPLIT and node in direct)
            for side in self._sides
            for entry in range(node.size)
        ][: _MOST_VARIABLES - min(len(found), 4)]
        return [*found[: _MOST_VARIABLES - len(own)], *own]

    def _limits(
        self, low: np.ndarray, high: np.ndarray
    ) -> dict[tuple[Node, int], tuple[np.ndarray, np.ndarray]]:
        limits: dict[tuple[Node, int], tuple[np.ndarray, np.ndarray]] = {}
        for k, (node, side, entry) in enumerate(self._variables):
            if (node, side) not in limits:
                limits[node, side] = (
                    node.box.low.repeat(len(low), 0),
                    node.box.high.repeat(len(low), 0),
                )
            for own, ends in zip(limits[node, side], (low, high), strict=True):
                own.reshape(len(low), -1)[:, entry] = ends[:, k]
        return limits

    def _figures(self, count: int, limits: Limits) -> np.ndarray:
        require_time()
        self._work += count * self._entries + _OVERHEAD * len(self._cone)
        cases = Cases(self._neighbours, self._cone, {**limits, **self._fixed})
        figures = np.fmin(self._measure(cases), INF)
        return np.where(
            cases.is_empty[:, None], -INF, np.broadcast_to(figures, (count, figures.shape[1]))
        )

    def run(self) -> Worst:
        low, high = (
            np.array([[x.node.box[end].flat[x.entry] for x in self._variables]]) for end in (0, 1)
        )
        figures = self._figures(1, {})
        if not self._variables or self._most_cases < 4 * len(self._variables):
            return Worst(figures[0], [])
        floor, records = self._sampled(low[0], high[0])
        whole, most_work = high[0] - low[0], _MOST_WORK / (2 if self._tolerance == ROUGH else 1)
        for turn in range(_MOST_ROUNDS):
            scores = np.where((low < high).any(axis=1), figures[:, 0], -INF)
            order = np.argsort(-scores, kind="stable")[: self._most_cases // (2 * len(whole))]
            floor = max(floor, figures[(low == high).all(axis=1), 0].max(initial=-INF))
            if turn % 4 == 3:
                points = self._inside(low[order], high[order])
                floor = max(
                    floor, self._figures(len(order), self._limits(points, points))[:, 0].max()
                )
            order = order[scores[order] > floor + self._tolerance * abs(floor)]
            # A bound that stays infinite for long is one near a true singularity.
            is_stuck = scores.max() == INF and (
                turn > _MOST_ROUNDS / 2 or self._work > most_work / 4
            )
            if not order.size or is_stuck or self._work > most_work:
                break
            halves = self._halved(low[order], high[order], figures[order], whole, floor)
            low, high, figures = (
                np.concatenate([np.delete(x, order, 0), y])
                for x, y in zip((low, high, figures), halves, strict=True)
            )
        if records and len(low) > 1:
            top = [figures[:, 0].argmax()]
            point = self._inside(low[top], high[top])
            own = {
                k: x[0][0] for k, x in self._limits(point, point).items() if k[0] in self._records
            }
            records.append(records[0] | _by_name(own))
        return Worst(figures.max(axis=0), records)

    def _inside(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.where([x.node.is_whole for x in self._variables], low, _middle(low, high))

    def _sampled(
        self, low: np.ndarray, high: np.ndarray
    ) -> tuple[float, list[dict[tuple[str, int], np.ndarray]]]:
        """Give the most that some single points reach, which no splitting could get under."""
        rng, count = np.random.default_rng(0), min(_SAMPLES, self._most_cases)
        at_end = np.where(rng.random((count, low.size)) < 0.5, low, high)
        is_free = [
            x.node.is_whole and x.node.kind == Kind.ROW and not x.node.is_input
            for x in self._variables
        ]
        limits = self._limits(np.where(is_free, low, at_end), np.where(is_free, high, at_end))
        for node in self._records:
            examples = node.params["column"].examples.astype(float)
            examples = examples[~np.isnan(examples).reshape(len(examples), -1).any(axis=1)]
            for side in self._sides:
                is_extreme = rng.random(count) < 0.5
                chosen = examples[
                    rng.integers(np.where(is_extreme, min(2, len(examples)), len(examples)))
                ]
                limits[node, side] = chosen, chosen
        scores = self._figures(count, limits)[:, 0]
        best = {
            key: ends[0][scores.argmax()] for key, ends in limits.items() if key[0] in self._records
        }
        return max(float(scores.max()), -1e300), [_by_name(best)] if best else []

    def _halved(
        self,
        low: np.ndarray,
        high: np.ndarray,
        figures: np.ndarray,
        whole: np.ndarray,
        floor: float,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Try halving each case along each variable, and keep the halves that gain most."""
        count, width = low.shape
        below, above = self._cuts(low, high)
        along = np.eye(width, dtype=bool)
        lows = np.stack(
            np.broadcast_arrays(low[:, None], np.where(along, above[:, None], low[:, None]))
        )
        highs = np.stack(
            np.broadcast_arrays(np.where(along, below[:, None], high[:, None]), high[:, None])
        )
        tried = self._figures(
            2 * count * width, self._limits(lows.reshape(-1, width), highs.reshape(-1, width))
        )
        tried = np.minimum(tried.reshape(2, count, width, -1), figures[:, None])
        before, after = (np.clip(x[..., 0] - floor, 0, 1e100) for x in (figures[:, None], tried))
        gain = 1 - after.mean(axis=0) / before
        share = np.nan_to_num(
            (high - low) / np.where(whole < INF, whole, 1 + np.abs(_middle(low, high))), posinf=1
        )
        # Where no single cut gains, the record's labels are the likeliest to matter.
        weights = [
            (1 + x.node.is_whole) / 2 if x.node in self._records else 0.4 if x.node.kind else 0.1
            for x in self._variables
        ]
        merit = np.where(gain > 0.02, 1 + gain, np.minimum(share, 1) * weights)
        merit = np.where(low < high, merit, -1)
        chosen = slice(None), np.arange(count), merit.argmax(axis=1)
        return (
            lows[chosen].reshape(-1, width),
            highs[chosen].reshape(-1, width),
            tried[chosen].reshape(2 * count, -1),
        )

    def _cuts(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the end of the lower half and the start of the upper, along each variable."""
        below, above = _middle(low, high), _middle(low, high)
        for k, (node, _, _) in enumerate(self._variables):
            if node.is_whole:
                below[:, k] = np.floor(below[:, k])
                above[:, k] = np.minimum(below[:, k] + (np.abs(below[:, k]) < 2**53), high[:, k])
            elif (starts := self._starts.get(node)) is not None and starts.size:
                # A record is a double, so nothing lies between a threshold and the next one.
                first, last = (np.searchsorted(starts, end[:, k], "right") for end in (low, high))
                start = starts[np.minimum((first + last) // 2, starts.size - 1)]
                above[:, k] = np.where(first < last, start, above[:, k])
                below[:, k] = np.where(first < last, np.nextafter(start, -INF), below[:, k])
        return below, above


def _middle(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Give a point inside each range. In an unbounded one, it is some way past the other end."""
    inner = np.where(
        high == INF,
        4 * np.abs(low) + 1,
        np.where(low == -INF, -4 * np.abs(high) - 1, low / 2 + high / 2),
    )
    return np.where((low == -INF) & (high == INF), 0.0, np.clip(inner, low, high))


def _by_name(records: dict[tuple[Node, int], np.ndarray]) -> dict[tuple[str, int], np.ndarray]:
    return {(node.params["column"].name, side): value for (node, side), value in records.items()}
