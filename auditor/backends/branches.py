"""Watches the comparisons and branches in a black box's own source, as a fuzzer does.

For one call, the user's functions run as copies that report each test. Those calls only guide the
search, and no bound rests on them. Worker processes import this module, so it must not import JAX.
"""

import ast
import gc
import linecache
import sys
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache, reduce
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from auditor.backends.black_box import Caller, OutputReader
from auditor.errors import is_user_file
from auditor.spec.datasets import Dataset

# By test, these are its outcome and its margin, which is positive where it is true.
Outcomes = dict[Hashable, tuple[bool, float]]

FORM = "form"
_PLACEHOLDER = "the watcher of this file"
_MARGINS: dict[type, Any] = {
    **dict.fromkeys((ast.Lt, ast.LtE), lambda x, y: y - x),
    **dict.fromkeys((ast.Gt, ast.GtE), np.subtract),
    ast.Eq: lambda x, y: -np.abs(x - y),
    ast.NotEq: lambda x, y: np.abs(x - y),
    ast.BitAnd: np.minimum,
    ast.BitOr: np.maximum,
}
_MOST_ARRAYS = 64


def outcomes_of(caller: Caller, dataset: Dataset, seed: int) -> Outcomes:
    """Call the black box once. A test that is run often counts as two: on any run, and on all."""
    found: Outcomes = {}
    caller._report_dataset(dataset)
    with ExitStack() as stack:
        for function, copy, watcher in _copies(caller):
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = copy
            watcher.restart(found)
        try:
            form = OutputReader().read(caller._call(dataset, np.random.default_rng(seed))).text
        except (Exception, SystemExit) as error:
            form = type(error).__name__
    return found | {(FORM, form): (True, 1.0)}


@lru_cache(maxsize=1)
def _copies(caller: Caller) -> list[tuple[FunctionType, CodeType, "_Watcher"]]:
    """Copy each function of the user's files that a plain call enters."""
    files, before = {caller.setting.mechanism.file}, sys.getprofile()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        caller.run(caller.setting.domain._typical(), 0, 1)
    finally:
        sys.setprofile(before)
    own = [file for file in files if file == caller.setting.mechanism.file or is_user_file(file)]
    copies = {plain: (copy, watcher) for file in own for plain, copy, watcher in _watched(file)}
    functions = (each for each in gc.get_objects() if type(each) is FunctionType)
    usable = (x for x in functions if x.__code__.co_filename in own and x.__code__ in copies)
    return [(each, *copies[each.__code__]) for each in usable]


def _watched(file: str) -> Iterator[tuple[CodeType, CodeType, "_Watcher"]]:
    """Pair the code of a file with its copy. Code that has no such source matches nothing."""
    with suppress(SyntaxError, ValueError):
        source, watcher = "".join(linecache.getlines(file)), _Watcher(file)
        tree = ast.fix_missing_locations(watcher.visit(ast.parse(source)))
        plain, copy = (compile(x, file, "exec", dont_inherit=True) for x in (source, tree))
        for old, new in zip(_nested(plain), _nested(_bound(copy, watcher)), strict=True):
            if (old.co_name, old.co_freevars) == (new.co_name, new.co_freevars):
                yield old, new, watcher


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(x for each in code.co_consts if type(each) is CodeType for x in _nested(each))]


def _bound(code: CodeType, watcher: "_Watcher") -> CodeType:
    """Put the watcher among the constants, so that the user's globals stay as they are."""

    def bound(value: Any) -> Any:
        if type(value) is CodeType:
            return _bound(value, watcher)
        return watcher if type(value) is str and value == _PLACEHOLDER else value

    return code.replace(co_consts=tuple(map(bound, code.co_consts)))


class _Watcher(ast.NodeTransformer):
    """A watcher wraps the tests of one file in calls to itself, which return their argument."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._operators: list[list[type]] = []
        self.restart({})

    def restart(self, found: Outcomes) -> None:
        self._found, self._operands = found, dict[int, list[Any]]()
        # These are the latest results by id, with their margins, for `&` and `|` to combine.
        self._latest: dict[int, tuple[Any, np.ndarray]] = {}

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        test = self._numbered(node, node.ops)
        operands = node.left, *node.comparators
        node.left, *node.comparators = (_call("operand", test, x) for x in operands)
        return _call("result", test, node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if type(node.op) not in _MARGINS:
            return self.generic_visit(node)
        test = self._numbered(node, [node.op])
        node.left, node.right = (_call("operand", test, x) for x in (node.left, node.right))
        return _call("result", test, node)

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        is_watched = isinstance(node.test, ast.Compare | ast.Constant)
        test = self._numbered(node, [])
        node.test = node.test if is_watched else _call("branch", test, node.test)
        return node

    visit_IfExp = visit_While = visit_If

    def _numbered(self, node: ast.AST, operators: list[Any]) -> int:
        self.generic_visit(node)
        self._operators.append([*map(type, operators)])
        return len(self._operators) - 1

    def operand(self, test: int, value: Any) -> Any:
        self._operands.setdefault(test, []).append(value)
        return value

    def branch(self, test: int, value: Any) -> bool:
        return bool(self.result(test, bool(value)))

    def result(self, test: int, value: Any) -> Any:
        operands = self._operands.pop(test, [])
        if isinstance(value, bool | np.bool_ | np.ndarray):
            truth = np.asarray(value)
            if truth.dtype == bool and truth.size:
                margins = self._margins(self._operators[test], operands, truth)
                if len(self._latest) > _MOST_ARRAYS:
                    self._latest.clear()
                self._latest[id(value)] = value, margins
                ends = (max, truth.any(), margins.max()), (min, truth.all(), margins.min())
                for pick, seen, margin in ends:
                    key, new = (self._file, test, pick is max), (bool(seen), float(margin))
                    self._found[key] = pick(self._found.get(key, new), new)
        return value

    def _margins(self, operators: list[type], operands: list[Any], truth: np.ndarray) -> np.ndarray:
        """Give each entry's margin, or 1 or −1 if its operands are no numbers."""
        with suppress(KeyError, TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
            is_logic = operators[:1] in ([ast.BitAnd], [ast.BitOr])
            values = [
                self._latest[id(x)][1] if is_logic else np.asarray(x, float) for x in operands
            ]
            links = (
                _MARGINS[op](x, y) for op, x, y in zip(operators, values, values[1:], strict=False)
            )
            return np.broadcast_to(reduce(np.minimum, links), truth.shape)
        return np.where(truth, 1.0, -1.0)


def _call(method: str, test: int, value: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Constant(_PLACEHOLDER), method, ast.Load())
    return ast.Call(function, [ast.Constant(test), value], [])
