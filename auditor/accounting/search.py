"""Searches for the pair of neighbours on which the noise accounts for the most."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from auditor.accounting import programs
from auditor.accounting.calls import Answer, Question, answer, counted, in_worker
from auditor.accounting.couplings import can_couple, shifts_for, visible_loss
from auditor.accounting.runs import (
    LARGE_RUN,
    Obstacle,
    OutOfCalls,
    Subject,
    Survey,
    size_of,
    survey_of,
)
from auditor.backends.compiled import CompiledRunner
from auditor.backends.remote import BlackBoxRunner
from auditor.backends.shifted import NoiseShift
from auditor.cutoff import require_time
from auditor.job import Job
from auditor.search.pairs import varied_pairs
from auditor.spec.datasets import (
    Pair,
    differing,
    length,
    missing_rows,
    signature,
    split_public,
    take,
    with_public,
    with_row,
)
from auditor.spec.domain import interleave
from auditor.spec.records import Records

# So many pairs are tried from the domain's seeds, and then so many by changing the best.
_SEEDS, _MUTATIONS = 48, 48
# Where the loss depends on the outputs, the best pairs get so many more runs.
_RERUNS = 16
_MOST_SECONDS, _SHARE_OF_BUDGET = 6.0, 0.15
_LEAST_CALLS, _MOST_CALLS = 24, 600
# While the claim is covered, the default budget has so many more calls and seconds for varied
# pairs. A larger budget has more, and one under this share of it has none.
_ROAMING_CALLS, _BOX_SECONDS, _MODEL_SECONDS, _LEAST_MULTIPLE = 4500, 7.0, 2.0, 0.5
# Each new size of dataset means compiling a model again.
_MOST_SIZES = 6


class Search:
    """A search keeps the dearest account so far. It makes no claim on the job's error rate."""

    def __init__(self, job: Job, seed: int) -> None:
        self._job, self._rng = job, np.random.default_rng(seed)
        self._ask = _asker(job)
        self._survey: Survey | None = None
        self.worst: Answer | None = None
        # Of the accounts with choices, a black box's runs would show most of this one.
        self._plainest: tuple[float, Answer] | None = None
        self.pairs: set[Any] = set()
        self.seconds, self.calls = 0.0, 0
        self._sizes: set[Any] = set()
        budget, is_counted = job.budget, job.runner.setting.mechanism.is_black_box
        is_limited = is_counted and budget.is_given
        self._most_calls = _allowance(budget.left) if is_limited else math.inf
        self._usual_calls = min(self._most_calls / 1.5, _MOST_CALLS)
        left = _SHARE_OF_BUDGET * budget.seconds_left if budget.has_time_limit else math.inf
        self._most_seconds = min(_MOST_SECONDS, left)

    def explore(self) -> None:
        """Try the domain's seeds, and then climb from the best. This may raise Obstacle."""
        domain, hints = self._job.domain, self._job.runner.hints
        seeds = interleave(domain._seeds(hints), domain._further_seeds(hints))
        fresh = (pair for pair in seeds if pair.unordered_key not in self.pairs)
        for pair in itertools.islice(fresh, _SEEDS):
            if not self._goes_on(0.6):
                break
            self.consider(pair)
        for pair in self._job.leads.explored:
            if self._goes_on(0.9):
                self.consider(pair, is_wanted=True)
        for _ in range(_MUTATIONS):
            if not (self.worst and self._goes_on(1.0)):
                break
            if mutated := domain._mutated(self._rng, self.worst.subject.pair, hints):
                self.consider(mutated)
        if self.worst and self.worst.is_adaptive:
            self._dwell_on(self.worst.subject.pair, 1.2)
        self._roam()
        is_blank = self.worst and self.worst.is_covered and not self.worst.account.charges
        if is_blank and (loose := self._surveyed().loose):
            # With shared draws, a coarse release is often equal on both datasets by luck alone.
            raise Obstacle(
                f"no replay showed the data reaching any noise, and {loose} may hide them in a way "
                "that accounting has no rule for"
            )

    def _roam(self) -> None:
        """Try varied pairs and changes of the dearest, for as long as the claim stays covered."""
        job, multiple = self._job, self._job.budget.planned / self._job.runner.default_runs
        if multiple < _LEAST_MULTIPLE or job.runner.is_slow_to_compile:
            return
        is_box, varied = job.runner.setting.mechanism.is_black_box, varied_pairs(job, self._rng)
        most_calls = min(self.calls + _ROAMING_CALLS * multiple, self._most_calls / 1.5)
        # A model's further runs are so quick that replays in proportion would outlast them.
        seconds = _BOX_SECONDS * multiple if is_box else _MODEL_SECONDS * math.sqrt(multiple)
        most_seconds = self.seconds + seconds
        repeats = 0
        while self.calls < most_calls and self.seconds < most_seconds and repeats < _MUTATIONS:
            if not (self.worst and self.worst.is_covered) or job.budget.is_late(_SHARE_OF_BUDGET):
                return
            pair = next(varied, None) if self._rng.random() < 0.7 else None
            pair = pair or job.domain._mutated(self._rng, self.worst.subject.pair, job.runner.hints)
            tried = len(self.pairs)
            if pair and pair.unordered_key not in self.pairs:
                self.consider(pair)
            repeats = 0 if len(self.pairs) > tried else repeats + 1

    def revisit(self, pair: Pair) -> None:
        """Try a pair after the audit, with such calls of a black box as that has left."""
        budget = self._job.budget
        if budget.is_given and math.isfinite(self._most_calls):
            self._most_calls = min(self._most_calls, self.calls + budget.left)
        if not budget.is_overdue():
            self._dwell_on(pair, 1.5)

    def _dwell_on(self, pair: Pair, share: float) -> None:
        """Try one pair with several seeds, since each takes another path through the mechanism."""
        for turn in range(_RERUNS):
            if turn and not (self._goes_on(share) and self.worst and self.worst.is_adaptive):
                return
            self.consider(pair)

    def noise_shifts(self) -> list[NoiseShift]:
        """Give the changes of a black box's draws that couple its runs on one pair.

        That is the dearest pair, unless its loss lies in choices that are too rare to be seen.
        """
        found, survey = self.worst, self._survey
        if not (found and survey and survey.numbers <= LARGE_RUN and can_couple(found)):
            return []
        # The box seeds the global generator, so no other may stand in for that.
        if any(place.name.startswith("numpy.") for place in survey.constant):
            return []
        if any(step.is_choice for step in found.account.steps):
            found = self._climb_to_plainest() or found
        return self._asked(shifts_for, found, survey, self._job.claim)

    def _climb_to_plainest(self) -> Answer | None:
        job, stalled = self._job, 0
        most_calls = min(self.calls + _MOST_CALLS, self._most_calls / 1.5)
        most_seconds = self.seconds + self._most_seconds / 4
        while self.calls < most_calls and self.seconds < most_seconds and stalled < _MUTATIONS:
            if not (before := self._plainest):
                break
            pair = job.domain._mutated(self._rng, before[1].subject.pair, job.runner.hints)
            if pair and pair.unordered_key not in self.pairs:
                self.consider(pair)
            stalled = stalled + 1 if self._plainest is before else 0
        return self._plainest[1] if self._plainest else None

    def loss_of(self, pair: Pair, seed: int, opens_gates: bool) -> float | None:
        """Account for a stored pair in full, with its stored randomness."""
        if not all(map(self._job.runner.can_run, pair)):
            return None
        subject = self._subject(pair, seed)._replace(opens_gates=opens_gates)
        found = self._asked(
            answer, Question(subject, self._surveyed(), self._job.claim, None, -1.0)
        )
        self._keep(found)
        return found.account.loss

    def consider(self, pair: Pair, *, is_wanted: bool = False) -> None:
        """Account for a pair, unless it needs one more program and is not wanted in particular."""
        job, started = self._job, time.monotonic()
        sizes = self._sizes | set(map(signature, pair))
        is_new_program = len(sizes) > _MOST_SIZES and not job.runner.setting.mechanism.is_black_box
        if (is_new_program and not is_wanted) or not all(map(job.runner.can_run, pair)):
            return
        # The first pair of each size compiles or imports, and the search's length ignores that.
        is_timed, self._sizes = sizes == self._sizes or self._job.budget.has_time_limit, sizes
        try:
            survey = self._surveyed()
            subject = self._subject(pair, int(self._rng.integers(2**31)))
            self.pairs.add(pair.unordered_key)
            self._weigh(subject, survey)
            if survey.has_gate:
                self._weigh(subject._replace(opens_gates=True), survey)
        finally:
            self.seconds += time.monotonic() - started if is_timed else 0.0

    def _weigh(self, subject: Subject, survey: Survey) -> None:
        worst = self.worst
        if worst and math.isinf(worst.account.loss):
            return
        bar = worst.account.loss * (1 + 1e-6) + 1e-12 if worst else 0.0
        first = worst and worst.strategy._replace(is_for_the_rest=bool(worst.account.fault))
        first = None if first and first.plan.opens_gates else first
        question = Question(subject, survey, self._job.claim, first, bar, subject.opens_gates)
        if found := self._asked(answer, question):
            self._keep(found)

    def _keep(self, found: Answer) -> None:
        worst = self.worst
        if worst is None or _is_worse(found, worst):
            is_adaptive = found.is_adaptive or bool(worst and worst.is_adaptive)
            self.worst = found._replace(is_adaptive=is_adaptive)
        job = self._job
        if job.runner.setting.mechanism.is_black_box and can_couple(found):
            shown = visible_loss(found.account, job.claim, job.budget.planned)
            if shown > (self._plainest[0] * (1 + 1e-6) if self._plainest else 0.0):
                self._plainest = shown, found

    def _asked(self, function: Callable[..., Any], *arguments: Any) -> Any:
        require_time()
        found, calls = self._ask(self._most_calls - self.calls, function, *arguments)
        self.calls += calls
        if self._job.runner.setting.mechanism.is_black_box:
            self._job.spend(calls)
        if isinstance(found, Obstacle | OutOfCalls):
            raise found
        return found

    def _surveyed(self) -> Survey:
        if self._survey is None:
            self._survey = self._asked(survey_of, self._job.domain._typical(), 1)
        return self._survey

    def _goes_on(self, share: float) -> bool:
        if self.worst is None:
            return True
        # Such a mechanism is slow to replay, and a dearer pair would leave it uncovered as well.
        is_dear = not (self.worst.is_covered or self.worst.account.fault)
        is_settled = self.worst.is_adaptive and is_dear
        has_room = self.seconds < share * self._most_seconds / (3 if is_settled else 1)
        has_room &= self.calls < share * self._usual_calls
        return has_room and math.isfinite(self.worst.account.loss)

    def _subject(self, pair: Pair, seed: int) -> Subject:
        """Put the longer dataset first, and the changed records last if draws go by position."""
        survey, domain = self._surveyed(), self._job.domain
        pair = Pair(*sorted(pair, key=size_of, reverse=True))
        (a, public), (b, _) = map(split_public, pair)
        is_shorter, records = length(b) < length(a), domain._private
        if not hasattr(records, "_record"):
            return Subject(pair, None, None, seed)
        rows = (missing_rows(a, b) or []) if is_shorter else differing(a, b).tolist()
        if survey.has_gate or (is_shorter and survey.has_choices):
            order = np.concatenate([np.delete(np.arange(length(a)), rows), rows]).astype(int)
            moved = take(a, order), b if is_shorter else take(b, order)
            reordered = Pair(*(with_public(each, public) for each in moved))
            if domain._are_neighbours(reordered):
                pair, a, rows = reordered, moved[0], list(range(length(a) - len(rows), length(a)))
        if len(rows) != 1 or not isinstance(records, Records):
            return Subject(pair, None, None, seed)
        twins = (with_row(a, rows[0], record) for record in _landmarks(records))
        twin = (
            next((each for each in twins if differing(each, a).size), None) if is_shorter else None
        )
        return Subject(pair, rows[0], None if twin is None else with_public(twin, public), seed)


