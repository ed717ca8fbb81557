"""Serializes a setting, so that another process runs the code that this one would.

Files that define mechanisms are pickled by value, as they are now, with their closures and globals.
The user's other modules are sent as source, so that the other process needs no files. It imports
them afresh, and then gives them the plain values that they have here. A global that cannot be
pickled is rebuilt by running its module.
"""

import ast
import functools
import importlib
import importlib.abc
import importlib.util
import io
import marshal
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
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, Self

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
_Cached = type(functools.cache(len))
# These fields only serve to measure a mechanism, and would bring along JAX or the user's records.
_OMITTED_FIELDS: dict[str, Any] = dict.fromkeys(("population", "loss", "dataset", "erm"))
# An address is a module, a global's name, and whether the function under its decorator is meant.
Address = tuple[str, str, bool]

# A worker records the globals that the last setting changed, with their earlier values.
_PATCHED: list[tuple[dict[str, Any], str, Any]] = []


class ModuleSource(NamedTuple):
    """This holds what another process needs to import a module without its file."""

    file: str
    text: bytes
    # Only a package has a search path.
    path: list[str] | None
    package: str | None


class SerializedSetting(NamedTuple):
    """This holds a pickled setting, and the user's modules that it may need."""

    key: str
    sources: dict[str, ModuleSource]
    # These modules do more than define names, so they must run first.
    first: list[str]
    # This is a pickle of the modules' plain values and of the setting.
    content: bytes
    folder: str
    path: list[str]


def serialize_setting(setting: Setting, *, for_other_machines: bool) -> SerializedSetting:
    """Serialize what is needed to run the mechanism, or raise whatever pickling raises."""
    own_file = setting.mechanism.file
    loaded = [
        module
        for name, module in list(sys.modules.items())
        if (file := _file_of(module)) and module.__name__ == name
        if is_user_file(file) or file == own_file
    ]
    sources = {_name_in_worker(m): source for m in loaded if (source := _source_of(m))}
    portable = [module for module in loaded if _name_in_worker(module) in sources]
    by_value = [
        module
        for module in loaded
        if _file_of(module) == own_file or module not in portable or _defines_mechanisms(module)
    ]
    mechanism = replace(setting.mechanism, claim=None, data=setting.domain, public=None, sweep={})
    bare = replace(setting, mechanism=mechanism, params={})
    with _pickling_by_value(by_value):
        try:
            pickler = _Pickler(portable, {}).dumped(bare)
        except Exception:
            try:
                pickler = _Pickler(portable, _addresses_of(portable, functions=False)).dumped(bare)
            except Exception:
                pickler = _Pickler(portable, _addresses_of(portable, functions=True)).dumped(bare)
        names = [_name_in_worker(m) for m in by_value if _name_in_worker(m) in pickler.reached]
        first = [name for name in names if not _only_defines(sources[name])]
        values = pickler.plain_values(skipped=set(names) - set(first) - pickler.imported)
    if for_other_machines:
        sources = _with_late_imports(sources, pickler.reached)
    content = pickle.dumps((values, pickler.file.getvalue()))
    return SerializedSetting(
        uuid.uuid4().hex, sources, first, content, os.getcwd(), list(map(str, sys.path))
    )


def deserialize_setting(serialized: SerializedSetting) -> tuple[Setting, list[str]]:
    """Return the setting, with notes on any set-up that could not be repeated in this process."""
    with suppress(OSError):  # On another machine there may be no such folder.
        os.chdir(serialized.folder)
    _installed_finder().sources |= serialized.sources
    values, setting = pickle.loads(serialized.content)
    while _PATCHED:
        namespace, key, original = _PATCHED.pop()
        namespace[key] = original
    notes = []
    for name in serialized.first:
        try:
            importlib.import_module(name)
        except Exception as error:  # It may need a data file, whose contents came by value.
            values.pop(name, None)
            if not isinstance(error, AuditsAsItLoads):
                file = display_path(serialized.sources[name].file)
                notes.append(
                    f"running {file} again in a worker raised {summary(error).rstrip('.')}, so "
                    "what it sets up after that line was missing there"
                )
    for name, pickled in values.items():
        namespace = vars(importlib.import_module(name))
        for key, value in pickle.loads(pickled).items():
            original = namespace.get(key)
            if not (key in namespace and _is_plain_data(original) and _are_equal(original, value)):
                _PATCHED.append((namespace, key, original))
                namespace[key] = value
    return pickle.loads(setting), notes


