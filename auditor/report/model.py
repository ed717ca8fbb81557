"""Defines the report, whose attributes are the fields of its JSON, and its exit status."""

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

FORMAT = 1
PASSED, VIOLATED, UNUSABLE, INCONCLUSIVE, INTERRUPTED = 0, 1, 2, 3, 130
PROVED, COVERED, UNCOVERED, UNAVAILABLE = "proved", "covered", "uncovered", "unavailable"


class Fields(dict[str, Any]):
    """This is a JSON object whose keys can also be read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@dataclass(frozen=True, kw_only=True)
class Subject:
    """A subject names the mechanism and setting of a result, and says how to load them again."""

    mechanism: str
    file: str
    # This is FILE::NAME, or None if the mechanism has no name at the top of a module.
    target: str | None = None
    params: Fields
    # These parameters were set or swept. The others had their defaults.
    chosen: list[str] = field(default_factory=list)
    # This is the mechanism's docstring.
    description: str | None = None


@dataclass(frozen=True)
class Result(Subject):
    """A result is the verdict of `check` on one claim, with its evidence."""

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
    # After a pass, this is a true loss that would have been caught, if one can be forecast.
    detectable: float | None = None
    # This is what the search of the floats' low bits found, if it was asked for.
    floats: Fields | None = None
    # After a violation, these are the sample sites that carry the loss, if the trace shows them.
    sites: list[Fields] = field(default_factory=list)
    # These are the release's distributions on the witness's pair, if they were counted or computed.
    distributions: Fields | None = None
    # A bound from repeated runs records here how it grew as they accumulated.
    progress: list[Fields] = field(default_factory=list)
    # The estimate is itself only a lower figure for the loss.
    biased_low: bool = False
    # This is the loss that the noise accounts for. A claim about the population has none.
    accounting: Fields | None = None

    def _falls_short_of(self, required: str | None) -> bool:
        """Tell whether this is a pass whose accounting is less than `required`."""
        if not (required and self.accounting and self.verdict == "not_refuted"):
            return False
        return self.accounting.status not in (PROVED, required)

    @property
    def _verdicts(self) -> list[str]:
        return [self.verdict, *([self.floats.verdict] if self.floats else [])]


@dataclass(frozen=True)
class Column(Subject):
    """A column holds all that `compare` measured for one setting of a mechanism."""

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
    """A report holds the results and the errors of one run."""

    format: int = field(default=FORMAT, init=False)
    version: str
    seed: int
    confidence: float
    results: list[Outcome]
    errors: list[Fields]
    # Relative paths start from this working folder.
    directory: str = field(default_factory=os.getcwd)
    # This says how each result differs from an earlier report's, if one was given.
    baseline: list[Fields] | None = None

    @property
    def _is_comparison(self) -> bool:
        return any(isinstance(result, Column) for result in self.results)

    def to_json(self) -> str:
        """Strict JSON, in which numbers that are not finite are "inf", "-inf" and "nan"."""
        return json.dumps(to_jsonable(self), allow_nan=False) + "\n"


def to_jsonable(value: Any) -> Any:
    """Convert a value to the types that strict JSON can hold."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): to_jsonable(item) for name, item in value.items()}
    if isinstance(value, Report | Subject):
        return {f.name: to_jsonable(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        return to_jsonable(value.tolist())
    return getattr(value, "__name__", None) or repr(value)  # A parameter may be any object.


def status_of(report: Report[Any], required: str | None = None) -> int:
    """Return the exit status. An error outranks a violation, which outranks "inconclusive".

    A pass whose accounting is less than `required` counts as inconclusive.
    """
    outcomes = {change.change for change in report.baseline or ()}
    for result in report.results:
        if isinstance(result, Result):
            outcomes.update(result._verdicts)
            outcomes.update(["inconclusive"] if result._falls_short_of(required) else [])
        elif any("inconclusive" in entry for entry in result._entries.values()):
            outcomes.add("inconclusive")
    if report.errors:
        return UNUSABLE
    if outcomes & {"violated", "rose"}:
        return VIOLATED
    return INCONCLUSIVE if "inconclusive" in outcomes else PASSED