def _allowance(calls: float) -> float:
    """Share out a black box's calls. A few say nothing by counting, so more of those go here."""
    return max(_SHARE_OF_BUDGET * calls, min(calls / 2, _LEAST_CALLS))


def _landmarks(records: Records) -> Iterator[Any]:
    marks = records._record._landmarks(())
    return (take(marks, [mark]) for mark in range(length(marks)))


def _is_worse(new: Answer, old: Answer) -> bool:
    """Rank a fault above any loss that is accounted, and otherwise go by the loss."""
    if math.isinf(new.account.loss) or bool(new.account.fault) == bool(old.account.fault):
        return new.account.loss > old.account.loss * (1 + 1e-6) + 1e-12
    return bool(new.account.fault)


def _asker(job: Job) -> Callable[..., tuple[Any, int]]:
    """Give a function that does as `counted` does, wherever the mechanism runs."""
    runner = job.runner
    if isinstance(runner, BlackBoxRunner):
        return partial(runner.call_once, in_worker, runner.setting.domain._typical())
    if isinstance(runner, CompiledRunner):
        return partial(counted, partial(programs.execute, runner))
    if runner.is_posterior:
        raise Obstacle(
            "a posterior sampler adds no noise to a value, so there are no steps to replay"
        )
    raise Obstacle(
        "the model cannot be compiled, so its steps cannot be read. Write its branches with "
        "jnp.where or cond, or wrap a NumPy version in @black_box"
    )
