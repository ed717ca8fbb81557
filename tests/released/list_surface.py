"""Prints the public names of the installed dpaudit, their arguments and its flags, as JSON.

With the path of an earlier listing, it looks up that listing's names, wherever they are defined
now. Without one, it finds the names itself, which is how `data/surface.json` was written.
"""

import ast
import contextlib
import importlib
import inspect
import io
import json
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import auditor

MISSING, NEEDS_EXTRA = "missing", "needs an extra"
EXTRAS = {"diffprivlib", "distributed", "opendp", "psutil", "pydp", "sklearn"}
SUBCOMMANDS = ("check", "compare", "replay", "list", "init")

# What docs/architecture.md and the docstrings tell a subclass to give. It leaves the other members
# that start with an underscore to the engine.
HOOKS = {
    "auditor.spec.claims.base:Claim": ["_loss", "_measured"],
    "auditor.spec.domain:Domain": [
        "_relation",
        "_are_neighbours",
        "_seeds",
        "_count_pairs",
        "_listing",
    ],
    "auditor.spec.record_types.base:RecordType": [
        "_numbers",
        "_landmarks",
        "_random",
        "_contains",
        "_count",
        "_all",
    ],
    # What those hooks take and give.
    "auditor.spec.datasets:Pair": ["a", "b", "reversed"],
    "auditor.spec.domain:Listing": ["stacks", "pairs"],
}

# Arguments for an instance of each exported class, since `__init__` may add members.
EXAMPLES = {
    "ApproxDP": (1, 0.1),
    "AuditError": ("message",),
    "Ball": (1, 2),
    "Integer": (0, 1),
    "OneOf": (0, 1),
    "Pairs": (([0], [1]),),
    "PersonalDP": (1, 0),
    "RandomDP": (1, 0.1),
    "Real": (0, 1),
    "Records": (auditor.Integer(0, 1), 1),
    "RenyiDP": (2, 1),
    "TVPrivacy": (0.5,),
    "Table": ("people.csv",),
    "Users": (auditor.Integer(0, 1), 1, 1),
}


def is_public(name):
    return not name.startswith("_")


def arguments_of(function):
    """A signature's parts, with no annotations. A default that is no literal shows as `...`."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty:
            try:
                ast.literal_eval(repr(default))
            except (SyntaxError, ValueError):
                default = ...
        parameters.append(parameter.replace(default=default, annotation=parameter.empty))
    return [
        # A star marks each argument that can only be given by name.
        ("*, " if each.kind is each.KEYWORD_ONLY else "") + str(each).replace("Ellipsis", "...")
        for each in parameters
    ]


def described(path):
    """Of a path such as `auditor:check`, or `auditor.spec.domain:Domain._seeds`."""
    found = pkgutil.resolve_name(path)
    module, _, name = path.partition(":")
    about = {}
    # The studies are held to their import paths and their flags.
    if module.startswith("auditor.audits"):
        return about
    if inspect.isfunction(found) or inspect.isclass(found):
        with contextlib.suppress(ValueError):  # A built-in constructor has no signature.
            about["arguments"] = arguments_of(found)
    if path in HOOKS:
        about["abstract"] = sorted(getattr(found, "__abstractmethods__", ()))
    elif inspect.isclass(found) and module in ("auditor", "auditor.testing"):
        about["members"] = sorted(filter(is_public, dir(found(*EXAMPLES.get(name, (1,))))))
        if issubclass(found, BaseException):
            about["members"] = sorted({*about["members"]} - {*dir(BaseException)})
    return about


def help_of(command):
    """Of a command such as `auditor check`, as `python -m` runs it."""
    module, *arguments = command.split()
    if module == "auditor":  # It takes over its process. The studies share one, and their imports.
        words = [sys.executable, "-m", module, *arguments, "--help"]
        return subprocess.run(words, capture_output=True, encoding="utf-8", check=False).stdout
    sys.argv = [module, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        runpy.run_module(module, run_name="__main__")
    return shown.getvalue()


def flags_of(command):
    options = re.findall(r"^  (-.*?)(?:  |$)", help_of(command), re.MULTILINE)
    return sorted(re.findall(r"(?<![\w|-])--?[a-z][\w-]*", " ".join(options)))


def looked_up(look, name):
    try:
        return look(name)
    except ImportError as error:
        return NEEDS_EXTRA if str(error.name).partition(".")[0] in EXTRAS else MISSING
    except AttributeError:
        return MISSING


def defined_in(source):
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield statement.name
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in getattr(statement, "targets", None) or [statement.target]:
                yield from (node.id for node in ast.walk(target) if isinstance(node, ast.Name))


def discovered():
    names, commands = [], ["auditor", *(f"auditor {command}" for command in SUBCOMMANDS)]
    for module in ("auditor", "auditor.testing"):
        names += [f"{module}:{name}" for name in importlib.import_module(module).__all__]
    for base, hooks in HOOKS.items():
        names += [base, *(f"{base}.{hook}" for hook in hooks)]
    for package in ("auditor.models", "auditor.audits"):
        folder = Path(importlib.import_module(package).__file__).parent
        for file in sorted(folder.rglob("*.py")):
            parts = file.relative_to(folder).with_suffix("").parts
            module = ".".join([package, *filter(is_public, parts)])
            source = file.read_text(encoding="utf-8")
            if '__name__ == "__main__"' in source or file.name == "__main__.py":
                commands.append(module)
            if file.name != "__main__.py":
                names += [f"{module}:{name}" for name in filter(is_public, defined_in(source))]
    return {"names": names, "flags": commands}


def main(earlier=None):
    wanted = json.loads(Path(earlier).read_text(encoding="utf-8")) if earlier else discovered()
    parts = []
    for part, look in (("flags", flags_of), ("names", described)):
        lines = (f"  {json.dumps(x)}: {json.dumps(looked_up(look, x))}" for x in wanted[part])
        parts.append(f'"{part}": {{\n' + ",\n".join(lines) + "\n}")
    print("{" + ",\n".join(parts) + "}")


if __name__ == "__main__":
    main(*sys.argv[1:])
