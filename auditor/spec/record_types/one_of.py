"""Records that take listed values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from auditor.errors import AuditError
from auditor.spec.record_types.base import MOST_LISTED_VALUES, RecordType, is_stack


@dataclass(frozen=True, init=False, repr=False)
class OneOf(RecordType):
    """One of the listed values."""

    values: tuple[Any, ...]

    def __init__(self, *values: Any) -> None:
        object.__setattr__(self, "values", values)
        kinds = {(np.shape(value), isinstance(value, str)) for value in values}
        if len(kinds) != 1 or np.asarray(values).dtype.kind not in "biufU":
            raise AuditError(
                "OneOf needs one or more values of one kind (numbers, strings, or vectors of one "
                f"length), as in OneOf(-1, 1), but got {values!r}."
            )
        if len(values) == 1 and np.ndim(values[0]) > 0:
            raise AuditError("OneOf takes its values one by one. Write OneOf(*values).")

    def __repr__(self) -> str:
        return f"OneOf({', '.join(map(repr, self.values))})"

    @property
    def _numbers(self) -> int:
        return int(np.size(self.values[0]))

    @property
    def _count(self) -> float:
        return len(self._all())

    def _all(self) -> np.ndarray:
        return np.unique(np.asarray(self.values), axis=0)

    def _landmarks(self, hints: Sequence[float]) -> np.ndarray:
        values = self._all()
        return values[[0, -1, *range(1, min(len(values) - 1, MOST_LISTED_VALUES))]]

    def _random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.choice(self._all(), count)

    def _contains(self, records: Any) -> bool:
        values = self._all()
        return is_stack(records, values.shape[1:]) and len(values) == len(
            np.unique(np.concatenate([values, records]), axis=0)
        )
