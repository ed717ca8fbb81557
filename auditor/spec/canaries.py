"""A family of datasets with one fair coin for each canary. Flipping a coin gives a neighbour."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from auditor.spec.datasets import Dataset, concatenate, joined, length, take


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
