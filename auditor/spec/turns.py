"""Merges rankings, so that a search which is cut short has seen the best of each."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def in_turns(*rankings: Iterable[Item]) -> Iterator[Item]:
    """The first of each, then the second of each, and so on. No item may be None."""
    rounds = itertools.zip_longest(*rankings)
    return (item for items in rounds for item in items if item is not None)
