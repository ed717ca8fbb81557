"""Records that are vectors of bounded length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from auditor.spec.arguments import positive_number, whole_number
from auditor.spec.datasets import Pair
from auditor.spec.record_types.base import RecordType, is_stack, random_step


@dataclass(frozen=True)
class Ball(RecordType):
    """A vector of `dim` numbers whose Euclidean norm is at most `radius`."""

    radius: float
    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "radius", positive_number("Ball's radius", self.radius))
        object.__setattr__(self, "dim", whole_number("Ball's dim", self.dim, 1))

    @property
    def _numbers(self) -> int:
        return self.dim

    def _pulled_inside(self, records: np.ndarray) -> np.ndarray:
        norms = np.linalg.norm(records, axis=1, keepdims=True)
        shrunk = records * (self.radius * (1 - 1e-13) / np.maximum(norms, self.radius))
        return np.where(norms > self.radius, shrunk, records)

    def _landmarks(self, hints: Sequence[float]) -> np.ndarray:
        index = np.arange(self.dim)
        directions = [index == 0, np.full(self.dim, self.dim**-0.5), index == index[-1]]
        rim = [sign * self.radius * direction for direction in directions for sign in (-1, 1)]
        return self._pulled_inside(np.array([*rim, np.zeros(self.dim)]) + 0.0)

    def _rivals(self, rng: np.random.Generator, count: int, *, are_pooled: bool) -> Pair:
        """Opposite points of the rim, on the axes if there are enough of those."""
        lines = np.eye(count, self.dim) if count <= self.dim else rng.normal(size=(count, self.dim))
        rim = self._pulled_inside(2 * self.radius * lines / np.linalg.norm(lines, axis=1)[:, None])
        return Pair(rim, -rim)

    def _random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        directions = rng.normal(size=(count, self.dim))
        norms = self.radius * np.minimum(2 * rng.random((count, 1)), 1.0)
        return self._pulled_inside(directions * norms / np.linalg.norm(directions, axis=1)[:, None])

    def _nudged(self, rng: np.random.Generator, records: Any) -> np.ndarray:
        return self._moved(records, random_step(rng, records.shape, 2 * self.radius))

    def _moved(self, records: Any, step: Any) -> np.ndarray:
        return self._pulled_inside(records + step)

    def _contains(self, records: Any) -> bool:
        return is_stack(records, (self.dim,)) and bool(
            np.all(np.linalg.norm(records, axis=1) <= self.radius)
        )
