"""A mechanism as a part of another: its parameters under their new names, and its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from auditor.errors import AuditError
from auditor.spec.cases import Setting, claims_of, setting_with, settings_of
from auditor.spec.claims import Promise
from auditor.spec.mechanism import mechanism_of
from auditor.spec.parameters import REQUIRED, arguments_of, defaults_of
from auditor.spec.public import WithPublic
from auditor.spec.records import Records
from auditor.spec.table import Table

# The argument that gets the release before. Its value may be traced, so no setting depends on it.
PREVIOUS = "previous"
_MOST_KEPT = 64

Params = Mapping[str, Any]


class Part:
    def __init__(self, function: Any, operation: str) -> None:
        found = mechanism_of(function)
        if found is None:
            raise AuditError(
                f"{operation} takes a mechanism, but got "
                f"{getattr(function, '__name__', None) or repr(function)}. Decorate it with "
                "@mechanism or @black_box first."
            )
        self.mechanism = found
        self.is_adaptive = PREVIOUS in arguments_of(found.function)
        # Tables are read once, for the whole.
        population = None if isinstance(found.population, Table) else found.population
        whole = replace(found, population=population, dataset=None, sweep={})
        firsts = {name: values[0] for name, values in found.sweep.items()}
        required = [name for name, value in defaults_of(found).items() if value is REQUIRED]
        given = {k: v for k, v in (firsts | {PREVIOUS: None}).items() if k in required}
        self.defaults = settings_of([whole], given)[0].params
        self._bare = replace(whole, population=None, loss=None, erm=None)
        # By its own name for a parameter, the whole's.
        self.names = {name: name for name in self.defaults}
        self._settings: dict[Any, Setting] = {}

    def __getstate__(self) -> dict[str, Any]:
        """The ids that settings are kept by mean nothing in another process."""
        return vars(self) | {"_settings": {}}

    def setting(self, params: Params) -> Setting:
        values = {name: params[whole] for name, whole in self.names.items() if name != PREVIOUS}
        # Each setting holds its values, so their ids stay theirs.
        key = tuple(
            (type(v), v) if isinstance(v, int | float | str) else id(v) for v in values.values()
        )
        if key not in self._settings:
            if len(self._settings) > _MOST_KEPT:
                self._settings.clear()
            self._settings[key] = setting_with(self._bare, self.defaults | values)
        setting = self._settings[key]
        if not (self.is_adaptive and PREVIOUS in params):
            return setting
        return replace(setting, keywords={**(setting.keywords or {}), PREVIOUS: params[PREVIOUS]})

    def public(self, params: Params) -> Records | None:
        domain = self.setting(params).domain
        return domain.public if isinstance(domain, WithPublic) else None

    def claims(self, params: Params) -> list[Promise]:
        return claims_of(self.setting(params))


def shared_parameters(parts: Sequence[Part]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The whole's defaults and sweep. Parts share a name if they also agree on its values."""
    defaults: dict[str, Any] = {}
    sweep: dict[str, list[Any]] = {}
    for number, part in enumerate(parts, 1):
        if number > 1:
            part.names.pop(PREVIOUS, None)
        for name in part.names:
            own, whole = (part.defaults[name], part.mechanism.sweep.get(name)), name
            while whole in defaults and not is_same((defaults[whole], sweep.get(whole)), own):
                whole += f"_{number}"
            part.names[name], defaults[whole] = whole, own[0]
            if own[1] is not None:
                sweep[whole] = own[1]
    return defaults, sweep


def is_same(first: Any, second: Any) -> bool:
    """False if in doubt."""
    try:
        return first is second or bool(first == second)
    except (TypeError, ValueError):  # Arrays have no one truth value.
        return False
