"""Define the domain of vectors of query answers with a bounded sensitivity."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import (
    one_of,
    ordered_bounds,
    positive_number,
    real_number,
    whole_number,
)
from auditor.spec.datasets import Dataset, Pair, ascent_step, format_value, require_size
from auditor.spec.domain import Canaries, Domain, Listing, ReleaseSize

_NORM_ORDERS = {"linf": np.inf, "l1": 1, "l2": 2}
_MOST_POSITIONS = 16


class Queries(Domain):
    """A dataset is a vector of query answers, and neighbours are at most `sensitivity` apart.

    Args:
        length: the number of answers.
        sensitivity: the largest distance between neighbours.
        norm: the norm of that distance: "linf", "l1" or "l2".
        low: the least value of an answer; by default there is none.
        high: the greatest value of an answer; by default there is none.
        integer: whether the answers are whole numbers.
    """

    _wordings: ClassVar = {norm: f"answers move within the {norm} bound" for norm in _NORM_ORDERS}

    def __init__(
        self,
        length: int,
        sensitivity: float = 1,
        norm: str = "linf",
        low: float | None = None,
        high: float | None = None,
        integer: bool = False,
    ) -> None:
        self.length = whole_number("Queries' length", length, 1)
        self.sensitivity = positive_number("Queries' sensitivity", sensitivity)
        self.norm = one_of("Queries' norm", norm, tuple(_NORM_ORDERS))
        self.low, self.high, self.integer = low, high, bool(integer)
        self._low = -math.inf if low is None else real_number("Queries' low", low)
        self._high = math.inf if high is None else real_number("Queries' high", high)
        ordered_bounds("Queries", self._low, self._high)
        require_size("Queries", self.length)
        if self.integer:
            self._low, self._high = float(np.ceil(self._low)), float(np.floor(self._high))
            if self._low > self._high or self.sensitivity < 1:
                raise AuditError(
                    "these integer Queries have no neighbours. Give a sensitivity of at least 1 "
                    "and bounds that hold whole numbers, or drop integer=True."
                )

    def __repr__(self) -> str:
        given = {"low": self.low, "high": self.high, "integer": self.integer or None}
        rest = "".join(f", {name}={value}" for name, value in given.items() if value is not None)
        return f"Queries({self.length}, sensitivity={self.sensitivity:g}, norm={self.norm!r}{rest})"

    @property
    def _relation(self) -> str:
        return self.norm

    def _widened(self, steps: int) -> Domain | None:
        # Whole numbers that are k times the Euclidean bound apart may be more than k steps apart.
        if self.integer and self.norm == "l2":
            return None
        step = math.floor(self.sensitivity) if self.integer else self.sensitivity
        return Queries(self.length, steps * step, self.norm, self.low, self.high, self.integer)

    def _distance(self, difference: np.ndarray) -> Any:
        return np.linalg.norm(difference.astype(float), _NORM_ORDERS[self.norm], axis=-1)

    def _are_neighbours(self, pair: Pair) -> bool:
        if not all(isinstance(x, np.ndarray) and x.shape == (self.length,) for x in pair):
            return False
        both = np.array(pair)
        inside = np.isfinite(both) & (self._low <= both) & (both <= self._high)
        whole = not self.integer or np.all(both % 1 == 0)
        return bool(
            inside.all() and whole and self._distance(both[0] - both[1]) <= self.sensitivity
        )

    def _pair(self, base: Any, direction: np.ndarray, fraction: float = 1.0) -> Pair:
        """Return a pair near `base`, a `fraction` of the sensitivity apart along `direction`."""
        step = direction * (fraction * self.sensitivity / (self._distance(direction) or 1.0))
        if self.integer:
            step, base = self._whole_step(step), np.round(base)
        width = self._high - self._low
        step = np.clip(step, -width, width)
        b = np.clip(base, self._low - np.minimum(step, 0), self._high - np.maximum(step, 0))
        b = np.clip(b, self._low, self._high) + 0.0
        for shrink in (0, 1e-15, 1e-13, 1e-11, 1e-9, 1e-6, 1):  # Rounding can overshoot.
            a = np.clip(b + step * (1 - shrink), self._low, self._high)
            if self._distance(a - b) <= self.sensitivity:
                break
        return Pair(a.astype(int), b.astype(int)) if self.integer else Pair(a, b)

    def _whole_step(self, step: np.ndarray) -> np.ndarray:
        """Round a step towards zero, then round entries away from zero while the norm allows."""
        whole = np.trunc(step * (1 + 1e-12))
        for index in np.argsort(-np.abs(step - whole), kind="stable")[:64]:
            longer = whole.copy()
            if abs(step[index] - whole[index]) > 1e-9:
                longer[index] += np.sign(step[index])
            if self._distance(longer) <= self.sensitivity:
                whole = longer
        return whole

    def _levels(self, hints: Sequence[float]) -> list[float]:
        """Return base values for the answers. Much larger ones would round the noise away."""
        far = 1000 * self.sensitivity
        modest = (hint for hint in hints if abs(hint) < 1e9)
        levels = [0.0, self._low, self._high, *modest, far, -far]
        clipped = (min(max(level, self._low), self._high) for level in levels)
        return list(dict.fromkeys(level for level in clipped if math.isfinite(level)))

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        index, levels = np.arange(self.length), self._levels(hints)
        last = self.length - 1

        def alone(chosen: np.ndarray) -> np.ndarray:
            return np.where(chosen, 1.0, 0.0)

        def against_rest(chosen: np.ndarray) -> np.ndarray:
            return np.where(chosen, 1.0, -1.0)

        patterns = [
            np.ones(self.length),
            alone(index == 0),
            against_rest(index == last),
            against_rest(index == 0),
            alone(index == last),
            alone(index == 0) - alone(index == last),
            against_rest(index < self.length // 2),
            against_rest(index % 2 == 0),
        ]
        for pattern in patterns:
            yield self._pair(np.full(self.length, levels[0]), pattern)
        yield self._pair(np.where(index == 0, max(levels), min(levels)), patterns[0])
        for level, pattern in itertools.product(levels[1:], patterns):
            yield self._pair(np.full(self.length, level), pattern)
        # Selection leaks most about an answer that is well behind the others.
        for behind, position in itertools.product((3, 10), (0, last)):
            chosen = index == position
            base = levels[0] + np.where(chosen, 0.0, behind * self.sensitivity)
            yield self._pair(base, against_rest(chosen))
            yield self._pair(base, alone(chosen))
        for position in np.linspace(0, last, min(self.length, _MOST_POSITIONS)).round():
            for pattern in (against_rest(index == position), alone(index == position)):
                yield self._pair(np.full(self.length, levels[0]), pattern)
        for position in range(self.length):
            yield self._pair(np.full(self.length, levels[0]), alone(index == position))

    def _mutated(self, rng: np.random.Generator, pair: Pair, hints: Sequence[float]) -> Pair:
        a, base = np.array(pair, dtype=float)
        direction = (a - base) / (np.abs(a - base).max() or 1.0)
        count = min(self.length, int((2 * self.length) ** rng.random()))
        chosen = rng.choice(self.length, count, replace=False)
        move, fraction = rng.integers(6), 1.0
        if move <= 1:
            direction[chosen] = rng.choice([-1.0, 0.0, 1.0], count)
        elif move == 2:
            direction[chosen] += rng.normal(0, 0.3, count)
        elif move == 3:
            base[chosen] = rng.choice(self._levels(hints))
        else:
            base[chosen] += rng.normal(size=count) * self.sensitivity * 10 ** rng.uniform(-1, 1.5)
        if rng.random() < 0.1:
            fraction = rng.random()
        return self._pair(base, np.clip(direction, -1, 1), fraction)

    @property
    def _follows_gradients(self) -> bool:
        return not self.integer

    def _steepest(self, b: np.ndarray, gradient: np.ndarray) -> Pair:
        if self.norm == "l1":
            gradient = gradient * (np.arange(self.length) == np.abs(gradient).argmax())
        return self._pair(b, gradient if self.norm == "l2" else np.sign(gradient))

    def _ascended(self, pair: Pair, gradients: Pair) -> Pair:
        (a, b), (on_a, on_b) = np.array(pair), np.array(gradients)
        step = np.asarray(ascent_step(on_a - on_b, on_b))
        return self._pair(
            b + np.clip(step, -1000 * self.sensitivity, 1000 * self.sensitivity), a - b
        )

    def _canaries(
        self, rng: np.random.Generator, room: ReleaseSize, others: Dataset | None = None
    ) -> Canaries:
        count = max(1, min(room.numbers, self.length))
        base = np.full(self.length, self._levels(())[0])
        high, low = np.array(self._pair(base, np.eye(1, self.length)[0]))[:, 0]
        return Canaries(
            np.full(count, high),
            np.full(count, low),
            np.full(self.length - count, low),
            wording=f"answers is {high:g} or {low:g}",
            caveat="a canary moves one answer, so a leak that needs many to move at once is missed"
            if self.norm == "linf"
            else None,
        )

    def _count_pairs(self, *, unordered: bool = False) -> float:
        kinds = self._high - self._low + 1
        if not self.integer or self.length * math.log(kinds) > 20:
            return math.inf
        return kinds ** (2 * self.length) / 16  # Comparing all vectors is cheap in bulk.

    def _listing(self, *, unordered: bool = False) -> Listing:
        kinds = range(int(self._low), int(self._high) + 1)
        vectors = np.array(list(itertools.product(kinds, repeat=self.length)))
        pairs = [
            (number, other)
            for number, vector in enumerate(vectors)
            for other in np.flatnonzero(self._distance(vectors - vector) <= self.sensitivity)
            if other != number
        ]
        return Listing([vectors], np.array(pairs) if pairs else np.zeros((1, 2), int))

    def _difference(self, pair: Pair) -> str:
        a, b = np.array(pair)
        moved = np.flatnonzero(a != b)
        if self.length <= 10 or moved.size > 3:
            return super()._difference(pair)
        changes = [f"answer {i} is {a[i]:g} in a and {b[i]:g} in b" for i in moved]
        return "; ".join([*changes, f"b = {format_value(b.tolist())}"])
