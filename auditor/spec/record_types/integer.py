"""Records that are whole numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from auditor.errors import AuditError
from auditor.spec.arguments import ordered_bounds, whole_number
from auditor.spec.record_types.base import (
    MOST_LISTED_VALUES,
    RecordType,
    first_two_and_distinct,
    is_stack,
    random_step,
)


@dataclass(frozen=True)
class Integer(RecordType):
    """A whole number from `low` to `high`, both included."""

    low: int
    high: int

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            bound = whole_number(f"Integer's {name}", getattr(self, name))
            if abs(bound) > 2**53:
                raise AuditError(f"Integer's {name} is past ±2**53. Use Real for such values.")
            object.__setattr__(self, name, bound)
        ordered_bounds("Integer", self.low, self.high)

    @property
    def _numbers(self) -> int:
        return 1

    @property
    def _count(self) -> float:
        return self.high - self.low + 1

    def _all(self) -> np.ndarray:
        return np.arange(self.low, self.high + 1)

    def _landmarks(self, hints: Sequence[float]) -> np.ndarray:
        inner = [0, (self.low + self.high) // 2, *map(round, hints), self.low + 1, self.high - 1]
        if self._count <= MOST_LISTED_VALUES:
            inner += range(self.low, self.high)
        inside = [value for value in inner if self.low <= value <= self.high]
        return np.array(first_two_and_distinct([self.low, self.high, *inside]))

    def _random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.integers(self.low, self.high, count, endpoint=True)

    def _nudged(self, rng: np.random.Generator, records: Any) -> np.ndarray:
        step = random_step(rng, records.shape, self._count)
        whole_step = (np.sign(step) * np.ceil(np.abs(step))).astype(int)
        return np.clip(records + whole_step, self.low, self.high)

    def _contains(self, records: Any) -> bool:
        return is_stack(records, ()) and bool(
            np.all((records % 1 == 0) & (self.low <= records) & (records <= self.high))
        )
