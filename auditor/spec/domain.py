"""Define the interface of a domain: which datasets exist, and which are neighbours."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np

from auditor.spec.datasets import (
    Dataset,
    Pair,
    as_data,
    concatenate,
    format_value,
    length,
    take,
    with_public,
)

# This collects the `_wordings` of all domains, as their classes are defined.
_WORDINGS: dict[str, str] = {}

Item = TypeVar("Item")


class Listing(NamedTuple):
    """A listing enumerates all the datasets and neighbouring pairs of a finite domain."""

    # Each stack holds the datasets of one shape, along a new first axis.
    stacks: list[Dataset]
    # Each row (a, b) is an ordered pair of neighbours, as indices that run through all the stacks.
    pairs: np.ndarray

    def dataset(self, number: int) -> Dataset:
        for stack in self.stacks:
            if number < length(stack):
                return take(stack, (number, ...))
            number -= length(stack)
        raise IndexError(number)


class ReleaseSize(NamedTuple):
    """The size of a release limits the number of canaries, since more would mask each other."""

    numbers: int
    # This is true if the release has a row for each row of the dataset.
    has_rows: bool


@dataclass(frozen=True)
class Canaries:
    """A one-run audit flips a fair coin for each canary. Changing one coin gives a neighbour."""

    # These hold each canary's row of the dataset, for either side of its coin.
    heads: Dataset
    tails: Dataset
    # These fixed rows follow the canaries.
    rest: Dataset
    # This tells the report's reader what a coin decides, after the words "each of 100".
    wording: str
    # If this is true, tails leaves the row out, and `tails` serves only for comparison.
    drops_tails: bool = False
    # If records have categories or labels, this holds their indices, by side and canary.
    places: np.ndarray | None = None
    # This tells the report's reader which leaks these canaries would miss.
    caveat: str | None = None
    public: Dataset | None = None

    @property
    def count(self) -> int:
        return length(self.heads)

    @property
    def rows(self) -> int:
        """Return the number of rows in the largest dataset."""
        return self.count + length(self.rest)

    def dataset(self, coins: np.ndarray) -> Dataset:
        rows = np.arange(self.count) + np.where(coins, self.count, 0)
        chosen = take(
            concatenate(self.tails, self.heads), rows[coins] if self.drops_tails else rows
        )
        return with_public(concatenate(chosen, self.rest), self.public)

    def among(self, draws: Sequence["Canaries"], rows: np.ndarray) -> "Canaries":
        """Replace these canaries by as many, whose numbers run through all the draws."""
        places = [each.places for each in draws if each.places is not None]
        return replace(
            self,
            heads=take(concatenate(*(each.heads for each in draws)), rows),
            tails=take(concatenate(*(each.tails for each in draws)), rows),
            places=np.hstack(places)[:, rows] if places else None,
        )

    def fewer(self, count: int) -> "Canaries":
        """Keep the first so many, and fix the coins of the others at tails."""
        fixed = take(self.tails, slice(0, 0) if self.drops_tails else slice(count, None))
        kept = self.among([self], np.arange(min(count, self.count)))
        return replace(kept, rest=concatenate(fixed, self.rest))


class Domain(ABC):
    """A domain is a set of datasets with a symmetric neighbour relation.

    A subclass needs `_relation`, `_are_neighbours` and `_seeds`. The rest lets the search go
    further, and `_count_pairs` with `_listing` lets a claim be verified.
    """

    # This words each `_relation`. The key "name:" matches "name:detail", and the detail fills {}.
    _wordings: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls) -> None:
        _WORDINGS.update(cls._wordings)

    @property
    @abstractmethod
    def _relation(self) -> str:
        """Return the name of the neighbour relation, as the report gives it."""

    @property
    def _private(self) -> "Domain":
        """Return the domain without any public sample."""
        return self

    def _around(self, private: "Domain") -> "Domain":
        """Return another private domain, with this one's public sample if it has one."""
        return private

    @abstractmethod
    def _are_neighbours(self, pair: Pair) -> bool:
        """Tell whether both datasets are in the domain and neighbours. Equal ones may count."""

    @abstractmethod
    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        """Yield pairs to start a search from, best first. `hints` are the model's constants."""

    def _isolated_seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        """Yield pairs whose b is as near empty as can be, so that nothing masks what a adds."""
        return (ordered for pair in self._seeds(hints) for ordered in (pair, pair.reversed()))

    def _further_seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        """Yield pairs that are worth the few calls of accounting, besides the `_seeds`."""
        return self._isolated_seeds(hints)

    def _random_pair(
        self, rng: np.random.Generator, hints: Sequence[float], sizes: Sequence[int] = ()
    ) -> Pair | None:
        """Draw a pair away from the corners, or return None if the domain has no such pairs.

        If its datasets vary in size, the longer may also have one of these `sizes`.
        """
        return None

    def _mutated(self, rng: np.random.Generator, pair: Pair, hints: Sequence[float]) -> Pair | None:
        """Return a random pair near `pair`, or None if the domain has only its seeds."""
        return None

    @property
    def _follows_gradients(self) -> bool:
        """Tell whether datasets are real vectors, so that `_steepest` applies."""
        return False

    def _steepest(self, b: np.ndarray, gradient: np.ndarray) -> Pair:
        """Return a pair near `b` whose difference a − b goes furthest along a gradient."""
        raise NotImplementedError("only real vectors have gradients")

    def _ascended(self, pair: Pair, gradients: Pair) -> Pair | None:
        """Take a gradient step that raises the loss, or return None if the domain cannot.

        `gradients` are those of an event's log probability on each side.
        """
        return None

    def _tied(self, pair: Pair, gradients: Pair) -> Pair | None:
        """Sum both sides' gradients on the shared records. Return None if `_stepped` is absent."""
        return None

    def _stepped(self, pair: Pair, steps: Pair) -> Pair:
        """Apply steps from `_tied`, in units of each value's range, and project onto the domain."""
        raise NotImplementedError("only a domain that ties gradients can step")

    def _regrouped(self, rng: np.random.Generator, pair: Pair) -> list[Pair]:
        """Return pairs in which a few shared records are replaced by copies of others."""
        return []

    def _count_pairs(self, *, unordered: bool = False) -> float:
        """Estimate the number of pairs in `_listing`. Infinity means that there is no listing."""
        return math.inf

    def _listing(self, *, unordered: bool = False) -> Listing:
        """Enumerate a finite domain. With `unordered`, one order of records may stand for all."""
        raise NotImplementedError("only a finite domain can be listed")

    def _in_order(self, pair: Pair) -> Pair:
        """Reorder the records of a pair from an unordered listing, so that they are neighbours."""
        return pair

    def _canaries(
        self, rng: np.random.Generator, room: ReleaseSize, others: Dataset | None = None
    ) -> Canaries | None:
        """Return as many canaries as fit, or None if the domain has none.

        `others`, if given, are n records from which to fill the remaining rows.
        """
        return None

    @property
    def _stated_pairs(self) -> Sequence[Pair]:
        """Return the pairs that the user wrote out. Each may have its own dtype and shape."""
        return ()

    @property
    def _identity(self) -> Hashable:
        """Return a key that is equal only for domains with the same pairs."""
        return repr(self), *(pair.key for pair in self._stated_pairs)

    def _widened(self, steps: int) -> "Domain | None":
        """Return the domain whose neighbours are at most `steps` steps apart, or else None."""
        return None

    def _typical(self) -> Dataset:
        """Return a dataset of the full size."""
        return next(self._seeds(())).a

    def _difference(self, pair: Pair) -> str:
        """Describe how the two datasets differ, in the user's terms."""
        return f"a = {format_value(as_data(pair.a))} against b = {format_value(as_data(pair.b))}"


def describe_neighbours(relation: str) -> str:
    """Put a report's `neighbours` into words. An unknown relation is returned as it is."""
    name, colon, detail = relation.partition(":")
    return _WORDINGS[name + colon].format(detail) if name + colon in _WORDINGS else relation


def interleave(*rankings: Iterable[Item]) -> Iterator[Item]:
    """Interleave rankings, so that a search cut short has seen the best of each.

    No item may be None.
    """
    rounds = itertools.zip_longest(*rankings)
    return (item for items in rounds for item in items if item is not None)
