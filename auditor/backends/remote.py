"""Makes a runner's runs in other processes. How the work is divided changes no result."""

import itertools
import math
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from auditor.backends import black_box
from auditor.backends.black_box import MOST_FINGERPRINT_CALLS
from auditor.backends.compiled import CompiledRunner
from auditor.backends.messages import Died, Hung, NotPortable, Reply, WorkRequest
from auditor.backends.placement import TIMEOUT_VARIABLE, Executor, InlineExecutor, Placement
from auditor.backends.runner import CoupledRuns, Runner, Summary
from auditor.backends.threads import parallel_map
from auditor.core import releases
from auditor.core.releases import Structure
from auditor.errors import AuditError, Inconclusive
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, Pair, numbers_in

# A call is the arguments after the runner. The last one counts the units of work, such as runs.
Call = tuple[Any, ...]

# Each block of runs has a seed of its own, so that any process may make it.
_LEAST_BLOCKS, _LONGEST_BLOCK = 16, 512
_MOST_STRUCTURES = 20_000
_SHARED_STREAM = (
    "two processes began with the same outputs, as if from a seeded generator that cannot be "
    "reseeded, so one process made all the runs. An rng argument avoids this"
)


class NoAnswer(Inconclusive):
    """A call hung, or ended its process."""


class Dispatcher:
    """A dispatcher groups a runner's calls into requests, and deals with hangs and crashes.

    If a black box's processes might share a random stream, it pins all calls to the first process.
    """

    def __init__(self, runner: Runner, executor: Executor, placement: Placement) -> None:
        self._runner, self.executor, self._placement = runner, executor, placement
        # This is the time that the processes have spent on runs.
        self.seconds = 0.0
        self._seconds_per_unit, self._slowest_call = math.inf, 0.0
        self._fingerprints: dict[bytes, str] = {}
        self._first_process: str | None = None
        self._wants_fingerprint = self._is_pinned = False
        self._failure = ""
        # A second process would spend longer on its imports than it could save.
        self.is_brief = False

    @property
    def threads(self) -> int:
        return 1 if self._is_pinned or self.is_brief else self.executor.threads

    def handshake(self, function: Callable[[Runner], Any], **tuning: Any) -> Any:
        """Return `function(runner)` from a process, or raise NotPortable if it cannot load."""
        request = self._request(function, [()], tuning)
        try:
            reply = self.executor.ask(request, threading.Event())
        except (Died, Hung) as error:
            raise NotPortable("loading it there hung, or ended the process") from error
        self._runner.notes |= dict.fromkeys(reply.notes)
        return reply.values[0]

    def once(self, function: Callable[..., Any], *call: Any) -> Any:
        """Make a single call, with every core and with no fingerprint taken before it."""
        request = self._request(function, [call], {})
        lone = request._replace(wants_fingerprint=False, shares_cores=False)
        return self._answer(lone, threading.Event()).values[0]

    def map(
        self, function: Callable[..., Any], calls: Iterable[Call], **tuning: Any
    ) -> Iterator[Any]:
        """Yield `function(runner, *call)` for each call, in order, as the executor computes it."""
        if self._runner.setting.mechanism.is_black_box and not self._first_process:
            self._wants_fingerprint = self._placement.budget.left >= 20 * MOST_FINGERPRINT_CALLS
            self._is_pinned = not (self._wants_fingerprint or self._runner.shares_noise)
        groups, stop = self._groups(calls), threading.Event()

        def ask(group: list[Call]) -> tuple[Reply, int]:
            units = sum(call[-1] for call in group)
            return self._answer(self._request(function, group, tuning), stop), units

        while self.seconds <= self.executor.seconds_alone and (group := next(groups, None)):
            yield from self._accept(*ask(group))
        width = 1 if self._is_pinned or self.is_brief else self.executor.width
        for answered in parallel_map(ask, zip(groups), width, stop.set):
            yield from self._accept(*answered)

    def _groups(self, calls: Iterable[Call]) -> Iterator[list[Call]]:
        """Yield groups of calls that are worth a round trip, yet leave no thread idle for long."""
        total = sum(call[-1] for call in calls) if isinstance(calls, list) else math.inf
        longest, threads = self.executor.request_seconds, self.threads
        group: list[Call] = []
        for call in calls:
            group.append(call)
            seconds = total * self._seconds_per_unit
            # Where the total is known, each thread gets the same number of groups.
            turns = math.ceil(seconds / threads / longest) if 0 < seconds < math.inf else 0
            fair = max(seconds / threads / turns, longest / 20) if turns else longest
            if sum(each[-1] for each in group) * self._seconds_per_unit >= fair:
                yield group
                group = []
        if group:
            yield group

    def _request(
        self, function: Callable[..., Any], calls: list[Call], tuning: dict[str, Any]
    ) -> WorkRequest:
        first = later = math.inf
        if self._runner.setting.mechanism.is_black_box:
            first, later = map(self._placement.timeout, (0.0, self._slowest_call))
        return WorkRequest(
            pickle.dumps((function, calls)),
            later,
            max(first, later),
            tuning,
            self._wants_fingerprint,
            shares_cores=True,
            process=None,
        )

    def _answer(
        self, request: WorkRequest, stop: threading.Event, *, is_retry: bool = False
    ) -> Reply:
        if self._failure:
            raise NoAnswer(self._failure)
        process = self._first_process if self._is_pinned else None
        try:
            reply = self.executor.ask(request._replace(process=process), stop)
        except Died as death:
            # It may have been killed from outside. But if the black box draws its own noise, a
            # retry would keep only the runs that do not crash, which biases their distribution.
            if self._runner.shares_noise and not is_retry:
                return self._answer(request, stop, is_retry=True)
            how, dataset = death.args
            raise self._halt(f"ended its process ({how})", dataset) from death
        except Hung as hang:
            seconds, dataset = hang.args
            advice = f"; if it is only slow, set {TIMEOUT_VARIABLE} or raise --time"
            raise self._halt(f"hung for {seconds:.3g} s", dataset, advice) from hang
        digest = reply.fingerprint
        if digest and self._fingerprints.setdefault(digest, reply.process) != reply.process:
            self._is_pinned = True
            self._runner.notes[_SHARED_STREAM] = None
            again = self._answer(request, stop)
            return again._replace(extra_calls=again.extra_calls + reply.extra_calls)
        return reply

    def _halt(self, what: str, dataset: str, advice: str = "") -> NoAnswer:
        """Record a failure, so that later results on this setting do not wait for it again."""
        setting = self._runner.setting
        is_made_up = setting.dataset is None and setting.population is None
        where = f" on the dataset {dataset}" if dataset and is_made_up else ""
        failure = f"a call of {setting.mechanism.name}{where} {what}, so the audit stopped{advice}"
        self._failure = self._failure or failure
        self._runner.notes[self._failure] = None
        return NoAnswer(self._failure)

    def _accept(self, reply: Reply, units: int) -> list[Any]:
        """Copy a reply's notes and timings to the runner and the budget, and return its values."""
        runner = self._runner
        if not self._first_process:
            self._first_process = reply.process
            # A box may take an rng, and still draw noise of its own.
            runner.shares_noise &= reply.fingerprint is None
            self._wants_fingerprint &= not runner.shares_noise
        self._placement.budget.used += reply.extra_calls
        self.seconds += reply.seconds
        self._seconds_per_unit = reply.seconds / max(units, 1)
        self._slowest_call = max(self._slowest_call, reply.slowest_call)
        runner.float_spacing = max(runner.float_spacing, reply.float_spacing)
        runner.notes |= dict.fromkeys(reply.notes)
        for structure in reply.raised:
            runner._note_structure(structure)
        return reply.values


