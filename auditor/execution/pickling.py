"""Pickles what belongs to the user's modules, and notes which of them it came from."""

import functools
import importlib
import io
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from auditor.execution.modules import name_abroad
from auditor.spec.cases import Setting
from auditor.spec.mechanism import Mechanism, mechanism_of

_Cached = type(functools.cache(len))
# These only measure a mechanism, and would bring JAX or the user's own records along.
_LEFT_BEHIND: dict[str, Any] = dict.fromkeys(("population", "loss", "dataset", "erm"))
# A module, one of its globals, and whether what is meant is the function under its decorator.
Address = tuple[str, str, bool]


def addresses_of(portable: list[ModuleType], *, functions: bool) -> dict[int, Address]:
    """Of the globals that could be made again. A function goes by value for as long as it can."""
    found: dict[int, Address] = {}
    for module in portable:
        for name, value in list(vars(module).items()):
            if functions or not isinstance(value, FunctionType | type):
                found.setdefault(id(value), (name_abroad(module), name, False))
            if functions and (mechanism := mechanism_of(value)):
                found.setdefault(id(mechanism.function), (name_abroad(module), name, True))
    return found


def _found_at(module: str, name: str, is_decorated: bool) -> Any:
    value = getattr(importlib.import_module(module), name)
    return value.__wrapped__ if is_decorated else value


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def is_plain(value: Any, depth: int = 3) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict) and depth:
        items = value.items() if isinstance(value, dict) else value
        return len(value) <= 1000 and all(is_plain(item, depth - 1) for item in items)
    if type(value) is np.ndarray or issubclass(type(value), np.generic):
        return value.size <= 1_000_000 and not value.dtype.hasobject
    return value is None or type(value) in (bool, int, float, str, bytes)


class Pickler(cloudpickle.Pickler):
    def __init__(self, portable: list[ModuleType], addresses: dict[int, Address]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self._portable, self._addresses = {m.__name__: m for m in portable}, addresses
        # The user's modules that the setting refers to, and those that unpickling it imports.
        self.reached: set[str] = set()
        self.imported: set[str] = set()

    def packing(self, value: Any) -> "Pickler":
        self.dump(value)
        return self

    def reducer_override(self, value: Any) -> Any:
        home = self._home_of(value)
        if home:
            self.reached.add(name_abroad(home))
        if home and home is value:
            self.imported.add(name_abroad(value))
            return importlib.import_module, (name_abroad(value),)
        if id(value) in self._addresses and not self._can_pickle(value):
            self.reached.add(self._addresses[id(value)][0])
            self.imported.add(self._addresses[id(value)][0])
            return _found_at, self._addresses[id(value)]
        if isinstance(value, Mechanism | Setting):
            return object.__new__, (type(value),), vars(value) | _LEFT_BEHIND
        if isinstance(value, _Cached) and (home or value.__module__ == "__main__"):
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)

    def _home_of(self, value: Any) -> ModuleType | None:
        if isinstance(value, ModuleType):
            return self._portable.get(value.__name__)
        is_named = isinstance(value, FunctionType | type | _Cached)
        return self._portable.get(value.__module__) if is_named else None

    def _can_pickle(self, value: Any) -> bool:
        try:
            Pickler(list(self._portable.values()), {}).dump(value)
        except Exception:
            return False
        return True

    def plain_values(self, skipped: set[str]) -> dict[str, bytes]:
        """By module: what a test may have patched since it was imported."""
        found: dict[str, bytes] = {}
        by_name = {name_abroad(module): module for module in self._portable.values()}
        waiting = sorted(self.reached - skipped)
        for name in waiting:
            kept = {}
            for key, value in list(vars(by_name[name]).items()):
                home = self._home_of(value)
                is_foreign = isinstance(value, FunctionType) and home is not by_name[name]
                is_patch = is_foreign and (home or value.__module__ == "__main__")
                is_kept = is_plain(value) or (is_patch and self._can_pickle(value))
                if is_kept and not key.startswith("__"):
                    kept[key] = value
                if home and name_abroad(home) not in (*waiting, *skipped):
                    waiting.append(name_abroad(home))
            found[name] = Pickler(list(by_name.values()), {}).packing(kept).file.getvalue()
        return found
