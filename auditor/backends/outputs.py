"""Reads whatever a black box returns as a form and its numbers. It needs no JAX.

Reading is post-processing, so what it merges or leaves out can cost power, but never soundness.
"""

import datetime
import enum
import inspect
import itertools
import numbers
import re
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

import numpy as np

from auditor.core.releases import (
    LOW_BITS,
    LOW_BITS_NAME,
    MAX_RELEASE_NUMBERS,
    VAST,
    Form,
    as_text,
    has_vast_integer,
    require_size,
)
from auditor.errors import AuditError

# A hashable sketch of an output: a kind, and what sets it apart from others of that kind.
Outline = tuple[str, Any]

_NUMBER: Outline = ("array", ())
_PLAIN_NUMBERS = {float, int, bool, np.float64, np.int64}
_NUMBER_IN_TEXT = re.compile(r"(?<![\w.])-?(?:\d+\.\d+(?:e[-+]?\d+)?|\d{1,15}(?:e[-+]\d+)?)(?!\w)")
_TEXTS = bytes, enum.Enum, type, datetime.date, datetime.timedelta
_DEEPEST = 32


class Reader:
    """Appends each output's numbers to `entries`, with every bit of a float kept."""

    def __init__(self) -> None:
        self.entries = array("d")
        self.float_spacing = 0.0
        self._path: list[int] = []
        self._owners = 0

    def read(self, output: Any) -> Form:
        self._path, self._owners = [], 0
        return _form_of(self._outline(output))

    def _outline(self, value: Any) -> Outline:
        if type(value) in _PLAIN_NUMBERS:
            return self._number(value)
        if isinstance(value, np.ndarray | np.generic):
            return self._array(value)
        if value is None or isinstance(value, _TEXTS):
            return "text", as_text(value)
        if isinstance(value, str):
            self.entries.extend(map(float, _NUMBER_IN_TEXT.findall(value)))
            return "string", _NUMBER_IN_TEXT.subn("#", value)
        if id(value) in self._path or len(self._path) > _DEEPEST:
            return "text", "..."
        self._path.append(id(value))
        outline = self._composite(value)
        self._path.pop()
        return outline

    def _number(self, value: Any) -> Outline:
        try:
            self.entries.append(float(value))
        except OverflowError:
            self.entries.append(np.inf if value > 0 else -np.inf)
        if isinstance(value, int | np.integer) and not -VAST < value < VAST:
            return self._with_low_bits(_NUMBER, value)
        return _NUMBER

    def _with_low_bits(self, outline: Outline, value: Any) -> Outline:
        """A float cannot tell a vast integer from the next, so its low bits follow it."""
        return "dict", (("value", outline), (LOW_BITS_NAME, self._outline(value % LOW_BITS)))

    def _array(self, value: Any) -> Outline:
        if value.dtype.kind == "c":
            value = np.stack([value.real, value.imag])
        if value.dtype.kind in "mM":
            value = value.astype(np.int64)
        if value.dtype.kind not in "biuf":
            return self._outline(value.tolist())
        if value.dtype.kind == "f" and value.itemsize < 8:
            self.float_spacing = max(self.float_spacing, float(np.finfo(value.dtype).eps))
        self.entries.frombytes(np.ma.filled(value.astype(float), np.nan).tobytes())
        outline = "array", value.shape
        return self._with_low_bits(outline, value) if has_vast_integer(value) else outline

    def _composite(self, value: Any) -> Outline:
        if isinstance(value, Mapping):
            # Two dicts are equal in any order, so the order is no output.
            return self._keyed(sorted(((_label(k), v) for k, v in value.items()), key=_first))
        if isinstance(value, Set):
            if all(isinstance(member, numbers.Real) for member in value):
                self.entries.extend(sorted(map(float, value)))
                return "set", (tuple(sorted(map(_label, value))), len(value))
            return "set", (tuple(sorted(map(_label, value))), 0)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return self._fields(value, dict(zip(value._fields, value, strict=True)))
        if isinstance(value, list | tuple):
            parts = tuple(map(self._outline, value))
            return ("array", (len(parts),)) if set(parts) <= {_NUMBER} else ("list", parts)
        if isinstance(value, numbers.Real | Decimal):
            return self._number(value)
        return self._object(value)

    def _object(self, value: Any) -> Outline:
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
            is_plain = value.ndim == 1 and value.index.equals(pandas.RangeIndex(len(value)))
            if not is_plain:
                return self._keyed([(_label(key), item) for key, item in value.items()])
        if hasattr(value, "toarray"):  # A sparse matrix.
            return self._array(value.toarray())
        if hasattr(value, "__array__") or isinstance(value, complex):
            return self._array(np.asarray(value.detach() if hasattr(value, "detach") else value))
        # What an object keeps, such as an accountant, may compute from calls other than this one.
        is_kept = self._owners > 0
        fields = (
            {} if hasattr(value, "__next__") else _attributes(value, with_properties=not is_kept)
        )
        if hasattr(value, "__iter__") and (isinstance(value, Sequence) or not fields):
            return self._outline(list(itertools.islice(value, MAX_RELEASE_NUMBERS + 1)))
        if fields or is_kept:
            return self._fields(value, fields)
        if type(value).__repr__ is object.__repr__ and getattr(value, "__dict__", None):
            raise AuditError(
                f"the release holds a {type(value).__name__}, which has no public attribute to "
                "read. Return its numbers."
            )
        return self._outline(as_text(value))

    def _keyed(self, items: list[tuple[str, Any]]) -> Outline:
        return "dict", tuple((label, self._outline(item)) for label, item in items)

    def _fields(self, owner: Any, fields: dict[str, Any]) -> Outline:
        self._owners += 1
        parts = tuple((name, self._outline(item)) for name, item in fields.items())
        self._owners -= 1
        return "object", (type(owner).__name__, parts)


