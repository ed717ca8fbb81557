"""Build one mechanism from its parts, merging their parameters, domains and decorators."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from auditor.errors import AuditError
from auditor.spec.cases import Setting, claims_of, setting_with, settings_of
from auditor.spec.claims import BaseClaim
from auditor.spec.datasets import map_columns, with_public
from auditor.spec.domain import Domain
from auditor.spec.mechanism import (
    REQUIRED,
    arguments_of,
    defaults_of,
    marked,
    mechanism_of,
    require_known,
)
from auditor.spec.public import WithPublic
from auditor.spec.records import Records
from auditor.spec.table import Table

# This argument gets the previous part's release. That may be traced, so no setting depends on it.
PREVIOUS = "previous"
_MOST_CACHED_SETTINGS = 64

Params = Mapping[str, Any]


class Part:
    """A part is a mechanism inside a combination, where its parameters may have other names."""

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
        # Tables are left out here, since the combination reads them once.
        population = None if isinstance(found.population, Table) else found.population
        without_tables = replace(found, population=population, dataset=None, sweep={})
        firsts = {name: values[0] for name, values in found.sweep.items()}
        required = [name for name, value in defaults_of(found).items() if value is REQUIRED]
        given = {k: v for k, v in (firsts | {PREVIOUS: None}).items() if k in required}
        self.defaults = settings_of([without_tables], given)[0].params
        self._bare = replace(without_tables, population=None, loss=None, erm=None)
        # This maps the part's name for each parameter to the combination's name.
        self.names = {name: name for name in self.defaults}
        self._settings: dict[Any, Setting] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Drop the cached settings, whose keys hold ids that mean nothing in another process."""
        return vars(self) | {"_settings": {}}

    def setting(self, params: Params) -> Setting:
        """Return the part's setting for the combination's parameters."""
        values = {name: params[outer] for name, outer in self.names.items() if name != PREVIOUS}
        # A cached setting keeps its values alive, so their ids cannot be reused.
        key = tuple(
            (type(v), v) if isinstance(v, int | float | str) else id(v) for v in values.values()
        )
        if key not in self._settings:
            if len(self._settings) > _MOST_CACHED_SETTINGS:
                self._settings.clear()
            self._settings[key] = setting_with(self._bare, self.defaults | values)
        setting = self._settings[key]
        if not (self.is_adaptive and PREVIOUS in params):
            return setting
        return replace(setting, keywords={**(setting.keywords or {}), PREVIOUS: params[PREVIOUS]})

    def public(self, params: Params) -> Records | None:
        domain = self.setting(params).domain
        return domain.public if isinstance(domain, WithPublic) else None

    def claims(self, params: Params) -> list[BaseClaim]:
        return claims_of(self.setting(params))


class CombinedCall:
    """One call of a combined mechanism runs its parts. It has an `rng` only as a black box."""

    def __init__(self, params: Params, public: Any, rng: np.random.Generator | None) -> None:
        self.params, self.rng, self._public = params, rng, public
        if rng is None:
            from auditor.combinators.models import JointModel

            self.joint = JointModel()

    def draw(
        self, part: Part, data: Any, scope: str, exact_reason: str | None = None, **given: Any
    ) -> Any:
        setting = part.setting({**self.params, **given})
        dataset = data if part.mechanism.public is None else with_public(data, self._public)
        if self.rng is None:
            return self.joint.draw(setting, dataset, scope, exact_reason)
        if not part.mechanism.is_black_box:
            from auditor.combinators.models import draw_seeded

            return draw_seeded(setting, dataset, self.rng)
        drawn = [
            setting.call(map_columns(np.copy, dataset), self.rng) for _ in range(setting.draws)
        ]
        return drawn if setting.draws > 1 else drawn[0]


