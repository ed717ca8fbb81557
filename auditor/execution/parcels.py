"""Packs a setting, so that another process runs the code that this one would.

Files that state mechanisms travel by value, as they are now, with their closures and globals. The
user's other modules are imported afresh, and then given the plain values that they have here. A
global that cannot be pickled is made again, by running its module.
"""

import importlib
import os
import pickle
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from auditor.errors import display_path, is_user_file, summary
from auditor.execution import modules
from auditor.execution.messages import AuditsAsItLoads
from auditor.execution.modules import Source, file_of, name_abroad
from auditor.execution.pickling import Pickler, addresses_of, is_plain
from auditor.spec.cases import Setting

# In a worker: the globals that the last parcel changed, with their earlier values.
_PATCHED: list[tuple[dict[str, Any], str, Any]] = []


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
    sources = {name_abroad(m): source for m in loaded if (source := modules.source_of(m))}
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
        first = [name for name in names if not modules.only_defines(sources[name])]
        values = pickler.plain_values(skipped=set(names) - set(first) - pickler.imported)
    if for_other_machines:
        sources = modules.with_late_imports(sources, pickler.reached)
    content = pickle.dumps((values, pickler.file.getvalue()))
    return Parcel(uuid.uuid4().hex, sources, first, content, os.getcwd(), list(map(str, sys.path)))


def unpacked(parcel: Parcel) -> tuple[Setting, list[str]]:
    """With notes on set-up that could not be repeated."""
    with suppress(OSError):  # On another machine there may be no such folder.
        os.chdir(parcel.folder)
    modules.installed_finder().sources |= parcel.sources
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
