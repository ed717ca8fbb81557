"""Expands mechanisms into cases: one for each setting of the parameters and each claim."""

import difflib
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from auditor.errors import AuditError, blame
from auditor.spec.claims import Claim
from auditor.spec.datasets import map_columns
from auditor.spec.domain import Domain
from auditor.spec.mechanism import Mechanism

_REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True, eq=False)
class Setting:
    """A mechanism with its parameters fixed."""

    mechanism: Mechanism
    params: dict[str, Any]
    domain: Domain
    # The arguments that take one column each; empty if the first takes the whole dataset.
    column_arguments: tuple[str, ...]
    keywords: dict[str, Any]
    takes_rng: bool

    def call(self, dataset: Any, rng: Any = None) -> Any:
        keywords = self.keywords | ({"rng": rng} if self.takes_rng else {})
        if self.column_arguments:
            return self.mechanism.function(**dataset, **keywords)
        # A dict is copied, so that a model which assigns to a column changes no later run.
        return self.mechanism.function(map_columns(lambda column: column, dataset), **keywords)


@dataclass(frozen=True, eq=False)
class Case:
    """What one result is about."""

    setting: Setting
    claim: Claim


def expand(mechanisms: Sequence[Mechanism], overrides: Mapping[str, Any]) -> list[Case]:
    """Every case, checked before any is run. An override goes to each mechanism that has it."""
    cases = [case for mechanism in mechanisms for case in _cases(mechanism, overrides)]
    known = {name for case in cases for name in case.setting.params}
    where = mechanisms[0].location if len(mechanisms) == 1 else None
    _require_known(overrides, known, "cannot set", where)
    return cases


def _cases(mechanism: Mechanism, overrides: Mapping[str, Any]) -> Iterator[Case]:
    if mechanism.claim is None:
        raise AuditError(
            f"{mechanism.name} makes no claim. Add one, such as claim=PureDP(1.0).",
            mechanism.location,
        )
    # The function's own defaults win over those of its claim and domain.
    defaults: dict[str, Any] = {}
    for function in (mechanism.function, mechanism.claim, mechanism.data):
        for name, default in _arguments(function).items():
            if defaults.get(name, _REQUIRED) is _REQUIRED:
                defaults[name] = default
    given = {name: value for name, value in overrides.items() if name in defaults}
    for name, value in given.items():
        if isinstance(defaults[name], numbers.Number) and isinstance(value, str):
            raise AuditError(
                f"cannot set {name} to {value!r}: it is a number. Write it like {defaults[name]}.",
                mechanism.location,
            )
    swept = {name: values for name, values in mechanism.sweep.items() if name not in given}
    for combination in itertools.product(*swept.values()):
        values = defaults | dict(zip(swept, combination, strict=True)) | given
        setting = _setting(mechanism, {k: v for k, v in values.items() if v is not _REQUIRED})
        known = setting.params.keys() & defaults.keys()
        _require_known(mechanism.sweep, known, "cannot sweep", mechanism.location)
        claims = _evaluated(mechanism, "claim", setting.params)
        claims = list(claims) if isinstance(claims, list | tuple) else [claims]
        if not claims or not all(isinstance(claim, Claim) for claim in claims):
            raise AuditError(
                f"claim must be a claim such as PureDP(1.0), or a list of them, not {claims!r}.",
                mechanism.location,
            )
        yield from (Case(setting, claim) for claim in claims)


def _setting(mechanism: Mechanism, values: dict[str, Any]) -> Setting:
    domain = _evaluated(mechanism, "data", values)
    if not isinstance(domain, Domain):
        raise AuditError(
            f"data must be a domain such as Records(Real(0, 1), n=10), not {domain!r}.",
            mechanism.location,
        )
    arguments, dataset = list(_arguments(mechanism.function)), domain._typical()
    by_column = tuple(dataset) if isinstance(dataset, dict) else ()
    if not set(by_column) <= set(arguments):
        by_column = ()
    takes_rng = mechanism.is_black_box and "rng" in arguments
    supplied = {*(by_column or arguments[:1]), *["rng"] * takes_rng}
    params = {name: value for name, value in values.items() if name not in supplied}
    missing = [name for name in arguments if name not in supplied and name not in params]
    if missing:
        raise AuditError(
            f"{mechanism.name}'s argument {missing[0]} has no value. Give it a default, or name "
            "the arguments after all of the dataset's columns.",
            mechanism.location,
        )
    keywords = {name: value for name, value in params.items() if name in arguments}
    return Setting(mechanism, params, domain, by_column, keywords, takes_rng)


def _arguments(function: Any) -> dict[str, Any]:
    """Named arguments, with their defaults."""
    if not callable(function):
        return {}
    return {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _evaluated(mechanism: Mechanism, field: str, params: Mapping[str, Any]) -> Any:
    value: Callable[..., Any] = getattr(mechanism, field)
    if not callable(value):
        return value
    wanted = _arguments(value)
    _require_known(wanted, params, f"{field} asks for", mechanism.location)
    try:
        return value(**{name: params[name] for name in wanted})
    except (Exception, SystemExit) as error:
        located = blame(error, mechanism.file, f"evaluating {field}")
        if not (located.location or "").rpartition(":")[2].isdigit():
            located.location = mechanism.location
        raise located from error


def _require_known(
    names: Iterable[str], known: Iterable[str], action: str, where: str | None
) -> None:
    choices = sorted(known)
    for name in names:
        if name not in choices:
            close = difflib.get_close_matches(str(name), choices, n=1, cutoff=0.5)
            advice = f" Did you mean {close[0]}?" if close else ""
            listed = (
                f"The parameters are: {', '.join(choices)}."
                if choices
                else "Add it to the function as an argument with a default."
            )
            raise AuditError(
                f"{action} {name}: there is no such parameter.{advice} {listed}", where
            )
