"""Passes a mechanism's parameters, by name, to the functions in its decorator."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from auditor.errors import AuditError, blame, did_you_mean
from auditor.spec.mechanism import Mechanism

REQUIRED = inspect.Parameter.empty
_GIVEN_BY_POSITION = {"loss": 2, "erm": 1}


def arguments_of(function: Any) -> dict[str, Any]:
    """Named arguments, with their defaults."""
    if not callable(function):
        return {}
    return {
        name: parameter.default
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def wanted_by(mechanism: Mechanism, field: str) -> dict[str, Any]:
    """The parameters that an argument of the decorator asks for."""
    value = getattr(mechanism, field)
    arguments = {} if hasattr(value, "log_prob") else arguments_of(value)
    return dict(list(arguments.items())[_GIVEN_BY_POSITION.get(field, 0) :])


def defaults_of(mechanism: Mechanism) -> dict[str, Any]:
    """The function's own defaults win over those of the decorator's arguments."""
    defaults = arguments_of(mechanism.function)
    for field in ("claim", "data", "public", "draws", "population", "loss", "erm"):
        for name, default in wanted_by(mechanism, field).items():
            if defaults.get(name, REQUIRED) is REQUIRED:
                defaults[name] = default
    return defaults


def evaluated(mechanism: Mechanism, field: str, params: Mapping[str, Any]) -> Any:
    value = getattr(mechanism, field)
    if not callable(value):
        return value
    wanted = wanted_by(mechanism, field)
    require_known(wanted, params, f"{field} asks for", mechanism.location)
    try:
        return value(**{name: params[name] for name in wanted})
    except (Exception, SystemExit) as error:
        raise blame(error, mechanism.file, f"evaluating {field}", mechanism.location) from error


@contextmanager
def located(mechanism: Mechanism) -> Iterator[None]:
    """An error with no place of its own is placed at the decorator."""
    try:
        yield
    except AuditError as error:
        error.location = error.location or mechanism.location
        raise


def require_known(
    names: Iterable[str], known: Iterable[str], action: str, where: str | None
) -> None:
    choices = sorted(known)
    for name in names:
        if name not in choices:
            advice = did_you_mean(str(name), choices, cutoff=0.5)
            listed = (
                f"The parameters are: {', '.join(choices)}."
                if choices
                else "Add it to the function as an argument with a default."
            )
            raise AuditError(
                f"{action} {name}: there is no such parameter.{advice} {listed}", where
            )
