"""Bounds an array's norms as well as its entries, through the operations that a proof knows.

A box loses what a norm knows: d entries in [−1, 1] may have a length of √d. So an array may also
have an envelope. It says that |x[j]| ≤ gain[j]·w[id[j]], for hidden non-negative vectors w of norm
at most 1. One such vector stands behind a point of a ball, a one-hot code, or all the layers of a
clipped gradient, wherever their entries are moved to and however they are scaled.

Every box and gain has a first axis that runs over cases, which are bounded side by side.
"""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from auditor.proof import boxes
from auditor.proof.boxes import INF, Box

Shape = tuple[int, ...]
NO_ID = -1
# Gains are rounded to nearest, and this covers a sum of a million of them.
_OUTWARDS = 1 + 2e-10
_INDEX_BITS, _NORM_BITS, _ROLE_BITS = 32, 2, 3
_SHRINKING = {"abs", "neg", "tanh", "sin", "atan", "asinh", "convert_element_type"}
_MOST_COMPARISONS = 4_000_000


class Norm(enum.IntEnum):
    """This is the norm in which a hidden vector is at most 1."""

    L1 = 0
    L2 = 1
    # The vector has two parts, each with an L1 norm of at most 1/2.
    HALVES = 2


class Role(enum.IntEnum):
    """An operation may make a hidden vector in each of these roles, and they are all different."""

    VALUE = 0
    ON_B = 1
    MEAN_OF_SIDES = 2
    LARGER_OF_SIDES = 3
    DIFFERENCE = 4


class Bound(NamedTuple):
    """This is a box, and perhaps an envelope that holds for the entries that are not NaN."""

    box: Box
    # Each id names a hidden vector and one of its entries, or is `NO_ID`. All cases share them.
    ids: np.ndarray | None = None
    gain: np.ndarray | None = None

    def map(self, move: Callable[[np.ndarray], np.ndarray]) -> "Bound":
        """Apply a function that only moves or copies entries, and leaves the first axis alone."""
        if self.ids is None or self.gain is None:
            return Bound(self.box.map(move))
        return Bound(self.box.map(move), move(self.ids), move(self.gain))

    @property
    def envelope(self) -> tuple[np.ndarray, np.ndarray]:
        if self.ids is None or self.gain is None:
            shape = (1, *self.box.shape[1:])
            return np.full(shape, NO_ID), np.zeros(shape)
        return self.ids, self.gain


def enveloped(box: Box, ids: np.ndarray, gain: np.ndarray) -> Bound:
    """Join a box and an envelope, and narrow the box, since no hidden entry is over 1."""
    if not (ids >= 0).any():
        return Bound(box)
    gain = np.where((ids >= 0) & (gain > 0), gain, 0.0)  # This also takes 0·∞ for 0.
    reach = np.where(ids >= 0, gain, INF)
    box = boxes.meet(box, boxes.between(-reach, reach, True, True))
    ids = np.broadcast_to(ids, (1, *box.shape[1:]))
    return Bound(box, ids, np.broadcast_to(gain, box.shape))


def hidden_ids(owner: int, norm: Norm, indices: np.ndarray, role: Role = Role.VALUE) -> np.ndarray:
    """Name entries of the hidden vector that the operation numbered `owner` makes."""
    return ((((owner << _ROLE_BITS) | role) << _NORM_BITS | norm) << _INDEX_BITS) + indices


def fresh_ids(owner: int, norm: Norm, shape: Shape, role: Role = Role.VALUE) -> np.ndarray:
    return hidden_ids(owner, norm, np.arange(math.prod(shape)).reshape(1, *shape), role)


def norm_of(ids: np.ndarray) -> np.ndarray:
    return (ids >> _INDEX_BITS) % 2**_NORM_BITS


def in_role(ids: np.ndarray, role: Role, norm: Any = None) -> np.ndarray:
    """Rename the hidden vectors of values, which have the first role, and keep their indices."""
    change = (role << _NORM_BITS) + (0 if norm is None else norm - norm_of(ids))
    return np.where(ids >= 0, ids + (np.int64(change) << _INDEX_BITS), NO_ID)


