"""Finds the mechanisms that `FILE[::NAME]` names: in a file, a folder or a dotted module."""

import dataclasses
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from auditor.errors import (
    AuditError,
    Failure,
    OnFailure,
    blame,
    contained,
    did_you_mean,
    display_path,
    stop,
)
from auditor.spec.mechanism import Mechanism, mechanism_of
from auditor.spec.statements import failures_in, run_statements

_IMPORTS_AUDITOR = re.compile(rb"^\s*(from|import)\s+auditor\b", re.MULTILINE)


def load(target: str, on_failure: OnFailure = stop) -> list[Mechanism]:
    """The mechanisms that a target names.

    `on_failure` gets each one whose definition failed, and each file that cannot be loaded. A
    target that names nothing is always an error.
    """
    source, _, name = target.partition("::")
    failures: list[Failure] = []
    modules = list(_modules(source, failures.append))
    failures += [failure for module in modules for failure in failures_in(vars(module), name)]
    found = [mechanism for module in modules for mechanism in _mechanisms(module)]
    if not (found or failures) or name:
        found += [m for module in modules for m in _mechanisms(module, imported=True)]
    named = [mechanism for mechanism in found if name in ("", mechanism.name)]
    if not (named or failures):
        broken = [failure.name for module in modules for failure in failures_in(vars(module))]
        choices = ", ".join(dict.fromkeys([mechanism.name for mechanism in found] + broken))
        raise AuditError(
            f"no mechanism is named {name}. Choose from: {choices}."
            if choices
            else "no mechanism here. Decorate a function with @mechanism(claim=..., data=...); "
            "`dpaudit init` writes an example.",
            source,
        )
    for failure in failures:
        on_failure(failure)
    return list({(m.file, m.line, m.name): m for m in named}.values())


def _mechanisms(module: ModuleType, *, imported: bool = False) -> Iterator[Mechanism]:
    """Those that a module defines, or else those that it imports, by their names in it."""
    for name, value in vars(module).items():
        if mechanism := mechanism_of(value):
            home = sys.modules.get(value.__module__, module)
            if imported == (home is not module and vars(home).get(value.__name__) is value):
                yield dataclasses.replace(mechanism, name=name)


def _modules(source: str, on_failure: OnFailure) -> Iterator[ModuleType]:
    path = Path(source)
    if path.exists():
        for file in _files_under(path) if path.is_dir() else [path]:
            with contained(display_path(file), None, on_failure):
                if file is path or _IMPORTS_AUDITOR.search(_read(file)):  # Loading a file runs it.
                    yield _run_file(file)
    elif path.suffix != ".py" and all(part.isidentifier() for part in source.split(".")):
        yield from _with_submodules(_import(source), source, on_failure)
    else:
        raise _not_found(source)


def _with_submodules(module: ModuleType, name: str, on_failure: OnFailure) -> Iterator[ModuleType]:
    yield module
    contents = pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}.")
    for inner in sorted(contents, key=lambda inner: inner.ispkg):
        if not inner.name.startswith(f"{name}._"):
            with contained(inner.name, None, on_failure):
                yield from _with_submodules(_import(inner.name), inner.name, on_failure)


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "_")) or (entry / "pyvenv.cfg").exists():
            continue
        if entry.is_dir() and not entry.is_symlink():
            yield from _files_under(entry)
        elif entry.suffix == ".py":
            yield entry


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise AuditError(f"cannot be read: {error.strerror}.", display_path(path)) from error


def _run_file(path: Path) -> ModuleType:
    path = Path(os.path.abspath(path))
    source = _read(path)
    if b"\0" in source:
        raise AuditError("this is not UTF-8 text. Save it as UTF-8.", display_path(path))
    # A name of its own, so that a file called numpy.py does not replace the library.
    module = ModuleType(f"_dpaudit_{len(sys.modules)}_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    allow_imports_from(path.parent)
    try:
        run_statements(source, str(path), vars(module))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise blame(error, str(path), "loading the file") from error
    return module


def _import(name: str) -> ModuleType:
    allow_imports_from(Path.cwd())
    try:
        return _imported(name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise _not_found(name) from error
        raise blame(error, name, "importing the module") from error


def _imported(name: str) -> ModuleType:
    """Import a module, and run its source by statements unless Python has imported it already."""
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    # Finding it imports its package, which may import it.
    if name in sys.modules or not (spec and isinstance(spec.loader, SourceFileLoader)):
        return importlib.import_module(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        run_statements(spec.loader.get_data(spec.loader.path), spec.loader.path, vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    package, _, last = name.rpartition(".")
    if package:
        setattr(sys.modules[package], last, sys.modules[name])
    return sys.modules[name]


def allow_imports_from(folder: Path | str) -> None:
    # Last, so that a neighbouring file cannot stand in for a library.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _not_found(source: str) -> AuditError:
    advice = did_you_mean(source, map(str, Path(source).parent.glob("*.py"))) or (
        " Check the path; `dpaudit list` shows the bundled mechanisms, and `dpaudit init` writes a "
        "new one."
    )
    return AuditError(f"no such file, folder or module.{advice}", source)