class Combination:
    """A combination builds a mechanism from parts, and by default inherits from the first."""

    def __init__(self, operation: str, functions: Sequence[Any]) -> None:
        self._operation, caller = operation, inspect.stack(0)[2]
        self._file, self._line = caller.filename, caller.lineno
        self._module = caller.frame.f_globals.get("__name__", __name__)
        self.parts = [Part(function, operation) for function in functions]
        self.name = f"{operation}({', '.join(part.mechanism.name for part in self.parts)})"
        self._defaults, self._sweep = shared_parameters(self.parts)

    def parameter(self, name: str, value: Any) -> Callable[[Params], Any]:
        """Return a function from the parameters to the value of an operation's argument.

        A number becomes a parameter of this name. A function may ask for parameters by name.
        """
        if not callable(value):
            while name in self._defaults:
                name += "_2"
            self._defaults[name] = value
            return lambda params: params[name]
        wanted = arguments_of(value)
        self._defaults = {k: v for k, v in wanted.items() if v is not REQUIRED} | self._defaults
        require_known(wanted, self._defaults, f"{name} asks for", None)
        return lambda params: value(**{each: params[each] for each in wanted})

    def domain(self, params: Params) -> Domain:
        return self.parts[0].setting(params).domain._private

    def build(
        self,
        body: Callable[[CombinedCall, Any], Any] | None,
        *,
        domain: Callable[[Params], Domain],
        theorem: Callable[[Params], Sequence[BaseClaim | None]],
        advice: str = "",
        claim: Any,
        **changes: Any,
    ) -> Callable[..., Any]:
        """Return the decorated function. Without a `body`, it is the first part's function."""
        first = self.parts[0].mechanism
        if claim is None and all(part.mechanism.claim is not None for part in self.parts):
            claim = self._taking_keywords(
                lambda params: self._required_claims(theorem(params), advice)
            )
        owner = next((part for part in self.parts if part.mechanism.public is not None), None)
        public = None if owner is None else self._taking_keywords(owner.public)
        if body is not None:
            is_black_box = any(part.mechanism.is_black_box for part in self.parts)
            extras = ["public"] if owner else []
            if is_black_box:
                extras.append("rng")
            function = self._function(body, extras)
            changes |= {"function": function, "is_black_box": is_black_box}
            noise = dict.fromkeys(each for part in self.parts for each in part.mechanism.noise)
            changes = {"postprocessing": None} | changes
            changes |= {"draws": 1, "release": None, "noise": tuple(noise)}
        tables: dict[str, Any] = {
            name: table._from(Path(first.file).parent)
            for name in ("population", "dataset")
            if isinstance(table := getattr(first, name), Table)
        }
        domain(self._defaults)  # This reports a mistake at the line that made it.
        combined = replace(
            first,
            name=self.name,
            file=self._file,
            line=self._line,
            data=self._taking_keywords(domain),
            public=public,
            claim=claim,
            sweep=self._sweep,
            **tables | changes,
        )
        result = marked(combined)
        result.__name__, result.__module__ = self.name, self._module
        return result

    def _required_claims(self, claims: Sequence[BaseClaim | None], advice: str) -> list[BaseClaim]:
        if not any(claims):
            raise AuditError(
                f"no theorem gives {self.name} a claim. {advice}Give {self._operation} one with "
                "claim=, or measure it with `dpaudit compare`."
            )
        return list(filter(None, claims))

    def _taking_keywords(self, function: Callable[[Params], Any]) -> Callable[..., Any]:
        """Wrap a function of the parameter dict, so that it asks for each parameter by name."""
        return _with_signature(lambda **params: function(params), [], self._defaults)

    def _function(
        self, body: Callable[[CombinedCall, Any], Any], extras: list[str]
    ) -> Callable[..., Any]:
        defaults, name = self._defaults, self.name

        def function(data: Any, /, **given: Any) -> Any:
            if unknown := given.keys() - defaults.keys() - set(extras):
                raise TypeError(f"{name} has no parameter {min(unknown)}")
            rng = np.random.default_rng(given.pop("rng", None)) if "rng" in extras else None
            public = given.pop("public") if "public" in extras else None
            return body(CombinedCall(defaults | given, public, rng), data)

        function.__module__ = self._module
        return _with_signature(function, ["_dataset"], dict.fromkeys(extras) | defaults)


def shared_parameters(parts: Sequence[Part]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return the combination's defaults and sweep, and set each part's `names`.

    Parts share a parameter if they agree on its name and values. Otherwise the later one is
    numbered.
    """
    defaults: dict[str, Any] = {}
    sweep: dict[str, list[Any]] = {}
    for number, part in enumerate(parts, 1):
        if number > 1:
            part.names.pop(PREVIOUS, None)
        for name in part.names:
            own, outer = (part.defaults[name], part.mechanism.sweep.get(name)), name
            while outer in defaults and not is_same((defaults[outer], sweep.get(outer)), own):
                outer += f"_{number}"
            part.names[name], defaults[outer] = outer, own[0]
            if own[1] is not None:
                sweep[outer] = own[1]
    return defaults, sweep


def is_same(first: Any, second: Any) -> bool:
    """Tell whether two values are known to be equal."""
    try:
        return first is second or bool(first == second)
    except (TypeError, ValueError):  # Arrays have no one truth value.
        return False


def _with_signature(function: Any, positional: list[str], defaults: Params) -> Callable[..., Any]:
    kind = inspect.Parameter
    function.__signature__ = inspect.Signature(
        [kind(name, kind.POSITIONAL_ONLY) for name in positional]
        + [kind(name, kind.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
    )
    return function
