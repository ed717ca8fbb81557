"""Calls a black box in the present process, one run at a time, on noise that no other draws."""

import gc
import hashlib
import random
import time
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from auditor.backends.outputs import Reader
from auditor.backends.runner import Runner
from auditor.core import releases
from auditor.core.releases import Form
from auditor.errors import AuditError, blame, summary
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, format_value, map_columns, parted, signature

_SECONDS_BETWEEN_REPORTS = 0.2
MOST_OPENING_CALLS, _ENOUGH_OUTPUTS, _ENOUGH_REPEATS = 32, 6, 4


class Caller(Runner):
    """Each call gets a copy of the dataset, which it may change."""

    batch_size, default_runs = 1, 0

    def __init__(self, setting: Setting, report: Callable[[str], None] | None = None) -> None:
        """`report` hears that calls still return, and on what. With it, the process is ours."""
        super().__init__(setting)
        self._report, self._shapes = report, set[Any]()
        self._last: tuple[Dataset | None, str] = None, ""
        self._reported_at = self.slowest_call = 0.0

    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        rng, reader = np.random.default_rng(seed), Reader()
        ends = [0]
        self._turn_to(dataset)
        is_new = self._report is not None and signature(dataset) not in self._shapes
        for _ in range(runs):
            started = time.perf_counter()
            reader.entries.append(0.0)
            try:
                form = reader.read(self._call(dataset, rng))
            except BaseException as error:
                del reader.entries[ends[-1] + 1 :]
                form = self._as_output(error)
            reader.entries[ends[-1]] = form.code
            ends.append(len(reader.entries))
            if form.code not in self.forms:
                self._note_form(releases.listed(form))
            if is_new:  # Not sooner, since a first call may build generators, or constants.
                reseed_generators(spared=rng)
                self._shapes.add(signature(dataset))
                is_new = False
            self._note_time(started)
        self.float_spacing = max(self.float_spacing, reader.float_spacing)
        return _as_columns(np.frombuffer(reader.entries), np.diff(ends))

    def _call(self, dataset: Dataset, rng: np.random.Generator) -> Any:
        """Several draws are released as a list."""
        setting = self.setting
        drawn = [setting.call(map_columns(np.copy, dataset), rng) for _ in range(setting.draws)]
        return drawn if setting.draws > 1 else drawn[0]

    def _as_output(self, error: BaseException) -> Form:
        """Those that say nothing about the data are raised again."""
        if isinstance(error, KeyboardInterrupt) and self._report is None:
            raise error
        is_fault = isinstance(error, releases.FAULTS)
        for form in () if is_fault else self.forms.values():
            if form.text == f"raises {type(error).__name__}":
                return form  # Finding the line to blame takes longer than most calls.
        mechanism = self.setting.mechanism
        blamed = blame(error, mechanism.file, f"running {mechanism.name}", mechanism.location)
        if is_fault:
            raise blamed from error
        return releases.raised(error, blamed)

    def _turn_to(self, dataset: Dataset) -> None:
        if self._report and dataset is not self._last[0]:
            self._last = dataset, format_value(map_columns(_shown, parted(dataset)[0]))
            self._report(self._last[1])

    def _note_time(self, started: float) -> None:
        now = time.perf_counter()
        self.slowest_call = max(self.slowest_call, now - started)
        if self._report and now - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._report(self._last[1])
            self._reported_at = now

    def opening(self) -> tuple[bytes | None, int]:
        """A digest of the first outputs on one seed, or None if they never vary; and their number.

        Two processes with one digest share a stream that `reseed_generators` does not know.
        """
        dataset, outputs = self.setting.domain._typical(), list[bytes]()
        while len(outputs) < MOST_OPENING_CALLS and len(set(outputs[1:])) < _ENOUGH_OUTPUTS:
            outputs.append(self.run(dataset, 0, 1).tobytes())
            if self.setting.takes_rng and outputs[1:] == outputs[-1:] * _ENOUGH_REPEATS:
                break
        varies = len(set(outputs[1:])) > 1
        return hashlib.sha256(b"".join(outputs[1:])).digest() if varies else None, len(outputs)


def _shown(column: np.ndarray) -> Any:
    return column.tolist() if column.size <= 1000 else f"an array of shape {column.shape}"


def _as_columns(numbers: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    rows = int(lengths.max(initial=1))
    by_run = np.full((lengths.size, rows), np.nan)
    by_run[np.arange(rows) < lengths[:, None]] = numbers
    return np.ascontiguousarray(by_run.T)


def block(caller: Caller, dataset: Dataset, seed: Any, runs: int) -> tuple[np.ndarray, list[Form]]:
    drawn = caller.run(dataset, seed, runs)
    return drawn, [caller.forms[code] for code in dict.fromkeys(drawn[releases.FORM_ROW].tolist())]


def nothing(_: Runner) -> None:
    """To see that a process can load the mechanism."""


def whole_output(caller: Caller, dataset: Dataset, seed: int) -> bytes | Form:
    """What one call returns, pickled; or the form of what it raises."""
    caller._turn_to(dataset)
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


def reseed_generators(spared: np.random.Generator) -> None:
    """Every generator of NumPy's or Python's that is alive, the global ones too.

    A seed that is set inside a call is set again in the next, so that fault stays to be found.
    """
    alive = gc.get_objects()
    known = np.random.BitGenerator, random.Random
    kinds = {kind for kind in set(map(type, alive)) if issubclass(kind, known)}
    for generator in [each for each in alive if type(each) in kinds]:
        if isinstance(generator, random.Random):
            generator.seed()
        elif generator is not spared.bit_generator:
            generator.state = type(generator)().state
