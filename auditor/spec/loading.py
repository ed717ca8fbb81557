"""Load the mechanisms that a target `FILE[::NAME]` names, in a file, a folder or a module.

Source is run one statement at a time, so that one bad definition does not stop the others from
loading. `target_of` gives the target that loads a mechanism again.
"""

import __future__

import ast
import dataclasses
import importlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from auditor.errors import (
    UNBOUND,
    AuditError,
    Failure,
    OnFailure,
    blame,
    cause_of_unbound,
    contained,
    did_you_mean,
    display_path,
    location,
    stop,
)
from auditor.spec.mechanism import Mechanism, mechanism_of

# A module keeps its failures, and the names that later statements lacked, in these globals.
_FAILURES, _NEEDED = "__dpaudit_failures__", "__dpaudit_needed__"
_IMPORTS_AUDITOR = re.compile(rb"^\s*(from|import)\s+auditor\b", re.MULTILINE)


def load(target: str, on_failure: OnFailure = stop) -> list[Mechanism]:
    """Return the mechanisms that a target names.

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


def load_target(target: str, folders: Sequence[Path], file: str = "") -> Mechanism:
    """Load one mechanism, looking for a relative path in each of the folders.

    `file` is where a dotted module was last seen, which helps to import it.
    """
    source, _, name = target.rpartition("::") if "::" in target else (target, "", "")
    if source.endswith(".py") or not all(part.isidentifier() for part in source.split(".")):
        path = found_in(folders, source)
        if path is None:
            raise AuditError(
                "no such file. Run this from the folder that the path starts in.", source
            )
        source = display_path(os.path.abspath(path))
    else:
        _allow_import_of(source, folders, file)
    found = load(f"{source}::{name}")
    if len(found) > 1 and not name:
        raise AuditError(
            f"this holds {len(found)} mechanisms. Name one, as in {source}::{found[0].name}.",
            source,
        )
    return found[0]


def target_of(mechanism: Mechanism) -> str | None:
    """Return FILE::NAME, or None if no module holds the mechanism, as when it is a local."""
    modules = [m for m in reversed([*sys.modules.values()]) if isinstance(m, ModuleType)]
    for module in sorted(modules, key=lambda m: vars(m).get("__file__") != mechanism.file):
        members, file = vars(module), vars(module).get("__file__")
        if not isinstance(file, str):
            continue
        is_library = file != mechanism.file and file.startswith((sys.prefix, sys.base_prefix))
        functions = (name for name, member in members.items() if type(member) is FunctionType)
        for name in [mechanism.name, *([] if is_library else functions)]:
            found = mechanism_of(members.get(name))
            if found and all(
                getattr(found, field) is getattr(mechanism, field)
                for field in ("function", "data", "claim")
            ):
                # A module of a package may need its relative imports.
                is_dotted = members.get("__package__") and module.__name__ != "__main__"
                return f"{module.__name__ if is_dotted else display_path(file)}::{name}"
    return None


def found_in(folders: Sequence[Path], file: str) -> Path | None:
    """Return the file's path in the first of the folders that has it, or else None."""
    return next((folder / file for folder in folders if os.path.isfile(folder / file)), None)


def _mechanisms(module: ModuleType, *, imported: bool = False) -> Iterator[Mechanism]:
    """Yield the mechanisms that a module defines, or that it imports, under their names in it."""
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
    # The module gets a unique name, so that a file called numpy.py does not replace the library.
    module = ModuleType(f"_dpaudit_{len(sys.modules)}_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    _allow_imports_from(path.parent)
    try:
        run_statements(source, str(path), vars(module))
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        raise blame(error, str(path), "loading the file") from error
    return module


def _import(name: str) -> ModuleType:
    _allow_imports_from(Path.cwd())
    try:
        return _import_by_statements(name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise _not_found(name) from error
        raise blame(error, name, "importing the module") from error


def _import_by_statements(name: str) -> ModuleType:
    """Import a module, and run its source by statements unless Python has imported it already."""
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    # find_spec imports the parent package, which may itself import this module.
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


def _allow_imports_from(folder: Path | str) -> None:
    # The folder goes last, so that a neighbouring file cannot shadow a library.
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _allow_import_of(module: str, folders: Sequence[Path], file: str) -> None:
    """Put the module's root folder last on the path, so that an installed copy comes first."""
    relative, seen = module.replace(".", os.sep) + ".py", found_in(folders, file)
    for path in filter(None, (seen, found_in(folders, relative))):
        if str(path).endswith(os.sep + relative):
            root = os.path.abspath(str(path).removesuffix(relative))
            _allow_imports_from(root)


def _not_found(source: str) -> AuditError:
    advice = did_you_mean(source, map(str, Path(source).parent.glob("*.py"))) or (
        " Check the path; `dpaudit list` shows the bundled mechanisms, and `dpaudit init` writes a "
        "new one."
    )
    return AuditError(f"no such file, folder or module.{advice}", source)


def run_statements(source: bytes, file: str, namespace: dict[str, Any]) -> None:
    """Run a module as Python would, but continue past a definition that fails.

    The names that it should have bound are left unbound, so whatever needs them fails in turn, and
    for the same reason. Any other failure is raised: it may have left something half set up, and a
    correct mechanism could then look wrong.
    """
    # Some syntax errors show only when the whole file is compiled, and then nothing must run.
    whole = compile(source, file, "exec", dont_inherit=True)
    flags = whole.co_flags & __future__.annotations.compiler_flag
    for statement in _statements(ast.parse(source, file)):
        code = compile(ast.Module([statement], []), file, "exec", flags, dont_inherit=True)
        try:
            exec(code, namespace)
        except Exception as error:
            names, is_decorated = _names_defined(statement), isinstance(statement, ast.FunctionDef)
            cause = cause_of_unbound(error)
            if not (names and (is_decorated or cause or isinstance(error, AuditError))):
                raise
            blamed = blame(error, file, "loading the file")
            where = location(file, getattr(statement, "decorator_list", [statement])[0].lineno)
            if cause and isinstance(error, NameError):
                namespace.setdefault(_NEEDED, set()).add(error.name)
            for name in names:
                namespace.pop(name, None)  # An earlier value must not stand in for it.
                namespace.setdefault(UNBOUND, {})[name] = blamed
                namespace.setdefault(_FAILURES, []).append(
                    (Failure(name, blamed, where), is_decorated)
                )


def failures_in(namespace: dict[str, Any], name: str = "") -> list[Failure]:
    """Return the definitions that failed, or only those of this name.

    A failed assignment, such as that of a shared domain, is left out if a later definition needed
    it, since that definition reports the same error.
    """
    recorded: list[tuple[Failure, bool]] = namespace.get(_FAILURES, [])
    if name:
        return [failure for failure, _ in recorded if failure.name == name]
    needed = namespace.get(_NEEDED, ())
    return [each for each, is_decorated in recorded if is_decorated or each.name not in needed]


def _statements(module: ast.Module) -> Iterator[ast.stmt]:
    """Yield the statements, except later bare constants, which would each become the docstring."""
    for place, statement in enumerate(module.body):
        is_bare = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if not (place and is_bare):
            yield statement


def _names_defined(statement: ast.stmt) -> list[str]:
    """Return the names that a decorated function or a plain assignment binds, or else none."""
    if isinstance(statement, ast.FunctionDef):
        return [statement.name] if statement.decorator_list else []
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    nodes = [node for target in targets for node in ast.walk(target)]
    if any(isinstance(node, ast.Attribute | ast.Subscript) for node in nodes):
        return []
    return [node.id for node in nodes if isinstance(node, ast.Name)]