def only_vector(x: Bound) -> Norm | None:
    """Give the norm of the one hidden vector that envelops all but the zeros, if there is one."""
    ids = x.envelope[0][~x.box.is_zero.all(axis=0, keepdims=True)]
    is_one = ids.size and ids.min() >= 0 and np.ptp(ids >> _INDEX_BITS) == 0
    return Norm(int(norm_of(ids[0]))) if is_one else None


def _runs(*keys: np.ndarray) -> np.ndarray:
    """Give the start of each run of sorted entries on which all the keys agree."""
    return np.flatnonzero(np.r_[True, reduce(np.logical_or, (k[1:] != k[:-1] for k in keys))])


def powers_by_group(x: Bound, groups: np.ndarray, count: int, order: int) -> np.ndarray:
    """Bound the sum of |x|^order over each group of entries, for an order of 1 or 2.

    Guarantee: by Hölder's inequality for each hidden vector, or by the box if that is less. Entries
    that are NaN are left out.
    """
    cases = len(x.box.low)
    ids, gain = x.envelope
    ids, groups = ids.ravel(), groups.ravel()
    found = np.zeros((cases, count))
    if not ids.size:
        return found
    by_id = np.lexsort((ids, groups))
    ids, groups = ids[by_id], groups[by_id]
    entries = _runs(groups, ids)
    sizes, gains = (
        np.add.reduceat(each.reshape(len(each), -1)[:, by_id] ** order, entries, axis=1)
        for each in (x.box.size, gain)
    )
    ids, groups = ids[entries], groups[entries]
    vectors = _runs(groups, ids >> _INDEX_BITS)
    by_vector = np.maximum.reduceat(gains, vectors, axis=1)
    if order == 1:
        lengths = np.sqrt(np.add.reduceat(gains**2, vectors, axis=1))
        by_vector = np.where(norm_of(ids[vectors]) == Norm.L2, lengths, by_vector)
    else:
        by_vector = np.where(norm_of(ids[vectors]) == Norm.HALVES, by_vector / 2, by_vector)
    by_vector = np.where(ids[vectors] >= 0, by_vector * _OUTWARDS, INF)
    least = np.fmin(by_vector, np.add.reduceat(sizes, vectors, axis=1) * _OUTWARDS)
    starts = _runs(groups[vectors])
    found[:, groups[vectors][starts]] = np.add.reduceat(least, starts, axis=1)
    return found


def powers(x: Bound, order: int) -> np.ndarray:
    """Bound the sum of |x|^order in each case. It is infinite where an entry may be NaN."""
    found = powers_by_group(x, np.zeros(x.box.shape[1:], int), 1, order)[:, 0]
    return np.where(x.box.nan.reshape(len(found), -1).any(axis=1), INF, found)


def joined(parts: Sequence[Bound]) -> Bound:
    """Flatten arrays, and put them end to end."""

    def join(arrays: Sequence[np.ndarray], cases: int) -> np.ndarray:
        flat = (each.reshape(len(each), -1) for each in arrays)
        return np.hstack([np.broadcast_to(each, (cases, each.shape[1])) for each in flat])

    cases = max(len(part.box.low) for part in parts)
    box = Box(*(join(fields, cases) for fields in zip(*(x.box for x in parts), strict=True)))
    if all(part.ids is None for part in parts):
        return Bound(box)
    ids, gains = zip(*(part.envelope for part in parts), strict=True)
    return Bound(box, join(ids, 1), join(gains, cases))


def aligned(x: Bound, shape: Shape) -> Bound:
    """Give a scalar the rank of the arrays that it is combined with."""
    missing = len(shape) + 1 - len(x.box.shape)
    return x.map(lambda each: each.reshape(each.shape + (1,) * missing)) if missing else x


