"""Builds one mechanism around its parts."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from auditor.combinators.parts import Params, Part, shared_parameters
from auditor.errors import AuditError
from auditor.spec.claims import Promise
from auditor.spec.datasets import joined, map_columns
from auditor.spec.domain import Domain
from auditor.spec.mechanism import marked
from auditor.spec.parameters import REQUIRED, arguments_of, require_known
from auditor.spec.table import Table


class Run:
    """One call of the whole, which runs its parts."""

    def __init__(self, params: Params, public: Any, rng: np.random.Generator | None) -> None:
        self.params, self.rng, self._public = params, rng, public
        if rng is None:
            from auditor.combinators.models import Joint  # Importing the auditor imports no JAX.

            self.joint = Joint()

    def draw(
        self, part: Part, data: Any, scope: str, why_alone: str | None = None, **given: Any
    ) -> Any:
        setting = part.setting({**self.params, **given})
        dataset = data if part.mechanism.public is None else joined(data, self._public)
        if self.rng is None:
            return self.joint.draw(setting, dataset, scope, why_alone)
        if not part.mechanism.is_black_box:
            from auditor.combinators.models import seeded

            return seeded(setting, dataset, self.rng)
        drawn = [
            setting.call(map_columns(np.copy, dataset), self.rng) for _ in range(setting.draws)
        ]
        return drawn if setting.draws > 1 else drawn[0]


class Whole:
    """What it does not change, it takes from its first part."""

    def __init__(self, operation: str, functions: Sequence[Any]) -> None:
        self._operation, caller = operation, inspect.stack(0)[2]
        self._file, self._line = caller.filename, caller.lineno
        self._module = caller.frame.f_globals.get("__name__", __name__)
        self.parts = [Part(function, operation) for function in functions]
        self.name = f"{operation}({', '.join(part.mechanism.name for part in self.parts)})"
        self._defaults, self._sweep = shared_parameters(self.parts)

    def parameter(self, name: str, value: Any) -> Callable[[Params], Any]:
        """A number becomes a parameter of this name. A function may ask for parameters."""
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

    def built(
        self,
        body: Callable[[Run, Any], Any] | None,
        *,
        domain: Callable[[Params], Domain],
        theorem: Callable[[Params], Sequence[Promise | None]],
        advice: str = "",
        claim: Any,
        **changes: Any,
    ) -> Callable[..., Any]:
        """Without a `body`, the first part's function is the whole's."""
        first = self.parts[0].mechanism
        if claim is None and all(part.mechanism.claim is not None for part in self.parts):
            claim = self._of_parameters(lambda params: self._proven(theorem(params), advice))
        owner = next((part for part in self.parts if part.mechanism.public is not None), None)
        public = None if owner is None else self._of_parameters(owner.public)
        if body is not None:
            is_black_box = any(part.mechanism.is_black_box for part in self.parts)
            function = self._function(body, ["public"] * bool(owner) + ["rng"] * is_black_box)
            changes |= {"function": function, "is_black_box": is_black_box}
            changes |= {"draws": 1, "release": None}
        tables: dict[str, Any] = {
            name: table._from(Path(first.file).parent)
            for name in ("population", "dataset")
            if isinstance(table := getattr(first, name), Table)
        }
        domain(self._defaults)  # So that a mistake is reported at the line that made it.
        whole = replace(
            first,
            name=self.name,
            file=self._file,
            line=self._line,
            data=self._of_parameters(domain),
            public=public,
            claim=claim,
            sweep=self._sweep,
            **tables | changes,
        )
        result = marked(whole)
        result.__name__, result.__module__ = self.name, self._module
        return result

    def _proven(self, claims: Sequence[Promise | None], advice: str) -> list[Promise]:
        if not any(claims):
            raise AuditError(
                f"no theorem gives {self.name} a claim. {advice}Give {self._operation} one with "
                "claim=, or measure it with `dpaudit compare`."
            )
        return list(filter(None, claims))

    def _of_parameters(self, function: Callable[[Params], Any]) -> Callable[..., Any]:
        return _signed(lambda **params: function(params), [], self._defaults)

    def _function(self, body: Callable[[Run, Any], Any], extras: list[str]) -> Callable[..., Any]:
        defaults, name = self._defaults, self.name

        def function(data: Any, /, **given: Any) -> Any:
            if unknown := given.keys() - defaults.keys() - set(extras):
                raise TypeError(f"{name} has no parameter {min(unknown)}")
            rng = np.random.default_rng(given.pop("rng", None)) if "rng" in extras else None
            public = given.pop("public") if "public" in extras else None
            return body(Run(defaults | given, public, rng), data)

        function.__module__ = self._module
        return _signed(function, ["_dataset"], dict.fromkeys(extras) | defaults)


def _signed(function: Any, positional: list[str], defaults: Params) -> Callable[..., Any]:
    kind = inspect.Parameter
    function.__signature__ = inspect.Signature(
        [kind(name, kind.POSITIONAL_ONLY) for name in positional]
        + [kind(name, kind.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
    )
    return function
