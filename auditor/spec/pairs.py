"""Define the domains that are lists of pairs: the user's own, or a few of another domain."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from auditor.errors import AuditError
from auditor.spec.datasets import (
    Dataset,
    Pair,
    columns,
    map_columns,
    numbers_in,
    require_size,
    signature,
)
from auditor.spec.domain import Domain, Listing


class Pairs(Domain):
    """This domain holds just the given pairs of datasets, each in both directions.

    A dataset is an array or a dict of columns, as in `Pairs(([0, 1], [1, 1]))`.
    """

    _wordings: ClassVar = {"pairs": "the listed pairs"}

    def __init__(self, *pairs: Sequence[Any]) -> None:
        if not pairs or not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
            raise AuditError(
                "Pairs takes one or more pairs of datasets, as in Pairs(([0, 1], [1, 1]))."
            )
        self._pairs = [_pair(*pair) for pair in pairs]
        require_size("Pairs", max(numbers_in(dataset) for pair in self._pairs for dataset in pair))

    def __repr__(self) -> str:
        return f"Pairs({len(self._pairs)} listed)"

    @property
    def _relation(self) -> str:
        return "pairs"

    @property
    def _stated_pairs(self) -> Sequence[Pair]:
        return self._pairs

    def _are_neighbours(self, pair: Pair) -> bool:
        return any(
            all(map(_same, listed, pair)) or all(map(_same, listed, pair.reversed()))
            for listed in self._pairs
        )

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        return iter(self._pairs)

    def _typical(self) -> Dataset:
        return max((dataset for pair in self._pairs for dataset in pair), key=numbers_in)

    def _count_pairs(self, *, unordered: bool = False) -> float:
        return 2 * len(self._pairs)

    def _listing(self, *, unordered: bool = False) -> Listing:
        stacks = [map_columns(lambda x: x[None], each) for pair in self._pairs for each in pair]
        numbers = np.arange(len(stacks))
        return Listing(stacks, np.column_stack([numbers, numbers ^ 1]))


class ChosenPairs(Domain):
    """This domain is a few pairs of another. It cannot be listed, since it verifies nothing."""

    def __init__(self, whole: Domain, pairs: Sequence[Pair]) -> None:
        self._whole, self.pairs = whole, pairs

    @property
    def _relation(self) -> str:
        return self._whole._relation

    def _are_neighbours(self, pair: Pair) -> bool:
        return any(pair.unordered_key == chosen.unordered_key for chosen in self.pairs)

    def _seeds(self, hints: Sequence[float]) -> Iterator[Pair]:
        return iter(self.pairs)

    def _difference(self, pair: Pair) -> str:
        return self._whole._difference(pair)


def _same(first: Dataset, second: Dataset) -> bool:
    return signature(first) == signature(second) and all(
        x.tobytes() == y.tobytes() for x, y in zip(columns(first), columns(second), strict=True)
    )


def _pair(a: Any, b: Any) -> Pair:
    names = [set(side) if isinstance(side, Mapping) else None for side in (a, b)]
    if names[0] != names[1] or names[0] == set():
        raise AuditError("both datasets of a pair must be arrays, or dicts with the same columns.")
    if names[0]:
        a, b = dict(a), dict(b)
    return Pair(map_columns(_column, a, b), map_columns(_column, b, a))


def _column(values: Any, partner: Any) -> np.ndarray:
    """Convert a column to the dtype it shares with its partner, so that 1 and 1.0 cannot leak."""
    try:
        own, other = np.array(values), np.array(partner)
    except ValueError as error:
        raise AuditError("a dataset in Pairs is ragged. Give its records one shape.") from error
    kinds = {array.dtype.kind for array in (own, other) if array.size}
    if not (kinds <= set("biuf") or kinds == {"U"}):
        raise AuditError(
            "a dataset in Pairs must be an array of numbers or of strings, or a dict of such "
            f"columns, but one pair holds {values!r} and {partner!r}."
        )
    if own.shape == (0,) and other.ndim:
        return other[:0]
    dtype = np.result_type(own, other) if other.size else own.dtype
    return own.astype(float if dtype.kind == "f" else dtype)
