"""Follows noise through the linear operations that NumPy, PyTorch and JAX have in common.

Each rule takes operands that are `Noisy` or plain, and a function that computes the result from
their values. Where the plan has no use for the rule, it closes the operands before it computes.
Worker processes import this module, so it must not import JAX.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from auditor.accounting.draws import UNIFORM, Place
from auditor.accounting.shadows import Shadow, Shape, gathered, total
from auditor.accounting.tape import Closing, Noisy, Tape

Compute = Callable[[], np.ndarray]

COMPARISONS = "gt", "ge", "lt", "le"
# A shadow may grow to this many terms for each entry, and to this many in all.
_MOST_TERMS, _MOST_NUMBERS = 4096, 20_000_000


def value_of(operand: Any) -> Any:
    return operand.value if isinstance(operand, Noisy) else operand


def shadow_of(operand: Any) -> Shadow | None:
    return operand.shadow if isinstance(operand, Noisy) else None


class Rules:
    """These rules work on one tape."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self._closing = tape, tape.plan.closing

    def close(self, *operands: Any) -> None:
        for operand in operands:
            if isinstance(operand, Noisy):
                self.tape.close(operand)

    def opaque(self, operands: Sequence[Any], compute: Compute) -> Noisy:
        self.close(*operands)
        return Noisy(compute(), None)

    def centred(self, noise: Noisy, centre: Any, *, is_zero: bool) -> Noisy:
        """Move fresh noise to its location, which `is_zero` if the code names no value there."""
        dtype = noise.value.dtype

        def compute() -> np.ndarray:
            return np.array(value_of(centre) + noise.value, dtype)

        if noise.shadow is not None and shadow_of(centre) is None:
            draw = self.tape.draws.register.draws[noise.shadow.source]
            draw.is_centred = not is_zero if draw.is_centred is None else draw.is_centred
            if not draw.is_centred:
                return Noisy(compute(), noise.shadow)
        return self.add([noise, centre], (1, 1), compute, has_data=True)

    def coins(self, place: Place, identity: Hashable, rates: Any, shape: Shape) -> np.ndarray:
        self.close(rates)
        return self.tape.coins(self.tape.uniform(place, identity, shape, float), value_of(rates))

    def categories(self, place: Place, identity: Hashable, masses: Any, shape: Shape) -> np.ndarray:
        masses = np.asarray(masses, float)
        return self.tape.choose(
            place, masses, np.asarray(self.tape.draws.categories(place, identity, masses, shape))
        )

    def add(
        self,
        operands: Sequence[Any],
        factors: Sequence[float],
        compute: Compute,
        *,
        has_data: bool = False,
    ) -> Noisy:
        """Follow a sum of the operands, each times its factor, which may be known to have data."""
        shape = np.broadcast_shapes(*(np.shape(value_of(each)) for each in operands))
        shadows = [shadow for each in operands if (shadow := shadow_of(each))]
        terms, spreads = sum(each.terms for each in shadows), any(x.shape != shape for x in shadows)
        if not self._can_follow(shadows, terms, shape, mixes=spreads):
            return self.opaque(operands, compute)
        parts = [
            shadow if factor == 1 else shadow.scaled(factor)
            for shadow, factor in zip(map(shadow_of, operands), factors, strict=True)
            if shadow
        ]
        plain = [value_of(each) for each in operands if shadow_of(each) is None]
        has_met = any(part.has_met for part in parts) or self.tape.counts_as_value(
            parts[0], plain, is_data=has_data
        )
        for part in parts if has_met else ():
            self.tape.draws.register.draws[part.source].has_met = True
            self.tape.note_meeting(part, plain[0] if plain else 1)
        result = Noisy(compute(), replace(total(parts, shape), has_met=has_met))
        if has_met and self._closing in (Closing.AT_ONCE, Closing.PAST_ZEROS):
            self.close(result)
        return result

    def multiply(
        self,
        operand: Any,
        factor: Any,
        compute: Compute,
        place: Callable[[], Place],
        power: int = 1,
    ) -> Noisy:
        """Follow `operand * factor ** power`."""
        if power == 1 and shadow_of(operand) is None:
            operand, factor = factor, operand
        shadow, by = shadow_of(operand), np.asarray(value_of(factor))
        if shadow is None or shadow_of(factor) or by.dtype.kind not in "biuf":
            return self.opaque([operand, factor], compute)
        shape = np.broadcast_shapes(shadow.shape, by.shape)
        is_scalar = by.size > 0 and (by.ndim == 0 or not any(by.strides))
        if not self._can_follow([shadow], shadow.terms, shape, mixes=not is_scalar):
            return self.opaque([operand], compute)
        with np.errstate(all="ignore"):
            by = np.asarray(by.flat[0] if is_scalar else by, float) ** power
            result = Noisy(compute(), shadow.scaled(by).broadcast(shape))
        if is_scalar and self._closing is Closing.AFTER_SUMS:
            self.tape.hold_factor(result, place(), float(by))
        return result

    def keep(self, operand: Any, compute: Compute) -> Noisy:
        """Follow an operation that keeps the entries in order, such as a reshape or a cast."""
        shadow, result = shadow_of(operand), compute()
        if shadow and result.dtype.kind != "f" and result.dtype.kind != operand.value.dtype.kind:
            is_whole = all(law.endswith("geometric") for law in shadow.laws)
            if not (is_whole and result.dtype.kind == "i"):
                return self.opaque([operand], compute)
        return Noisy(result, shadow and shadow.reshaped(result.shape))

    def copy(self, operands: Sequence[Any], move: Callable[..., Any], compute: Compute) -> Noisy:
        """Follow an operation that only moves entries. `move` does so to arrays of integers."""
        numbered, shadows, start = [], [], 1
        for operand in operands:
            shape = np.shape(value_of(operand))
            numbered.append(np.zeros(shape, np.int64))
            if shadow := shadow_of(operand):
                numbered[-1] = np.arange(start, start + math.prod(shape)).reshape(shape)
                shadows.append(shadow)
                start += math.prod(shape)
        if not shadows:
            return Noisy(compute(), None)
        numbers = np.asarray(move(*numbered)).astype(np.int64)
        has_uniform = any(UNIFORM in shadow.laws for shadow in shadows)
        # A value that is repeated for each record would be closed once for each.
        is_repeated = numbers.size > sum(each.size for each in numbered)
        is_repeated |= numbers.ndim > max(each.ndim for each in numbered)
        if is_repeated and self._closing is not Closing.LAST and any(x.has_met for x in shadows):
            return self.opaque(operands, compute)
        if (has_uniform and len(operands) > 1) or numbers.min(initial=0) < 0:
            return self.opaque(operands, compute)
        return Noisy(compute(), gathered(shadows, numbers))

    def linear(
        self, operand: Any, change: Callable[[Shadow], Shadow], numbers: int, compute: Compute
    ) -> Noisy:
        """Follow a map that mixes entries. On the way, its shadow has `numbers` for each term."""
        shadow = shadow_of(operand)
        if not (shadow and self._can_follow([shadow], shadow.terms, (numbers,), mixes=True)):
            return self.opaque([operand], compute)
        self.tape.draws.register.draws[shadow.source].is_mixed |= not shadow.has_met
        return Noisy(result := compute(), change(shadow).reshaped(result.shape))

    def sum(self, operand: Any, axes: Sequence[int], compute: Compute, factor: float = 1) -> Noisy:
        size = np.size(value_of(operand))
        return self.linear(operand, lambda x: x.summed(axes).scaled(factor), size, compute)

    def cumsum(self, operand: Any, axis: int, compute: Compute, *, reverse: bool = False) -> Noisy:
        shape = np.shape(value_of(operand))
        axis %= len(shape)
        steps = np.tri(shape[axis]) if reverse else np.tri(shape[axis]).T
        steps = steps.reshape(steps.shape + (1,) * (len(shape) - axis - 1))

        def change(shadow: Shadow) -> Shadow:
            spread = shadow.reshaped((*shape[: axis + 1], 1, *shape[axis + 1 :]))
            return spread.scaled(steps).summed([axis])

        return self.linear(operand, change, math.prod(shape) * shape[axis], compute)

    def follows_product(self, left: Any, right: Any) -> bool:
        shadows = [shadow for each in (left, right) if (shadow := shadow_of(each))]
        return len(shadows) == 1 and self._can_follow(shadows, 1, (), mixes=True)

    def matmul(self, left: Any, right: Any, compute: Compute) -> Noisy:
        """Follow `left @ right`, of which one side has noise."""
        first, second = (np.asarray(value_of(each)) for each in (left, right))
        if (shadow_of(left) and shadow_of(right)) or not (first.ndim and second.ndim):
            return self.opaque([left, right], compute)
        rows = first.shape if first.ndim > 1 else (1, *first.shape)
        columns = second.shape if second.ndim > 1 else (*second.shape, 1)
        shapes = (*rows, 1), (*columns[:-2], 1, *columns[-2:])
        own, other = (0, 1) if shadow_of(left) else (1, 0)

        def change(shadow: Shadow) -> Shadow:
            matrix = (first, second)[other].reshape(shapes[other])
            return shadow.reshaped(shapes[own]).scaled(matrix).summed([-2])

        numbers = math.prod(np.broadcast_shapes(*shapes))
        return self.linear((left, right)[own], change, numbers, compute)

    def compare(self, name: str, first: Any, second: Any) -> Noisy:
        """Follow one of the `COMPARISONS`."""
        left, right = (first, second) if name in ("gt", "ge") else (second, first)
        return Noisy(np.array(self._exceeds(left, right, or_equals=name in ("ge", "le"))), None)

    def _exceeds(self, left: Any, right: Any, *, or_equals: bool) -> np.ndarray:
        """Return the outcome of `left > right`, or of `left >= right`."""
        high, low = shadow_of(left), shadow_of(right)
        if bool(high) != bool(low) and UNIFORM in (high or low).laws:  # type: ignore[union-attr]
            if low:
                return self.tape.coins(right, value_of(left))
            return ~self.tape.coins(left, value_of(right))
        shadows = [shadow for shadow in (high, low) if shadow]
        is_gate = len(shadows) == 1 and shadows[0].has_met
        self.tape.has_gate |= is_gate
        if high and low and self.tape.place_of(high.source) == self.tape.place_of(low.source):
            self.note_ranking(left)
        shape = np.broadcast_shapes(np.shape(value_of(left)), np.shape(value_of(right)))
        terms = sum(shadow.terms for shadow in shadows)
        is_followed = self._closing is Closing.LAST and self._can_follow(shadows, terms, shape)
        if not is_followed:
            self.close(left, right)
        first, second = np.asarray(value_of(left)), np.asarray(value_of(right))
        outcomes = np.asarray(first >= second if or_equals else first > second)
        if not is_followed:
            return outcomes
        size = np.asarray(np.abs(first) + np.abs(second))
        if high is None:  # A gate is passed when the noisy side is the greater.
            margin = Noisy(np.asarray(second - first), total(shadows, shape))
            return ~self.tape.compare(margin, size, np.asarray(~outcomes), is_gate=is_gate)
        parts = [high, low.scaled(-1)] if low else [high]
        margin = Noisy(np.asarray(first - second), total(parts, shape))
        return self.tape.compare(margin, size, outcomes, is_gate=is_gate)

    def note_ranking(self, *operands: Any) -> None:
        for shadow in map(shadow_of, operands):
            if shadow and shadow.has_met:
                self.tape.ranked = self.tape.place_of(shadow.source)

    def argmax(self, operand: Any, axis: int | None, sign: int = 1) -> np.ndarray:
        """Return the index of the greatest entry, or of the least if `sign` is −1."""
        shadow = shadow_of(operand)
        is_followed = shadow and self._closing is Closing.LAST and operand.value.size
        if not (shadow and is_followed) or shadow.laws & {"normal", UNIFORM}:
            self.close(operand)
            return np.asarray((np.argmax if sign > 0 else np.argmin)(value_of(operand), axis))

        def last(entries: np.ndarray) -> np.ndarray:
            return entries.ravel() if axis is None else np.moveaxis(entries, axis, -1)

        moved = self.copy([operand], last, lambda: last(operand.value))
        assert moved.shadow is not None
        return self.tape.argmax(Noisy(sign * moved.value, moved.shadow.scaled(sign)))

    def _can_follow(
        self, shadows: Sequence[Shadow], terms: int, shape: Shape, *, mixes: bool = False
    ) -> bool:
        """Tell whether to keep values open. An operation that `mixes` may have data as factors."""
        if not shadows or any(UNIFORM in shadow.laws for shadow in shadows):
            return False
        if mixes and self._closing is not Closing.LAST and any(each.has_met for each in shadows):
            return False
        is_small = terms <= _MOST_TERMS and terms * math.prod(shape) <= _MOST_NUMBERS
        return is_small or (terms == 1 and not mixes)
