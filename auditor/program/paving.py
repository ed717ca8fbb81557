"""Covers the noise that can give an event with disjoint boxes, whose probability is known.

Runs that are drawn inside the boxes make a rare event common. For a sparse vector this amounts to
integrating over the threshold: each box holds a slice of it, and the tails that the answers need.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from auditor.core.events import Entry, Event
from auditor.program.interpreter import compiled
from auditor.program.ir import Program
from auditor.program.ranges import EDGES, RangeRunner
from auditor.program.survey import cost_of
from auditor.spec.datasets import Dataset, columns

# A shave probes each coordinate with a whole run, so its work grows with their square.
MOST_COORDINATES = 256
# An upper limit on a probability adds this, for the noise that lies beyond every box.
RAREST = 1e-30
_PROBES_AT_ONCE, _PIECES, _MOST_CUT, _MOST_CASES = 128, 4, 3, 24
# Splitting ends once it promises to remove less than this share of the mass.
_SETTLED = 0.002


class Paving(NamedTuple):
    """A paving is a set of disjoint boxes of uniforms, with a row for each box."""

    lows: np.ndarray
    widths: np.ndarray
    # These coordinates were split. A similar event can use them too.
    cut: Sequence[int]

    @classmethod
    def of_everything(cls, draws: int) -> "Paving":
        return cls(np.zeros((1, draws)), np.ones((1, draws)), ())

    @property
    def masses(self) -> np.ndarray:
        return self.widths.prod(axis=1)

    @property
    def mass(self) -> float:
        return float(self.masses.sum())

    @property
    def edge_share(self) -> float:
        """A small move of every box's ends changes the mass by this share for each unit."""
        return float(self.masses @ (1 / self.widths).sum(axis=1) / (self.mass or 1.0))

    def draw(self, rng: np.random.Generator, runs: int) -> np.ndarray:
        """Draw columns that are uniform on the boxes' union, or on all the noise if it is empty."""
        if not self.mass:
            return rng.random((self.lows.shape[1], runs))
        chosen = rng.choice(len(self.lows), runs, p=self.masses / self.mass)
        inside = self.lows[chosen] + self.widths[chosen] * rng.random((runs, self.lows.shape[1]))
        return inside.T.clip(max=np.nextafter(1.0, 0.0))

    def contains(self, uniforms: np.ndarray) -> np.ndarray:
        offsets = uniforms.T[:, None] - self.lows
        return ((offsets >= 0) & (offsets <= self.widths)).all(axis=2).any(axis=1)


def can_pave(program: Program) -> bool:
    if program.has_other_randomness or not (program.sites and program.structure.rows > 1):
        return False
    return 0 < _ranges(program).draws <= _ranges(program).coordinates <= MOST_COORDINATES


def can_pave_both(programs: tuple[Program, Program] | None) -> bool:
    return programs is not None and all(map(can_pave, programs))


def shaving_work(program: Program) -> int:
    """Count the numbers that one step of a shave computes, for all the ends of one box."""
    return 2 * _ranges(program).coordinates * cost_of(program).per_run


