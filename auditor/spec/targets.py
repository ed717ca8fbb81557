"""Names a mechanism so that it can be loaded again, and finds it from a stored report."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType, ModuleType

from auditor.errors import AuditError, display_path
from auditor.spec.loading import allow_imports_from, load
from auditor.spec.mechanism import Mechanism, mechanism_of


def target_of(mechanism: Mechanism) -> str | None:
    """FILE::NAME, or None if no module holds it, as when it was defined inside a function."""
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
    return next((folder / file for folder in folders if os.path.isfile(folder / file)), None)


def load_target(target: str, folders: Sequence[Path], file: str = "") -> Mechanism:
    """A relative path is looked for in each folder. `file` is where the module was last seen."""
    source, _, name = target.rpartition("::") if "::" in target else (target, "", "")
    if source.endswith(".py") or not all(part.isidentifier() for part in source.split(".")):
        path = found_in(folders, source)
        if path is None:
            raise AuditError(
                "no such file. Run this from the folder that the path starts in.", source
            )
        source = display_path(os.path.abspath(path))
    else:
        _allow_import(source, folders, file)
    found = load(f"{source}::{name}")
    if len(found) > 1 and not name:
        raise AuditError(
            f"this holds {len(found)} mechanisms. Name one, as in {source}::{found[0].name}.",
            source,
        )
    return found[0]


def _allow_import(module: str, folders: Sequence[Path], file: str) -> None:
    """Last on the path, so that an installed copy wins, as it does in the user's own programs."""
    relative, seen = module.replace(".", os.sep) + ".py", found_in(folders, file)
    for path in filter(None, (seen, found_in(folders, relative))):
        if str(path).endswith(os.sep + relative):
            root = os.path.abspath(str(path).removesuffix(relative))
            allow_imports_from(root)
