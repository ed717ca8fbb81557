"""Runs a file one statement at a time, so that a bad mechanism does not take the others with it."""

import __future__

import ast
from collections.abc import Iterator
from typing import Any

from auditor.errors import UNBOUND, AuditError, Failure, blame, cause_of_unbound, location

# The globals in which a module keeps its failures, and the names that later statements lacked.
_FAILURES, _NEEDED = "__dpaudit_failures__", "__dpaudit_needed__"


def run_statements(source: bytes, file: str, namespace: dict[str, Any]) -> None:
    """Run a module as Python would, but go on past a definition that fails.

    The names that it should have bound are left unbound, so whatever needs them fails in turn, and
    for the same reason. Any other failure is raised: it may have left something half set up, and a
    correct mechanism could then look wrong.
    """
    # Some syntax errors show only in the whole, and nothing must run if there is one.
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
    """The definitions that failed, or those of this name.

    A failed assignment, such as that of a shared domain, is left out if a later definition
    needed it, since that one has its error.
    """
    recorded: list[tuple[Failure, bool]] = namespace.get(_FAILURES, [])
    if name:
        return [failure for failure, _ in recorded if failure.name == name]
    needed = namespace.get(_NEEDED, ())
    return [each for each, is_decorated in recorded if is_decorated or each.name not in needed]


def _statements(module: ast.Module) -> Iterator[ast.stmt]:
    """Leave out bare constants after the first, since each would become the docstring."""
    for place, statement in enumerate(module.body):
        is_bare = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if not (place and is_bare):
            yield statement


def _names_defined(statement: ast.stmt) -> list[str]:
    """The names of a decorated function or of a plain assignment, and none for other statements."""
    if isinstance(statement, ast.FunctionDef):
        return [statement.name] if statement.decorator_list else []
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    nodes = [node for target in targets for node in ast.walk(target)]
    if any(isinstance(node, ast.Attribute | ast.Subscript) for node in nodes):
        return []
    return [node.id for node in nodes if isinstance(node, ast.Name)]