class Paver:
    """A paver removes from the noise of one dataset the parts that cannot give one event.

    Guarantee: the boxes are disjoint, and hold every run in the event, as far as `RangeRunner`
    guarantees. How they are split decides only how much else they hold.
    Source: branch and prune (Jaulin and Walter 1993), with shaving (Lhomme 1993).
    """

    def __init__(self, program: Program, dataset: Dataset, event: Event) -> None:
        self._ranges, self._shaver = _ranges(program), _shaver(program)
        self._draws = self._ranges.draws
        self._is_test = np.arange(self._ranges.coordinates) >= self._draws
        self._given = jax.device_put((columns(dataset), limits_of(event, program.structure.rows)))

    def paving(self, most: int, cut: Sequence[int] = ()) -> Paving:
        """Split into about `most` boxes, along `cut` or else the coordinates that gain most."""
        boxes = self._contracted(self._by_cases(self._settled(self._ranges.whole[None])))
        boxes = boxes[self._masses(boxes) > 0]
        # Each box is expected to lose the share of its mass that its parent did.
        promise, spent = self._masses(boxes), 0
        while len(boxes) < most and spent < 3 * most:
            if promise.sum() <= _SETTLED * self._masses(boxes).sum():
                break
            order = np.argsort(-promise, kind="stable")
            cut = cut or self._worth_cutting(boxes)
            count = 1 + np.searchsorted(promise[order].cumsum(), 0.8 * promise.sum())
            chosen, others = np.split(order, [min(count, -((len(boxes) - most) // (_PIECES - 1)))])
            options = self._split(boxes[chosen], cut)
            masses = self._masses(options)
            best = np.arange(len(chosen)), masses.sum(axis=2).argmin(axis=1)
            lost = (1 - masses[best].sum(axis=1) / self._masses(boxes[chosen])).clip(0)
            is_left = masses[best] > 0
            boxes = np.concatenate([boxes[others], options[best][is_left]])
            promise = np.append(promise[others], (masses[best] * lost[:, None])[is_left])
            spent += _PIECES * len(chosen)
        lows, highs = EDGES[boxes[:, 0, : self._draws]], EDGES[boxes[:, 1, : self._draws] + 1]
        return Paving(lows, highs - lows, cut)

    def _worth_cutting(self, boxes: np.ndarray) -> list[int]:
        left = self._masses(self._split(boxes, range(self._draws))).sum(axis=(0, 2))
        gains = np.log(self._masses(boxes).sum() / (left + 1e-300))
        best, *others = np.argsort(-gains, kind="stable")[:_MOST_CUT].tolist()
        return [best, *(each for each in others if gains[each] > max(gains[best] / 3, 1e-9))]

    def _split(self, boxes: np.ndarray, cut: Sequence[int]) -> np.ndarray:
        """Split each box along each coordinate. The first axes are box, coordinate and piece."""
        pieces = np.tile(boxes[:, None, None], (1, len(cut), _PIECES, 1, 1))
        for option, coordinate in enumerate(cut):
            low, high = boxes[:, :, coordinate].T[..., None]
            starts = low + (high + 1 - low) * np.arange(_PIECES + 1) // _PIECES
            pieces[:, option, :, 0, coordinate] = starts[:, :-1]
            pieces[:, option, :, 1, coordinate] = starts[:, 1:] - 1
        return self._contracted(pieces.reshape(-1, *boxes.shape[1:])).reshape(pieces.shape)

    def _masses(self, boxes: np.ndarray) -> np.ndarray:
        lows, highs = boxes[..., 0, : self._draws], boxes[..., 1, : self._draws]
        return (EDGES[highs + 1] - EDGES[lows]).prod(axis=-1) * _is_left(boxes)

    def _contracted(self, boxes: np.ndarray) -> np.ndarray:
        boxes = self._settled(boxes)
        self._shave(boxes, np.arange(len(boxes)), ~self._is_test)
        return boxes

    def _settled(self, boxes: np.ndarray) -> np.ndarray:
        """Rule out outcomes of tests, until no other one can be."""
        boxes, changing = boxes.copy(), np.arange(len(boxes))
        while changing.size:
            changing = self._shave(boxes, changing, self._is_test)
        return boxes

    def _by_cases(self, boxes: np.ndarray) -> np.ndarray:
        """Rule out each outcome of one box's tests that leaves another test with none."""
        (box,) = boxes.copy()
        tests = np.flatnonzero(self._is_test & (box[0] + 1 == box[1]))[:_MOST_CASES]
        for end, step in enumerate((1, -1)):
            cases = np.tile(boxes, (tests.size, 1, 1))
            cases[np.arange(tests.size), 1 - end, tests] = boxes[0, end, tests]
            box[end, tests] += step * ~_is_left(self._settled(cases))
        return box[None]

    def _shave(self, boxes: np.ndarray, rows: np.ndarray, is_shaved: np.ndarray) -> np.ndarray:
        """Move in the ends of some coordinates of these boxes, and return the rows that changed."""
        rows = rows[_is_left(boxes[rows])]
        is_open = (boxes[rows, 0] < boxes[rows, 1]) & is_shaved
        box, end, coordinate = np.nonzero(np.stack([is_open] * 2, axis=1))
        probes = np.stack([rows[box], end, coordinate])
        # Most ends cannot move at all, and one step shows that.
        probes = probes[:, self._removable(boxes, probes, 1) > 0]
        counts = self._removable(boxes, probes, len(EDGES))
        boxes[tuple(probes)] += np.where(probes[1], -counts, counts)
        return np.unique(probes[0, counts > 0])

    def _removable(self, boxes: np.ndarray, probes: np.ndarray, most: int) -> np.ndarray:
        count, found = probes.shape[1], [np.zeros(0, np.int32)]
        for start in range(0, count, _PROBES_AT_ONCE):
            rows, *places = probes.take(np.arange(start, start + _PROBES_AT_ONCE), 1, mode="clip")
            found.append(self._shaver(*self._given, boxes[rows], *places, most))
        return np.concatenate(found)[:count]


def limits_of(event: Event, rows: int) -> np.ndarray:
    """Give the least and the greatest value of each entry in an event, with NaN the greatest."""
    limits = np.array([[-np.inf], [np.nan]]).repeat(rows - 1, axis=1)
    for axis, bins in zip(event.axes, event.cells.T, strict=True):
        if isinstance(axis.statistic, Entry) and 0 < axis.statistic.row < rows:
            lows = [-np.inf, -np.inf, *axis.edges, np.inf, np.nan]
            highs = [-np.inf, *axis.edges, np.inf, np.inf, np.nan]
            limits[:, axis.statistic.row - 1] = lows[bins.min()], highs[bins.max()]
    return limits


def _is_left(boxes: np.ndarray) -> np.ndarray:
    return np.asarray((boxes[..., 0, :] <= boxes[..., 1, :]).all(axis=-1))


_ranges = lru_cache(maxsize=16)(RangeRunner)


@lru_cache(maxsize=16)
def _shaver(program: Program) -> Callable[..., Any]:
    """Compile a bisection for how many cells at one end of a box cannot give the event."""

    def removable(
        data: list[Array], limits: Array, box: Array, end: Array, coordinate: Array, most: Array
    ) -> Array:
        low, high = box[:, coordinate]
        is_moved = (jnp.arange(2)[:, None] != end) & (jnp.arange(box.shape[1]) == coordinate)

        def narrowed(counts: tuple[Array, Array]) -> tuple[Array, Array]:
            shown, hoped = counts
            count = (shown + hoped + 1) // 2
            piece = jnp.where(is_moved, jnp.where(end, high + 1 - count, low - 1 + count), box)
            stays = _ranges(program).is_possible(data, limits, piece)
            return jnp.where(stays, shown, count), jnp.where(stays, count - 1, hoped)

        counts = jnp.zeros((), jnp.int32), jnp.minimum(high + 1 - low, most).astype(jnp.int32)
        return jax.lax.while_loop(lambda each: each[0] < each[1], narrowed, counts)[0]

    return compiled(jax.vmap(removable, (None, None, 0, 0, 0, None)), quick_compile=True)
