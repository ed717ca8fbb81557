"""A stored witness's pair, from plain data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from auditor.report.model import plain
from auditor.spec.datasets import Dataset, Pair, as_data, joined, parted
from auditor.spec.domain import Domain


class OnePair(Domain):
    """One pair of another domain. It cannot be listed, since it verifies nothing."""

    def __init__(self, whole: Domain, pair: Pair) -> None:
        self._whole, self.pair = whole, pair

    @property
    def _relation(self) -> str:
        return self._whole._relation

    def _are_neighbours(self, pair: Pair) -> bool:
        return pair.unordered_key == self.pair.unordered_key

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        yield self.pair

    def _difference(self, pair: Pair) -> str:
        return self._whole._difference(pair)


def pair_of(witness: Mapping[str, Any], domain: Domain) -> Pair | None:
    """None, unless the two datasets are neighbours in this domain."""
    private, public = parted(domain._typical())
    try:
        sample = None if public is None else _dataset(witness.get("public"), public)
        sides = _stated(witness, domain) or [_dataset(witness[side], private) for side in "ab"]
        pair = Pair(*(joined(side, sample) for side in sides))
        return pair if domain._are_neighbours(pair) else None
    except (IndexError, OverflowError, TypeError, ValueError):
        return None


def _stated(witness: Mapping[str, Any], domain: Domain) -> Pair | None:
    if not (stated := domain._private._stated_pairs):
        return None
    wanted = json.dumps([witness["a"], witness["b"]], sort_keys=True)
    for pair in stated:
        for ordered in (pair, pair.reversed()):
            if json.dumps(plain([*map(as_data, ordered)]), sort_keys=True) == wanted:
                return ordered
    return None


def _dataset(values: Any, like: Dataset) -> Any:
    """Raises ValueError unless the values keep their meaning in the type of `like`."""
    if isinstance(like, dict):
        if not (isinstance(values, dict) and values.keys() == like.keys()):
            raise ValueError("other columns")
        return {name: _dataset(values[name], column) for name, column in like.items()}
    if values == []:
        return like[:0]
    given = np.array(values)
    if like.dtype.kind != "U" and given.dtype.kind == "U":  # It holds "nan" or "inf".
        given = np.array(values, float)
    with np.errstate(all="ignore"):
        cast = given.astype(like.dtype)
    if not np.array_equal(cast, given, equal_nan=like.dtype.kind == "f"):
        raise ValueError("another type")
    return cast
