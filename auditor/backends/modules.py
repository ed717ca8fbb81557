"""The user's modules as source, so that another process can import them with no file."""

import ast
import importlib.abc
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from auditor.errors import is_user_file
from auditor.spec.statements import run_statements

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
