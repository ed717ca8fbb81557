"""Reads what a stored report says was measured, and finds the same thing in today's code."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Number
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from auditor.errors import AuditError
from auditor.options import SCORES
from auditor.report.files import read_report
from auditor.report.model import Fields, to_jsonable
from auditor.spec.cases import Case, Setting, case_of, expand, settings_of
from auditor.spec.claims.base import NOTIONS, claim_of, describe_claim, notion_named
from auditor.spec.loading import found_in, load_target
from auditor.spec.mechanism import Mechanism, defaults_of

_NOT_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}
# About how many measurements share the runs of a result of `compare`.
_TASKS_OF_COMPARE = 8


class Stored(NamedTuple):
    """This is one earlier measurement: a result of `check`, or a variant of `compare`."""

    # As JSON holds it.
    witness: Fields | None
    method: str = "auto"
    lower: float | None = None
    # The runs that it took, where it rests on sampling.
    samples: int | None = None
    was_violated: bool = False
    leaks_in_floats: bool = False

    @classmethod
    def of(cls, found: Fields, samples: int) -> "Stored":
        return cls(
            found.witness,
            found.method,
            float(found.lower),
            samples if found.method in ("trace", "counts") else None,
            found.get("verdict") == "violated",
            (found.get("floats") or {}).get("verdict") == "violated",
        )

    @property
    def interval(self) -> list[float] | None:
        ends = (self.witness or Fields()).get("interval")
        return ends and [float(end) for end in ends]


class ReplayTask(NamedTuple):
    case: Case
    stored: Stored


class StoredReport:
    def __init__(self, name: str) -> None:
        from auditor.regression.damage import require_possible  # Here, so that --help is quick.

        self.name, self.data = name, read_report(name)
        require_possible(self.data, name)
        self.is_comparison = any("variants" in result for result in self.data.results)
        beside, directory = Path(os.path.abspath(name)).parent, self.data.get("directory", ".")
        # A relative directory moves with the project. An absolute one may be a stale copy of it.
        likeliest = [beside / directory, Path.cwd()][:: -1 if os.path.isabs(directory) else 1]
        # Where its relative paths may start.
        self.folders = [*likeliest, beside, *beside.parents]
        self._mechanisms: dict[str, Mechanism] = {}
        self._settings: dict[str, Setting] = {}

    def setting(self, result: Fields, overrides: Mapping[str, Any]) -> Setting:
        """Rebuild a setting. Parameters that were neither set nor swept have today's defaults."""
        target = result.target
        chosen = {k: v for k, v in result.params.items() if k in result.chosen}
        if result.get("method") == SCORES:
            raise AuditError(
                "this result is from scores, and has no mechanism to run. Score a new job, and "
                "give the file to dpaudit scores.",
                result.file or None,
            )
        if target is None:
            raise AuditError(
                f"{result.mechanism} was defined inside a function or a notebook, so it cannot be "
                "loaded. Move it to the top level of a file, and audit it again.",
                result.file,
            )
        if target not in self._mechanisms:
            self._mechanisms[target] = load_target(target, self.folders, result.file)
        mechanism, key = self._mechanisms[target], repr((target, chosen))
        if key not in self._settings:
            given = {k: v for k, v in overrides.items() if k in defaults_of(mechanism)}
            values = {k: _restored(mechanism, k, v) for k, v in chosen.items() if k not in given}
            self._settings[key] = settings_of([mechanism], values | given)[0]
        return self._settings[key]


def _restored(mechanism: Mechanism, name: str, value: Any) -> Any:
    """Restore a parameter. JSON holds a tuple as a list, and other objects by name alone."""
    default = defaults_of(mechanism).get(name)
    for known in (*mechanism.sweep.get(name, ()), default):
        if to_jsonable(known) == value:
            return known
    if default is None or isinstance(default, str):
        return value
    if isinstance(value, str) and not (isinstance(default, Number) and value in _NOT_FINITE):
        raise AuditError(
            f"the report holds only the name of its {name}, {value}. Give a value with --set, or "
            "list that one in the sweep.",
            mechanism.location,
        )
    if isinstance(value, list) and hasattr(default, "shape"):
        return np.array(revived(value))
    return revived(value, tuple if isinstance(default, tuple) else list)


