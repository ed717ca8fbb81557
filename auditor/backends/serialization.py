"""Packs a setting, so that another process runs the code that this one would.

Files that state mechanisms travel by value, as they are now, with their closures and globals. The
user's other modules are imported afresh, and then given the plain values that they have here. A
global that cannot be pickled is made again, by running its module.

The user's modules as source, so that another process can import them with no file.
"""

import ast
import functools
import importlib
import importlib.abc
import importlib.util
import io
import os
import pickle
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from auditor.backends.messages import AuditsAsItLoads
from auditor.errors import display_path, is_user_file, summary
from auditor.spec.cases import Setting
from auditor.spec.loading import run_statements
from auditor.spec.mechanism import Mechanism, mechanism_of

# Under another name, a script skips what stands under `if __name__ == "__main__":`.
_MAIN = "_dpaudit_main"
_DEFINITIONS = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


class Source(NamedTuple):
    file: str
    text: bytes
    # The folders of a package.
    path: list[str] | None
    package: str | None


def file_of(module: Any) -> str:
    """Empty unless it is Python source. A lazy module is not woken."""
    is_module = issubclass(type(module), ModuleType)
    file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
    return file if isinstance(file, str) and not file.endswith((".so", ".pyd", ".pyc")) else ""


def name_abroad(module: ModuleType) -> str:
    return _MAIN if module.__name__ == "__main__" else module.__name__


def source_of(module: ModuleType) -> Source | None:
    """None unless it can be run again: a notebook cannot, nor a script that has no guard."""
    try:
        text = Path(file_of(module)).read_bytes()
    except OSError:
        return None
    if module.__name__ == "__main__" and not any(map(_is_guard, _statements(text))):
        return None
    path = vars(module).get("__path__")
    return Source(file_of(module), text, path and list(path), module.__package__)


def only_defines(source: Source) -> bool:
    """Whether running it does nothing but bind names, unlike a call that configures a library."""

    def is_plain(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Assign):
            return not any(isinstance(t, ast.Attribute | ast.Subscript) for t in statement.targets)
        if isinstance(statement, ast.Expr):
            return isinstance(statement.value, ast.Constant)
        return isinstance(statement, (*_DEFINITIONS, ast.AnnAssign)) or _is_guard(statement)

    return all(map(is_plain, _statements(source.text)))


@lru_cache(maxsize=256)
def _statements(text: bytes) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except (SyntaxError, ValueError):  # The file has changed since it was loaded.
        return []


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__ == '__main__'" in ast.unparse(statement.test)


def with_late_imports(sources: dict[str, Source], importers: Iterable[str]) -> dict[str, Source]:
    """And the user's modules that these import inside functions, which may not be loaded yet."""
    found, waiting = dict(sources), [name for name in importers if name in sources]
    tried: set[str] = set()
    while waiting:
        for top in set(_imported_by(found[waiting.pop()].text)) - tried:
            tried.add(top)
            for name, source in _on_disk(top):
                found.setdefault(name, source)
                waiting.append(name)
    return found


@lru_cache(maxsize=256)
def _imported_by(text: bytes) -> list[str]:
    nodes = [node for statement in _statements(text) for node in ast.walk(statement)]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [n.module for n in nodes if isinstance(n, ast.ImportFrom) and n.module and not n.level]
    return [name.partition(".")[0] for name in names]


def _on_disk(top: str) -> Iterator[tuple[str, Source]]:
    with suppress(ImportError, ValueError, OSError):
        spec = importlib.util.find_spec(top)
        origin = spec.origin if spec and spec.origin and spec.origin.endswith(".py") else None
        if origin and is_user_file(origin) and not origin.endswith("__init__.py"):
            yield top, Source(origin, Path(origin).read_bytes(), None, "")
        for folder in map(
            Path, filter(is_user_file, (spec and spec.submodule_search_locations) or [])
        ):
            for file in folder.rglob("*.py") if top != "auditor" else ():
                is_package, parts = file.stem == "__init__", file.relative_to(folder).parts[:-1]
                package, path = ".".join((top, *parts)), [str(file.parent)] if is_package else None
                name = package if is_package else f"{package}.{file.stem}"
                yield name, Source(str(file), file.read_bytes(), path, package)


class SourceFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if name not in self.sources:
            return None
        source = self.sources[name]
        spec = ModuleSpec(name, self, origin=source.file)
        spec.submodule_search_locations, spec.has_location = source.path, True
        return spec

    def exec_module(self, module: ModuleType) -> None:
        source = self.sources[module.__name__]
        if module.__name__ == _MAIN:
            module.__package__, module.__spec__ = source.package, None
        run_statements(source.text, source.file, vars(module))


