"""Wraps NumPy arrays and numbers that hold noise, so that operations on them can be followed.

A wrapper is not an ndarray, so compiled code cannot read it without asking, and asking closes it.
Worker processes import this module, so it must not import JAX.
"""

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from auditor.accounting.rules import Rules, shadow_of, value_of
from auditor.accounting.session import Session
from auditor.accounting.tape import Closing, Noisy

# These only move the entries of their first argument, which is an array or a list of them.
_MOVING = {
    *("transpose", "swapaxes", "moveaxis", "broadcast_to", "take", "tile", "repeat", "flip"),
    *("roll", "diag", "diagonal", "triu", "tril", "concatenate", "stack", "hstack", "vstack"),
    *("column_stack", "reshape", "ravel", "squeeze", "expand_dims", "copy", "atleast_1d"),
}
_DESCRIBING = {
    *("shape", "ndim", "size", "zeros_like", "ones_like", "empty_like", "result_type"),
    *("iscomplexobj", "isrealobj"),
}
_OF_LISTS = "argmax", "argmin", "argsort", "array", "asarray"
_COMPARISONS = {np.greater: "gt", np.greater_equal: "ge", np.less: "lt", np.less_equal: "le"}


def wrapped(session: Session, noisy: Noisy, base: "Tracked | None" = None) -> Any:
    """Return a plain array or number if no noise in it is still open, or else a wrapper."""
    if noisy.shadow is None:
        return noisy.value[()] if noisy.value.ndim == 0 else noisy.value
    return (TrackedArray if noisy.value.ndim else TrackedNumber)(session, noisy, base)


def operand_of(value: Any) -> Any:
    """Unwrap a value for the rules. A wrapper that is left over from another call is plain."""
    if not isinstance(value, Tracked):
        return value
    return value._noisy if value._session is Session.active else value._noisy.value


def plain(value: Any) -> Any:
    """Close and unwrap the wrappers in a value, or in its lists, tuples and dicts."""
    if isinstance(value, Tracked):
        return value._closed()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return {key: plain(item) for key, item in value.items()} if type(value) is dict else value


def _holds_wrapper(value: Any) -> bool:
    is_list = type(value) in (list, tuple)
    return isinstance(value, Tracked) or (is_list and any(map(_holds_wrapper, value)))


def _operand(rules: Rules, value: Any) -> Any:
    """Unwrap a value, and join a list that holds wrappers into one array."""
    if isinstance(value, Tracked) or not _holds_wrapper(value):
        return operand_of(value)
    parts = [_operand(rules, item) for item in value]
    return _moved(rules, parts, lambda *arrays: np.array(arrays))


def _computing(function: Callable[..., Any], operands: Sequence[Any]) -> Callable[[], np.ndarray]:
    return lambda: np.array(function(*map(value_of, operands)))


def _moved(rules: Rules, operands: Sequence[Any], move: Callable[..., Any]) -> Noisy:
    return rules.copy(operands, move, _computing(move, operands))


def _by_ufunc(session: Session, ufunc: np.ufunc, operands: Sequence[Any]) -> Noisy | None:
    rules, compute = session.rules, _computing(ufunc, operands)
    if ufunc in (np.add, np.subtract):
        return rules.add(operands, (1, 1 if ufunc is np.add else -1), compute)
    if ufunc in (np.multiply, np.divide, np.negative, np.positive):
        first, second = (*operands, -1 if ufunc is np.negative else 1)[:2]
        power, name = (-1, "/") if ufunc is np.divide else (1, "*")
        return rules.multiply(first, second, compute, partial(session.place, name), power)
    if ufunc is np.matmul:
        return rules.matmul(operands[0], operands[1], compute)
    if ufunc in _COMPARISONS:
        return rules.compare(_COMPARISONS[ufunc], operands[0], operands[1])
    return None