class BlackBoxRunner(Runner):
    """This runner has a black box called in worker processes, or failing that in this one."""

    batch_size, default_runs = 1, 200_000
    # Its constants cannot be read, so an unbounded range is tried at several magnitudes.
    hints = 1e9, 1e14
    # The live runners are keyed by the id of their settings.
    alive: ClassVar[WeakValueDictionary[int, "BlackBoxRunner"]] = WeakValueDictionary()

    def __init__(self, setting: Setting, placement: Placement) -> None:
        super().__init__(setting)
        self.dataset_work = numbers_in(setting.domain._typical())
        self.shares_noise = setting.takes_rng
        self._placement, self.alive[id(setting)] = placement, self
        self._recent_structures: deque[list[Structure]] = deque(maxlen=2)
        try:
            self._dispatcher = self._connect(stays_local=False)
        except NotPortable as reason:
            self.fall_back_in_process(str(reason))

    def _connect(self, *, stays_local: bool) -> Dispatcher:
        executor = self._placement.executor_for(self.setting, stays_local=stays_local)
        dispatcher = Dispatcher(self, executor, self._placement)
        dispatcher.handshake(black_box.do_nothing)
        return dispatcher

    @property
    def can_fall_back(self) -> bool:
        is_inline = isinstance(self._dispatcher.executor, InlineExecutor)
        return not (self._placement.cluster or is_inline)

    def fall_back_in_process(self, reason: str) -> None:
        """Call the black box in the auditor's own process from now on, and note the reason."""
        mechanism = self.setting.mechanism
        advice = "Build what it needs at the top level of a module, or inside the call"
        if self._placement.cluster:
            raise AuditError(
                f"the cluster cannot run {mechanism.name}, because {reason}. {advice}, and install "
                "its libraries on the workers.",
                mechanism.location,
            )
        self._dispatcher = Dispatcher(self, InlineExecutor(self.setting), self._placement)
        note = (
            f"no other process can run {mechanism.name}, because {reason}; it ran in the auditor's "
            f"own, on one core and with no guard against hangs or crashes. {advice}"
        )
        self.notes, self.structures = {note: None}, {}

    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        (drawn,) = self.run_each([(dataset, seed, runs)])
        return drawn

    def run_each(self, orders: Sequence[tuple[Dataset, int, int]]) -> Iterator[np.ndarray]:
        blocks = list(itertools.starmap(_blocks, orders))
        drawn = iter(list(self._dispatcher.map(black_box.run_block, [*itertools.chain(*blocks)])))
        return (self._joined(list(itertools.islice(drawn, len(own)))) for own in blocks)

    def _joined(self, drawn: list[tuple[np.ndarray, list[Structure]]]) -> np.ndarray:
        if len(self.structures) > _MOST_STRUCTURES:
            # The earliest are likely to be the common ones.
            self.structures = dict(itertools.islice(self.structures.items(), _MOST_STRUCTURES // 2))
        # An event reads the structures of both datasets' runs, so the last two sets are kept alive.
        self._recent_structures.append(
            [releases.register(structure) for _, structures in drawn for structure in structures]
        )
        for structure in self._recent_structures[-1]:
            self._note_structure(structure)
        return np.concatenate(releases.padded([np.zeros((1, 0)), *(x for x, _ in drawn)]), axis=1)

    def summaries(
        self,
        summarise: Callable[[Runner, int, int], Summary],
        chunks: Iterable[tuple[int, int]],
        jobs: int,
    ) -> Iterator[Summary]:
        return self._dispatcher.map(summarise, chunks, noise_shifts=self.noise_shifts)

    def can_couple(self, pair: Pair) -> bool:
        return any(each.pair.key == pair.key for each in self.noise_shifts)

    def couple(self, pair: Pair, seed: int, runs: int) -> CoupledRuns:
        calls = _blocks(pair, seed, runs)
        blocks = list(
            self._dispatcher.map(black_box.couple_block, calls, noise_shifts=self.noise_shifts)
        )
        on_b, replayed = (
            self._joined([(x[side], known) for x, known in blocks]) for side in (0, 1)
        )
        weights = np.concatenate([coupled.weights for coupled, _ in blocks])
        return CoupledRuns(on_b, replayed, weights, blocks[0][0].shift)

    def seconds_for(self, dataset: Dataset, seed: int, runs: int) -> float:
        """Time the runs as in a long audit, without round trips and with every process busy."""
        before = self._dispatcher.seconds
        self.run(dataset, seed, runs)
        return (self._dispatcher.seconds - before) / self._dispatcher.threads

    def keep_to_one_process(self, is_brief: bool) -> None:
        self._dispatcher.is_brief = is_brief

    def call_once(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(caller, *arguments)`, from a process that can call the black box."""
        return self._dispatcher.once(function, *arguments)

    def output(self, dataset: Dataset, seed: int, *, is_one_of_many: bool) -> Any:
        """Return one call's output, or the structure of the exception that it raises."""
        dispatcher = self._local_dispatcher if is_one_of_many else self._dispatcher
        answer = dispatcher.once(black_box.whole_output, dataset, seed)
        if isinstance(answer, Structure):
            return answer
        try:
            return pickle.loads(answer)
        except Exception as error:
            raise black_box.unpicklable(self.setting, error) from error

    @cached_property
    def _local_dispatcher(self) -> Dispatcher:
        """Use this machine, since a round trip to a cluster takes longer than most calls."""
        return self._connect(stays_local=True) if self._placement.cluster else self._dispatcher


def _blocks(dataset: Dataset | Pair, seed: int, runs: int) -> list[Call]:
    size = max(1, min(-(-runs // _LEAST_BLOCKS), _LONGEST_BLOCK))
    return [(dataset, (seed, start), min(size, runs - start)) for start in range(0, runs, size)]


class ClusterRunner(CompiledRunner):
    """This runner compiles a model here, and has a Dask cluster make its confirming runs."""

    def __init__(self, setting: Setting, placement: Placement) -> None:
        super().__init__(setting)
        self._placement = placement
        # Many audits need no runs, so it connects lazily. Copies of the runner share this list.
        self._dispatchers: list[Dispatcher | None] = []

    def summaries(
        self,
        summarise: Callable[[Runner, int, int], Summary],
        chunks: Iterable[tuple[int, int]],
        jobs: int,
    ) -> Iterator[Summary]:
        if not self._dispatchers:
            self._dispatchers.append(self._connect())
        if (dispatcher := self._dispatchers[0]) is None:
            return super().summaries(summarise, chunks, jobs)
        return dispatcher.map(summarise, chunks, **self._tuning)

    @property
    def _tuning(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "shares_hidden": self.shares_hidden}

    def _connect(self) -> Dispatcher | None:
        """Return a dispatcher, or None unless the model gives the same releases on the cluster."""
        try:
            executor = self._placement.executor_for(self.setting)
            dispatcher = Dispatcher(self, executor, self._placement)
            theirs = dispatcher.handshake(_first_releases, **self._tuning)
            ours = _first_releases(self)
            if theirs.shape != ours.shape or not np.allclose(theirs, ours, 1e-9, 0, equal_nan=True):
                raise NotPortable("it gives other releases there")
        except NotPortable as reason:
            self.notes[f"the model ran here and not on the cluster, because {reason}"] = None
            return None
        return dispatcher


def _first_releases(runner: Runner) -> np.ndarray:
    return runner.run(runner.setting.domain._typical(), 0, min(runner.batch_size, 8))
