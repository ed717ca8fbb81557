"""Couples a black box's runs on two datasets, by shifting the noise that it draws from NumPy.

Worker processes import this module, so it must not import JAX.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from numpy.random import PCG64, Generator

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
_GLOBAL_NAMES = (*_LOG_DENSITIES, "standard_normal", "randn")


class NoiseShift(NamedTuple):
    """With its noise shifted so, a run on `pair.a` is likely to give what the run on b gave."""

    pair: Pair
    # This is in standard units, for each number of noise in the order in which a run draws it.
    shifts: np.ndarray


class ShiftedGenerator(Generator):
    """This generator adds a fixed shift to each number of noise, and keeps the density ratio.

    Guarantee: for any function of a run, its mean times the weight is at most its mean with no
    shift. That holds whatever the shift is, and whatever other randomness the run uses.
    Source: a change of variables, one draw at a time.
    """

    def __init__(self, seed: Any) -> None:
        super().__init__(PCG64(seed))
        self._first_state = self.bit_generator.state
        self.start(0, np.zeros(0))

    def start(self, run: int, shifts: np.ndarray) -> None:
        """Go to this run's own part of the stream."""
        self.bit_generator.state = self._first_state
        self.bit_generator.advance(run << 64)  # type: ignore[attr-defined]
        self._shifts, self._drawn, self.log_weight = shifts, 0, 0.0
        self._has_seeded_global = False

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
    def as_global(self) -> Iterator[None]:
        """Stand in for the noise of NumPy's global generator, in a run that does not seed that."""

        def drawing(name: str) -> Callable[..., Any]:
            original = getattr(np.random, name)

            def draw(*args: Any, **kwargs: Any) -> Any:
                if self._has_seeded_global:
                    return original(*args, **kwargs)
                is_randn = name == "randn"
                return (
                    self.normal(size=args or None)
                    if is_randn
                    else getattr(self, name)(*args, **kwargs)
                )

            return draw

        def seeding(name: str) -> Callable[..., Any]:
            original = getattr(np.random, name)

            def seed(*args: Any, **kwargs: Any) -> Any:
                self._has_seeded_global = True
                return original(*args, **kwargs)

            return seed

        stand_ins = {name: drawing(name) for name in _GLOBAL_NAMES}
        stand_ins |= {name: seeding(name) for name in ("seed", "get_state", "set_state")}
        with mock.patch.multiple(np.random, **stand_ins):  # type: ignore[call-overload]
            yield
