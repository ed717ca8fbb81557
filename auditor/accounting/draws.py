"""Supplies every random draw of a run, so that runs on two datasets share all their randomness.

A draw is known by its place in the code and by how often that place has drawn before. Its values
depend on that alone, and not on how many numbers other draws have taken. Worker processes import
this module, so it must not import JAX.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator, default_rng  # A call patches those of `np.random`.

from auditor.accounting.shadows import ENTRY_BITS, Shape

UNIFORM = "uniform"
# This is the largest uniform that stays under 1 in single precision.
_HIGHEST = 1 - 2.0**-24
_FAR = 30.0

Sampler = Callable[[Generator, Shape], np.ndarray]
_STANDARD: dict[str, Sampler] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "laplace": lambda rng, shape: rng.laplace(size=shape),
    "logistic": lambda rng, shape: rng.logistic(size=shape),
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "gumbel": lambda rng, shape: rng.gumbel(size=shape),
    "exponential": lambda rng, shape: rng.standard_exponential(shape),
    "geometric": lambda rng, shape: rng.standard_exponential(shape),
    "two_sided_geometric": lambda rng, shape: rng.standard_exponential((2, *shape)),
}
NOISE_LAWS = frozenset(_STANDARD)


class Endless(BaseException):
    """A run on a forced path does not end. No library's `except Exception` catches this."""


class Place(NamedTuple):
    """A place is a call in the user's code, with the library line inside it that does the work."""

    name: str
    file: str | None = None
    line: int | None = None
    within: str | None = None
    # This is a hash of the lines of all the calls that led there.
    path: int = 0

    def __str__(self) -> str:
        where = f" at {self.file}:{self.line}" if self.file else ""
        return f"`{self.name}`{where}" + (f" (in {self.within})" if self.within else "")


# This stands for a black box's uses of a global generator that are not taken, such as SciPy's.
UNTAKEN = Place("a library's own use of the global generator")


@dataclass
class Draw:
    """This is what all the runs on one pair have learned about a draw."""

    place: Place
    law: str = ""
    # The noise is a whole multiple of this, in standard units. It is 0 for a continuous law.
    lattice: float = 0.0
    # This is the scale with which the noise was added to a value, for the report.
    scale: float | None = None
    is_scale_settled: bool = False
    # It has been added to something that is not noise.
    has_met: bool = False
    # Its entries were added up before it met a value, as in a product of matrices.
    is_mixed: bool = False
    # The draw was centred on a value. That is decided once, since data may be 0 on one side only.
    is_centred: bool | None = None


class Register:
    """A register numbers the draws of all the runs on one pair, in order of first appearance."""

    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self._numbers: dict[tuple[Place, int], int] = {}

    def number(self, place: Place, occurrence: int) -> int:
        number = self._numbers.setdefault((place, occurrence), len(self.draws))
        if number == len(self.draws):
            self.draws.append(Draw(place))
        return number


class Selector(NamedTuple):
    """A selector is a place whose draws have one entry for each record, and may pick a batch."""

    place: Place
    # It is "coins", "picks" (records drawn with replacement) or "order" (a shuffle).
    kind: str
    # The records lie along this axis of the coins. It is None if each coin is drawn by itself.
    axis: int | None = None


@dataclass(frozen=True)
class Chance:
    """This fixes all the randomness of one run."""

    seed: int
    # These places draw the same values in every call, so they keep their own generators.
    constant: frozenset[Place] = frozenset()
    # At these selectors, the draw of the record in `row` is forced to one end of its range.
    selectors: tuple[Selector, ...] = ()
    row: int = 0
    # The first selector's draws take these in turn, and True is the low end. The others' are low.
    ends: tuple[bool, ...] = (True,)
    # A shuffle puts the record here, if it is given.
    position: int | None = None
    # These places draw other values for each attempt above 0.
    redrawn: frozenset[Place] = frozenset()
    attempt: int = 0
    # All additive noise is drawn this much nearer to 0.
    volume: float = 1.0
    # The noise of these places is far below 0 for so many entries, and far above 0 for the next.
    # A negative count swaps the two sides.
    steered: Mapping[Place, int] = field(default_factory=dict)
    # A run is given up after so many draws and comparisons.
    most_events: float = math.inf