def spread(x: Bound, shape: Shape) -> Bound:
    return aligned(x, shape).map(lambda each: np.broadcast_to(each, (len(each), *shape)))


def merged(box: Box, parts: Sequence[Bound], combine: Callable[..., np.ndarray]) -> Bound:
    """Envelop a sum or a choice, wherever all the parts that are not 0 have the same id."""
    if all(part.ids is None for part in parts):
        return Bound(box)
    owns = [(~x.box.is_zero.all(axis=0, keepdims=True), *x.envelope) for x in parts]
    ids = reduce(np.maximum, (np.where(counts, own, NO_ID) for counts, own, _ in owns))
    agree = reduce(np.logical_and, (~counts | (own == ids) for counts, own, _ in owns))
    gain = reduce(combine, (np.where(counts, gain, 0.0) for counts, _, gain in owns))
    return enveloped(box, np.where(agree, ids, NO_ID), gain)


def scaled(box: Box, x: Bound, factor: np.ndarray) -> Bound:
    """Envelop a result whose entries are at most `factor` times those of x in size."""
    return Bound(box) if x.ids is None else enveloped(box, x.ids, x.gain * factor)


def _product(box: Box, x: Bound, y: Bound, owner: int) -> Bound:
    if x.ids is None or y.ids is None:
        return scaled(box, x, y.box.size) if y.ids is None else scaled(box, y, x.box.size)
    (first, gain_x), (second, gain_y) = x.envelope, y.envelope
    first, second = np.broadcast_arrays(first, second)
    ids = np.where(first >= 0, first, second)
    gain = np.where(first >= 0, gain_x * y.box.size, gain_y * x.box.size)
    vectors = [each.max() >> _INDEX_BITS for each in (first, second)]
    both = (first >> _INDEX_BITS == vectors[0]) & (second >> _INDEX_BITS == vectors[1])
    if min(vectors) >= 0 and both.any():
        # The outer product of two unit vectors is one, and their entrywise product has L1 norm 1.
        rows, columns = (np.unique(each[both], return_inverse=True)[1] for each in (first, second))
        pairs = np.unique(rows * (columns.max() + 1) + columns, return_inverse=True)[1]
        are_matched = pairs.max() == rows.max() == columns.max()
        is_euclidean = Norm.L2 in (norm_of(first.max()), norm_of(second.max()))
        ids[both] = hidden_ids(
            owner, Norm.L2 if is_euclidean and not are_matched else Norm.L1, pairs
        )
        gain = np.where(both, gain_x * gain_y, gain)
    return enveloped(box, ids, gain)


def _indicators(box: Box, x: Box, y: Box, owner: int) -> Bound:
    """Envelop x == y where y holds distinct constants, of which each entry of x can match one."""
    for value, labels in ((x, y), (y, x)):
        count = math.prod(box.shape[1:])
        is_known = labels.low.size == count and len(labels.low) == 1 and labels.is_point.all()
        if is_known and np.unique(labels.low).size == count > (matches := value.low[0].size):
            return enveloped(
                box, fresh_ids(owner, Norm.L1, box.shape[1:]), np.array(matches, float)
            )
    return Bound(box)


def elementwise(
    name: str, params: Mapping[str, Any], operands: Sequence[Bound], box: Box, owner: int
) -> Bound:
    """Add an envelope to the box of an elementwise result, before any rounding to a dtype."""
    x, y = operands[0], operands[-1]
    if name == "eq":
        return _indicators(box, x.box, y.box, owner)
    if all(each.ids is None for each in operands):
        return Bound(box)
    match name:
        case "add" | "sub":
            return merged(box, operands, np.add)
        case "select_n":
            return merged(box, operands[1:], np.maximum)
        case "mul":
            return _product(box, x, y, owner)
        case "square":
            return _product(box, x, x, owner)
        case "div":
            return scaled(box, x, 1 / boxes.absolute(y.box).low)
        case "max" | "min":  # A limit on the far side of 0 can only shrink the other operand.
            for kept, limit in ((x, y.box), (y, x.box)):
                is_far = limit.high <= 0 if name == "max" else limit.low >= 0
                if kept.ids is not None and is_far.all():
                    return scaled(box, kept, np.ones(()))
    return scaled(box, x, np.ones(())) if name in _SHRINKING else Bound(box)