class _Pickler(cloudpickle.Pickler):
    """This pickler tracks the user's modules, and refers to unpicklable globals by address."""

    def __init__(self, portable: list[ModuleType], addresses: dict[int, Address]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self._portable, self._addresses = {m.__name__: m for m in portable}, addresses
        # The setting refers to the first set of user modules, and unpickling imports the second.
        self.reached: set[str] = set()
        self.imported: set[str] = set()

    def dumped(self, value: Any) -> Self:
        self.dump(value)
        return self

    def reducer_override(self, value: Any) -> Any:
        module = self._module_of(value)
        if module:
            self.reached.add(_name_in_worker(module))
        if module and module is value:
            self.imported.add(_name_in_worker(value))
            return importlib.import_module, (_name_in_worker(value),)
        if id(value) in self._addresses and not self._can_pickle(value):
            self.reached.add(self._addresses[id(value)][0])
            self.imported.add(self._addresses[id(value)][0])
            return _found_at, self._addresses[id(value)]
        if isinstance(value, Mechanism | Setting):
            return object.__new__, (type(value),), vars(value) | _OMITTED_FIELDS
        if isinstance(value, _Cached) and (module or value.__module__ == "__main__"):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, CodeType):  # cloudpickle would drop its file, which reports name.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)

    def _module_of(self, value: Any) -> ModuleType | None:
        if isinstance(value, ModuleType):
            return self._portable.get(value.__name__)
        is_named = isinstance(value, FunctionType | type | _Cached)
        return self._portable.get(value.__module__) if is_named else None

    def _can_pickle(self, value: Any) -> bool:
        try:
            _Pickler(list(self._portable.values()), {}).dump(value)
        except Exception:
            return False
        return True

    def plain_values(self, skipped: set[str]) -> dict[str, bytes]:
        """Pickle, by module, the globals that a test may have patched since the import."""
        found: dict[str, bytes] = {}
        by_name = {_name_in_worker(module): module for module in self._portable.values()}
        waiting = sorted(self.reached - skipped)
        for name in waiting:
            kept = {}
            for key, value in list(vars(by_name[name]).items()):
                origin = self._module_of(value)
                is_foreign = isinstance(value, FunctionType) and origin is not by_name[name]
                is_patch = is_foreign and (origin or value.__module__ == "__main__")
                is_kept = _is_plain_data(value) or (is_patch and self._can_pickle(value))
                if is_kept and not key.startswith("__"):
                    kept[key] = value
                if origin and _name_in_worker(origin) not in (*waiting, *skipped):
                    waiting.append(_name_in_worker(origin))
            found[name] = _Pickler(list(by_name.values()), {}).dumped(kept).file.getvalue()
        return found


def _addresses_of(portable: list[ModuleType], *, functions: bool) -> dict[int, Address]:
    """Map the ids of globals to addresses at which an import can rebuild them.

    Functions and classes are included only on request, since pickling them by value is preferred.
    """
    found: dict[int, Address] = {}
    for module in portable:
        for name, value in list(vars(module).items()):
            if functions or not isinstance(value, FunctionType | type):
                found.setdefault(id(value), (_name_in_worker(module), name, False))
            if functions and (mechanism := mechanism_of(value)):
                found.setdefault(id(mechanism.function), (_name_in_worker(module), name, True))
    return found


def _found_at(module: str, name: str, is_decorated: bool) -> Any:
    value = getattr(importlib.import_module(module), name)
    return value.__wrapped__ if is_decorated else value


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_plain_data(value: Any, depth: int = 3) -> bool:
    if type(value) in (tuple, list, set, frozenset, dict) and depth:
        items = value.items() if isinstance(value, dict) else value
        return len(value) <= 1000 and all(_is_plain_data(item, depth - 1) for item in items)
    if type(value) is np.ndarray or issubclass(type(value), np.generic):
        return value.size <= 1_000_000 and not value.dtype.hasobject
    return value is None or type(value) in (bool, int, float, str, bytes)


