"""The runners whose runs other processes make."""

import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np

from auditor.backends import calls
from auditor.backends.compiled import CompiledRunner
from auditor.backends.dispatch import Call, Dispatcher
from auditor.backends.messages import NotPortable
from auditor.backends.placement import Placement
from auditor.backends.places import Here
from auditor.backends.runner import Runner, Summary
from auditor.core import releases
from auditor.core.releases import Form
from auditor.errors import AuditError
from auditor.spec.cases import Setting
from auditor.spec.datasets import Dataset, numbers_in

# Each block of runs has a seed of its own, so that any process may make it.
_LEAST_BLOCKS, _LONGEST_BLOCK = 16, 512
_MOST_FORMS = 20_000


class BlackBoxRunner(Runner):
    batch_size, default_runs = 1, 200_000
    # Its constants cannot be read, so an unbounded range is tried at several magnitudes.
    hints = 1e9, 1e14
    # By the id of their settings.
    alive: ClassVar[WeakValueDictionary[int, "BlackBoxRunner"]] = WeakValueDictionary()

    def __init__(self, setting: Setting, placement: Placement) -> None:
        super().__init__(setting)
        self.dataset_work = numbers_in(setting.domain._typical())
        self.shares_noise = setting.takes_rng
        self._placement, self.alive[id(setting)] = placement, self
        self._recent_forms: deque[list[Form]] = deque(maxlen=2)
        try:
            self._dispatcher = self._greeted(stays_local=False)
        except NotPortable as reason:
            self.retreat(str(reason))

    def _greeted(self, *, stays_local: bool) -> Dispatcher:
        place = self._placement.place_for(self.setting, stays_local=stays_local)
        dispatcher = Dispatcher(self, place, self._placement)
        dispatcher.greet(calls.nothing)
        return dispatcher

    @property
    def can_retreat(self) -> bool:
        return not (self._placement.cluster or isinstance(self._dispatcher.place, Here))

    def retreat(self, reason: str) -> None:
        """From now on the box is called in the auditor's own process."""
        mechanism = self.setting.mechanism
        advice = "Build what it needs at the top level of a module, or inside the call"
        if self._placement.cluster:
            raise AuditError(
                f"the cluster cannot run {mechanism.name}, because {reason}. {advice}, and install "
                "its libraries on the workers.",
                mechanism.location,
            )
        self._dispatcher = Dispatcher(self, Here(self.setting), self._placement)
        note = (
            f"no other process can run {mechanism.name}, because {reason}; it ran in the auditor's "
            f"own, on one core and with no guard against hangs or crashes. {advice}"
        )
        self.notes, self.forms = {note: None}, {}

    def run(self, dataset: Dataset, seed: int, runs: int) -> np.ndarray:
        (drawn,) = self.run_each([(dataset, seed, runs)])
        return drawn

    def run_each(self, orders: Sequence[tuple[Dataset, int, int]]) -> Iterator[np.ndarray]:
        blocks = list(itertools.starmap(_blocks, orders))
        drawn = iter(list(self._dispatcher.map(calls.block, [*itertools.chain(*blocks)])))
        return (self._joined(list(itertools.islice(drawn, len(own)))) for own in blocks)

    def _joined(self, drawn: list[tuple[np.ndarray, list[Form]]]) -> np.ndarray:
        if len(self.forms) > _MOST_FORMS:  # The earliest are likely to be the common ones.
            self.forms = dict(itertools.islice(self.forms.items(), _MOST_FORMS // 2))
        # An event reads the forms of a pair's two runs, after both are made.
        self._recent_forms.append([releases.listed(form) for _, forms in drawn for form in forms])
        for form in self._recent_forms[-1]:
            self._note_form(form)
        return np.concatenate(releases.padded([np.zeros((1, 0)), *(x for x, _ in drawn)]), axis=1)

    def summaries(
        self,
        summarise: Callable[[Runner, int, int], Summary],
        chunks: Iterable[tuple[int, int]],
        jobs: int,
    ) -> Iterator[Summary]:
        return self._dispatcher.map(summarise, chunks)

    def seconds_for(self, dataset: Dataset, seed: int, runs: int) -> float:
        """In a long audit: without the round trips, and with every process at work."""
        before = self._dispatcher.seconds
        self.run(dataset, seed, runs)
        return (self._dispatcher.seconds - before) / self._dispatcher.threads

    def output(self, dataset: Dataset, seed: int, *, is_one_of_many: bool) -> Any:
        """What one call returns, or the Form of what it raises."""
        dispatcher = self._nearby if is_one_of_many else self._dispatcher
        answer = dispatcher.once(calls.whole_output, dataset, seed)
        if isinstance(answer, Form):
            return answer
        try:
            return pickle.loads(answer)
        except Exception as error:
            raise calls.unpicklable(self.setting, error) from error

    @cached_property
    def _nearby(self) -> Dispatcher:
        """A round trip to a cluster takes longer than most calls."""
        return self._greeted(stays_local=True) if self._placement.cluster else self._dispatcher


def _blocks(dataset: Dataset, seed: int, runs: int) -> list[Call]:
    size = max(1, min(-(-runs // _LEAST_BLOCKS), _LONGEST_BLOCK))
    return [(dataset, (seed, start), min(size, runs - start)) for start in range(0, runs, size)]


class ClusterRunner(CompiledRunner):
    """A compiled model, whose confirming runs a cluster makes."""

    def __init__(self, setting: Setting, placement: Placement) -> None:
        super().__init__(setting)
        self._placement = placement
        # Empty until the first runs, since many audits need none. Copies of the runner share it.
        self._dispatchers: list[Dispatcher | None] = []

    def summaries(
        self,
        summarise: Callable[[Runner, int, int], Summary],
        chunks: Iterable[tuple[int, int]],
        jobs: int,
    ) -> Iterator[Summary]:
        if not self._dispatchers:
            self._dispatchers.append(self._greeted())
        if (dispatcher := self._dispatchers[0]) is None:
            return super().summaries(summarise, chunks, jobs)
        return dispatcher.map(summarise, chunks, **self._tuning)

    @property
    def _tuning(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "shares_hidden": self.shares_hidden}

    def _greeted(self) -> Dispatcher | None:
        try:
            place = self._placement.place_for(self.setting)
            dispatcher = Dispatcher(self, place, self._placement)
            theirs, ours = dispatcher.greet(_specimen, **self._tuning), _specimen(self)
            if theirs.shape != ours.shape or not np.allclose(theirs, ours, 1e-9, 0, equal_nan=True):
                raise NotPortable("it gives other releases there")
        except NotPortable as reason:
            self.notes[f"the model ran here and not on the cluster, because {reason}"] = None
            return None
        return dispatcher


def _specimen(runner: Runner) -> np.ndarray:
    return runner.run(runner.setting.domain._typical(), 0, min(runner.batch_size, 8))
