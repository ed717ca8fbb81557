"""Couples a black box's runs on two datasets, by shifting its noise and bending its uniforms.

Worker processes import this module, so it must not import JAX.
"""

import math
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.random import PCG64, BitGenerator, Generator, RandomState

from auditor.spec.datasets import Pair

# These are standard log densities, up to a constant.
_LOG_DENSITIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normal": lambda z: -z * z / 2,
    "laplace": lambda z: -np.abs(z),
    "logistic": lambda z: -np.logaddexp(0, z) - np.logaddexp(0, -z),
    "gumbel": lambda z: -z - np.exp(-z),
    "exponential": lambda z: np.where(z >= 0, -z, -np.inf),
}
SHIFTED_LAWS = frozenset(_LOG_DENSITIES)
_GLOBAL_NOISE = (*_LOG_DENSITIES, "standard_normal", "randn")
_GLOBAL_UNIFORMS = "random", "random_sample", "rand", "uniform", "choice"
_NO_SHIFTS, _NO_CUTS = np.zeros(0), np.zeros((2, 0, 2))
_UNDER_ONE = 1 - 2.0**-53


class NoiseShift(NamedTuple):
    """With its draws changed so, a run on `pair.a` is likely to give what the run on b gave."""

    pair: Pair
    # This is in standard units, for each number of noise in the order in which a run draws it.
    shifts: np.ndarray
    # These rise from 0 to 1, and are by (b or a, uniform in the order drawn, cut). A uniform picks
    # an outcome by the two cuts that it lies between.
    cuts: np.ndarray = _NO_CUTS


class ShiftedGenerator(Generator):
    """This generator changes each draw by a fixed map, and keeps the density ratio.

    It adds a shift to each number of noise. It *bends* each uniform, by the piecewise linear map
    that takes its cuts on b to its cuts on a.

    Guarantee: for any function of a run, its mean times the weight is at most its mean with no
    change. That holds whatever the maps are, and whatever other randomness the run uses.
    Source: a change of variables, one draw at a time.
    """

    def __init__(self, seed: Any) -> None:
        self._bits = PCG64(seed)
        super().__init__(self._bits)
        self._first_state = self._bits.state
        self.start(0, None)

    def start(self, run: int, change: NoiseShift | None) -> None:
        """Go to this run's own part of the stream."""
        self._bits.state = self._first_state
        self._bits.advance(run << 64)
        self._shifts: np.ndarray = change.shifts if change else _NO_SHIFTS
        self._cuts: np.ndarray = change.cuts if change else _NO_CUTS
        self._drawn, self._uniforms, self.log_weight = 0, 0, 0.0
        self._has_seeded_global = False

    @property
    def bit_generator(self) -> BitGenerator:
        """Give the run no weight, since with the state it could make one draw twice."""
        self.log_weight = -math.inf
        return self._bits

    def __reduce__(self) -> Any:
        return Generator(self.bit_generator).__reduce__()

    def spawn(self, n_children: int) -> list[Generator]:
        return Generator(self._bits).spawn(n_children)

    def random(self, size: Any = None, dtype: Any = np.float64, out: Any = None) -> Any:
        drawn = super().random(size, dtype, out)
        start, self._uniforms = self._uniforms, self._uniforms + np.size(drawn)
        on_b, on_a = self._cuts[:, start : self._uniforms]
        if not len(on_b) or out is not None or np.result_type(drawn) != np.float64:
            return drawn
        values = np.asarray(drawn)
        moved, rows = values.reshape(-1)[: len(on_b)], np.arange(len(on_b))
        cells = (on_b[:, 1:] <= moved[:, None]).sum(axis=1)
        (low, high), (new_low, new_high) = (
            (side[rows, cells], side[rows, cells + 1]) for side in (on_b, on_a)
        )
        slopes = (new_high - new_low) / (high - low)
        self.log_weight += float(np.log(slopes).sum()) if slopes.all() else -math.inf
        moved[:] = np.minimum(new_low + slopes * (moved - low), _UNDER_ONE)
        return float(values) if size is None else values

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return self.random(size) if is_unit_range(low, high) else super().uniform(low, high, size)

    def _shifted(self, law: str, loc: Any, scale: Any, size: Any) -> Any:
        if np.any(np.less(scale, 0)):
            raise ValueError("scale < 0")
        shape = np.broadcast_shapes(np.shape(loc), np.shape(scale)) if size is None else size
        noise = np.asarray(getattr(Generator, law)(self, size=shape))
        shifts = self._shifts[self._drawn : self._drawn + noise.size]
        self._drawn += noise.size
        if shifts.size:
            moved, density = noise.reshape(-1)[: shifts.size], _LOG_DENSITIES[law]
            self.log_weight += float((density(moved + shifts) - density(moved)).sum())
            moved += shifts
        value = np.asarray(loc, float) + np.asarray(scale, float) * noise
        return float(value) if size is None and not value.ndim else value

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._shifted("normal", loc, scale, size)

    def laplace(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._shifted("laplace", loc, scale, size)

    def logistic(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._shifted("logistic", loc, scale, size)

    def gumbel(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        return self._shifted("gumbel", loc, scale, size)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return self._shifted("exponential", 0.0, scale, size)

    def standard_normal(self, size: Any = None, *others: Any, **named: Any) -> Any:
        if others or named:
            return super().standard_normal(size, *others, **named)
        return self.normal(size=size)

    @property
    def weight(self) -> float:
        return math.exp(min(self.log_weight, 700.0))

    @contextmanager
    def as_global(self, *, with_uniforms: bool) -> Iterator[None]:
        """Stand in for NumPy's global generator in a run that does not seed it.

        Uniforms from the operating system are taken too, since nothing can seed those.
        """

        def drawing(name: str, source: Any) -> Callable[..., Any]:
            original = getattr(np.random, name)

            def draw(*args: Any, **kwargs: Any) -> Any:
                if self._has_seeded_global:
                    return original(*args, **kwargs)
                if name == "randn":
                    return self.normal(size=args or None)
                return getattr(source, name)(*args, **kwargs)

            return draw

        def seeding(name: str) -> Callable[..., Any]:
            original = getattr(np.random, name)

            def seed(*args: Any, **kwargs: Any) -> Any:
                self._has_seeded_global = True
                return original(*args, **kwargs)

            return seed

        stand_ins = {name: drawing(name, self) for name in _GLOBAL_NOISE}
        stand_ins |= {name: seeding(name) for name in ("seed", "get_state", "set_state")}
        with ExitStack() as patches:
            if with_uniforms:
                legacy = _BentState(self, self._bits)
                stand_ins |= {name: drawing(name, legacy) for name in _GLOBAL_UNIFORMS}
                patches.enter_context(mock.patch.object(random.SystemRandom, "random", self.random))
            patches.enter_context(mock.patch.multiple(np.random, **stand_ins))  # type: ignore[call-overload]
            yield


class _BentState(RandomState):
    """This makes choices as NumPy's global generator does, from a shifted generator's uniforms."""

    def __init__(self, source: ShiftedGenerator, bits: BitGenerator) -> None:
        super().__init__(bits)
        self._source = source

    def random_sample(self, size: Any = None) -> Any:
        return self._source.random(size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        is_unit = is_unit_range(low, high)
        return self.random_sample(size) if is_unit else super().uniform(low, high, size)


def is_unit_range(low: Any, high: Any) -> bool:
    return np.isscalar(low) and np.isscalar(high) and (low, high) == (0, 1)