def revived(value: Any, sequence: type = list) -> Any:
    if isinstance(value, list):
        return sequence(revived(item, sequence) for item in value)
    if isinstance(value, dict):
        return {name: revived(item, sequence) for name, item in value.items()}
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value


def kind_of(claim: Mapping[str, Any]) -> dict[str, Any]:
    """Return all of a claim but its number."""
    measured = notion_named(claim["notion"])._measured if "notion" in claim else None
    return {name: value for name, value in claim.items() if name != measured}


def closest_cases(cases: Sequence[Case], claim: Mapping[str, Any]) -> list[Case]:
    """Return the cases with this claim, or else of its kind, or else of its notion."""
    for key in (dict, kind_of, lambda data: data.get("notion")):
        if same := [
            case for case in cases if key(to_jsonable(case.claim._as_data())) == key(claim)
        ]:
            return same
    return []


def tasks_of_result(result: Fields, setting: Setting) -> list[ReplayTask]:
    cases = [case_of(setting, case.claim) for case in expand([setting.mechanism], setting.params)]
    same = closest_cases(cases, result.claim)
    if not same:
        raise AuditError(
            f"{result.mechanism} no longer makes a claim like {describe_claim(result.claim)}. "
            "Write a new report with `dpaudit check --json`.",
            setting.mechanism.location,
        )
    return [ReplayTask(case, Stored.of(result, result.samples)) for case in same]


def tasks_of_column(column: Fields, setting: Setting) -> Iterator[ReplayTask]:
    """Make a task for each variant with a witness, against a claim of 0 as `compare` does."""
    for name, entry in column.variants.items():
        if name in NOTIONS and entry.get("witness"):
            stored = Stored.of(entry, column.samples // _TASKS_OF_COMPARE)
            with suppress(AuditError):  # The person's record has left the domain.
                claim = claim_of(revived(entry) | {"notion": name, NOTIONS[name]._measured: 0})
                yield ReplayTask(case_of(setting, claim), stored)


class Identity(NamedTuple):
    name: str
    # None if it no longer exists.
    file: str | None
    params: dict[str, Any]
    # Empty for a result of `compare`.
    claim: dict[str, Any]


Rule = Callable[[Identity, Identity, Sequence[str]], bool]

# Closest first. A changed default is a change of code, unless the claim moved with it.
_RULES: tuple[Rule, ...] = (
    lambda new, old, _: (new.params, new.claim) == (old.params, old.claim),
    lambda new, old, _: (new.params, kind_of(new.claim)) == (old.params, kind_of(old.claim)),
    lambda new, old, swept: (
        new.claim == old.claim and all(new.params[name] == old.params.get(name) for name in swept)
    ),
)


def matches(
    today: Sequence[tuple[Setting, Mapping[str, Any]]], stored: StoredReport
) -> dict[int, int]:
    """Map the number of each of today's settings and claims to that of its stored result."""
    news = [
        Identity(
            s.mechanism.name,
            os.path.realpath(s.mechanism.file),
            to_jsonable(s.params),
            to_jsonable(claim),
        )
        for s, claim in today
    ]
    olds = []
    for result in stored.data.results:
        path = found_in(stored.folders, result.file)
        file = os.path.realpath(path) if path else None
        olds.append(Identity(result.mechanism, file, result.params, result.get("claim", {})))
    # Names repeat between files, so another file stands in only for one that moved or was replaced.
    is_replaced = not {new.file for new in news} & {old.file for old in olds}
    found: dict[int, int] = {}
    for may_move, rule in ((may_move, rule) for may_move in (False, True) for rule in _RULES):
        for number, new in enumerate(news):
            alike = (
                place
                for place, old in enumerate(olds)
                if old.name == new.name
                and (old.file == new.file or (may_move and (is_replaced or old.file is None)))
                and rule(new, old, [*today[number][0].mechanism.sweep])
                and place not in found.values()
            )
            if number not in found and (place := next(alike, None)) is not None:
                found[number] = place
    return found
