"""Finds the mechanisms that `FILE[::NAME]` names: in a file, a folder or a dotted module."""

import dataclasses
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from auditor.errors import AuditError, blame, did_you_mean, display_path
from auditor.spec.mechanism import Mechanism, mechanism_of

_IMPORTS_AUDITOR = re.compile(rb"^\s*(from|import)\s+auditor\b", re.MULTILINE)


def load(target: str) -> list[Mechanism]:
    source, _, name = target.partition("::")
    modules = list(_modules(source))
    found = [mechanism for module in modules for mechanism in _mechanisms(module)]
    if not found or name:
        found += [m for module in modules for m in _mechanisms(module, imported=True)]
    if not found:
        raise AuditError(
            "no mechanism here. Decorate a function with @mechanism(claim=..., data=...); "
            "`dpaudit init` writes an example.",
            source,
        )
    named = [mechanism for mechanism in found if name in ("", mechanism.name)]
    if not named:
        choices = ", ".join(dict.fromkeys(mechanism.name for mechanism in found))
        raise AuditError(f"no mechanism is named {name}. Choose from: {choices}.", source)
    return list({(m.file, m.line, m.name): m for m in named}.values())


def _mechanisms(module: ModuleType, *, imported: bool = False) -> Iterator[Mechanism]:
    """Those that a module defines, or else those that it imports, by their names in it."""
    for name, value in vars(module).items():
        if mechanism := mechanism_of(value):
            home = sys.modules.get(value.__module__, module)
            if imported == (home is not module and vars(home).get(value.__name__) is value):
                yield dataclasses.replace(mechanism, name=name)


def _modules(source: str) -> Iterator[ModuleType]:
    path = Path(source)
    if path.is_dir():
        yield from map(_run_file, _files_under(path))
    elif path.exists():
        yield _run_file(path)
    elif path.suffix != ".py" and all(part.isidentifier() for part in source.split(".")):
        module = _import(source)
        yield module
        contents = pkgutil.iter_modules(getattr(module, "__path__", []))
        for inner in sorted(contents, key=lambda inner: inner.ispkg):
            if not inner.name.startswith("_"):
                yield from _modules(f"{source}.{inner.name}")
    else:
        raise _not_found(source)


def _files_under(folder: Path) -> Iterator[Path]:
    """Importing runs a file, so only those that import the auditor are taken."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "_")) or (entry / "pyvenv.cfg").exists():
            continue
        if entry.is_dir() and not entry.is_symlink():
            yield from _files_under(entry)
        elif entry.suffix == ".py" and _IMPORTS_AUDITOR.search(_read(entry)):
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
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise blame(error, str(path), "loading the file") from error
    return module


def _import(name: str) -> ModuleType:
    allow_imports_from(Path.cwd())
    try:
        return importlib.import_module(name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise _not_found(name) from error
        raise blame(error, name, "importing the module") from error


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