def summed(x: Bound, axes: tuple[int, ...], owner: int, role: Role = Role.VALUE) -> Bound:
    """Sum along axes, which are counted without the axis of cases."""
    box = boxes.total(x.box, tuple(axis + 1 for axis in axes))
    if x.ids is None:
        return Bound(box)
    shape, count = box.shape[1:], math.prod(box.shape[1:])
    groups = np.broadcast_to(np.expand_dims(np.arange(count).reshape(shape), axes), x.ids.shape[1:])
    reach = powers_by_group(x, groups, count, 1).reshape(-1, *shape)
    box = boxes.meet(box, boxes.between(-reach, reach, True, True))
    if count == 1:
        return Bound(box)
    whole = powers_by_group(x, np.zeros_like(groups), 1, 1).reshape(-1, *[1] * len(shape))
    return enveloped(box, fresh_ids(owner, Norm.L1, shape, role), whole)


def _position_of_largest(x: Box, axis: int) -> Box:
    """Bound an argmax by the first and the last entry that may be the largest, or NaN."""
    may_win = (x.high >= x.low.max(axis, keepdims=True)) | x.nan
    last = x.shape[axis] - 1 - np.flip(may_win, axis).argmax(axis)
    return boxes.between(may_win.argmax(axis), last)


def _matches(index: Box, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Tell which positions an index is sure to be, and which it may be, along a new last axis."""
    positions = np.arange(length)
    possibly = (index.low[..., None] <= positions) & (positions <= index.high[..., None])
    return possibly & index.is_point[..., None], possibly


def _looked_up(table: Bound, index: Box, owner: int) -> Bound:
    """Bound table[index], for a table of shape (rows, width) and a vector of indices in range."""
    cases, (rows, width) = max(len(table.box.low), len(index.low)), table.box.shape[1:]
    shape = (cases, index.shape[1], width)
    if math.prod(shape) * rows > _MOST_COMPARISONS:
        box = boxes.hull_over(table.box, 1, keepdims=True)
        is_known = index.is_point[..., None]
        at = np.broadcast_to(np.where(is_known, index.low[..., None], 0).astype(int), shape)
        chosen = table.box.map(lambda x: np.take_along_axis(x, at, 1))
        box = boxes.where(is_known, chosen, box)
    else:
        possibly = _matches(index, rows)[1][..., None]
        none = Box(np.array(INF), np.array(-INF), *[np.array(False)] * 3)
        box = boxes.hull_over(boxes.where(possibly, table.box.map(lambda x: x[:, None]), none), 2)
    if width == 1:
        return Bound(box)
    order = 1 if ((table.box.size > 0).sum(axis=2) <= 1).all() else 2
    longest = (table.box.size**order).sum(axis=2).max(axis=1) * shape[1] * _OUTWARDS
    ids = fresh_ids(owner, Norm.L1 if order == 1 else Norm.L2, shape[1:])
    return enveloped(box, ids, longest[:, None, None] ** (1 / order))


def deposited(updates: Bound, index: Box, rows: int, owner: int, role: Role = Role.VALUE) -> Bound:
    """Bound the sums, by index, of updates of shape (count, width). Other indices are dropped."""
    surely, possibly = (each[..., None] for each in _matches(index, rows))
    each, zero = updates.box.map(lambda x: x[:, :, None]), boxes.exactly(0.0)
    box = boxes.total(
        boxes.where(surely, each, boxes.where(possibly, boxes.hull(each, zero), zero)), (1,)
    )
    order, count = 1, updates.box.shape[1]
    if count == 1 and updates.ids is not None and (norm_of(updates.ids) == Norm.L2).any():
        order = 2
    elif count == 1 and updates.box.shape[2] > 1:  # A one-hot code, times each update's own size.
        positions = np.broadcast_to(np.arange(rows)[:, None], box.shape[1:])[None]
        return enveloped(box, hidden_ids(owner, Norm.L1, positions, role), each.size[:, 0])
    reach = powers_by_group(updates, np.zeros(updates.box.shape[1:], int), 1, order) ** (1 / order)
    ids = fresh_ids(owner, Norm.L1 if order == 1 else Norm.L2, box.shape[1:], role)
    return enveloped(box, ids, reach[..., None])


def _sorted(x: Box, axis: int) -> Box:
    """Bound order statistics, which rise with each entry. NaN moves them, and so needs the hull."""
    whole = boxes.hull_over(x, axis, keepdims=True)
    ordered = boxes.between(np.sort(x.low, axis), np.sort(x.high, axis), *whole[2:])
    return boxes.where(whole.nan, whole, ordered)


def _running_total(x: Box, axis: int) -> Box:
    error = np.cumsum(x.size, axis) * x.shape[axis] * 2.0**-52
    is_whole = (x.low % 1 == 0) & (x.high % 1 == 0) & (error < 1)
    error = np.where(is_whole.all(axis, keepdims=True), 0.0, error)
    whole = boxes.total(x, (axis,)).map(partial(np.expand_dims, axis=axis))
    return boxes.between(
        np.cumsum(x.low, axis) - error, np.cumsum(x.high, axis) + error, *whole[2:4]
    )


COPIES = frozenset({"reshape", "broadcast", "take"})


def copied(name: str, params: Mapping[str, Any], operands: Sequence[Bound], shape: Shape) -> Bound:
    """Apply one of the `COPIES`. A `take` picks entries of its operands, laid end to end."""
    if name == "reshape":
        return operands[0].map(lambda each: each.reshape(len(each), *shape))
    if name == "broadcast":
        return spread(operands[0], shape)
    return joined(operands).map(lambda each: each[:, params["index"]])


def structured(
    name: str, params: Mapping[str, Any], operands: Sequence[Bound], shape: Shape, owner: int
) -> Bound:
    """Bound an operation that is not elementwise, before any rounding to a dtype."""
    if name in COPIES:
        return copied(name, params, operands, shape)
    x, axes = operands[0].box, tuple(axis + 1 for axis in params.get("axes", ()))
    match name:
        case "reduce_sum":
            return summed(operands[0], params["axes"], owner)
        case "reduce_max":
            return Bound(boxes.largest(x, axes))
        case "reduce_min":
            return Bound(boxes.neg(boxes.largest(boxes.neg(x), axes)))
        case "argmax" | "argmin":
            return Bound(_position_of_largest(x if name == "argmax" else boxes.neg(x), axes[0]))
        case "sort":
            return Bound(_sorted(x, axes[0]))
        case "cumsum":
            return Bound(_running_total(x, axes[0]))
        case "any_along":  # This is one entry along the axes, and it is not known which.
            return Bound(boxes.hull_over(x, axes).map(lambda each: each.reshape(-1, *shape)))
        case "lookup":
            return _looked_up(operands[0], operands[1].box, owner)
        case "deposit":
            return deposited(operands[0], operands[1].box, shape[0], owner)
    assert name == "mixture", name
    # Each entry is a polynomial in the operands' entries, or one of them. No more is known.
    is_finite = reduce(
        np.logical_and, (y.box.is_finite.reshape(len(y.box.low), -1).all(axis=1) for y in operands)
    )
    is_zero = np.zeros(1, bool)
    for y in (operands[k].box for k in params["linear_in"]):
        is_zero = is_zero | y.is_zero.reshape(len(y.low), -1).all(axis=1)
    reach = np.where(is_finite & is_zero, 0.0, INF)
    return spread(Bound(boxes.between(-reach, reach, ~is_finite, ~is_finite)), shape)