class _EmptyPackages(importlib.abc.MetaPathFinder):
    """For a folder with no __init__.py, which has no source of its own."""

    def __init__(self, finder: SourceFinder) -> None:
        self._finder = finder

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        is_parent = any(known.startswith(f"{name}.") for known in self._finder.sources)
        return ModuleSpec(name, None, is_package=True) if is_parent else None


@lru_cache(maxsize=1)
def installed_finder() -> SourceFinder:
    finder = SourceFinder()
    sys.meta_path[:] = [finder, *sys.meta_path, _EmptyPackages(finder)]
    return finder


_Cached = type(functools.cache(len))
# These only measure a mechanism, and would bring JAX or the user's own records along.
_LEFT_BEHIND: dict[str, Any] = dict.fromkeys(("population", "loss", "dataset", "erm"))
# A module, one of its globals, and whether what is meant is the function under its decorator.
Address = tuple[str, str, bool]

# In a worker: the globals that the last parcel changed, with their earlier values.
_PATCHED: list[tuple[dict[str, Any], str, Any]] = []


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


class Parcel(NamedTuple):
    key: str
    sources: dict[str, Source]
    # Modules that do more than define things, and so must run first.
    first: list[str]
    # The plain values of modules, and the setting.
    content: bytes
    folder: str
    path: list[str]


def packed(setting: Setting, *, for_other_machines: bool) -> Parcel:
    """Raises whatever pickling does."""
    own_file = setting.mechanism.file
    loaded = [
        module
        for name, module in list(sys.modules.items())
        if (file := file_of(module)) and module.__name__ == name
        if is_user_file(file) or file == own_file
    ]
    sources = {name_abroad(m): source for m in loaded if (source := source_of(m))}
    portable = [module for module in loaded if name_abroad(module) in sources]
    homes = [
        module
        for module in loaded
        if file_of(module) == own_file or module not in portable or _states_mechanisms(module)
    ]
    mechanism = replace(setting.mechanism, claim=None, data=setting.domain, public=None, sweep={})
    bare = replace(setting, mechanism=mechanism, params={})
    with _by_value(homes):
        try:
            pickler = Pickler(portable, {}).packing(bare)
        except Exception:
            try:
                pickler = Pickler(portable, addresses_of(portable, functions=False)).packing(bare)
            except Exception:
                pickler = Pickler(portable, addresses_of(portable, functions=True)).packing(bare)
        names = [name_abroad(m) for m in homes if name_abroad(m) in pickler.reached]
        first = [name for name in names if not only_defines(sources[name])]
        values = pickler.plain_values(skipped=set(names) - set(first) - pickler.imported)
    if for_other_machines:
        sources = with_late_imports(sources, pickler.reached)
    content = pickle.dumps((values, pickler.file.getvalue()))
    return Parcel(uuid.uuid4().hex, sources, first, content, os.getcwd(), list(map(str, sys.path)))


def unpacked(parcel: Parcel) -> tuple[Setting, list[str]]:
    """With notes on set-up that could not be repeated."""
    with suppress(OSError):  # On another machine there may be no such folder.
        os.chdir(parcel.folder)
    installed_finder().sources |= parcel.sources
    values, setting = pickle.loads(parcel.content)
    while _PATCHED:
        namespace, key, original = _PATCHED.pop()
        namespace[key] = original
    notes = []
    for name in parcel.first:
        try:
            importlib.import_module(name)
        except Exception as error:  # It may need a data file, whose contents came by value.
            values.pop(name, None)
            file = display_path(parcel.sources[name].file)
            notes += [
                f"running {file} again in a worker raised {summary(error).rstrip('.')}, so what it "
                "sets up after that line was missing there"
            ] * (not isinstance(error, AuditsAsItLoads))
    for name, pickled in values.items():
        namespace = vars(importlib.import_module(name))
        for key, value in pickle.loads(pickled).items():
            original = namespace.get(key)
            if not (key in namespace and is_plain(original) and _are_equal(original, value)):
                _PATCHED.append((namespace, key, original))
                namespace[key] = value
    return pickle.loads(setting), notes


def _states_mechanisms(module: ModuleType) -> bool:
    """By whether it imports the auditor. A file that a command loaded has no name to go by."""
    origins = (
        value.__name__ if file_of(value) else value.__module__
        for value in list(vars(module).values())
        if issubclass(type(value), FunctionType | type) or file_of(value)
    )
    return module.__spec__ is None or any(str(o).partition(".")[0] == "auditor" for o in origins)


@contextmanager
def _by_value(homes: list[ModuleType]) -> Iterator[None]:
    added = [m for m in homes if m.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def _are_equal(first: Any, second: Any) -> bool:
    return pickle.dumps(first) == pickle.dumps(second)