def _first(pair: tuple[str, Any]) -> str:
    return pair[0]


def _attributes(value: Any, *, with_properties: bool) -> dict[str, Any]:
    """The public data of an object, such as a fitted model's coefficients."""
    names = {*getattr(value, "__dict__", ()), *_described(value.__class__, with_properties)}
    found = {}
    for name in sorted(name for name in names if not name.startswith("_")):
        with suppress(Exception):  # A property need not apply to every instance.
            found[name] = getattr(value, name)
    return {name: item for name, item in found.items() if not callable(item)}


@lru_cache(maxsize=256)
def _described(kind: type, with_properties: bool) -> list[str]:
    test = inspect.isdatadescriptor if with_properties else inspect.ismemberdescriptor
    return [name for name, _ in inspect.getmembers_static(kind, test)]


def _label(key: Any) -> str:
    """Keys that are equal, or equal but for rounding, get one label."""
    if isinstance(key, str):
        return repr(str(key))
    if isinstance(key, float | np.floating):
        return f"{key + 0.0:.12g}"
    if isinstance(key, tuple):
        return f"({', '.join(map(_label, key))})"
    return as_text(key)


@lru_cache(maxsize=4096)
def _form_of(outline: Outline) -> Form:
    leaves: list[tuple[str, tuple[int, ...]]] = []
    facts: list[str] = []

    def texts(parts: Any, name: str, owner: str, step: str) -> Iterator[str]:
        for key, part in parts:
            facts.append(sys.intern(f"{owner} has {key}"))
            yield f"{key}: {text(part, name + step.format(key), owner + step.format(key))}"

    def text(outline: Outline, name: str, owner: str) -> str:
        """`owner` is the name without places in lists, where a label may stand anywhere."""
        kind, detail = outline
        if kind == "array":
            leaves.append((sys.intern(name), detail))
            return f"an array of shape {detail}" if detail else "a number"
        if kind == "dict":
            return "{" + ", ".join(texts(detail, name, owner, "[{}]")) + "}"
        if kind == "object":
            return f"{detail[0]}({', '.join(texts(detail[1], name, owner, '.{}'))})"
        if kind == "list":
            parts = (text(part, f"{name}[{k}]", f"{owner}[…]") for k, part in enumerate(detail))
            return f"[{', '.join(parts)}]"
        if kind != "text" and detail[1]:
            leaves.append((f"numbers({name})", (detail[1],)))
        if kind == "set":
            facts.extend(sys.intern(f"{owner} has {member}") for member in detail[0])
            return "{" + ", ".join(detail[0]) + "}" if detail[0] else "set()"
        shown = detail if kind == "text" else repr(str(detail[0]))
        facts.append(sys.intern(f"{owner} is {shown}"))
        return shown

    form = Form(f"returns {text(outline, 'release', 'release')}", tuple(leaves), facts=tuple(facts))
    return require_size(form)