def _by_function(
    session: Session, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Noisy | None:
    rules, name = session.rules, function.__name__
    if not args or "out" in kwargs or _holds_wrapper(list(kwargs.values())):
        return None
    if name == "where" and len(args) == 3:
        operands = [_operand(rules, each) for each in args[1:]]
        return _moved(rules, operands, partial(np.where, plain(args[0])))
    if name in ("dot", "append") and len(args) == 2 and not kwargs:
        left, right = operands = [_operand(rules, each) for each in args]
        if name == "append":
            return _moved(rules, operands, function)
        is_matmul = all(0 < np.ndim(value_of(each)) <= 2 for each in operands)
        return rules.matmul(left, right, _computing(function, operands)) if is_matmul else None
    if _holds_wrapper(args[1:]):
        return None

    def call(first: Any) -> Any:
        return function(first, *args[1:], **kwargs)

    if name in _MOVING and type(args[0]) in (list, tuple):
        return _moved(rules, [_operand(rules, x) for x in args[0]], lambda *parts: call(parts))
    operand = _operand(rules, args[0])
    compute, dimensions = _computing(call, [operand]), np.ndim(value_of(operand))
    if name in ("argsort", "argpartition"):
        rules.note_ranking(operand)
    if name in _MOVING:
        return rules.copy([operand], call, compute)
    axis = args[1] if args[1:] else kwargs.get("axis")
    if len(args) > 2 or set(kwargs) - {"axis"}:
        return None
    if name in ("sum", "mean") and dimensions:
        axes = range(dimensions) if axis is None else np.atleast_1d(axis).tolist()
        count = np.prod([operand.value.shape[each] for each in axes]) if name == "mean" else 1
        return rules.sum(operand, axes, compute, 1 / max(count, 1))
    if name == "cumsum" and (axis is not None or dimensions == 1):
        return rules.cumsum(operand, axis or 0, compute)
    if name in ("argmax", "argmin"):
        return Noisy(np.asarray(rules.argmax(operand, axis, 1 if name == "argmax" else -1)), None)
    return None


class Tracked(NDArrayOperatorsMixin):
    """This stands in for a NumPy value whose noise is still open."""

    # pandas then leaves its operators to ours.
    __pandas_priority__ = 5000

    def __init__(self, session: Session, noisy: Noisy, base: "Tracked | None" = None) -> None:
        self._session, self._noisy = session, noisy
        # In NumPy these would share memory. Here they are copies, so none may change in place.
        self._views: weakref.WeakValueDictionary[int, Tracked] = (
            weakref.WeakValueDictionary() if base is None else base._views
        )
        self._views[id(self)] = self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass the checks that libraries make of their arguments' types."""
        value = self._noisy.value
        return np.ndarray if value.ndim else value.dtype.type

    def _closed(self) -> Any:
        if self._session is Session.active:
            self._session.rules.close(self._noisy)
        return self._noisy.value[()] if self._noisy.value.ndim == 0 else self._noisy.value

    def _is_open(self) -> bool:
        return self._session is Session.active and self._noisy.shadow is not None

    def _assign(self, result: Noisy) -> None:
        if len(self._views) > 1:
            self._session.tape.obstacle = (
                f"noise is changed in place through a view, by {self._session.place('=')}. Assign "
                "the result to a new name"
            )
        np.copyto(self._noisy.value, result.value, "same_kind")
        self._noisy.shadow = result.shadow and result.shadow.broadcast(self._noisy.value.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        session, (target,) = Session.active, kwargs.get("out", (None,))[:1]
        result = None
        if session and method == "__call__" and not set(kwargs) - {"out"}:
            foreign = [each for each in inputs if hasattr(each, "__pandas_priority__")]
            foreign = [each for each in foreign if not isinstance(each, Tracked)]
            operands = [np.asarray(x) if any(x is y for y in foreign) else x for x in inputs]
            result = _by_ufunc(session, ufunc, [_operand(session.rules, x) for x in operands])
            if result and foreign:
                session.rules.close(result)
                labels = {"index": foreign[0].index}
                labels |= {"columns": foreign[0].columns} if foreign[0].ndim == 2 else {}
                return type(foreign[0])(result.value, **labels)
        if session is None or result is None:
            found = getattr(ufunc, method)(*plain(inputs), **plain(kwargs))
            return target if isinstance(target, Tracked) else found
        if isinstance(target, Tracked):
            target._assign(result)
        elif target is not None:
            session.rules.close(result)
            np.copyto(target, result.value, "same_kind")
        return wrapped(session, result) if target is None else target

    def __array_function__(
        self, function: Callable[..., Any], _: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if function.__name__ in _DESCRIBING:
            return function(*(value_of(operand_of(each)) for each in args), **kwargs)
        session = Session.active
        if session and (result := _by_function(session, function, args, kwargs)):
            is_view = function.__name__ in ("reshape", "ravel", "transpose", "squeeze")
            return wrapped(session, result, self if is_view else None)
        return function._implementation(*plain(args), **plain(kwargs))  # type: ignore[attr-defined]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._closed(), dtype, copy=copy or None)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "dtype", "itemsize", "nbytes"):
            return getattr(self._noisy.value, name)
        if name.startswith("_") or not hasattr(self._noisy.value[()], name):
            raise AttributeError(name)
        if not self._is_open():
            return getattr(self._closed(), name)
        if name == "T":
            return np.transpose(self)
        if name in ("reshape", "transpose"):
            return lambda *to: getattr(np, name)(self, *(to if len(to) < 2 else [to]))
        if name in _MOVING or name in ("sum", "mean", "cumsum", "dot") or name.startswith("arg"):
            return partial(getattr(np, name), self)
        if name in ("astype", "flatten"):
            return partial(self._kept, name)
        if name == "item" and self.size == 1:
            return lambda: self._kept("reshape", ())
        return getattr(self._closed(), name)

    def _kept(self, name: str, *args: Any, **kwargs: Any) -> Any:
        compute = _computing(operator.methodcaller(name, *args, **kwargs), [self._noisy])
        return wrapped(self._session, self._session.rules.keep(self._noisy, compute))

    def __reduce__(self) -> Any:
        return self._closed().__reduce__()

    def __deepcopy__(self, _: Any) -> Any:
        return self._kept("copy") if self._is_open() else self._closed().copy()

    def __float__(self) -> float:
        return float(self._closed())

    def __int__(self) -> int:
        return int(self._closed())

    def __bool__(self) -> bool:
        return bool(self._closed())

    def __repr__(self) -> str:
        return repr(self._closed())

    def __str__(self) -> str:
        return str(self._closed())

    def __format__(self, spec: str) -> str:
        return format(self._closed(), spec)


class TrackedNumber(Tracked):
    """A number never changes in place, so `x += y` makes a new one."""

    __iadd__, __isub__ = Tracked.__add__, Tracked.__sub__
    __imul__, __itruediv__ = Tracked.__mul__, Tracked.__truediv__

    def __hash__(self) -> int:
        return hash(self._closed())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._closed(), digits)

    def __index__(self) -> int:
        return operator.index(self._closed())


class TrackedArray(Tracked):
    def __len__(self) -> int:
        return len(self._noisy.value)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        shadow, index = shadow_of(operand_of(self)), plain(index)
        if shadow is None:
            return self._noisy.value[index]
        if type(index) is int:
            part = Noisy(np.array(self._noisy.value[index]), shadow.at(index))
        else:
            part = _moved(self._session.rules, [self._noisy], operator.itemgetter(index))
        is_view = part.value.ndim and np.shares_memory(self._noisy.value[index], self._noisy.value)
        return wrapped(self._session, part, self if is_view else None)

    def __setitem__(self, index: Any, value: Any) -> None:
        def assigned(whole: np.ndarray, part: Any) -> np.ndarray:
            whole = whole.copy()
            whole[plain(index)] = part
            return whole

        if not self._is_open():
            self._noisy.value[plain(index)] = plain(value)
            return
        rules = self._session.rules
        self._assign(_moved(rules, [self._noisy, _operand(rules, value)], assigned))


def follow_lists(session: Session) -> None:
    """Let `np.argmax([a, b])`, `max(items, key=...)` and the like see a list as one array."""
    if session.tape.plan.closing is Closing.AT_ONCE:
        return

    def following(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(values: Any, *args: Any, **kwargs: Any) -> Any:
            if Session.active is not session or not _holds_wrapper(values):
                return function(values, *args, **kwargs)
            joined = _operand(session.rules, values)
            if function.__name__.startswith("arg"):
                array = wrapped(session, joined) if isinstance(joined, Noisy) else joined
                return function(array, *args, **kwargs)
            compute = _computing(lambda x: function(x, *args, **kwargs), [joined])
            return wrapped(session, session.rules.keep(joined, compute))

        return call

    class Following:
        """The user's modules get this as `np`. Libraries keep NumPy itself."""

        def __getattr__(self, name: str) -> Any:
            found = getattr(np, name)
            return following(found) if name in _OF_LISTS else found

    def extreme(builtin: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def call(*given: Any, **named: Any) -> Any:
            if len(given) != 1 or not callable(key := named.get("key")):
                return builtin(*given, **named)
            items = list(given[0])
            keys = [key(item) for item in items]
            if Session.active is session and keys and all(type(x) is TrackedNumber for x in keys):
                return items[int(session.rules.argmax(_operand(session.rules, keys), None, sign))]
            return (
                items[builtin(range(len(keys)), key=keys.__getitem__)]
                if keys
                else builtin(items, **named)
            )

        return call

    session.shadow_builtins({"max": extreme(max, 1), "min": extreme(min, -1)})
    session.rebind(lambda value: Following() if value is np else None)
