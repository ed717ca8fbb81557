"""Catches randomness from outside JAX, which compiling would freeze into a constant."""

import linecache
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

import jax
import numpy as np

from auditor.errors import AuditError, is_user_file, location

_DOTTED_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*(?:\.\w+)*")
_STRING_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|#.*""")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_RANDOM_MODULES = ("numpy.random", "random", "secrets")


def refusal(cause: str, where: str) -> AuditError:
    return AuditError(
        f"{cause}. Compiling would freeze it, and it would look like no noise at all. Draw noise "
        "with numpyro.sample and build constants outside the model, or use @black_box instead of "
        "@mechanism.",
        where,
    )


class Watch:
    """Reads the user's lines as they run.

    Comparing two runs is not enough: a coin from a generator comes up the same half the time.
    """

    def __init__(self, own_file: str) -> None:
        self._own_file = own_file
        self._last_line = own_file
        self._states = _global_states()
        self.finding: AuditError | None = None
        # Where JAX raised a tracing error. Code that catches one takes another path when traced.
        self.tracing_error: str | None = None

    def on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        file = frame.f_code.co_filename
        return self._on_line if file == self._own_file or is_user_file(file) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "exception" and issubclass(argument[0], jax.errors.JAXTypeError):
            here = location(frame.f_code.co_filename, frame.f_lineno)
            self.tracing_error = self.tracing_error or here
        if self.finding is None:
            self.check_global_generators()
            self._last_line = location(frame.f_code.co_filename, frame.f_lineno)
            if event == "line" and (name := _random_name(frame)):
                cause = f"{name} is randomness from outside NumPyro (numpy.random or random)"
                self.finding = refusal(cause, self._last_line)
        return self._on_line

    def check_global_generators(self) -> None:
        if self.finding is None and _global_states() != self._states:
            cause = "this line draws from the global numpy.random or random generator"
            self.finding = refusal(cause, self._last_line)


@contextmanager
def refusing_host_randomness(own_file: str) -> Iterator[Watch]:
    watch, previous = Watch(own_file), sys.gettrace()
    sys.settrace(watch.on_call)
    try:
        yield watch
    finally:
        sys.settrace(previous)
        if watch.finding:
            raise watch.finding


def _global_states() -> tuple[Any, ...]:
    state: Any = np.random.get_state(legacy=False)["state"]
    return random.getstate(), [np.asarray(part).tobytes() for part in state.values()]


def _random_name(frame: FrameType) -> str | None:
    """A name on the current line that stands for a generator, or for a function of one."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    for name in _DOTTED_NAME.findall(_STRING_OR_COMMENT.sub("", line)):
        first, *attributes = name.split(".")
        code = frame.f_code
        if first in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            value = frame.f_locals.get(first)
        else:
            value = frame.f_globals.get(first) if first in code.co_names else None
        for attribute in attributes:
            if _is_random(value):
                return str(name)
            if isinstance(value, ModuleType):
                value = getattr(value, attribute, None)
            else:  # Not getattr, which would run the user's properties.
                value = getattr(value, "__dict__", {}).get(attribute)
        if _is_random(value):
            return str(name)
    return None


def _is_random(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in _RANDOM_MODULES
    if isinstance(value, _GENERATORS):
        return True
    module = str(getattr(value, "__module__", "")) if callable(value) else ""
    bound_to = getattr(value, "__self__", None) if callable(value) else None
    return isinstance(bound_to, _GENERATORS) or f"{module}.".startswith(
        tuple(f"{name}." for name in _RANDOM_MODULES)
    )
