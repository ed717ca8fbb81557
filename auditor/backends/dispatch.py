"""Shares out a runner's work among processes. How it is shared changes no number."""

import math
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from auditor.backends.calls import MOST_OPENING_CALLS
from auditor.backends.messages import Died, Hung, NotPortable, Reply, Request
from auditor.backends.placement import PATIENCE_VARIABLE, Placement
from auditor.backends.places import Place
from auditor.backends.runner import Runner
from auditor.backends.threads import side_by_side
from auditor.errors import Inconclusive

# The arguments that follow the runner. The last is how many runs, or the like, are asked for.
Call = tuple[Any, ...]

_SHARED_STREAM = (
    "two processes began with the same outputs, as if from a seeded generator that cannot be "
    "reseeded, so one process made all the runs. An rng argument avoids this"
)


class NoAnswer(Inconclusive):
    """A call hung, or ended its process."""


class Dispatcher:
    def __init__(self, runner: Runner, place: Place, placement: Placement) -> None:
        self._runner, self.place, self._placement = runner, place, placement
        # What the processes have spent on runs.
        self.seconds = 0.0
        self._seconds_per_unit, self._slowest_call = math.inf, 0.0
        self._openings: dict[bytes, str] = {}
        self._first_process: str | None = None
        self._wants_opening = self._is_confined = False
        self._failure = ""

    @property
    def threads(self) -> int:
        return 1 if self._is_confined else self.place.threads

    def greet(self, function: Callable[[Runner], Any], **tuning: Any) -> Any:
        """Raises NotPortable, unless a process there can load the mechanism."""
        request = self._request(function, [()], tuning)
        try:
            reply = self.place.ask(request, threading.Event())
        except (Died, Hung) as error:
            raise NotPortable("loading it there hung, or ended the process") from error
        self._runner.notes |= dict.fromkeys(reply.notes)
        return reply.values[0]

    def once(self, function: Callable[..., Any], *call: Any) -> Any:
        """With every core, and no other call before it."""
        request = self._request(function, [call], {})
        lone = request._replace(wants_opening=False, shares_cores=False)
        return self._answer(lone, threading.Event()).values[0]

    def map(
        self, function: Callable[..., Any], calls: Iterable[Call], **tuning: Any
    ) -> Iterator[Any]:
        """`function(runner, *call)` for each call, in order, on a runner like ours."""
        if self._runner.setting.mechanism.is_black_box and not self._first_process:
            self._wants_opening = self._placement.budget.left >= 20 * MOST_OPENING_CALLS
            self._is_confined = not (self._wants_opening or self._runner.shares_noise)
        groups, stop = self._groups(calls), threading.Event()

        def ask(group: list[Call]) -> tuple[Reply, int]:
            units = sum(call[-1] for call in group)
            return self._answer(self._request(function, group, tuning), stop), units

        while self.seconds <= self.place.seconds_alone and (group := next(groups, None)):
            yield from self._accepted(*ask(group))
        width = 1 if self._is_confined else self.place.width
        for answered in side_by_side(ask, zip(groups), width, stop.set):
            yield from self._accepted(*answered)

    def _groups(self, calls: Iterable[Call]) -> Iterator[list[Call]]:
        """Long enough to repay a round trip, and short enough that none is left waiting."""
        total = sum(call[-1] for call in calls) if isinstance(calls, list) else math.inf
        longest, threads = self.place.request_seconds, self.threads
        group: list[Call] = []
        for call in calls:
            group.append(call)
            seconds = total * self._seconds_per_unit
            # As many for each thread, where the total is known.
            turns = math.ceil(seconds / threads / longest) if 0 < seconds < math.inf else 0
            fair = max(seconds / threads / turns, longest / 20) if turns else longest
            if sum(each[-1] for each in group) * self._seconds_per_unit >= fair:
                yield group
                group = []
        if group:
            yield group

    def _request(
        self, function: Callable[..., Any], calls: list[Call], tuning: dict[str, Any]
    ) -> Request:
        is_box = self._runner.setting.mechanism.is_black_box
        waits = map(self._placement.patience, (0.0, self._slowest_call))
        first, later = waits if is_box else (math.inf, math.inf)
        return Request(
            pickle.dumps((function, calls)),
            later,
            max(first, later),
            tuning,
            self._wants_opening,
            shares_cores=True,
            process=None,
        )

    def _answer(self, request: Request, stop: threading.Event, *, is_retry: bool = False) -> Reply:
        if self._failure:
            raise NoAnswer(self._failure)
        process = self._first_process if self._is_confined else None
        try:
            reply = self.place.ask(request._replace(process=process), stop)
        except Died as death:
            # It may have been killed from outside. But with noise of the box's own, a second try
            # would keep just the runs that do not crash, which is another law.
            if self._runner.shares_noise and not is_retry:
                return self._answer(request, stop, is_retry=True)
            how, dataset = death.args
            raise self._halted(f"ended its process ({how})", dataset) from death
        except Hung as hang:
            seconds, dataset = hang.args
            advice = f"; if it is only slow, set {PATIENCE_VARIABLE} or raise --time"
            raise self._halted(f"hung for {seconds:.3g} s", dataset, advice) from hang
        if (
            reply.opening
            and self._openings.setdefault(reply.opening, reply.process) != reply.process
        ):
            self._is_confined = True
            self._runner.notes[_SHARED_STREAM] = None
            again = self._answer(request, stop)
            return again._replace(extra_calls=again.extra_calls + reply.extra_calls)
        return reply

    def _halted(self, what: str, dataset: str, advice: str = "") -> NoAnswer:
        """Later results on this setting do not wait again."""
        setting = self._runner.setting
        is_made_up = setting.dataset is None and setting.population is None
        where = f" on the dataset {dataset}" if dataset and is_made_up else ""
        failure = f"a call of {setting.mechanism.name}{where} {what}, so the audit stopped{advice}"
        self._failure = self._failure or failure
        self._runner.notes[self._failure] = None
        return NoAnswer(self._failure)

    def _accepted(self, reply: Reply, units: int) -> list[Any]:
        runner = self._runner
        if not self._first_process:
            self._first_process = reply.process
            # A box may take an rng, and still draw noise of its own.
            runner.shares_noise &= reply.opening is None
            self._wants_opening &= not runner.shares_noise
        self._placement.budget.used += reply.extra_calls
        self.seconds += reply.seconds
        self._seconds_per_unit = reply.seconds / max(units, 1)
        self._slowest_call = max(self._slowest_call, reply.slowest_call)
        runner.float_spacing = max(runner.float_spacing, reply.float_spacing)
        runner.notes |= dict.fromkeys(reply.notes)
        for form in reply.raised:
            runner._note_form(form)
        return reply.values