@dataclass
class Draws:
    """This makes the draws of one run on a dataset of `size` records, and notes what it saw.

    An `identity` is a value that tells the state of the mechanism's own generator. Two draws with
    one identity get the same numbers. None stands for a generator that is known to be fresh.
    """

    register: Register
    chance: Chance
    size: int
    identities: dict[Place, set[Hashable]] = field(default_factory=lambda: defaultdict(set))
    candidates: dict[Place, Selector] = field(default_factory=dict)
    # These describe the parameters of the draws whose law has no rule.
    signatures: dict[Place, list[Hashable]] = field(default_factory=lambda: defaultdict(list))
    # For each forced selection, this is the probability of its low end, once that is known.
    rates: list[float | None] = field(default_factory=list)
    # These number the forced selections by the column of their uniform.
    forced: dict[int, int] = field(default_factory=dict)
    # These places met a generator in a state that another draw had already used.
    repeating: set[Place] = field(default_factory=set)
    # These draws share their generator's state with a draw of another law.
    entangled: set[int] = field(default_factory=set)
    # These count each place's numbers of additive noise, and its draws of any kind.
    entries: Counter[Place] = field(default_factory=Counter)
    counts: Counter[Place] = field(default_factory=Counter)
    # This lists each draw of additive noise, by its number, with its size.
    additive: list[tuple[int, int]] = field(default_factory=list)
    # This does so for uniforms. If they choose outcomes, the masses are kept by (entry, outcome).
    uniforms: list[tuple[int, int]] = field(default_factory=list)
    masses: dict[int, np.ndarray] = field(default_factory=dict)
    events: int = 0
    _known: dict[Hashable, int] = field(default_factory=dict)
    _single_coins: Counter[Place] = field(default_factory=Counter)

    @property
    def leading(self) -> Place | None:
        return self.chance.selectors[0].place if self.chance.selectors else None

    def note_event(self) -> None:
        self.events += 1
        if self.events > self.chance.most_events:
            raise Endless

    def is_constant(self, place: Place) -> bool:
        return place in self.chance.constant

    @property
    def selectors(self) -> Mapping[Place, Selector]:
        """Give the places that drew once for each record."""
        singly = (p for p, count in self._single_coins.items() if count % max(self.size, 1) == 0)
        return {place: Selector(place, "coins") for place in singly} | self.candidates

    def standard(
        self,
        place: Place,
        identity: Hashable,
        law: str,
        shape: Shape,
        lattice: float = 0.0,
        sampler: Sampler | None = None,
    ) -> tuple[int, np.ndarray]:
        """Return a draw's number and its noise, whose log density falls by 1 over a unit at most.

        Gaussian noise has unit variance instead. A library may bring a quicker `sampler`.
        """
        number = self._number(place, identity, law)
        values = np.asarray((sampler or _STANDARD[law])(self._generator(number), shape))
        if place in self.chance.steered and law != "two_sided_geometric":
            values = self._steered(place, values, is_positive=law in ("exponential", "geometric"))
        elif self.chance.volume != 1:
            values = values * self.chance.volume
        self.entries[place] += math.prod(shape)
        self.additive.append((number, math.prod(shape)))
        if lattice:
            self.register.draws[number].lattice = lattice
            values = np.floor(values / lattice) * lattice
        if law == "two_sided_geometric":
            values = values[0] - values[1]
        return number, values

    def _steered(self, place: Place, values: np.ndarray, *, is_positive: bool) -> np.ndarray:
        """Push noise to one side until the place's turn, and after that to either side."""
        turn, start = self.chance.steered[place], self.entries[place]
        past = np.arange(start, start + values.size).reshape(values.shape) - max(turn, ~turn)
        is_high = np.where(past > 0, values > 0.5, past == 0) == (turn >= 0)
        return np.where(is_high, _FAR + abs(values), 0 if is_positive else -_FAR - abs(values))

    def uniform(self, place: Place, identity: Hashable, shape: Shape) -> tuple[int, np.ndarray]:
        """Return a draw's number, and uniforms that another record at the end would not change."""
        axes = [axis for axis, size in enumerate(shape) if size == self.size]
        if axes:
            self.candidates[place] = Selector(place, "coins", axes[-1])
        elif math.prod(shape) == 1:
            self._single_coins[place] += 1
        selector = self.selector_at(place)
        if selector and selector.axis is None and math.prod(shape) == 1:
            return self._single_coin(place, identity, shape)
        number = self._number(place, identity, UNIFORM)
        if not (selector and selector.axis is not None and selector.axis < len(shape)):
            return number, self._uniforms(number, shape)
        entries = np.arange(math.prod(shape)).reshape(shape)
        entries = np.moveaxis(entries, selector.axis, 0)
        values = np.empty(shape)
        values.flat[entries] = self._uniforms(number, entries.shape)
        if self.chance.row < len(entries):
            for entry in np.ravel(entries[self.chance.row]).tolist():
                values.flat[entry] = self._forced_uniform(place, number, entry)
        return number, values

    def _single_coin(
        self, place: Place, identity: Hashable, shape: Shape
    ) -> tuple[int, np.ndarray]:
        turn, row = divmod(self.counts[place], max(self.size, 1))
        number = self._number(place, identity, UNIFORM)
        if row == self.chance.row:
            return number, np.full(shape, self._forced_uniform(place, number, 0))
        return number, np.asarray(default_rng([self.chance.seed, turn, row]).random(shape))

    def picks(self, place: Place, identity: Hashable, count: int, shape: Shape) -> np.ndarray:
        """Draw whole numbers under `count` uniformly, with replacement."""
        uniforms = self._uniforms(self._number(place, identity, "picks"), shape)
        if count == self.size:
            self.candidates[place] = Selector(place, "picks")
        self.signatures[place].append(None if count == self.size else count)
        row = self.chance.row
        if not (self.selector_at(place) and row < count and count > 1):
            return (uniforms * count).astype(int)
        others = (uniforms * (count - 1)).astype(int)
        is_picked = np.reshape([self._is_low(place, 1 / count) for _ in others.flat], shape)
        return np.where(is_picked, row, others + (others >= row))

    def order(self, place: Place, identity: Hashable, count: int, kept: int) -> np.ndarray:
        """Shuffle `count` items, and return the first `kept`."""
        keys = self._uniforms(self._number(place, identity, "order"), (count,))
        order, row = np.argsort(keys, kind="stable"), self.chance.row
        if count == self.size:
            self.candidates[place] = Selector(place, "order")
        if self.selector_at(place) and row < count:
            end = 0 if self._is_low(place, kept / count if kept < count else None) else count - 1
            position = end if self.chance.position is None else self.chance.position
            order = np.insert(order[order != row], position, row)
        return order[:kept]

    def categories(
        self, place: Place, identity: Hashable, masses: np.ndarray, shape: Shape
    ) -> np.ndarray:
        """Draw indices along the last axis of `masses`."""
        number = self._number(place, identity, "categorical")
        uniforms, self.masses[number] = self._uniforms(number, shape), masses
        self.uniforms.append((number, math.prod(shape)))
        totals = np.cumsum(masses, axis=-1)
        return (totals[..., :-1] <= uniforms[..., None] * totals[..., -1:]).sum(axis=-1)

    def seed(self, place: Place, identity: Hashable, signature: Hashable = None) -> int:
        """Return a seed for a draw whose law has no rule. `signature` describes its parameters."""
        if signature is not None:
            self.signatures[place].append(signature)
        return int(self._generator(self._number(place, identity, "other")).integers(2**31))

    def selector_at(self, place: Place) -> Selector | None:
        return next((each for each in self.chance.selectors if each.place == place), None)

    def _is_low(self, place: Place, rate: float | None) -> bool:
        if place != self.leading:
            return True
        self.rates.append(rate)
        return self.chance.ends[(len(self.rates) - 1) % len(self.chance.ends)]

    def _forced_uniform(self, place: Place, number: int, entry: int) -> float:
        if place == self.leading:
            self.forced[(number << ENTRY_BITS) + entry] = len(self.rates)
        return 0.0 if self._is_low(place, None) else _HIGHEST

    def _number(self, place: Place, identity: Hashable, law: str) -> int:
        self.note_event()
        number = self.register.number(place, self.counts[place])
        self.counts[place] += 1
        if identity is not None:
            self.identities[place].add(identity)
            if self._known.setdefault(identity, number) != number:
                number = self._known[identity]
                self.repeating |= {place, self.register.draws[number].place}
        draw = self.register.draws[number]
        draw.law = draw.law or law
        if draw.law != law:
            self.entangled.add(number)
        return number

    def _attempt(self, number: int) -> int:
        is_redrawn = self.register.draws[number].place in self.chance.redrawn
        return self.chance.attempt if is_redrawn else 0

    def _generator(self, number: int) -> Generator:
        return default_rng([self.chance.seed, self._attempt(number), number, 1])

    def _uniforms(self, number: int, shape: Any) -> np.ndarray:
        """Try both ends first when drawing again, since a rare outcome may lie at either."""
        if (attempt := self._attempt(number)) in (1, 2):
            return np.full(shape, 0.0 if attempt == 1 else _HIGHEST)
        return np.minimum(self._generator(number).random(shape), _HIGHEST)
