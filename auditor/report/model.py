"""The report. Its attributes are the fields of its JSON."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

FORMAT = 1


class Fields(dict[str, Any]):
    """A JSON object, whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclass(frozen=True)
class Result:
    mechanism: str
    file: str
    params: Fields
    claim: Fields
    neighbours: str
    verdict: str
    method: str
    guarantee: str
    claimed: float
    lower: float
    estimate: float | None
    upper: float | None
    scope: str
    samples: int
    seconds: float
    pairs: int
    sizes: list[int]
    witness: Fields | None
    curve: list[Fields]
    diagnostics: Fields | None
    notes: list[str]


@dataclass(frozen=True)
class Column:
    """A result of `compare`."""

    mechanism: str
    file: str
    params: Fields
    neighbours: str
    variants: Fields
    per_instance: Fields
    generalization: Fields
    learning: Fields
    information: Fields
    samples: int
    seconds: float
    notes: list[str]

    @property
    def _entries(self) -> dict[str, Fields]:
        groups = self.per_instance, self.generalization, self.learning, self.information
        return {name: entry for group in (self.variants, *groups) for name, entry in group.items()}


Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Report(Generic[Outcome]):
    format: int = field(default=FORMAT, init=False)
    version: str
    seed: int
    confidence: float
    results: list[Outcome]
    errors: list[Fields]

    def to_json(self) -> str:
        """Strict JSON, in which numbers that are not finite are "inf", "-inf" and "nan"."""
        return json.dumps(_plain(self), allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, Report | Result | Column):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        return _plain(value.tolist())
    return getattr(value, "__name__", None) or repr(value)  # A parameter may be any object.
