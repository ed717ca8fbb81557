"""The report. Its attributes are the fields of its JSON.

The exit status that a report gives.
"""

import dataclasses
import json
import math
import os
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


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What a result is about, and how to find it again."""

    mechanism: str
    file: str
    # What loads it, as FILE::NAME. None if it has no name at the top of a module.
    target: str | None = None
    params: Fields
    # The parameters that were set or swept. The others had their defaults.
    chosen: list[str] = field(default_factory=list)
    # The mechanism's docstring.
    description: str | None = None


@dataclass(frozen=True)
class Result(Subject):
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
    # For a pass: a true loss that would have been caught, if its evidence can name one.
    detectable: float | None = None
    # What the search of the low bits found, if it was asked for.
    floats: Fields | None = None
    # For a violation: the sample sites that carry the loss, where the trace shows them.
    sites: list[Fields] = field(default_factory=list)
    # The release's laws on the witness's two datasets, where they were counted or computed.
    distributions: Fields | None = None
    # For a bound from repeated runs: where it stood as they accumulated.
    progress: list[Fields] = field(default_factory=list)

    @property
    def _verdicts(self) -> list[str]:
        return [self.verdict, *([self.floats.verdict] if self.floats else [])]


@dataclass(frozen=True)
class Column(Subject):
    """A result of `compare`."""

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


Outcome = TypeVar("Outcome", bound=Subject)


@dataclass(frozen=True)
class Report(Generic[Outcome]):
    format: int = field(default=FORMAT, init=False)
    version: str
    seed: int
    confidence: float
    results: list[Outcome]
    errors: list[Fields]
    # The working folder, where relative paths start.
    directory: str = field(default_factory=os.getcwd)
    # How each result stands against an earlier report, if one was given.
    baseline: list[Fields] | None = None

    @property
    def _is_comparison(self) -> bool:
        return any(isinstance(result, Column) for result in self.results)

    def to_json(self) -> str:
        """Strict JSON, in which numbers that are not finite are "inf", "-inf" and "nan"."""
        return json.dumps(plain(self), allow_nan=False) + "\n"


def plain(value: Any) -> Any:
    """As JSON holds it."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, Report | Subject):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        return plain(value.tolist())
    return getattr(value, "__name__", None) or repr(value)  # A parameter may be any object.


PASSED, VIOLATED, UNUSABLE, INCONCLUSIVE, INTERRUPTED = 0, 1, 2, 3, 130


def status_of(report: Report[Any]) -> int:
    outcomes = {change.change for change in report.baseline or ()}
    for result in report.results:
        if isinstance(result, Result):
            outcomes.update(result._verdicts)
        elif any("inconclusive" in entry for entry in result._entries.values()):
            outcomes.add("inconclusive")
    if report.errors:
        return UNUSABLE
    if outcomes & {"violated", "rose"}:
        return VIOLATED
    return INCONCLUSIVE if "inconclusive" in outcomes else PASSED
