"""Calls a black box in this process, and reads each output as a structure and its numbers.

Reading is post-processing, so what it merges or leaves out can cost power, but never soundness.
Worker processes import this module, so it must not import JAX.
"""

import datetime
import enum
import gc
import hashlib
import inspect
import itertools
import numbers
import random
import re
import sys
import time
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from operator import itemgetter
from typing import Any

import cloudpickle
import numpy as np

from auditor.backends.runner import CoupledRuns, Runner
from auditor.backends.shifted import NoiseShift, ShiftedGenerator
from auditor.core import releases
from auditor.core.releases import (
    LARGE_INTEGER,
    LOW_BITS,
    LOW_BITS_NAME,
    MAX_RELEASE_NUMBERS,
    Structure,
    as_text,
    has_vast_integer,
    require_size,
)
from auditor.errors import AuditError, blame, summary
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, Pair, format_value, map_columns, signature, split_public

# An outline describes an output without its numbers. It is a kind and that kind's details.
Outline = tuple[str, Any]

_NUMBER: Outline = ("array", ())
_PLAIN_NUMBERS = {float, int, bool, np.float64, np.int64}
_NUMBER_IN_TEXT = re.compile(r"(?<![\w.])-?(?:\d+\.\d+(?:e[-+]?\d+)?|\d{1,15}(?:e[-+]\d+)?)(?!\w)")
_TEXTS = bytes, enum.Enum, type, datetime.date, datetime.timedelta
_DEEPEST = 32
_SECONDS_BETWEEN_REPORTS = 0.2
MOST_FINGERPRINT_CALLS, _ENOUGH_OUTPUTS, _ENOUGH_REPEATS = 32, 6, 4


class Caller(Runner):
    """A caller runs a black box one call at a time, each on its own copy of the dataset.

    In a worker process, `report` sends the current dataset to the auditor as a heartbeat. Only
    there does the caller reseed the process's generators, so that no two workers share noise.
    """

    batch_size, default_runs = 1, 0

    def __init__(self, setting: Setting, report: Callable[[str], None] | None = None) -> None:
        super().__init__(setting)
        self._report, self._shapes = report, set[Any]()
        self._last: tuple[Dataset | None, str] = None, ""
        self._reported_at = self.slowest_call = 0.0

    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        return self._run_on(dataset, itertools.repeat(np.random.default_rng(seed), runs))

    def couple(self, pair: Pair, seed: int, runs: int) -> CoupledRuns:
        change = next(each for each in self.noise_shifts if each.pair.key == pair.key)
        rng, weights = ShiftedGenerator(seed), list[float]()

        def restarted(change: NoiseShift | None) -> Iterator[np.random.Generator]:
            for run in range(runs):
                rng.start(run, change)
                yield rng
                weights.append(rng.weight)

        with rng.as_global(with_uniforms=change.cuts.size > 0):
            on_b = self._run_on(pair.b, restarted(None))
            replayed = self._run_on(pair.a, restarted(change))
        shown = {"noise": change.shifts} | ({"cuts": change.cuts} if change.cuts.size else {})
        return CoupledRuns(on_b, replayed, np.array(weights[runs:]), shown)

    def _run_on(self, dataset: Dataset, generators: Iterable[np.random.Generator]) -> np.ndarray:
        """Make one run with each generator."""
        reader, ends = OutputReader(), [0]
        self._report_dataset(dataset)
        is_new = self._report is not None and signature(dataset) not in self._shapes
        for rng in generators:
            started = time.perf_counter()
            reader.entries.append(0.0)
            try:
                structure = reader.read(self._call(dataset, rng))
            except BaseException as error:
                del reader.entries[ends[-1] + 1 :]
                structure = self._as_output(error)
            reader.entries[ends[-1]] = structure.code
            ends.append(len(reader.entries))
            if structure.code not in self.structures:
                self._note_structure(releases.register(structure))
            if is_new:  # This follows the first call, which may build generators or constants.
                reseed_generators(spared=rng)
                self._shapes.add(signature(dataset))
                is_new = False
            self._note_time(started)
        self.float_spacing = max(self.float_spacing, reader.float_spacing)
        return _as_columns(np.frombuffer(reader.entries), np.diff(ends))

    def _call(self, dataset: Dataset, rng: np.random.Generator) -> Any:
        """Call the black box once for each draw. Several draws are released as a list."""
        setting = self.setting
        drawn = [setting.call(map_columns(np.copy, dataset), rng) for _ in range(setting.draws)]
        return drawn if setting.draws > 1 else drawn[0]

    def _as_output(self, error: BaseException) -> Structure:
        """Return an exception as an output, or raise it if it says nothing about the data."""
        if isinstance(error, KeyboardInterrupt) and self._report is None:
            raise error
        is_fault = isinstance(error, releases.FAULTS)
        for structure in () if is_fault else self.structures.values():
            if structure.text == f"raises {type(error).__name__}":
                return structure  # Finding the line to blame takes longer than most calls.
        mechanism = self.setting.mechanism
        blamed = blame(error, mechanism.file, f"running {mechanism.name}", mechanism.location)
        if is_fault:
            raise blamed from error
        return releases.raised(error, blamed)

    def _report_dataset(self, dataset: Dataset) -> None:
        if self._report and dataset is not self._last[0]:
            self._last = dataset, format_value(map_columns(_shown, split_public(dataset)[0]))
            self._report(self._last[1])

    def _note_time(self, started: float) -> None:
        now = time.perf_counter()
        self.slowest_call = max(self.slowest_call, now - started)
        if self._report and now - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._report(self._last[1])
            self._reported_at = now

    def fingerprint(self) -> tuple[bytes | None, int]:
        """Return a digest of the first outputs on a fixed seed, and the number of calls made.

        The digest is None if the outputs never vary. Two processes with the same digest share a
        random stream that `reseed_generators` cannot reach.
        """
        dataset, outputs = self.setting.domain._typical(), list[bytes]()
        while len(outputs) < MOST_FINGERPRINT_CALLS and len(set(outputs[1:])) < _ENOUGH_OUTPUTS:
            outputs.append(self.run(dataset, 0, 1).tobytes())
            if self.setting.takes_rng and outputs[1:] == outputs[-1:] * _ENOUGH_REPEATS:
                break
        varies = len(set(outputs[1:])) > 1
        return hashlib.sha256(b"".join(outputs[1:])).digest() if varies else None, len(outputs)


