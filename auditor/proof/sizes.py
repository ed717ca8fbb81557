"""Traces a model once for every size of dataset, with JAX's symbolic shapes.

Python could still take another path at one size, as with `if len(data) == 5`. So the model's code
is watched, and the trace counts only if all that it asks about the size has one answer.
"""

import builtins
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, TypeVar
from unittest import mock

import jax

from auditor.errors import AuditError, is_user_file, location, summary, user_location
from auditor.proof.nodes import NoProof
from auditor.spec.datasets import Dataset, map_columns, split_public, with_public

Traced = TypeVar("Traced")

SYMBOL = "number_of_records"
# What these compute does not depend on whether a size is symbolic.
_TRUSTED = (
    "jax.",
    "jaxlib.",
    "numpyro.",
    "auditor.program.",
    "auditor.core.",
    "auditor.posterior.",
    "auditor.proof.",
)
# These only pass their callers' questions on.
_PASSED_OVER = {*sys.stdlib_module_names, "numpy", "opt_einsum"}
_COMPARISONS = {
    f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_CONVERSIONS = ("__hash__", "__str__", "__repr__")
_ROUTINE = (StopIteration, GeneratorExit, KeyError, ImportError)
_ADVICE = "Compute with it in jax.numpy, or leave small datasets out with min_n"


def at_every_size(
    trace: Callable[[Any], Traced], example: Dataset, least: int, most: int, own_file: str
) -> tuple[Traced, Any]:
    """Trace for from `least` to `most` rows, and return the result and the symbolic size."""
    limits = [f"{SYMBOL} >= {max(least, 1)}", f"{SYMBOL} <= {max(most, 2)}"]
    (size,) = jax.export.symbolic_shape(SYMBOL, constraints=limits)
    private, public = split_public(example)
    types = map_columns(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), private)
    watch = _Watch(size, least, most, own_file)
    try:
        with watch.watching():
            traced = trace(with_public(types, public))
    except NoProof:
        raise
    except (Exception, SystemExit) as error:
        if watch.doubt is None:
            cause = error.__cause__ if isinstance(error, AuditError) and error.__cause__ else error
            where = user_location(traceback.extract_tb(cause.__traceback__), own_file)
            raise NoProof(
                "the model cannot be traced for all sizes of dataset at once: "
                f"{summary(cause).rstrip('.')}. Use the number of records only in shapes and in "
                "jax.numpy",
                where,
            ) from error
    if where := watch.doubt or watch.caught:
        raise NoProof(
            f"Python reads the number of records here, which is private. {_ADVICE}", where
        )
    return traced, size


class _Watch:
    def __init__(self, size: Any, least: int, most: int, own_file: str) -> None:
        self._size, self._sizes, self._own_file = size, range(least, most + 1), own_file
        self._kind = type(size)
        # This is the first line that got an answer which may not hold at every size.
        self.doubt: str | None = None
        self.caught: str | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        own_len, previous = len, sys.gettrace()

        def symbolic_len(value: Any) -> Any:
            is_array = isinstance(value, jax.core.Tracer) and value.shape
            return value.shape[0] if is_array else own_len(value)

        with ExitStack() as stack:
            changes: dict[str, Any] = {name: self._comparison(name) for name in _COMPARISONS}
            changes |= {name: self._conversion(name) for name in _CONVERSIONS}
            changes |= {"__bool__": lambda size: size != 0, "__getattribute__": self._attribute()}
            for name, method in changes.items():
                stack.enter_context(mock.patch.object(self._kind, name, method, create=True))
            stack.enter_context(mock.patch.object(builtins, "len", symbolic_len))
            stack.callback(sys.settrace, previous)
            sys.settrace(self._on_call)
            yield

    def _asker(self) -> FrameType | None:
        """Give the frame that asks about the size, unless it is trusted."""
        frame = sys._getframe(1)
        while frame.f_back and not self._is_users(frame):
            is_ours = frame.f_globals is globals()
            if not (is_ours or _module(frame).partition(".")[0] in _PASSED_OVER):
                return None if f"{_module(frame)}.".startswith(_TRUSTED) else frame
            frame = frame.f_back
        return frame

    def _note(self, frame: FrameType | None) -> None:
        if frame is None or self.doubt is not None:
            return
        self.doubt = location(frame.f_code.co_filename, frame.f_lineno)
        while frame and not self._is_users(frame):
            frame = frame.f_back
        self.doubt = location(frame.f_code.co_filename, frame.f_lineno) if frame else self.doubt

    def _is_users(self, frame: FrameType) -> bool:
        return frame.f_code.co_filename == self._own_file or is_user_file(frame.f_code.co_filename)

    def _comparison(self, name: str) -> Callable[[Any, Any], Any]:
        original, test = getattr(self._kind, name), _COMPARISONS[name]

        def compare(size: Any, other: Any) -> Any:
            if (frame := self._asker()) is None:
                return original(size, other)
            gap = size - other if type(other) in (int, self._kind) else None
            if type(gap) is int:
                return test(gap, 0)
            if type(other) is int and type(offset := size - self._size) is int:
                tried = {
                    self._sizes[0],
                    self._sizes[-1],
                    *[other - offset] * (other - offset in self._sizes),
                }
                if len(answers := {test(each + offset, other) for each in tried}) == 1:
                    return answers.pop()
            self._note(frame)
            return original(size, other)

        return compare

    def _conversion(self, name: str) -> Callable[[Any], Any]:
        original = getattr(self._kind, name)

        def convert(size: Any) -> Any:
            self._note(self._asker())
            return original(size)

        return convert

    def _attribute(self) -> Callable[[Any, str], Any]:
        def attribute(size: Any, name: str) -> Any:
            if (
                name == "__class__"
            ):  # `isinstance` asks for it, and would tell a symbol from an int.
                self._note(self._asker())
            return object.__getattribute__(size, name)

        return attribute

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not self._is_users(frame):
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Note an error that the symbolic size may have caused, in case the model catches it."""
        if event == "exception" and not issubclass(argument[0], _ROUTINE):
            self.caught = self.caught or location(frame.f_code.co_filename, frame.f_lineno)
        return self._on_event


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