def _defines_mechanisms(module: ModuleType) -> bool:
    """Return whether a module imports the auditor, or was loaded from a path and has no spec."""
    origins = (
        value.__name__ if _file_of(value) else value.__module__
        for value in list(vars(module).values())
        if issubclass(type(value), FunctionType | type) or _file_of(value)
    )
    return module.__spec__ is None or any(str(o).partition(".")[0] == "auditor" for o in origins)


@contextmanager
def _pickling_by_value(modules: list[ModuleType]) -> Iterator[None]:
    added = [m for m in modules if m.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def _are_equal(first: Any, second: Any) -> bool:
    return pickle.dumps(first) == pickle.dumps(second)


def _file_of(module: Any) -> str:
    """Return the path of a module's Python source, or "", without loading a lazy module."""
    is_module = issubclass(type(module), ModuleType)
    file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
    return file if isinstance(file, str) and not file.endswith((".so", ".pyd", ".pyc")) else ""


def _name_in_worker(module: ModuleType) -> str:
    return _MAIN if module.__name__ == "__main__" else module.__name__


def _source_of(module: ModuleType) -> ModuleSource | None:
    """Return a module's source, or None for a notebook or a script with no `__main__` guard."""
    try:
        text = Path(_file_of(module)).read_bytes()
    except OSError:
        return None
    if module.__name__ == "__main__" and not any(map(_is_guard, _statements(text))):
        return None
    path = vars(module).get("__path__")
    return ModuleSource(_file_of(module), text, path and list(path), module.__package__)


def _only_defines(source: ModuleSource) -> bool:
    """Return whether running a module only binds names, rather than, say, configuring a library."""

    def is_definition(statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Assign):
            return not any(isinstance(t, ast.Attribute | ast.Subscript) for t in statement.targets)
        if isinstance(statement, ast.Expr):
            return isinstance(statement.value, ast.Constant)
        return isinstance(statement, (*_DEFINITIONS, ast.AnnAssign)) or _is_guard(statement)

    return all(map(is_definition, _statements(source.text)))


@lru_cache(maxsize=256)
def _statements(text: bytes) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except (SyntaxError, ValueError):  # The file has changed since it was loaded.
        return []


def _is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__ == '__main__'" in ast.unparse(statement.test)


def _with_late_imports(
    sources: dict[str, ModuleSource], importers: Iterable[str]
) -> dict[str, ModuleSource]:
    """Add the user's modules that `importers` import inside functions, and may not have loaded."""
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


def _on_disk(top: str) -> Iterator[tuple[str, ModuleSource]]:
    """Yield the name and source of each of the user's modules under a top-level name."""
    with suppress(ImportError, ValueError, OSError):
        spec = importlib.util.find_spec(top)
        origin = spec.origin if spec and spec.origin and spec.origin.endswith(".py") else None
        if origin and is_user_file(origin) and not origin.endswith("__init__.py"):
            yield top, ModuleSource(origin, Path(origin).read_bytes(), None, "")
        folders = (spec and spec.submodule_search_locations) or []
        for folder in map(Path, filter(is_user_file, folders)):
            for file in folder.rglob("*.py") if top != "auditor" else ():
                is_package, parts = file.stem == "__init__", file.relative_to(folder).parts[:-1]
                package, path = ".".join((top, *parts)), [str(file.parent)] if is_package else None
                name = package if is_package else f"{package}.{file.stem}"
                yield name, ModuleSource(str(file), file.read_bytes(), path, package)


class _SourceFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """This finder imports the user's modules from the sources that came with a setting."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}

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
    """This finder supplies a package that has no __init__.py, and so no source of its own."""

    def __init__(self, finder: _SourceFinder) -> None:
        self._finder = finder

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        is_parent = any(known.startswith(f"{name}.") for known in self._finder.sources)
        return ModuleSpec(name, None, is_package=True) if is_parent else None


@lru_cache(maxsize=1)
def _installed_finder() -> _SourceFinder:
    finder = _SourceFinder()
    sys.meta_path[:] = [finder, *sys.meta_path, _EmptyPackages(finder)]
    return finder
