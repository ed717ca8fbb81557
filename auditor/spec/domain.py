"""What the engine asks of a domain: which datasets exist, and which are neighbours.

A family of datasets with one fair coin for each canary. Flipping a coin gives a neighbour.

Merges rankings, so that a search which is cut short has seen the best of each.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from auditor.spec.datasets import (
    Dataset,
    Pair,
    as_data,
    concatenate,
    format_value,
    joined,
    length,
    take,
)


class Room(NamedTuple):
    """What a release has room for. More canaries than that would only mask each other."""

    numbers: int
    # Whether it has a row for each row of the dataset.
    has_rows: bool


@dataclass(frozen=True)
class Canaries:
    # Each canary's row of the dataset, on either side of its coin.
    heads: Dataset
    tails: Dataset
    # The rows that follow them.
    rest: Dataset
    # What a coin decides, for the report.
    wording: str
    # Whether tails means no row at all. Its candidate is then only something to compare with.
    drops_tails: bool = False
    # By side and canary, the number of its category or label, if it has one.
    places: np.ndarray | None = None
    # What these neighbours leave out.
    caveat: str | None = None
    public: Dataset | None = None

    @property
    def count(self) -> int:
        return length(self.heads)

    @property
    def rows(self) -> int:
        """Of the largest dataset."""
        return self.count + length(self.rest)

    def dataset(self, coins: np.ndarray) -> Dataset:
        rows = np.arange(self.count) + self.count * coins
        chosen = take(
            concatenate(self.tails, self.heads), rows[coins] if self.drops_tails else rows
        )
        return joined(concatenate(chosen, self.rest), self.public)


# The `_wordings` of all domains.
_WORDINGS: dict[str, str] = {}


def describe_neighbours(relation: str) -> str:
    """A report's `neighbours` in words. One that no domain has words for stands for itself."""
    name, colon, detail = relation.partition(":")
    return _WORDINGS[name + colon].format(detail) if name + colon in _WORDINGS else relation


class Listing(NamedTuple):
    """A finite domain in full."""

    # Each stacks the datasets of one shape, along a new first axis.
    stacks: list[Dataset]
    # One row (a, b) per ordered pair of neighbours, numbered through all the stacks.
    pairs: np.ndarray

    def dataset(self, number: int) -> Dataset:
        for stack in self.stacks:
            if number < length(stack):
                return take(stack, (number, ...))
            number -= length(stack)
        raise IndexError(number)


class Domain(ABC):
    """A set of datasets with a symmetric neighbour relation.

    A subclass needs `_relation`, `_are_neighbours` and `_seeds`. The rest lets the search go
    further, and `_count_pairs` with `_listing` lets a claim be verified.
    """

    # Each `_relation` in words. "name:" is for "name:detail", whose detail takes the place of {}.
    _wordings: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        _WORDINGS.update(cls._wordings)

    @property
    @abstractmethod
    def _relation(self) -> str:
        """The kind of neighbour, as the report names it."""

    @property
    def _private(self) -> "Domain":
        """Without any public sample."""
        return self

    def _around(self, private: "Domain") -> "Domain":
        """Another private domain, with this one's public sample if it has one."""
        return private

    @abstractmethod
    def _are_neighbours(self, pair: Pair) -> bool:
        """Whether both datasets are in the domain, and are neighbours. Equal ones may count."""

    @abstractmethod
    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        """Pairs to start a search from, the likeliest first. `hints` are the model's constants."""

    def _isolated_seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        """Pairs whose b holds as little as it can, so that nothing masks what a adds to it."""
        return (ordered for pair in self._seeds(hints) for ordered in (pair, pair.reversed()))

    def _mutated(self, rng: np.random.Generator, pair: Pair, hints: Sequence[float]) -> Pair | None:
        """A random pair near `pair`, or None if the seeds are all that there is."""
        return None

    @property
    def _follows_gradients(self) -> bool:
        """Whether datasets are real vectors, and `_steepest` applies."""
        return False

    def _steepest(self, b: np.ndarray, gradient: np.ndarray) -> Pair:
        """The neighbour a of about b that gains most along a gradient."""
        raise NotImplementedError("only real vectors have gradients")

    def _ascended(self, pair: Pair, gradients: Pair) -> Pair | None:
        """A step up the loss, given the gradient of its event's log probability on each side."""
        return None

    def _tied(self, pair: Pair, gradients: Pair) -> Pair | None:
        """Gradients in a and in b, with what the two share summed. None if pairs cannot step."""
        return None

    def _stepped(self, pair: Pair, steps: Pair) -> Pair:
        """The nearest pair, after tied steps that are shares of each value's range."""
        raise NotImplementedError("only a domain that ties gradients can step")

    def _regrouped(self, rng: np.random.Generator, pair: Pair) -> list[Pair]:
        """Pairs in which a few shared records have become copies of others."""
        return []

    def _count_pairs(self, *, unordered: bool = False) -> float:
        """About how many rows the listing has."""
        return math.inf

    def _listing(self, *, unordered: bool = False) -> Listing:
        """All of a finite domain. With `unordered`, one order of the records may stand for all."""
        raise NotImplementedError("only a finite domain can be listed")

    def _in_order(self, pair: Pair) -> Pair:
        """A pair of an unordered listing, with its records in an order that makes neighbours."""
        return pair

    def _canaries(
        self, rng: np.random.Generator, room: Room, others: Dataset | None = None
    ) -> Canaries | None:
        """As many as fit, or None if the domain has no such datasets. `others` are n records."""
        return None

    @property
    def _stated_pairs(self) -> Sequence[Pair]:
        """Those that the user wrote out. Each may have a type and a shape of its own."""
        return ()

    @property
    def _identity(self) -> Hashable:
        """Equal only for domains with the same pairs."""
        return repr(self), *(pair.key for pair in self._stated_pairs)

    def _widened(self, steps: int) -> "Domain | None":
        """With neighbours that are up to so many steps apart, and no further; or else None."""
        return None

    def _typical(self) -> Dataset:
        """A dataset of the full size."""
        return next(self._seeds(())).a

    def _difference(self, pair: Pair) -> str:
        """How the two datasets differ, in the user's terms."""
        return f"a = {format_value(as_data(pair.a))} against b = {format_value(as_data(pair.b))}"


Item = TypeVar("Item")


def in_turns(*rankings: Iterable[Item]) -> Iterator[Item]:
    """The first of each, then the second of each, and so on. No item may be None."""
    rounds = itertools.zip_longest(*rankings)
    return (item for items in rounds for item in items if item is not None)