def reseed_generators(spared: np.random.Generator) -> None:
    """Reseed every live NumPy and Python generator but `spared`, including the global ones.

    A black box that sets a seed inside each call sets it again, so that bug can still be found.
    """
    alive = gc.get_objects()
    known = np.random.BitGenerator, random.Random
    kinds = {kind for kind in set(map(type, alive)) if issubclass(kind, known)}
    for generator in [each for each in alive if type(each) in kinds]:
        if isinstance(generator, random.Random):
            generator.seed()
        elif generator is not spared.bit_generator:
            generator.state = type(generator)().state


def _shown(column: np.ndarray) -> Any:
    return column.tolist() if column.size <= 1000 else f"an array of shape {column.shape}"


def _as_columns(numbers: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Arrange consecutive runs of these lengths as columns, padded with NaN."""
    rows = int(lengths.max(initial=1))
    by_run = np.full((lengths.size, rows), np.nan)
    by_run[np.arange(rows) < lengths[:, None]] = numbers
    return np.ascontiguousarray(by_run.T)


def run_block(
    caller: Caller, dataset: Dataset, seed: Any, runs: int
) -> tuple[np.ndarray, list[Structure]]:
    """Return a block of runs, and the structures that occur in it."""
    drawn = caller.run(dataset, seed, runs)
    codes = dict.fromkeys(drawn[releases.STRUCTURE_ROW].tolist())
    return drawn, [caller.structures[code] for code in codes]


def couple_block(
    caller: Caller, pair: Pair, seed: Any, runs: int
) -> tuple[CoupledRuns, list[Structure]]:
    return caller.couple(pair, seed, runs), list(caller.structures.values())


def do_nothing(_: Runner) -> None:
    """Do no work, so that a request only tests whether a process can load the mechanism."""


def whole_output(caller: Caller, dataset: Dataset, seed: int) -> bytes | Structure:
    """Return one call's output, pickled, or the structure of the exception that it raises."""
    caller._report_dataset(dataset)
    try:
        output = caller._call(dataset, np.random.default_rng(seed))
    except BaseException as error:
        return caller._as_output(error)
    try:
        return cloudpickle.dumps(output)
    except Exception as error:
        raise unpicklable(caller.setting, error) from error


def unpicklable(setting: Setting, error: Exception) -> AuditError:
    cause = f"what {setting.mechanism.name} returns cannot be pickled ({summary(error)})"
    return AuditError(f"{cause}. Return its numbers.", setting.mechanism.location)


class OutputReader:
    """An output reader appends each output's numbers to `entries`, with every bit of a float."""

    def __init__(self) -> None:
        self.entries = array("d")
        self.float_spacing = 0.0
        self._path: list[int] = []
        self._owners = 0

    def read(self, output: Any) -> Structure:
        """Append the output's numbers to `entries`, and return its structure."""
        self._path, self._owners = [], 0
        return _structure_of(self._outline(output))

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
        if isinstance(value, int | np.integer) and not -LARGE_INTEGER < value < LARGE_INTEGER:
            return self._with_low_bits(_NUMBER, value)
        return _NUMBER

    def _with_low_bits(self, outline: Outline, value: Any) -> Outline:
        """Append a huge integer's low bits, since a float cannot tell it from the next one."""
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
            # Dicts are equal in any order, so the order is not part of the output.
            items = [(_label(key), item) for key, item in value.items()]
            return self._keyed(sorted(items, key=itemgetter(0)))
        if isinstance(value, Set):
            is_numeric = all(isinstance(member, numbers.Real) for member in value)
            if is_numeric:
                self.entries.extend(sorted(map(float, value)))
            return "set", (tuple(sorted(map(_label, value))), len(value) if is_numeric else 0)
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
        if hasattr(value, "toarray"):  # It is a sparse matrix.
            return self._array(value.toarray())
        if hasattr(value, "__array__") or isinstance(value, complex):
            return self._array(np.asarray(value.detach() if hasattr(value, "detach") else value))
        # A nested object's properties are skipped: an accountant's, say, may depend on other calls.
        is_nested = self._owners > 0
        fields = (
            {} if hasattr(value, "__next__") else _attributes(value, with_properties=not is_nested)
        )
        if hasattr(value, "__iter__") and (isinstance(value, Sequence) or not fields):
            return self._outline(list(itertools.islice(value, MAX_RELEASE_NUMBERS + 1)))
        if fields or is_nested:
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


def _attributes(value: Any, *, with_properties: bool) -> dict[str, Any]:
    """Return the public data of an object, such as a fitted model's coefficients."""
    names = {*getattr(value, "__dict__", ()), *_descriptor_names(value.__class__, with_properties)}
    found = {}
    for name in sorted(name for name in names if not name.startswith("_")):
        with suppress(Exception):  # A property need not apply to every instance.
            found[name] = getattr(value, name)
    return {name: item for name, item in found.items() if not callable(item)}


@lru_cache(maxsize=256)
def _descriptor_names(kind: type, with_properties: bool) -> list[str]:
    test = inspect.isdatadescriptor if with_properties else inspect.ismemberdescriptor
    return [name for name, _ in inspect.getmembers_static(kind, test)]


def _label(key: Any) -> str:
    """Return a label that is the same for keys that are equal up to rounding."""
    if isinstance(key, str):
        return repr(str(key))
    if isinstance(key, float | np.floating):
        return f"{key + 0.0:.12g}"
    if isinstance(key, tuple):
        return f"({', '.join(map(_label, key))})"
    return as_text(key)


@lru_cache(maxsize=4096)
def _structure_of(outline: Outline) -> Structure:
    leaves: list[tuple[str, tuple[int, ...]]] = []
    facts: list[str] = []

    def texts(parts: Any, name: str, owner: str, step: str) -> Iterator[str]:
        for key, part in parts:
            facts.append(sys.intern(f"{owner} has {key}"))
            yield f"{key}: {text(part, name + step.format(key), owner + step.format(key))}"

    def text(outline: Outline, name: str, owner: str) -> str:
        """Describe one part. `owner` is `name` without list indices, so facts ignore position."""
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

    structure = Structure(
        f"returns {text(outline, 'release', 'release')}", tuple(leaves), facts=tuple(facts)
    )
    return require_size(structure)
